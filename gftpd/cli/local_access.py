"""An operator's direct access to an export's storage and to the state store, beside a running server."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from gftpd.config.endpoint import Config
from gftpd.config.exports import Export
from gftpd.config.load import wrap_config_errors
from gftpd.dsi import DSI
from gftpd.dsi.registry import create_dsi
from gftpd.privsep.privileges import find_service_account, switch_account
from gftpd.state.connect import create_database
from gftpd.state.database import SqliteDatabase
from gftpd.state.store import StateStore
from gftpd.state.usage import get_storage_key
from gftpd.storage.backends import SERVER, run_cleanup, wrap_export_errors


class LocalAccess:
    def __init__(self, config: Config, export: Export) -> None:
        self._config, self._export = config, export
        self._account = find_service_account(config.security)

    def switch_account(self) -> None:
        """Create `state_dir` if it is missing, and become the account that can use the export's storage."""
        config, account = self._config, self._account
        with wrap_config_errors("state_dir", OSError):
            if not os.path.isdir(config.state_dir):
                os.makedirs(config.state_dir, mode=0o700)
                if account:
                    os.chown(config.state_dir, account.pw_uid, account.pw_gid)
        # Under "$USER" a POSIX file belongs to a client's account, so only root has access to all.
        # Other plugins use the network, and need the service account's credentials.
        if account and not (config.security.is_per_user and self._export.dsi == "posix"):
            switch_account(account)

    @contextmanager
    def use_state_dir(self) -> Iterator[None]:
        """Act as the service account, which owns `state_dir`, if the process has remained root."""
        if self._account is None or os.geteuid() != 0:
            yield
            return
        group_id = os.getegid()
        os.setegid(self._account.pw_gid)
        os.seteuid(self._account.pw_uid)
        try:
            yield
        finally:
            os.seteuid(0)
            os.setegid(group_id)

    @contextmanager
    def open_state_store(self, is_local: bool = False) -> Iterator[StateStore]:
        """Yield the state store within a durable transaction. Raise `Failure` if it is unavailable.

        `is_local` selects the database in `state_dir` even in a cluster. It has the storage ids.
        """
        database = SqliteDatabase(Path(self._config.state_dir)) if is_local else create_database(self._config)
        with self.use_state_dir(), closing(database):
            store = StateStore(database)
            with database.begin_transaction(is_durable=True):
                store.migrate_schema()
                yield store

    @contextmanager
    def open_dsi(self) -> Iterator[DSI]:
        """Yield a session that fails, as the server's would, if the export's file system is not mounted."""
        export = self._export
        with self.open_state_store(is_local=True) as store:
            storage_id = store.load_storage_ids().get(get_storage_key(export))
        with wrap_export_errors(export.path):
            plugin = create_dsi(export.dsi, export.options)
            if storage_id:
                plugin.pin_storage_id(storage_id)
            session = plugin.init(SERVER)
        try:
            yield session
        finally:
            run_cleanup(session.destroy)
            run_cleanup(plugin.close)
