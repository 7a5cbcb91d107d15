"""The `hsm` plugin: a POSIX disk buffer in front of a site's own tape commands."""

from dsi_plugins.hsm.plugin import Hsm

__all__ = ["Hsm"]
