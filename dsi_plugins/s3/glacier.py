"""Maps the archive storage classes and RestoreObject to the DSI's tape operations.

S3 can neither cancel a restore nor delete a restored copy, which expires by itself.
"""

import math
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from dsi_plugins.s3.bucket import Bucket, Response
from dsi_plugins.s3.checksums import compute_md5_etag
from dsi_plugins.s3.errors import RestoreInProgressError
from dsi_plugins.s3.tags import ADLER32_TAG_NAME
from gftpd.dsi import Bytes, Locality, get_cancellation, map_paths

Result = TypeVar("Result")

ARCHIVE_STORAGE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")
"""GLACIER_IR is not one of them: its objects are readable at once."""
_DAY_SECONDS = 86_400
_MAX_CONCURRENT_REQUESTS = 8


def get_object_locality(metadata: Response) -> Locality:
    """Return the locality of the object whose HeadObject response is `metadata`."""
    if not metadata["ContentLength"]:
        return Locality.EMPTY
    if "ArchiveStatus" in metadata:  # an archive tier of INTELLIGENT_TIERING, which a restore leaves
        return Locality.TAPE
    if metadata.get("StorageClass") not in ARCHIVE_STORAGE_CLASSES:
        return Locality.DISK
    return (
        Locality.DISK_AND_TAPE if 'ongoing-request="false"' in metadata.get("Restore", "") else Locality.TAPE
    )


def restore_object(bucket: Bucket, key: str, metadata: Response, pin_seconds: float, tier: str) -> bool:
    """Start a restore, or extend a restored copy to `pin_seconds`. Return True if the object is readable."""
    locality, restore_status = get_object_locality(metadata), metadata.get("Restore", "")
    if locality is Locality.TAPE:
        needs_request = 'ongoing-request="true"' not in restore_status
    else:
        needs_request = locality is Locality.DISK_AND_TAPE and _expires_within(restore_status, pin_seconds)
    if needs_request:
        request: dict[str, Any] = {"GlacierJobParameters": {"Tier": tier}}
        if "ArchiveStatus" not in metadata:  # S3 rejects Days for INTELLIGENT_TIERING
            request = {"Days": max(math.ceil(pin_seconds / _DAY_SECONDS), 1)} | request
        with suppress(RestoreInProgressError):
            bucket.send_request("restore_object", Key=key, RestoreRequest=request)
    return locality is not Locality.TAPE


def build_checksum_metadata(data: Bytes, adler32: str) -> dict[str, str]:
    """Return object metadata with `adler32`, since not every store returns the tags of an offline object.

    It is bound to the ETag that `data` gets from PutObject, and to that from a multipart upload of one part.
    """
    etag = compute_md5_etag(data).strip('"')
    one_part_etag = compute_md5_etag(bytes.fromhex(etag)).strip('"') + "-1"
    return {ADLER32_TAG_NAME: f"{adler32}:{etag}:{one_part_etag}"}


def parse_checksum_metadata(user_metadata: dict[str, str], etag: str) -> str | None:
    """Return the Adler-32 from `build_checksum_metadata` if it describes the object with `etag`."""
    adler32, *etags = user_metadata.get(ADLER32_TAG_NAME, "").split(":")
    return adler32 if etag and etag.strip('"') in etags and re.fullmatch("[0-9a-f]{8}", adler32) else None


def map_paths_concurrently(function: Callable[[str], Result], paths: Sequence[str]) -> list[Result | OSError]:
    """As `map_paths`, with several requests in flight, since S3 has no batch form of them."""
    if len(paths) < 2:
        return map_paths(function, paths)
    cancellation = get_cancellation()

    def run_unless_cancelled(path: str) -> Result:
        cancellation.raise_if_cancelled()
        return function(path)

    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS, "s3-glacier") as pool:
        return list(pool.map(lambda path: map_paths(run_unless_cancelled, [path])[0], paths))


def _expires_within(restore_status: str, seconds: float) -> bool:
    if match := re.search('expiry-date="([^"]*)"', restore_status):
        with suppress(ValueError, OverflowError):
            return parsedate_to_datetime(match[1]).timestamp() < time.time() + seconds
    return True
