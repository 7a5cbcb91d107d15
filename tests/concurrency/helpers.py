"""Requests and uploads for tests that order two operations themselves."""

import contextlib

from tests.support.ftp_client import RawFtpClient
from tests.support.mode_e_upload import ModeEUpload
from tests.webdav.client import Dav


def send_request(endpoint, method, path, body=None, *, user="alice", token=None, **headers):
    """Send one request on a connection of its own, and return the response."""
    dav = Dav(endpoint, user, token=token)
    with contextlib.closing(dav.connection):
        return dav(method, path, body, **headers)


def interrupt_upload(endpoint, name, content, byte_count, user="alice"):
    """Upload the first `byte_count` bytes of `content`, wait for their restart marker, and disconnect."""
    with RawFtpClient.login(endpoint, endpoint.pki, user) as ftp:
        upload = ModeEUpload(ftp, f"STOR {endpoint.path(name)}", len(content))
        reply = upload.send(content, (0, byte_count)).wait_for_marker((0, byte_count)).disconnect_data()
    assert reply.code == 426, reply


def read_files(directory):
    """Return the content of each file below `directory`, by its relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}
