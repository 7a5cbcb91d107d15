"""Remembers which storage each export had on each host, so that a lost mount is detected after a restart."""

from gftpd.config.exports import Export
from gftpd.frontend.state.worker import StateWorker
from gftpd.state.store import StateStore
from gftpd.state.usage import get_storage_key


class StorageIds:
    """Changing an export's `dsi` or `options` makes its storage unknown again."""

    def __init__(self, worker: StateWorker) -> None:
        self._worker = worker
        self._ids: dict[str, str] = {}

    async def synchronize_ids(self) -> bool:
        """Store the new ids and load the others. Return True if that has changed any id in use.

        A stored id wins over one that was probed while the state store was unavailable.
        """
        known_ids = dict(self._ids)

        def save_and_load(store: StateStore) -> dict[str, str]:
            for key, storage_id in known_ids.items():
                store.save_storage_id(key, storage_id)
            return store.load_storage_ids()

        stored_ids = await self._worker.run(save_and_load, is_durable=True)
        has_changed = not stored_ids.items() <= self._ids.items()
        self._ids |= stored_ids
        return has_changed

    def get_ids(self, host: str | None, exports: tuple[Export, ...]) -> dict[str, str]:
        """Return the known storage ids of `exports` on `host`, by export path."""
        keys = {export.path: get_storage_key(export, host) for export in exports}
        return {path: self._ids[key] for path, key in keys.items() if key in self._ids}

    def add_id(self, host: str | None, export: Export, storage_id: str) -> None:
        if (key := get_storage_key(export, host)) not in self._ids:
            self._ids[key] = storage_id
            self._worker.run_without_waiting(
                lambda store: store.save_storage_id(key, storage_id), is_durable=True
            )
