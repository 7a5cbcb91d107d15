"""Asks an HTTPS server to pull a file from another, by third-party COPY."""

import errno
import re
from collections.abc import Iterator

import msgspec

from dsi_plugins.http_connection import Response
from dsi_plugins.webdav.digests import make_digest_header
from gftpd.client.errors import LoginError, get_error_message
from gftpd.client.file_task import FileTask
from gftpd.client.storage.http import HttpStorage
from gftpd.dsi import Failure

_MACAROON_REQUEST = b'{"caveats": ["activity:LIST,DOWNLOAD"], "validity": "PT180M"}'
_MAX_MACAROON_RESPONSE_BYTES = 64 << 10
_MAX_LINE_BYTES = 64 << 10
_PROGRESS_PATTERN = re.compile(r"Stripe Bytes Transferred: *([0-9]{1,19})")


class _MacaroonResponse(msgspec.Struct):
    macaroon: str


def pull_file(
    source: HttpStorage, destination: HttpStorage, task: FileTask, algorithm: str | None, streams: int | None
) -> None:
    """Copy `task` to its temporary path. gftpd also gets the source's checksum, and verifies it."""
    source_url, job = source.get_url(task.source.path), task.attempt_job
    headers = {"Source": source_url, "Credential": "none", "RequireChecksumVerification": "false"}
    if streams:
        headers["X-Number-Of-Streams"] = str(streams)
    if token := _get_source_token(source, source_url):
        headers["TransferHeaderAuthorization"] = f"Bearer {token}"
    if algorithm and destination.http.is_gftpd:
        headers |= make_digest_header(algorithm, task.source_checksums[algorithm])
    url = destination.get_url(destination.get_temporary_path(task, job))
    try:
        with destination.http.open("COPY", url, headers, b"") as response:
            _wait_for_result(response, task, token)
    except LoginError:
        raise
    except OSError as error:
        raise Failure(f"third-party COPY failed: {get_error_message(error)}", error.errno) from None
    if algorithm and destination.http.is_gftpd:
        task.destination_checksums[algorithm] = task.source_checksums[algorithm]


def _get_source_token(source: HttpStorage, url: str) -> str | None:
    """Return the user's token, or else a macaroon for reading `url`, or None if the server issues none."""
    if token := source.http.load_token():
        return token.value
    if not (source.http.has_proxy or source.http.server.user):
        return None
    headers = {"Content-Type": "application/macaroon-request"}
    try:
        with source.http.open("POST", url, headers, _MACAROON_REQUEST) as response:
            document = response.read(_MAX_MACAROON_RESPONSE_BYTES)
        macaroon = msgspec.json.decode(document, type=_MacaroonResponse).macaroon
    except (OSError, ValueError, msgspec.DecodeError, RecursionError):
        return None  # the file may be public
    return macaroon if macaroon.isascii() and macaroon.isprintable() else None


def _wait_for_result(response: Response, task: FileTask, token: str | None) -> None:
    """Follow the performance markers until the line that reports success or failure."""
    job = task.attempt_job
    for line in _read_lines(response):
        job.raise_if_failed()
        if match := _PROGRESS_PATTERN.match(line):
            job.bytes_transferred = int(match[1])
        elif line.lower().startswith("success"):
            response.read(_MAX_LINE_BYTES)  # the end of the body, so that the connection is reused
            return
        elif line.lower().startswith(("fail", "aborted")):
            cause = line.replace(token, "(the token)") if token else line
            raise Failure(cause.removeprefix("failure:").strip()[:300])
    raise Failure("the response ended without a result", errno.EPROTO)


def _read_lines(response: Response) -> Iterator[str]:
    unread = b""
    while data := response.read_available(_MAX_LINE_BYTES):
        *lines, unread = (unread[:_MAX_LINE_BYTES] + data).split(b"\n")
        yield from (line.decode(errors="replace").strip() for line in lines)
    yield unread.decode(errors="replace").strip()
