"""Kerberos authentication, which protects only the control channel.

gssapi is optional and slow to import, so it is imported only if a keytab is configured.
"""

import os
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.reloading_file import FileOpener, ReloadingFile
from gftpd.config.load import ConfigError, wrap_config_errors

_GSS_TOKEN_TAG = b"\x60"  # A GSI token is a TLS record, which starts with 0x16.


def is_kerberos_token(token: bytes) -> bool:
    return token.startswith(_GSS_TOKEN_TAG)


@contextmanager
def _wrap_gss_errors() -> Iterator[None]:
    import gssapi

    try:
        yield
    except gssapi.raw.GSSError as error:
        code, is_major = (error.min_code, False) if error.min_code else (error.maj_code, True)
        raise AuthenticationError(f"Kerberos: {'; '.join(error.get_all_statuses(code, is_major))}") from None


class Keytab:
    """Acceptor credentials from an in-memory copy of a keytab, whose file may be readable only by root."""

    def __init__(self, contents: bytes) -> None:
        import gssapi

        memfd = os.memfd_create("keytab")
        weakref.finalize(self, os.close, memfd)
        os.write(memfd, contents)
        try:
            self.credentials = gssapi.Credentials(
                usage="accept",
                mechs=[gssapi.MechType.kerberos],
                store={"keytab": f"FILE:/proc/self/fd/{memfd}"},
            )
        except gssapi.raw.GSSError:
            raise AuthenticationError("the file is not a keytab, or contains no key") from None


def watch_keytab(path: str | None, opener: FileOpener) -> ReloadingFile[Keytab] | None:
    """Return the reloading keytab at `path`, if one is set. Raise ConfigError if it is unusable."""
    if path is None:
        return None
    if find_spec("gssapi") is None:
        raise ConfigError(
            "security.keytab: Kerberos support is not installed; run: pip install 'gftpd[kerberos]'"
        )
    keytab = ReloadingFile([path], Keytab, opener, keep_last_good=True)
    with wrap_config_errors("security.keytab", OSError, AuthenticationError):
        keytab.get()
    return keytab


class KerberosAcceptor:
    """The server side of a Kerberos `SecurityContext`. Once established, `principal` is the client."""

    principal: str
    expires: float
    """The end of the client's ticket, in Unix time."""

    def __init__(self, keytab: Keytab) -> None:
        import gssapi

        self.is_established = False
        self._keytab = keytab  # Keeps its in-memory copy open if the file is reloaded.
        self._context = gssapi.SecurityContext(creds=keytab.credentials, usage="accept")

    def step(self, token: bytes) -> bytes:
        with _wrap_gss_errors():
            output_token = self._context.step(token)
            if self._context.complete:  # This property raises the error that gssapi's `step` deferred.
                self.principal = bytes(self._context.initiator_name).decode(errors="surrogateescape")
                if self.principal.startswith("/"):
                    raise AuthenticationError(
                        "a Kerberos principal must not start with a slash, like a certificate subject"
                    )
                self.expires = time.time() + self._context.lifetime
                self.is_established = True
        return output_token or b""

    def wrap(self, data: bytes) -> bytes:
        with _wrap_gss_errors():
            return self._context.wrap(data, encrypt=True).message

    def wrap_all(self, messages: Sequence[bytes]) -> list[bytes]:
        return list(map(self.wrap, messages))

    def unwrap(self, token: bytes) -> bytes:
        with _wrap_gss_errors():
            return self._context.unwrap(token).message
