"""The result type of the health checks, which /healthz, the metrics and `gftpd check` share."""

from enum import StrEnum
from typing import NamedTuple


class Severity(StrEnum):
    OUTAGE = "outage"
    """Another endpoint would serve clients better. /healthz returns 503."""
    PROBLEM = "problem"
    """Some valid requests fail, or a guarantee is at risk."""
    WARNING = "warning"
    """No request is known to fail."""


class Finding(NamedTuple):
    severity: Severity
    check: str
    """The label in the metrics. It comes from a closed set."""
    message: str
