"""A bucket of Amazon S3, or of any store that implements its API."""

from dsi_plugins.s3.plugin import S3

__all__ = ["S3"]
