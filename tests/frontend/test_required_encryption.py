import pytest

from tests.support.curl import request_https_status
from tests.support.endpoint import Endpoint
from tests.support.files import write_random_file
from tests.support.ftp_client import RawFtpClient
from tests.support.globus import run_globus_url_copy


@pytest.fixture(scope="module")
def server(tmp_path_factory, pki):
    endpoint = Endpoint(tmp_path_factory.mktemp("gftpd"), pki, {"nodes": {"local": 1}, "https": {}})
    endpoint.update_config({"export": [endpoint.make_export(require_encryption=True)]})
    with endpoint:
        yield endpoint


@pytest.fixture
def directory(server):
    return server.create_subdirectory()


@pytest.mark.parametrize("verb", ["RETR", "ERET P 0 4", "STOR", "APPE", "ESTO A 0"])
def test_unencrypted_transfer_is_rejected(directory, pki, verb):
    (directory.root / "f").write_bytes(b"embargoed")
    with RawFtpClient.login(directory, pki) as ftp:
        reply = ftp.upload(f"{verb} {directory.path('f')}", b"forged")

    assert reply.code == 550 and "requires encrypted data" in reply.text
    assert (directory.root / "f").read_bytes() == b"embargoed"


def test_authenticated_but_unencrypted_channel_is_rejected(directory, local, pki):
    write_random_file(local.root / "f", 1000)

    result = run_globus_url_copy("-p", 2, local.url("f"), directory.url("f"), env=pki.env(), check=False)

    assert result.returncode != 0 and "requires encrypted data" in result.stderr
    assert not (directory.root / "f").exists()


def test_encrypted_upload_and_download_succeed(directory, local, pki):
    content = write_random_file(local.root / "f", 1_000_000)

    run_globus_url_copy("-dcpriv", "-p", 2, local.url("f"), directory.url("f"), env=pki.env())
    run_globus_url_copy("-dcpriv", directory.url("f"), local.url("back"), env=pki.env())

    assert (local.root / "back").read_bytes() == content


def test_https_counts_as_encrypted(directory, pki):
    http_status = request_https_status(directory, pki, "f", body="embargoed")
    assert http_status == 201
    assert (directory.root / "f").read_bytes() == b"embargoed"
