"""A PUT whose body is supplied by `write` calls. The client iterates over a body, so it runs on a thread."""

import threading
from collections.abc import Generator
from contextlib import closing
from itertools import pairwise
from queue import SimpleQueue

from dsi_plugins.webdav.http_client import HttpClient
from gftpd.dsi import Bytes, Failure, Invalid


class _CancelledError(Exception):
    """Raised inside the body iterator to abort the request."""


class StreamingPut:
    def __init__(self, client: HttpClient, url: str, size: int | None) -> None:
        self._pending_writes: SimpleQueue[Bytes | _CancelledError | None] = SimpleQueue()
        self._write_results: SimpleQueue[bool] = SimpleQueue()
        self._error: Exception | None = None
        self._is_finished = False
        self._remaining_bytes = size
        headers = {} if size is None else {"Content-Length": str(size)}
        self._thread = threading.Thread(
            target=self._send_request, args=(client, url, headers), name="webdav-put", daemon=True
        )
        self._thread.start()

    def write(self, data: Bytes) -> None:
        """Send `data`, and return only when it has been sent, so that it need not be copied."""
        if self._remaining_bytes is not None:
            if len(data) > self._remaining_bytes:
                raise Invalid("the upload is larger than its announced size")
            self._remaining_bytes -= len(data)
        if not self._is_finished:
            self._pending_writes.put(data)
            if self._write_results.get():
                return
        raise self._error or Failure("the WebDAV store responded before the end of the upload")

    def finish_request(self) -> None:
        if self._remaining_bytes:
            raise Invalid(f"the upload is {self._remaining_bytes} bytes smaller than its announced size")
        self._pending_writes.put(None)
        self._thread.join()
        if self._error:
            raise self._error

    def cancel(self) -> None:
        """End the request, normally if possible: the store could complete an aborted one after the DELETE."""
        self._pending_writes.put(_CancelledError() if self._remaining_bytes else None)
        self._thread.join()

    def _send_request(self, client: HttpClient, url: str, headers: dict[str, str]) -> None:
        try:
            with closing(self._iter_body()) as body:
                client.send_request("PUT", url, headers, body)
        except Exception as error:
            self._error = error
        finally:
            self._is_finished = True
            self._write_results.put(False)

    def _iter_body(self) -> Generator[Bytes, None, None]:
        while (data := self._pending_writes.get()) is not None:
            if isinstance(data, _CancelledError):
                raise data
            boundaries = [0, len(data)]
            if self._remaining_bytes == 0 and data:
                # The last byte gets its own TLS record. XRootD 5.5 hangs if its 1 MiB buffer
                # fills in the middle of the body's last record.
                boundaries.insert(-1, len(data) - 1)
            for start, end in pairwise(boundaries):
                with memoryview(data)[start:end] as block:
                    yield block
            del data  # The caller may now reuse the buffer.
            self._write_results.put(True)
