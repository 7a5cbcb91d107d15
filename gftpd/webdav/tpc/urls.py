"""Remote URLs, and the rules for which addresses and headers a third-party copy may use."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self
from urllib.parse import quote, urljoin, urlsplit

from gftpd.auth.peer_policy import get_peer_rejection_reason
from gftpd.dsi import Denied, Invalid
from gftpd.webdav.framing import Headers

_SCHEMES = {"https": True, "davs": True, "http": False, "dav": False}
_SIGNATURE_PARAMETER = re.compile(r"[?&](x-amz-signature|x-goog-signature|signature|sig|temp_url_sig)=", re.I)
"""Marks a presigned URL of S3, Google Cloud Storage, Azure or Swift."""
_HOST_PATTERN = re.compile(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?|[0-9a-f:.]+", re.ASCII)
_TRANSFER_HEADER_PREFIX = "transferheader"
_RESERVED_HEADERS = {
    "host",
    "content-length",
    "transfer-encoding",
    "connection",
    "upgrade",
    "expect",
    "range",
    "",
}


class Url(NamedTuple):
    is_secure: bool
    host: str
    port: int
    target: str
    """The path and the query, which may hold a token."""

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            parts = urlsplit(text)
            is_secure, host, port = _SCHEMES[parts.scheme], parts.hostname or "", parts.port
            if not _HOST_PATTERN.fullmatch(host) or parts.username is not None:
                raise ValueError
        except (KeyError, ValueError):
            raise Invalid("expected an https or http URL without a user name") from None
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        target = quote(target, safe="%/?&=+:;,@!$'()*[]", encoding="latin-1")
        return cls(is_secure, host, port or (443 if is_secure else 80), target)

    def __str__(self) -> str:
        """Return the URL without its query, so that it is safe to log."""
        return f"{'https' if self.is_secure else 'http'}://{self.authority}{self.target.partition('?')[0]}"

    @property
    def origin(self) -> tuple[bool, str, int]:
        return self.is_secure, self.host, self.port

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.is_secure else 80) else f"{host}:{self.port}"

    @property
    def parent(self) -> "Url | None":
        """The URL of the parent collection, with the same query. None if the parent is the root."""
        path, separator, query = self.target.partition("?")
        parent_path = path.rstrip("/").rpartition("/")[0]
        return self._replace(target=f"{parent_path}/{separator}{query}") if parent_path else None

    def resolve_redirect(self, location: str) -> "Url":
        try:
            return Url.parse(urljoin(str(self), location))
        except (Invalid, ValueError):
            raise Invalid("the remote server's redirect is not an https or http URL") from None


def get_transfer_headers(headers: Headers) -> Headers:
    """Return the TransferHeader* headers without their prefix, to be sent to the remote server."""
    selected = {
        name.removeprefix(_TRANSFER_HEADER_PREFIX): value
        for name, value in headers.items()
        if name.startswith(_TRANSFER_HEADER_PREFIX)
    }
    if not _RESERVED_HEADERS.isdisjoint(selected):
        raise Invalid("a TransferHeader may not set how a message is addressed or framed")
    if "authorization" in selected:  # WLCG tests send "bearer", which XRootD 5 rejects
        selected["authorization"] = re.sub("^bearer ", "Bearer ", selected["authorization"])
    return selected


def can_send_credentials(redirect_chain: Sequence[Url]) -> bool:
    """Return whether the transfer headers may be sent to the last URL of `redirect_chain`.

    Plain HTTP gets them only if the client named that server, and nothing after another plain hop gets them,
    since an attacker on the network can forge its redirect. A presigned target rejects a second credential.
    """
    if any(_SIGNATURE_PARAMETER.search(url.target) for url in redirect_chain[1:]):
        return False
    return all(url.is_secure or url.origin == redirect_chain[0].origin for url in redirect_chain)


def filter_permitted_addresses(addresses: Sequence[str], client: str, allow_local: bool) -> list[str]:
    """Return the `addresses` that `client` may make this server connect to. Raise Denied if none."""
    rejections = {address: get_peer_rejection_reason(address, client, allow_local) for address in addresses}
    if all(rejections.values()):
        raise Denied(rejections[addresses[0]] or "")
    return [address for address, rejection in rejections.items() if not rejection]
