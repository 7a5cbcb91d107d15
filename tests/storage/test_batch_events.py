"""The events of a batch of small uploads to a POSIX export. No server runs."""

import errno
import os
import zlib
from contextlib import closing

import pytest

from gftpd.auth.namespace import Namespace
from gftpd.config.events import EventsSection
from gftpd.config.exports import Export
from gftpd.dsi import Direction, Failure, Identity
from gftpd.ipc.frontend_client import FrontEndClient
from gftpd.ipc.messages import FrontEndResponse
from gftpd.runtime.job import Job
from gftpd.storage.context import StorageContext
from gftpd.storage.file_events import NOT_PUBLISHED
from gftpd.storage.session import StorageSession
from gftpd.storage.small_files import find_small_file_export


class FakeFrontEnd(FrontEndClient):
    """Answers each request with `response`, and records all messages and their call numbers."""

    def __init__(self):
        super().__init__(self._answer_message)
        self.messages, self.calls, self.response = [], [], FrontEndResponse()

    def _answer_message(self, call, message):
        self.messages.append(message)
        self.calls.append(call)
        self.deliver_response(call, self.response)


@pytest.fixture
def frontend():
    return FakeFrontEnd()


@pytest.fixture
def store_files(tmp_path, frontend):
    """A function that stores a dict of paths and contents as one batch, and returns the stored count."""
    context, job, events = (
        StorageContext(frontend, str(tmp_path)),
        Job(),
        EventsSection(webhook="http://unused"),
    )
    context.backends.replace_exports(
        [Export("/", options={"root": str(tmp_path)}, write=("*",), events=events)], {}
    )

    def store(files):
        export = find_small_file_export(session, Direction.RECEIVE)
        return len(
            export.store_files(list(files), list(map(memoryview, files.values())), job, job.raise_if_failed)
        )

    with closing(StorageSession(context, Identity("alice"))) as session:
        session.begin_operation("/f", Namespace.authorize_write, job, lambda _: None)[0].close()
        yield store
    context.backends.replace_exports([], {})


def test_batch_locks_all_paths_and_confirms_events_of_only_published_final_files(
    store_files, frontend, tmp_path
):
    (tmp_path / "directory").mkdir()
    files = {"/empty": b"", "/.tmp.a": b"a", "/b": b"bb", "/directory": b"c", "/d": b"d"}

    stored_count = store_files(files)

    request, result = frontend.messages
    assert stored_count == 3
    assert sorted(os.listdir(tmp_path)) == [".tmp.a", "b", "directory", "empty"]
    assert request.lock_paths == tuple(files)
    assert [event.path for event in request.events] == ["/b", "/directory", "/d"]
    assert (request.events[0].size, request.events[0].adler32) == (2, f"{zlib.adler32(b'bb'):08x}")
    assert result.errnos == [0, NOT_PUBLISHED, NOT_PUBLISHED]


@pytest.mark.parametrize(("lease_seconds", "waits_for_save"), [(None, False), (3600.0, True)])
def test_batch_waits_for_saved_confirmation_only_in_cluster(
    store_files, frontend, lease_seconds, waits_for_save
):
    frontend.response = FrontEndResponse(lease_seconds=lease_seconds)

    store_files({"/a": b"a"})

    assert (frontend.messages[-1].errnos, bool(frontend.calls[-1])) == ([0], waits_for_save)


def test_batch_whose_events_cannot_be_stored_publishes_nothing(store_files, frontend, tmp_path):
    frontend.response = FrontEndResponse(errno.EAGAIN, "the disk is full")

    with pytest.raises(Failure, match="cannot record the file's event: the disk is full"):
        store_files({"/a": b"a", "/b": b"b"})

    assert os.listdir(tmp_path) == []
    assert frontend.messages[-1].errnos == [NOT_PUBLISHED] * 2


def test_batch_with_expired_cluster_lease_publishes_nothing(store_files, frontend, tmp_path, monkeypatch):
    frontend.response = FrontEndResponse(lease_seconds=1e-9)
    monkeypatch.setattr("gftpd.storage.lock_lease.LockLease._renew_lease", lambda *_: None)

    with pytest.raises(Failure, match="could not renew its path locks"):
        store_files({"/a": b"a", "/b": b"b"})

    assert os.listdir(tmp_path) == []
