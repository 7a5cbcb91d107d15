"""The `[security]` table."""

from gftpd.config.field_types import Count, Seconds, Section


class SecuritySection(Section, frozen=True):
    host_cert: str = "/etc/grid-security/hostcert.pem"
    host_key: str = "/etc/grid-security/hostkey.pem"
    ca_dir: str = "/etc/grid-security/certificates"
    gridmap: str = "/etc/grid-security/grid-mapfile"
    ban_file: str | None = None
    voms_dir: str = "/etc/grid-security/vomsdir"
    keytab: str | None = None
    run_as: str | None = None
    # The next three settings apply only if `is_per_user` is true.
    service_account: str = "gftpd"
    min_uid: Count = 1000
    helper_timeout: Seconds = 60
    allow_local_peers: bool = False

    @property
    def is_per_user(self) -> bool:
        """Whether files are accessed as each client's mapped account."""
        return self.run_as == "$USER"
