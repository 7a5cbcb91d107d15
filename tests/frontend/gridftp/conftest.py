import pytest

from tests.support.ftp_client import RawFtpClient


@pytest.fixture
def ftp(endpoint, pki):
    """A session of alice, whose working directory is the test's directory."""
    with RawFtpClient.login(endpoint, pki) as client:
        client.expect(f"CWD {endpoint.path()}", 250)
        yield client
    assert endpoint.get_log_records("bug") == []
