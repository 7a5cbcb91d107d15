from functools import partial

import pytest

from gftpd.state.path_locks import PathLocks


class RecordingLocks(PathLocks):
    def __init__(self):
        super().__init__()
        self.granted_keys = []

    def request_paths(self, key, *paths, is_shared=False, is_reentrant=False):
        self.request_lock(key, paths, is_shared, partial(self.granted_keys.append, key), is_reentrant)


@pytest.fixture
def locks():
    return RecordingLocks()


@pytest.mark.parametrize(
    ("first", "second", "has_conflict"),
    [
        (("/d", False), ("/d", False), True),
        (("/d", False), ("/d", True), True),
        (("/d", False), ("/d/sub/f", False), True),
        (("/d", False), ("/d/f", True), True),
        (("/d", True), ("/d", True), False),
        (("/d", True), ("/d/f", False), False),
        (("/d", False), ("/dd", False), False),
        (("/d/f", False), ("/d/g", False), False),
    ],
)
def test_conflict_depends_on_path_and_mode_in_either_order(first, second, has_conflict):
    for requests in ((first, second), (second, first)):
        locks = RecordingLocks()

        for key, (path, is_shared) in enumerate(requests):
            locks.request_paths(key, path, is_shared=is_shared)

        assert locks.granted_keys == ([0] if has_conflict else [0, 1])


def test_reader_does_not_overtake_waiting_writer(locks):
    locks.request_paths("reader", "/f", is_shared=True)
    locks.request_paths("writer", "/f")
    locks.request_paths("late reader", "/f", is_shared=True)

    locks.release_lock("reader")

    assert locks.granted_keys == ["reader", "writer"]


def test_reader_overtakes_waiting_writer_only_while_reentrant_lock_is_held(locks):
    locks.request_paths("inspection", "/f", is_shared=True, is_reentrant=True)
    locks.request_paths("writer", "/f")

    locks.request_paths("reader", "/f", is_shared=True)
    locks.release_lock("inspection")
    locks.request_paths("late reader", "/f", is_shared=True)
    locks.release_lock("reader")

    assert locks.granted_keys == ["inspection", "reader", "writer"]


def test_crossed_renames_do_not_deadlock(locks):
    locks.request_paths("writer", "/b")
    locks.request_paths("a to b", "/a", "/b")
    locks.request_paths("b to a", "/b", "/a")

    locks.release_lock("writer")
    locks.release_lock("a to b")

    assert locks.granted_keys == ["writer", "a to b", "b to a"]


def test_withdrawn_request_unblocks_later_requests(locks):
    locks.request_paths("file", "/d/f")
    locks.request_paths("directory", "/d")
    locks.request_paths("sibling", "/d/g")

    locks.release_lock("directory")
    locks.release_lock("unknown")

    assert locks.granted_keys == locks.list_keys() == ["file", "sibling"]


def test_callback_may_release_its_own_lock(locks):
    locks.request_paths("first", "/f")
    locks.request_lock("second", ("/f",), False, partial(locks.release_lock, "second"))
    locks.request_paths("third", "/f")

    locks.release_lock("first")

    assert locks.granted_keys == ["first", "third"]
    assert locks.list_keys() == ["third"]
