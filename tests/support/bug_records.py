"""Collect the `bug` log records of all gftpd processes that tests start. `conftest.py` fails on them."""

import json
from pathlib import Path

from tests.support.processes import Process

_running_processes = []
_unexpected_records = []


class GftpdProcess(Process):
    """A gftpd process whose log is checked for `bug` records.

    A record is expected if its traceback contains a string in the list `expected_bugs`.
    """

    def __init__(self, command, log, expected_bugs=(), **popen_options):
        Path(log).touch()
        # A descriptor stays readable after a test removes the log. It skips the output of earlier processes.
        self._log_reader = open(log, "rb")  # noqa: SIM115
        self._log_reader.seek(0, 2)
        self._partial_line = b""
        self._expected_bugs = expected_bugs
        super().__init__(command, log, **popen_options)
        _running_processes.append(self)

    def kill(self):
        super().kill()
        if self in _running_processes:
            _running_processes.remove(self)
            self.collect_bug_records()
            self._log_reader.close()

    def collect_bug_records(self):
        """Read the log lines written since the last call, and keep the unexpected `bug` records."""
        *lines, self._partial_line = (self._partial_line + self._log_reader.read()).split(b"\n")
        for line in lines:
            if line.startswith(b"{") and b'"bug"' in line:
                record = json.loads(line)
                is_expected = any(text in record.get("traceback", "") for text in self._expected_bugs)
                if record["event"] == "bug" and not is_expected:
                    _unexpected_records.append(record | {"log": str(self.log)})


def pop_unexpected_bug_records():
    """Return the unexpected `bug` records that any process has logged since the last call."""
    for process in list(_running_processes):
        process.collect_bug_records()
    records = _unexpected_records.copy()
    _unexpected_records.clear()
    return records
