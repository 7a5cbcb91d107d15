"""Runs seeded random operations from concurrent clients, and records their history.

The seed fixes each client's random choices. The interleaving is the scheduler's, so it differs between runs.
"""

import contextlib
import hashlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

from tests.concurrency.checker import HistoryEntry
from tests.concurrency.clients import (
    GridFtpModelClient,
    HttpsModelClient,
    PipeliningModelClient,
    RepeatingHttpsModelClient,
)
from tests.concurrency.model import Method, Operation, Outcome

PATH_COUNT = 3
INITIAL_STATE = (None,) * PATH_COUNT
_CLIENTS = [
    (HttpsModelClient, "alice"),
    (HttpsModelClient, "alice"),
    (RepeatingHttpsModelClient, "alice"),
    (PipeliningModelClient, "alice"),
    (GridFtpModelClient, "bob"),
    (HttpsModelClient, "bob"),
]
_METHOD_WEIGHTS = {Method.PUT: 40, Method.GET: 30, Method.RENAME: 20, Method.DELETE: 10}
_ID_BYTES = 8


class Workload:
    """Consecutive content ids have `size_count` different sizes, so a low count makes files look alike."""

    def __init__(self, endpoints, seed, size_count):
        self._endpoints, self._seed, self._size_count = endpoints, seed, size_count
        self._clock, self._content_ids = itertools.count(), itertools.count(1)
        self._latest_versions = {}
        """For each path index, the content id and ETag that a client saw last."""
        self._is_stopped = threading.Event()
        self._history = []

    def run_operations(self, operation_count):
        """Return the history of `operation_count` operations, of which the last read every path."""
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(_CLIENTS)) as pool:
            clients = {}
            for index, (client_type, user) in enumerate(_CLIENTS):
                client = client_type(self._endpoints[index % len(self._endpoints)], user)
                clients[f"{client_type.__name__}-{index}"] = stack.enter_context(contextlib.closing(client))
            remaining = iter(range(operation_count - PATH_COUNT))
            futures = [pool.submit(self._run_client, *item, remaining) for item in clients.items()]
            try:
                for future in as_completed(futures):
                    future.result()
            finally:
                self.stop()
            for path_index in range(PATH_COUNT):
                self._record_operation(*next(iter(clients.items())), Operation(Method.GET, path_index), None)
        return self._history

    def stop(self):
        """Make `run_operations` return early, once the running operations have ended."""
        self._is_stopped.set()

    def _run_client(self, client_name, client, remaining):
        generator = random.Random(f"{self._seed} {client_name}")
        for _ in remaining:
            if self._is_stopped.is_set():
                return
            if client.pipeline_depth:
                count = 1 + len(list(itertools.islice(remaining, generator.randrange(client.pipeline_depth))))
                self._record_pipeline(client_name, client, self._choose_pipeline(generator, count))
            else:
                self._record_operation(client_name, client, *self._choose_operation(generator, client))

    def _choose_pipeline(self, generator, count):
        path_indexes = generator.choices(range(PATH_COUNT), k=count)
        if generator.random() < 0.5:
            return [Operation(Method.GET, path_index) for path_index in path_indexes]
        return [Operation(Method.PUT, path_index, next(self._content_ids)) for path_index in path_indexes]

    def _choose_operation(self, generator, client):
        """Return a random operation, and the ETag for its If-Match header, if any."""
        (method,) = generator.choices(list(_METHOD_WEIGHTS), _METHOD_WEIGHTS.values())
        path_index, target_index = generator.sample(range(PATH_COUNT), 2)
        operation = Operation(
            method,
            path_index,
            content_id=next(self._content_ids) if method is Method.PUT else None,
            target_index=target_index if method is Method.RENAME else None,
        )
        condition = generator.choice(["none", "none", "match", "match", "absent"])
        if client.supports_preconditions and method is not Method.GET:
            if condition == "absent" and method is not Method.DELETE:
                return operation._replace(may_replace=False), None
            if condition == "match" and path_index in self._latest_versions:
                content_id, etag = self._latest_versions[path_index]
                return operation._replace(expected_content_id=content_id), etag
        return operation, None

    def _record_operation(self, client_name, client, operation, expected_etag):
        content = self._make_content(operation.content_id) if operation.method is Method.PUT else None
        call_time = next(self._clock)
        result = client.run_operation(operation, content, expected_etag)
        self._append_entry(client_name, operation, call_time, next(self._clock), result)

    def _record_pipeline(self, client_name, client, operations):
        """Record `operations` as concurrent ones, which all start before any returns."""
        contents = [
            operation.content_id and self._make_content(operation.content_id) for operation in operations
        ]
        call_times = [next(self._clock) for _ in operations]
        results = client.run_pipeline(operations, contents)
        for operation, call_time, result in zip(operations, call_times, results, strict=True):
            self._append_entry(client_name, operation, call_time, next(self._clock), result)

    def _append_entry(self, client_name, operation, call_time, return_time, result):
        outcome, body, etag = result
        operation = operation._replace(outcome=outcome)
        if outcome is Outcome.SUCCESS and operation.method is Method.GET:
            operation = operation._replace(content_id=int.from_bytes(body[:_ID_BYTES], "big"))
            assert body == self._make_content(operation.content_id), f"{operation} returned corrupt content"
        if outcome is Outcome.SUCCESS and etag:
            self._latest_versions[operation.path_index] = operation.content_id, etag
        self._history.append(HistoryEntry(call_time, return_time, operation, client_name))

    def _make_content(self, content_id):
        prefix = content_id.to_bytes(_ID_BYTES, "big")
        return prefix + hashlib.shake_128(prefix).digest(100 + content_id % self._size_count)
