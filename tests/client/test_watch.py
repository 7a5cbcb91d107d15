"""`copy --watch`, and files that another process is still writing."""

import contextlib
import errno
import os
import subprocess
import sys
import threading
from unittest.mock import Mock

import pytest

from gftpd.client import Copied, CopyOptions, Failed, Skipped
from gftpd.client.copy import tree_watcher
from gftpd.client.copy import watch as watch_module
from gftpd.client.errors import LoginError
from gftpd.client.storage.http_client import UserHttpClient
from tests.client.stores import write_files
from tests.support.endpoint import GFTPD
from tests.support.files import compute_fingerprint
from tests.support.processes import wait_until

WRITER = """
import sys
file = open(sys.argv[1], "wb", 0)
file.write(b"first")
print(flush=True)
sys.stdin.read()
file.write(b"last")
"""


@pytest.fixture(autouse=True)
def short_watch_intervals(monkeypatch):
    for name in ("_IDLE_POLL_SECONDS", "_WRITER_POLL_SECONDS"):
        monkeypatch.setattr(watch_module, name, 0.1)
    monkeypatch.setattr(tree_watcher, "_MAX_RETRY_DELAY_SECONDS", 0.1)


class StopWatch(Exception):
    pass


@contextlib.contextmanager
def run_watch(client, source, destination):
    """Watch on a thread, and yield a function that waits for `count` events of a type and returns them."""

    def on_event(event):
        events.append(event)
        if stop_requested.is_set():
            raise StopWatch

    def watch():
        with contextlib.suppress(StopWatch):
            client.watch(source.root, destination.url(), CopyOptions(retries=0), on_event)

    def wait_for_events(event_type, count):
        wait_until(lambda: sum(isinstance(event, event_type) for event in events) >= count, f"{count} events")
        return sorted(os.path.basename(event.source) for event in events if isinstance(event, event_type))

    events, stop_requested, thread = [], threading.Event(), threading.Thread(target=watch)
    thread.start()
    try:
        wait_until(lambda: events, "the watch to begin")
        yield wait_for_events
    finally:
        stop_requested.set()
        (source.root / ".wake").touch()
        thread.join()


@contextlib.contextmanager
def hold_open_for_writing(path):
    with subprocess.Popen(
        [sys.executable, "-ISc", WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        yield


@pytest.mark.parametrize("kind", ["gsiftp", "davs", "s3"])
def test_watch_sends_missing_files_and_then_each_completed_one(client, create_store, kind):
    source, destination = create_store("local"), create_store(kind)
    for store, content in ((source, b"new"), (destination, b"old")):
        store.write_file("d/same", b"same")
        store.write_file("d/differing", content)
    source.write_file("missing", b"missing")

    with run_watch(client, source, destination) as wait_for_events:
        wait_for_events(Copied | Skipped, 3)
        (source.root / "night/ccd").mkdir(parents=True)
        (source.root / "night/ccd/closed").write_bytes(os.urandom(200_000))
        (source.root / "renamed.tmp").write_bytes(b"renamed")
        (source.root / "renamed.tmp").rename(source.root / "renamed")
        os.link(source.root / "d/same", source.root / "linked")
        copied_names = wait_for_events(Copied, 5)
        expected = source.take_snapshot()

    assert copied_names == ["closed", "differing", "linked", "missing", "renamed"]
    assert destination.take_snapshot() == expected


def test_watch_sends_open_file_only_after_its_writer_closes_it(client, create_store):
    source, destination = create_store("local"), create_store("davs")
    expected = write_files(source, {"complete": 10})

    with contextlib.ExitStack() as writer:
        writer.enter_context(hold_open_for_writing(source.root / "a"))
        with run_watch(client, source, destination) as wait_for_events:
            wait_for_events(Copied, 1)
            snapshot_while_open = destination.take_snapshot()
            writer.close()
            wait_for_events(Copied, 2)

    assert snapshot_while_open == expected
    assert destination.take_snapshot() == expected | {"a": compute_fingerprint(b"firstlast")}


def test_watch_sends_file_that_is_linked_without_another_name(client, create_store):
    source, destination = create_store("local"), create_store("local")

    with run_watch(client, source, destination) as wait_for_events:
        with open(os.open(source.root, os.O_TMPFILE | os.O_WRONLY, 0o600), "wb", 0) as file:
            file.write(b"data")
            # Only with a src_dir_fd does os.link follow the link in /proc.
            os.link(f"/proc/self/fd/{file.fileno()}", source.root / "f", src_dir_fd=file.fileno())
        wait_for_events(Copied, 1)

    assert destination.take_snapshot() == {"f": compute_fingerprint(b"data")}


def test_watch_retries_file_that_it_cannot_open_at_first(client, create_store, monkeypatch):
    source, destination = create_store("local"), create_store("local")
    expected = write_files(source, {"f": 10})
    results = [OSError(errno.EMFILE, "injected"), True]
    monkeypatch.setattr(watch_module, "_is_complete", Mock(side_effect=results))

    with run_watch(client, source, destination) as wait_for_events:
        failed_names = wait_for_events(Failed, 1)
        wait_for_events(Copied, 1)

    assert failed_names == ["f"]
    assert destination.take_snapshot() == expected


def test_watch_sends_files_of_unreadable_directory_once_it_is_readable(client, create_store, monkeypatch):
    def add_watch(inotify, path, mask, add_watch=tree_watcher.INotify.add_watch):
        if os.path.basename(path) in unreadable_names:  # chmod would not stop root
            raise PermissionError(errno.EACCES, "injected")
        return add_watch(inotify, path, mask)

    source, destination, unreadable_names = create_store("local"), create_store("local"), {"d"}
    expected = write_files(source, {"d/e/existing": 10})
    monkeypatch.setattr(tree_watcher.INotify, "add_watch", add_watch)

    with run_watch(client, source, destination) as wait_for_events:
        failed_names = wait_for_events(Failed, 2)
        unreadable_names.clear()
        wait_for_events(Copied, 1)
        (source.root / "d/new").write_bytes(b"new")
        wait_for_events(Copied, 2)

    assert set(failed_names) == {"d"}
    assert destination.take_snapshot() == expected | {"d/new": compute_fingerprint(b"new")}


def test_watch_sends_files_again_after_an_outage(client, create_store, monkeypatch):
    def reject_login(*_):
        raise LoginError("injected")

    source, destination = create_store("local"), create_store("davs")

    with run_watch(client, source, destination) as wait_for_events:
        with monkeypatch.context() as patch:
            patch.setattr(UserHttpClient, "send_pipelined", reject_login)
            for name in "abc":
                (source.root / name).write_bytes(os.urandom(100))
            wait_for_events(Failed, 1)
        wait_for_events(Copied, 3)
        expected = source.take_snapshot()

    assert destination.take_snapshot() == expected


def test_watch_command_prints_each_file_and_exits_130_on_sigterm(create_store, pki):
    source, destination = create_store("local"), create_store("xrootd")
    expected = write_files(source, {"f": 10})
    command = [GFTPD, "copy", "--watch", source.root, destination.url()]

    with subprocess.Popen(command, env=pki.env(), stdout=subprocess.PIPE, text=True) as process:
        line = process.stdout.readline()
        process.terminate()

    assert (process.returncode, line) == (130, f"Copied {source.root}/f -> {destination.url('f')}\n")
    assert destination.take_snapshot() == expected


def test_copy_of_file_that_is_being_written_exits_1_and_publishes_nothing(gftpd, create_store):
    source, destination = create_store("local"), create_store("davs")

    with hold_open_for_writing(source.root / "f"):
        result = gftpd("copy", "--retries", "0", source.root / "f", destination.url())

    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "still writing the file; try again when nothing is writing to it" in result.stderr
    assert destination.take_snapshot() == {}
