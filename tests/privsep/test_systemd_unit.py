"""examples/gftpd.service, tested without a running systemd."""

import configparser
import socket
from pathlib import Path

from tests.privsep.unix_accounts import create_owned_path, has_exited, list_process_tree
from tests.support.endpoint import GFTPD
from tests.support.ftp_client import RawFtpClient
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, require_program, run_program, wait_until

UNIT = Path(__file__).parents[2] / "examples" / "gftpd.service"


def test_unit_passes_systemd_verify_and_security_threshold(tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/opt/gftpd/bin/gftpd", str(GFTPD)))
    analyze = require_program("systemd-analyze", "systemd")

    result = run_program(analyze, "verify", unit)
    assert UNIT.name not in result.stderr
    run_program(analyze, "security", "--offline=true", "--threshold=40", unit)


def test_unit_capabilities_suffice_to_start_serve_reload_and_stop(make_endpoint, accounts, pki):
    unit = configparser.ConfigParser()
    unit.read(UNIT)
    capabilities = unit["Service"]["CapabilityBoundingSet"].lower().replace("cap_", ",+").replace(" ", "")
    confined = (
        require_program("setpriv", "util-linux"),
        "--no-new-privs",
        f"--bounding-set=-all{capabilities}",
    )
    address = f"@{accounts.service.pw_name}"
    server = make_endpoint("$USER", launcher=confined, env={"NOTIFY_SOCKET": address})
    home = create_owned_path(server.root / "home", accounts.alice, 0o700)

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address.replace("@", "\0"))
        systemd.settimeout(DEFAULT_TIMEOUT_SECONDS)
        server.start()
        assert b"READY=1" in systemd.recv(4096)
        server.reload()
        server.wait_for_record("reload", result="ok")
        with RawFtpClient.login(server, pki) as ftp:
            reply = ftp.upload("STOR /home/f", b"confined")
            assert reply.code == 226
        processes = list_process_tree(server.pid)
        server.process.popen.terminate()
        assert server.process.popen.wait(DEFAULT_TIMEOUT_SECONDS) == 0

    wait_until(lambda: all(map(has_exited, processes)), "every process to end")
    assert (home / "f").read_bytes() == b"confined"
