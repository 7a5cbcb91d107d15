import os
import re
import socket

import pytest


@pytest.mark.parametrize("is_abstract", [False, True])
def test_systemd_is_notified_of_ready_reload_and_stop(start_endpoint, tmp_path, is_abstract):
    name = f"@gftpd-tests-{os.getpid()}" if is_abstract else str(tmp_path / "n")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(name.replace("@", "\0", is_abstract))
        manager.settimeout(60)
        server = start_endpoint({"nodes": {"local": 1}}, env={"NOTIFY_SOCKET": name})
        assert manager.recv(100) == b"READY=1"

        server.reload({"limits": {"sessions": "many"}})  # a rejected reload also ends with READY
        assert re.fullmatch(rb"RELOADING=1\nMONOTONIC_USEC=\d+", manager.recv(100))
        assert manager.recv(100) == b"READY=1"

        results = (server.stop(), manager.recv(100))
        assert results == (0, b"STOPPING=1")
