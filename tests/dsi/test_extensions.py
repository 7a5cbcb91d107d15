"""Modules, SITE commands and cancellation through one real endpoint."""

import base64
import hashlib
import http.client
import io
import zipfile
import zlib

import pytest

from gftpd.dsi.conformance.driver import make_random_bytes
from tests.dsi_plugins.test_zstd import run_zstd
from tests.support.endpoint import Endpoint
from tests.support.event_receivers import WebhookServer
from tests.support.ftp_client import RawFtpClient
from tests.support.globus import run_globus_url_copy
from tests.support.mode_e_upload import ModeEUpload
from tests.support.processes import wait_until
from tests.webdav.client import Dav, read_status

CONTENT = bytes(make_random_bytes(4_600_000)) + bytes(5_000_000)
"""Both it and its compressed form span several of the parts in which blocks are reordered."""
COMPRESS, DECOMPRESS = "?module=zstd&arguments=compress", "?module=zstd&arguments=decompress"


@pytest.fixture(scope="module")
def webhook():
    receiver = WebhookServer().start()
    yield receiver
    receiver.stop()


@pytest.fixture(scope="module")
def server(tmp_path_factory, pki, pytestconfig, webhook):
    server = Endpoint(tmp_path_factory.mktemp("gftpd"), pki, env={"PYTHONPATH": pytestconfig.rootpath})

    def make_export(name, **changes):
        (server.root / name).mkdir()
        options = {"root": server.root / name}
        return server.make_export(path=f"/{name}", options=options, modules=["zstd", "zip"], **changes)

    def make_annotated_export(name, **changes):
        export = make_export(name, **changes)
        options = {
            "backend": {"dsi": "posix", "options": export["options"]},
            "record_directory": server.directory,
        }
        return export | {"dsi": "tests.dsi.annotated_dsi:Annotated", "options": options}

    exports = [
        server.make_export(modules=["zstd", "zip"]),
        make_export("sequential", dsi="examples.folder_dsi:Folder"),
        make_export("events", events={"webhook": webhook.url}),
        make_export("quota", quota_bytes=6_000_000),
        make_export("plain") | {"modules": []},
        make_annotated_export("annotated", write=["alice"], recall_timeout=30),
        make_export("sessions", dsi="tests.dsi.annotated_dsi:SeparateSessions"),
        make_annotated_export("once", write_once=True),
    ]
    server.update_config({"https": {}, "export": exports})
    with server:
        yield server


@pytest.fixture
def ftp(server, pki):
    with RawFtpClient.login(server, pki) as ftp:
        ftp.expect("TYPE I", 200)
        yield ftp


@pytest.fixture
def dav(server):
    return Dav(server)


@pytest.fixture(scope="module")
def compressed():
    return run_zstd(CONTENT)


def list_staging_files(server):
    return list(server.root.rglob(".gftpd-*"))


@pytest.mark.parametrize("flags", [[], ["-p", "4"]], ids=["stream", "parallel"])
def test_guc_compresses_on_upload_and_decompresses_on_download(server, pki, local, flags):
    (local.root / "in").write_bytes(CONTENT)

    run_globus_url_copy(
        *flags, "-dmn", "zstd", "-dmp", "compress", local.url("in"), server.url("guc"), env=pki.env()
    )
    run_globus_url_copy(
        *flags, "-smn", "zstd", "-smp", "decompress", server.url("guc"), local.url("out"), env=pki.env()
    )

    assert run_zstd((server.root / "guc").read_bytes(), "-d") == CONTENT
    assert (local.root / "out").read_bytes() == CONTENT


@pytest.mark.parametrize("flags", [["-p", "2"], ["-stripe"]], ids=["parallel", "striped"])
def test_third_party_copy_compresses_only_on_the_wire(server, pki, flags):
    (server.root / "source").write_bytes(CONTENT)
    modules = ["-no-allo", "-smn", "zstd", "-smp", "compress", "-dmn", "zstd", "-dmp", "decompress"]
    name = f"sequential/copy{flags[0]}"

    run_globus_url_copy(*flags, *modules, server.url("source"), server.url(name), env=pki.env())

    assert (server.root / name).read_bytes() == CONTENT
    assert server.wait_for_record("transfer", path=f"/{name}")["bytes"] < len(CONTENT) / 2


def test_blocks_in_reverse_order_on_two_stripes_are_stored_with_checksum_of_output(server, ftp, compressed):
    upload = ModeEUpload(ftp, 'ESTO zstd="decompress" /striped', len(compressed), striped=True)

    upload.send(compressed, (4_400_000, len(compressed)), stripe=1).send(
        compressed, (1000, 4_400_000), (0, 1000)
    )
    reply = upload.finish_upload()

    assert (reply.code, upload.acknowledged_ranges) == (226, [])
    assert (server.root / "striped").read_bytes() == CONTENT
    assert ftp.command("CKSM ADLER32 0 -1 /striped").text == f"{zlib.adler32(CONTENT):08x}"


@pytest.mark.parametrize(
    ("ranges", "expected_message"),
    [
        ([(0, 10), (20, 100)], "has a gap"),
        ([(0, 90)], "ends after 90 of 100"),
        ([(0, 100), (5, 6)], "overlap"),
    ],
)
def test_incomplete_input_leaves_the_old_file(server, ftp, ranges, expected_message):
    (server.root / "old").write_bytes(b"old")

    reply = ModeEUpload(ftp, 'ESTO zstd="compress" /old', 100).send(CONTENT, *ranges).finish_upload()

    assert (reply.code, expected_message in reply.text) == (426, True), reply
    assert (server.root / "old").read_bytes() == b"old"
    assert list_staging_files(server) == []


@pytest.mark.parametrize(
    ("commands", "expected_code"),
    [
        (['ESTO zstd="compress" /plain/rejected'], 504),
        (['ESTO zip="member" /rejected'], 504),
        (['ESTO zstd="compress:99" /rejected'], 501),
        (["REST 1", 'ESTO zstd="compress" /rejected'], 554),
        (["REST 1", 'ERET zstd="compress" /rejected'], 554),
    ],
)
def test_unusable_module_is_rejected_before_any_data(server, ftp, commands, expected_code):
    with ftp.connect_passive():
        ftp.send(*commands)
        replies = [ftp.read_reply() for _ in commands]

    assert replies[-1].code == expected_code
    assert list(server.root.rglob("rejected")) == []


def test_bomb_fails_on_both_protocols_and_stores_nothing(server, ftp, dav):
    bomb = run_zstd(bytes(32 << 20)) * 20
    (server.root / "bomb.zst").write_bytes(bomb)

    upload_reply = ftp.upload('ESTO zstd="decompress" /exploded', bomb)
    put_response = dav("PUT", f"exploded{DECOMPRESS}", bomb)
    get_response = Dav(server).start_request("GET", f"bomb.zst{DECOMPRESS}")

    assert (upload_reply.code, put_response.status) == (552, 413)
    assert "1000 times its size" in upload_reply.text
    with pytest.raises(http.client.IncompleteRead):
        get_response.read()
    assert not (server.root / "exploded").exists()
    assert list_staging_files(server) == []


def test_put_reports_digest_of_stored_bytes_and_get_restores_the_content(server, dav):
    put_response = dav("PUT", f"https.zst{COMPRESS}", CONTENT, Want_Digest="adler32")
    head_response = dav("HEAD", f"https.zst{DECOMPRESS}")
    get_response = dav("GET", f"https.zst{DECOMPRESS}", Range="bytes=0-9")

    stored = (server.root / "https.zst").read_bytes()
    assert run_zstd(stored, "-d") == CONTENT
    assert put_response.headers["Digest"] == f"adler32={zlib.adler32(stored):08x}"
    assert (head_response.status, head_response.headers["Content-Length"]) == (200, None)
    assert (get_response.status, get_response.body == CONTENT) == (200, True)


@pytest.mark.parametrize(("is_stored_digest", "expected_status"), [(True, 201), (False, 412)])
def test_supplied_digest_is_compared_with_stored_bytes(dav, compressed, is_stored_digest, expected_status):
    digest = base64.b64encode(hashlib.md5(CONTENT if is_stored_digest else compressed).digest()).decode()

    response = dav("PUT", f"digest{DECOMPRESS}", compressed, Digest=f"md5={digest}")

    assert response.status == expected_status


def test_event_has_size_and_checksum_of_stored_bytes(dav, webhook, compressed):
    dav("PUT", f"events/file{DECOMPRESS}", compressed)

    payload = webhook.wait_for_event("/events/file")["payload"]
    assert (payload["bytes"], payload["checksum-adler"]) == (len(CONTENT), f"{zlib.adler32(CONTENT):08x}")


def test_quota_and_usage_count_stored_bytes(server, ftp, compressed):
    wait_until(lambda: ftp.command("SITE USAGE /quota").code == 250, "the first count of the export")

    expanded_status = Dav(server)("PUT", f"quota/expanded{DECOMPRESS}", compressed).status
    ftp.expect(f"ALLO {len(CONTENT)}", 200)
    compressed_reply = ftp.upload('ESTO zstd="compress" /quota/compressed', CONTENT)

    assert (expanded_status, compressed_reply.code) == (507, 226)
    [stored_file] = (server.root / "quota").iterdir()
    expected_usage = f"USAGE {stored_file.stat().st_size} "
    wait_until(lambda: expected_usage in ftp.command("SITE USAGE /quota").text, "the new usage")


def test_write_once_export_compares_stored_bytes(server, ftp):
    statuses = [
        Dav(server)("PUT", f"once/file{query}", body).status
        for query, body in [(COMPRESS, CONTENT), (COMPRESS, CONTENT), (COMPRESS, b"other")]
    ]
    plain_reply = ftp.upload("STOR /once/file", (server.root / "once/file").read_bytes())
    filtered_reply = ftp.upload('ESTO zstd="compress" /once/file', CONTENT)

    assert (statuses, plain_reply.code, filtered_reply.code) == ([201, 201, 409], 226, 226)


def test_get_of_invalid_or_empty_stream_has_its_own_status(server, dav):
    (server.root / "text").write_bytes(b"not compressed")
    (server.root / "empty.zst").write_bytes(run_zstd(b""))

    invalid_response, empty_response = dav("GET", f"text{DECOMPRESS}"), dav("GET", f"empty.zst{DECOMPRESS}")
    copy_response = dav("COPY", f"text{COMPRESS}", Destination=server.https_url("copy"))

    assert (invalid_response.status, b"invalid zstd data" in invalid_response.body) == (400, True)
    assert (empty_response.status, empty_response.body) == (200, b"")
    assert copy_response.status == 501


def test_http_1_0_get_through_filter_is_rejected_since_truncation_would_be_undetectable(server, dav):
    (server.root / "truncated.zst").write_bytes(run_zstd(bytes(1 << 20))[:-1])

    with dav.send_raw(f"GET {server.path('truncated.zst')}{DECOMPRESS} HTTP/1.0\r\n\r\n") as sock:
        status = read_status(sock)

    assert status == 505


def test_download_through_module_waits_for_recall(server, ftp, dav):
    for name in ("tape-gridftp", "tape-https"):
        (server.root / "annotated" / name).write_bytes(run_zstd(b"recalled"))
    with zipfile.ZipFile(server.root / "annotated/tape-zip", "w") as writer:
        writer.writestr("member", b"recalled")

    gridftp_data = ftp.download('ERET zstd="decompress" /annotated/tape-gridftp')
    filter_response = dav("GET", f"annotated/tape-https{DECOMPRESS}")
    function_response = dav("GET", "annotated/tape-zip?module=zip&arguments=member")

    assert gridftp_data == filter_response.body == function_response.body == b"recalled"


def test_get_serves_range_of_zip_member(server, dav):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
        writer.writestr("night 1/a&b", b"0123456789")
    (server.root / "a.zip").write_bytes(archive.getvalue())
    target = "a.zip?module=zip&arguments=night%201/a%26b"

    head_response, range_response = dav("HEAD", target), dav("GET", target, Range="bytes=2-4")
    unchanged_response = dav("GET", target, If_None_Match=head_response.headers["ETag"])

    assert head_response.headers["Content-Length"] == "10"
    assert (range_response.status, range_response.body, unchanged_response.status) == (206, b"234", 304)


def test_site_command_gets_arguments_and_path_and_is_audited(server, ftp):
    (server.root / "annotated/a file").touch()
    ftp.expect("CWD /annotated", 250)

    set_reply, get_reply = ftp.command("SITE setnote one 250 a file"), ftp.command("SITE GETNOTE a file")

    assert (set_reply.code, get_reply.lines) == (250, ["250-one", " 250", "250 End."])
    assert server.wait_for_record("audit", operation="site", result="ok")["path"] == "/annotated/a file"


def test_site_command_runs_on_session_of_another_class(ftp):
    reply = ftp.command("SITE ECHO /sessions/file")

    assert (reply.code, reply.text) == (250, "/file")


def test_site_help_after_reload_calls_no_plugin_on_the_reactor(server, ftp):
    marker = server.directory / "site-commands.loaded"
    server.reload()
    server.wait_for_record("reload", result="ok")
    marker.unlink()

    reply = ftp.command("SITE HELP")

    assert "SITE GETNOTE" in "".join(reply.lines)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("user", "line", "expected_code"),
    [
        ("bob", "SITE SETNOTE a b /annotated", 550),
        ("alice", "SITE SETNOTE a b /once", 550),
        ("alice", "SITE GETNOTE /annotated/missing", 550),
        ("alice", "SITE GETNOTE /plain", 504),
        ("alice", "SITE SETNOTE a /annotated", 501),
        ("alice", "SITE OTHER /annotated", 500),
    ],
)
def test_forbidden_or_malformed_site_command_is_rejected(server, pki, user, line, expected_code):
    with RawFtpClient.login(server, pki, user) as ftp:
        reply = ftp.command(line)

    assert reply.code == expected_code


def test_abor_wakes_reads_that_are_blocked_on_every_stream(server, ftp):
    (server.root / "annotated/wait-abor").write_bytes(CONTENT)
    ftp.expect("MODE E", 200)
    ftp.expect("OPTS RETR Parallelism=2,2,2;", 200)
    ftp.listen_active()
    ftp.send("RETR /annotated/wait-abor")
    wait_until(lambda: len(list(server.directory.glob("wait-abor-*.blocked"))) == 2, "two blocked reads")

    ftp.send("ABOR")

    assert ftp.read_final_reply().code == 426
    wait_until(lambda: len(list(server.directory.glob("wait-abor-*.cancelled"))) == 2, "two cancelled reads")


def test_https_disconnect_wakes_blocked_commit_and_abort_sees_no_signal(server, dav):
    dav.connection.request("PUT", "/annotated/wait-put", b"data")
    wait_until((server.directory / "wait-put.blocked").exists, "the blocked commit")

    dav.connection.close()

    assert "disconnected" in server.wait_for_record("transfer", path="/annotated/wait-put")["error"]
    assert (server.directory / "wait-put.cancelled").exists()
    assert (server.directory / "wait-put.aborted-without-signal").exists()
