"""The options of a WebDAV export."""

from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta

from gftpd.dsi import Options


class WebDAVOptions(Options, frozen=True):
    url: str
    username: str | None = None
    password: str | None = None
    token_file: str | None = None
    cert: str | None = None
    key: str | None = None
    delegated: bool = False
    ca: str | None = None
    timeout: Annotated[float, Meta(gt=0)] = 30.0
    attempts: Annotated[int, Meta(ge=1)] = 4
    spool_dir: str | None = None
    spool_limit: Annotated[int, Meta(ge=0)] = 16 << 30

    def __post_init__(self) -> None:
        url = urlsplit(self.url)
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError("url must be http://HOST/PATH or https://HOST/PATH")
        if url.username or url.query or url.fragment:
            raise ValueError("url cannot contain a user name, a query or a fragment")
        if (self.username is None) != (self.password is None):
            raise ValueError("username and password must be set together")
        if self.key and not self.cert:
            raise ValueError("key requires cert")
        if sum(map(bool, (self.username, self.token_file, self.cert, self.delegated))) > 1:
            raise ValueError("set at most one of username, token_file, cert and delegated")
        if (self.cert or self.delegated) and url.scheme != "https":
            raise ValueError("cert and delegated require an https url")

    def __repr__(self) -> str:
        return f"WebDAVOptions(url={self.url!r})"  # Omits the password.
