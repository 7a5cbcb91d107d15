"""One operation is paused just before it changes POSIX storage, while another runs to its end."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.concurrency.helpers import read_files, send_request
from tests.faults.blocking_dsi import Barrier


@pytest.fixture
def run_race(shared_endpoint_pair):
    def run(call_name, paused_operation, other_operation, export_directory=""):
        """Run `other_operation` while `paused_operation` is at `call_name`. Return both results."""
        barrier = Barrier(shared_endpoint_pair[0].root / export_directory, f"before-{call_name}").close()
        with ThreadPoolExecutor(1) as pool:
            try:
                future = pool.submit(paused_operation)
                barrier.wait_for_waiter()
                other_result = other_operation()
            finally:
                barrier.open()
            return future.result(), other_result

    return run


def create_file(endpoint, name):
    """Upload a file, and return its ETag."""
    send_request(endpoint, "PUT", name, b"initial")
    return send_request(endpoint, "HEAD", name).headers["ETag"]


def test_one_of_two_puts_replaces_write_once_placeholder(shared_endpoint_pair, run_race):
    first, second = shared_endpoint_pair
    (first.root / "once/placeholder").touch()

    paused, other = run_race(
        "publish",
        partial(send_request, first, "PUT", "once/placeholder", b"paused"),
        partial(send_request, second, "PUT", "once/placeholder", b"other", user="bob"),
        export_directory="once",
    )

    assert (paused.status, other.status) == (409, 201)
    assert b"write-once" in paused.body
    assert read_files(first.root / "once") == {"placeholder": b"other"}


@pytest.mark.parametrize("is_other_conditional", [False, True])
def test_if_match_put_returns_412_after_concurrent_put(endpoint_pair, run_race, is_other_conditional):
    first, second = endpoint_pair
    condition = {"If_Match": create_file(first, "f")}

    paused, other = run_race(
        "publish",
        partial(send_request, first, "PUT", "f", b"paused", **condition),
        partial(send_request, second, "PUT", "f", b"other", **(condition if is_other_conditional else {})),
    )

    assert (paused.status, other.status) == (412, 201)
    assert b"condition" in paused.body
    assert read_files(first.root) == {"f": b"other"}


@pytest.mark.parametrize(("method", "call_name"), [("DELETE", "Delete"), ("MOVE", "Rename")])
def test_if_match_command_returns_412_after_concurrent_put(endpoint_pair, run_race, method, call_name):
    first, second = endpoint_pair
    etag = create_file(first, "f")

    paused, other = run_race(
        call_name,
        partial(send_request, first, method, "f", If_Match=etag, Destination=first.path("target")),
        partial(send_request, second, "PUT", "f", b"other"),
    )

    assert (paused.status, other.status) == (412, 201)
    assert b"If-Match" in paused.body
    assert read_files(first.root) == {"f": b"other"}


@pytest.mark.parametrize(("method", "call_name"), [("COPY", "publish"), ("MOVE", "Rename")])
def test_overwrite_f_returns_412_if_target_appears(endpoint_pair, run_race, method, call_name):
    first, second = endpoint_pair
    create_file(first, "f")

    paused, other = run_race(
        call_name,
        partial(send_request, first, method, "f", Overwrite="F", Destination=first.path("target")),
        partial(send_request, second, "PUT", "target", b"other"),
    )

    assert (paused.status, other.status) == (412, 201)
    assert read_files(first.root) == {"f": b"initial", "target": b"other"}


def test_put_fails_if_its_directory_is_renamed_before_commit(endpoint_pair, run_race):
    first, second = endpoint_pair
    (first.root / "directory").mkdir()

    paused, other = run_race(
        "publish",
        partial(send_request, first, "PUT", "directory/f", b"paused"),
        partial(send_request, second, "MOVE", "directory", Destination=first.path("renamed")),
    )

    assert (paused.status, other.status) == (404, 201)
    assert read_files(first.root) == {}


def test_mtime_header_does_not_apply_to_later_upload(endpoint_pair, run_race):
    first, second = endpoint_pair

    paused, other = run_race(
        "SetTime",
        partial(send_request, first, "PUT", "f", b"paused", X_OC_Mtime=1_000_000_000),
        partial(send_request, second, "PUT", "f", b"other", user="bob"),
    )

    assert (paused.status, other.status) == (201, 201)
    assert "X-OC-Mtime" not in paused.headers
    assert os.stat(first.root / "f").st_mtime != 1_000_000_000
    assert read_files(first.root) == {"f": b"other"}


def test_failed_tree_copy_removes_only_its_own_files(endpoint_pair, run_race):
    first, second = endpoint_pair
    (first.root / "source/outer/inner").mkdir(parents=True)
    (first.root / "source/outer/inner/unsupported").symlink_to("..")
    for name in ("copied", "replaced", "outer/copied"):
        (first.root / "source" / name).write_bytes(b"source")

    def write_into_copy():
        return [
            send_request(second, "PUT", f"copy/{name}", b"other").status for name in ("added", "replaced")
        ]

    def copy_tree():
        return send_request(first, "COPY", "source", Destination=first.path("copy"))

    paused, other_statuses = run_race("Delete", copy_tree, write_into_copy)

    assert (paused.status, other_statuses) == (501, [201, 201])
    assert read_files(first.root / "copy") == {"added": b"other", "replaced": b"other"}
    assert not (first.root / "copy/outer").exists()


def test_tree_delete_does_not_follow_link_that_replaces_directory(endpoint_pair, run_race):
    endpoint, _ = endpoint_pair
    for directory in ("tree/inner", "outside"):
        (endpoint.root / directory).mkdir(parents=True)
        (endpoint.root / directory / "f").write_bytes(b"content")

    def replace_with_link():
        (endpoint.root / "tree/inner").rename(endpoint.root / "moved")
        (endpoint.root / "tree/inner").symlink_to("../outside")

    paused, _ = run_race("Delete", partial(send_request, endpoint, "DELETE", "tree"), replace_with_link)

    assert paused.status == 409
    assert b"replaced by a link" in paused.body
    assert read_files(endpoint.root / "outside") == {"f": b"content"}
