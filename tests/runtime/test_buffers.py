import weakref

import pytest

from gftpd.runtime import buffers
from gftpd.runtime.buffers import BufferPool
from tests.support.processes import wait_until

PAGE_BYTES = 4096


@pytest.fixture
def pool(monkeypatch):
    """A pool of four pages whose idle buffers never expire."""
    monkeypatch.setattr(buffers, "spawn", lambda _: None)
    return BufferPool(4 * PAGE_BYTES)


def test_released_buffer_is_resized_and_reused_once(pool):
    released = pool.try_acquire(PAGE_BYTES)
    pool.release(released)

    first, second = pool.try_acquire(10_000), pool.try_acquire(PAGE_BYTES)

    assert first is released
    assert len(first) == 10_000
    assert second is not released


def test_released_buffer_counts_against_budget_until_its_view_is_released(pool):
    view = memoryview(pool.try_acquire(4 * PAGE_BYTES))
    pool.release(view.obj)

    while_viewed = pool.try_acquire(PAGE_BYTES)
    view.release()
    afterwards = pool.try_acquire(4 * PAGE_BYTES)

    assert while_viewed is None
    assert len(afterwards) == 4 * PAGE_BYTES


@pytest.mark.parametrize(("is_optional", "expected_count"), [(False, 4), (True, 3)])
def test_acquisition_stops_at_budget(pool, is_optional, expected_count):
    results = [pool.try_acquire(PAGE_BYTES, is_optional=is_optional) for _ in range(6)]

    assert sum(buffer is not None for buffer in results) == expected_count


def test_idle_buffers_are_unmapped_to_fit_a_larger_buffer(pool):
    small_buffers = [pool.try_acquire(PAGE_BYTES) for _ in range(4)]
    while small_buffers:
        pool.release(small_buffers.pop())

    buffer = pool.try_acquire(4 * PAGE_BYTES)

    assert len(buffer) == 4 * PAGE_BYTES


def test_idle_buffer_expires():
    pool = BufferPool()
    for _ in range(2):  # the second iteration restarts the expiry thread
        buffer = pool.try_acquire(PAGE_BYTES)
        reference = weakref.ref(buffer)

        pool.release(buffer)
        del buffer

        wait_until(lambda reference=reference: reference() is None, "the buffer to be unmapped")
