"""Send a file to the remote server, and verify the checksums that it reports."""

import errno
from contextlib import suppress

from gftpd.dsi import Failure, Source
from gftpd.net.connection import Connection
from gftpd.net.sending import send_stream
from gftpd.runtime.job import Job
from gftpd.storage.tape import open_with_recall
from gftpd.webdav.digests import compare_checksums, format_repr_digest
from gftpd.webdav.exchange import SERVER_NAME
from gftpd.webdav.framing import Headers
from gftpd.webdav.request import Request
from gftpd.webdav.tpc.http_client import RemoteResource, Response
from gftpd.webdav.tpc.options import ThirdPartyCopyOptions

_MISSING_PARENT_STATUSES = (404, 409)


def push_file(
    request: Request, remote: RemoteResource, options: ThirdPartyCopyOptions, job: Job
) -> str | None:
    """Send the request's file to `remote`, verify it, and return its Adler-32 if that is known."""
    with open_with_recall(request.storage, request.path, job) as source:
        checksums = {name: request.compute_checksum(source, name, job) for name in options.checksums}
        compare_checksums(options.checksums, checksums, "the source")
        if stored_adler32 := source.checksum("adler32"):
            checksums = {"adler32": stored_adler32} | checksums
        job.expected_bytes = source.size
        put_response = _upload_file(remote, source, checksums, options.overwrite, job)
        remote_checksums = remote.fetch_checksums(job)
        options.check_remote_checksums(remote_checksums)
        for name in remote_checksums.keys() - checksums.keys():
            checksums[name] = request.compute_checksum(source, name, job)
        try:
            compare_checksums(checksums, remote_checksums, "the destination")
        except Failure as error:
            if _delete_own_version(remote, put_response.headers, job):
                raise
            raise Failure(f"{error}; it was not deleted, as it may be another upload", error.errno) from None
    return checksums.get("adler32")


def _upload_file(
    remote: RemoteResource, source: Source, checksums: dict[str, str], overwrite: bool, job: Job
) -> Response:
    """PUT the file, creating missing parent directories, and return the successful response."""
    headers = {"Content-Length": str(source.size)}
    if checksums:  # a server that supports Repr-Digest rejects a corrupt file before publishing it
        headers |= format_repr_digest(next(iter(checksums.items())))
    if not overwrite:
        headers["If-None-Match"] = "*"
        if remote.fetch_status("HEAD", job) == 200:  # for servers that ignore If-None-Match
            raise Failure("on the remote server", errno.EEXIST)
    if source.size:  # XRootD never responds to an empty PUT with Expect
        headers["Expect"] = "100-continue"
    response = _send_put(remote, source, headers, job)
    if response.status in _MISSING_PARENT_STATUSES and _create_parents(remote, job):
        response = _send_put(remote, source, headers, job)
    response.check_status(200, 201, 204)
    if response.is_early:
        raise Failure("the remote server reported success before the body was sent")
    return response


def _send_put(remote: RemoteResource, source: Source, headers: Headers, job: Job) -> Response:
    def send_body(connection: Connection) -> None:
        send_stream(connection, source, [(0, source.size)], job)

    with remote.send_request("PUT", headers, job, send_body if source.size else None) as response:
        return response


def _create_parents(remote: RemoteResource, job: Job) -> bool:
    """Create the missing ancestors of the remote file. Return whether the PUT is worth repeating."""
    missing_urls, url = [], remote.url.parent
    while url and (status := remote.fetch_status("MKCOL", job, url)) in _MISSING_PARENT_STATUSES:
        missing_urls.append(url)
        url = url.parent
    if url is None:
        return False
    while missing_urls and status in (201, 405):
        url = missing_urls.pop()
        status = remote.fetch_status("MKCOL", job, url)
    if status in (201, 405):  # 405: it exists, perhaps created by a concurrent copy
        return True
    if remote.fetch_status("HEAD", job, url) == 404:
        raise Failure(f"the remote parent directory is missing, and MKCOL got status {status}", errno.ENOENT)
    return False


def _delete_own_version(remote: RemoteResource, put_headers: Headers, job: Job) -> bool:
    """Delete the version that the PUT created, if no other version can be hit. Return True if deleted.

    That requires a DELETE that evaluates If-Match atomically. Many servers ignore the header, and the only
    test for that would delete the file, so only gftpd is trusted.
    """
    etag = put_headers.get("etag", "")
    if etag.startswith('"') and put_headers.get("server", "").startswith(f"{SERVER_NAME}/"):
        with suppress(OSError), remote.send_request("DELETE", {"If-Match": etag}, job) as response:
            return response.status == 204
    return False
