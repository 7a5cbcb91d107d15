"""Write the `state_dir` and export of a killed endpoint, as input for `test_upgrade.py`.

GFTPD_UNDER_TEST=PATH_OF_OLD_GFTPD python -m tests.state.write_release_fixture OUTPUT_DIRECTORY
"""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.support.endpoint import Endpoint
from tests.support.ftp_client import RawFtpClient
from tests.support.mode_e_upload import ModeEUpload
from tests.support.pki import Pki
from tests.support.processes import allocate_port
from tests.support.stream_upload import store_file

CONTENT = b"0123456789abcdefghij"
EVENT_PATHS = ["/event-1", "/event-2", "/event-3"]


def write_fixture(work_directory, output_directory):
    pki = Pki(work_directory / "pki")
    server = Endpoint(work_directory, pki, {"nodes": {"local": 1}, "gridftp": {"marker_interval": 0.05}})
    server.update_config(
        {"export": [server.make_export(events={"webhook": f"http://127.0.0.1:{allocate_port()}/"})]}
    )
    (server.root / "interrupted").write_bytes(b"old content")
    with server:
        for path in EVENT_PATHS:
            store_file(RawFtpClient.login(server, pki), path, CONTENT)
        upload = ModeEUpload(RawFtpClient.login(server, pki), "STOR /interrupted", len(CONTENT))
        upload.send(CONTENT, (0, 8)).wait_for_marker((0, 8)).disconnect_data()
        upload = ModeEUpload(RawFtpClient.login(server, pki), "STOR /running", len(CONTENT))
        upload.send(CONTENT, (0, 4), (10, 15)).wait_for_marker((0, 4), (10, 15))
    for name in ("state/stages", "state/outbox", "root"):
        shutil.copytree(work_directory / name, output_directory / name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        write_fixture(Path(directory), Path(sys.argv[1]))
