"""`ForwardingDSI` behaves as its inner DSI does, and an override is never bypassed."""

import inspect
from contextlib import closing

import pytest

from gftpd.dsi import (
    DSI,
    Changed,
    Delete,
    Denied,
    DSIConfig,
    ForwardingDSI,
    ForwardingSink,
    ForwardingSource,
    Identity,
    LockingDSI,
    LockingSink,
    Options,
    Sink,
    Source,
    Upload,
)
from gftpd.dsi.conformance import Conformance


class Settings(Options, frozen=True):
    backend: DSIConfig


class Proxy(ForwardingDSI[Settings]):
    def __init__(self, options):
        super().__init__(options, options.backend.create_dsi())

    def send(self, path):
        return ForwardingSource(self.inner.send(path))

    def recv(self, path, upload):
        return ForwardingSink(self.inner.recv(path, upload))


def create_proxy(root, plugin_name="posix", proxy_class=Proxy):
    return proxy_class(Settings(DSIConfig(plugin_name, {"root": str(root)})))


def open_session(dsi):
    return dsi.init(Identity("alice")).without_link_following()


class TestForwardingOverPosix(Conformance):
    @pytest.fixture
    def dsi(self, tmp_path):
        with closing(create_proxy(tmp_path)) as dsi:
            yield dsi


@pytest.mark.parametrize(
    ("interface", "forwarder"), [(DSI, ForwardingDSI), (Source, ForwardingSource), (Sink, ForwardingSink)]
)
def test_every_interface_method_is_forwarded(interface, forwarder):
    method_names = {name for name, _ in inspect.getmembers(interface, inspect.isroutine) if name[0] != "_"}

    assert method_names - vars(forwarder).keys() == set()


@pytest.mark.parametrize(
    ("plugin_name", "is_locking"), [("posix", True), ("examples.folder_dsi:Folder", False)]
)
def test_session_and_sink_are_locking_only_if_inner_dsi_is(tmp_path, plugin_name, is_locking):
    session = open_session(create_proxy(tmp_path, plugin_name))

    sink = session.recv("/file", Upload(".gftpd-stage"))
    sink.abort()

    assert isinstance(session, Proxy)
    assert isinstance(session, LockingDSI) == is_locking
    assert isinstance(sink, LockingSink) == is_locking


def test_conditional_delete_passes_through_command_override(tmp_path):
    class Undeletable(Proxy):
        def command(self, command):
            raise Denied("no deletes")

    (tmp_path / "file").write_bytes(b"data")
    session = open_session(create_proxy(tmp_path, proxy_class=Undeletable))

    with pytest.raises(Denied, match="no deletes"):
        session.run_conditional_command(Delete("/file"), session.stat("/file").version, None)

    assert (tmp_path / "file").exists()


def test_conditional_delete_of_other_version_raises_changed(tmp_path):
    (tmp_path / "file").write_bytes(b"data")
    session = open_session(create_proxy(tmp_path))

    with pytest.raises(Changed):
        session.run_conditional_command(Delete("/file"), "other version", None)

    assert (tmp_path / "file").exists()


def test_publish_passes_through_commit_override_and_keeps_its_condition(tmp_path):
    committed_sizes = []

    class RecordingSink(ForwardingSink):
        def commit(self, size, adler32, replace):
            super().commit(size, adler32, replace)
            committed_sizes.append(size)

    (tmp_path / "file").write_bytes(b"old")
    session = open_session(create_proxy(tmp_path))
    sink = RecordingSink(session.recv("/file", Upload(".gftpd-stage")))
    sink.write(0, b"data")

    with pytest.raises(Changed):
        sink.publish(4, None, True, "other version", lambda: None)
    version = sink.publish(4, None, True, sink.base_version, lambda: None)

    assert committed_sizes == [4]
    assert version == session.stat("/file").version


def test_source_that_overrides_read_has_no_descriptor(tmp_path):
    class CountingSource(ForwardingSource):
        def read(self, offset, length):
            return super().read(offset, length)

    (tmp_path / "file").write_bytes(b"data")

    with closing(open_session(create_proxy(tmp_path)).send("/file")) as source:
        assert source.fileno is not None
        assert CountingSource(source).fileno is None


def test_wrapper_of_process_local_dsi_is_process_local():
    assert Proxy.is_process_local(Settings(DSIConfig("fsspec", {"url": "memory://"})))
    assert not Proxy.is_process_local(Settings(DSIConfig("posix", {"root": "/"})))
