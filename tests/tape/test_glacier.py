"""The `s3` plugin's tape operations, on moto."""

import errno
from contextlib import closing

import pytest

from dsi_plugins.s3.glacier import get_object_locality, restore_object
from gftpd.dsi import Locality, Offline, Rename, create_dsi
from gftpd.dsi.conformance.driver import Driver, compute_adler32, make_random_bytes
from gftpd.dsi.conformance.tape import CONTENT, TapeTests
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS

DAY_SECONDS = 86_400


@pytest.fixture(scope="module")
def bucket_options(moto):
    return moto.create_bucket()


@pytest.fixture(scope="module")
def glacier(bucket_options):
    with closing(create_dsi("s3", bucket_options | {"storage_class": "GLACIER"})) as dsi:
        yield Driver(dsi)


class TestGlacier(TapeTests):
    @pytest.fixture
    def dsi(self, glacier):
        return glacier.dsi

    @pytest.fixture
    def tape_timeout(self):
        return DEFAULT_TIMEOUT_SECONDS


def test_each_storage_class_has_its_locality(moto, bucket_options, glacier):
    storage_classes = ["STANDARD", "GLACIER_IR", "GLACIER", "DEEP_ARCHIVE"]
    for name in storage_classes:
        moto.client.put_object(Bucket=bucket_options["bucket"], Key=name, Body=b"data", StorageClass=name)

    localities = glacier.dsi.get_localities([f"/{name}" for name in storage_classes])

    assert localities == [Locality.DISK, Locality.DISK, Locality.TAPE, Locality.TAPE]


def test_upload_is_offline_with_its_checksum(glacier):
    glacier.put("/upload", CONTENT)

    with glacier.open_source("/upload") as source:
        description = source.is_offline, source.size, source.checksum("adler32")

    assert description == (True, len(CONTENT), compute_adler32(CONTENT))


def test_multipart_upload_is_offline_and_has_its_content_and_checksum_after_restore(glacier):
    content = make_random_bytes(17 << 20)
    glacier.put("/multipart", content)

    results = [glacier.dsi.recall_files(["/multipart"], 1) for _ in range(2)]

    assert (results, glacier.get("/multipart")) == ([[False], [True]], content)
    with glacier.open_source("/multipart") as source:
        assert source.checksum("adler32") == compute_adler32(content)


def test_empty_upload_stays_readable(glacier):
    glacier.put("/empty", b"")

    assert glacier.get("/empty") == b""


def test_restore_is_requested_once_while_running_and_again_only_for_longer_pin(moto, glacier):
    glacier.put("/restored", CONTENT)
    moto.set_restore_duration(3600)

    pending_results = [glacier.dsi.recall_files(["/restored"], DAY_SECONDS) for _ in range(3)]
    moto.set_restore_duration(0)
    online_result = glacier.dsi.recall_files(["/restored"], 3600)
    request_count = moto.count_restore_requests("restored")
    glacier.dsi.recall_files(["/restored"], 5 * DAY_SECONDS)

    assert (pending_results, online_result) == ([[False]] * 3, [True])
    assert (request_count, moto.count_restore_requests("restored")) == (1, 2)


def test_rename_of_offline_object_fails_and_keeps_it(glacier):
    glacier.put("/unmoved", CONTENT)

    with pytest.raises(Offline):
        glacier.command(Rename("/unmoved", "/moved"))

    unmoved, moved = glacier.dsi.get_localities(["/unmoved", "/moved"])
    assert (unmoved, moved.errno) == (Locality.TAPE, errno.ENOENT)


def test_intelligent_tiering_archive_is_restored_without_days():
    requests = []

    class RecordingBucket:
        def send_request(self, operation, **parameters):
            requests.append((operation, parameters["RestoreRequest"]))

    metadata = {"ContentLength": 1, "StorageClass": "INTELLIGENT_TIERING", "ArchiveStatus": "ARCHIVE_ACCESS"}

    is_online = restore_object(RecordingBucket(), "key", metadata, DAY_SECONDS, "Bulk")

    assert (is_online, get_object_locality(metadata)) == (False, Locality.TAPE)
    assert requests == [("restore_object", {"GlacierJobParameters": {"Tier": "Bulk"}})]
