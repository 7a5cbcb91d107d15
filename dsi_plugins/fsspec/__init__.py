"""Any file system that fsspec has a URL for."""

from dsi_plugins.fsspec.plugin import Fsspec

__all__ = ["Fsspec"]
