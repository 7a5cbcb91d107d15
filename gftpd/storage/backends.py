"""A node's plugin instances, one for each export, and their replacement on a reload."""

import errno
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from gftpd.auth.namespace import Namespace
from gftpd.config.exports import Export
from gftpd.dsi import DSI, Capability, Failure, Identity, Invalid
from gftpd.dsi.cancellation import thread_state
from gftpd.dsi.registry import create_dsi
from gftpd.ipc.errors import describe_failure, get_errno, to_failure
from gftpd.runtime.log import log_bug
from gftpd.runtime.thread_pool import spawn

SERVER = Identity("gftpd")
"""The identity of the server itself, when it probes an export."""
_UNWRITABLE_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTSUP)


def run_cleanup(cleanup: Callable[[], object]) -> None:
    """Call `cleanup` and suppress its errors, which must not replace the operation's own result.

    It runs without the job's cancellation signal, which is already set after a failure.
    """
    job, thread_state.job = thread_state.job, None
    try:
        cleanup()
    except OSError:
        pass
    except Exception as error:
        log_bug(error)
    finally:
        thread_state.job = job


class Backend:
    """A plugin instance. It is closed once the configuration and the last session have released it."""

    def __init__(self, export: Export) -> None:
        self.settings = export.dsi, export.options
        self.dsi = create_dsi(export.dsi, export.options)
        self.operations: set[object] = set()
        self._storage_id: str | None = None
        self._reference_count = 1
        self._lock = threading.Lock()

    def acquire(self) -> None:
        with self._lock:
            self._reference_count += 1

    def release(self) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                spawn(run_cleanup, self.dsi.close)

    def pin_storage_id(self, storage_id: str | None) -> None:
        if storage_id is not None and storage_id != self._storage_id:
            self.dsi.pin_storage_id(storage_id)
            self._storage_id = storage_id

    def probe_storage(self) -> str | None:
        """Raise OSError unless the storage is reachable. Return its id, which is pinned from then on."""
        self.get_root_version()
        if self._storage_id is None:
            self.pin_storage_id(self.dsi.get_storage_id())
        return self._storage_id

    def check_writable(self, export_path: str, is_per_user: bool) -> None:
        """Raise `Failure` if the storage rejects writes. `probe_storage` reports if it is unreachable."""
        try:
            with self.open_server_session() as session:
                session.check_writable()
        except OSError as error:
            code = get_errno(error)
            # Under "$USER", the permissions of the service account say nothing about those of the clients.
            is_irrelevant = code == errno.EACCES and is_per_user and self.dsi.get_storage_id() is not None
            if code in _UNWRITABLE_ERRNOS and not is_irrelevant:
                cause = describe_failure(to_failure(error)).message
                raise Failure(f"export {export_path}: its root is not writable: {cause}", code) from error

    def get_root_version(self) -> str:
        with self.open_server_session() as session:
            root = session.stat("/")
        if not root.is_dir:
            raise NotADirectoryError
        return root.version

    @contextmanager
    def open_server_session(self) -> Iterator[DSI]:
        session = self.dsi.init(SERVER)
        try:
            yield session
        finally:
            run_cleanup(session.destroy)


class BackendRegistry:
    def __init__(self) -> None:
        self.namespace = Namespace(())
        self.by_path: dict[str, Backend] = {}
        self.lock = threading.Lock()
        """Held while `namespace` and `by_path` are replaced together."""

    def replace_exports(
        self,
        exports: Sequence[Export],
        storage_ids: Mapping[str, str],
        is_dry_run: bool = False,
        has_other_hosts: bool = False,
    ) -> None:
        """Replace all exports, or none if one fails. One with unchanged settings keeps its instance.

        With `is_dry_run`, replace nothing, and probe the storage of each new instance.
        """
        backends: dict[str, Backend] = {}
        try:
            for export in exports:
                with wrap_export_errors(export.path):
                    backends[export.path] = backend = self._acquire_backend(export)
                    backend.pin_storage_id(storage_ids.get(export.path))
                    if is_dry_run and backend is not self.by_path.get(export.path):
                        backend.get_root_version()
            if not is_dry_run:
                for export in exports:
                    backends[export.path].dsi.set_remote_writers(has_other_hosts and bool(export.write))
                with self.lock:
                    self.namespace, self.by_path, backends = Namespace(exports), backends, self.by_path
        finally:
            for backend in backends.values():
                backend.release()

    def start_background_tasks(self) -> None:
        for backend in self.by_path.values():
            run_cleanup(backend.dsi.start_background_tasks)

    def probe_export(self, path: str) -> str | None:
        """Raise `Failure` unless the storage of the export `path` is reachable. Return its storage id."""
        backend = self.by_path.get(path)
        with wrap_export_errors(path):
            return backend.probe_storage() if backend else None

    def list_fingerprints(self) -> Iterator[str]:
        """Yield a line for each export, which is the same on all nodes that see the same storage."""
        for path, backend in self.by_path.items():
            try:
                yield f"{path} {backend.get_root_version()}"
            except OSError:
                yield f"{path} unreachable"

    def _acquire_backend(self, export: Export) -> Backend:
        backend = self.by_path.get(export.path)
        if not (backend and backend.settings == (export.dsi, export.options)):
            return Backend(export)
        backend.acquire()
        return backend


def probe_capabilities(export: Export) -> Sequence[Capability]:
    """Return the plugin's probe results. Raise `Failure` if the export's storage is unreachable."""
    with wrap_export_errors(export.path):
        backend = Backend(export)
        backend.get_root_version()
        with backend.open_server_session() as session:
            return session.probe(writable=bool(export.write))


def check_export_writable(export: Export, is_per_user: bool) -> None:
    """Call `Backend.check_writable` on a new plugin instance."""
    backend = Backend(export)
    try:
        backend.check_writable(export.path, is_per_user)
    finally:
        run_cleanup(backend.dsi.close)


@contextmanager
def wrap_export_errors(export_path: str) -> Iterator[None]:
    """Convert any exception to a `Failure` that names the export."""
    try:
        yield
    except Exception as error:
        cause = to_failure(error) if isinstance(error, OSError) else Invalid(repr(error))
        raise Failure(f"export {export_path}: {describe_failure(cause).message}", cause.errno) from None
