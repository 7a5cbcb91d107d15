"""The `[scitags]` table, which turns fireflies on."""

from gftpd.config.field_types import Section, check_address

MIN_SCITAG, MAX_SCITAG = 65, 65535


class SciTagsSection(Section, frozen=True):
    collector: str | None = None
    send_to_peer: bool = True

    def __post_init__(self) -> None:
        check_address("collector", self.collector)
        if not (self.collector or self.send_to_peer):
            raise ValueError("send_to_peer: false requires `collector`, or no firefly has a destination")
