"""The search order for the proxy and the CA directory."""

import os
import shutil
from pathlib import Path

import pytest

from gftpd.client import Client
from gftpd.client.credentials import CredentialLoader


@pytest.fixture
def default_proxy_path(monkeypatch, tmp_path):
    """Clear the X509 variables, and yield the default proxy path of a fake uid."""
    for name in ("X509_USER_PROXY", "X509_USER_CERT", "X509_USER_KEY", "X509_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    uid = 2_000_000_000 + os.getpid()  # so that no real user's proxy is touched
    monkeypatch.setattr(os, "getuid", lambda: uid)
    path = Path(f"/tmp/x509up_u{uid}")
    yield path
    path.unlink(missing_ok=True)


def test_credential_search_order(default_proxy_path, pki, monkeypatch):
    def get_subject():
        return CredentialLoader(None, None).load_credential().subject

    with pytest.raises(OSError, match=f"no proxy at {default_proxy_path}"):
        get_subject()
    monkeypatch.setenv("X509_USER_CERT", str(pki.cert("mallory")))
    monkeypatch.setenv("X509_USER_KEY", str(pki.key("mallory")))
    actual_subject = get_subject()
    assert actual_subject == pki.subject("mallory")

    shutil.copy(pki.proxy("bob"), default_proxy_path)
    with pytest.raises(OSError, match="belongs to another account"):
        get_subject()
    monkeypatch.setenv("X509_USER_PROXY", str(pki.proxy("alice")))
    actual_subject = get_subject()
    assert actual_subject == pki.subject("alice")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another account")
def test_login_with_default_credential_paths(default_proxy_path, pki, server, tmp_path):
    os.chown(shutil.copy(pki.proxy(), default_proxy_path), os.getuid(), -1)
    shutil.copytree(pki.ca_dir, tmp_path / ".globus/certificates")
    with Client() as client:
        entry = client.stat(server.url())
        assert entry.is_dir


def test_ca_directory_search_order(default_proxy_path, tmp_path, monkeypatch):
    assert CredentialLoader(None, None).ca_dir == "/etc/grid-security/certificates"
    (tmp_path / ".globus/certificates").mkdir(parents=True)
    assert CredentialLoader(None, None).ca_dir == str(tmp_path / ".globus/certificates")
    monkeypatch.setenv("X509_CERT_DIR", "/elsewhere")
    assert CredentialLoader(None, None).ca_dir == "/elsewhere"
