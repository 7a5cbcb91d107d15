"""The message format of a file event, and the interface of its destination."""

import json
import os
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple, Protocol
from urllib.parse import quote

import msgspec

from gftpd.config.exports import Export
from gftpd.runtime.formatting import escape_unprintable
from gftpd.state.records import FileEvent

_PLAIN_PATH = re.compile(r"[A-Za-z0-9_.~/-]*")
"""A path that is the same in a URL and as printable text."""


class EventMessage(NamedTuple):
    key: bytes
    body: bytes


class DeliveryResult(NamedTuple):
    delivered_count: int
    """The number of leading messages that the destination accepted."""
    error: str | None = None


class Destination(Protocol):
    def deliver_messages(self, messages: Sequence[EventMessage]) -> DeliveryResult:
        """Send `messages` in order. It blocks for a bounded time."""


def build_messages(events: Sequence[FileEvent], export: Export, base_url: str) -> list[EventMessage]:
    """Serialize `events`. The envelope and the first five payload keys are those of Rucio's transfer-done."""
    export_name, base_url, escape_name, messages = (
        export.name,
        base_url.rstrip("/"),
        cache(escape_unprintable),
        [],
    )
    for event in events:
        key, path, url_path = os.fsencode(event.path), event.path, event.path
        name = path.removeprefix(export.path).lstrip("/")
        if not _PLAIN_PATH.fullmatch(path):
            name, path, url_path = escape_unprintable(name), escape_unprintable(path), quote(key)
        timestamp = datetime.fromtimestamp(event.time, UTC).isoformat(" ", "microseconds")
        document = {
            "id": event.id,
            "event_type": "transfer-done",
            "created_at": timestamp.removesuffix("+00:00"),
            "payload": {
                "dst-rse": export_name,
                "name": name,
                "dst-url": base_url + url_path,
                "bytes": event.size,
                "checksum-adler": event.adler32,
                "export": export.path,
                "path": path,
                "user": escape_name(event.owner.user),
                "subject": escape_name(event.owner.subject),
            },
        }
        body = msgspec.json.encode(document)  # it is faster than `json`, but cannot escape non-ASCII text
        messages.append(EventMessage(key, body if body.isascii() else json.dumps(document).encode()))
    return messages
