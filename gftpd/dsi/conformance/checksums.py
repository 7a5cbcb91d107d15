"""Stored checksums are optional, but one that a plugin returns must match the content."""

import hashlib

from gftpd.dsi import Rename
from gftpd.dsi.conformance.driver import Driver, compute_adler32, make_random_bytes
from gftpd.dsi.conformance.fixtures import Fixtures
from gftpd.dsi.conformance.versions import CHANGES, FILE_SIZE, for_each_change


class ChecksumTests(Fixtures):
    def test_stored_checksum_matches_content(self, store: Driver, files: dict[str, bytes]) -> None:
        for path in files:
            assert_checksums_match(store, path)

    def test_checksum_keeps_leading_zeros(self, store: Driver, path: str) -> None:
        store.put(path, b"\0")
        assert_checksums_match(store, path)

    @for_each_change
    def test_checksum_is_invalidated_by_change(self, store: Driver, path: str, change: str) -> None:
        store.put(path, make_random_bytes(FILE_SIZE))
        with store.open_source(path) as source:
            source.remember("md5", _compute_checksums(make_random_bytes(FILE_SIZE))["md5"])
        assert_checksums_match(store, path)
        CHANGES[change](store, path)
        assert_checksums_match(store, path)

    @for_each_change
    def test_checksum_stored_after_change_is_not_used_for_new_version(
        self, store: Driver, path: str, change: str
    ) -> None:
        store.put(path, make_random_bytes(FILE_SIZE))
        with store.open_source(path) as source:
            CHANGES[change](store, path)
            for algorithm, value in _compute_checksums(make_random_bytes(FILE_SIZE)).items():
                source.remember(algorithm, value)
        assert_checksums_match(store, path)

    def test_checksum_is_invalidated_by_rename_onto_file(self, store: Driver, path: str) -> None:
        store.put(path, b"old")
        store.put(f"{path}.new", b"new", with_checksum=False)
        store.command(Rename(f"{path}.new", path))
        assert_checksums_match(store, path)


def _compute_checksums(data: bytes) -> dict[str, str]:
    return {"adler32": compute_adler32(data)} | {
        name: hashlib.new(name, data).hexdigest() for name in ("md5", "sha256")
    }


def assert_checksums_match(store: Driver, path: str) -> None:
    checksums = _compute_checksums(store.get(path))
    with store.open_source(path) as source:
        for algorithm, value in checksums.items():
            assert source.checksum(algorithm) in (None, value), f"wrong {algorithm}"
