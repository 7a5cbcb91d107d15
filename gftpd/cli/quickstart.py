"""`gftpd serve DIR`: a private CA, a host and a user credential, and a configuration that uses them."""

import fcntl
import hashlib
import json
import os
import pwd
import shlex
import socket
import time
from pathlib import Path

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.x509.certificate_authority import CertificateAuthority, make_proxy
from gftpd.auth.x509.credentials import Credential
from gftpd.auth.x509.trust_store import TrustStore
from gftpd.config.load import ConfigError, wrap_config_errors
from gftpd.runtime.formatting import escape_unprintable

_SUBJECT_PREFIX = "/O=gftpd/OU=Quick start"
_USER_SUBJECT = f"{_SUBJECT_PREFIX}/CN=user"
_PROXY_HOURS = 30 * 24


def get_default_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "gftpd"


class QuickStart:
    def __init__(self, directory: Path, port: int | None, home: Path | None = None) -> None:
        self._directory, self._port = directory.resolve(), port
        self._home = (home or get_default_home()).resolve()
        self.ca_dir, self.proxy = self._home / "certificates", self._home / "user.proxy"
        if not self._directory.is_dir():
            raise ConfigError(f"{directory} is not a directory")
        for path in (self._directory, self._home):
            try:
                str(path).encode()
            except UnicodeEncodeError:
                raise ConfigError(
                    f"the name {escape_unprintable(str(path))} is not UTF-8, as TOML requires"
                ) from None
        if self._home.is_relative_to(self._directory):
            raise ConfigError(
                f"the private keys in {self._home} would be served; "
                "choose another directory, or set XDG_STATE_HOME to a path outside it"
            )

    def write_config(self) -> Path:
        """Write the credentials and the configuration, and return the configuration's path.

        All quick starts of a user share the credentials, so that they can copy to each other.
        """
        account = _get_account_name()
        state_dir = self._home / hashlib.sha256(os.fsencode(self._directory)).hexdigest()[:16]
        with wrap_config_errors(str(self._home), OSError):
            self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
            state_dir.mkdir(mode=0o700, exist_ok=True)
            with (self._home / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # concurrent first starts must not create two CAs
                self._create_credentials()
                _write_private_file(self._home / "grid-mapfile", f'"{_USER_SUBJECT}" {account}\n'.encode())
                _write_private_file(state_dir / "gftpd.toml", self._format_config(state_dir).encode())
        return state_dir / "gftpd.toml"

    def format_usage_hint(self, urls: list[str]) -> str:
        url, https_url = (url.replace("127.0.0.1", "localhost") for url in urls[:2])
        return f"""
Serving {self._directory} on loopback. In another terminal, try:

  export X509_CERT_DIR={shlex.quote(str(self.ca_dir))}
  export X509_USER_PROXY={shlex.quote(str(self.proxy))}
  gftpd copy /etc/hosts {url}/hosts
  gftpd ls {url}/
  globus-url-copy -p 4 {url}/hosts file:///tmp/hosts
  curl --capath "$X509_CERT_DIR" --cert "$X509_USER_PROXY" {https_url}/hosts
"""

    def _create_credentials(self) -> None:
        user = self._load_valid_credential("user.pem")
        if not (user and self._load_valid_credential("host.pem")):
            authority = CertificateAuthority.create_self_signed(f"{_SUBJECT_PREFIX}/CN=CA")
            authority.install_in_directory(self.ca_dir)
            hosts = ["localhost", socket.gethostname(), "127.0.0.1", "::1"]
            _write_private_file(
                self._home / "host.pem",
                authority.issue_credential(f"{_SUBJECT_PREFIX}/CN=localhost", hosts).to_pem(),
            )
            _write_private_file(
                self._home / "user.pem", (user := authority.issue_credential(_USER_SUBJECT)).to_pem()
            )
        _write_private_file(self.proxy, make_proxy(user, _PROXY_HOURS).to_pem())

    def _load_valid_credential(self, name: str) -> Credential | None:
        """Return the credential in file `name`, or None if it is invalid or expires before a new proxy."""
        try:
            credential = Credential.from_pem((self._home / name).read_bytes())
            expires = TrustStore(str(self.ca_dir)).verify_chain(credential.chain).expires
        except (FileNotFoundError, AuthenticationError):
            return None
        return credential if expires > time.time() + _PROXY_HOURS * 3600 else None

    def _format_config(self, state_dir: Path) -> str:
        def quote_toml(value: object) -> str:
            return json.dumps(str(value), ensure_ascii=False)

        return f"""\
state_dir = {quote_toml(state_dir)}

[gridftp]
listen = "127.0.0.1:{_select_port(2811) if self._port is None else self._port}"

[https]
listen = "127.0.0.1:{_select_port(8443) if self._port is None else 0}"

[security]
host_cert = {quote_toml(self._home / "host.pem")}
host_key = {quote_toml(self._home / "host.pem")}
ca_dir = {quote_toml(self.ca_dir)}
gridmap = {quote_toml(self._home / "grid-mapfile")}
{'run_as = "root"' if os.geteuid() == 0 else ""}

[[export]]
path = "/"
dsi = "posix"
read = ["*"]
write = ["*"]
options = {{ root = {quote_toml(self._directory)} }}
"""


def _get_account_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return "user"


def _select_port(port: int) -> int:
    """Return `port` if it is free, and otherwise 0, which lets the kernel choose."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return 0
    return port


def _write_private_file(path: Path, content: bytes) -> None:
    """Replace `path` atomically with a file of mode 0600."""
    temporary_path = path.with_name(f"{path.name}.new")
    temporary_path.touch(mode=0o600)
    temporary_path.write_bytes(content)
    temporary_path.replace(path)
