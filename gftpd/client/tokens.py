"""Finds the user's bearer token, as the WLCG Bearer Token Discovery specification describes."""

import base64
import json
import os
import re
import time
from contextlib import suppress
from typing import NamedTuple

from gftpd.client.errors import LoginError

TOKEN_HINT = "get a new token, for example with htgettoken or oidc-token"
_TOKEN_PATTERN = re.compile(r"[A-Za-z0-9._~+/-]+=*")
_MAX_TOKEN_BYTES = 64 << 10
_CACHE_SECONDS = 1.0
"""A token file is read again after this time, since it is renewed in place during a long copy."""


class BearerToken(NamedTuple):
    value: str
    origin: str
    """The variable or the file that supplied it."""

    def __repr__(self) -> str:
        return f"BearerToken(origin={self.origin!r})"

    def get_expiry_time(self) -> float | None:
        """Return the `exp` claim without verifying it, or None if the token is not a JWT."""
        with suppress(ValueError, LookupError, TypeError, OverflowError, RecursionError):
            return float(json.loads(base64.urlsafe_b64decode(self.value.split(".")[1] + "=="))["exp"])
        return None


class TokenLoader:
    def __init__(self, token: str | None) -> None:
        self._explicit_token = token
        self._cached_token: BearerToken | None = None
        self._cache_deadline = 0.0

    def load_token(self) -> BearerToken | None:
        if time.monotonic() >= self._cache_deadline:
            self._cached_token = self._discover_token()
            self._cache_deadline = time.monotonic() + _CACHE_SECONDS
        return self._cached_token

    def _discover_token(self) -> BearerToken | None:
        if self._explicit_token is not None:
            return _parse_token(self._explicit_token, "the token argument")
        if token := _parse_token(os.environ.get("BEARER_TOKEN", ""), "BEARER_TOKEN"):
            return token
        if (path := os.environ.get("BEARER_TOKEN_FILE")) and (token := _read_token(path, is_default=False)):
            return token
        for directory in filter(None, (os.environ.get("XDG_RUNTIME_DIR"), "/tmp")):
            if token := _read_token(f"{directory}/bt_u{os.geteuid()}", is_default=True):
                return token
        return None


def _read_token(path: str, is_default: bool) -> BearerToken | None:
    try:
        if is_default and os.stat(path).st_uid != os.geteuid():  # /tmp is world-writable
            raise LoginError(f"the token file {path} belongs to another account; set BEARER_TOKEN_FILE")
        with open(path, "rb") as file:
            return _parse_token(file.read(_MAX_TOKEN_BYTES + 1).decode("utf-8-sig", "replace"), path)
    except LoginError:
        raise
    except OSError as error:
        if is_default and isinstance(error, FileNotFoundError):
            return None
        raise LoginError(f"cannot read the token file {path}: {error.strerror}; {TOKEN_HINT}") from None


def _parse_token(text: str, origin: str) -> BearerToken | None:
    if not (value := text.strip()):
        return None
    if len(text) > _MAX_TOKEN_BYTES or not _TOKEN_PATTERN.fullmatch(value):
        raise LoginError(f"{origin} is not one bearer token in ASCII, of at most 64 KiB; {TOKEN_HINT}")
    return BearerToken(value, origin)
