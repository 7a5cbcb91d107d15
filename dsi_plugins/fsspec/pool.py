"""A pool of connections to the store, which are opened on first use."""

import errno
import random
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty, Full, LifoQueue
from typing import Any

import fsspec

from dsi_plugins.fsspec.connections import ArchiveConnection, FileSystemConnection
from dsi_plugins.fsspec.errors import ConnectionRejectedError, wrap_store_errors
from dsi_plugins.fsspec.ftp import FtpConnection
from dsi_plugins.fsspec.options import FsspecOptions, get_protocol
from gftpd.dsi import Failure, Unavailable

_MAX_IDLE_CONNECTIONS = 8
_LOGIN_RETRY_TIMEOUT_SECONDS = 10


class ConnectionPool:
    def __init__(self, options: FsspecOptions) -> None:
        self._options = options
        self._idle: LifoQueue[FileSystemConnection] = LifoQueue(_MAX_IDLE_CONNECTIONS)

    @contextmanager
    def acquire(self) -> Iterator[FileSystemConnection]:
        """Yield an idle or new connection for exclusive use, and convert the errors of the block."""
        with wrap_store_errors():
            connection = self._get_connection()
        try:
            with connection.track_errors():
                yield connection
        finally:
            try:
                self._idle.put_nowait(connection)
            except Full:
                connection.close()

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()

    def _get_connection(self) -> FileSystemConnection:
        start_time = time.monotonic()
        while True:
            try:
                return self._pop_idle_connection() or self._connect()
            except ConnectionRejectedError:
                elapsed_seconds = time.monotonic() - start_time
                if elapsed_seconds > _LOGIN_RETRY_TIMEOUT_SECONDS:
                    raise
            time.sleep(random.uniform(0, 0.1 + elapsed_seconds / 4))

    def _pop_idle_connection(self) -> FileSystemConnection | None:
        with suppress(Empty):
            while not (connection := self._idle.get_nowait()).is_usable():
                connection.close()
            return connection
        return None

    def _connect(self) -> FileSystemConnection:
        *archive_components, store_component = self._options.components
        connection = self._connect_to_store(store_component)
        if not archive_components:
            return connection
        try:
            archive_info = connection.find_info(connection.root)
            if not archive_info or archive_info["type"] == "directory":
                # ENOENT would tell the client that the member does not exist.
                raise Unavailable("the export's archive is missing from the store")
            connection.wait_for_stable_version(connection.root, archive_info)
            open_file, root = connection.open, connection.root
            for component in reversed(archive_components):
                fs, root = self._create_file_system(component, fo=open_file(root, "rb"))
                open_file = fs.open
        except Exception:
            connection.close()
            raise
        return ArchiveConnection(fs, root, connection, archive_info)

    def _connect_to_store(self, component: str) -> FileSystemConnection:
        protocol = get_protocol(component)
        if protocol in ("sftp", "ssh"):
            from dsi_plugins.fsspec import sftp, ssh  # they need paramiko

            with ssh.prepare_login(self._options.known_hosts) as settings:
                return sftp.SftpConnection(*self._open_store(component, **settings))
        if protocol in ("http", "https"):
            from dsi_plugins.fsspec.http import HttpStoreConnection  # it needs aiohttp

            return HttpStoreConnection(*self._open_store(component, encoded=True))
        if protocol == "ftp":
            # Without a context, fsspec accepts a certificate that fails verification.
            uses_tls = self._options.storage_options.get(protocol, {}).get("tls")
            context = ssl.create_default_context() if uses_tls else None
            return FtpConnection(*self._open_store(component, ssl_context=context))
        fs, root = self._open_store(component)
        if protocol == "memory":  # every process starts with an empty store
            fs.makedirs(root, exist_ok=True)
        return FileSystemConnection(fs, root)

    def _open_store(self, component: str, **settings: Any) -> tuple[fsspec.AbstractFileSystem, str]:
        try:
            return self._create_file_system(component, **settings)
        except Failure:
            raise
        except ssl.SSLError as error:
            raise Unavailable(f"TLS to the store failed: {error.reason}") from error
        except OSError as error:
            cause = errno.errorcode.get(error.errno or 0, type(error).__name__)
            raise Unavailable(f"cannot connect to the store: {cause}") from error

    def _create_file_system(self, component: str, **settings: Any) -> tuple[fsspec.AbstractFileSystem, str]:
        protocol = get_protocol(component)
        settings |= self._options.storage_options.get(protocol, {}) | {"skip_instance_cache": True}
        fs, root = fsspec.url_to_fs(f"{component}://" if component == protocol else component, **settings)
        return fs, root
