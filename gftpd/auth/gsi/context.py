"""GSI security contexts, without I/O: a TLS handshake in GSS tokens, then an optional delegation."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from OpenSSL import SSL

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.gsi.delegation import DelegationKey, DelegationKeys, sign_delegation_request
from gftpd.auth.x509.credentials import Credential
from gftpd.auth.x509.trust_store import Peer, TrustStore, check_hostname, translate_tls_error
from gftpd.net.tls_connection import TlsConnection

__all__ = ["DelegationKeys", "GsiAcceptor", "GsiInitiator", "SecurityContext"]

_RECORD_HEADER_BYTES = 5
_MAX_RECORD_BYTES = 16384
_DELEGATE, _DO_NOT_DELEGATE = b"D", b"0"


class SecurityContext(Protocol):
    """One side of an RFC 2228 security exchange. An AuthenticationError from any method is fatal."""

    @property
    def is_established(self) -> bool: ...

    def step(self, token: bytes) -> bytes:
        """Process the peer's `token` and return the token to send, which may be empty."""

    def wrap(self, data: bytes) -> bytes: ...

    def wrap_all(self, messages: Sequence[bytes]) -> list[bytes]:
        """Return one token for each of `messages`."""

    def unwrap(self, token: bytes) -> bytes: ...


def _count_records(token: bytes) -> int:
    record_count = offset = 0
    while offset < len(token):
        offset += _RECORD_HEADER_BYTES + int.from_bytes(token[offset + 3 : offset + _RECORD_HEADER_BYTES])
        record_count += 1
    if offset != len(token):
        raise AuthenticationError("the token does not consist of complete TLS records")
    return record_count


class _GsiContext:
    """The base of the acceptor and the initiator. `_state` is the method that handles the next token."""

    peer: Peer

    def __init__(self, trust_store: TrustStore, credential: Credential) -> None:
        self.is_established = False
        self._trust_store = trust_store
        self._tls = TlsConnection(trust_store.get_context(credential), None)
        self._state: Callable[[], None] | None = self._continue_handshake

    def step(self, token: bytes) -> bytes:
        # The state stays None after a failure, so that a rejected peer cannot continue.
        state, self._state = self._state, None
        if state is None:
            raise AuthenticationError("the security exchange has ended")
        if token:
            self._tls.bio_write(token)
        try:
            state()
        except SSL.WantReadError:
            self._state = state
        except SSL.Error as error:
            raise translate_tls_error(self._tls, error) from None
        return self._read_tls_output()

    def _continue_handshake(self) -> None:
        self._tls.do_handshake()
        self.peer = self._trust_store.authenticate_peer(self._tls)
        self._start_delegation()

    def _start_delegation(self) -> None:
        raise NotImplementedError

    def wrap(self, data: bytes) -> bytes:
        return self.wrap_all((data,))[0]

    def wrap_all(self, messages: Sequence[bytes]) -> list[bytes]:
        try:
            return self._tls.encrypt_messages(messages)
        except SSL.Error as error:
            raise translate_tls_error(self._tls, error) from None

    def unwrap(self, token: bytes) -> bytes:
        if not self.is_established:
            raise AuthenticationError("the security exchange is not complete")
        data = b""
        try:
            if len(token) == _RECORD_HEADER_BYTES + int.from_bytes(token[3:_RECORD_HEADER_BYTES]):
                return self._tls.decrypt_record(token)
            # Counting the records avoids a final read that only raises WantReadError.
            if record_count := _count_records(token):
                self._tls.bio_write(token)
            for _ in range(record_count):
                data += self._tls.recv(min(len(token), _MAX_RECORD_BYTES))
        except SSL.WantReadError:
            pass  # A record had no application data, such as a key update.
        except SSL.Error as error:
            raise translate_tls_error(self._tls, error) from None
        return data

    def _read_tls_output(self) -> bytes:
        try:
            output = self._tls.bio_read(_MAX_RECORD_BYTES)
        except SSL.WantReadError:
            return b""
        return output if len(output) < _MAX_RECORD_BYTES else output + self._read_tls_output()

    def _read_application_data(self) -> bytes:
        """Return all received application data. Raise WantReadError if there is none."""
        data = self._tls.recv(_MAX_RECORD_BYTES)
        try:
            while True:
                data += self._tls.recv(_MAX_RECORD_BYTES)
        except SSL.WantReadError:
            return data

    @property
    def _is_tls13(self) -> bool:
        return self._tls.get_protocol_version() == SSL.TLS1_3_VERSION


class GsiAcceptor(_GsiContext):
    """The server side. Once established, `peer` is the client and `delegated_pem` its proxy, if any."""

    _delegation_key: DelegationKey

    def __init__(self, trust_store: TrustStore, host_credential: Credential, keys: DelegationKeys) -> None:
        super().__init__(trust_store, host_credential)
        self.delegated_pem: bytes | None = None
        self._keys = keys
        self._tls.set_accept_state()

    def _start_delegation(self) -> None:
        try:
            self._read_delegation_flag()
        except SSL.WantReadError:
            self._state = self._read_delegation_flag
            if self._is_tls13:
                self._tls.sendall(b"\0")  # TLS has no more output, but the client expects a token.

    def _read_delegation_flag(self) -> None:
        flag = self._read_application_data()
        if flag == _DO_NOT_DELEGATE:
            self.is_established = True
        elif flag == _DELEGATE:
            self._delegation_key = self._keys.get_key(self.peer.subject)
            self._tls.sendall(self._delegation_key.request)
            self._state = self._read_delegated_proxy
        else:
            raise AuthenticationError("the client sent an invalid delegation flag")

    def _read_delegated_proxy(self) -> None:
        self.delegated_pem = self._delegation_key.accept_proxy(
            self._read_application_data(), self.peer
        ).to_pem()
        self.is_established = True


class GsiInitiator(_GsiContext):
    """The client side. Start with `step(b"")`. The final step also returns a token to send."""

    def __init__(
        self, trust_store: TrustStore, credential: Credential, hostname: str, delegate: bool = True
    ) -> None:
        super().__init__(trust_store, credential)
        self._credential = credential
        self._hostname = hostname
        self._should_delegate = delegate
        self._tls.set_connect_state()

    def _start_delegation(self) -> None:
        check_hostname(self.peer, self._hostname)
        if self._is_tls13:
            self._state = self._read_ready_byte
        else:
            self._send_delegation_flag()

    def _read_ready_byte(self) -> None:
        with suppress(SSL.WantReadError):  # A server may send session tickets in place of the zero byte.
            self._read_application_data()
        self._send_delegation_flag()

    def _send_delegation_flag(self) -> None:
        if self._should_delegate:
            self._tls.sendall(_DELEGATE)
            self._state = self._read_delegation_request
        else:
            self._tls.sendall(_DO_NOT_DELEGATE)
            self.is_established = True

    def _read_delegation_request(self) -> None:
        self._tls.sendall(sign_delegation_request(self._read_application_data(), self._credential))
        self.is_established = True
