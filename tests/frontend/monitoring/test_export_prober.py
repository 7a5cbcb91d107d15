from unittest.mock import AsyncMock, MagicMock

from twisted.internet.defer import Deferred
from twisted.internet.task import Clock

from gftpd.config.endpoint import Config
from gftpd.config.exports import Export
from gftpd.dsi import Failure
from gftpd.frontend.monitoring import export_prober


def test_blocked_probe_is_reported_only_after_its_timeout_and_is_not_repeated(monkeypatch):
    export, clock, result = Export("/"), Clock(), Deferred()
    pool = MagicMock(config=Config(exports=(export,)), ready=[MagicMock()])
    pool.probe_export.return_value = result
    monkeypatch.setattr(export_prober, "reactor", clock)
    monkeypatch.setattr(export_prober, "log", MagicMock())
    prober, problems = export_prober.ExportProber(pool), []

    for seconds in (0, 1, 30):
        clock.advance(seconds)
        Deferred.fromCoroutine(prober.probe_all(timeout=0))
        problems.append(prober.get_problem(export))
    result.callback(None)

    assert problems == [None, None, "export /: its storage does not answer"]
    assert prober.get_problem(export) is None
    assert pool.probe_export.call_count == 1


def test_failed_probe_of_remote_store_is_repeated_after_5_seconds(monkeypatch):
    clock, pool = (
        Clock(),
        MagicMock(config=Config(exports=(Export("/"),)), ready=[MagicMock(loss_reason=None)]),
    )
    pool.probe_export = AsyncMock(side_effect=[Failure("connection reset"), None])
    pool.has_storage_id.return_value = False
    monkeypatch.setattr(export_prober, "reactor", clock)
    monkeypatch.setattr(export_prober, "log", MagicMock())
    prober, outages = export_prober.ExportProber(pool), []

    for seconds in (0, 5, 5):
        clock.advance(seconds)
        prober._start_scheduled_probes()
        outages.append(prober.is_every_probe_failing())

    assert outages == [True, False, False]
    assert pool.probe_export.call_count == 2
