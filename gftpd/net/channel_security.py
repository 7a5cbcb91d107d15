"""Data channel authentication (DCAU) and protection (PROT)."""

from dataclasses import dataclass

from cryptography import x509

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.x509.credentials import Credential
from gftpd.auth.x509.distinguished_names import is_same_subject
from gftpd.auth.x509.trust_store import TrustStore
from gftpd.net.connection import Connection

_SERVER_IS_READY, _NO_DELEGATION = b"\0", b"0"


@dataclass(frozen=True)
class DataChannelSecurity:
    trust_store: TrustStore
    credential: Credential
    encrypted: bool = False
    subject: str | None = None
    """The subject that the peer must have. None means the subject of `credential`."""
    anchors: tuple[x509.Certificate, ...] = ()
    anchors_only: bool = False

    def secure_connection(self, connection: Connection, is_accepted: bool) -> None:
        """Authenticate `connection`. The TCP client is the TLS client, in either transfer direction."""
        context = self.trust_store.get_context(self.credential, anchors=self.anchors, any_purpose=True)
        tls = connection.start_tls(context, as_server=is_accepted)
        peer = self.trust_store.authenticate_peer(tls, anchors=self.anchors)
        if not is_same_subject(peer.subject, self.subject or self.credential.subject):
            raise AuthenticationError(f"the data connection is from another identity: {peer.subject}")
        if self.anchors_only and peer.chain[-1] not in self.anchors:
            raise AuthenticationError("the data connection's certificate is not from a trust anchor")
        if not self.encrypted:
            _exchange_flags(connection, is_accepted, tls.get_protocol_version_name() == "TLSv1.3")
            connection.tls = None


def _exchange_flags(connection: Connection, is_accepted: bool, is_tls13: bool) -> None:
    """Exchange the last bytes of the GSI handshake, after which the socket carries plaintext."""
    if is_accepted:
        if is_tls13:
            connection.send(_SERVER_IS_READY)
        _receive_flag(connection, _NO_DELEGATION)
    else:
        if is_tls13:
            _receive_flag(connection, _SERVER_IS_READY)
        connection.send(_NO_DELEGATION)


def _receive_flag(connection: Connection, flag: bytes) -> None:
    if not connection.receive_more() or connection.consume_unread(2) != flag:
        raise AuthenticationError("the peer did not finish the data connection's handshake")
