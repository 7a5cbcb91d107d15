"""The `[cluster]` table."""

from typing import Annotated

from msgspec import Meta

from gftpd.config.field_types import Section
from gftpd.wire.proxy_header import parse_networks


class ClusterSection(Section, frozen=True):
    database: str | None = None
    """A PostgreSQL URL. It may hold a password, so no message quotes it, and no node receives it."""
    lease_timeout: Annotated[float, Meta(ge=1, le=3600)] = 20
    load_balancers: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        try:
            parse_networks(self.load_balancers)
        except ValueError as error:
            raise ValueError(f"load_balancers: {error}") from None
