import errno
import gc
import mmap
import weakref
from types import SimpleNamespace

import pytest

from gftpd.dsi import Failure
from gftpd.ipc.rpc_job import RpcJob
from gftpd.node import job_monitor

STALL_TIMEOUT_SECONDS = 300


@pytest.fixture
def monitor():
    return job_monitor.JobMonitor()


@pytest.fixture
def check_jobs_at(monitor, monkeypatch):
    def check_jobs(now):
        monkeypatch.setattr(job_monitor, "time", SimpleNamespace(monotonic=lambda: now))
        monitor.check_jobs(STALL_TIMEOUT_SECONDS)

    check_jobs(1)
    return check_jobs


def test_scheduled_collection_frees_buffers_of_failed_job(monitor, check_jobs_at, request):
    gc.disable()
    request.addfinalizer(gc.enable)

    def run_failing_job():
        job, buffer = RpcJob(1, None), mmap.mmap(-1, 4096)
        try:
            raise Failure("the peer disconnected")
        except Failure as error:
            job.record_failure(error)
        return weakref.ref(buffer)

    buffer_reference = run_failing_job()
    monitor.schedule_collection()
    assert buffer_reference() is not None

    check_jobs_at(10)

    assert buffer_reference() is None


@pytest.mark.parametrize(
    ("failure", "seconds", "is_abandoned"),
    [(None, 299, False), (None, 302, True), (errno.ECANCELED, 3, True), (errno.EIO, 3, False)],
)
def test_inactive_job_is_abandoned_after_its_timeout(monitor, check_jobs_at, failure, seconds, is_abandoned):
    job, abandoned_jobs = RpcJob(1, None), []
    monitor.jobs[1], job.on_abandon = job, abandoned_jobs.append
    if failure:
        job.record_failure(Failure(errno=failure))
    check_jobs_at(1)

    check_jobs_at(1 + seconds)

    assert abandoned_jobs == ([job] if is_abandoned else [])
    assert bool(monitor.jobs) != is_abandoned
