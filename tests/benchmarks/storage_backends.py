"""The remote stores of the benchmarks, with direct access that bypasses the gateway."""

import contextlib
import getpass
import os
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor

import urllib3

from tests.benchmarks.dataset import MIB
from tests.benchmarks.environment import create_scratch_directory
from tests.benchmarks.implementations import create_local_directory
from tests.support.sshd import Sshd
from tests.support.storage_servers import Apache, MinIO

PART_BYTES = 16 * MIB
STREAM_COUNT = 4


class S3Backend:
    """A MinIO bucket, accessed by botocore on threads with unsigned payloads."""

    dsi = "s3"

    def __init__(self, environment):
        self._minio = environment.get_server("minio", lambda directory, _: MinIO(directory))
        self.options = self._minio.create_bucket()
        self.rclone_remote = (
            f":s3,provider=Minio,endpoint='{self._minio.url}',access_key_id={self._minio.access_key},"
            f"secret_access_key={self._minio.secret_key}:{self.options['bucket']}"
        )

    def _call_s3(self, operation, **parameters):
        return getattr(self._minio.client, operation)(Bucket=self.options["bucket"], **parameters)

    @contextlib.contextmanager
    def create_directory(self):
        name = uuid.uuid4().hex
        self._call_s3("put_object", Key=f"{name}/")
        try:
            yield name
        finally:
            while items := self._call_s3("list_objects_v2", Prefix=f"{name}/").get("Contents"):
                self._call_s3("delete_objects", Delete={"Objects": [{"Key": item["Key"]} for item in items]})
            self._minio.empty_trash()

    def put(self, path, name):
        size = path.stat().st_size
        if size < 2 * PART_BYTES:
            self._call_s3("put_object", Key=name, Body=path.read_bytes())
            return
        upload = {"Key": name, "UploadId": self._call_s3("create_multipart_upload", Key=name)["UploadId"]}

        def put_part(offset):
            number = offset // PART_BYTES + 1
            with path.open("rb") as file:
                file.seek(offset)
                reply = self._call_s3("upload_part", PartNumber=number, Body=file.read(PART_BYTES), **upload)
            return {"PartNumber": number, "ETag": reply["ETag"]}

        parts = map_in_parallel(put_part, range(0, size, PART_BYTES))
        self._call_s3("complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload)

    def get(self, name, path):
        def get_part(offset):
            body = self._call_s3("get_object", Key=name, Range=f"bytes={offset}-{offset + PART_BYTES - 1}")[
                "Body"
            ]
            with path.open("r+b") as file:
                file.seek(offset)
                shutil.copyfileobj(body, file, MIB)

        path.touch()
        map_in_parallel(
            get_part, range(0, self._call_s3("head_object", Key=name)["ContentLength"], PART_BYTES)
        )


class WebDavBackend:
    dsi = "webdav"

    def __init__(self, environment):
        self._apache = environment.get_server("apache", lambda directory, _: Apache(directory.parent))
        self._pool = urllib3.PoolManager(blocksize=MIB)
        self.options = {"url": self._apache.url}
        self.rclone_remote = f":webdav,url='{self._apache.url}',pacer_min_sleep=0s:"

    @contextlib.contextmanager
    def create_directory(self):
        directory = self._apache.create_directory()
        try:
            yield directory.name
        finally:
            shutil.rmtree(directory)

    def put(self, path, name):
        with path.open("rb") as file:
            headers = {"Content-Length": str(path.stat().st_size)}
            self._pool.request("PUT", f"{self._apache.url}/{name}", body=file, headers=headers)

    def get(self, name, path):
        with path.open("wb") as file:
            body = self._pool.request("GET", f"{self._apache.url}/{name}", preload_content=False)
            shutil.copyfileobj(body, file, MIB)


class SftpBackend:
    """A directory served by OpenSSH. Direct access uses the local disk, so it is no baseline."""

    dsi = "fsspec"

    def __init__(self, environment):
        self._disk = environment.get_server("sftp-root", create_local_directory)
        sshd = environment.get_server("sshd", lambda directory, _: Sshd(directory).run_server())
        self.options = sshd.get_plugin_options(self._disk.root)
        self.rclone_remote = (
            f":sftp,host=127.0.0.1,port={sshd.port},user={getpass.getuser()},"
            f"key_file='{sshd.directory / 'user'}',disable_hashcheck,shell_type=none:{self._disk.root}"
        )

    @contextlib.contextmanager
    def create_directory(self):
        with create_scratch_directory(self._disk) as directory:
            yield directory.root.name

    def put(self, path, name):
        shutil.copyfile(path, self._disk.root / name)
        os.utime(self._disk.root / name, (1e9, 1e9))  # a download waits for a file to be a second old

    def get(self, name, path):
        shutil.copyfile(self._disk.root / name, path)


def map_in_parallel(function, items, threads=STREAM_COUNT):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))
