"""The router example keeps each file in one of two back ends."""

from contextlib import closing

import pytest

from gftpd.dsi import Delete, Locality, MakeDirectory, Rename, Unsupported, create_dsi
from gftpd.dsi.conformance import Conformance
from gftpd.dsi.conformance.driver import Driver

LARGE_DATA = b"x" * 100_000


@pytest.fixture
def dsi(tmp_path):
    options = {"bulk_patterns": ["*.fits"], "bulk_min_bytes": len(LARGE_DATA)}
    for name in ("main", "bulk"):
        (tmp_path / name).mkdir()
        options[name] = {"dsi": "posix", "options": {"root": str(tmp_path / name)}}
    with closing(create_dsi("examples.router_dsi:Router", options)) as dsi:
        yield dsi


class TestRouter(Conformance):
    pass


def list_stored_files(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file())


def test_uploads_are_routed_by_pattern_and_size_and_listed_together(dsi, tmp_path):
    router = Driver(dsi)
    router.command(MakeDirectory("/night"))

    router.put("/night/image.fits", b"small")
    router.put("/night/large", LARGE_DATA)
    router.put("/night/log", b"small")

    assert list_stored_files(tmp_path) == ["bulk/night/image.fits", "bulk/night/large", "main/night/log"]
    assert router.list_names("/night") == ["image.fits", "large", "log"]


@pytest.mark.parametrize(
    ("old_data", "new_data", "expected_file"),
    [(b"small", LARGE_DATA, "bulk/f"), (LARGE_DATA, b"small", "main/f")],
    ids=["grows", "shrinks"],
)
def test_overwrite_that_changes_backend_leaves_one_copy(dsi, tmp_path, old_data, new_data, expected_file):
    router = Driver(dsi)
    router.put("/f", old_data)

    router.put("/f", new_data)

    assert router.get("/f") == new_data
    assert list_stored_files(tmp_path) == [expected_file]


def test_rename_across_backends_is_rejected_if_the_file_would_be_hidden(dsi, tmp_path):
    Driver(dsi).put("/small", b"small")
    Driver(dsi).put("/large", LARGE_DATA)

    with pytest.raises(Unsupported):
        dsi.command(Rename("/large", "/small"))
    dsi.command(Rename("/small", "/large"))

    assert list_stored_files(tmp_path) == ["main/large"]


def test_delete_also_removes_a_hidden_file(dsi, tmp_path):
    (tmp_path / "main/f").write_bytes(b"visible")
    (tmp_path / "bulk/f").write_bytes(b"hidden")

    dsi.command(Delete("/f"))

    assert list_stored_files(tmp_path) == []


def test_batch_results_keep_the_order_of_their_paths(dsi):
    Driver(dsi).put("/empty", b"")
    Driver(dsi).put("/large", LARGE_DATA)

    large, missing, empty = dsi.get_localities(["/large", "/missing", "/empty"])

    assert (large, type(missing), empty) == (Locality.DISK, FileNotFoundError, Locality.EMPTY)
