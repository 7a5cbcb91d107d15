"""The conformance suite for the WebDAV plugin, on each real store."""

import os
from contextlib import closing, contextmanager

import pytest

from gftpd.dsi.conformance import Conformance
from gftpd.dsi.conformance.driver import make_random_bytes
from gftpd.dsi.registry import create_dsi
from tests.support.storage_servers import Apache
from tests.support.webdav_servers import Lighttpd, Nginx, RcloneWebDav


@contextmanager
def open_plugin(root, **options):
    """Yield a plugin instance, and assert afterwards that it left no file in `root`."""
    with closing(create_dsi("webdav", options)) as dsi:
        yield dsi
    assert [name for _, _, file_names in os.walk(root) for name in file_names] == []


class WebDAVConformance(Conformance):
    """One plugin instance serves all tests of a class, so that the probe runs once."""

    @pytest.fixture(scope="class")
    @classmethod
    def dsi(cls):
        with cls.server_class() as server, open_plugin(server.root, url=server.url) as dsi:
            yield dsi

    @pytest.fixture
    def data(self):
        return make_random_bytes(1_500_007)  # Above 1 MiB, so that it is streamed.


class TestApache(WebDAVConformance):
    server_class = Apache


class TestNginx(WebDAVConformance):
    server_class = Nginx


class TestLighttpd(WebDAVConformance):
    server_class = Lighttpd


class TestRcloneWebDav(WebDAVConformance):
    server_class = RcloneWebDav


class TestXRootD(WebDAVConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def dsi(cls, shared_xrootd, pki):
        xrootd = shared_xrootd.create_subdirectory()
        with open_plugin(xrootd.root, url=xrootd.url(), ca=str(pki.ca_dir), cert=str(pki.proxy())) as dsi:
            yield dsi
