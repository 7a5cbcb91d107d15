"""An export's `events` table: the destination of its file events."""

import re
from importlib.util import find_spec
from urllib.parse import urlsplit

from msgspec import field

from gftpd.config.field_types import Count, Seconds, Section

_HEADER_NAME = re.compile(r"[A-Za-z0-9-]+")
_HEADER_VALUE = re.compile(r"[!-~][ -~]*")


class EventsSection(Section, frozen=True):
    kafka: str | None = None
    topic: str | None = None
    kafka_options: dict[str, str | int | bool] = field(default_factory=dict)
    webhook: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    base_url: str | None = None
    timeout: Seconds = 10
    max_pending: Count = 100_000

    def __post_init__(self) -> None:
        """Validate the settings. The messages quote no value, because most values can contain a secret."""
        if bool(self.kafka) == bool(self.webhook):
            raise ValueError("set either `kafka` or `webhook`")
        if self.kafka and self.headers:
            raise ValueError("headers: only valid with `webhook`")
        if self.kafka and not find_spec("confluent_kafka"):
            raise ValueError("kafka: Kafka support is not installed; run: pip install 'gftpd[kafka]'")
        if self.webhook and (self.topic or self.kafka_options):
            raise ValueError("`topic` and `kafka_options` are only valid with `kafka`")
        if self.webhook and _get_url_scheme(self.webhook) not in ("http", "https"):
            raise ValueError("webhook: expected an http:// or https:// URL, with any password in `headers`")
        if self.base_url is not None and not _get_url_scheme(self.base_url):
            raise ValueError('base_url: expected a URL such as "davs://data.example.org:8443"')
        for name, value in self.headers.items():
            if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
                raise ValueError("headers: names and values must be printable ASCII")

    def __repr__(self) -> str:
        """Return a representation without the values, which can contain secrets."""
        return "EventsSection(...)"


def _get_url_scheme(url: str) -> str | None:
    """Return the scheme of `url`, or None if it is malformed or contains a user name."""
    try:
        parts = urlsplit(url)
        is_valid = parts.hostname and parts.port != 0 and parts.username is None
    except ValueError:
        return None
    return parts.scheme if is_valid else None
