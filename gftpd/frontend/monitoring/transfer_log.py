"""The transfer log: one line for each successful transfer, in the format of globus-gridftp-server -Z."""

import os
import re
import socket
from collections import deque
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import quote

from gftpd.config.load import wrap_config_errors
from gftpd.dsi import Direction
from gftpd.frontend.reactor_utils import AsyncCondition, run_in_background, run_in_thread, sleep
from gftpd.ipc.messages import TransferInfo
from gftpd.runtime.log import log

_MAX_QUEUED_RECORDS = 100_000
_BATCH_DELAY_SECONDS, _RETRY_DELAY_SECONDS = 0.05, 1.0
_GLOBUS_VERBS = ("RETR", "STOR", "ERET", "ESTO", "LIST", "NLST", "MLSD")
_BLOCK_SIZE = 256 << 10
_SEPARATORS = re.compile(r"[\s%\x00-\x1f\x7f]")


class TransferLogRecord(NamedTuple):
    start_time: float
    end_time: float
    user: str
    path: str
    buffer_size: int
    byte_count: int
    stream_count: int
    stripe_count: int
    peer: str
    verb: str
    task: str


def check_transfer_log(path: str | None) -> None:
    """Raise `ConfigError` if `path` cannot be opened for appending. It blocks."""
    if path:
        with wrap_config_errors("transfer_log", OSError, ValueError):
            _append_records(path, [])


class TransferLogWriter:
    def __init__(self, path: str | None) -> None:
        self.path = path
        self.error: str | None = None
        self._queue: deque[TransferLogRecord] = deque(maxlen=_MAX_QUEUED_RECORDS)
        self._is_writing = False
        self._written = AsyncCondition()

    def add_record(self, info: TransferInfo, seconds: float, byte_count: int, stripe_count: int) -> None:
        plain_verb = "RETR" if info.direction is Direction.SEND else "STOR"
        self._queue.append(
            TransferLogRecord(
                info.start_time,
                info.start_time + seconds,
                info.identity.user,
                info.path,
                info.buffer_size,
                byte_count,
                info.stream_count,
                stripe_count,
                info.data_peer or info.client_host,
                info.verb if info.verb in _GLOBUS_VERBS else plain_verb,
                info.task or "none",
            )
        )
        if not self._is_writing:
            self._is_writing = True
            run_in_background(self._write_queue())

    async def flush(self, timeout: float) -> None:
        await self._written.wait_until(lambda: not self._is_writing, timeout)

    async def _write_queue(self) -> None:
        while self._queue and (path := self.path):
            await sleep(_RETRY_DELAY_SECONDS if self.error else _BATCH_DELAY_SECONDS)
            batch = list(self._queue)
            self._queue.clear()
            try:
                await run_in_thread(_append_records, path, batch)
                self.error = None
            except OSError as error:
                if not self.error:
                    log("transfer_log", error=str(error))
                self.error = str(error)
                self._queue = deque((*batch, *self._queue), _MAX_QUEUED_RECORDS)
        self._is_writing, self.error = False, None
        self._written.notify_all()


def _append_records(path: str, records: list[TransferLogRecord]) -> None:
    """Append `records` to the file `path`. It is opened each time, so that log rotation needs no signal."""
    host = socket.gethostname()
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o640)) as file:
        file.writelines(os.fsencode(_format_line(record, host)) for record in records)


def _format_line(record: TransferLogRecord, host: str) -> str:
    return (
        f"DATE={_format_date(record.end_time)} HOST={host} PROG=globus-gridftp-server NL.EVNT=FTP_INFO"
        f" START={_format_date(record.start_time)} USER={_escape_field(record.user)}"
        f" FILE={_escape_field(record.path)} BUFFER={record.buffer_size} BLOCK={_BLOCK_SIZE}"
        f" NBYTES={record.byte_count} VOLUME=/ STREAMS={record.stream_count} STRIPES={record.stripe_count}"
        f" DEST=[{record.peer}] TYPE={record.verb} CODE=226 TASKID={_escape_field(record.task)}\n"
    )


def _format_date(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y%m%d%H%M%S.%f}"


def _escape_field(text: str) -> str:
    """Percent-encode separators in `text`. A space in a file name could otherwise forge further fields."""
    return _SEPARATORS.sub(lambda match: quote(match[0]), text)
