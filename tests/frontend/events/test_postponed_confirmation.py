"""The front end's handling of `ResolveEvents`, on a real state store."""

from unittest.mock import AsyncMock, MagicMock

import pytest
from pytest_twisted import ensureDeferred
from twisted.internet.defer import Deferred

from gftpd.config.endpoint import Config
from gftpd.config.exports import Export
from gftpd.dsi import Identity
from gftpd.frontend import node_requests
from gftpd.frontend.events.outbox import Outbox
from gftpd.frontend.events.recorder import EventRecorder
from gftpd.frontend.state import worker as worker_module
from gftpd.ipc.messages import AddEvents, LockPaths, ResolveEvents
from gftpd.state.database import SqliteDatabase
from gftpd.state.path_locks import PathLocks
from gftpd.state.records import FileEvent
from gftpd.state.store import StateStore

ALICE = Identity("alice")


def load_stored_events(state_dir):
    database = SqliteDatabase(state_dir)
    with database.begin_transaction(is_durable=False):
        events = StateStore(database).load_events().values()
    database.close()
    return [(event.id, event.is_published) for event in events]


def make_request(event_id):
    return AddEvents([FileEvent(event_id, "/", "/f", ALICE, 0.0, 4, "0a0b0c0d")], ALICE, ("/f",))


@pytest.mark.parametrize(
    ("next_request", "expected_events"),
    [
        (LockPaths(("/f",), False), [("first", True)]),
        (make_request("second"), [("first", True), ("second", False)]),
    ],
)
@pytest.mark.parametrize("resolve_call", [0, -3], ids=["postponed", "awaited"])
@ensureDeferred
async def test_next_writer_of_path_is_answered_after_confirmation_is_saved(
    tmp_path, monkeypatch, next_request, expected_events, resolve_call
):
    monkeypatch.setattr(worker_module, "_POSTPONEMENT_SECONDS", 3600)
    monkeypatch.setattr(
        node_requests, "TokenRulePublisher", lambda *_: MagicMock(publish_forever=AsyncMock())
    )
    pool, locks = MagicMock(config=Config(exports=(Export("/"),))), PathLocks()
    worker = worker_module.StateWorker(SqliteDatabase(tmp_path), lambda: 60)
    events = EventRecorder(Outbox(worker, pool), pool, locks)
    endpoint = MagicMock(path_locks=locks, state_worker=worker, events=events)
    responses = {call: Deferred() for call in (-1, -2, -3)}
    node = MagicMock(
        loss_reason=None, send=lambda _response, call: responses[call].callback(load_stored_events(tmp_path))
    )
    node_requests.NodeRequestHandler(endpoint).add_node(node)
    node.on_request(node, -1, make_request("first"))
    events_before_publish = await responses[-1]

    node.on_request(node, resolve_call, ResolveEvents(-1, [0]))
    node.on_request(node, -2, next_request)
    is_answered_early = responses[-2].called
    events_at_next_response = await responses[-2]
    await worker.close(60)

    assert events_before_publish == [("first", False)]
    assert not is_answered_early
    assert events_at_next_response == expected_events
