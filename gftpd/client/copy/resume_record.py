"""Persist the confirmed byte ranges of files larger than 32 MiB, so that a later run can resume the copy."""

import fcntl
import hashlib
import json
import os
import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from gftpd.client.file_task import FileTask
from gftpd.dsi import STAGE_PREFIX
from gftpd.wire.control_codec import encode
from gftpd.wire.ranges import RangeSet


class ResumeRecord:
    """One JSON file per destination, locked while a copy to that destination runs.

    A resumed file is always verified, so an incorrect record cannot corrupt it. If the record cannot be
    opened, because another copy has locked it or the home directory is read-only, the copy runs without one.
    """

    def __init__(self, task: FileTask) -> None:
        state_directory = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        self._path = Path(
            state_directory, "gftpd/resume", hashlib.sha256(encode(str(task.destination))).hexdigest()
        )
        self._task, self._lock = task, threading.Lock()
        self._file: BinaryIO | None = None
        with suppress(OSError):
            self._file = self._open()

    @property
    def exists(self) -> bool:
        return self._file is not None

    def restore_progress(self, resume: bool) -> None:
        """Load the staging name from the record and, if `resume`, the confirmed ranges.

        The name is always reused, so that the earlier run's staging file is not orphaned.
        """
        with self._lock, suppress(OSError, ValueError, TypeError):
            record = json.loads(self._file.read() if self._file else "")
            staging_name, source_id, confirmed_ranges, *optional_fields = record
            if re.fullmatch(f"{re.escape(STAGE_PREFIX)}[0-9a-f]+(~[0-9]+)*", staging_name):
                self._task.staging_name = staging_name
                if optional_fields and re.fullmatch(
                    f"{re.escape(staging_name)}/[0-9a-f]+", str(optional_fields[0])
                ):
                    self._task.resume_token = optional_fields[0]
                if resume and source_id == self._get_source_id():
                    for byte_range in RangeSet.parse(confirmed_ranges):
                        self._task.confirm_range(*byte_range)
                    for start, end, adler32 in optional_fields[1] if optional_fields[1:] else ():
                        self._task.confirm_part(int(start), int(end), int(adler32))

    def save_progress(self) -> None:
        with self._lock, suppress(OSError):
            if self._file:
                self._file.seek(0)
                record = [
                    self._task.staging_name,
                    self._get_source_id(),
                    str(self._task.get_confirmed_ranges()),
                    self._task.resume_token,
                    list(self._task.get_stored_parts()),
                ]
                self._file.write(json.dumps(record).encode())
                self._file.truncate()

    def close(self, keep: bool) -> None:
        """Unlock the record. Save it if `keep`, and otherwise delete it."""
        if keep:
            self.save_progress()
        with self._lock, suppress(OSError):
            file, self._file = self._file, None
            if file:
                with file:
                    if not keep:
                        self._path.unlink()

    def _get_source_id(self) -> str:
        return f"{self._task.source} {self._task.entry.version} {self._task.window}"

    def _open(self) -> BinaryIO:
        self._path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.fstat(descriptor).st_nlink:
                raise FileNotFoundError
        except OSError:
            os.close(descriptor)
            raise
        return open(descriptor, "r+b", buffering=0)
