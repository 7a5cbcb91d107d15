"""Retries a ranged download from the offset where its response body was interrupted.

HTTP clients retry a failed request, but not a response that fails after its headers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gftpd.dsi import Unavailable

CHUNK_BYTES = 1 << 20


class IncompleteBodyError(Unavailable):
    """The response failed after its headers were received."""


@contextmanager
def translate_body_errors() -> Iterator[None]:
    """Turn `Unavailable` into `IncompleteBodyError`, which `read_range_with_retries` retries."""
    try:
        yield
    except Unavailable as error:
        raise IncompleteBodyError(str(error)) from None


def read_range_with_retries(
    read_range: Callable[[int, int], Iterator[bytes]], offset: int, end: int, max_attempts: int
) -> Iterator[bytes]:
    """Yield the bytes from `offset` to `end`, calling `read_range` again after `IncompleteBodyError`.

    Raise that error after `max_attempts` failures with no chunk of `CHUNK_BYTES` between them.
    """
    failure_count = 0
    while offset < end:
        try:
            for chunk in read_range(offset, end):
                offset += len(chunk)
                if len(chunk) == CHUNK_BYTES:
                    failure_count = 0
                yield chunk
        except IncompleteBodyError:
            failure_count += 1
            if failure_count == max_attempts:
                raise
