"""Keeps events in the state store until their destination has accepted them."""

import itertools
import secrets
from collections import defaultdict
from contextlib import suppress

from twisted.internet.defer import Deferred

from gftpd.config.endpoint import Config
from gftpd.config.exports import Export
from gftpd.config.load import wrap_config_errors
from gftpd.dsi import Failure
from gftpd.frontend.events.file_event import DeliveryResult, Destination, build_messages
from gftpd.frontend.nodes.connection import NodeConnection
from gftpd.frontend.nodes.pool import NodePool
from gftpd.frontend.reactor_utils import AsyncCondition, run_in_background, run_in_thread, sleep
from gftpd.frontend.state.worker import StateWorker
from gftpd.ipc.errors import to_failure
from gftpd.ipc.messages import SetFullOutboxes
from gftpd.runtime.backoff import get_backoff_seconds
from gftpd.runtime.log import log
from gftpd.state.records import FileEvent
from gftpd.state.store import StateStore

_BATCH_SIZE = 500
_BATCH_INTERVAL_SECONDS = 0.02
"""The events of a burst then share a thread hand-off, a flush to Kafka and a transaction."""

Destinations = dict[str, tuple[Export, Destination]]
"""By export path."""


class ExportEventQueue:
    """One export's events. A destination that is down delays no other export."""

    def __init__(self) -> None:
        self.pending_count = 0
        """Includes the events whose files are not yet published."""
        self.ready: dict[str, FileEvent] = {}
        self.delivered_count = 0
        self.error: str | None = None
        self.is_delivering = False


class Outbox:
    def __init__(self, worker: StateWorker, pool: NodePool) -> None:
        """Create the destinations of `pool.config`, which blocks."""
        self.events: dict[str, FileEvent] = {}
        self.queues: defaultdict[str, ExportEventQueue] = defaultdict(ExportEventQueue)
        self.destinations = create_destinations(pool.config, {})
        self._worker, self._pool = worker, pool
        self._full_outboxes: frozenset[str] = frozenset()
        self._destinations_changed = AsyncCondition()
        self._default_base_url = ""
        self._undeleted_keys: set[str] = set()
        """The keys of removed events that may still be stored."""
        self._key_prefix, self._key_numbers = secrets.token_hex(8), itertools.count()

    async def load_events(self) -> list[str]:
        """Load this endpoint's events, and those of endpoints that have left the cluster.

        Return the keys of the new ones whose files may not have been published.
        """
        stored = await self._worker.run(StateStore.load_events)
        events = {key: event for key, event in stored.items() if not self._is_known(key)}
        self.events |= events
        for key, event in events.items():
            self.queues[event.export].pending_count += 1
            if event.is_published:
                self.queues[event.export].ready[key] = event
        self.set_destinations(self.destinations)
        return [key for key, event in events.items() if not event.is_published]

    def start_delivery(self, default_base_url: str) -> None:
        self._default_base_url = default_base_url
        for path in self.queues:
            self._start_queue_delivery(path)

    def set_destinations(self, destinations: Destinations) -> None:
        self.destinations = destinations
        self._destinations_changed.notify_all()
        self._update_full_outboxes()
        for path, queue in self.queues.items():
            if queue.pending_count and path not in destinations:
                log(
                    "events",
                    export=path,
                    error=f"{queue.pending_count} events are kept until the export has a destination again",
                )
            self._start_queue_delivery(path)

    def send_full_outboxes(self, node: NodeConnection) -> None:
        node.send(SetFullOutboxes(self._full_outboxes))

    def allocate_key(self) -> str:
        """Return a new key. Keys ascend, so that a transaction changes few pages of the table's index."""
        return f"{self._key_prefix}{next(self._key_numbers):012x}"

    def add_events(self, events: dict[str, FileEvent]) -> Deferred[None]:
        """Add pending events by key. The result fires once they are durable."""
        self.events |= events
        for event in events.values():
            self.queues[event.export].pending_count += 1
        self._update_full_outboxes()
        return self._worker.run(lambda store: store.save_events(events), is_durable=True)

    def mark_published(self, keys: list[str], is_postponed: bool) -> Deferred[None]:
        """Queue events of one export for delivery. The result fires once that is saved."""
        events = {key: self.events[key] for key in keys}
        for event in events.values():
            event.is_published = True
        export_path = events[keys[0]].export
        self.queues[export_path].ready |= events
        saved = self._worker.run(lambda store: store.save_events(events), is_postponed=is_postponed)
        self._start_queue_delivery(export_path)
        return saved

    def remove_events(self, keys: list[str]) -> None:
        """Remove events. One that a crash restores is delivered again."""
        for key in keys:
            queue = self.queues[self.events.pop(key).export]
            queue.pending_count -= 1
            queue.ready.pop(key, None)
        if keys:
            self._update_full_outboxes()
            self._undeleted_keys.update(keys)
            run_in_background(self._delete_events(keys))

    async def retry_deletes(self) -> None:
        if self._undeleted_keys:
            await self._delete_events(list(self._undeleted_keys))

    def save_all_events(self, store: StateStore) -> None:
        """On the worker thread, restore the events that a failure or a replacement of `store` has lost."""
        store.save_events(self.events.copy())

    def _is_known(self, key: str) -> bool:
        return key in self.events or key in self._undeleted_keys

    async def _delete_events(self, keys: list[str]) -> None:
        with suppress(Failure):  # `retry_deletes` repeats it
            await self._worker.run(lambda store: store.delete_events(keys), is_postponed=True)
            self._undeleted_keys.difference_update(keys)

    def _update_full_outboxes(self) -> None:
        full_outboxes = frozenset(
            path
            for path, (export, _) in self.destinations.items()
            if export.events and self.queues[path].pending_count >= export.events.max_pending
        )
        if full_outboxes != self._full_outboxes:
            self._full_outboxes = full_outboxes
            self._pool.broadcast_message(SetFullOutboxes(full_outboxes))

    def _start_queue_delivery(self, path: str) -> None:
        queue = self.queues[path]
        if queue.ready and self._default_base_url and not queue.is_delivering:
            queue.is_delivering = True
            run_in_background(self._deliver_queue(path, queue))

    async def _deliver_queue(self, path: str, queue: ExportEventQueue) -> None:
        failure_count = 0
        while queue.ready and path in self.destinations:
            destinations, keys = self.destinations, list(itertools.islice(queue.ready, _BATCH_SIZE))
            delivered_count, error = await self._send_batch(
                [queue.ready[key] for key in keys], *destinations[path]
            )
            self.remove_events(keys[:delivered_count])
            queue.delivered_count += delivered_count
            if error != queue.error:
                result = "failed" if error else "ok"
                log("events", export=path, pending=queue.pending_count, error=error, result=result)
            queue.error = error
            if error:
                await self._wait_for_new_destinations(destinations, get_backoff_seconds(failure_count + 1))
            elif len(queue.ready) < _BATCH_SIZE:
                await sleep(_BATCH_INTERVAL_SECONDS)
            failure_count = failure_count + 1 if error and not delivered_count else 0
        queue.is_delivering, queue.error = False, None

    async def _wait_for_new_destinations(self, destinations: Destinations, timeout: float) -> None:
        await self._destinations_changed.wait_until(lambda: self.destinations is not destinations, timeout)

    async def _send_batch(
        self, events: list[FileEvent], export: Export, destination: Destination
    ) -> DeliveryResult:
        base_url = (export.events and export.events.base_url) or self._default_base_url
        try:
            return await run_in_thread(
                lambda: destination.deliver_messages(build_messages(events, export, base_url))
            )
        except Exception as error:
            return DeliveryResult(0, str(to_failure(error)))


def create_destinations(config: Config, current: Destinations) -> Destinations:
    """Return the destinations of `config`, reusing unchanged ones of `current`. It blocks, and may raise."""
    destinations = {}
    for index, export in enumerate(config.exports):
        previous = current.get(export.path)
        if previous and previous[0].events == export.events:
            destinations[export.path] = export, previous[1]
        elif export.events:
            with wrap_config_errors(f"export[{index}].events.kafka_options", ValueError):
                destinations[export.path] = export, _create_destination(export)
    return destinations


def _create_destination(export: Export) -> Destination:
    """Create the destination of `export`.

    Its module is imported on use: Kafka is an optional dependency, and `ssl` costs memory.
    """
    assert export.events
    if export.events.webhook:
        from gftpd.frontend.events.webhook import Webhook

        return Webhook(export.events)
    from gftpd.frontend.events.kafka import Kafka

    return Kafka(export.events, export.topic)
