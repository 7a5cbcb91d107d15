import contextlib
import itertools
import os
import random
import signal
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults.blocking_dsi import Barrier, deny_delete_after_copy
from tests.support.admin import get_metric, get_page, wait_for_problem
from tests.support.curl import request_https_status
from tests.support.endpoint import GFTPD, Endpoint
from tests.support.files import write_random_file
from tests.support.ftp_client import RawFtpClient
from tests.support.globus import run_globus_url_copy
from tests.support.mode_e_blocks import encode_block, encode_last_block
from tests.support.mode_e_upload import ModeEUpload
from tests.support.processes import allocate_port, run_program, wait_until
from tests.support.storage_servers import MinIO
from tests.support.stream_upload import StreamUpload, rename_path, store_file


def make_event_settings(webhook, **settings):
    return {"events": {"webhook": webhook.url, **settings}}


def get_file_fields(event):
    return tuple(event["payload"][key] for key in ("path", "bytes", "checksum-adler"))


def make_file_fields(path, content):
    return path, len(content), f"{zlib.adler32(content):08x}"


def wait_for_empty_outbox(server):
    wait_until(lambda: get_metric(server, "gftpd_events_pending") == 0, "an empty outbox")


def test_kafka_receives_event_on_topic_of_export(start_with_exports, broker, local, pki):
    events = {"kafka": broker.address, "base_url": "davs://data.example.org:8443/"}
    server = start_with_exports(raw={"events": events}, products={"events": events | {"topic": "made"}})
    content = write_random_file(local.root / "f", 3_000_000)

    run_globus_url_copy("-p", 4, "-cd", local.url("f"), server.url("raw/night 1/f"), env=pki.env())
    run_globus_url_copy(local.url("f"), server.url("products/g"), env=pki.env())
    wait_for_empty_outbox(server)

    [event] = broker.read("raw")
    assert event["event_type"] == "transfer-done"
    assert event["payload"] == {
        "dst-rse": "raw",
        "name": "night 1/f",
        "dst-url": "davs://data.example.org:8443/raw/night%201/f",
        "bytes": 3_000_000,
        "checksum-adler": f"{zlib.adler32(content):08x}",
        "export": "/raw",
        "path": "/raw/night 1/f",
        "user": "alice",
        "subject": pki.subject("alice"),
    }
    assert [get_file_fields(event) for event in broker.read("made")] == [
        make_file_fields("/products/g", content)
    ]


def test_broker_outage_blocks_no_upload_and_loses_no_event(start_with_exports, broker, pki):
    options = {"sasl.password": "s3cret"}
    server = start_with_exports(
        raw={"events": {"kafka": f"127.0.0.1:{allocate_port()}", "timeout": 0.5, "kafka_options": options}}
    )
    with RawFtpClient.login(server, pki) as ftp:
        reply_codes = [store_file(ftp, f"/raw/{index}", b"data").code for index in range(5)]
        assert reply_codes == [226] * 5
    wait_for_problem(server, "Connection refused")
    assert get_metric(server, "gftpd_events_pending") == 5
    server.kill()

    server.settings["export"][0]["events"] = {"kafka": broker.address}
    server.update_config({})
    wait_for_empty_outbox(server.start())

    assert sorted(map(get_file_fields, broker.read("raw"))) == [
        make_file_fields(f"/raw/{index}", b"data") for index in range(5)
    ]
    assert "s3cret" not in server.read_log()


def test_only_files_published_under_final_name_emit_events(start_with_exports, webhook, pki):
    server = start_with_exports(
        raw={"write_once": True, **make_event_settings(webhook, headers={"Authorization": "Bearer abc"})}
    )
    with RawFtpClient.login(server, pki) as ftp:
        store_file(ftp, "/raw/butler", b"")
        store_file(ftp, "/raw/butler", b"full")
        store_file(ftp, "/raw/a.rucio.upload", b"renamed")
        rename_path(ftp, "/raw/a.rucio.upload", "/raw/.tmp.a")
        reply = rename_path(ftp, "/raw/.tmp.a", "/raw/butler")
        assert reply.code == 553
        rename_path(ftp, "/raw/.tmp.a", "/raw/a")
        store_file(ftp, "/raw/.tmp.abandoned", b"never")
        ftp.expect("ALLO 100", 200)
        reply = ftp.upload("STOR /raw/short", b"too little")
        assert reply.code == 426
        ftp.expect("SCKS ADLER32 00000001", 200)
        reply = store_file(ftp, "/raw/corrupt", b"other")
        assert reply.code == 550
    uploads = [StreamUpload(server, pki, "raw/contended", b"same").wait_until_started() for _ in "12"]
    reply_codes = [upload.finish_upload().code for upload in uploads]
    assert reply_codes == [226, 226]  # the second is identical, so it changes nothing
    wait_for_empty_outbox(server)

    assert list(map(get_file_fields, webhook.events)) == [
        make_file_fields("/raw/butler", b"full"),
        make_file_fields("/raw/a", b"renamed"),
        make_file_fields("/raw/contended", b"same"),
    ]
    assert b"\r\nAuthorization: Bearer abc\r\n" in webhook.last_request_head


def test_write_once_and_events_work_on_s3(start_with_exports, webhook, local, pki, tmp_path):
    content = write_random_file(local.root / "f", 1_000_000)
    with MinIO(tmp_path / "minio") as minio:
        options = minio.create_bucket()
        server = start_with_exports(
            raw={"dsi": "s3", "options": options, "write_once": True, **make_event_settings(webhook)}
        )
        run_globus_url_copy("-p", 3, local.url("f"), server.url("raw/f.rucio.upload"), env=pki.env())
        with RawFtpClient.login(server, pki) as ftp:
            reply = rename_path(ftp, "/raw/f.rucio.upload", "/raw/f")
            assert reply.code == 250
            reply_codes = (store_file(ftp, "/raw/f", b"forged").code, ftp.command("DELE /raw/f").code)
            assert reply_codes == (553, 550)
            downloaded = ftp.download("RETR /raw/f")
            assert downloaded == content
            uploads = [
                StreamUpload(server, pki, "raw/contended", name).wait_until_started()
                for name in (b"one", b"two")
            ]
            reply_codes = [upload.finish_upload().code for upload in uploads]
            assert reply_codes == [226, 553]
            wait_for_empty_outbox(server)
            run_program(GFTPD, "remove", "--config", server.config_file, "--reason", "a test", "/raw/f")
            reply = ftp.command("SIZE /raw/f")
            assert reply.code == 550

    assert list(map(get_file_fields, webhook.events)) == [
        make_file_fields("/raw/f", content),
        make_file_fields("/raw/contended", b"one"),
    ]
    assert options["secret_key"] not in server.read_log() + get_page(server, "/").data.decode()


def test_resume_after_lost_226_repeats_event_id(start_with_exports, webhook, pki):
    server = start_with_exports(
        {"gridftp": {"marker_interval": 0.05}}, raw={"write_once": True, **make_event_settings(webhook)}
    )
    with RawFtpClient.login(server, pki) as ftp:
        upload = ModeEUpload(ftp, "STOR /raw/f", 8).send(b"exposure", (0, 4)).wait_for_marker((0, 4))
        codes = [upload.send(b"exposure", (4, 8)).finish_upload().code]
        codes.append(ModeEUpload(ftp, "STOR /raw/f", 8, [(0, 8)]).finish_upload().code)
    wait_for_empty_outbox(server)

    assert codes == [226, 226]
    assert webhook.events[0]["id"] == webhook.events[1]["id"]
    assert set(map(get_file_fields, webhook.events)) == {make_file_fields("/raw/f", b"exposure")}


def test_pipelined_uploads_emit_one_event_each_in_order(start_with_exports, webhook, pki):
    server = start_with_exports(d=make_event_settings(webhook))
    names = ["first", "a", "b", "a", ".tmp.c", "a", *map(str, range(20)), "b"]
    files = [(f"/d/{name}", b"%d" % index) for index, name in enumerate(names)]
    with RawFtpClient.login(server, pki) as ftp:
        ftp.expect("MODE E", 200)
        ftp.connect_passive().sendall(
            b"".join(encode_block(data) + encode_last_block(1) for _, data in files)
        )
        ftp.send(*(f"STOR {path}" for path, _ in files))
        reply_codes = {ftp.read_final_reply().code for _ in files}
    wait_for_empty_outbox(server)

    assert reply_codes == {226}
    assert list(map(get_file_fields, webhook.events)) == [
        make_file_fields(path, data) for path, data in files if ".tmp." not in path
    ]
    assert {f"/d/{path.name}": path.read_bytes() for path in (server.root / "d").iterdir()} == dict(files)


def test_appe_emits_event_with_checksum_of_whole_file(start_with_exports, webhook, pki):
    server = start_with_exports(d=make_event_settings(webhook))
    (server.root / "d/f").write_bytes(b"head ")
    with RawFtpClient.login(server, pki) as ftp:
        reply = ftp.upload("APPE /d/f", b"tail")
        assert reply.code == 226

    assert get_file_fields(webhook.wait_for_event("/d/f")) == make_file_fields("/d/f", b"head tail")


def test_https_put_and_move_emit_events_unless_file_is_empty(start_with_exports, webhook, pki):
    server = start_with_exports({"https": {}}, d=make_event_settings(webhook))

    for name, body in itertools.product(("d/a", "d/.tmp.1.b"), ("", "data")):
        request_https_status(server, pki, name, body=body)
    request_https_status(
        server, pki, "d/.tmp.1.b", "-X", "MOVE", "-H", f"Destination: {server.https_url('d/b')}"
    )
    wait_for_empty_outbox(server)

    assert list(map(get_file_fields, webhook.events)) == [
        make_file_fields("/d/a", b"data"),
        make_file_fields("/d/b", b"data"),
    ]


def test_non_utf8_name_gives_escaped_path_and_exact_url(start_with_exports, webhook, pki):
    server = start_with_exports(d=make_event_settings(webhook))
    with RawFtpClient.login(server, pki) as ftp:
        store_file(ftp, os.fsdecode(b'/d/caf\xe9 "x"'), b"data")

    assert webhook.wait_for_event('/d/caf\\xe9 "x"')["payload"]["dst-url"].endswith("/d/caf%E9%20%22x%22")


def test_failing_webhook_is_reported_and_receives_same_event_again(start_with_exports, stopped_webhook, pki):
    webhook, server = stopped_webhook, start_with_exports(d=make_event_settings(stopped_webhook, timeout=0.5))
    reply = StreamUpload(server, pki, "d/f", b"data").finish_upload()
    assert reply.code == 226

    wait_for_problem(server, "webhook: Connection refused")
    webhook.status = 500
    webhook.can_respond.clear()
    webhook.start()
    server.reload()  # ends the backoff delay
    wait_for_problem(server, "webhook: no response in 0.5 s")
    webhook.can_respond.set()
    server.reload()
    wait_for_problem(server, "status 500")
    page_content = b"".join(
        get_page(server, page).data for page in ("/", "/healthz", "/metrics", "/status.json")
    )
    server.kill()
    webhook.status = 200
    server.start()

    assert webhook.wait_for_event("/d/f") == webhook.rejected_events[0]
    assert "s3cret" not in page_content.decode() + server.read_log()


def test_full_outbox_rejects_uploads_to_its_export_until_delivery(start_with_exports, stopped_webhook, pki):
    server = start_with_exports(raw=make_event_settings(stopped_webhook, max_pending=2), products={})
    (server.root / "raw/.tmp.f").write_bytes(b"data")
    with RawFtpClient.login(server, pki) as ftp:
        replies = [store_file(ftp, path, b"data") for path in ("/raw/1", "/raw/2", "/raw/3", "/products/1")]
        assert [reply.code for reply in replies] == [226, 226, 451, 226]
        assert "outbox" in replies[2].text and "outbox" in rename_path(ftp, "/raw/.tmp.f", "/raw/f").text
        wait_for_problem(server, "outbox is full")

        stopped_webhook.start()
        wait_for_empty_outbox(server)

        last_reply = store_file(ftp, "/raw/3", b"data")
        assert last_reply.code == 226
    stopped_webhook.wait_for_event("/raw/3")
    assert stopped_webhook.get_event_paths() == ["/raw/1", "/raw/2", "/raw/3"]


@pytest.mark.parametrize(
    ("crash_time", "killed_process", "by_rename"),
    [
        ("before", "all", False),
        ("after", "all", False),
        ("after", "node", False),
        ("before", "node", True),
        ("after", "all", True),
    ],
)
def test_crash_around_publish_emits_event_only_if_file_was_published(
    start_blocking_endpoint, webhook, pki, crash_time, killed_process, by_rename
):
    server = start_blocking_endpoint(**make_event_settings(webhook))
    root = server.root
    (root / "f").write_bytes(b"old!")
    (root / ".tmp.f").write_bytes(b"new!")
    barrier = Barrier(root, f"{crash_time}-change").close()
    if by_rename:
        (ftp := RawFtpClient.login(server, pki)).send("RNFR /.tmp.f", "RNTO /f")
    else:
        (upload := StreamUpload(server, pki, "f", b"new!")).send_all()
        ftp = upload.ftp
    barrier.wait_for_waiter()

    server.kill() if killed_process == "all" else os.kill(server.node_pids()[0], signal.SIGKILL)
    barrier.open()
    if killed_process == "all":
        server.start()
    else:
        server.wait_for_record("node", state="gone")  # otherwise the reload could fail on that node
    if crash_time == "before":
        server.reload({"limits": {"stall_timeout": 0.5}})  # bounds the wait for a late publish
    wait_for_empty_outbox(server)

    ftp.close()
    assert (root / "f").read_bytes() == (b"new!" if crash_time == "after" else b"old!")
    assert list(map(get_file_fields, webhook.events)) == [make_file_fields("/f", b"new!")] * (
        crash_time == "after"
    )


def test_failed_rename_that_published_its_copy_emits_event(start_blocking_endpoint, webhook, pki):
    server = start_blocking_endpoint(**make_event_settings(webhook))
    (server.root / ".tmp.f").write_bytes(b"new!")
    deny_delete_after_copy(server.root)

    with RawFtpClient.login(server, pki) as ftp:
        reply = rename_path(ftp, "/.tmp.f", "/f")
        assert reply.code == 550
    wait_for_empty_outbox(server)

    assert list(map(get_file_fields, webhook.events)) == [make_file_fields("/f", b"new!")]


def test_random_kills_leave_exactly_one_event_id_per_published_file(start_with_exports, broker, pki):
    server = start_with_exports({"nodes": {"local": 2}}, raw={"events": {"kafka": broker.address}})
    numbers = itertools.count()

    def upload_until_disconnected():
        with contextlib.suppress(OSError, EOFError, AssertionError), RawFtpClient.login(server, pki) as ftp:
            for number in numbers:
                path, suffix = f"/raw/{number}", ".rucio.upload" * (number % 2)
                reply = store_file(ftp, path + suffix, os.urandom(1 + number % 5000))
                assert reply.code == 226
                assert not suffix or rename_path(ftp, path + suffix, path).code == 250

    def list_published():
        return [path for path in (server.root / "raw").iterdir() if path.name.isdecimal()]

    for killed_process in ("all", "front end", "node", "all"):
        with ThreadPoolExecutor() as pool:
            min_count = len(list_published()) + random.randrange(10, 60)
            for _ in range(4):
                pool.submit(upload_until_disconnected)
            try:
                wait_until(lambda min_count=min_count: len(list_published()) >= min_count, "some uploads")
                if killed_process != "all":
                    os.kill(
                        server.pid if killed_process == "front end" else server.node_pids()[0], signal.SIGKILL
                    )
                if killed_process == "node":
                    wait_until(
                        lambda min_count=min_count: len(list_published()) >= min_count + 30, "more uploads"
                    )
            finally:
                server.kill()
        server.start()
    server.reload({"limits": {"stall_timeout": 2}})
    wait_for_empty_outbox(server)

    events = broker.read("raw")
    assert set(map(get_file_fields, events)) == {
        make_file_fields(f"/raw/{path.name}", path.read_bytes()) for path in list_published()
    }
    assert len({event["id"] for event in events}) == len(list_published())


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ({}, "either `kafka` or `webhook`"),
        ({"kafka": "127.0.0.1:1", "webhook": "http://127.0.0.1/"}, "either `kafka` or `webhook`"),
        ({"webhook": "ftp://127.0.0.1/s3cret"}, "webhook: expected"),
        ({"webhook": "http://me:s3cret@127.0.0.1/"}, "webhook: expected"),
        ({"webhook": "http://127.0.0.1/", "headers": {"X": "s3cret\r\nY: z"}}, "headers:"),
        ({"kafka": "127.0.0.1:1", "topic": "a b"}, "events.topic"),
        ({"kafka": "127.0.0.1:1", "kafka_options": {"security.protocol": "s3cret"}}, "security.protocol"),
    ],
)
def test_invalid_destination_stops_startup_without_leaking_secrets(tmp_path, pki, events, message):
    server = Endpoint(tmp_path, pki)
    server.update_config({"export": [server.make_export() | {"events": events}]})

    result = run_program(GFTPD, "serve", "--config", server.config_file, check=False)

    assert result.returncode == 2 and message in result.stderr and "s3cret" not in result.stderr
