"""Starts each kind of store, with the endpoints that serve it."""

import contextlib
import tempfile
from pathlib import Path

from tests.faults.blocking_dsi import PLUGIN_ENV
from tests.support.batch_dsi import BatchLog
from tests.support.cluster import start_endpoints
from tests.support.endpoint import Endpoint
from tests.support.postgres import Postgres
from tests.support.storage_servers import Apache, MinIO
from tests.support.webdav_servers import Nginx
from tests.support.xrootd import XRootD

_POSIX_PARENTS = {"posix-tmpfs": "/dev/shm", "posix-disk": "/var/tmp"}
STORE_NAMES = [*_POSIX_PARENTS, "minio", "apache", "nginx", "xrootd", "minio-cluster", "apache-cluster"]


@contextlib.contextmanager
def serve_store(store_name, directory, pki):
    """Yield the endpoints of an empty store: two for POSIX, three for a cluster, and otherwise one."""
    with contextlib.ExitStack() as stack:
        export = {
            "path": "/",
            "read": ["*"],
            "write": ["*"],
            **_start_store(store_name.removesuffix("-cluster"), directory, pki, stack),
        }
        endpoint_count, node_count = (2, 1) if store_name in _POSIX_PARENTS else (1, 2)
        settings = {"export": [export], "nodes": {"local": node_count}}
        if store_name.endswith("-cluster"):
            endpoint_count, database_url = 3, stack.enter_context(Postgres()).create_database()
            settings |= {"nodes": {"local": 1}, "cluster": {"database": database_url}}
        endpoints = [
            Endpoint(directory / f"endpoint{index}", pki, settings | {"https": {}}, env=PLUGIN_ENV)
            for index in range(endpoint_count)
        ]
        yield start_endpoints(stack, endpoints)


def get_batch_log(directory):
    """Return the log of the batches of the POSIX store that `serve_store` has started in `directory`."""
    return BatchLog(directory / "batches")


def _start_store(store_name, directory, pki, stack):
    """Return the `dsi` and `options` of an export of the store."""
    if store_name in _POSIX_PARENTS:
        root = stack.enter_context(tempfile.TemporaryDirectory(dir=_POSIX_PARENTS[store_name]))
        return get_batch_log(directory).get_export_settings(Path(root))
    if store_name == "minio":
        return {"dsi": "s3", "options": stack.enter_context(MinIO(directory / "minio")).create_bucket()}
    if store_name == "xrootd":
        url = stack.enter_context(XRootD(pki)).create_subdirectory().url()
        return {"dsi": "webdav", "options": {"url": url, "ca": pki.ca_dir, "cert": pki.proxy("alice")}}
    server = stack.enter_context({"apache": Apache, "nginx": Nginx}[store_name]())
    return {"dsi": "webdav", "options": {"url": server.url}}
