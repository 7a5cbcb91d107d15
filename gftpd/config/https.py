"""The `[https]` table and its `[[https.issuer]]` tables."""

from msgspec import field

from gftpd.config.field_types import Seconds, Section, check_address


class Issuer(Section, frozen=True):
    """A trusted token issuer."""

    url: str
    """The exact value of the `iss` claim."""
    audiences: tuple[str, ...]
    """The accepted values of the `aud` claim, in addition to the profiles' wildcards."""
    base_path: str = "/"
    """The prefix of the paths in its scopes. Its tokens give no access outside it."""
    user: str = ""
    """The account of its tokens that have storage scopes."""
    groups: tuple[str, ...] = ()
    """The groups, including their subgroups, that it is trusted to assert."""

    def __post_init__(self) -> None:
        if not self.url.startswith("https://"):
            raise ValueError(f"url: expected an https:// URL, got {self.url!r}")
        if not self.base_path.startswith("/") or {".", ".."} & set(self.base_path.split("/")):
            raise ValueError(f"base_path: expected an absolute path without . or .., got {self.base_path!r}")
        for group in self.groups:
            if not group.startswith("/"):
                raise ValueError(f"groups: expected a name that starts with a slash, got {group!r}")


class HttpsSection(Section, frozen=True):
    listen: str = "0.0.0.0:8443"
    header_timeout: Seconds = 20
    marker_interval: Seconds = 5
    issuers: tuple[Issuer, ...] = field(default=(), name="issuer")

    def __post_init__(self) -> None:
        check_address("listen", self.listen)
        if len({issuer.url for issuer in self.issuers}) < len(self.issuers):
            raise ValueError("issuer: two issuers have the same url")
