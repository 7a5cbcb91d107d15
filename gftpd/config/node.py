"""The configuration file of `gftpd node`. Exports and limits come from the front end."""

from gftpd.config.field_types import Section, check_address, check_ip, parse_ports
from gftpd.config.security import SecuritySection


class NodeSection(Section, frozen=True):
    front_end: str
    subjects: tuple[str, ...]
    data_address: str | None = None
    data_ports: str | int | None = None
    https_listen: str | None = None

    def __post_init__(self) -> None:
        check_address("front_end", self.front_end)
        check_address("https_listen", self.https_listen)
        check_ip("data_address", self.data_address)
        parse_ports(self.data_ports)
        if not self.subjects:
            raise ValueError("subjects: the certificate subject of the front end is required")


class NodeConfig(Section, frozen=True):
    node: NodeSection
    state_dir: str = "/var/lib/gftpd"
    security: SecuritySection = SecuritySection()
