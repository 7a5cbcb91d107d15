"""Runs a site command for one batch: JSON lines on its standard input, and one result line for each file."""

import errno
import json
import logging
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Annotated

import msgspec

from gftpd.dsi import Cancellation, Failure

logger = logging.getLogger("gftpd.plugin.hsm")

_WATCHDOG_ARGUMENTS = ("/bin/sh", "-c", "read _; kill -KILL 0")
"""Kills its process group when its standard input closes, which happens even if the node is killed.

It is not a Python program, since the service account may be unable to execute the node's interpreter.
"""
_POLL_SECONDS = 0.5
_EXIT_TIMEOUT_SECONDS = 10.0
_MAX_LINE_BYTES = 64 << 10
_MAX_ERROR_LENGTH = 300
_LOGGED_OUTPUT_BYTES = 2000


class CommandResult(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A result line. An unknown key is an error, so that a misspelt `error` does not confirm a file."""

    id: str
    error: str | None = None
    location: Annotated[str, msgspec.Meta(max_length=512)] = ""


class SiteCommandRunner:
    def __init__(
        self, name: str, arguments: Sequence[str], timeout: float, leader_fd: int, stop_signal: Cancellation
    ) -> None:
        """`name` is the option that holds `arguments`.

        The watchdog inherits the lock `leader_fd`, so that no new leader starts while a command runs.
        """
        self._name, self._arguments, self._timeout = name, arguments, timeout
        self._leader_fd, self._stop_signal = leader_fd, stop_signal

    def run_batch(
        self, requests: Mapping[str, Mapping[str, object]], is_abandoned: Callable[[], bool] = lambda: False
    ) -> Generator[tuple[str, CommandResult | Failure], None, None]:
        """Yield one result for each id in `requests`, as soon as it is known.

        The command is killed once `is_abandoned` returns True.
        """
        pending_ids, diagnostics = set(requests), bytearray()
        if not pending_ids:
            return
        try:
            with self._start_process(requests) as process:
                for result in self._read_results(process, pending_ids, diagnostics, is_abandoned):
                    if result.error is None:
                        yield result.id, result
                    else:
                        cause = " ".join(result.error[:_MAX_ERROR_LENGTH].split())
                        yield result.id, Failure(f"{self._name} failed: {cause}")
                failure = Failure(f"{self._name} {_wait_for_exit(process)} without a result for the file")
        except Failure as error:
            failure = error
        self._stop_signal.raise_if_cancelled()
        if pending_ids and diagnostics:
            logger.error("%s; its output ended with: %s", failure, diagnostics.decode(errors="replace"))
        for request_id in pending_ids:
            yield request_id, failure

    @contextmanager
    def _start_process(
        self, requests: Mapping[str, Mapping[str, object]]
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Yield the running command. Afterwards, kill it and its descendants."""
        with ExitStack() as stack:
            # A memory file needs no space in a full buffer, and never blocks as a pipe would.
            input_file = stack.enter_context(open(os.memfd_create("hsm-batch"), "w+b"))
            for request_id, fields in requests.items():
                input_file.write(json.dumps({"id": request_id, **fields}).encode() + b"\n")
            input_file.seek(0)
            try:
                watchdog = stack.enter_context(
                    subprocess.Popen(
                        _WATCHDOG_ARGUMENTS,
                        stdin=subprocess.PIPE,
                        process_group=0,
                        pass_fds=[self._leader_fd],
                    )
                )
                process = subprocess.Popen(
                    self._arguments,
                    stdin=input_file,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    process_group=watchdog.pid,
                    cwd="/",
                )
            except OSError as error:
                cause = errno.errorcode.get(error.errno or errno.EIO)
                raise Failure(f"{self._name} cannot be started ({cause})") from None
            stack.enter_context(process)
            try:
                yield process
            finally:
                with suppress(OSError):
                    os.killpg(watchdog.pid, signal.SIGKILL)
                process.kill()  # it may have left the process group

    def _read_results(
        self,
        process: subprocess.Popen[bytes],
        pending_ids: set[str],
        diagnostics: bytearray,
        is_abandoned: Callable[[], bool],
    ) -> Iterator[CommandResult]:
        """Yield results, and remove their ids from `pending_ids`. Other output goes to `diagnostics`."""
        deadline, next_check_time = time.monotonic() + self._timeout, time.monotonic() + _POLL_SECONDS
        for line in _read_lines(process, diagnostics):
            if line:
                try:
                    result = msgspec.json.decode(line, type=CommandResult)
                except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                    diagnostics += b"%s (ignored: %s)\n" % (line[:200], str(error).encode(errors="replace"))
                else:
                    if result.id in pending_ids:
                        pending_ids.remove(result.id)
                        yield result
                        deadline = time.monotonic() + self._timeout
            del diagnostics[:-_LOGGED_OUTPUT_BYTES]
            self._stop_signal.raise_if_cancelled()
            if (now := time.monotonic()) > deadline:
                message = f"{self._name} gave no result for {self._timeout:g} s (command_timeout)"
                raise Failure(message, errno.ETIMEDOUT)
            if pending_ids and now > next_check_time:
                next_check_time = now + _POLL_SECONDS
                if is_abandoned():
                    raise Failure(f"{self._name} was cancelled", errno.ECANCELED)


def _read_lines(process: subprocess.Popen[bytes], diagnostics: bytearray) -> Iterator[bytes]:
    """Yield the lines of standard output until it ends, and b"" at least every `_POLL_SECONDS`."""
    assert process.stdout and process.stderr
    output_fd, partial_line, poller = process.stdout.fileno(), b"", select.poll()
    open_fds = {output_fd, process.stderr.fileno()}
    for fd in open_fds:
        poller.register(fd, select.POLLIN)
    while open_fds:
        has_exited = process.poll() is not None
        events = poller.poll(0 if has_exited else _POLL_SECONDS * 1000)
        if has_exited and not events:
            break  # a descendant holds a pipe open
        for fd, _ in events:
            data = os.read(fd, _MAX_LINE_BYTES)
            if not data:
                poller.unregister(fd)
                open_fds.remove(fd)
            elif fd == output_fd:
                *lines, partial_line = (partial_line[:_MAX_LINE_BYTES] + data).split(b"\n")
                yield from (line.strip() for line in lines)
            else:
                diagnostics += data
        yield b""
    yield partial_line.strip()


def _wait_for_exit(process: subprocess.Popen[bytes]) -> str:
    """Return how the process ended, as a phrase."""
    try:
        status = process.wait(_EXIT_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return "closed its output"
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
