"""Every message that may pass between the front end and a node.

A request opens a call. Reports may follow, and exactly one `CallResult` or `CallError` ends it. The
front end numbers its calls from 1 upwards. A node numbers its own from -1 downwards, and each is answered
by one `FrontEndResponse`. A message that belongs to no call has the number 0.
"""

from enum import StrEnum

from msgspec import Struct, field

from gftpd.auth.bans import BanList
from gftpd.auth.gridmap import AccountRules
from gftpd.auth.tokens.scopes import Authorization
from gftpd.config.endpoint import LimitsSection, StagingSection
from gftpd.config.exports import Export
from gftpd.config.https import HttpsSection
from gftpd.config.scitags import SciTagsSection
from gftpd.dsi import Command, Direction, Entry, Identity, SiteCommand, Space
from gftpd.runtime.log import LogRecord
from gftpd.state.records import FileEvent, UploadRecord
from gftpd.state.tape_records import StageRequest
from gftpd.state.usage import UsageChange
from gftpd.wire.addresses import Address
from gftpd.wire.extents import Extent
from gftpd.wire.ranges import ByteRange

VERSION = 3


class _Value(Struct, frozen=True, array_like=True, gc=False):
    pass


class _Message(_Value, frozen=True, tag=True):
    pass


# Values within messages


class ProtectionParameters(_Value, frozen=True):
    """The DCAU, DCSC and PROT settings of data connections."""

    encrypted: bool = False
    subject: str | None = None
    """The subject that the peer must have, if not the session's own."""
    credential: bytes | None = None
    """Replaces the session's delegated credential. Its further certificates are trusted."""


class ChannelParameters(_Value, frozen=True):
    """How a transfer uses its session's data channel."""

    is_mode_e: bool = True
    protection: ProtectionParameters | None = None
    stream_count: int = 1
    buffer_size: int = 0
    is_ascii: bool = False
    is_pipelined: bool = False
    """True if the transfer was requested before the result of the previous one was known."""


class StripeLayout(_Value, frozen=True):
    """One stripe's part of a download."""

    index: int = 0
    count: int = 1
    block_size: int | None = None
    """0 for one contiguous part per stripe; None to let the source choose."""


class ListFormat(StrEnum):
    NAMES = "names"
    LONG = "long"
    FACTS = "facts"


class Listing(_Value, frozen=True):
    path: str
    format: ListFormat
    facts: tuple[str, ...] = ()
    is_recursive: bool = False


class WriteMode(StrEnum):
    STAGE = "stage"
    EXTEND = "extend"
    """Copy the published file to a staging file, and continue at its end. No client requests this mode."""
    PATCH = "patch"
    APPEND = "append"


class UploadRequest(_Value, frozen=True):
    """An upload as its client requested it."""

    path: str
    size: int | None = None
    mode: WriteMode = WriteMode.STAGE
    checksum: tuple[str, str] | None = None
    """The algorithm and its expected value in lower-case hex."""
    replace: bool = True
    checkpoint_interval: float | None = None
    """None if the protocol cannot resume an upload."""
    sends_markers: bool = False
    is_stream_mode: bool = False
    """True if the data ends when its connection closes, so that a crash looks like the end of file."""
    offset: int = 0
    """The offset of ESTO, which is added to the offset of every block."""
    restart_ranges: tuple[ByteRange, ...] = ()
    """The ranges of REST, relative to `offset`."""
    archive_metadata: str | None = None

    @property
    def restart_offset(self) -> int:
        """The end of `restart_ranges`, where a stream starts."""
        return self.restart_ranges[-1][1] if self.restart_ranges else 0


class UploadParameters(_Value, frozen=True):
    """What the restart rules decided for an upload: where its bytes go, and when it is complete."""

    request: UploadRequest
    mode: WriteMode
    expected_end: int | None
    """The file offset that this request's data must reach."""
    file_size: int | None = None
    """The size that was announced when the staging file was created."""
    durable_extents: tuple[Extent, ...] = ()
    """The extents that earlier attempts stored."""
    is_partial: bool = False
    """True for an ESTO into a staging file, which is retained if it is still incomplete afterwards."""


class RelayTarget(_Value, frozen=True):
    """Where a secondary stripe sends its blocks if it cannot write to the staging file."""

    address: Address
    protection: ProtectionParameters


class StripeTarget(_Value, frozen=True):
    """Where the secondary stripes of an upload write: to a staging file, or each to one of `relays`."""

    parameters: UploadParameters
    stage: str = ""
    resume_token: str | None = None
    relays: tuple[RelayTarget, ...] = ()


class HttpsMode(StrEnum):
    SERVING = "serving"
    NO_KEEP_ALIVE = "no keep-alive"
    """Accept connections, but close each after its next response."""
    NOT_LISTENING = "not listening"
    """In addition, close the port and the idle connections."""


class FileResult(_Value, frozen=True):
    """The outcome for one file of a tape operation."""

    is_online: bool
    errno: int = 0
    message: str = ""


class TransferInfo(_Value, frozen=True):
    """Describes a transfer for admission, the status page and the logs."""

    identity: Identity
    client_host: str
    direction: Direction
    verb: str
    path: str
    export_path: str
    """Empty for a listing, and if access was denied."""
    start_time: float
    stream_count: int = 1
    remote: str | None = None
    """The other end of an HTTP copy."""
    client_info: str | None = None
    task: str | None = None
    buffer_size: int = 0
    data_peer: str | None = None
    """The other end of the data connections, if not `client_host`."""


TransferredFile = tuple[str, int, str | None, float]
"""The path, the byte count, the Adler-32 of an upload, and the duration in seconds."""


class AuditRecord(LogRecord):
    """The log record of a change to the namespace or to metadata. docs/audit.md describes its fields."""

    result: str
    operation: str
    path: str
    protocol: str
    client: str
    user: str
    subject: str = ""
    groups: tuple[str, ...] = ()
    token_id: str | None = None
    grant: str | None = None
    export: str = ""
    target: str | None = None
    value: str | None = None
    errno: str | None = None
    error: str | None = None


class ExportTotals(_Value, frozen=True):
    used_bytes: int = 0
    reserved_bytes: int = 0
    """For the running uploads of all other nodes and endpoints."""
    storage_free_bytes: int | None = None
    is_known: bool = False
    """False until the export has been scanned. `used_bytes` then has only the changes that gftpd made."""


# From the front end to a node as a whole


class Heartbeat(_Message, frozen=True):
    """Sent in both directions."""


class Configure(_Message, frozen=True):
    exports: tuple[Export, ...]
    limits: LimitsSection
    staging: StagingSection
    storage_ids: dict[str, str]
    """The known result of `DSI.get_storage_id`, by export path."""
    per_user: bool
    is_dry_run: bool = False
    """Only check that the node can load the exports, and reach the storage of the new ones."""
    scitags: SciTagsSection | None = None
    has_other_hosts: bool = False
    """True if the endpoint accepts remote nodes, or is in a cluster."""


class ProbeExport(_Message, frozen=True):
    """Check that the export's storage is reachable. The result's text is its storage id, if it has one."""

    path: str


class CheckWritable(_Message, frozen=True):
    """Fail if the export's storage rejects writes."""

    path: str


class GetStorageSpace(_Message, frozen=True):
    path: str


class CountUsedBytes(_Message, frozen=True):
    """Sum the sizes of the export's files. The result has no `space` if there are too many."""

    path: str


class CollectUsage(_Message, frozen=True):
    """Send any pending `UsageReport` before the result."""


class UsageTotals(_Message, frozen=True):
    report_number: int
    """The node's last report that `exports` includes."""
    node_count: int
    """An estimate for all endpoints together."""
    exports: dict[str, ExportTotals]


class GetExportFingerprints(_Message, frozen=True):
    """Describe the root of each export, to determine whether two nodes see the same storage."""


class StartHttps(_Message, frozen=True):
    """Serve HTTPS, or continue to serve it with these settings."""

    settings: HttpsSection
    macaroon_secret: bytes
    allow_local_peers: bool
    needs_admission: bool
    credential: bytes | None
    """The host credential, for a local node."""
    mode: HttpsMode = HttpsMode.SERVING
    load_balancers: tuple[str, ...] = ()


class WaitForHttpsDrain(_Message, frozen=True):
    """The call ends when the node has no HTTPS client, or its mode is no longer NOT_LISTENING."""


class UpdateInterruptedPaths(_Message, frozen=True):
    """Replicates the paths with interrupted uploads, so that a change to any other needs no request."""

    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()


class AttachLockTable(_Message, frozen=True):
    """Carries the descriptor of the `LockTable`, for a local node outside a cluster."""


class SetFullOutboxes(_Message, frozen=True):
    export_paths: frozenset[str]


class SetTokenRules(_Message, frozen=True):
    """Replicates what a node needs to ban and to map a JWT. It precedes `StartHttps`."""

    bans: BanList = BanList()
    accounts: AccountRules = field(default_factory=AccountRules)


class FrontEndResponse(_Message, frozen=True):
    errno: int = 0
    """Non-zero if the request failed."""
    message: str = ""
    records: tuple[UploadRecord, ...] = ()
    authorization: Authorization | None = None
    lease_seconds: float | None = None
    """Only in a cluster. For a request that takes or renews a lock, how long the lock stays valid: 0 for a
    shared lock that does not exclude other endpoints. For `FindUploads`, how long it can take to learn that
    another endpoint, which is running one of `records`, is dead."""
    stage_request: StageRequest | None = None


# From the front end to a session, which runs its requests in order


class OpenSession(_Message, frozen=True):
    identity: Identity
    client_host: str = ""


class AttachSocket(_Message, frozen=True):
    """Carries the descriptor of a socket that is the session's own, for its requests and their results."""


class CloseSession(_Message, frozen=True):
    pass


class Connect(_Message, frozen=True):
    """Give the session a data channel that connects to `address` when a transfer needs it."""

    address: Address


class Listen(_Message, frozen=True):
    """Give the session a passive data channel."""

    address: Address
    client_host: str
    accepts_only_client: bool


class OpenConnections(_Message, frozen=True):
    """Connect an active data channel, or accept the pending connections of a passive one. Opens no file."""

    channel: ChannelParameters


class CloseChannel(_Message, frozen=True):
    delay_seconds: float = 0


class Stat(_Message, frozen=True):
    path: str


class RunCommand(_Message, frozen=True):
    command: Command
    is_recursive: bool = False


class RunSiteCommand(_Message, frozen=True):
    command: SiteCommand
    path: str
    arguments: tuple[str, ...]


class Checksum(_Message, frozen=True):
    path: str
    algorithm: str
    offset: int
    length: int | None


class StageFile(_Message, frozen=True):
    """Start recalling a file, and wait up to `timeout` seconds for it."""

    path: str
    timeout: float


class RecallFiles(_Message, frozen=True):
    paths: tuple[str, ...]
    pin_seconds: float


class ReleaseFiles(_Message, frozen=True):
    """Cancel the recalls of `paths`, and end their pins."""

    paths: tuple[str, ...]


class ReadListing(_Message, frozen=True):
    listing: Listing


class SendListing(_Message, frozen=True):
    channel: ChannelParameters
    listing: Listing | None
    """None on a secondary stripe, which sends only its end of file."""


class SendFile(_Message, frozen=True):
    channel: ChannelParameters
    path: str
    offset: int = 0
    length: int | None = None
    restart_ranges: tuple[ByteRange, ...] = ()
    """The ranges that the receiver already has, relative to `offset`."""
    module: tuple[str, str] | None = None
    layout: StripeLayout | None = None
    """None unless the download is striped."""
    version: str | None = None
    """The version that the primary stripe opened."""


class ReceiveFile(_Message, frozen=True):
    """Be the primary stripe of an upload, which alone records and commits it."""

    channel: ChannelParameters
    upload: UploadRequest
    secondary_count: int = 0
    module: tuple[str, str] | None = None
    """The name and arguments of a filter. `upload.size` then describes its input."""


class SendSmallFiles(_Message, frozen=True):
    """Send any number of the leading `paths` on the cached connections."""

    channel: ChannelParameters
    paths: list[str]


class ReceiveSmallFiles(_Message, frozen=True):
    """Store any number of the leading `paths`."""

    channel: ChannelParameters
    paths: list[str]
    size: int | None
    """The announced size of the first file."""


class ReceiveStripe(_Message, frozen=True):
    channel: ChannelParameters
    target: StripeTarget
    secondary_index: int


# From the front end to a running call


class ContinueCall(_Message, frozen=True):
    """Answers `ListingBatch` or `ConfirmClient`."""


class SetRateLimit(_Message, frozen=True):
    bytes_per_second: float | None
    """0 suspends the transfer after its current block."""


class Cancel(_Message, frozen=True):
    errno: int
    message: str


class StripeCheckpoint(_Message, frozen=True):
    """Further extents that a secondary stripe made durable. The front end forwards it to the primary."""

    extents: tuple[Extent, ...]


class StripesEnded(_Message, frozen=True):
    """Tells the primary stripe that all secondary stripes have ended."""


# From a node, within a call of the front end


class TransferStarted(_Message, frozen=True):
    """The file is open. A transfer that never waits for its peer omits this report."""

    version: str | None = None
    stripe_target: StripeTarget | None = None


class FilesTransferred(_Message, frozen=True):
    """The next files of a batch are complete. A later `TransferStarted` concerns the one after them."""

    sizes: list[int]
    checksums: list[str] | None = None


class ProgressReport(_Message, frozen=True):
    bytes_transferred: int
    expected_bytes: int | None = None
    """The bytes that all stripes together have to transfer."""
    peer_host: str | None = None


class RestartMarker(_Message, frozen=True):
    ranges: tuple[ByteRange, ...]


class StripeFailed(_Message, frozen=True):
    """The primary stripe has failed, and ends once the front end has cancelled the secondary stripes."""

    errno: int
    message: str


class ConfirmClient(_Message, frozen=True):
    """Asks whether the control connection is still open, before a stream of unknown size is published."""


class ListingBatch(_Message, frozen=True):
    lines: list[str]


class CallResult(_Message, frozen=True):
    """Each kind of request sets the fields that apply to it."""

    bytes_transferred: int = 0
    adler32: str | None = None
    entry: Entry | None = None
    space: Space | None = None
    text: str = ""
    lines: tuple[str, ...] = ()
    port: int = 0
    file_results: tuple[FileResult, ...] = ()


class CallError(_Message, frozen=True):
    errno: int
    message: str
    bytes_transferred: int = 0
    is_session_lost: bool = False
    """True if the session's thread is blocked in a plugin, so that it runs no further request."""


# From a node, opening a call of its own


class MapIdentity(_Message, frozen=True):
    """Map a verified certificate `chain`, or revalidate an earlier `authorization`.

    The response has an authorization, or a message with the reason why there is none.
    """

    chain: tuple[bytes, ...] = ()
    authorization: Authorization | None = None


class BeginTransfer(_Message, frozen=True):
    """Registers an HTTPS transfer that needs admission or is long-running. Answered on admission."""

    info: TransferInfo
    needs_admission: bool


class SynchronizeUsage(_Message, frozen=True):
    """Answered after `UsageTotals` that include what all nodes have done until now."""


class LockPaths(_Message, frozen=True):
    """Answered when the lock is held. `UnlockPaths` with the same call number releases it."""

    paths: tuple[str, ...]
    is_shared: bool


class RenewLock(_Message, frozen=True):
    """Return the current lease of the exclusive lock that the call `lock_call` took, or fail."""

    lock_call: int


class FindUploads(_Message, frozen=True):
    """Return the records of `path`, or the unfinished ones below it."""

    path: str
    is_directory: bool = False


class SaveUpload(_Message, frozen=True):
    """Save `record`. While its state is RUNNING, it belongs to the sending node.

    With the call number 0, it gets no response, and waits briefly for a transaction that it can share.
    """

    record: UploadRecord
    is_durable: bool = False
    expected_modified_time: float | None = None
    """If set, fail with EBUSY unless the stored record has this `modified_time`."""


class InvalidateUploads(_Message, frozen=True):
    """Invalidate the records of `path` that are not running, and remove their staged data."""

    path: str
    owner: Identity | None = None
    """Restricts the request to the records of this identity."""


class InvalidateUploadsBelow(_Message, frozen=True):
    """Like `InvalidateUploads`, for a directory that was removed, or renamed to `new_directory`."""

    directory: str
    new_directory: str | None


class AddEvents(_Message, frozen=True):
    """Lock `lock_paths` as `LockPaths` does, and then store pending events durably.

    The lock must cover the paths of `events`, unless the node already holds theirs.
    """

    events: list[FileEvent]
    identity: Identity
    """Includes the delegated credential, which a store may require. It is not stored."""
    lock_paths: tuple[str, ...]


class ResolveEvents(_Message, frozen=True):
    """End the call `add_call`, even if it has not been answered, and release its lock.

    The lock lasts until the results are saved, so that the files can still be inspected after a crash. With
    the call number 0, it gets no response, and waits briefly for a transaction that it can share.
    """

    add_call: int
    errnos: list[int]
    """For each event, 0 if its file was published."""
    keeps_lock: bool = False
    """If True, the node releases the lock later, with `UnlockPaths`."""


class AddStageRequest(_Message, frozen=True):
    request: StageRequest
    export_path: str
    """The export of its first pending file, in whose queue it is checked."""


class FindStageRequest(_Message, frozen=True):
    request_id: str


class EndStageFiles(_Message, frozen=True):
    """Cancel or unpin `paths` in one request of `owner`, or in all of them if `request_id` is None."""

    owner: Identity
    request_id: str | None
    paths: tuple[str, ...]
    is_release: bool
    """True to release in the plugin also those paths that the request neither waits for nor pins."""
    deletes_request: bool


# From a node, without a response


class Hello(_Message, frozen=True):
    """The first message of a remote node: the address and ports of its data channels."""

    data_host: str
    data_ports: str | int | None


class Draining(_Message, frozen=True):
    """The node needs no new work, and exits when it is idle."""


class UsageReport(_Message, frozen=True):
    number: int
    changes: dict[str, UsageChange]
    """Those since the previous report, by export path."""
    reservations: dict[str, int]
    """The bytes that running uploads have reserved, by export path."""


class UnlockPaths(_Message, frozen=True):
    pass


class AuditReport(_Message, frozen=True):
    records: list[AuditRecord]
    is_logged: bool
    """True if the node has written them to the front end's log, so that they are only counted."""


class LoginFailed(_Message, frozen=True):
    """An HTTPS client's handshake, certificate or token was rejected."""

    client_host: str
    reason: str
    used_cas: dict[str, bool]
    """From `TrustStore.get_used_cas`. The front end never sees a certificate that a node rejects."""


class SmallTransfersEnded(_Message, frozen=True):
    """Reports successful HTTPS transfers that had no `BeginTransfer`, and differ from `info` only by file."""

    info: TransferInfo
    files: list[TransferredFile]


class TransferEnded(_Message, frozen=True):
    """Reports an HTTPS transfer. Its call number is that of `BeginTransfer`, or 0 if there was none."""

    info: TransferInfo
    seconds: float
    outcome: CallResult | CallError | None
    """None if the request has proved to be no transfer, or is repeated as another one."""


TransferRequest = SendFile | ReceiveFile | SendListing | ReceiveStripe
Query = Stat | StageFile | RecallFiles | ReleaseFiles | RunCommand | RunSiteCommand | Checksum | ReadListing
BatchRequest = SendSmallFiles | ReceiveSmallFiles
SessionRequest = TransferRequest | BatchRequest | Query | Connect | Listen | OpenConnections | CloseChannel
AdminRequest = (
    Configure
    | ProbeExport
    | CheckWritable
    | GetStorageSpace
    | CountUsedBytes
    | CollectUsage
    | GetExportFingerprints
    | StartHttps
    | WaitForHttpsDrain
)
CallControl = ContinueCall | SetRateLimit | Cancel | StripeCheckpoint | StripesEnded
Notification = (
    Heartbeat
    | OpenSession
    | AttachSocket
    | CloseSession
    | UpdateInterruptedPaths
    | AttachLockTable
    | SetFullOutboxes
    | UsageTotals
    | SetTokenRules
)
ToNode = SessionRequest | AdminRequest | CallControl | Notification | FrontEndResponse

Report = (
    TransferStarted
    | FilesTransferred
    | ProgressReport
    | RestartMarker
    | StripeCheckpoint
    | StripeFailed
    | ConfirmClient
    | ListingBatch
)
Outcome = CallResult | CallError
StateRequest = (
    FindUploads | SaveUpload | InvalidateUploads | InvalidateUploadsBelow | AddEvents | ResolveEvents
)
TapeRequest = AddStageRequest | FindStageRequest | EndStageFiles
NodeRequest = (
    StateRequest | TapeRequest | LockPaths | RenewLock | SynchronizeUsage | MapIdentity | BeginTransfer
)
ToFrontEnd = (
    Outcome
    | Report
    | NodeRequest
    | UnlockPaths
    | UsageReport
    | AuditReport
    | LoginFailed
    | TransferEnded
    | SmallTransfersEnded
    | Hello
    | Heartbeat
    | Draining
)
