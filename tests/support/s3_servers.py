"""S3 stores other than MinIO, each a context manager that runs it on loopback."""

import contextlib
import json
import os
import shutil
import uuid
from pathlib import Path

import botocore.session
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.processes import Process, allocate_port, require_program, run_program, run_server_process
from tests.support.storage_servers import MinIO

requires_ceph = pytest.mark.skipif(
    not os.environ.get("GFTPD_TEST_CEPH"), reason="set GFTPD_TEST_CEPH=1 to test on Ceph RGW"
)


class S3Server:
    """Has the attributes of `MinIO`. A subclass implements `_start`."""

    access_key = MinIO.access_key
    secret_key = MinIO.secret_key

    def __init__(self, directory):
        self.directory = Path(directory)
        self.data_directory = self.directory / "data"
        self.port = allocate_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = self.create_client(self.access_key)

    def __enter__(self):
        self.data_directory.mkdir(parents=True)
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, self.data_directory, ignore_errors=True)
            process = self._start(stack)
            process.wait_until(self._is_writable, "the first successful upload")
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exit_stack.close()

    def create_client(self, access_key):
        return botocore.session.Session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=self.url,
            aws_access_key_id=access_key,
            aws_secret_access_key=self.secret_key,
            config=Config(
                request_checksum_calculation="when_required", response_checksum_validation="when_required"
            ),
        )

    create_bucket = MinIO.create_bucket

    def _start(self, stack):
        """Start the server's processes on `stack`, and return the one that listens on `port`."""
        raise NotImplementedError

    def _start_gateway(self, stack, command):
        environment = {"HOME": str(self.directory)}
        log_path = self.directory / "log"
        return stack.enter_context(
            run_server_process(command, port=self.port, log=log_path, env=environment, cwd=self.directory)
        )

    def _is_writable(self):
        with contextlib.suppress(BotoCoreError, ClientError):
            return self.client.put_object(Bucket=self.create_bucket()["bucket"], Key="ready", Body=b"ready")
        return False


class RcloneS3(S3Server):
    """`rclone serve s3` over a local directory, whose subdirectories are the buckets."""

    def _start(self, stack):
        command = [require_program("rclone", "rclone (conda-forge)"), "serve", "s3", "--config", "/dev/null"]
        command += ["--addr", f"127.0.0.1:{self.port}", "--auth-key", f"{self.access_key},{self.secret_key}"]
        return self._start_gateway(stack, [*command, self.data_directory])


class SeaweedFS(S3Server):
    """The master, volume server, filer and S3 gateway in one process."""

    def _start(self, stack):
        credentials = [{"accessKey": self.access_key, "secretKey": self.secret_key}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        identities_path = self.directory / "identities.json"
        identities_path.write_text(json.dumps({"identities": [identity]}))
        command = [
            require_program("weed", "seaweedfs (conda-forge)"),
            "server",
            f"-dir={self.data_directory}",
        ]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-volume.max=2000", "-master.volumeSizeLimitMB=256", "-volume.minFreeSpace=0"]
        for service in ("master", "volume", "filer"):
            command += [f"-{service}.port={allocate_port()}", f"-{service}.port.grpc={allocate_port()}"]
        command += ["-s3", f"-s3.port={self.port}", f"-s3.port.grpc={allocate_port()}", "-s3.port.iceberg=0"]
        return self._start_gateway(stack, [*command, f"-s3.config={identities_path}"])


CEPH_CONFIG = """\
[global]
fsid = {cluster_id}
mon_host = v2:127.0.0.1:{monitor_port}
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
ms_mon_client_mode = crc
ms_bind_msgr1 = false
run_dir = {directory}
crash_dir = {directory}
admin_socket =
log_file =
mon_cluster_log_file =
mon_data = {directory}/monitor
mon_data_avail_crit = 0
osd_data = {directory}/osd
osd_objectstore = memstore
memstore_device_bytes = 4294967296
osd_crush_chooseleaf_type = 0
osd_pool_default_size = 1
osd_pool_default_pg_num = 2
osd_pool_default_pgp_num = 2
osd_pool_default_pg_autoscale_mode = off
rgw_data = {directory}
rgw_frontends = beast endpoint=127.0.0.1:{port}
"""


class CephGateway(S3Server):
    """Ceph RGW over one monitor and one OSD that stores in memory."""

    def create_tenant_user(self, tenant):
        """Create a user in `tenant`, and return its access key. It has the same secret key."""
        access_key = f"{tenant}-access-key"
        self._create_user(access_key, "--tenant", tenant)
        return access_key

    def _create_user(self, access_key, *arguments):
        keys = ["--access-key", access_key, "--secret-key", self.secret_key]
        command = self._build_command("radosgw-admin", "radosgw")
        run_program(*command, "user", "create", "--uid", "test", "--display-name", "test", *keys, *arguments)

    def _build_command(self, program, package):
        return [require_program(program, package), "-c", self.directory / "ceph.conf"]

    def _start(self, stack):
        cluster_id, osd_id, monitor_port = uuid.uuid4(), uuid.uuid4(), allocate_port()
        (self.directory / "ceph.conf").write_text(
            CEPH_CONFIG.format(
                cluster_id=cluster_id,
                monitor_port=monitor_port,
                directory=self.data_directory,
                port=self.port,
            )
        )
        monitor = [*self._build_command("ceph-mon", "ceph-mon"), "-i", "a"]
        osd = [*self._build_command("ceph-osd", "ceph-osd"), "-i", "0"]
        monitor_map = self.data_directory / "monmap"
        address = f"[v2:127.0.0.1:{monitor_port}]"
        monmaptool = require_program("monmaptool", "ceph-base")
        run_program(monmaptool, "--create", "--fsid", cluster_id, "--addv", "a", address, monitor_map)
        run_program(*monitor, "--mkfs", "--monmap", monitor_map)
        stack.enter_context(
            run_server_process([*monitor, "-d"], port=monitor_port, log=self.directory / "monitor.log")
        )
        run_program("/usr/bin/python3", *self._build_command("ceph", "ceph-common"), "osd", "new", osd_id)
        (self.data_directory / "osd").mkdir()
        run_program(*osd, "--mkfs", "--osd-uuid", osd_id)
        stack.callback(Process([*osd, "-d"], self.directory / "osd.log").kill)
        self._create_user(self.access_key)
        return self._start_gateway(stack, [*self._build_command("radosgw", "radosgw"), "-d"])
