"""`gftpd stage` against an `hsm` export."""

import pytest

from tests.support.endpoint import GFTPD
from tests.support.processes import run_program


@pytest.mark.parametrize("scheme", ["https", "gsiftp"])
def test_stage_reports_pending_and_then_online(server, client, library, pki, scheme):
    url = server.https_url() if scheme == "https" else server.url()
    client.put_offline_file("a b", b"content")
    library.block_command("recall")

    first = run_program(GFTPD, "stage", "--wait", "0", f"{url}*", env=pki.env(), check=False)
    library.restore_command("recall")
    second = run_program(GFTPD, "stage", f"{url}a%20b", f"{url}missing", env=pki.env(), check=False)

    assert (first.returncode, first.stdout) == (3, f"pending {url}a%20b\n")
    assert (second.returncode, second.stdout) == (1, f"failed  {url}missing\nonline  {url}a%20b\n")
    assert client.get_locality("a b") == "DISK_AND_TAPE"
