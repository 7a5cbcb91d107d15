"""A GridFTP and WebDAV storage server with pluggable back ends."""

__version__ = "0.1.0"
