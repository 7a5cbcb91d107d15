"""The path lock of an upload with an event, whose commit fails. No server runs."""

import errno
from contextlib import closing
from unittest.mock import AsyncMock, MagicMock

import pytest
from twisted.internet.defer import succeed

from gftpd.config.events import EventsSection
from gftpd.config.exports import Export
from gftpd.dsi import Failure, Identity
from gftpd.frontend import node_requests
from gftpd.ipc.frontend_client import FrontEndClient
from gftpd.ipc.messages import UploadRequest
from gftpd.ipc.rpc_job import RpcJob
from gftpd.state.path_locks import PathLocks
from gftpd.storage.context import StorageContext
from gftpd.storage.session import StorageSession
from gftpd.storage.upload import UploadOperation


def connect_frontend(locks, events):
    """Return a client whose requests a `NodeRequestHandler` runs synchronously."""
    frontend = FrontEndClient(lambda call, message: node.on_request(node, call, message))
    node = MagicMock(loss_reason=None, send=lambda response, call: frontend.deliver_response(call, response))
    node_requests.NodeRequestHandler(MagicMock(path_locks=locks, events=events)).add_node(node)
    return frontend


def test_timed_out_commit_holds_lock_until_sink_is_aborted(tmp_path, monkeypatch):
    """Until the abort, the store may still run the commit, and so replace the next writer's file."""
    monkeypatch.setattr(
        node_requests, "TokenRulePublisher", lambda *_: MagicMock(publish_forever=AsyncMock())
    )
    locks, events, lock_counts_at_abort = PathLocks(), MagicMock(), []
    events.add_pending_events.side_effect = events.resolve_events.side_effect = lambda *_: succeed(None)
    context = StorageContext(connect_frontend(locks, events), str(tmp_path))
    export = Export(
        "/",
        dsi="examples.managed_folder_dsi:ManagedFolder",
        options={"root": str(tmp_path)},
        write=("*",),
        events=EventsSection(webhook="http://unused"),
    )
    context.backends.replace_exports([export], {})
    with closing(StorageSession(context, Identity("alice"))) as session:
        upload = UploadOperation(session, UploadRequest("/f", 4), RpcJob(1, None))
        sink, abort_sink = upload._sink, upload._sink.abort
        sink.commit = MagicMock(side_effect=Failure("no response", errno.ETIMEDOUT))
        sink.abort = lambda: (lock_counts_at_abort.append(len(locks.list_keys())), abort_sink())

        with pytest.raises(Failure, match="no response"):
            upload.commit_content(b"data")
    context.backends.replace_exports([], {})

    assert (lock_counts_at_abort, locks.list_keys()) == ([1], [])
    assert events.resolve_events.call_args.args[2] == [errno.ETIMEDOUT]
