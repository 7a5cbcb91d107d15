"""Duplicates and delete grants on write-once exports, on POSIX and on an S3 store."""

import os
import random
import re
import uuid
import zlib

import pytest

from tests.support.endpoint import Endpoint
from tests.support.event_receivers import WebhookServer
from tests.support.ftp_client import RawFtpClient
from tests.support.globus import run_globus_url_copy
from tests.support.mode_e_upload import ModeEUpload
from tests.support.processes import require_program, run_program, wait_until
from tests.support.storage_servers import MinIO
from tests.support.stream_upload import StreamUpload, rename_path
from tests.webdav.client import Dav

PADDING = random.Random(1).randbytes(1_500_000)
CONTENT, COLLISION = PADDING + b"aca", PADDING + b"bab"
assert zlib.adler32(CONTENT) == zlib.adler32(COLLISION)
QUOTA_BYTES = 1000
on_both_stores = pytest.mark.parametrize("export", ["posix", "s3"])


@pytest.fixture(scope="module")
def webhook():
    receiver = WebhookServer()
    receiver.start()
    yield receiver
    receiver.stop()


@pytest.fixture(scope="module")
def server(tmp_path_factory, pki, webhook):
    endpoint = Endpoint(tmp_path_factory.mktemp("gftpd"), pki, {"https": {}})
    rules = {"read": ["alice"], "write": ["alice"], "delete": ["bob"], "write_once": True}
    posix = rules | {"options": {"root": endpoint.root}}
    quota_root = tmp_path_factory.mktemp("quota")
    with MinIO(tmp_path_factory.mktemp("minio")) as minio:
        exports = [
            posix | {"path": "/posix"},
            posix | {"path": "/events", "events": {"webhook": webhook.url}},
            posix | {"path": "/public", "read": ["anonymous"], "write": ["anonymous"]},
            rules | {"path": "/quota", "quota_bytes": QUOTA_BYTES, "options": {"root": quota_root}},
            rules | {"path": "/s3", "dsi": "s3", "options": minio.create_bucket()},
        ]
        endpoint.update_config({"export": exports, "security": {"allow_local_peers": True}})
        with endpoint:
            yield endpoint


@pytest.fixture(scope="module")
def dav(server):
    return Dav(server)


@pytest.fixture
def ftp(server, pki):
    with RawFtpClient.login(server, pki) as client:
        yield client


@pytest.fixture
def export():
    return "posix"


@pytest.fixture
def published(dav, export):
    """The path, without its leading slash, of a new published file with `CONTENT`."""
    path = f"{export}/{uuid.uuid4().hex}"
    assert dav("PUT", path, CONTENT).status == 201
    return path


def get_file_state(dav, path):
    response = dav("GET", path)
    return response.headers["ETag"], response.headers["Last-Modified"], response.body


@on_both_stores
def test_identical_upload_succeeds_and_changes_nothing(server, dav, ftp, published):
    before = get_file_state(dav, published)
    source = f"posix/{uuid.uuid4().hex}"
    dav("PUT", source, CONTENT)
    token = dav.request_macaroon(source, "DOWNLOAD")

    put = dav("PUT", published, CONTENT, Digest=f"adler32={zlib.adler32(CONTENT):08x}")
    pull = dav(
        "COPY", published, Source=server.https_url(source), TransferHeaderAuthorization=f"Bearer {token}"
    )
    without_size = ftp.upload(f"STOR /{published}", CONTENT)
    upload = ModeEUpload(ftp, f"STOR /{published}", len(CONTENT))
    out_of_order = upload.send(CONTENT, (1000, len(CONTENT)), (0, 1000)).finish_upload()

    assert (put.status, put.headers["ETag"], pull.copy_result) == (201, before[0], "success: Created")
    assert (without_size.code, out_of_order.code) == (226, 226)
    assert get_file_state(dav, published) == before


@on_both_stores
@pytest.mark.parametrize(
    "content", [COLLISION, CONTENT[:-1], CONTENT + b"x", b""], ids=["collision", "shorter", "longer", "empty"]
)
def test_different_upload_returns_eexist(server, dav, ftp, published, content):
    before = get_file_state(dav, published)

    put = Dav(server)("PUT", published, content, Digest=f"adler32={zlib.adler32(content):08x}")
    reply = ModeEUpload(ftp, f"STOR /{published}").send(content).finish_upload()

    assert (put.status, reply.code) == (409, 553)
    assert "write-once" in reply.text
    assert get_file_state(dav, published) == before


def test_identical_upload_with_checksum_trailer_succeeds(ftp, published):
    ftp.expect("SCKS adler32 TRAILER", 200)
    content = CONTENT + b"%08x" % zlib.adler32(CONTENT)
    upload = ModeEUpload(ftp, f"STOR /{published}", len(CONTENT))

    reply = upload.send(content, (0, len(CONTENT)), (len(CONTENT), len(content))).finish_upload()

    assert reply.code == 226


def test_small_upload_with_same_adler32_returns_409(dav):
    statuses = [dav("PUT", "posix/small", content).status for content in (b"aca", b"bab", b"aca")]

    assert statuses == [201, 409, 201]


@on_both_stores
def test_striped_identical_upload_succeeds(server, pki, local, published):
    (local.root / "f").write_bytes(CONTENT)

    result = run_globus_url_copy(
        "-stripe", "-p", 2, local.url("f"), server.url(published), env=pki.env(), check=False
    )

    assert result.returncode == 0, result.stderr


def test_incomplete_upload_does_not_reveal_whether_its_bytes_match(server, pki, published):
    def send_last_byte(content):
        with RawFtpClient.login(server, pki) as ftp:
            upload = ModeEUpload(ftp, f"STOR /{published}", len(content))
            return upload.send(content, (len(content) - 1, len(content))).finish_upload()

    right_guess, wrong_guess = send_last_byte(CONTENT), send_last_byte(COLLISION)

    assert (right_guess.code, right_guess.text) == (wrong_guess.code, wrong_guess.text)
    assert right_guess.code == 426


def test_identical_upload_that_forbids_overwriting_returns_412(server, published):
    put = Dav(server)("PUT", published, CONTENT, If_None_Match="*")
    pull = Dav(server)("COPY", published, Source=server.https_url(published), Overwrite="F")

    assert (put.status, pull.status) == (412, 412)


def test_token_without_delete_activity_can_repeat_upload(server, dav, published):
    uploader = Dav(server, token=dav.request_macaroon(published, "UPLOAD"))

    statuses = [uploader("PUT", published, content).status for content in (CONTENT, COLLISION)]

    assert statuses == [201, 409]


@pytest.mark.parametrize(("content", "expected_code"), [(b"aca", 226), (b"bab", 553)])
def test_upload_that_finishes_second_succeeds_only_if_identical(server, pki, dav, content, expected_code):
    name = uuid.uuid4().hex
    dav("MKCOL", f"posix/{name}")
    upload = StreamUpload(server, pki, f"posix/{name}/f", content).wait_until_started()
    dav("PUT", f"posix/{name}/f", b"aca")

    reply = upload.finish_upload()

    assert reply.code == expected_code
    assert os.listdir(server.root / name) == ["f"]
    assert (server.root / name / "f").read_bytes() == b"aca"


@pytest.mark.parametrize(
    ("content", "expected_code"),
    [(CONTENT, 226), (COLLISION, 553), (CONTENT[:-1], 553)],
    ids=["identical", "collision", "prefix"],
)
def test_s3_upload_that_finishes_second_succeeds_only_if_identical(server, pki, dav, content, expected_code):
    path = f"s3/{uuid.uuid4().hex}"
    upload = StreamUpload(server, pki, path, content).wait_until_started()
    dav("PUT", path, CONTENT)
    before = get_file_state(dav, path)

    reply = upload.finish_upload()

    assert reply.code == expected_code
    assert get_file_state(dav, path) == before


def test_identical_upload_succeeds_on_full_quota(server, dav, ftp):
    content = bytes(QUOTA_BYTES)
    dav("PUT", "quota/f", content)
    wait_until(lambda: Dav(server)("PUT", "quota/probe.partial", content).status == 507, "a full quota")

    put = dav("PUT", "quota/f", content)
    without_size = ftp.upload("STOR /quota/f", content)

    assert (put.status, without_size.code) == (201, 226)


@on_both_stores
def test_identical_upload_fails_if_file_is_deleted_meanwhile(server, pki, published):
    upload = StreamUpload(server, pki, published, CONTENT).wait_until_started()
    Dav(server, "bob")("DELETE", published)

    reply = upload.finish_upload()

    assert reply.code >= 400


@on_both_stores
def test_rename_onto_published_file_succeeds_only_if_identical(dav, ftp, published):
    before, temporary = get_file_state(dav, published), f"{published}.rucio.upload"

    dav("PUT", temporary, COLLISION)
    different = rename_path(ftp, f"/{temporary}", f"/{published}")
    kept_content = dav("GET", temporary).body
    dav("PUT", temporary, CONTENT)
    identical = dav("MOVE", temporary, Destination=f"/{published}")

    assert (different.code, kept_content) == (553, COLLISION)
    assert (identical.status, dav("HEAD", temporary).status) == (201, 404)
    assert get_file_state(dav, published) == before


def test_duplicate_emits_no_second_event(dav, webhook):
    for name in ("once", "once", "once.rucio.upload"):
        dav("PUT", f"events/{name}", b"data")
    dav("MOVE", "events/once.rucio.upload", Destination="/events/once")
    dav("PUT", "events/last", b"data")

    webhook.wait_for_event("/events/last")

    assert webhook.get_event_paths() == ["/events/once", "/events/last"]


@on_both_stores
def test_delete_grant_allows_only_deletion(server, dav, ftp, published):
    reaper = Dav(server, "bob")

    writer_code = ftp.command(f"DELE /{published}").code
    other_statuses = [
        reaper("GET", published).status,
        reaper("MOVE", published, Destination=f"/{published}.new").status,
        reaper("PUT", f"{published}.new", b"x").status,
    ]
    reaper_status = reaper("DELETE", published).status

    assert (writer_code, other_statuses, reaper_status) == (550, [403] * 3, 204)
    assert dav("HEAD", published).status == 404


def test_delete_grant_allows_dele_and_rmd(server, pki, dav):
    dav("PUT", "posix/night/f", b"data")

    with RawFtpClient.login(server, pki, "bob") as reaper:
        codes = [reaper.command(line).code for line in ("DELE /posix/night/f", "RMD /posix/night")]

    assert codes == [250, 250]
    assert not (server.root / "night").exists()


def test_rclone_publishes_its_partial_file(server, pki, local):
    (local.root / "by-rclone").write_bytes(b"data")
    remote = f":ftp,host=127.0.0.1,port={server.port},user=anonymous,pass={'A' * 24}:/public"

    run_program(
        require_program("rclone", "rclone"), "--config", "", "copy", local.root, remote, env=pki.env()
    )

    assert (server.root / "by-rclone").read_bytes() == b"data"
    record = server.wait_for_record("transfer", user="anonymous", verb="STOR")
    assert re.fullmatch(r"/public/by-rclone\.\w{8}\.partial", record["path"])
