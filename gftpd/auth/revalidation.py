"""Finds the authorizations of open sessions and running requests that are no longer valid."""

import time
from collections.abc import Callable, Iterable

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.tokens.scopes import Authorization
from gftpd.runtime.log import log

REVALIDATION_INTERVAL_SECONDS = 5.0
REVALIDATION_TIMEOUT_SECONDS = 20.0
"""An authorization that cannot be checked in this time counts as invalid, so that access ends within 60 s."""
REVALIDATION_TIMEOUT_MESSAGE = (
    f"the credential could not be revalidated in {REVALIDATION_TIMEOUT_SECONDS:g} s"
)

_CONFIRMATION_DELAY_SECONDS = 1.0

Revalidator = Callable[[Authorization], None]


def find_invalid_authorizations(
    authorizations: Iterable[Authorization], revalidate: Revalidator
) -> dict[Authorization, str]:
    """Return the reason for each authorization that `revalidate` rejects twice, one second apart. Blocks.

    The second check keeps transfers running while a grid-mapfile or a CRL is rewritten in place.
    """
    reasons = _collect_rejections(set(authorizations), revalidate)
    if reasons:
        time.sleep(_CONFIRMATION_DELAY_SECONDS)
    return _collect_rejections(reasons, revalidate)


def log_access_ended(authorization: Authorization, client_host: str, reason: str) -> None:
    user, subject = authorization.user, authorization.subject
    log("login", result="revoked", client=client_host, user=user, subject=subject, error=reason)


def _collect_rejections(
    authorizations: Iterable[Authorization], revalidate: Revalidator
) -> dict[Authorization, str]:
    reasons = {}
    for authorization in authorizations:
        try:
            revalidate(authorization)
        except AuthenticationError as error:
            reasons[authorization] = str(error)
    return reasons
