"""One attempt to upload many small files, by pipelined STOR commands or by repeated PUT requests."""

import contextlib
import http.client
import socket
import threading

from tests.support.ftp_client import RawFtpClient
from tests.support.mode_e_pipeline import DownloadPipeline, UploadPipeline
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS
from tests.webdav.client import Dav


class SmallFileAttempt(contextlib.ExitStack):
    """Uploads `contents`, which are by path, on a thread. `stream_count` is None for HTTPS."""

    def __init__(self, server, contents, stream_count, fault_index=0):
        super().__init__()
        self.acknowledged_paths = []
        self.is_fault_due = threading.Event()
        """Set once the files before `fault_index` have been acknowledged, or the attempt has ended."""
        self._contents, self._fault_index = contents, fault_index
        if stream_count:
            ftp = self.enter_context(RawFtpClient.login(server, server.pki))
            self._pipeline, self._socket = UploadPipeline(ftp, stream_count), ftp.socket
        else:
            self._pipeline, self._dav = None, Dav(server)
            self._dav.connection.connect()
            self._dav.connection.auto_open, self._socket = False, self._dav.connection.sock
            self.callback(self._dav.connection.close)
        self._thread = threading.Thread(target=self._upload_files, daemon=True)
        self._thread.start()

    def wait_for_replies(self):
        self._thread.join(DEFAULT_TIMEOUT_SECONDS)
        assert not self._thread.is_alive(), f"no reply after {len(self.acknowledged_paths)} files"

    def disconnect_control(self):
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # `SSLSocket.shutdown` would drop TLS

    def disconnect_data(self):
        if self._pipeline:
            self._pipeline.disconnect_data()
        else:
            self.disconnect_control()

    def _upload_files(self):
        try:
            with contextlib.suppress(OSError, EOFError, http.client.HTTPException):
                if self._pipeline:
                    self._pipeline.start_uploads(list(self._contents.items()))
                for index, (path, content) in enumerate(self._contents.items()):
                    if index == self._fault_index:
                        self.is_fault_due.set()
                    if self._is_acknowledged(path, content):
                        self.acknowledged_paths.append(path)
        finally:
            self.is_fault_due.set()

    def _is_acknowledged(self, path, content):
        if self._pipeline:
            return self._pipeline.ftp.read_final_reply().code == 226
        return self._dav("PUT", path.removeprefix("/"), content).status == 201


def download_files(server, paths, stream_count):
    """Return the contents of `paths`, by pipelined RETR commands or, without `stream_count`, by GET."""
    if stream_count:
        with RawFtpClient.login(server, server.pki) as ftp:
            return [content for _, content in DownloadPipeline(ftp, stream_count).fetch_files(paths)]
    dav = Dav(server)
    with contextlib.closing(dav.connection):
        return [dav("GET", path.removeprefix("/")).body for path in paths]
