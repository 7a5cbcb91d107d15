"""The WLCG storage resource report (SRR 4.2), served as a plain file that gfal2 can stat and read."""

import json
import time
from collections.abc import Iterable
from http import HTTPStatus as Status

from gftpd import __version__
from gftpd.auth.tokens.scopes import Activity
from gftpd.config.exports import Export
from gftpd.dsi import Denied, Entry
from gftpd.state.usage import get_free_bytes
from gftpd.webdav.exchange import HttpError
from gftpd.webdav.methods.properties import send_file_properties
from gftpd.webdav.ranges import format_content_range, parse_ranges
from gftpd.webdav.request import Request

SPACE_REPORT_PATH = "/.well-known/wlcg-srr.json"
_ALLOWED_METHODS = ("GET", "HEAD", "PROPFIND")
_SIZE_DIGITS = 64
"""The two sizes of each share are padded to this many characters."""


def handle_space_report(request: Request) -> None:
    exchange = request.exchange
    if exchange.method not in _ALLOWED_METHODS:
        raise HttpError(
            Status.METHOD_NOT_ALLOWED, "the report is read-only", {"Allow": ", ".join(_ALLOWED_METHODS)}
        )
    now = int(time.time())
    body = _format_report(request, now)
    headers = {"Content-Type": "application/json", "Cache-Control": "no-store"}
    if exchange.method == "PROPFIND":
        send_file_properties(request, Entry(SPACE_REPORT_PATH.rpartition("/")[2], size=len(body), mtime=now))
        return
    byte_ranges = parse_ranges(request.headers["range"], len(body)) if "range" in request.headers else None
    if exchange.method == "GET" and byte_ranges and len(byte_ranges) == 1:
        [(start, end)] = byte_ranges
        headers["Content-Range"] = format_content_range((start, end), len(body))
        exchange.send_response(Status.PARTIAL_CONTENT, headers, body[start:end])
    else:
        exchange.send_response(Status.OK, headers, body)


def get_share_name(export: Export, exports: Iterable[Export]) -> str:
    """Return the name of `export`, or its path if another of `exports` has the same name."""
    is_ambiguous = any(other.name == export.name and other.path != export.path for other in exports)
    return export.path if is_ambiguous else export.name


def _format_report(request: Request, now: int) -> bytes:
    """Describe the exports that the client may stat.

    The length does not depend on the sizes, so it is the same for a client's stat and for its read.
    """
    exports = [
        export
        for export in request.storage.namespace.list_granted_exports(request.storage.identity)
        if request.is_allowed(Activity.STAT, export.path)
    ]
    if not exports:
        raise Denied("no grant on any export")
    shares = [share for export in exports if (share := _describe_share(request, export, now))]
    endpoint = {
        "name": "webdav",
        "endpointurl": f"https://{request.headers.get('host', '')}/",
        "interfacetype": "webdav",
        "assignedshares": [share["name"] for share in shares],
    }
    service = {
        "implementation": "gftpd",
        "implementationversion": __version__,
        "latestupdate": now,
        "storageendpoints": [endpoint],
        "storageshares": shares,
    }
    padding = sum(_SIZE_DIGITS - len(f"{share['totalsize']}{share['usedsize']}") for share in shares)
    return (json.dumps({"storageservice": service}, indent=2) + " " * padding + "\n").encode()


def _describe_share(request: Request, export: Export, now: int) -> dict[str, object] | None:
    """Return None if the usage of `export` is unknown."""
    usage = request.context.storage.usage
    if (used_bytes := usage.find_used_bytes(export)) is None:
        return None
    free_bytes = get_free_bytes(export, used_bytes, usage.get_totals(export).storage_free_bytes)
    groups = (grant for grant in export.read + export.write if grant.startswith("/"))
    return {
        "name": get_share_name(export, request.storage.namespace.exports),
        "path": [export.path],
        "timestamp": now,
        "totalsize": used_bytes + (free_bytes or 0),
        "usedsize": used_bytes,
        "vos": sorted({group.split("/")[1] for group in groups}),
    }
