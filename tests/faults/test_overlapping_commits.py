"""Slow commits of pipelined uploads run concurrently, so that they share their flushes."""

import time

from dsi_plugins.posix import Posix
from tests.faults.blocking_dsi import PLUGIN_ENV, Barrier
from tests.support.endpoint import Endpoint
from tests.support.files import compute_fingerprint, snapshot_directory
from tests.support.mode_e_blocks import encode_block, encode_last_block
from tests.support.processes import wait_until


class SlowCommitPosix(Posix):
    def recv(self, path, upload):
        sink = super().recv(path, upload)
        publish = sink.publish

        def publish_slowly(*arguments):
            time.sleep(0.01)
            if path == "/blocked":
                Barrier(self.options.root, "before-change").wait_until_open()
            return publish(*arguments)

        sink.publish = publish_slowly
        return sink


def test_slow_commit_blocks_only_later_uploads_to_same_path(tmp_path, pki, login):
    server = Endpoint(tmp_path, pki, env=PLUGIN_ENV)
    server.update_config(
        {"export": [server.make_export(dsi="tests.faults.test_overlapping_commits:SlowCommitPosix")]}
    )
    barrier = Barrier(server.root, "before-change").close()
    files = [(f"slow-{index}", b"1") for index in range(8)]  # overlapping starts after several slow commits
    files += [("blocked", b"old"), ("later", b"2"), ("blocked", b"new")]
    with server:
        ftp = login(server)
        ftp.expect("MODE E", 200)
        ftp.connect_passive().sendall(
            b"".join(encode_block(content) + encode_last_block(1) for _, content in files)
        )
        ftp.send(*(f"STOR {name}" for name, _ in files), "SIZE later")

        wait_until((server.root / "later").exists, "the later file is published")
        assert not (server.root / "blocked").exists()
        barrier.open()
        reply_codes = [ftp.read_final_reply().code for _ in range(len(files) + 1)]
        assert reply_codes == [226] * len(files) + [213]

    assert snapshot_directory(server.root) == {name: compute_fingerprint(content) for name, content in files}
