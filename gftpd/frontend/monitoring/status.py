"""The document of /status.json. It omits the options of exports, which may contain secrets."""

from enum import StrEnum

from msgspec import Struct, field

from gftpd.dsi import Direction
from gftpd.frontend.monitoring.findings import Severity


class Health(StrEnum):
    OK = "ok"
    DEGRADED = "degraded"
    DOWN = "down"
    """Clients should use another endpoint."""


class NodeStatus(Struct):
    name: str
    state: str
    operations: int
    channels: int


class Traffic(Struct):
    """One direction of an export."""

    running: int = 0
    waiting: int = 0
    succeeded: int = 0
    failed: int = 0
    bytes: int = 0


class OutboxStatus(Struct):
    pending: int
    limit: int
    delivered: int
    is_failing: bool


class ExportSpace(Struct):
    used_bytes: int | None
    """None until the export has been scanned."""
    free_bytes: int | None
    """The lesser of the remaining quota and the storage's free space. None if there is neither."""
    quota_bytes: int | None
    scan_time: float | None


class ExportStatus(Struct):
    path: str
    dsi: str
    write_once: bool
    priority: int
    is_reachable: bool
    traffic: dict[Direction, Traffic]
    events: OutboxStatus | None
    space: ExportSpace


class TransferStatus(Struct):
    id: str
    verb: str
    path: str
    user: str
    subject: str
    client: str
    peer: str | None
    """The other end of a GridFTP data channel, or of an HTTPS copy."""
    bytes: int
    expected_bytes: int | None
    seconds: float
    rate_limit: float | None = field(name="pace")
    is_waiting: bool


class FailureRecord(Struct):
    time: float
    verb: str
    path: str
    user: str
    client: str
    cause: str


class ThroughputSample(Struct):
    """`sent` and `received` are in bytes per second."""

    time: float
    sent: float
    received: float


class ClusterEndpoint(Struct):
    """An endpoint of the cluster, as of its last heartbeat."""

    host: str
    urls: tuple[str, ...]
    version: str
    health: str
    transfers: int
    heartbeat_age: float
    """The seconds since the reporting endpoint first saw that heartbeat."""
    is_self: bool


class Status(Struct):
    host: str
    version: str
    time: float
    started: float
    health: Health
    problems: list[str]
    warnings: list[str]
    checks: dict[str, dict[Severity, int]]
    """The number of problems and warnings of each check that has any."""
    sessions: int
    certificate_expiry: float
    crl_expiry: float | None
    usable_ca_count: int
    nodes: list[NodeStatus]
    exports: list[ExportStatus]
    transfers: list[TransferStatus]
    """The oldest running transfers, and the oldest waiting ones."""
    omitted_transfer_count: int = field(name="unlisted")
    failures: list[FailureRecord]
    rejections: list[FailureRecord]
    """Failed or refused namespace operations."""
    login_failures: list[FailureRecord]
    """Their `verb` is the protocol."""
    login_failure_counts: dict[str, int]
    throughput: list[ThroughputSample]
    cluster: list[ClusterEndpoint] = field(default_factory=list)
