"""An authenticated request, and the storage operations that handlers run on behalf of its principal."""

import re
import time
from collections.abc import Callable
from functools import partial
from http import HTTPStatus as Status
from urllib.parse import unquote_to_bytes

from msgspec import Struct

from gftpd.auth.namespace import Namespace, is_normalized_path, normalize_path
from gftpd.auth.tokens.scopes import Activity
from gftpd.dsi import Command, Direction, Entry, Source
from gftpd.ipc.messages import TransferInfo
from gftpd.ipc.rpc_job import RpcJob
from gftpd.net.fireflies import FlowLabel, mark_flow, parse_scitag
from gftpd.runtime.job import POLL_SECONDS, Job
from gftpd.storage.checksums import compute_checksum
from gftpd.storage.commands import run_command
from gftpd.storage.preconditions import Precondition
from gftpd.storage.session import StorageSession
from gftpd.webdav.authentication import Principal
from gftpd.webdav.conditions import check_conditions, has_conditions, quote_text
from gftpd.webdav.context import HttpsContext
from gftpd.webdav.exchange import Exchange, HttpError
from gftpd.webdav.framing import Headers

_MAX_CLIENT_INFO_LENGTH = 200
_needs_no_decoding = re.compile(r"[!\"$&-~]*").fullmatch


def decode_path(encoded_path: str) -> str:
    """Percent-decode and then normalise a path, so that encoded dots and slashes get no special meaning."""
    if _needs_no_decoding(encoded_path) and is_normalized_path(encoded_path):
        return encoded_path
    if not encoded_path.startswith("/") or "#" in encoded_path:
        raise HttpError(Status.BAD_REQUEST, "expected an absolute path without a fragment")
    return normalize_path(unquote_to_bytes(encoded_path.encode("latin-1")).decode(errors="surrogateescape"))


def encode_href(path: str, is_dir: bool = False) -> str:
    """Percent-encode `path`. A directory gets a trailing slash."""
    return quote_text(path.rstrip("/") + "/" * is_dir)


class Request(Struct):
    context: HttpsContext
    exchange: Exchange
    path: str
    document: bytes
    """The request body. Empty for PUT, whose handler streams it."""
    principal: Principal
    storage: StorageSession
    job: RpcJob
    _next_client_check_time: float | None = None

    @property
    def headers(self) -> Headers:
        return self.exchange.headers

    @property
    def client(self) -> str:
        return self.exchange.connection.peer.host

    def is_allowed(self, activity: Activity, path: str) -> bool:
        return self.principal.is_unrestricted or self.principal.authorization.allows_activity(activity, path)

    def require_activity(self, activity: Activity, path: str) -> None:
        """Raise unless the credential allows `activity` on `path`. `storage` checks the export's grants."""
        if not self.principal.is_unrestricted:
            self.principal.authorize_activity(activity, path)

    def parse_flag(self, name: str, values: dict[str, bool], default: bool) -> bool:
        """Return the entry of `values` that header `name` selects, or `default` if the header is absent."""
        value = self.headers.get(name.lower())
        if value is not None and value.lower() not in values:
            raise HttpError(Status.BAD_REQUEST, f"{name} must be {' or '.join(values)}")
        return default if value is None else values[value.lower()]

    def parse_overwrite(self, default: bool = True) -> bool:
        return self.parse_flag("Overwrite", {"t": True, "f": False}, default)

    def stat(self, path: str) -> Entry:
        return self.storage.stat(path, self.job)

    def find_entry(self, path: str) -> Entry | None:
        return self.storage.find_entry(path, self.job)

    def poll_client(self) -> None:
        """Raise if the client has disconnected. Call it often: it polls only every POLL_SECONDS."""
        now = time.monotonic()
        if self._next_client_check_time is None:
            self._next_client_check_time = now + POLL_SECONDS
        elif now > self._next_client_check_time:
            self._next_client_check_time = now + POLL_SECONDS
            self.exchange.check_client_connected()

    def compute_checksum(self, source: Source, algorithm: str, job: Job) -> str:
        """Return the checksum of `source`. The bytes read keep `job` active, but are not counted in it."""

        def check_cancelled() -> None:
            job.record_activity_or_raise()
            self.poll_client()

        checksum_job = Job()
        checksum_job.on_progress = check_cancelled
        return compute_checksum(source, algorithm, checksum_job)

    def run_command(self, command: Command, precondition: Precondition | None = None) -> None:
        run_command(self.storage, command, self.job, precondition)

    def get_precondition(self) -> Precondition | None:
        """Return the check of the conditional headers, or None if the request has none."""
        return (
            partial(check_conditions, self.exchange.method, self.headers)
            if has_conditions(self.headers)
            else None
        )

    def run_transfer(
        self,
        direction: Direction,
        path: str,
        work: Callable[[], str | None],
        stream_count: int = 1,
        remote: str | None = None,
    ) -> None:
        """Run `work` as a transfer that is admitted, rate-limited and logged. It may return an Adler-32."""
        describe = partial(self.describe_transfer, direction, path, time.time(), stream_count, remote)
        if self.context.storage.fireflies and remote is None and describe().export_path:
            mark_flow(self.exchange.connection, self.get_flow_label(direction))
        self.context.reporter.run_transfer(self.job, describe, work, self.exchange.check_client_connected)

    def get_flow_label(self, direction: Direction) -> FlowLabel | None:
        scitag = parse_scitag(self.headers.get("scitag") or self.headers.get("transferheaderscitag", ""))
        return self.context.storage.get_flow_label(self.path, direction is Direction.SEND, scitag)

    def describe_transfer(
        self, direction: Direction, path: str, start_time: float, stream_count: int, remote: str | None
    ) -> TransferInfo:
        storage, exchange = self.storage, self.exchange
        authorize = Namespace.authorize_read if direction is Direction.SEND else Namespace.authorize_write
        return TransferInfo(
            storage.identity,
            exchange.connection.peer.host,
            direction,
            exchange.method,
            path,
            storage.find_granted_export(path, authorize),
            start_time,
            stream_count,
            remote,
            exchange.headers.get("clientinfo", "")[:_MAX_CLIENT_INFO_LENGTH] or None,
        )
