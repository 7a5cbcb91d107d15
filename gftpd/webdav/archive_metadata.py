"""The `ArchiveMetadata` header, in which FTS passes hints for a tape system as base64 JSON."""

from base64 import b64decode

import msgspec

from gftpd.dsi import Invalid
from gftpd.webdav.framing import Headers

ARCHIVE_METADATA_HEADERS = frozenset({"archivemetadata", "transfermetadata"})
"""gfal2 used the second name before release 2.23."""
MAX_METADATA_BYTES = 2048
_MAX_CONTAINER_COUNT = 100


def parse_archive_metadata(headers: Headers) -> str | None:
    """Return the JSON text of the header, or None if it is empty. Raise `Invalid` if it is malformed."""
    if not (value := headers.get("archivemetadata") or headers.get("transfermetadata")):
        return None
    try:
        document = b64decode(value + "=" * (-len(value) % 4), validate=True)
        if len(document) > MAX_METADATA_BYTES:
            raise Invalid(f"ArchiveMetadata has {len(document)} bytes, and the limit is {MAX_METADATA_BYTES}")
        text = document.decode("utf-8-sig")
        if text.count("[") + text.count("{") > _MAX_CONTAINER_COUNT:
            raise Invalid(f"ArchiveMetadata has more than {_MAX_CONTAINER_COUNT} arrays and objects")
        msgspec.json.decode(text)  # `json` accepts NaN, on which a site command could fail its whole batch
    except (ValueError, msgspec.DecodeError):
        raise Invalid("ArchiveMetadata must be base64-encoded JSON in UTF-8") from None
    return text
