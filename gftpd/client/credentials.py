"""Finds the user's proxy and the trusted CAs in the standard grid locations."""

import os
import time
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gftpd.client.errors import LoginError

if TYPE_CHECKING:
    from gftpd.auth.x509.credentials import Credential
    from gftpd.auth.x509.trust_store import TrustStore

PROXY_HINT = "make one with grid-proxy-init or voms-proxy-init, or set X509_USER_PROXY"


class CredentialLoader:
    """It imports cryptography only to parse a credential, which an HTTPS connection does not need."""

    def __init__(self, proxy: str | os.PathLike[str] | None, ca_dir: str | os.PathLike[str] | None) -> None:
        self._proxy = proxy or os.environ.get("X509_USER_PROXY")
        self.ca_dir = os.fspath(ca_dir or os.environ.get("X509_CERT_DIR") or _get_default_ca_dir())

    @cached_property
    def trust_store(self) -> "TrustStore":
        from gftpd.auth.x509.trust_store import TrustStore

        if not os.path.isdir(self.ca_dir):
            raise LoginError(f"there is no CA directory at {self.ca_dir}; set X509_CERT_DIR")
        return TrustStore(self.ca_dir)

    def load_credential(self) -> "Credential":
        """Read the credential. It is not cached, because the proxy may be renewed during a long copy."""
        from gftpd.auth.errors import AuthenticationError
        from gftpd.auth.x509.credentials import Credential

        paths = self.find_credential_files()
        try:
            credential = Credential.from_pem(b"\n".join(path.read_bytes() for path in paths))
        except OSError as error:
            raise LoginError(f"no proxy at {error.filename}: {error.strerror}; {PROXY_HINT}") from None
        except AuthenticationError as error:
            raise LoginError(f"{paths[0]} is not a usable proxy: {error}; {PROXY_HINT}") from None
        if credential.expires < time.time():
            expiry_time = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(credential.expires))
            raise LoginError(f"the proxy {paths[0]} expired at {expiry_time} UTC; {PROXY_HINT}")
        return credential

    def find_credential_files(self) -> list[Path]:
        if self._proxy:
            return [Path(self._proxy)]
        default_path = Path(f"/tmp/x509up_u{os.getuid()}")
        if default_path.exists():
            if default_path.stat().st_uid != os.getuid():  # /tmp is world-writable
                raise LoginError(f"the proxy {default_path} belongs to another account; {PROXY_HINT}")
            return [default_path]
        certificate_and_key = [os.environ.get("X509_USER_CERT"), os.environ.get("X509_USER_KEY")]
        return [Path(path) for path in certificate_and_key if path] or [default_path]


def _get_default_ca_dir() -> str:
    user_directory = os.path.expanduser("~/.globus/certificates")
    return user_directory if os.path.isdir(user_directory) else "/etc/grid-security/certificates"
