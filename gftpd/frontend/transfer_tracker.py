"""The running transfers, and the log record and counters of each that ends."""

import time

from msgspec.structs import replace

from gftpd.config.endpoint import Config
from gftpd.frontend.admission.controller import AdmissionController
from gftpd.frontend.monitoring.statistics import TransferStatistics
from gftpd.frontend.monitoring.transfer_log import TransferLogWriter
from gftpd.frontend.reactor_utils import reactor
from gftpd.frontend.transfer import Transfer
from gftpd.ipc.messages import AuditRecord, CallError, CallResult, Outcome, TransferInfo, TransferredFile
from gftpd.runtime.log import LogRecord, get_log_time, log_record
from gftpd.wire.errors import get_error_response

_POSTPONE_SECONDS = 0.02


class _TransferLogRecord(LogRecord):
    result: str
    direction: str
    verb: str
    path: str
    user: str
    subject: str | None = None
    client: str | None = None
    bytes: int | None = None
    seconds: float | None = None
    stripes: int | None = None
    task: str | None = None
    remote: str | None = None
    client_info: str | None = None
    adler32: str | None = None
    error: str | None = None


class TransferTracker:
    def __init__(self, config: Config) -> None:
        self.transfers: set[Transfer] = set()
        self.statistics = TransferStatistics()
        self.transfer_log = TransferLogWriter(config.transfer_log)
        self.admission = AdmissionController(config)
        self._postponed_files: list[tuple[TransferInfo, list[TransferredFile]]] = []

    def apply_config(self, config: Config) -> None:
        self.transfer_log.path = config.transfer_log
        self.admission.apply_config(config)

    async def wait_for_admission(self, transfer: Transfer) -> None:
        """Return when `transfer` is admitted. Raise if it fails meanwhile."""
        await self.admission.acquire_slot(transfer)
        transfer.raise_if_failed()

    def remove_transfer(self, transfer: Transfer) -> None:
        self.transfers.discard(transfer)
        if transfer.changed:
            self.admission.release_slot(transfer)

    def end_transfer(self, transfer: Transfer, outcome: Outcome) -> None:
        if transfer.failure:
            transfer.has_ended_with_error = type(outcome) is CallError
        self.remove_transfer(transfer)
        seconds = time.monotonic() - transfer.monotonic_start_time
        self.record_transfer(transfer.info, seconds, outcome, transfer.bytes_transferred, len(transfer.calls))

    def record_audit(self, records: list[AuditRecord], is_logged: bool = False) -> None:
        for record in records:
            self.statistics.count_audit_record(record)
            if not is_logged:
                log_record(record)

    def postpone_small_files(self, info: TransferInfo, files: list[TransferredFile]) -> None:
        """Call `record_small_files` within 20 ms. A call for many files costs less than one for each."""
        postponed = self._postponed_files
        if postponed and postponed[-1][0] is info:
            postponed[-1][1].extend(files)
            return
        if not postponed:
            reactor.callLater(_POSTPONE_SECONDS, self.record_postponed_files)
        postponed.append((info, files))

    def record_postponed_files(self) -> None:
        postponed, self._postponed_files = self._postponed_files, []
        for info, files in postponed:
            self.record_small_files(info, files)

    def record_small_files(self, info: TransferInfo, files: list[TransferredFile]) -> None:
        """Record successful transfers that have just ended, and differ from `info` only by their `files`."""
        record = _create_log_record(info, 0.0, 0, 1)
        counters = self.statistics.counters[info.export_path, info.direction]
        for path, size, adler32, seconds in files:
            log_record(
                replace(record, path=path, bytes=size, seconds=_round_seconds(seconds), adler32=adler32)
            )
            counters.count_success(size, seconds)
            if self.transfer_log.path:
                file_info = replace(info, path=path, start_time=time.time() - seconds)
                self.transfer_log.add_record(file_info, seconds, size, 1)

    def record_transfer(
        self, info: TransferInfo, seconds: float, outcome: Outcome, byte_count: int, stripe_count: int
    ) -> None:
        if self._postponed_files:  # the log keeps the order of a session's transfers
            self.record_postponed_files()
        record = _create_log_record(info, seconds, byte_count, stripe_count)
        if type(outcome) is CallResult:
            record.adler32 = outcome.adler32
            self.statistics.counters[info.export_path, info.direction].count_success(byte_count, seconds)
            if self.transfer_log.path:
                self.transfer_log.add_record(info, seconds, byte_count, stripe_count)
        else:
            assert isinstance(outcome, CallError)
            record.result, record.error = "failed", get_error_response(outcome.errno, outcome.message).message
            self.statistics.count_failure(info.export_path, info.direction, byte_count, outcome.errno)
            self.statistics.record_failure(info.verb, info.path, record.user, info.client_host, record.error)
        log_record(record)


def _create_log_record(
    info: TransferInfo, seconds: float, byte_count: int, stripe_count: int
) -> _TransferLogRecord:
    return _TransferLogRecord(
        get_log_time(),
        "transfer",
        "ok",
        info.direction,
        info.verb,
        info.path,
        info.identity.user,
        info.identity.subject or None,
        info.client_host,
        byte_count,
        _round_seconds(seconds),
        stripe_count,
        info.task,
        info.remote,
        info.client_info,
    )


def _round_seconds(seconds: float) -> float:
    return seconds * 1e4 // 1 / 1e4  # a tenth of the time that `round` takes
