"""The encoding of a stored record: a CRC-32, which SQLite's pages lack, followed by msgpack."""

import zlib
from typing import TypeVar

import msgspec

from gftpd.runtime.log import log
from gftpd.runtime.serialization import pack_with_surrogates, unpack_with_surrogates
from gftpd.state.database import Database

T = TypeVar("T")

_CRC_BYTES = 4


def encode_record(record: object) -> bytes:
    """Return the value of a `record` column. Strings in `record` need not be valid UTF-8."""
    try:
        body = msgspec.msgpack.encode(record)
    except UnicodeEncodeError:
        body = pack_with_surrogates(record)
    return _compute_crc(body) + body


def decode_record(blob: object, record_type: type[T]) -> T | None:
    """Return the record that `encode_record` turned into `blob`, or None if `blob` is damaged."""
    if not isinstance(blob, bytes) or _compute_crc(blob[_CRC_BYTES:]) != blob[:_CRC_BYTES]:
        return None
    record: T = unpack_with_surrogates(blob[_CRC_BYTES:], record_type)
    return record


def select_records(
    database: Database, table: str, record_type: type[T], condition: str, *parameters: object
) -> dict[str, T]:
    """Return the column `record` of the rows that match `condition`, by `id`. A damaged row is deleted."""
    records = {}
    for key, blob in database.execute(f"SELECT id, record FROM {table} WHERE {condition}", parameters):
        if (record := decode_record(blob, record_type)) is not None:
            records[key] = record
        else:
            log("state", error=f"deleting the damaged record {key} from the table {table}")
            database.execute(f"DELETE FROM {table} WHERE id = ?", (key,))
    return records


def _compute_crc(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CRC_BYTES)
