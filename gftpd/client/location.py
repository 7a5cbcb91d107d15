"""Parses local paths and URLs into a server address and a path."""

import os
import posixpath
import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote, unquote, urlsplit

from gftpd.wire.addresses import Address

_URL_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/]*)(.*)", re.DOTALL)
_DEFAULT_PORTS = {"gsiftp": 2811, "ftp": 21, "davs": 443, "https": 443, "dav": 80, "http": 80}
_BUCKET_PATTERN = re.compile(r"([\w-]*:)?[\w.-]+", re.ASCII)
_QUERY_PATTERN = re.compile(r"\?[\w-]+=")


@dataclass(frozen=True)
class ServerAddress:
    scheme: str
    host: str
    """For s3://, the bucket."""
    port: int
    user: str | None = None
    password: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return self.host if self.scheme == "s3" else str(Address(self.host, self.port))

    @property
    def is_ftp(self) -> bool:
        return self.scheme in ("gsiftp", "ftp")

    @property
    def uses_tls(self) -> bool:
        return self.scheme in ("davs", "https")

    @property
    def ascii_authority(self) -> str:
        """The host and the port as a Host header has them."""
        authority = str(Address(self.host.encode("idna").decode(), self.port))
        return authority.removesuffix(f":{_DEFAULT_PORTS[self.scheme]}")

    @classmethod
    def parse(cls, scheme: str, authority: str) -> "ServerAddress":
        """Parse the authority of a URL. Error messages omit it, because it may contain a password."""
        if scheme == "s3":
            if not _BUCKET_PATTERN.fullmatch(authority):
                raise ValueError("the URL is malformed; write s3://BUCKET/KEY, and set AWS_ENDPOINT_URL")
            return cls(scheme, authority, 0)
        if scheme not in _DEFAULT_PORTS:
            raise ValueError(
                f"{scheme}:// is not supported; use gsiftp://, davs://, https://, s3:// or a local path"
            )
        try:
            parts = urlsplit(f"//{authority}")
            host, port = parts.hostname, parts.port
            is_valid = host and host.encode("idna") and parts.netloc == authority
        except ValueError:
            is_valid = False
        if not (is_valid and host):
            raise ValueError(f"the URL is malformed; write {scheme}://HOST[:PORT]/PATH")
        user, password = (part and _unescape_url_part(part) for part in (parts.username, parts.password))
        return cls(scheme, host, port or _DEFAULT_PORTS[scheme], user, password)


class Location(NamedTuple):
    server: ServerAddress | None
    path: str

    def __str__(self) -> str:
        if self.server is None:
            return self.path
        path = quote(self.path.removeprefix("/"), safe="/~=+,:@", errors="surrogateescape")
        return f"{self.server.scheme}://{self.server}/{path}"

    @property
    def name(self) -> str:
        return self.path.rstrip("/").rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self.server, posixpath.dirname(self.path.rstrip("/")) or "/")

    def join_name(self, name: str) -> "Location":
        return Location(self.server, self.path + name if self.path.endswith("/") else f"{self.path}/{name}")


PathOrUrl = str | os.PathLike[str] | Location


def parse_location(path_or_url: PathOrUrl) -> Location:
    """Parse a path or URL. A trailing slash is preserved, because it denotes a directory."""
    if isinstance(path_or_url, Location):
        return path_or_url
    path = os.fspath(path_or_url)
    if match := _URL_PATTERN.fullmatch(path):
        scheme, authority, path = match[1].lower(), match[2], _unescape_url_part(match[3]) or "/"
        if scheme != "file":
            server = ServerAddress.parse(scheme, authority)
            if scheme.startswith(("http", "dav")) and _QUERY_PATTERN.search(match[3]):
                raise ValueError("a URL with a query is not supported; pass a token in BEARER_TOKEN")
            return Location(server, path[1:] if server.is_ftp and path.startswith("/~") else path)
        if authority not in ("", "localhost"):
            raise ValueError("a file URL names no host; write file:///PATH")
    if not path:
        raise ValueError("the path is empty")
    return Location(None, os.path.join(os.getcwd(), path) if path[0] != "/" else path)


def split_url(text: str) -> tuple[str, str] | None:
    """Return the scheme with the authority, and the path with its escapes, or None for a local path."""
    match = _URL_PATTERN.fullmatch(text)
    return (text[: match.start(3)], match[3]) if match else None


def _unescape_url_part(text: str) -> str:
    return unquote(text, errors="surrogateescape")
