"""The configuration file of `gftpd serve`."""

import os
from collections import Counter
from typing import Annotated

from msgspec import Meta, field

from gftpd.config.admission import AdmissionSection
from gftpd.config.cluster import ClusterSection
from gftpd.config.exports import Export
from gftpd.config.field_types import Count, Seconds, Section, check_address, check_ip, parse_ports
from gftpd.config.https import HttpsSection
from gftpd.config.scitags import SciTagsSection
from gftpd.config.security import SecuritySection


class GridFTPSection(Section, frozen=True):
    enabled: bool = True
    listen: str = "0.0.0.0:2811"
    data_ports: str | int | None = None
    data_address: str | None = None
    stripes: Count = 8
    marker_interval: Seconds = 5

    def __post_init__(self) -> None:
        check_address("listen", self.listen)
        check_ip("data_address", self.data_address)
        parse_ports(self.data_ports)


class AdminSection(Section, frozen=True):
    listen: str = "127.0.0.1:9811"

    def __post_init__(self) -> None:
        check_address("listen", self.listen)


class NodesSection(Section, frozen=True):
    local: Annotated[int, Meta(ge=0, le=1024)] = field(default_factory=lambda: len(os.sched_getaffinity(0)))
    listen: str | None = None
    subjects: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_address("listen", self.listen)
        if self.listen and not self.subjects:
            raise ValueError("subjects: `listen` requires the certificate subjects of the remote nodes")
        if not (self.local or self.listen):
            raise ValueError("local: must be at least 1 unless `listen` accepts remote nodes")


class LimitsSection(Section, frozen=True):
    sessions: Count = 10_000
    streams: Count = 64
    buffer_bytes: Count = 256 << 20
    spill_bytes: Count = 64 << 30
    login_timeout: Seconds = 60
    idle_timeout: Seconds = 600
    connect_timeout: Seconds = 30
    stall_timeout: Seconds = 300
    port_wait: Seconds = 20
    shutdown_grace: Seconds = 60


class StagingSection(Section, frozen=True):
    expire_after: Seconds = 86_400
    marker_bytes: Count = 64 << 20


class Config(Section, frozen=True):
    state_dir: str = "/var/lib/gftpd"
    transfer_log: str | None = None
    gridftp: GridFTPSection = GridFTPSection()
    https: HttpsSection | None = None
    admin: AdminSection | None = None
    security: SecuritySection = SecuritySection()
    nodes: NodesSection = field(default_factory=NodesSection)
    limits: LimitsSection = LimitsSection()
    admission: AdmissionSection = AdmissionSection()
    staging: StagingSection = StagingSection()
    cluster: ClusterSection = ClusterSection()
    scitags: SciTagsSection | None = None
    exports: tuple[Export, ...] = field(default=(), name="export")

    def __post_init__(self) -> None:
        if not (self.gridftp.enabled or self.https):
            raise ValueError("gridftp.enabled: false requires an [https] table, or no protocol is served")
        if not self.exports:
            raise ValueError("export: at least one [[export]] table is required")
        [(path, export_count)] = Counter(export.path for export in self.exports).most_common(1)
        if export_count > 1:
            raise ValueError(f"export: {export_count} exports have the path {path!r}")
