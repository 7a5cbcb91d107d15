"""The files that `gftpd serve DIR` makes for itself."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gftpd.auth.x509.credentials import Credential
from gftpd.auth.x509.trust_store import TrustStore
from gftpd.cli.quickstart import QuickStart
from gftpd.config.load import ConfigError


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def quick_start(tmp_path, home):
    (tmp_path / "served").mkdir()
    return QuickStart(tmp_path / "served", 0, home)


def get_verified_common_names(home):
    trust = TrustStore(str(home / "certificates"))
    credentials = (Credential.from_pem((home / name).read_bytes()) for name in ("host.pem", "user.proxy"))
    return [trust.verify_chain(credential.chain).subject.rpartition("=")[2] for credential in credentials]


def test_concurrent_first_starts_share_one_ca(quick_start, home):
    def start_and_read_certificate(_):
        quick_start.write_config()
        return (home / "user.pem").read_bytes()

    with ThreadPoolExecutor(6) as pool:
        certificates = set(pool.map(start_and_read_certificate, range(6)))

    assert len(certificates) == 1
    assert get_verified_common_names(home) == ["localhost", "user"]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("junk")], ids=["lost", "junk"])
@pytest.mark.parametrize("pattern", ["user.pem", "host.pem", "certificates/*.0"])
def test_damaged_credentials_are_recreated(quick_start, home, pattern, damage):
    quick_start.write_config()
    damage(next(home.glob(pattern)))

    quick_start.write_config()

    assert get_verified_common_names(home) == ["localhost", "user"]


def test_non_utf8_directory_name_is_rejected(tmp_path, home):
    (served := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()

    with pytest.raises(ConfigError, match="not UTF-8"):
        QuickStart(served, 0, home).write_config()
