"""When the front end measures an export, with a fake clock and node, and a real state store."""

from contextlib import closing
from types import SimpleNamespace

import pytest
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock

from gftpd.config.exports import Export
from gftpd.dsi import Failure, Space
from gftpd.frontend.state import space_monitor
from gftpd.frontend.state.usage_tracker import UsageTracker
from gftpd.ipc.messages import CallResult, CountUsedBytes
from gftpd.state.database import SqliteDatabase
from gftpd.state.store import StateStore
from gftpd.state.usage import UsageChange

EXPORT = Export("/data", quota_bytes=1000)


class FakeNode:
    """Each result is a `Space`, a `Failure` to raise, or a `Deferred` to wait for."""

    count_result = Space(100, 0)
    storage_result = Space(0, 7)

    async def run_request(self, request):
        result = self.count_result if isinstance(request, CountUsedBytes) else self.storage_result
        if isinstance(result, Failure):
            raise result
        return CallResult(space=await result if isinstance(result, Deferred) else result)


class MonitorFixture:
    def __init__(self, store):
        self.store, self.clock, self.node, self.log_records = store, Clock(), FakeNode(), []
        worker = SimpleNamespace(run=self._run_in_store)
        pool = SimpleNamespace(config=SimpleNamespace(exports=(EXPORT,)), ready=[self.node], connected=[])
        self.tracker = UsageTracker(worker, pool)
        self.tracker.synchronize_totals = self._synchronize_totals
        self.monitor = space_monitor.SpaceMonitor(worker, pool, self.tracker)

    def advance_clock(self, seconds):
        for _ in range(seconds):
            self.clock.advance(1)
            self.tracker.stored_usage = self.store.usage.load_usage()
            self.monitor._start_measurements()

    async def _run_in_store(self, function):
        return function(self.store)

    async def _synchronize_totals(self):
        self.tracker.stored_usage = self.store.usage.load_usage()


@pytest.fixture
def frontend(tmp_path, monkeypatch):
    with closing(SqliteDatabase(tmp_path)) as database:
        store = StateStore(database)
        with database.begin_transaction(is_durable=False):
            store.migrate_schema()
            fixture = MonitorFixture(store)
            monkeypatch.setattr(space_monitor, "reactor", fixture.clock)
            monkeypatch.setattr(space_monitor, "log", lambda _, **fields: fixture.log_records.append(fields))
            yield fixture


@pytest.mark.parametrize(
    ("removed_bytes", "seconds", "expected_bytes"), [(150, 59, -50), (150, 62, 100), (100, 200, 0)]
)
def test_export_is_counted_again_only_after_a_minute_of_negative_usage(
    frontend, removed_bytes, seconds, expected_bytes
):
    frontend.advance_clock(100)
    frontend.store.usage.add_change("/data", UsageChange(removed_bytes=removed_bytes))

    frontend.advance_clock(seconds)

    assert frontend.tracker.get_stored_usage(EXPORT).used_bytes == expected_bytes


def test_failed_measurement_keeps_last_free_space(frontend):
    frontend.advance_clock(1)
    frontend.node.storage_result = Failure("the node was lost")

    frontend.advance_clock(60)

    assert frontend.tracker.get_space(EXPORT).free_bytes == 7


def test_repeated_failure_of_count_is_logged_once(frontend):
    frontend.node.count_result = Failure("a directory cannot be listed")
    frontend.advance_clock(100)
    frontend.node.count_result = Space(100, 0)

    frontend.advance_clock(31)

    assert (len(frontend.log_records), frontend.tracker.get_space(EXPORT).used_bytes) == (1, 100)


def test_uncounted_export_remains_a_problem_during_next_count(frontend):
    frontend.node.count_result = Failure("a directory cannot be listed")
    frontend.advance_clock(1)
    frontend.node.count_result = Deferred()

    frontend.advance_clock(31)

    assert len(list(frontend.monitor.find_problems())) == 1
