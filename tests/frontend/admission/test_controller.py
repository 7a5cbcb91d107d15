from unittest.mock import MagicMock

from pytest_twisted import ensureDeferred
from twisted.internet.defer import Deferred

from gftpd.config.admission import AdmissionSection
from gftpd.config.endpoint import Config, LimitsSection
from gftpd.config.exports import Export
from gftpd.dsi import Direction, Failure, Identity
from gftpd.frontend.admission import controller as controller_module
from gftpd.frontend.admission.controller import AdmissionController
from gftpd.frontend.https.transfer import HttpsTransfer
from gftpd.frontend.reactor_utils import sleep
from gftpd.frontend.transfer import Transfer
from gftpd.frontend.transfer_tracker import TransferTracker
from gftpd.ipc.messages import BeginTransfer, CallResult, FrontEndResponse, SetRateLimit, TransferInfo
from gftpd.ipc.rpc_job import RpcJob
from gftpd.webdav.transfer_reporter import TransferReporter

EXPORT = Export("/")


def describe_download(subject="/CN=a"):
    return TransferInfo(Identity("", subject), "", Direction.SEND, "GET", "/f", "/", 0.0)


async def request_slots(controller, *subjects):
    transfers = [Transfer(describe_download(subject), EXPORT) for subject in subjects]
    for transfer in transfers:
        Deferred.fromCoroutine(controller.acquire_slot(transfer))
    await sleep(0)
    return transfers


def release_slots(controller, transfers):
    for transfer in transfers:
        transfer.cancel(Failure("the test has ended"))
        controller.release_slot(transfer)


@ensureDeferred
async def test_per_user_limit_applies_to_each_subject_without_account():
    config = Config(admission=AdmissionSection(max_transfers_per_user=1), exports=(EXPORT,))
    controller = AdmissionController(config)

    transfers = await request_slots(controller, "/CN=a", "/CN=b", "/CN=a")

    assert [transfer.is_waiting for transfer in transfers] == [False, False, True]
    release_slots(controller, transfers)


@ensureDeferred
async def test_sender_that_waits_for_its_peer_outlasts_queue_timeout(monkeypatch):
    clock = MagicMock(return_value=controller_module.time.monotonic())
    monkeypatch.setattr(controller_module, "time", MagicMock(monotonic=clock))
    limits, admission = LimitsSection(connect_timeout=3), AdmissionSection(max_transfers=1)
    controller = AdmissionController(Config(admission=admission, limits=limits, exports=(EXPORT,)))
    transfers = await request_slots(controller, "/CN=stalled", "/CN=running", "/CN=queued")
    transfers[0].is_file_open = True

    for seconds in (1, 1, 2 * admission.queue_timeout):
        clock.return_value += seconds
        controller._run_tick()

    assert [transfer.is_waiting for transfer in transfers] == [True, False, True]
    assert [bool(transfer.failure) for transfer in transfers] == [False, False, True]
    release_slots(controller, transfers)


@ensureDeferred
async def test_next_file_of_copy_gets_own_rate_limit_and_none_from_ended_file():
    tracker = TransferTracker(Config(admission=AdmissionSection(max_transfers=1), exports=(EXPORT,)))
    endpoint, node = MagicMock(tracker=tracker), MagicMock(calls={})
    endpoint.namespace.find_export_path.return_value.export = EXPORT
    ended = HttpsTransfer(endpoint, node, -1, BeginTransfer(describe_download(), False))
    ended.calls[0].deliver_outcome(CallResult())
    transfer = HttpsTransfer(endpoint, node, -1, BeginTransfer(describe_download(), True))

    await sleep(0)
    ended.set_rate_limit(0)

    assert [call.args[0] for call in node.send.call_args_list] == [SetRateLimit(None), FrontEndResponse()]
    release_slots(tracker.admission, [transfer])


def test_next_file_of_copy_does_not_inherit_suspension_on_node():
    reporter, job, rate_limits = TransferReporter(MagicMock(), {}, MagicMock()), RpcJob(-1, None), []

    def copy_file():
        rate_limits.append(job.bytes_per_second)
        job.apply_control(SetRateLimit(0))  # during the commit

    for _ in range(2):
        reporter.run_transfer(job, describe_download, copy_file, MagicMock())

    assert rate_limits == [None, None]


def test_empty_block_does_not_block_suspended_job():
    """The front end would see no progress, so a stalled sender would never get its slot back."""
    job = RpcJob(1, None)
    job.apply_control(SetRateLimit(0))
    job.notify_before_wait = MagicMock(side_effect=AssertionError("the job blocks"))

    job.add_progress(0)

    assert job.activity_count == 1
