"""Pipelined RETR and STOR commands that run as batches, and those that a batch leaves to the general path."""

import zlib

import pytest

from tests.faults.crashes import kill_nodes, wait_for_nodes
from tests.support.admin import get_status
from tests.support.cli import run_operator_command
from tests.support.files import snapshot_directory, write_random_file
from tests.support.globus import build_guc_command
from tests.support.mode_e_upload import ModeEUpload
from tests.support.processes import run_program, wait_until

CONTENTS = {"a": b"content a", "empty": b"", "c": b"content c"}
FIRST = {"first": b"first"}


def list_uploads(directory, contents=CONTENTS):
    return [(directory.path(name), content) for name, content in contents.items()]


def get_codes(replies):
    return [reply.code for reply in replies]


def read_final_codes(ftp, count):
    return [ftp.read_final_reply().code for _ in range(count)]


def test_pipelined_uploads_form_one_batch_with_two_replies_and_a_checksum_each(directory):
    pipeline = directory.open_uploads()

    pipeline.start_uploads(list_uploads(directory))
    codes = [pipeline.ftp.read_reply().code for _ in range(6)]
    records = directory.wait_for_transfers(4)[1:]

    assert codes == [125, 226] * 3
    assert directory.read_batches("store") == [list(CONTENTS)]
    assert directory.read_files() == FIRST | CONTENTS
    assert [(record["path"], record["bytes"], record["adler32"]) for record in records] == [
        (path, len(content), f"{zlib.adler32(content):08x}") for path, content in list_uploads(directory)
    ]


@pytest.mark.parametrize("stream_count", [1, 3])
def test_pipelined_downloads_form_one_batch(directory, stream_count):
    paths = [directory.write_file(name, content) for name, content in CONTENTS.items()]
    pipeline = directory.open_downloads(stream_count=stream_count)

    results = pipeline.fetch_files(paths)

    assert [(reply.code, content) for reply, content in results] == [(226, c) for c in CONTENTS.values()]
    assert directory.read_batches("read") == [list(CONTENTS)]


def test_client_that_sends_only_after_125_stores_every_file(directory):
    pipeline, codes = directory.open_uploads(), []

    pipeline.ftp.send(*(f"STOR {path}" for path, _ in list_uploads(directory)))
    for content in CONTENTS.values():
        codes.append(pipeline.ftp.read_reply().code)
        pipeline.send_contents([content])
        codes.append(pipeline.ftp.read_final_reply().code)

    assert codes == [125, 226] * 3
    assert directory.read_files() == FIRST | CONTENTS


def test_upload_shorter_than_its_allo_fails_and_one_of_that_size_is_a_batch(directory):
    pipeline, codes = directory.open_uploads(), []

    for name, size in (("exact", 4), ("short", 5)):
        pipeline.ftp.expect(f"ALLO {size}", 200)
        codes += get_codes(pipeline.store_files([(directory.path(name), b"data")]))

    assert codes[0] == 226 and codes[1] >= 400
    assert directory.read_batches("store") == [["exact"]]
    assert not (directory.root / "short").exists()


def test_acknowledged_download_arrives_although_later_pipelined_ones_fail(directory):
    content = bytes(range(256)) * 100
    paths = [directory.write_file("a", content), directory.path("missing"), directory.path("first")]
    pipeline = directory.open_downloads(receive_buffer_bytes=2048)  # the server's socket retains most of "a"

    pipeline.ftp.send(*(f"RETR {path}" for path in paths))
    codes = read_final_codes(pipeline.ftp, 3)
    received = pipeline.read_content()

    assert codes == [226, 550, 426]
    assert received == content
    assert pipeline.read_content() is None


def test_abor_of_hung_batch_fails_each_upload_and_publishes_none_later(directory, batch_log):
    pipeline = directory.open_uploads()
    batch_log.hung_barrier.close()
    pipeline.start_uploads(list_uploads(directory))
    batch_log.hung_barrier.wait_for_waiter()

    pipeline.ftp.send("ABOR")
    codes = read_final_codes(pipeline.ftp, 4)
    batch_log.hung_barrier.open()
    wait_until(lambda: not list(directory.root.glob(".*")), "the staging files to be removed")

    assert codes == [426, 426, 426, 226]
    assert directory.read_files() == FIRST


def test_disconnect_during_batch_logs_each_upload_as_failed_and_leaves_no_file(directory, batch_log):
    pipeline = directory.open_uploads()
    batch_log.cancellable_barrier.close()
    pipeline.start_uploads(list_uploads(directory))
    batch_log.cancellable_barrier.wait_for_waiter()

    pipeline.ftp.close()
    records = directory.wait_for_transfers(3, result="failed")

    assert [record["path"] for record in records] == [directory.path(name) for name in CONTENTS]
    assert directory.read_files() == FIRST
    assert get_status(directory.server)["transfers"] == []


def test_node_loss_during_batch_keeps_reply_order_and_retry_removes_staging_files(directory, batch_log):
    pipeline = directory.open_uploads()
    batch_log.hung_barrier.close()
    pipeline.start_uploads(list_uploads(directory), later_commands=["ALLO 1", "NOOP"])
    batch_log.hung_barrier.wait_for_waiter()

    kill_nodes(directory.server)
    codes = read_final_codes(pipeline.ftp, 5)
    batch_log.hung_barrier.open()
    wait_for_nodes(directory.server)
    retry_replies = directory.open_uploads().store_files(list_uploads(directory))

    assert codes == [451, 451, 451, 200, 200]
    assert get_codes(retry_replies) == [226] * 3
    assert directory.read_files() == FIRST | CONTENTS


def test_cancel_selects_blocked_batch_by_the_path_of_its_current_file(directory):
    paths = [directory.write_file("a", b"a"), directory.write_file("blocked", bytes(900_000))]
    pipeline = directory.open_downloads(receive_buffer_bytes=2048)
    pipeline.ftp.send(*(f"RETR {path}" for path in paths))
    early_codes = [pipeline.ftp.read_reply().code for _ in range(3)]

    result = run_operator_command(directory.server, "cancel", "--path", paths[1])

    assert early_codes == [125, 226, 125]
    assert f"\tcancelled\tRETR\t{paths[1]}\t" in result.stdout
    assert pipeline.ftp.read_reply().code == 426
    assert directory.read_batches("read") == [["a", "blocked"]]


def test_batch_on_write_once_export_stops_at_published_file(create_directory):
    directory = create_directory("once")
    directory.write_file("c", b"published")

    replies = directory.open_uploads().store_files(list_uploads(directory))

    assert get_codes(replies[:2]) == [226, 226] and "write-once" in replies[2].text
    assert directory.read_batches("store") == [["a", "empty"]]
    assert directory.read_files() == FIRST | CONTENTS | {"c": b"published"}


def test_batch_with_repeated_path_has_one_event_for_each_upload_with_data(create_directory, batch_webhook):
    directory = create_directory("events")
    uploads = [*list_uploads(directory), (directory.path("a"), b"new"), (directory.path("last"), b"last")]

    replies = directory.open_uploads().store_files(uploads)
    batch_webhook.wait_for_event(directory.path("last"))

    assert get_codes(replies) == [226] * 5
    assert directory.read_batches("store") == [list(CONTENTS), ["a", "last"]]
    assert directory.read_files() == FIRST | CONTENTS | {"a": b"new", "last": b"last"}
    assert batch_webhook.get_event_paths() == list(map(directory.path, ["first", "a", "c", "a", "last"]))


def test_pipelined_upload_invalidates_interrupted_upload_of_its_path(directory):
    path = directory.path("c")
    interrupted = ModeEUpload(directory.open_session(), f"STOR {path}", 8).send(b"old ")
    interrupted.disconnect_data()

    replies = directory.open_uploads().store_files(list_uploads(directory))
    resumed = ModeEUpload(directory.open_session(), f"STOR {path}", 8, [(0, 4)]).send(b"old text", (4, 8))

    assert interrupted.acknowledged_ranges == [(0, 4)]
    assert get_codes(replies) == [226] * 3
    assert resumed.finish_upload().code == 554
    assert directory.read_files() == FIRST | CONTENTS


def test_pipelined_file_in_export_that_requires_encryption_is_rejected(directory, create_directory):
    secret_path = create_directory("encrypted").write_file("secret", b"secret")
    paths = [directory.write_file("a", b"a"), secret_path]

    (_, content), (reply, secret) = directory.open_downloads().fetch_files(paths)

    assert (content, secret) == (b"a", None)
    assert "requires encrypted data" in reply.text
    assert directory.read_batches("read") == [["a"]]


def test_reload_that_removes_grants_ends_batches_and_repeated_requests(create_directory):
    directory = create_directory("revoked")
    server, path = directory.server, directory.write_file("a", b"a")
    uploads, downloads = directory.open_uploads(), directory.open_downloads()
    getter, putter, probe = (directory.open_dav() for _ in range(3))

    def transfer_files(content):
        return [
            uploads.store_files([(directory.path("stor"), content)])[0].code,
            downloads.fetch_files([path])[0][0].code,
            getter("GET", "a").status,
            putter("PUT", "put", content).status,
        ]

    codes_before = [transfer_files(b"old") for _ in range(2)]
    exports = server.settings["export"]
    no_grants = {"read": ["bob"], "write": ["bob"]}
    server.reload({"export": [item | no_grants if item["path"] == "/revoked" else item for item in exports]})
    wait_until(lambda: probe("HEAD", "a").status == 403, "the reload to reach the node")
    codes_after = transfer_files(b"new")

    assert codes_before == [[226, 226, 200, 201]] * 2
    assert codes_after == [550, 550, 403, 403]
    assert [len(directory.read_batches(method)) for method in ("read", "store")] == [3, 3]
    assert directory.read_files() == FIRST | {"a": b"a", "stor": b"old", "put": b"old"}


@pytest.mark.parametrize("flags", [["-dcpriv"], ["-p", "3"]], ids=["encrypted", "three streams"])
def test_globus_url_copy_of_tree_uses_batches_on_both_sides(create_directory, pki, flags):
    source, destination = create_directory("data"), create_directory("data")
    for index in range(40):
        source.write_file(f"file{index}", write_random_file(source.root / f"file{index}", index**3))
    command = build_guc_command("-r", "-fast", "-pp", *flags)

    run_program(*command, source.server.url(), destination.server.url(), env=pki.env("alice"))

    assert snapshot_directory(destination.root) == snapshot_directory(source.root)
    assert source.read_batches("read") and destination.read_batches("store")
