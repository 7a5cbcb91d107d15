"""A GridFTP, WebDAV and S3 client with a blocking API, which runs its transfers on threads."""

from gftpd.client.api import Client
from gftpd.client.events import Copied, Event, Failed, Planned, Progress, Retrying, Skipped, Summary
from gftpd.client.options import CopyOptions
from gftpd.dsi import Entry

__all__ = [
    "Client",
    "Copied",
    "CopyOptions",
    "Entry",
    "Event",
    "Failed",
    "Planned",
    "Progress",
    "Retrying",
    "Skipped",
    "Summary",
]
