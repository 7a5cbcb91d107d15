"""The state of a control connection: login, options, working directory and running commands."""

import errno
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec import Struct

from gftpd.auth.gsi.context import SecurityContext
from gftpd.auth.namespace import Namespace, normalize_path
from gftpd.auth.tokens.scopes import Authorization
from gftpd.config.exports import Export
from gftpd.dsi import Failure
from gftpd.frontend.client_session import ClientSession
from gftpd.frontend.context import EndpointContext
from gftpd.frontend.gridftp.channels import DataChannels, Stripe
from gftpd.frontend.gridftp.control import ControlConnection
from gftpd.frontend.gridftp.reply_queue import ReplyQueue, ReplySlot
from gftpd.frontend.nodes.connection import NodeCall
from gftpd.frontend.transfer import Transfer
from gftpd.ipc.messages import (
    CallResult,
    ChannelParameters,
    ProtectionParameters,
    Query,
    ReceiveFile,
    SendFile,
    TransferInfo,
)
from gftpd.wire.control_codec import Reply
from gftpd.wire.listing_format import DEFAULT_FACTS
from gftpd.wire.ranges import ByteRange


class CommandError(Exception):
    """An invalid or out-of-sequence command, as opposed to an operation that failed."""

    def __init__(self, code: int, text: str) -> None:
        self.reply = Reply(code, text)


class NodeQuery(Struct):
    """A handler's result if its reply needs one query. It costs less than a coroutine."""

    query: Query
    create_reply: Callable[[CallResult], Reply | Awaitable[Reply]]


@dataclass(slots=True)
class SessionOptions:
    is_ascii: bool = True
    is_mode_e: bool = False
    stream_count: int = 1
    stripe_block_size: int | None = None
    buffer_size: int = 0
    is_data_authenticated: bool = False
    data_subject: str | None = None
    data_credential: bytes | None = None
    is_data_encrypted: bool = False
    is_passive_delayed: bool = False
    facts: tuple[str, ...] = DEFAULT_FACTS
    performance_marker_interval: float | None = None
    restart_marker_interval: float | None = None
    download_marker_interval: float | None = None
    checksum_marker_interval: float | None = None
    task_id: str | None = None

    def get_protection_parameters(self) -> ProtectionParameters | None:
        if not self.is_data_authenticated:
            if self.is_data_encrypted:
                raise Failure("PROT S and P need DCAU A or S", errno.ENOTCONN)
            return None
        return ProtectionParameters(self.is_data_encrypted, self.data_subject, self.data_credential)


class PendingTransferOptions(Struct, frozen=True):
    """The values that ALLO, REST and SCKS have set for the next transfer."""

    size: int | None = None
    restart_ranges: tuple[ByteRange, ...] = ()
    checksum: tuple[str, str] | None = None


NO_PENDING_OPTIONS = PendingTransferOptions()


class TransferTemplate(Struct):
    """The checked values of the last RETR or STOR on a MODE E channel, which the next one reuses."""

    namespace: Namespace
    """Replaced by a reload."""
    stripes: list[Stripe]
    """Replaced when the data channel is closed."""
    export: Export
    path_prefix: str
    """The paths that start with it belong to `export`."""
    info: TransferInfo
    request: SendFile | ReceiveFile
    channels: tuple[ChannelParameters, ChannelParameters]
    """For a transfer that is not pipelined, and for one that is."""
    skip_count: int = 0
    """How many further transfers are not tried as a batch of small files."""
    next_skip_count: int = 1
    """Doubles with each consecutive batch of which the node transfers no file."""


class ControlSession:
    slot: ReplySlot
    """The slot of the last `async` handler to start, which must read it before its first `await`."""
    channels: DataChannels

    def __init__(self, endpoint: EndpointContext, connection: ControlConnection, replies: ReplyQueue) -> None:
        self.endpoint, self.connection, self.replies = endpoint, connection, replies
        self.security: SecurityContext | None = None
        self.expects_adat = False
        self.user_name: str | None = None
        self.authenticated_client: ClientSession | None = None
        self.authorization: Authorization | None = None
        """The login's credential, which is revalidated periodically. None for an anonymous session."""
        self.directory = "/"
        self.options = SessionOptions()
        self.pending_options = NO_PENDING_OPTIONS
        self.transfer_template: TransferTemplate | None = None
        self.rename_from: str | None = None
        self.link_target: str | None = None
        self.transfers: set[Transfer] = set()
        self.query: NodeCall | None = None
        """The running CKSM, MLSC or STAT, which ABOR can cancel."""
        self.has_pipelined = False
        """True once the client has requested a transfer while another was running."""
        self.has_quit = False

    @property
    def client(self) -> ClientSession:
        assert self.authenticated_client
        return self.authenticated_client

    def resolve_path(self, path: str) -> str:
        """Return `path` as a normalized absolute path. "~" is the root for every user."""
        return normalize_path(path[1:] or "/" if path[:2] in ("~", "~/") else path, self.directory)

    def take_new_protection(self) -> SecurityContext | None:
        is_new = self.security and self.security.is_established and self.connection.is_open
        return self.security if is_new and self.connection.protection is None else None

    def cancel_all(self, cause: Failure) -> None:
        for transfer in list(self.transfers):
            transfer.cancel(cause)
        if self.query:
            self.query.cancel(cause)

    def close(self) -> None:
        self.cancel_all(Failure("the control connection was closed", errno.ECANCELED))
        self.security = None
        if self.authenticated_client and not self.authenticated_client.is_closed:
            self.channels.close()
            self.authenticated_client.close()
