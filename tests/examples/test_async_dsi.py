"""The asyncio example, against aiohttp's own web server."""

import asyncio
import errno
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
from aiohttp import web

from examples.async_dsi import EventLoopThread
from gftpd.dsi import Cancellation, Changed, Failure, Unsupported, create_dsi
from gftpd.dsi.conformance.driver import make_random_bytes, read_source
from gftpd.dsi.conformance.reading import ReadingTests
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, allocate_port

CONTENT = make_random_bytes(300_007)


@pytest.fixture(scope="module")
def web_server(tmp_path_factory):
    """Serves `root`. A request below /blocked sets `is_blocked`, and `is_disconnected` once it is dropped."""
    port = allocate_port()
    server = SimpleNamespace(root=tmp_path_factory.mktemp("web"), url=f"http://127.0.0.1:{port}")
    server.is_blocked, server.is_disconnected = threading.Event(), threading.Event()
    (server.root / "a file").write_bytes(CONTENT)

    async def block_request(_request):
        server.is_blocked.set()
        try:
            await asyncio.Event().wait()
        finally:
            server.is_disconnected.set()

    async def send_without_etag(_request):
        return web.Response(body=b"data")

    application = web.Application()
    application.router.add_get("/plain/{name}", send_without_etag)
    application.add_routes([web.get("/blocked/{name}", block_request), web.static("/", server.root)])
    with closing(EventLoopThread(DEFAULT_TIMEOUT_SECONDS)) as thread:
        runner = web.AppRunner(application, handler_cancellation=True)
        thread.run_coroutine(runner.setup())
        thread.run_coroutine(web.TCPSite(runner, "127.0.0.1", port).start())
        yield server
        thread.run_coroutine(runner.cleanup())


def open_plugin(url, name="a file", **options):
    return closing(create_dsi("examples.async_dsi:WebFiles", {"url": url, "names": [name], **options}))


class TestWebFiles(ReadingTests):
    @pytest.fixture
    def dsi(self, web_server):
        with open_plugin(web_server.url) as dsi:
            yield dsi

    @pytest.fixture
    def samples(self):
        return {"/a file": CONTENT}


def test_replaced_file_raises_changed(web_server):
    (web_server.root / "replaced").write_bytes(b"old")

    with open_plugin(web_server.url, "replaced") as dsi:
        source = dsi.send("/replaced")
        (web_server.root / "replaced").write_bytes(b"longer")

        with pytest.raises(Changed):
            read_source(source)


def test_server_without_etags_is_unsupported(web_server):
    with open_plugin(f"{web_server.url}/plain") as dsi, pytest.raises(Unsupported, match="no ETag"):
        dsi.stat("/a file")


def test_cancellation_ends_blocked_call_and_its_request(web_server):
    cancellation, cause = Cancellation(), Failure("aborted", errno.ECANCELED)

    def stat_file(dsi):
        with cancellation.set_as_current():
            dsi.stat("/a file")

    with open_plugin(f"{web_server.url}/blocked", timeout=1e4) as dsi, ThreadPoolExecutor() as pool:
        future = pool.submit(stat_file, dsi)
        assert web_server.is_blocked.wait(DEFAULT_TIMEOUT_SECONDS)
        cancellation.cancel(cause)

        assert future.exception(DEFAULT_TIMEOUT_SECONDS) is cause
        assert web_server.is_disconnected.wait(DEFAULT_TIMEOUT_SECONDS)
