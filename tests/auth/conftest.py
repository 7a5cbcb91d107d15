"""Fixtures for the unit tests of authentication."""

import shutil

import pytest

from gftpd.auth.gsi.delegation import DelegationKeys
from gftpd.auth.x509.trust_store import TrustStore
from tests.auth.helpers import load_credential


@pytest.fixture
def ca_dir(pki, tmp_path):
    """A copy of the CA directory that the test may modify."""
    return shutil.copytree(pki.ca_dir, tmp_path / "certificates")


@pytest.fixture
def trust_store(ca_dir):
    return TrustStore(str(ca_dir))


@pytest.fixture(scope="session")
def host_credential(pki):
    return load_credential(pki.host_cert, pki.host_key)


@pytest.fixture(scope="session")
def alice_proxy(pki):
    return load_credential(pki.proxy("alice"))


@pytest.fixture(scope="session")
def delegation_keys():
    return DelegationKeys()
