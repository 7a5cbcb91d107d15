"""The synchronization primitives that run on the reactor."""

from pytest_twisted import ensureDeferred
from twisted.internet.defer import Deferred

from gftpd.frontend.gridftp.reply_queue import ReplyQueue, ReplySlot
from gftpd.frontend.nodes.ports import PortPool
from gftpd.frontend.reactor_utils import AsyncCondition, reactor, run_in_thread

start_coroutine = Deferred.fromCoroutine


@ensureDeferred
async def test_condition_wakes_only_satisfied_waiters_and_leaves_no_timer():
    condition, values, timers = AsyncCondition(), set(), set(reactor.getDelayedCalls())
    first, second = (
        start_coroutine(condition.wait_until(lambda: 1 in values, 60)),
        start_coroutine(condition.wait_until(lambda: 2 in values, 60)),
    )
    values.add(2)
    condition.notify_all()
    assert await second and not first.called
    values.add(1)
    condition.notify_all()
    assert await first
    assert set(reactor.getDelayedCalls()) <= timers


@ensureDeferred
async def test_in_thread_propagates_result_and_exception():
    failure = await run_in_thread(int, "x").addErrback(lambda failure: failure.type)
    assert (failure, await run_in_thread(int, "7")) == (ValueError, 7)


@ensureDeferred
async def test_released_port_goes_to_oldest_waiter():
    pool = PortPool(range(5000, 5001))
    assert await pool.lease_port(0) == 5000
    first, second = start_coroutine(pool.lease_port(60)), start_coroutine(pool.lease_port(60))
    pool.release(5000)
    assert await first == 5000 and not second.called
    pool.release(5000)
    assert await second == 5000
    assert await pool.lease_port(0.01) is None


@ensureDeferred
async def test_released_port_is_reused_last():
    pool = PortPool(range(5000, 5003))
    pool.release(await pool.lease_port(0))
    assert [await pool.lease_port(0) for _ in range(4)] == [5001, 5002, 5000, None]


@ensureDeferred
async def test_replies_keep_command_order():
    written = []
    queue = ReplyQueue(written.append, lambda: None)
    first, second, third = (ReplySlot(queue) for _ in range(3))
    waiting = start_coroutine(third.wait_until_first())
    third.send_reply(b"3 begins")
    second.send_final_replies(b"2 ends")
    second.send_reply(b"a late marker")
    first.send_reply(b"1 begins")
    assert written == [b"1 begins"] and not waiting.called
    first.send_final_replies(b"1 ends")
    await waiting
    third.send_final_replies(b"3 ends")
    assert written == [b"1 begins", b"1 ends", b"2 ends", b"3 begins", b"3 ends"]
    assert not queue.slots
