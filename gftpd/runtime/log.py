"""The log: one JSON object per line on standard error, so that no file name can forge a line.

A thread does the writing, since a full pipe must not block the caller.
"""

import atexit
import json
import os
import select
import sys
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

import msgspec

_MAX_BUFFERED_RECORDS = 100_000
_BATCH_SECONDS = 0.02


class LogRecord(msgspec.Struct, omit_defaults=True, gc=False):
    """The base of a frequent record, which is cheaper than keyword arguments. Defaults are omitted."""

    time: str
    event: str


_encode_lines = msgspec.json.Encoder(enc_hook=str).encode_lines
_records: deque[LogRecord | dict[str, object]] = deque(maxlen=_MAX_BUFFERED_RECORDS)
_has_records = threading.Event()
_write_lock = threading.Lock()
_start_lock = threading.Lock()


def get_log_time() -> str:
    return _format_time(time.time_ns() // 1_000_000)


def log(event: str, **fields: object) -> None:
    """Log `event` with those `fields` that are not None."""
    known_fields = {key: value for key, value in fields.items() if value is not None}
    log_record({"time": get_log_time(), "event": event, **known_fields})


def log_record(record: LogRecord | dict[str, object]) -> None:
    _records.append(record)
    if not _has_records.is_set():
        _has_records.set()
        if _start_lock.acquire(blocking=False):
            threading.Thread(target=_write_forever, name="log", daemon=True).start()


def log_bug(error: BaseException) -> None:
    log("bug", error=type(error).__name__, traceback="".join(traceback.format_exception(error)))


@atexit.register
def flush() -> None:
    if not _write_lock.acquire(timeout=2):
        return
    try:
        if len(_records) == _MAX_BUFFERED_RECORDS:
            log("log", error="the log is not being read; older lines were dropped")
        _write_lines(_encode_records([_records.popleft() for _ in range(len(_records))]))
    finally:
        _write_lock.release()


@lru_cache(1)
def _format_time(milliseconds: int) -> str:
    return f"{_format_second(milliseconds // 1000)}.{milliseconds % 1000:03}+00:00"


@lru_cache(1)
def _format_second(seconds: int) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}"


def _encode_records(records: list[LogRecord | dict[str, object]]) -> bytes:
    """Return ASCII lines. msgspec is faster than the json module, but cannot escape other characters."""
    with suppress(UnicodeEncodeError):
        if (lines := _encode_lines(records)).isascii():
            return lines
    documents = msgspec.to_builtins(records, enc_hook=str)
    return "".join(f"{json.dumps(document, separators=(',', ':'))}\n" for document in documents).encode()


def _write_lines(lines: bytes) -> None:
    """Write whole lines. Several processes share the stream, and a pipe keeps only short writes intact."""
    start = 0
    with suppress(OSError):
        while start < len(lines):
            end = (lines.rfind(b"\n", start, start + select.PIPE_BUF) + 1) or lines.index(b"\n", start) + 1
            start += os.write(sys.stderr.fileno(), lines[start:end])


def _write_forever() -> None:
    while _has_records.wait():
        flush()
        time.sleep(_BATCH_SECONDS)
        _has_records.clear()
        if _records:
            _has_records.set()
