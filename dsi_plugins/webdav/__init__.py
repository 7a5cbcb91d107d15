"""The DSI for a collection on a WebDAV server, such as Apache mod_dav, nginx or XRootD."""

from dsi_plugins.webdav.plugin import WebDAV

__all__ = ["WebDAV"]
