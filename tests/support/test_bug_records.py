"""The check for `bug` records, on a process that logs one with gftpd's own logger."""

import sys

import pytest

from tests.support.bug_records import GftpdProcess, pop_unexpected_bug_records

LOG_BUG = [sys.executable, "-c", "from gftpd.runtime.log import log_bug; log_bug(KeyError('injected'))"]


@pytest.mark.parametrize(("expected_bugs", "errors"), [(["other"], ["KeyError"]), (["injected"], [])])
def test_bug_record_is_reported_once_unless_expected(tmp_path, expected_bugs, errors):
    process = GftpdProcess(LOG_BUG, tmp_path / "log", expected_bugs)
    process.popen.wait()

    records_before_kill = pop_unexpected_bug_records()
    process.kill()
    records_after_kill = pop_unexpected_bug_records()

    assert [record["error"] for record in records_before_kill] == errors
    assert records_after_kill == []
