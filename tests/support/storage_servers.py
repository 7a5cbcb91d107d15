"""Real stores for the S3 and WebDAV plugins, each a context manager for a server on loopback."""

import base64
import contextlib
import hashlib
import os
import pwd
import shutil
import tempfile
import uuid
from pathlib import Path

import botocore.session
import urllib3
from botocore.config import Config

from tests.support.processes import allocate_port, require_program, run_server_process

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


class MinIO:
    access_key = "test-access-key"
    secret_key = "test-secret-key"

    def __init__(self, directory, host="127.0.0.1"):
        self._host = host
        self._program = require_program("minio", "minio-server (conda-forge)")
        self.directory = Path(directory)
        self.port = allocate_port()
        self.url = f"http://{host}:{self.port}"
        self.client = botocore.session.Session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=self.url,
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
            config=Config(
                s3={"payload_signing_enabled": False},
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            ),
        )

    def __enter__(self):
        self.directory.mkdir(parents=True, exist_ok=True)
        env = {
            "HOME": str(self.directory),
            "MINIO_ROOT_USER": self.access_key,
            "MINIO_ROOT_PASSWORD": self.secret_key,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        command = [self._program, "server", "--address", f"{self._host}:{self.port}", self.directory / "data"]
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, self.directory / "data", ignore_errors=True)
            log = self.directory / "log"
            self.process = stack.enter_context(
                run_server_process(command, port=self.port, host=self._host, log=log, env=env)
            )
            self.process.wait_until(self._is_ready, "readiness")
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exit_stack.close()

    def empty_trash(self):
        """MinIO keeps deleted objects for five minutes, which is long enough to fill tmpfs."""
        for deleted in (self.directory / "data/.minio.sys/tmp/.trash").iterdir():
            shutil.rmtree(deleted, ignore_errors=True)

    def create_bucket(self):
        """Create a bucket, and return the `options` of an export of it."""
        name = f"bucket-{uuid.uuid4().hex}"
        self.client.create_bucket(Bucket=name)
        keys = {"access_key": self.access_key, "secret_key": self.secret_key}
        return {"bucket": name, "endpoint_url": self.url, "region": "us-east-1", **keys}

    def _is_ready(self):
        return urllib3.request("GET", f"{self.url}/minio/health/cluster", timeout=60).status == 200


APACHE_MODULES = "mpm_event alias auth_basic authn_core authn_file authz_core authz_user dav dav_fs mime"

APACHE_CONFIG = """\
ServerName localhost
ServerRoot {home}
DefaultRuntimeDir {home}
PidFile {home}/pid
ErrorLog {home}/errors
Listen 127.0.0.1:{port}
MaxKeepAliveRequests 0
LimitRequestBody 0
EnableSendfile on
TypesConfig /dev/null
AddEncoding x-gzip .gz
DocumentRoot {home}/root
DavLockDB {home}/locks
<Directory {home}/root>
    Dav on
</Directory>

Alias /basic {home}/root
<Location /basic>
    AuthType Basic
    AuthName store
    AuthUserFile {home}/passwords
    Require valid-user
</Location>

Alias /bearer {home}/root
<Location /bearer>
    Require expr "%{{HTTP:Authorization}} == 'Bearer {token}'"
</Location>

Alias /no-ranges {home}/root
<Location /no-ranges>
    MaxRanges none
</Location>
"""


class Apache:
    """mod_dav, serving `root` to anyone at "/", and also at /basic, /bearer and /no-ranges.

    It refuses to run as root, so like XRootD it uses a directory that `nobody` can access.
    """

    username, password, token = "alice", "test-pässword", "test-token"

    def __init__(self, parent=None):
        self._program = require_program("apache2", "apache2")
        self.directory = Path(tempfile.mkdtemp(prefix="apache-", dir=parent))
        self.root = self.directory / "root"
        self.port = allocate_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._account = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, self.directory)
            self._write_files()
            command = [self._program, "-DFOREGROUND", "-f", self.directory / "config"]
            self.process = stack.enter_context(
                run_server_process(command, port=self.port, log=self.directory / "log")
            )
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exit_stack.close()

    def create_directory(self):
        """Create a directory under `root` that the server can write, and return it."""
        return self._make_directory(self.root / uuid.uuid4().hex)

    def _make_directory(self, path):
        path.mkdir(exist_ok=True)
        os.chown(path, self._account.pw_uid, self._account.pw_gid)
        return path

    def _write_files(self):
        home = self._make_directory(self.directory)
        self._make_directory(self.root)
        digest = base64.b64encode(hashlib.sha1(self.password.encode()).digest()).decode()
        (home / "passwords").write_text(f"{self.username}:{{SHA}}{digest}\n")
        (home / "config").write_text(
            "".join(
                f"LoadModule {name}_module /usr/lib/apache2/modules/mod_{name}.so\n"
                for name in APACHE_MODULES.split()
            )
            + f"User #{self._account.pw_uid}\nGroup #{self._account.pw_gid}\n"
            + APACHE_CONFIG.format(home=home, port=self.port, token=self.token)
        )
