"""Session reuse."""

import multiprocessing
import time

import pytest

from gftpd.client import Client
from gftpd.client.credentials import CredentialLoader
from gftpd.client.location import parse_location
from gftpd.client.pool import SessionPool
from gftpd.runtime.job import Job
from tests.support.files import write_random_file


@pytest.fixture
def pool(pki):
    pool = SessionPool(CredentialLoader(pki.proxy(), pki.ca_dir), timeout=30, encrypt=False, passive=False)
    yield pool
    pool.close()


def acquire_session(pool, server):
    return pool.acquire_session(parse_location(server.url()).server, Job())


def test_session_is_reused_until_proxy_expires(pool, endpoint, monkeypatch):
    with acquire_session(pool, endpoint) as first:
        pass
    with acquire_session(pool, endpoint) as second:
        assert second is first
    with monkeypatch.context() as patch:
        # Simulate a renewed proxy.
        patch.setattr(pool.credentials, "load_credential", lambda: first.credential)
        patch.setattr(time, "time", lambda: first.credential.expires + 1)
        with acquire_session(pool, endpoint) as third:
            assert third is not first


def test_session_in_use_during_close_is_closed_on_release(pool, endpoint):
    with acquire_session(pool, endpoint) as session:
        pool.close()
    assert session.control.connection.fileno() == -1


def test_parent_and_child_both_read_after_fork(storage_options, endpoint):
    def read_repeatedly():
        contents = [client.read(endpoint.url("f")) for _ in range(5)]
        assert contents == [content] * 5

    content = write_random_file(endpoint.root / "f", 100)
    with Client(**storage_options, timeout=10) as client:
        read_repeatedly()
        child = multiprocessing.get_context("fork").Process(target=read_repeatedly, daemon=True)
        child.start()
        child.join(30)
        assert child.exitcode == 0
        read_repeatedly()
