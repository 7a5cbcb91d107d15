"""`UploadOperation` on a POSIX export, without a server."""

import errno
from contextlib import closing, suppress

import pytest

from gftpd.config.exports import Export
from gftpd.dsi import Failure, Identity
from gftpd.ipc.frontend_client import FrontEndClient
from gftpd.ipc.messages import Cancel, ConfirmClient, UploadRequest
from gftpd.ipc.rpc_job import RpcJob
from gftpd.storage.context import StorageContext
from gftpd.storage.session import StorageSession
from gftpd.storage.upload import UploadOperation


@pytest.fixture
def session(tmp_path):
    frontend = FrontEndClient(lambda _call, message: pytest.fail(f"unexpected request {message}"))
    context = StorageContext(frontend, str(tmp_path))
    export = Export("/", options={"root": str(tmp_path)}, read=("alice",), write=("alice",))
    context.backends.replace_exports([export], {})
    with closing(StorageSession(context, Identity("alice"))) as session:
        yield session
    context.backends.replace_exports([], {})


@pytest.mark.parametrize(("announced_size", "expected_content"), [(None, b"old"), (2, b"old"), (4, b"data")])
def test_stream_upload_of_dead_client_is_published_only_at_announced_size(
    session, tmp_path, announced_size, expected_content
):
    def cancel_on_confirmation(_call, message):
        if isinstance(message, ConfirmClient):
            job.apply_control(Cancel(errno.ECANCELED, "the control connection was closed"))

    (tmp_path / "f").write_bytes(b"old")
    job = RpcJob(1, cancel_on_confirmation)
    upload = UploadOperation(session, UploadRequest("/f", announced_size, is_stream_mode=True), job)
    upload.writer.write(0, b"data")

    with suppress(Failure):
        upload.commit()

    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"f": expected_content}
