"""The objects that all sessions of an endpoint share."""

import secrets
from contextlib import suppress
from pathlib import Path

from gftpd.auth.gsi.delegation import DelegationKeys
from gftpd.auth.identity_mapper import IdentityMapper
from gftpd.auth.namespace import Namespace
from gftpd.config.endpoint import Config
from gftpd.config.load import ConfigError, load_site_commands
from gftpd.dsi import Failure
from gftpd.frontend.events.outbox import Outbox, create_destinations
from gftpd.frontend.events.recorder import EventRecorder
from gftpd.frontend.monitoring.transfer_log import check_transfer_log
from gftpd.frontend.nodes.launcher import Launcher
from gftpd.frontend.nodes.pool import NodePool
from gftpd.frontend.nodes.privileged_launcher import PrivilegedLauncher
from gftpd.frontend.nodes.storage_ids import StorageIds
from gftpd.frontend.reactor_utils import run_in_thread
from gftpd.frontend.state.cluster_member import ClusterMember
from gftpd.frontend.state.macaroon_secret import MacaroonSecret
from gftpd.frontend.state.space_monitor import SpaceMonitor
from gftpd.frontend.state.tape_scheduler import TapeScheduler
from gftpd.frontend.state.upload_expiry import UploadExpiry
from gftpd.frontend.state.upload_registry import UploadRegistry
from gftpd.frontend.state.usage_tracker import UsageTracker
from gftpd.frontend.state.worker import StateWorker
from gftpd.frontend.transfer_tracker import TransferTracker
from gftpd.state.connect import create_database
from gftpd.state.database import SqliteDatabase
from gftpd.state.local_state import count_movable_rows
from gftpd.state.lock_table import LockTable
from gftpd.state.path_locks import PathLocks
from gftpd.state.store import StateStore


class EndpointContext:
    def __init__(self, config: Config, launcher: Launcher | PrivilegedLauncher) -> None:
        self.config = config
        self.namespace = Namespace(config.exports)
        self.site_commands = load_site_commands(config.exports)
        self.identity_mapper = IdentityMapper(config.security, launcher.open)
        self.delegation_keys = DelegationKeys()
        self.macaroon_secret = MacaroonSecret(config.state_dir)
        state_dir, is_clustered = Path(config.state_dir), config.cluster.database is not None
        self._local_worker = StateWorker(
            SqliteDatabase(state_dir), lambda: self.config.limits.stall_timeout, journal_directory=state_dir
        )
        """In a cluster it has only the storage ids, which describe this endpoint's hosts."""
        self.state_worker = _create_cluster_worker(config) if is_clustered else self._local_worker
        self.storage_ids = StorageIds(self._local_worker)
        self.pool = NodePool(config, launcher, self.storage_ids)
        self.uploads = UploadRegistry(self.state_worker, self.pool)
        self.cluster: ClusterMember | None = None
        if is_clustered:
            self.cluster = ClusterMember(
                config.cluster, self.state_worker, self.uploads.add_interrupted_paths
            )
        self.path_locks = self.cluster.locks if self.cluster else PathLocks(LockTable.create_table())
        self.upload_expiry = UploadExpiry(self.state_worker, self.uploads, self.pool)
        self.usage = UsageTracker(self.state_worker, self.pool)
        self.space_monitor = SpaceMonitor(self.state_worker, self.pool, self.usage)
        self.tape_scheduler = TapeScheduler(self.state_worker, self.pool, self.identity_mapper.ban_file)
        self.outbox = Outbox(self.state_worker, self.pool)
        self.events = EventRecorder(self.outbox, self.pool, self.path_locks)
        check_transfer_log(config.transfer_log)
        self.tracker = TransferTracker(config)
        self._is_state_loaded = False

    def get_advertised_host(self, bound_host: str) -> str:
        """Return the address at which peers reach the local nodes, which behind NAT is not `bound_host`."""
        advertised = self.config.gridftp.data_address
        return advertised if advertised and (":" in advertised) == (":" in bound_host) else bound_host

    def list_state_problems(self) -> list[str]:
        """Return why the state store is not working, once for each database."""
        shared_problem = self.state_worker.problem or (self.cluster.worker.problem if self.cluster else None)
        return [problem for problem in dict.fromkeys((shared_problem, self._local_worker.problem)) if problem]

    async def load_state(self) -> None:
        """Check that the state store works, and load from it what the front end keeps in memory.

        Only in a cluster can a later call find more: the work of an endpoint that has left.
        """
        worker = self.state_worker
        if self.cluster:
            with suppress(Failure):  # the worker reports it
                await self._load_storage_ids()
                self._local_worker.clear_problem()
            await self.cluster.join_cluster()
            self._is_state_loaded &= not worker.problem  # a failed transaction may have taken over events
        await worker.check_health(repair=self.outbox.save_all_events)
        await self.outbox.retry_deletes()
        if self.cluster:
            await self.macaroon_secret.synchronize_with_cluster(worker)
        else:
            await self._load_storage_ids()
        if self.cluster or not self._is_state_loaded:
            await self.uploads.load_interrupted_paths()
        if not self._is_state_loaded or (self.cluster and await worker.run(StateStore.has_orphaned_events)):
            self.events.resolve_in_doubt_events(await self.outbox.load_events())
            self._is_state_loaded = True

    async def _load_storage_ids(self) -> None:
        if await self.storage_ids.synchronize_ids():
            await self.pool.apply_config(self.pool.config)

    async def apply_config(self, config: Config) -> None:
        """Apply `config`. Raise, and change nothing, if the nodes cannot work with it."""
        await run_in_thread(check_transfer_log, config.transfer_log)
        destinations = await run_in_thread(create_destinations, config, self.outbox.destinations)
        site_commands = await run_in_thread(load_site_commands, config.exports)
        await self.pool.validate_config(config)
        await self.pool.apply_config(config)
        self.config, self.namespace, self.site_commands = config, Namespace(config.exports), site_commands
        self.tracker.apply_config(config)
        self.outbox.set_destinations(destinations)


def _create_cluster_worker(config: Config) -> StateWorker:
    """Raise ConfigError if `cluster.database` is malformed, or if state would be left behind in SQLite."""
    database, timeout = create_database(config), config.cluster.lease_timeout
    with suppress(Failure):  # the local worker reports it
        if row_count := count_movable_rows(Path(config.state_dir)):
            raise ConfigError(
                f"cluster.database: state_dir has {row_count} rows of state from before this endpoint joined"
                " the cluster; run `gftpd move-state --config FILE` first"
            )
    return StateWorker(database, lambda: timeout, "cluster.lease_timeout", endpoint_id=secrets.token_hex(8))
