"""Remembers the content of an upload whose staged data cannot be read back."""

import secrets

from cryptography.hazmat.primitives.ciphers import AEADEncryptionContext, Cipher, algorithms, modes

from gftpd.dsi import Bytes, Source
from gftpd.net.range_reader import read_ranges
from gftpd.runtime.job import Job

_MAX_RANGES = 10_000


class UploadFingerprint:
    """A GMAC of each run of consecutive blocks. Blocks may arrive in any order, from any thread.

    The key and the tags never leave the process, so no client can construct a collision. GMAC is used because
    it is faster than SHA-256, and almost no upload needs the result.
    """

    def __init__(self) -> None:
        self._cipher = Cipher(algorithms.AES(secrets.token_bytes(16)), modes.GCM(bytes(12)))
        self._ranges_by_end: dict[int, tuple[int, AEADEncryptionContext]] = {}
        """The start offset and the GMAC of each range."""

    def add_block(self, offset: int, data: Bytes) -> None:
        preceding_range = self._ranges_by_end.pop(offset, None)
        start, gmac = preceding_range or (offset, self._cipher.encryptor())
        if len(self._ranges_by_end) < _MAX_RANGES:
            gmac.authenticate_additional_data(data)
            self._ranges_by_end[offset + len(data)] = start, gmac

    def matches_source(self, source: Source, job: Job) -> bool:
        """Return True if the blocks cover all of `source`, and have its bytes. Call it at most once."""
        ranges = [(start, end, gmac) for end, (start, gmac) in sorted(self._ranges_by_end.items())]
        if [0, *(end for _, end, _ in ranges)] != [*(start for start, _, _ in ranges), source.size]:
            return False
        is_equal = True
        for start, end, gmac in ranges:
            source_gmac = self._cipher.encryptor()
            for chunk in read_ranges(source, [(start, end)]):
                source_gmac.authenticate_additional_data(chunk)
                job.record_activity_or_raise()
            is_equal &= secrets.compare_digest(_finalize_tag(gmac), _finalize_tag(source_gmac))
        return is_equal


def _finalize_tag(gmac: AEADEncryptionContext) -> bytes:
    gmac.finalize()
    return gmac.tag
