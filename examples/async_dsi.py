"""A read-only DSI on an asyncio library: it serves the listed files of a web server through aiohttp."""

import asyncio
import errno
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import CancelledError
from typing import Any, TypeVar
from urllib.parse import quote

import aiohttp

from gftpd.dsi import (
    DSI,
    Bytes,
    Changed,
    Entry,
    Failure,
    Options,
    Source,
    Unavailable,
    Unsupported,
    get_cancellation,
)

Result = TypeVar("Result")
_CHUNK_BYTES = 1 << 20


class EventLoopThread:
    """An event loop on its own thread, to which gftpd's threads submit coroutines."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self.loop = timeout, asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()

    def run_coroutine(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        """Return the result of `coroutine`. Cancel it after the timeout, or with the client's operation."""
        cancellation = get_cancellation()
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        try:
            with cancellation.call_on_cancel(future.cancel):
                return future.result(self._timeout)
        except CancelledError:
            cancellation.raise_if_cancelled()
            raise
        except aiohttp.ClientError as error:  # its message may contain the URL
            raise Unavailable(f"the web server failed ({type(error).__name__})") from error
        finally:
            future.cancel()

    def close(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


class Settings(Options, frozen=True):
    url: str
    names: tuple[str, ...]
    timeout: float = 30.0


class WebFiles(DSI[Settings]):
    """The files `names` below `url`. The server must support ETags and ranges."""

    def __init__(self, options: Settings) -> None:
        super().__init__(options)
        self.runner = EventLoopThread(options.timeout)
        self._client = self.runner.run_coroutine(self._create_client())

    def close(self) -> None:
        self.runner.run_coroutine(self._client.close())
        self.runner.close()

    def stat(self, path: str) -> Entry:
        if path == "/":
            return Entry("", is_dir=True)
        if path[1:] not in self.options.names:
            raise FileNotFoundError(path)
        headers = self.runner.run_coroutine(self.send_request("HEAD", path, {}, 200)).headers
        if "ETag" not in headers or "Content-Length" not in headers:
            raise Unsupported("the web server reports no ETag or no Content-Length")
        return Entry(path[1:], size=int(headers["Content-Length"]), version=headers["ETag"])

    def listdir(self, path: str) -> Iterator[Entry]:
        if not self.stat(path).is_dir:
            raise NotADirectoryError(path)
        return (self.stat(f"/{name}") for name in self.options.names)

    def send(self, path: str) -> Source:
        if (entry := self.stat(path)).is_dir:
            raise IsADirectoryError(path)
        return WebSource(self, path, entry)

    async def send_request(
        self, method: str, path: str, headers: dict[str, str], expected_status: int
    ) -> aiohttp.ClientResponse:
        response = await self._client.request(method, self.options.url + quote(path), headers=headers)
        if response.status == expected_status:
            return response
        response.close()
        if response.status == 412:
            raise Changed("the file was replaced")
        code = errno.ENOENT if response.status == 404 else errno.EIO
        raise Failure(f"the web server answered {response.status}", code)

    async def _create_client(self) -> aiohttp.ClientSession:
        """Create the client on the loop that it will use."""
        return aiohttp.ClientSession(
            headers={"Accept-Encoding": "identity"}, auto_decompress=False, timeout=aiohttp.ClientTimeout()
        )


class WebSource(Source):
    def __init__(self, dsi: WebFiles, path: str, entry: Entry) -> None:
        self._dsi, self._path, self.size, self.version = dsi, path, entry.size, entry.version

    def read(self, offset: int, length: int) -> Iterator[Bytes]:
        if not length:
            return
        runner = self._dsi.runner
        headers = {"Range": f"bytes={offset}-{offset + length - 1}", "If-Match": self.version}
        response = runner.run_coroutine(self._dsi.send_request("GET", self._path, headers, 206))
        try:
            while chunk := runner.run_coroutine(response.content.read(_CHUNK_BYTES)):
                yield chunk
        finally:
            runner.loop.call_soon_threadsafe(response.close)

    def verify(self) -> None:
        if self._dsi.stat(self._path).version != self.version:
            raise Changed("the file changed while it was being read")
