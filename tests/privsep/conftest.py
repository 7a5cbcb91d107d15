"""Temporary Unix accounts, and endpoints that run without root."""

import contextlib
import os

import pytest

from tests.privsep.unix_accounts import UnixAccounts
from tests.privsep.unprivileged import create_unprivileged_endpoint


@pytest.fixture(scope="package")
def accounts():
    if os.geteuid() != 0:
        pytest.skip("only root can create accounts and switch to them")
    with contextlib.ExitStack() as stack:
        yield UnixAccounts(stack)


@pytest.fixture
def make_endpoint(accounts, pki):
    with contextlib.ExitStack() as stack:

        def create_endpoint(*arguments, **options):
            server = stack.enter_context(create_unprivileged_endpoint(accounts, pki, *arguments, **options))
            stack.callback(lambda: server.process and print(server.read_log()))
            return server

        yield create_endpoint


@pytest.fixture(scope="package")
def shared_per_user_endpoint(accounts, pki):
    with create_unprivileged_endpoint(accounts, pki, "$USER", {"https": {}, "nodes": {"local": 2}}) as server:
        yield server.start()


@pytest.fixture
def per_user_server(shared_per_user_endpoint, accounts, pki):
    """A world-writable directory on a shared endpoint under "$USER"."""
    view = shared_per_user_endpoint.create_subdirectory()
    yield view
    accounts.write_gridmap(view.settings["security"]["gridmap"], pki)
    print(view.read_log())
