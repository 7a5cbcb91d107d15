"""Recalls files from tape through the WLCG Tape REST API."""

import errno
from collections.abc import Sequence
from typing import TypeVar
from urllib.parse import quote, urlsplit

import msgspec

from gftpd.client.errors import ErrorWithHint
from gftpd.client.storage.base import RecallPoller
from gftpd.client.storage.http_client import UserHttpClient

T = TypeVar("T")

_DISCOVERY_PATH = "/.well-known/wlcg-tape-rest-api"
_MAX_FILES_PER_REQUEST = 200
_MAX_DOCUMENT_BYTES = 16 << 20


class _Endpoint(msgspec.Struct):
    uri: str
    version: str


class _Discovery(msgspec.Struct):
    endpoints: list[_Endpoint]


class _StageResponse(msgspec.Struct, rename="camel"):
    request_id: str


class _FileStatus(msgspec.Struct, rename="camel"):
    path: str
    state: str | None = None
    on_disk: bool | None = None
    error: str | None = None


class _RequestStatus(msgspec.Struct):
    files: list[_FileStatus]


def start_tape_recall(http: UserHttpClient, paths: Sequence[str]) -> RecallPoller | None:
    """Submit stage requests for `paths`. Return None if the server has no Tape REST API."""
    if (api_url := _discover_api(http)) is None:
        return None
    encoded_paths = [quote(path, errors="surrogateescape") for path in paths]
    status_urls = []
    for start in range(0, len(paths), _MAX_FILES_PER_REQUEST):
        files = [{"path": path} for path in encoded_paths[start : start + _MAX_FILES_PER_REQUEST]]
        response = _fetch_document(http, f"{api_url}/stage", _StageResponse, {"files": files})
        status_urls.append(f"{api_url}/stage/{quote(response.request_id, safe='')}")

    def poll_requests() -> list[bool | OSError]:
        statuses = {
            file.path: file
            for url in status_urls
            for file in _fetch_document(http, url, _RequestStatus).files
        }
        return [_get_result(statuses.get(path)) for path in encoded_paths]

    return poll_requests


def _discover_api(http: UserHttpClient) -> str | None:
    try:
        endpoints = _fetch_document(http, http.get_url(_DISCOVERY_PATH), _Discovery).endpoints
    except FileNotFoundError:
        return None
    url = next((endpoint.uri.rstrip("/") for endpoint in endpoints if endpoint.version == "v1"), "")
    try:
        parts = urlsplit(url)
        is_valid = url.startswith("https://") and url.isascii() and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ErrorWithHint(
            "the server names no HTTPS tape API of version 1; tell its operator", errno.EPROTO
        )
    if parts.hostname != http.server.host and http.load_token():
        raise ErrorWithHint(
            f"the tape API is on {parts.hostname}, which does not get the token; name that host in the URL"
        )
    return url


def _fetch_document(http: UserHttpClient, url: str, document_type: type[T], body: object = None) -> T:
    """Send GET, or POST if there is a `body`, and decode the JSON response."""
    if body is None:
        request = http.open("GET", url)
    else:
        request = http.open("POST", url, {"Content-Type": "application/json"}, msgspec.json.encode(body))
    with request as response:
        try:
            return msgspec.json.decode(response.read(_MAX_DOCUMENT_BYTES), type=document_type)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            message = f"the tape API sent a malformed response: {error}; tell the server's operator"
            raise ErrorWithHint(message, errno.EPROTO) from None


def _get_result(status: _FileStatus | None) -> bool | OSError:
    if status is None:
        return ErrorWithHint("the tape API omits the file; tell the server's operator", errno.EPROTO)
    if status.error or status.state in ("FAILED", "CANCELLED", "CANCELED"):
        cause = (status.error or str(status.state))[:300]
        return ErrorWithHint(
            f"the recall failed: {cause}; try again, or tell the server's operator", errno.EIO
        )
    return status.state == "COMPLETED" or bool(status.on_disk)
