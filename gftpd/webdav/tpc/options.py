"""The options of a third-party copy, parsed from the COPY request."""

from dataclasses import dataclass
from typing import Self

from gftpd.dsi import Invalid, Unsupported
from gftpd.webdav.methods.put import parse_request_checksums
from gftpd.webdav.request import Request

MAX_STREAMS = 16


@dataclass(frozen=True)
class ThirdPartyCopyOptions:
    streams: int
    overwrite: bool
    requires_checksum: bool
    checksums: dict[str, str]
    """The checksums that the client expects, by algorithm."""

    @classmethod
    def from_request(cls, request: Request) -> Self:
        # gfal2 sends gridsite whenever it has no token for the remote server, which may need none.
        credentials = request.headers.get("credential", "none").lower().split(",")
        if any(credential.strip() not in ("none", "gridsite") for credential in credentials):
            raise Invalid("credentials are not delegated here: send TransferHeaderAuthorization")
        streams = request.headers.get("x-number-of-streams", "1")
        if not (streams.isascii() and streams.isdecimal() and len(streams) < 10):
            raise Invalid("X-Number-Of-Streams must be a number")
        checksums = parse_request_checksums(request)
        max_streams = MAX_STREAMS if len(checksums) <= 1 else 1  # several need the data in order
        return cls(
            max(1, min(int(streams), max_streams, request.context.storage.limits.streams)),
            request.parse_overwrite(),
            request.parse_flag("RequireChecksumVerification", {"true": True, "false": False}, False),
            checksums,
        )

    def check_remote_checksums(self, remote_checksums: dict[str, str]) -> None:
        """Raise if the client requires verification and the remote server reports no checksum."""
        if self.requires_checksum and not remote_checksums:
            raise Unsupported("the remote server reports no checksum, and the client requires one")
