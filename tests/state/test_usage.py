import pytest

from gftpd.config.exports import Export
from gftpd.state.store import StateStore
from gftpd.state.usage import MAX_BYTES, ExportUsage, UsageChange

EXPORT = Export("/data", options={"root": "/srv/data"})


@pytest.fixture
def usage(database):
    with database.begin_transaction(is_durable=False):
        yield StateStore(database).usage


def test_repeated_batch_is_added_once(usage):
    for source, number in (("first", 1), ("first", 1), ("second", 1), ("first", 2)):
        usage.add_batch(source, number, {"/data": UsageChange(110, 10)}, {})

    assert usage.load_usage()["/data"].used_bytes == 300


def test_source_sees_reservations_of_other_sources_only(usage):
    for source, byte_count in (("own", 1), ("other", 20), ("stopped", 300)):
        usage.add_batch(source, 1, {}, {"/data": byte_count})

    usage.remove_source("stopped")

    assert usage.load_reservations("own") == [{"/data": 20}]


@pytest.mark.parametrize(
    ("change", "scanned_bytes", "is_complete", "expected_bytes"),
    [
        (UsageChange(), 700, True, 700),
        (UsageChange(), 700, False, 1000),
        (UsageChange(), 1500, False, 1500),
        (UsageChange(100, 30), 970, True, 1070),
        (UsageChange(100, 30), 1100, True, 1070),
        (UsageChange(100, 30), 500, True, 600),
        (UsageChange(100, 30), 2000, True, 1970),
    ],
)
def test_scan_corrects_count_only_beyond_concurrent_changes(
    usage, change, scanned_bytes, is_complete, expected_bytes
):
    usage.add_change("/data", UsageChange())
    usage.record_scan(EXPORT, usage.load_usage()["/data"], 1000, True)
    at_start = usage.load_usage()["/data"]
    usage.add_change("/data", change)

    used_bytes = usage.record_scan(EXPORT, at_start, scanned_bytes, is_complete)

    assert used_bytes == usage.load_usage()["/data"].used_bytes == expected_bytes


@pytest.mark.parametrize("is_complete", [True, False])
def test_first_scan_keeps_uploads_that_it_has_missed(usage, is_complete):
    usage.add_change("/data", UsageChange(500))

    used_bytes = usage.record_scan(EXPORT, ExportUsage(), 20, is_complete)

    assert used_bytes == 500


def test_scan_of_other_storage_discards_previous_count(usage):
    usage.record_scan(EXPORT, ExportUsage(), 1000, True)

    used_bytes = usage.record_scan(Export("/data", options={"root": "/new"}), ExportUsage(), 20, False)

    assert used_bytes == 20


def test_usage_is_unknown_for_other_options(usage):
    usage.add_change("/data", UsageChange(5))
    usage.record_scan(EXPORT, usage.load_usage()["/data"], 1000, True)

    stored = usage.load_usage()["/data"]

    assert (stored.is_known(EXPORT), stored.is_known(Export("/data", options={"root": "/new"}))) == (
        True,
        False,
    )


def test_huge_sparse_files_do_not_overflow(usage):
    for _ in range(10):
        usage.add_change("/data", UsageChange(MAX_BYTES - 1))

    assert usage.load_usage()["/data"].used_bytes == MAX_BYTES
