"""The sum of a stored file that is large enough for several threads."""

import zlib
from contextlib import closing

import pytest

from dsi_plugins.posix.plugin import Posix, PosixOptions
from gftpd.dsi import Changed, Failure
from gftpd.runtime.job import Job
from gftpd.storage.checksums import compute_checksum
from tests.support.files import write_random_file

SIZE = 41_000_003


@pytest.fixture
def content(tmp_path):
    return write_random_file(tmp_path / "f", SIZE)


@pytest.fixture
def source(tmp_path, content):
    with closing(Posix(PosixOptions(str(tmp_path))).send("/f")) as source:
        yield source


@pytest.mark.parametrize(("start", "end"), [(0, SIZE), (77, SIZE - 5)])
def test_it_is_that_of_the_bytes_in_order(source, content, start, end):
    job = Job()
    assert (
        compute_checksum(source, "adler32", job, start, end - start)
        == f"{zlib.adler32(content[start:end]):08x}"
    )
    assert job.bytes_transferred == end - start


def test_a_file_that_changes_meanwhile_has_none(source, tmp_path):
    job = Job()
    job.on_progress = (tmp_path / "f").touch
    with pytest.raises(Changed):
        compute_checksum(source, "adler32", job)


def test_it_stops_when_its_job_fails(source):
    job = Job()
    job.on_progress = lambda: job.record_failure(Failure("enough"))
    with pytest.raises(Failure, match="enough"):
        compute_checksum(source, "adler32", job)
    assert job.bytes_transferred < SIZE / 4
