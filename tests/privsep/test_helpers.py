"""Calls to a helper process, including the conformance suite with `PosixOperations` in a helper."""

import os
import socket
import tempfile
import threading
import time
import zlib
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest

from dsi_plugins.posix.operations import PosixOperations
from gftpd.config.security import SecuritySection
from gftpd.dsi import (
    Delete,
    Denied,
    Failure,
    Identity,
    Rename,
    SmallUpload,
    SymbolicLinkError,
    Unavailable,
    agents,
)
from gftpd.dsi.conformance import Conformance
from gftpd.dsi.registry import create_dsi
from gftpd.privsep.helpers.agent_stub import HelperConnectionPool
from gftpd.privsep.helpers.rpc import AgentMethod, encode_value, get_signature
from gftpd.privsep.helpers.spawner import Spawner
from gftpd.storage.backends import SERVER
from tests.dsi_plugins.posix_support import read_file, write_file
from tests.privsep.pipe_dsi import FileReaderAgent
from tests.privsep.unix_accounts import find_account_processes


@pytest.fixture(scope="module")
def helper_pool(accounts):
    spawner = Spawner(SecuritySection(service_account=accounts.service.pw_name))
    threading.Thread(target=spawner.serve_forever, daemon=True).start()
    yield HelperConnectionPool(spawner.client_socket, SERVER)
    spawner.client_socket.shutdown(socket.SHUT_WR)
    [helper] = [
        process
        for process in find_account_processes(os.getpid(), accounts.alice)
        if process.ppid() == os.getpid()
    ]
    helper.kill()


@pytest.mark.parametrize(
    ("agent", "arguments", "method"),
    [("threading:Event", [], "is_set"), ("tests.privsep.pipe_dsi:FileReaderAgent", [], "_get_uid")],
)
def test_helper_rejects_private_methods_and_other_classes(accounts, helper_pool, agent, arguments, method):
    encoded_method = encode_value(AgentMethod(agent, encode_value(arguments), method))

    with pytest.raises(Failure, match="TypeError"):
        helper_pool.call_method(
            accounts.alice.pw_name, encoded_method, get_signature(FileReaderAgent._get_uid)
        )


def test_identity_without_account_is_denied(helper_pool):
    operations = helper_pool.create_agent(
        Identity("", "/CN=member", ("/vo",)), PosixOperations, ("/", None, None)
    )

    with pytest.raises(Denied, match="mapped to none"):
        operations.stat_path("/")


def test_client_identity_equal_to_the_server_is_denied(helper_pool):
    with pytest.raises(Denied):
        helper_pool.create_agent(Identity(SERVER.user), PosixOperations, ("/", None, None)).stat_path("/")


def test_abandoned_listing_does_not_affect_later_calls(accounts, helper_pool):
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o755)
        for index in range(3000):
            os.mkdir(f"{root}/{index}")
        operations = helper_pool.create_agent(
            Identity(accounts.alice.pw_name), PosixOperations, (root, None, None)
        )

        with closing(operations.list_directory("/", frozenset())) as batches:
            next(batches)
            assert operations.stat_path("/1").name == "1"

        assert operations.stat_path("/2").name == "2"
        assert sum(len(batch.names) for batch in operations.list_directory("/", frozenset())) == 3000


def test_argument_descriptor_stays_open_until_the_iterator_ends(accounts, helper_pool, tmp_path):
    (tmp_path / "f").write_bytes(content := os.urandom(600))
    reader = helper_pool.create_agent(Identity(accounts.alice.pw_name), FileReaderAgent, ())

    with (tmp_path / "f").open("rb") as file:
        assert b"".join(reader.iterate_bytes(file.fileno())) == content


def test_large_values_after_a_small_one_stay_within_the_message_limit(accounts, helper_pool):
    agent = helper_pool.create_agent(Identity(accounts.alice.pw_name), FileReaderAgent, ())
    expected_lengths = [1, *[1 << 20] * 65]

    lengths = list(map(len, agent.iterate_zeros(expected_lengths)))

    assert lengths == expected_lengths


@pytest.mark.parametrize("passed_check_count", [0, 1], ids=["before the call", "during the call"])
def test_cancellation_stops_a_helper_call_and_raises_its_own_error(
    accounts, helper_pool, tmp_path, passed_check_count
):
    agent = helper_pool.create_agent(Identity(accounts.alice.pw_name), FileReaderAgent, ())
    cancellation = TimeoutError("the job has timed out")
    check_cancelled = mock.Mock(side_effect=[*[None] * passed_check_count, cancellation])

    with (tmp_path / "f").open("wb") as file:
        with pytest.raises(TimeoutError) as caught:
            agent.write_after_delay(file.fileno(), 0.01, check_cancelled)
        size_after_cancellation = os.fstat(file.fileno()).st_size
        byte_count = agent.write_after_delay(file.fileno(), 0.01, lambda: None)

    assert caught.value is cancellation
    assert (size_after_cancellation, byte_count) == (0, 7)


@pytest.fixture
def helper_session(accounts, helper_pool, monkeypatch):
    """A POSIX session that runs as alice, on a directory that she owns."""
    monkeypatch.setattr(agents, "_stub_factory", helper_pool.create_agent)
    with tempfile.TemporaryDirectory() as root:
        os.chown(root, accounts.alice.pw_uid, -1)
        yield create_dsi("posix", {"root": root}).init(Identity(accounts.alice.pw_name))


def test_link_error_from_a_helper_keeps_its_fields(helper_session):
    os.symlink("target\udcff", f"{helper_session.options.root}/link")

    with pytest.raises(SymbolicLinkError) as caught:
        helper_session.without_link_following().send("/link")

    error = caught.value
    assert (error.path, error.resolved_path, error.is_link) == ("/link", "/target\udcff", True)


def test_pinned_storage_id_applies_in_a_helper(helper_session):
    helper_session.pin_storage_id(helper_session.get_storage_id())
    assert helper_session.stat("/").is_dir

    helper_session.pin_storage_id("/other storage")

    with pytest.raises(Unavailable, match="not mounted"):
        helper_session.stat("/")


def test_upload_needs_two_calls(helper_session, helper_pool):
    with mock.patch.object(helper_pool, "_send_request", wraps=helper_pool._send_request) as send_request:
        write_file(helper_session, "/f")

    assert send_request.call_count == 2
    assert read_file(helper_session, "/f") == b"new"


def make_small_uploads(contents):
    return [
        SmallUpload(path, f".gftpd-{index}", memoryview(data), f"{zlib.adler32(data):08x}")
        for index, (path, data) in enumerate(contents.items())
    ]


def test_batch_of_small_files_needs_one_call_each_way(accounts, helper_session, helper_pool):
    contents = {"/empty": b"", "/name\udcff": os.urandom(4096), "/long": os.urandom(700_000)}

    with mock.patch.object(helper_pool, "_send_request", wraps=helper_pool._send_request) as send_request:
        stored_files = helper_session.store_small_files(make_small_uploads(contents), True, lambda: None)
        for path in contents:  # a file that was written within the last clock tick is not read in a batch
            os.utime(helper_session.options.root + path, (0, 1))
        read_files = helper_session.read_small_files(list(contents), 1 << 20, None)

    assert send_request.call_count == 2
    assert len(stored_files) == len(contents)
    assert [file.data for file in read_files] == list(contents.values())
    assert {path.stat().st_uid for path in Path(helper_session.options.root).iterdir()} == {
        accounts.alice.pw_uid
    }


def test_batch_stops_at_a_file_that_the_account_may_not_access(helper_session):
    for name, mode in ("public", 0o644), ("private", 0o600):
        Path(helper_session.options.root, name).write_bytes(b"old")
        Path(helper_session.options.root, name).chmod(mode)
        os.utime(Path(helper_session.options.root, name), (0, 1))
    uploads = make_small_uploads({"/new": b"new", "/private": b"new"})

    stored_files = helper_session.store_small_files(uploads, True, lambda: None)
    read_files = helper_session.read_small_files(["/public", "/private"], 1 << 20, None)

    assert len(stored_files) == len(read_files) == 1
    assert Path(helper_session.options.root, "private").read_bytes() == b"old"
    assert sorted(os.listdir(helper_session.options.root)) == ["new", "private", "public"]


def test_batch_cancelled_during_its_flush_publishes_nothing(helper_session):
    checks = []

    def check_cancelled():
        if checks:
            raise TimeoutError
        checks.append(time.sleep(0.01))  # the helper then finds this check outdated, as after a slow flush

    with pytest.raises(TimeoutError):
        helper_session.store_small_files(make_small_uploads({"/f": b"data"}), True, check_cancelled)

    assert os.listdir(helper_session.options.root) == []


def test_file_that_the_account_cannot_open_is_renamed_and_deleted(helper_session):
    Path(root := helper_session.options.root, "f").touch(0o600)

    helper_session.command(Rename("/f", "/g"))
    helper_session.command(Delete("/g"))

    assert os.listdir(root) == []


class TestPosixThroughHelper(Conformance):
    @pytest.fixture
    def identity(self, accounts):
        return Identity(accounts.alice.pw_name)

    @pytest.fixture
    def dsi(self, accounts, helper_pool, monkeypatch):
        monkeypatch.setattr(agents, "_stub_factory", helper_pool.create_agent)
        monkeypatch.setattr(
            os, "getgid", lambda: accounts.team.gr_gid
        )  # the suite sets the group of a file to getgid()
        with tempfile.TemporaryDirectory() as root, closing(create_dsi("posix", {"root": root})) as dsi:
            os.chown(root, accounts.alice.pw_uid, -1)
            yield dsi
            assert os.listdir(root) == []
