"""The state worker and the upload registry, on a real database."""

import errno
import threading
from unittest.mock import MagicMock

import pytest
from msgspec.structs import replace
from pytest_twisted import ensureDeferred
from twisted.internet.defer import Deferred, gatherResults

from gftpd.config.exports import Export
from gftpd.dsi import Failure, Identity
from gftpd.frontend.nodes.storage_ids import StorageIds
from gftpd.frontend.state.upload_registry import UploadRegistry
from gftpd.frontend.state.worker import StateWorker
from gftpd.ipc.messages import SaveUpload
from gftpd.state.postgres import PostgresDatabase
from gftpd.state.records import UploadRecord, UploadState
from gftpd.state.store import StateStore

INTERRUPTED = UploadRecord("id", "/f", Identity("alice"), state=UploadState.INTERRUPTED, modified_time=1.0)


@pytest.fixture
def worker(database):
    return StateWorker(database, lambda: 60)


@ensureDeferred
async def test_thousands_of_queued_operations_complete_in_order(worker):
    completed = []

    results = [worker.run(lambda _, number=number: number, is_durable=True) for number in range(3000)]
    await gatherResults([result.addCallback(completed.append) for result in results])

    assert completed == list(range(3000))


@ensureDeferred
async def test_second_resume_on_same_node_does_not_release_first(worker):
    registry, node = UploadRegistry(worker, MagicMock()), MagicMock()
    await registry.save_record(node, SaveUpload(INTERRUPTED, False, None))
    first, second = (
        replace(INTERRUPTED, state=UploadState.RUNNING, modified_time=time) for time in (2.0, 3.0)
    )

    first_result = Deferred.fromCoroutine(registry.save_record(node, SaveUpload(first, False, 1.0)))
    for request in (SaveUpload(second, False, 1.0), SaveUpload(INTERRUPTED, False, 3.0)):  # and its rollback
        with pytest.raises(Failure) as raised:
            await registry.save_record(node, request)
        assert raised.value.errno == errno.EBUSY
    await first_result

    assert await registry.find_records("/f", is_directory=False) == [first]


@ensureDeferred
async def test_upload_of_lost_node_is_interrupted(worker):
    registry, node = UploadRegistry(worker, MagicMock()), MagicMock()
    await registry.save_record(node, SaveUpload(replace(INTERRUPTED, state=UploadState.RUNNING), False, None))

    registry.release_uploads(node)

    assert await registry.find_records("/f", is_directory=False) == [INTERRUPTED]


@ensureDeferred
async def test_stored_storage_id_replaces_one_probed_before_loading(worker):
    export, storage_ids = Export("/"), StorageIds(worker)
    StorageIds(worker).add_id(None, export, "mounted")
    storage_ids.add_id(None, export, "system disk")

    changes = [await storage_ids.synchronize_ids() for _ in range(2)]

    assert changes == [True, False]
    assert storage_ids.get_ids(None, (export,)) == {"/": "mounted"}


@pytest.fixture
def cluster_workers(postgres_url):
    """The workers of two endpoints. Neither is listed as a member, so each treats the other as dead."""
    url = f"{postgres_url}?options=-c%20deadlock_timeout%3D20ms"
    databases = {name: PostgresDatabase(url, timeout=60) for name in "ab"}
    yield [StateWorker(database, lambda: 60, endpoint_id=name) for name, database in databases.items()]
    for database in databases.values():
        database.close()


@ensureDeferred
async def test_deadlocked_transaction_is_repeated(cluster_workers):
    records, attempts = [replace(INTERRUPTED, id=key) for key in "xy"], []
    barrier = threading.Barrier(2)

    def save_in_order(store, first, second):
        attempts.append(first.id)
        store.save_upload(first)
        if attempts.count(first.id) == 1:
            barrier.wait(60)
        store.save_upload(second)

    await gatherResults([worker.run(StateStore.count_uploads) for worker in cluster_workers])
    await gatherResults(
        [
            cluster_workers[0].run(lambda store: save_in_order(store, *records)),
            cluster_workers[1].run(lambda store: save_in_order(store, *reversed(records))),
        ]
    )

    assert len(attempts) >= 3
    assert await cluster_workers[0].run(StateStore.count_uploads) == 2


@ensureDeferred
async def test_checkpoint_is_rejected_after_other_endpoint_resumed_the_upload(cluster_workers):
    first, second = (UploadRegistry(worker, MagicMock()) for worker in cluster_workers)
    running, node = replace(INTERRUPTED, state=UploadState.RUNNING), MagicMock()
    await first.save_record(node, SaveUpload(replace(running)))
    await second.save_record(node, SaveUpload(replace(running, modified_time=2.0), False, 1.0))

    with pytest.raises(Failure) as raised:
        await first.save_record(node, SaveUpload(replace(running, modified_time=3.0)))

    assert raised.value.errno == errno.EBUSY
    assert [record.modified_time for record in await second.find_records("/f", False)] == [2.0]
