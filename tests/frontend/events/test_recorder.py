import errno
from unittest.mock import MagicMock

from pytest_twisted import ensureDeferred

from gftpd.config.endpoint import Config
from gftpd.config.exports import Export
from gftpd.dsi import Denied, Entry, Identity
from gftpd.frontend.events import recorder
from gftpd.frontend.events.outbox import Outbox
from gftpd.frontend.state.worker import StateWorker
from gftpd.ipc.messages import AddEvents, CallResult
from gftpd.state.database import SqliteDatabase
from gftpd.state.path_locks import PathLocks
from gftpd.state.records import FileEvent, strip_credential


@ensureDeferred
async def test_in_doubt_event_is_resolved_with_delegated_proxy_despite_waiting_writer(tmp_path, monkeypatch):
    path_locks, granted_keys = PathLocks(), []

    class LockingSession:
        """Like a session on a WebDAV store, it needs the proxy and takes a shared lock for each query."""

        def __init__(self, _pool, identity):
            self._identity = identity

        async def run_query(self, query):
            if not self._identity.credential:
                raise Denied("this store requires the proxy")
            path_locks.request_lock((query, "writer"), ("/f",), False, lambda: None)
            path_locks.request_lock(query, ("/f",), True, lambda: granted_keys.append(query))
            return CallResult(entry=Entry("f", size=4), text="0a0b0c0d")

        def close(self):
            pass

    monkeypatch.setattr(recorder, "ClientSession", LockingSession)
    pool = MagicMock(config=Config(exports=(Export("/"),)))
    worker = StateWorker(SqliteDatabase(tmp_path), lambda: 60)
    outbox = Outbox(worker, pool)
    event_recorder = recorder.EventRecorder(outbox, pool, path_locks)
    alice = Identity("alice", credential=b"private key")
    event = FileEvent("id", "/", "/f", strip_credential(alice), 0.0, 4, None)
    node = MagicMock()

    await event_recorder.add_pending_events(node, -1, AddEvents([event], alice, ()))
    await event_recorder.resolve_events(node, -1, [errno.EIO])
    await worker.close(60)

    assert (event.is_published, event.adler32) == (True, "0a0b0c0d")
    assert len(granted_keys) == 2
    stored_bytes = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"0a0b0c0d" in stored_bytes and b"private key" not in stored_bytes
