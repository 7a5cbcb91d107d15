import contextlib
import copy
import os

import pytest

from tests.faults.blocking_dsi import PLUGIN_ENV
from tests.faults.crashes import wait_for_nodes
from tests.support.batch_dsi import BatchLog
from tests.support.endpoint import Endpoint
from tests.support.event_receivers import WebhookServer
from tests.support.ftp_client import RawFtpClient
from tests.support.mode_e_pipeline import DownloadPipeline, UploadPipeline
from tests.support.processes import wait_until
from tests.webdav.client import Dav


class BatchDirectory:
    """A new directory in one export, and the clients of a test."""

    def __init__(self, endpoint, export_name, batch_log, stack):
        export_view = copy.copy(endpoint)
        export_view.root, export_view.prefix = endpoint.root / export_name, f"/{export_name}"
        self.server = export_view.create_subdirectory()
        self.root, self.path = self.server.root, self.server.path
        self._batch_log, self._stack = batch_log, stack

    def write_file(self, name, content):
        """Create a file with an old mtime, since a batch declines a file of the current clock tick."""
        (self.root / name).write_bytes(content)
        os.utime(self.root / name, ns=(10**18 + 1, 10**18 + 1))
        return self.path(name)

    def read_files(self):
        """Return the content of every regular file, including staging files."""
        paths = (path for path in self.root.iterdir() if path.is_file() and not path.is_symlink())
        return {path.name: path.read_bytes() for path in paths}

    def read_batches(self, method):
        return self._batch_log.read_batches(method, self.root.name)

    def wait_for_transfers(self, count, **fields):
        """Return the log records of the transfers in this directory, once there are at least `count`."""

        def get_records():
            records = self.server.get_log_records("transfer", **fields)
            return [record for record in records if record["path"].startswith(self.path())]

        wait_until(lambda: len(get_records()) >= count, f"{count} transfer records with {fields}")
        return get_records()

    def open_session(self):
        return self._stack.enter_context(RawFtpClient.login(self.server, self.server.pki))

    def open_dav(self, **options):
        dav = Dav(self.server, **options)
        self._stack.callback(dav.connection.close)
        return dav

    def open_uploads(self):
        """Return a pipeline that has stored the file "first", so that its next files can form a batch."""
        pipeline = UploadPipeline(self.open_session())
        [reply] = pipeline.store_files([(self.path("first"), b"first")])
        assert reply.code == 226, reply
        return pipeline

    def open_downloads(self, **options):
        """Return a pipeline that has fetched the file "first", so that its next files can form a batch."""
        pipeline = DownloadPipeline(self.open_session(), **options)
        [(reply, _)] = pipeline.fetch_files([self.write_file("first", b"first")])
        assert reply.code == 226, reply
        return pipeline


@pytest.fixture(scope="session")
def batch_log(tmp_path_factory):
    return BatchLog(tmp_path_factory.mktemp("batches") / "log")


@pytest.fixture(scope="session")
def batch_webhook():
    webhook = WebhookServer().start()
    yield webhook
    webhook.stop()


@pytest.fixture(scope="session")
def batch_endpoint(tmp_path_factory, pki, batch_log, batch_webhook):
    settings = {"nodes": {"local": 1}, "https": {}, "admin": {}}
    endpoint = Endpoint(tmp_path_factory.mktemp("gftpd"), pki, settings, env=PLUGIN_ENV)
    settings_by_name = {
        "data": {},
        "counted": {},
        "revoked": {},
        "once": {"write_once": True},
        "events": {"events": {"webhook": batch_webhook.url}},
        "encrypted": {"require_encryption": True},
    }
    exports = []
    for name, export_settings in settings_by_name.items():
        (endpoint.root / name).mkdir()
        plugin_settings = batch_log.get_export_settings(endpoint.root / name)
        exports.append(endpoint.make_export(path=f"/{name}", **plugin_settings, **export_settings))
    endpoint.update_config({"export": exports})
    with endpoint:
        yield endpoint


@pytest.fixture
def create_directory(batch_endpoint, batch_log):
    """A function that returns a `BatchDirectory` in the export of the given name."""
    wait_for_nodes(batch_endpoint)
    batch_endpoint.reset_log()
    with contextlib.ExitStack() as stack:
        stack.callback(batch_log.hung_barrier.open)
        stack.callback(batch_log.cancellable_barrier.open)
        yield lambda export_name: BatchDirectory(batch_endpoint, export_name, batch_log, stack)
    print(batch_endpoint.read_log()[-5000:])


@pytest.fixture
def directory(create_directory):
    return create_directory("data")
