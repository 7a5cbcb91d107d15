"""A read cache on local disk, in front of any other DSI."""

from dsi_plugins.cache.plugin import Cache

__all__ = ["Cache"]
