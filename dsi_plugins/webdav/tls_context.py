"""The TLS context of the store's connections."""

import os
import re
import ssl
from typing import Any

_CRL_NAME_PATTERN = re.compile(r"[0-9a-f]{8}\.r[0-9]")


class RevocationError(ssl.SSLCertVerificationError):
    """A certificate of the store is revoked, or the CRL of its issuer is unusable."""


class CrlCheckingContext(ssl.SSLContext):
    """A client context that checks revocation after each handshake, before any request is sent."""

    ca_path: str | None = None

    def wrap_socket(self, *args: Any, **kwargs: Any) -> ssl.SSLSocket:
        connection = super().wrap_socket(*args, **kwargs)
        if self.ca_path is not None and _may_have_crls(self.ca_path):
            from dsi_plugins.webdav.revocation import check_chain  # cryptography is slow to import

            try:
                check_chain(connection, self.ca_path)
            except BaseException:
                connection.close()
                raise
        return connection


def _may_have_crls(ca_path: str) -> bool:
    try:
        return any(map(_CRL_NAME_PATTERN.fullmatch, os.listdir(ca_path)))
    except OSError:
        return True
