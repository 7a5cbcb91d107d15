import threading
from concurrent.futures import ThreadPoolExecutor

from dsi_plugins.posix import write_limiter
from dsi_plugins.posix.write_limiter import WriteLimiter


def test_blocked_holders_do_not_exclude_other_writers():
    limiter, barrier = WriteLimiter(2), threading.Barrier(50)

    def block_until_all_have_entered(_):
        with limiter:
            return barrier.wait(timeout=60)

    with ThreadPoolExecutor(50) as pool:
        arrival_indexes = sorted(pool.map(block_until_all_have_entered, range(50)))

    assert arrival_indexes == list(range(50))


def test_writer_beyond_the_permits_waits_for_a_release(monkeypatch):
    monkeypatch.setattr(write_limiter, "_WAIT_SECONDS", 60)
    limiter, entered = WriteLimiter(1), threading.Event()

    def enter_limiter():
        with limiter:
            entered.set()

    with limiter:
        threading.Thread(target=enter_limiter).start()
        has_entered_early = entered.wait(0.1)

    assert not has_entered_early
    assert entered.wait(60)
