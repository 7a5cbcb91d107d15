"""The settings of an S3 export."""

from typing import Annotated, Literal

from msgspec import Meta

from gftpd.dsi import Options


class S3Options(Options, frozen=True):
    bucket: Annotated[str, Meta(pattern=r"^([\w-]*:)?[\w.-]+$")]
    """Ceph names a bucket of another tenant as "tenant:bucket"."""
    prefix: str = ""
    endpoint_url: Annotated[str, Meta(pattern=r"^https?://[^/]")] | None = None
    region: str | None = None
    profile: str | None = None
    access_key: str | None = None
    secret_key: str | None = None
    ca_file: str | None = None
    timeout: Annotated[float, Meta(gt=0)] = 30.0
    attempts: Annotated[int, Meta(ge=1)] = 4
    storage_class: Annotated[str, Meta(pattern=r"^[A-Z_]+\Z")] | None = None
    restore_tier: Literal["Expedited", "Standard", "Bulk"] = "Standard"

    def __post_init__(self) -> None:
        if (self.access_key is None) != (self.secret_key is None):
            raise ValueError("access_key and secret_key must be set together")

    def __repr__(self) -> str:
        return f"S3Options(bucket={self.bucket!r}, prefix={self.prefix!r})"  # omits the credentials
