"""Runs the control part and the data part of a GridFTP transfer concurrently."""

import errno
import time
from collections.abc import Callable
from concurrent.futures import wait

from gftpd.client.errors import is_transient
from gftpd.client.jobs import ChildJob, make_cancellation_error
from gftpd.client.session import FtpSession
from gftpd.runtime.job import Job
from gftpd.runtime.thread_pool import submit

_FINAL_REPLY_TIMEOUT_SECONDS = 3.0
_SECONDARY_ERRNOS = (errno.ECONNABORTED, errno.ENOTCONN)


def run_control_and_data(
    session: FtpSession,
    run_control: Callable[[Callable[[], bool]], None],
    transfer_data: Callable[[Job], None],
    job: Job,
) -> None:
    """Run `transfer_data` on a worker thread and `run_control` on this one, until both end or one fails.

    `run_control` receives a predicate that is true while `transfer_data` runs. After a data connection error,
    the server has `_FINAL_REPLY_TIMEOUT_SECONDS` to send the cause and its last restart marker.
    """
    data_job, deadline = ChildJob(job), 0.0
    data_future = submit(transfer_data, data_job)

    def raise_if_failed() -> None:
        nonlocal deadline
        job.raise_if_failed()
        if data_future.done() and (error := data_future.exception()):
            deadline = deadline or time.monotonic() + _FINAL_REPLY_TIMEOUT_SECONDS
            expects_reply = (
                isinstance(error, OSError) and is_transient(error) and error.errno != errno.ENOTCONN
            )
            if not expects_reply or time.monotonic() > deadline:
                raise error

    session.control.connection.check_cancelled = raise_if_failed
    try:
        run_control(lambda: not data_future.done())
        data_future.result()
    except OSError as error:
        if error.errno in _SECONDARY_ERRNOS and data_future.done():
            data_future.result()
        raise
    finally:
        session.control.connection.check_cancelled = job.raise_if_failed
        data_job.record_failure(make_cancellation_error())
        wait([data_future])
