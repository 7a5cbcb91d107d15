"""Describes the probe's results for `gftpd check`."""

from contextlib import suppress

from dsi_plugins.s3.names import NAME_CLASSES
from dsi_plugins.s3.store import ObjectStore
from gftpd.dsi import Capability

_HEAD_CHECK_FALLBACK = "HeadObject checks the name under gftpd's path lock"
_UNTESTED_REASON = "the test could leave an object behind in this bucket"


def report_capabilities(store: ObjectStore, writable: bool) -> list[Capability]:
    """Run every test, or only those that write nothing unless `writable`."""
    report = [
        _build_capability(
            "GetObject If-Match",
            _test_conditional_get(store),
            "ETags are compared instead",
            "the export has no object to test with",
        )
    ]
    if not writable:
        return [*report, Capability("uploads, renames and deletes", None, "the export is read-only")]
    result, publisher = store.probe.get_capabilities(), store.publisher
    can_upload_parts = publisher.can_upload_parts()
    put_fallback = "every upload is a multipart upload" if can_upload_parts else "uploads are rejected"
    part_fallback = "ETags or TLS detect corruption" if can_upload_parts else "multipart uploads are rejected"
    copy_fallback = "renames use UploadPartCopy" if result.has_part_copy else "renames are rejected"
    has_unequal_parts = can_upload_parts and store.probe.accepts_unequal_parts()
    rows = [
        ("multipart uploads", result.has_multipart, "uploads that exceed one PutObject are rejected"),
        (
            "PutObject checksum",
            bool(result.put_checksum),
            "TLS detects corruption" if publisher.can_put() else put_fallback,
        ),
        ("UploadPart checksum", bool(result.part_checksum), part_fallback),
        ("failed PutObject keeps the old object", result.has_atomic_put, put_fallback),
        (
            "unequal part sizes",
            has_unequal_parts if store.scratch.can_delete_objects() else None,
            "an upload of unannounced size is limited to 78 GiB",
        ),
        ("object tags", result.has_tags, "every checksum request reads the object"),
        ("PutObject If-None-Match", result.has_conditional_put, _HEAD_CHECK_FALLBACK),
        ("CompleteMultipartUpload If-None-Match", result.has_conditional_complete, _HEAD_CHECK_FALLBACK),
        (
            "CopyObject If-None-Match",
            result.has_conditional_copy,
            "such renames use UploadPartCopy" if result.has_part_copy else _HEAD_CHECK_FALLBACK,
        ),
        (
            "DeleteObject If-Match",
            result.has_conditional_delete,
            "HeadObject checks the ETag under gftpd's path lock",
        ),
        ("CopyObject", result.has_copy, copy_fallback),
        (
            "UploadPartCopy",
            result.has_part_copy,
            "renames use CopyObject" if result.has_copy else copy_fallback,
        ),
        ("directory markers", result.has_directory_markers, "an empty directory holds .gftpd-directory"),
        ("listings omit empty prefixes", result.has_exact_prefixes, "each listed prefix is checked for keys"),
        ("case-sensitive names", result.is_case_sensitive, "a name that differs only in case is rejected"),
        *(
            (f"names with {name_class}", store.names.is_preserved(name_class), "such names are rejected")
            for name_class in NAME_CLASSES
        ),
    ]
    return report + [_build_capability(*row, _UNTESTED_REASON) for row in rows]


def _build_capability(
    name: str, is_supported: bool | None, fallback: str, untested_reason: str
) -> Capability:
    return Capability(name, is_supported, {True: "", False: fallback, None: untested_reason}[is_supported])


def _test_conditional_get(store: ObjectStore) -> bool | None:
    """Test If-Match on an existing object, or return None if the first page of keys has only empty ones."""
    page = next(store.bucket.list_pages(store.bucket.root_prefix, MaxKeys=100))
    for item in page.get("Contents", ()):
        if item["Size"]:
            with suppress(OSError):  # it may be archived, or deleted meanwhile
                return store.probe.has_conditional_get(item["Key"])
    return None
