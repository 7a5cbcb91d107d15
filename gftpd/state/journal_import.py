"""Imports the format 1 journals `state_dir/stages` and `state_dir/outbox` into the state store.

A journal is a directory of numbered segments. A segment is a sequence of msgpack values: `{"format": 1}`,
then `[key, record]` for each change, where a nil record deletes the key.
"""

import hashlib
import io
import re
import shutil
from pathlib import Path
from typing import TypeVar

import msgpack
import msgspec

from gftpd.runtime.log import log
from gftpd.state.database import UnknownFormatError
from gftpd.state.records import FileEvent, UploadRecord
from gftpd.state.store import StateStore

T = TypeVar("T", UploadRecord, FileEvent)

_UPLOADS, _EVENTS = "stages", "outbox"
_MAX_TIME = 2**33
_HEADER_PREFIX = msgpack.packb({"format": 1})[:-1]
_ENTRY_START = re.compile(rb"\x92(?:\xbf\.gftpd-|\xb8)[0-9a-f]{24}")
"""An array of two whose first element is a key. It locates the entry after a damaged one."""


def import_new_segments(state_dir: Path, store: StateStore) -> None:
    """Import the journal segments that `store` has not imported yet.

    A crash before `remove_journals` leaves imported segments, and a downgrade writes new ones.
    """
    for record in _read_journal(state_dir / _UPLOADS, UploadRecord, store).values():
        store.save_upload(record)
    for key, event in _read_journal(state_dir / _EVENTS, FileEvent, store).items():
        store.save_events({key: event})


def remove_journals(state_dir: Path) -> None:
    """Remove the journals. Call it once their import is durable."""
    for name in (_UPLOADS, _EVENTS):
        shutil.rmtree(state_dir / name, ignore_errors=True)


def _read_journal(directory: Path, record_type: type[T], store: StateStore) -> dict[str, T]:
    records: dict[str, T] = {}
    segments = [path for path in directory.glob("*") if path.name.isdecimal()]
    for segment in sorted(segments, key=lambda path: int(path.name)):
        content = segment.read_bytes()
        if store.mark_segment_imported(hashlib.sha256(content).hexdigest()):
            _replay_segment(segment, content, record_type, records)
    return records


def _replay_segment(segment: Path, content: bytes, record_type: type[T], records: dict[str, T]) -> None:
    offset = 0
    if content.startswith(_HEADER_PREFIX) and len(content) > len(_HEADER_PREFIX):
        version, offset = content[len(_HEADER_PREFIX)], len(_HEADER_PREFIX) + 1
        if version != 1:
            name = f"{segment.parent.name}/{segment.name}"
            raise UnknownFormatError(f"the journal {name} has format {version}, which is not supported")
    stream = io.BytesIO(content)
    while offset < len(content):
        stream.seek(offset)
        unpacker = msgpack.Unpacker(stream, read_size=4096, unicode_errors="surrogateescape")
        try:
            if not _ENTRY_START.match(content, offset):
                raise ValueError("no entry starts here")
            key, fields = unpacker.unpack()
            if fields is None:
                records.pop(key, None)
            else:
                record = msgspec.convert(fields, record_type, builtin_types=(bytes,))
                _check_record(key, record)
                records[key] = record
            next_offset = offset + unpacker.tell()
        except (ValueError, TypeError, msgpack.UnpackException, msgspec.ValidationError) as error:
            log("state", file=str(segment), error=f"skipping a damaged record at byte {offset}: {error!r}")
            next_offset = len(content)
        # A damaged length field can also make a valid-looking record extend over the next entries.
        next_entry = _ENTRY_START.search(content, offset + 1, next_offset + 40)
        offset = min(next_entry.start(), next_offset) if next_entry else next_offset


def _check_record(key: str, record: UploadRecord | FileEvent) -> None:
    """Raise ValueError for damage that would fail the whole import, or the delivery of later events."""
    if isinstance(record, UploadRecord) and record.id != key:
        raise ValueError("the record's name differs from its key")
    timestamp = record.modified_time if isinstance(record, UploadRecord) else record.time
    if not 0 <= timestamp < _MAX_TIME:
        raise ValueError(f"the time {timestamp} is out of range")
