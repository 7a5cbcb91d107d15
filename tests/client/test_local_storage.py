"""Two copies to one local destination that have the same staging name, as from one resume record."""

import json

import pytest

from gftpd.client.copy.resume_record import ResumeRecord
from gftpd.client.file_task import FileTask
from gftpd.client.location import Location
from gftpd.client.storage.local import LocalStorage
from gftpd.dsi import Entry
from gftpd.runtime.job import Job

STAGING_NAME = ".gftpd-0123abcd"


@pytest.fixture
def destination(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "output").mkdir()
    return tmp_path / "output" / "file"


def make_task(destination):
    task = FileTask(Location(None, "/source"), Location(None, str(destination)), Entry("source", size=3))
    task.staging_name = STAGING_NAME
    return task


def write_staging_file(task, content):
    with LocalStorage().open_sink(task, reopen=False) as sink:
        sink.write(0, content)


def publish_task(task):
    list(LocalStorage().publish_files([task], Job()))


def save_record(task):
    task.confirm_range(0, 3)
    ResumeRecord(task).close(keep=True)


def restore_task(destination):
    task = make_task(destination)
    record = ResumeRecord(task)
    record.restore_progress(resume=True)
    record.close(keep=False)
    return task


@pytest.mark.parametrize("is_resumed", [False, True])
def test_concurrent_copies_each_publish_their_own_file(destination, is_resumed):
    first, second = make_task(destination), make_task(destination)
    with LocalStorage().open_sink(first, reopen=False) as sink:
        sink.write(0, b"one")
        write_staging_file(second, b"two")
    if is_resumed:
        save_record(second)
        second = restore_task(destination)

    publish_task(second)
    content_after_second = destination.read_bytes()
    publish_task(first)

    assert content_after_second == b"two"
    assert destination.read_bytes() == b"one"
    assert list(destination.parent.iterdir()) == [destination]


def test_replaced_staging_file_is_neither_published_nor_discarded(destination):
    first, second = make_task(destination), make_task(destination)
    write_staging_file(first, b"one")
    write_staging_file(second, b"two")

    with pytest.raises(FileNotFoundError):
        publish_task(first)
    LocalStorage().discard([first], Job())
    publish_task(second)

    assert destination.read_bytes() == b"two"


def test_record_without_resume_token_resumes_by_name(destination, tmp_path):
    (destination.parent / STAGING_NAME).write_bytes(b"old")
    save_record(make_task(destination))
    [record_path] = (tmp_path / "state/gftpd/resume").iterdir()
    record_path.write_text(json.dumps(json.loads(record_path.read_text())[:3]))  # the earlier format

    task = restore_task(destination)
    publish_task(task)

    assert task.get_confirmed_ranges().total == 3
    assert destination.read_bytes() == b"old"
