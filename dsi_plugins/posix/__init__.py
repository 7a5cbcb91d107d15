"""Files in a local or mounted directory."""

from dsi_plugins.posix.plugin import Posix

__all__ = ["Posix"]
