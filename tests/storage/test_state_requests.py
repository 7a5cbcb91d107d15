"""The requests to the front end that operations need on storage without locks. No server runs."""

import os
import time
from contextlib import closing

import pytest

from examples.managed_folder_dsi import ManagedFolder
from gftpd.config.exports import Export
from gftpd.dsi import STAGE_PREFIX, Failure, Identity
from gftpd.ipc.frontend_client import FrontEndClient
from gftpd.ipc.messages import FindUploads, FrontEndResponse, UploadRequest
from gftpd.ipc.rpc_job import RpcJob
from gftpd.state.lock_table import LockTable
from gftpd.state.path_locks import PathLocks
from gftpd.state.records import UploadRecord
from gftpd.storage.context import StorageContext
from gftpd.storage.session import StorageSession
from gftpd.storage.upload import UploadOperation

ALICE = Identity("alice")


class ReadLockedPlugin(ManagedFolder):
    needs_read_lock = True


class FakeFrontEnd(FrontEndClient):
    """Answers each request at once, and records the names of all messages."""

    def __init__(self):
        super().__init__(self._answer_message)
        self.lock_table = LockTable.create_table()
        self.locks = PathLocks(self.lock_table)
        self.message_names, self.upload_records = [], ()

    def _answer_message(self, call, message):
        self.message_names.append(type(message).__name__)
        records = self.upload_records if isinstance(message, FindUploads) else ()
        self.deliver_response(call, FrontEndResponse(records=records))


@pytest.fixture
def frontend():
    frontend = FakeFrontEnd()
    yield frontend
    os.close(frontend.lock_table.descriptor)


@pytest.fixture
def session(tmp_path, frontend):
    (tmp_path / "d").mkdir()
    context, options = StorageContext(frontend, str(tmp_path)), {"root": str(tmp_path)}
    export = Export("/", dsi=f"{__name__}:ReadLockedPlugin", options=options, read=("*",), write=("*",))
    context.backends.replace_exports([export], {})
    with closing(StorageSession(context, ALICE)) as session:
        yield session
    context.backends.replace_exports([], {})


def download_file(session, path):
    with session.open_download(path, RpcJob(1, None)) as source:
        return b"".join(source.read(0, source.size))


@pytest.mark.parametrize(
    ("locked_path", "is_shared", "needs_lock"),
    [("/d/f", False, True), ("/d", False, True), ("/d/f", True, False), ("/d/other", False, False)],
)
def test_download_requests_lock_only_while_its_path_is_locked_exclusively(
    session, frontend, tmp_path, locked_path, is_shared, needs_lock
):
    (tmp_path / "d/f").write_bytes(b"data")
    frontend.locks.request_lock("key", (locked_path,), is_shared, lambda: None)

    content = download_file(session, "/d/f")

    assert content == b"data"
    assert frontend.message_names == ["LockPaths", "UnlockPaths"] * needs_lock


@pytest.mark.parametrize("intermediate_content", [None, b"incomplete"])
def test_download_that_overlaps_whole_write_is_repeated_under_lock(
    session, frontend, tmp_path, monkeypatch, intermediate_content
):
    def send_during_write(dsi, path):
        if frontend.message_names:
            return ManagedFolder.send(dsi, path)
        frontend.locks.request_lock("writer", (path,), False, lambda: None)
        try:
            if intermediate_content:
                (tmp_path / "d/f").write_bytes(intermediate_content)
            return ManagedFolder.send(dsi, path)
        finally:
            (tmp_path / "new").write_bytes(b"new")
            (tmp_path / "new").replace(tmp_path / "d/f")
            frontend.locks.release_lock("writer")

    monkeypatch.setattr(ReadLockedPlugin, "send", send_during_write)

    content = download_file(session, "/d/f")

    assert (content, frontend.message_names) == (b"new", ["LockPaths", "UnlockPaths"])


def test_small_upload_of_whole_content_saves_no_record(session, frontend, tmp_path):
    upload = UploadOperation(session, UploadRequest("/d/f", 4, checkpoint_interval=5), RpcJob(1, None))

    upload.commit_content(b"data")

    assert (tmp_path / "d/f").read_bytes() == b"data"
    assert frontend.message_names == ["LockPaths", "UnlockPaths"]


@pytest.mark.parametrize("announced_size", [4, None])
def test_upload_that_waits_for_data_saves_record_first(session, frontend, announced_size):
    request = UploadRequest("/d/f", announced_size, checkpoint_interval=5)
    upload = UploadOperation(session, request, RpcJob(1, None))

    write = upload.writer.write
    names_before_data = frontend.message_names[:]
    write(0, b"data")
    upload.commit()

    assert names_before_data == ["SaveUpload"]
    assert frontend.message_names[1:] == ["LockPaths", "UnlockPaths", "SaveUpload"]


def test_interrupted_upload_with_postponed_record_saves_it(session, frontend):
    upload = UploadOperation(session, UploadRequest("/d/f", 4, checkpoint_interval=5), RpcJob(1, None))

    upload.abort(Failure("the client is gone"))

    assert frontend.message_names == ["SaveUpload"]


def test_small_upload_saves_record_before_invalidating_interrupted_upload(session, frontend):
    frontend.interrupted_paths = {"/d/f"}

    upload = UploadOperation(session, UploadRequest("/d/f", 4, checkpoint_interval=5), RpcJob(1, None))
    names_before_data = frontend.message_names[:]
    upload.commit_content(b"data")

    assert names_before_data == ["SaveUpload", "InvalidateUploads"]


def test_listing_removes_only_expired_staging_files_without_record(session, frontend, tmp_path):
    orphan, recorded, recent = (STAGE_PREFIX + digit * 24 for digit in "012")
    for name, age_seconds in [(orphan, 90_000), (recorded, 90_000), (recent, 60)]:
        (tmp_path / "d" / name).touch()
        os.utime(tmp_path / "d" / name, (time.time() - age_seconds,) * 2)
    frontend.upload_records = (UploadRecord(recorded, "/d/f", ALICE),)

    entries = list(session.listdir("/d", RpcJob(1, None)))

    assert entries == []
    assert sorted(os.listdir(tmp_path / "d")) == [recorded, recent]
