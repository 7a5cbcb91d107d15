"""The calls that FTS makes, with the real gfal2 tools. They can exit with 0 after a failure."""

import errno
import functools
import json

import pytest

from tests.support.files import write_random_file
from tests.support.gfal import run_gfal_tool
from tests.support.processes import run_program, wait_until
from tests.tape.api_client import TapeClient

# FTS uses the library, whose calls carry the request id. The tools do not print it.
LIBRARY_CALLS = """
import json, os, sys, time
import gfal2
context, (cancelled_url, url), blocker_path = gfal2.creat_context(), sys.argv[1:3], sys.argv[3]
_, request_id = context.bring_online([cancelled_url, url], 3600, 3600, True)
abort_errors = context.abort_bring_online([cancelled_url], request_id)
os.unlink(blocker_path)
while (errors := context.bring_online_poll([cancelled_url, url], request_id))[1] and errors[1].code == 11:
    time.sleep(0.05)
status_while_pinned = context.getxattr(url, "user.status")
context.release(url, request_id)
codes = [error and error.code for error in (*abort_errors, *errors)]
statuses = [status_while_pinned, context.getxattr(url, "user.status")]
print(json.dumps([codes, errors[0].message, *statuses]), flush=True)
os._exit(0)
"""


@pytest.fixture
def gfal(pki):
    """A function that runs a tool and returns its output."""

    def run_tool(*arguments, check=True):
        result = run_gfal_tool(*arguments, env=pki.env(), check=check)
        return result.stdout + result.stderr

    return run_tool


@pytest.fixture(params=["hsm", "glacier"])
def storage_name(request):
    return request.param


@pytest.fixture
def file_name(request, storage_name, server):
    """The name of a file on that storage. Glacier is added to the running endpoint."""
    if storage_name == "hsm":
        return "night 1.fits"
    options = request.getfixturevalue("moto").create_bucket() | {"storage_class": "DEEP_ARCHIVE"}
    export = {"path": server.path("s3"), "dsi": "s3", "options": options, "read": ["*"], "write": ["*"]}
    server.reload({"export": [*server.settings["export"], export]})
    wait_until(lambda: TapeClient(server)("HEAD", "s3").status == 200, "the new export")
    return "s3/night 1.fits"


def test_file_goes_to_tape_and_is_copied_after_bringonline(
    gfal, file_name, storage_name, server, client, local
):
    content = write_random_file(local.root / "file", 1_000_000)
    url, copy_url = server.https_url(file_name), server.https_url("copy")
    copy_to = functools.partial(gfal, "copy", "--checksum", "ADLER32")

    copy_to(local.url("file"), url)
    wait_until(lambda: client.get_locality(file_name) != "DISK", "the archive")  # gfal2 would sleep for 1 s
    archivepoll_output = gfal("archivepoll", "--polling-timeout", 60, url)
    gfal("evict", url)
    offline_output = gfal("copy", url, local.url("offline"), check=False)
    bringonline_output = gfal("bringonline", "--polling-timeout", 60, url)
    copy_to("--copy-mode", "pull", url, copy_url)
    locality_before_release = client.get_locality(file_name)
    gfal("evict", url)

    assert archivepoll_output.splitlines()[-1] == f"{url} READY"
    assert "503" in offline_output
    assert bringonline_output.splitlines()[-1] == f"{url} READY"
    assert server.wait_for_record("transfer", verb="COPY")["result"] == "ok"
    assert client("GET", "copy").body == content
    assert locality_before_release == "DISK_AND_TAPE"
    # S3 cannot delete a restored copy before it expires.
    assert client.get_locality(file_name) == ("TAPE" if storage_name == "hsm" else "DISK_AND_TAPE")


def test_bringonline_reports_missing_file_and_disk_file_separately(gfal, server, tmp_path):
    urls = [server.https_url("missing"), f"https://localhost:{server.https_port}/disk/file"]
    (tmp_path / "urls").write_text("\n".join(urls))

    output = gfal("bringonline", "--polling-timeout", 60, "--from-file", tmp_path / "urls")

    missing_line, disk_line = output.splitlines()[-2:]
    assert "FAILED" in missing_line and "No such file or directory" in missing_line
    assert disk_line == f"{urls[1]} READY"


def test_library_cancels_one_file_and_releases_other_by_request_id(client, server, library, pki):
    client.put_offline_files(["cancelled", "released"], b"content")
    library.block_command("recall")
    environment, urls = pki.env(), map(server.https_url, ["cancelled", "released"])

    result = run_program(
        environment["GFAL_PYTHONBIN"],
        "-c",
        LIBRARY_CALLS,
        *urls,
        library.directory / "recall.blocked",
        env=environment,
    )

    codes, message, *statuses = json.loads(result.stdout)
    assert (codes, statuses) == ([None, errno.ENOMSG, None], ["ONLINE_AND_NEARLINE", "NEARLINE"])
    assert "cancelled" in message
