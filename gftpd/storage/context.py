"""What all storage sessions of a node share."""

from gftpd.config.endpoint import LimitsSection, StagingSection
from gftpd.config.scitags import SciTagsSection
from gftpd.ipc.frontend_client import FrontEndClient
from gftpd.net.fireflies import FireflySender, FlowLabel
from gftpd.runtime.buffers import buffer_pool
from gftpd.storage.assembler import SpillArea
from gftpd.storage.audit import AuditLog
from gftpd.storage.backends import BackendRegistry
from gftpd.storage.usage import UsageCounter


class StorageContext:
    def __init__(self, frontend: FrontEndClient, spill_directory: str, is_remote: bool = False) -> None:
        self.frontend = frontend
        self.audit_log = AuditLog(frontend, is_remote)
        self.usage = UsageCounter(frontend)
        self.backends = BackendRegistry()
        self.limits, self.staging = LimitsSection(), StagingSection()
        self.spill_area = SpillArea(spill_directory, self.limits.spill_bytes)
        self.fireflies: FireflySender | None = None

    def apply_limits(self, limits: LimitsSection, staging: StagingSection) -> None:
        self.limits, self.staging = limits, staging
        self.spill_area.quota_bytes = limits.spill_bytes
        buffer_pool.budget_bytes = limits.buffer_bytes

    def configure_fireflies(self, settings: SciTagsSection | None) -> None:
        if settings != (self.fireflies and self.fireflies.settings):
            self.fireflies = FireflySender(settings) if settings else None

    def get_flow_label(self, path: str, is_outbound: bool, scitag: int | None = None) -> FlowLabel | None:
        """Return the label of a transfer of `path`: the client's `scitag`, or else that of the export."""
        location = self.backends.namespace.find_export_path(path)
        scitag = scitag or (location.export.scitag if location else None)
        return FlowLabel(self.fireflies, scitag, is_outbound) if self.fireflies and scitag else None
