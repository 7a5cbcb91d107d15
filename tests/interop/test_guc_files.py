"""globus-url-copy copies one file.

It silently drops an option that a server does not advertise, so tests also check the commands that it sent.
"""

import pytest

from tests.interop.routes import BETWEEN_GFTPDS, FILE_BYTES, GET, PUT, THIRD_PARTY, use_routes
from tests.support.files import compute_fingerprint, snapshot_directory, write_random_file
from tests.support.globus import run_globus_url_copy

use_both_modes = pytest.mark.parametrize("mode", [[], ["-p", "4"]], ids=["stream", "parallel"])


@pytest.mark.parametrize(
    ("options", "command"),
    [
        ("", "TYPE I"),
        ("-p 4", "MODE E"),
        ("-fast", "MODE E"),
        ("-nodcau", "DCAU N"),
        ("-nodcau -p 4", "DCAU N"),
        ("-dcsafe", "PROT S"),
        ("-dcpriv", "PROT P"),
        ("-dcpriv -p 4", "PROT P"),
        ("-tcp-bs 262144 -p 2", "262144"),
    ],
)
def test_file_is_copied_with_option(route, options, command):
    route.create_source_file()

    commands = route.run_guc(*options.split())

    assert command in commands
    route.assert_copied()


@use_both_modes
def test_empty_file_is_copied(route, mode):
    route.create_source_file(size=0)

    route.run_guc(*mode)

    route.assert_copied()


@use_routes(PUT, "globus-to-server")
@use_both_modes
def test_longer_destination_is_replaced(route, mode):
    route.create_source_file(size=1000)
    write_random_file(route.destination.root / "file", 5000)

    route.run_guc(*mode)

    route.assert_copied()


@use_routes(PUT, *THIRD_PARTY)
@use_both_modes
def test_upload_works_with_delayed_passive(route, mode):
    route.create_source_file()

    commands = route.run_guc("-dp", *mode)

    assert "AllowDelayed=1" in commands
    route.assert_copied()


@use_routes(GET)
def test_download_works_with_delayed_passive(route):
    route.create_source_file()

    commands = route.run_guc("-dp")

    assert "AllowDelayed=1" in commands
    route.assert_copied()


@use_both_modes
def test_partial_copy_overwrites_only_its_byte_range(route, mode):
    start, end = 1_000_001, 4_000_003
    new = route.create_source_file()
    old = write_random_file(route.destination.root / "file", FILE_BYTES)

    route.run_guc("-off", start, "-len", end - start, *mode)

    assert snapshot_directory(route.destination.root) == {
        "file": compute_fingerprint(old[:start] + new[start:end] + old[end:])
    }


@use_routes(GET)
def test_download_resumes_from_offset(route):
    content = route.create_source_file()
    (route.destination.root / "file").write_bytes(content[:70_001])

    commands = route.run_guc("-off", 70_001)

    assert "REST 70001" in commands
    route.assert_copied()


def test_copy_is_verified_by_md5(route):
    route.create_source_file()

    commands = route.run_guc("-p", 4, "-verify-checksum")

    assert "CKSM MD5" in commands
    route.assert_copied()


# The client cannot compute Adler-32 of a local file.
@use_routes(*THIRD_PARTY)
def test_copy_is_verified_by_adler32(route):
    route.create_source_file()

    commands = route.run_guc("-p", 4, "-verify-checksum", "-checksum-alg", "ADLER32")

    assert commands.count("CKSM ADLER32") == 2
    route.assert_copied()


@use_routes(GET, BETWEEN_GFTPDS)
@use_both_modes
def test_missing_source_reports_no_such_file(route, mode):
    result = run_globus_url_copy(*mode, *route.get_urls("absent"), env=route.env, check=False)

    assert result.returncode != 0
    assert "No such file" in result.stderr.partition("\nerror: ")[2]
