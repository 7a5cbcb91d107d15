"""`DSI.check_writable` of each bundled plugin, on storage that works and that rejects writes."""

import errno
import os
from contextlib import closing

import pytest

from gftpd.dsi import Identity
from gftpd.dsi.conformance.driver import raises_errno
from gftpd.dsi.registry import create_dsi
from tests.faults.small_tmpfs import SmallTmpfs
from tests.support.http_fault_relay import HttpFaultRelay, RelayedResponse
from tests.support.processes import run_program
from tests.support.storage_servers import Apache, MinIO

ACCESS_DENIED = RelayedResponse(403, body=b"<Error><Code>AccessDenied</Code></Error>")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root to mount")


def check_writable(name, options):
    with closing(create_dsi(name, options)) as dsi:
        dsi.init(Identity("gftpd")).check_writable()


def deny_writes(relay):
    relay.inject_fault(lambda request: request.method in ("PUT", "POST"), lambda _: ACCESS_DENIED)


def test_s3_check_leaves_nothing_and_fails_without_permission(tmp_path):
    with MinIO(tmp_path) as minio, HttpFaultRelay(minio.port) as relay:
        options = minio.create_bucket() | {"endpoint_url": relay.url}

        check_writable("s3", options)
        deny_writes(relay)

        with raises_errno(errno.EACCES):
            check_writable("s3", options)
        assert "Contents" not in minio.client.list_objects_v2(Bucket=options["bucket"])
        assert "Uploads" not in minio.client.list_multipart_uploads(Bucket=options["bucket"])


def test_webdav_check_leaves_nothing_and_fails_without_permission():
    with Apache() as apache, HttpFaultRelay(apache.port) as relay:
        directory = apache.create_directory()
        options = {"url": f"{relay.url}/{directory.name}"}

        check_writable("webdav", options)
        deny_writes(relay)

        with raises_errno(errno.EACCES):
            check_writable("webdav", options)
        assert os.listdir(directory) == []


@needs_root
@pytest.mark.parametrize("name", ["posix", "fsspec"])
def test_local_check_leaves_nothing_and_fails_on_read_only_file_system(tmp_path, name):
    with SmallTmpfs(tmp_path / "mount", "1m") as tmpfs:
        tmpfs.root.mkdir()
        options = {"root": str(tmpfs.root)} if name == "posix" else {"url": f"file://{tmpfs.root}"}

        check_writable(name, options)
        run_program("mount", "-o", "remount,ro", tmpfs.mount_point)

        with raises_errno(errno.EROFS):
            check_writable(name, options)
        assert os.listdir(tmpfs.root) == []


@needs_root
def test_posix_check_fails_on_full_file_system(tmp_path):
    with SmallTmpfs(tmp_path / "mount", "1m") as tmpfs:
        tmpfs.fill_space()

        with raises_errno(errno.ENOSPC):
            check_writable("posix", {"root": str(tmpfs.mount_point)})
