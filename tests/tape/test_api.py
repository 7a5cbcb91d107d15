"""The Tape REST API, SITE STAGE and offline files, on a running endpoint."""

import base64
import json
import os
import zlib
from urllib.parse import quote

import pytest

from tests.support.ftp_client import RawFtpClient
from tests.support.processes import wait_until
from tests.tape.api_client import API_PATH, TapeClient

CONTENT = os.urandom(100_000)


def test_discovery_document_needs_no_credential_and_names_requested_host(server):
    connection = TapeClient(server, user=None).connection

    connection.request("GET", API_PATH, headers={"Host": "tape.example.org:443"})
    document = json.loads(connection.getresponse().read())

    assert document["sitename"] == "tape.example.org"
    assert document["endpoints"] == [
        {"uri": f"https://tape.example.org:443{API_PATH}/v1", "version": "v1", "metadata": {}}
    ]


def test_stage_request_is_pending_until_recall_ends_and_then_file_is_readable(client, library):
    client.put_offline_file("file", CONTENT)
    library.block_command("recall")

    response = client.call_api("POST", "stage/", {"files": [{"path": client.encode_path("file")}]})
    request_id = json.loads(response.body)["requestId"]
    wait_until(lambda: client.get_states(request_id) == ["STARTED"], "the recall to start")
    pending = client.get_progress(request_id)
    library.restore_command("recall")
    [file] = client.wait_for_request(request_id)

    assert response.status == 201
    assert response.headers["Location"].endswith(f"{API_PATH}/v1/stage/{request_id}")
    assert pending.keys() == {"id", "createdAt", "startedAt", "files"}
    assert file.keys() == {"path", "state", "startedAt", "finishedAt"}
    assert (file["path"], file["state"]) == (client.encode_path("file"), "COMPLETED")
    assert client("GET", "file").body == CONTENT


def test_offline_file_has_metadata_and_stored_checksum_without_recall(client, server, library, pki):
    client.put_offline_file("file", CONTENT)
    adler32, path = f"{zlib.adler32(CONTENT):08x}", server.path("file")

    head, md5_head = (client("HEAD", "file", Want_Digest=name) for name in ("adler32", "md5"))
    listing = client("PROPFIND", "", Depth=1)
    with RawFtpClient.login(server, pki) as ftp:
        replies = [ftp.command(f"{verb} {path}") for verb in ("SIZE", "CKSM ADLER32 0 -1", "CKSM MD5 0 -1")]

    assert (head.headers["Content-Length"], head.headers["Digest"]) == (
        str(len(CONTENT)),
        f"adler32={adler32}",
    )
    assert (md5_head.status, md5_head.headers["Digest"]) == (200, None)
    assert f">{len(CONTENT)}<".encode() in listing.body
    assert [reply.text for reply in replies[:2]] == [str(len(CONTENT)), adler32]
    assert replies[2].code == 451
    assert client.get_locality("file") == "TAPE"
    assert path not in library.list_paths("recall")


def test_read_of_offline_file_fails_at_once_with_retryable_error(client, server, pki):
    client.put_offline_file("file", CONTENT)

    get = client("GET", "file")
    copy = client("COPY", "file", Destination=server.path("copy"))
    with RawFtpClient.login(server, pki) as ftp:
        ftp.connect_passive()
        retr = ftp.command(f"RETR {server.path('file')}")

    assert (get.status, copy.status, retr.code) == (503, 503, 451)
    assert b"offline" in get.body and "offline" in retr.text
    assert not (server.root / "copy").exists()


def test_invalid_files_fail_alone_with_their_causes(client, server):
    client.put_offline_file("file", CONTENT)
    client("PUT", "empty", b"")
    causes = {
        client.encode_path("missing"): "No such file",
        client.encode_path("empty"): "the file is empty",
        server.prefix: "Is a directory",
        "/private/file": "no read grant",
        "relative": "must be absolute",
        "/line%0Abreak": "line break",
        "/raw\nbreak\0": "line break",
        "/.gftpd-hsm/lock": "reserved",
        "/" + "x" * 5000: "too long",
    }
    paths = [*causes, "/disk/file", client.encode_path("file")]

    response = client.call_api("POST", "stage", {"files": [{"path": path} for path in paths]})
    files = client.wait_for_request(json.loads(response.body)["requestId"])

    assert [file["path"] for file in files] == paths
    assert [file["state"] for file in files] == ["FAILED"] * len(causes) + ["COMPLETED"] * 2
    assert [
        cause for file, cause in zip(files, causes.values(), strict=False) if cause not in file["error"]
    ] == []


def test_archiveinfo_echoes_each_path_once_with_its_locality(client, server, library):
    client.put_offline_file("a b-é", CONTENT)
    library.block_command("archive")
    client("PUT", "new", CONTENT)
    client("PUT", "empty", b"")
    offline, new, empty, missing = map(client.encode_path, ["a b-é", "new", "empty", "missing"])

    response = client.call_api(
        "POST", "archiveinfo/", {"paths": [offline, f"/{offline}", new, empty, "/disk/file", missing]}
    )

    assert json.loads(response.body) == [
        {"path": offline, "locality": "TAPE"},
        {"path": new, "locality": "DISK"},
        {"path": empty, "locality": "NONE"},
        {"path": "/disk/file", "locality": "DISK"},
        {"path": missing, "error": "No such file or directory"},
    ]


def test_file_is_evicted_only_after_last_pin_is_released(client, server):
    client.put_offline_file("file", CONTENT)
    bob = TapeClient(server, "bob")
    alice_id, bob_id = client.stage_files("file"), bob.stage_files("file")
    client.wait_for_request(alice_id)
    bob.wait_for_request(bob_id)

    for request_id in (alice_id, bob_id, "gfal2-placeholder-id"):
        assert client.post_paths(f"release/{request_id}", "file").status == 200
    locality_with_bobs_pin = client.get_locality("file")
    bob.call_api("DELETE", f"stage/{bob_id}")

    assert locality_with_bobs_pin == "DISK_AND_TAPE"
    assert client.get_locality("file") == "TAPE"
    assert bob.call_api("GET", f"stage/{bob_id}").status == 404


def test_pin_ends_after_disk_lifetime(client):
    client.put_offline_file("file", CONTENT)
    client.wait_for_request(client.stage_files("file", diskLifetime="PT0.01S"))

    wait_until(
        lambda: client.post_paths("release/none", "file") and client.get_locality("file") == "TAPE",
        "eviction",
    )

    assert client("GET", "file").status == 503


def test_cancel_ends_only_named_file_of_that_request(client, library):
    client.put_offline_files(["shared", "kept"], CONTENT)
    library.block_command("recall")
    request_id, other_id = client.stage_files("shared", "kept"), client.stage_files("shared")

    rejected = client.post_paths(f"stage/{request_id}/cancel", "kept", "other")
    accepted = client.post_paths(f"stage/{request_id}/cancel", "shared")
    library.restore_command("recall")

    assert (rejected.status, accepted.status) == (400, 200)
    assert [file["state"] for file in client.wait_for_request(request_id)] == ["CANCELLED", "COMPLETED"]
    assert [file["state"] for file in client.wait_for_request(other_id)] == ["COMPLETED"]


def test_failed_recall_gives_cause_in_poll_and_site_stage_and_log(client, server, library, pki):
    client.put_offline_file("file", CONTENT)
    library.inject_code(
        "recall", "print(json.dumps({'id': requests[0]['id'], 'error': 'tape\\r\\n250 torn'})); sys.exit()"
    )

    [file] = client.wait_for_request(client.stage_files("file"))
    with RawFtpClient.login(server, pki) as ftp:
        reply = ftp.command(f"SITE STAGE 60 {server.path('file')}")

    assert (file["state"], file["error"]) == (
        "FAILED",
        "Input/output error: recall_command failed: tape 250 torn",
    )
    assert reply.lines == [f"550 {file['error']}"]
    assert "tape 250 torn" in server.wait_for_record("plugin", plugin="hsm")["error"]
    assert server.wait_for_record("recall", path=server.path("file"))["error"] == file["error"]


def test_other_client_may_poll_but_not_cancel_or_delete(client, server):
    client("PUT", "file", CONTENT)
    request_id, bob = client.stage_files("file"), TapeClient(server, "bob")

    responses = [
        bob.call_api("GET", f"stage/{request_id}"),
        bob.post_paths(f"stage/{request_id}/cancel", "file"),
        bob.call_api("DELETE", f"stage/{request_id}"),
    ]

    assert [response.status for response in responses] == [200, 403, 403]


def test_poll_by_other_client_omits_files_outside_its_grants(client, server):
    bob, files = TapeClient(server, "bob"), [{"path": "/private/file"}, {"path": "/disk/file"}]
    request_id = json.loads(bob.call_api("POST", "stage", {"files": files}).body)["requestId"]

    progress = client.get_progress(request_id)

    assert [file["path"] for file in progress["files"]] == ["/disk/file"]


def test_anonymous_client_may_only_query_public_files(server):
    anonymous = TapeClient(server, user=None)

    stage = anonymous.call_api("POST", "stage", {"files": [{"path": "/disk/file"}]})
    info = anonymous.call_api("POST", "archiveinfo", {"paths": ["/disk/file", "/private/file"]})

    assert (stage.status, stage.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert [sorted(file) for file in json.loads(info.body)] == [["locality", "path"], ["error", "path"]]


@pytest.mark.parametrize(
    ("scope_name", "expected_results"),
    [
        ("storage.stage", ["COMPLETED", "DISK_AND_TAPE", 200, 200, 403]),
        ("storage.poll", ["FAILED", "TAPE", 200, 403, 403]),
        ("storage.read", ["FAILED", "Permission denied: the token does not allow poll here", 403, 403, 503]),
    ],
)
def test_token_scope_selects_allowed_calls(client, server, tape_issuer, scope_name, expected_results):
    client.put_offline_file("file", CONTENT)
    client("PUT", "other", CONTENT)
    alices_id = client.stage_files("other")
    bearer = TapeClient(server, token=tape_issuer.issue_token({"scope": f"{scope_name}:{server.prefix}"}))

    request_id = bearer.stage_files("file")
    results = [
        bearer.wait_for_request(request_id)[0]["state"],
        bearer.get_locality("file"),
        bearer.call_api("GET", f"stage/{alices_id}").status,
        bearer.post_paths(f"release/{request_id}", "file").status,
        bearer("GET", "file").status,
    ]

    assert results == expected_results


def test_symbolic_link_is_staged_only_within_token_scope(client, server, tape_issuer):
    client.put_offline_files(["outside", "scope/inside"], CONTENT)
    (server.root / "scope/to-outside").symlink_to("../outside")
    (server.root / "scope/to-inside").symlink_to("inside")
    bearer = TapeClient(
        server, token=tape_issuer.issue_token({"scope": f"storage.stage:{server.path('scope')}"})
    )

    files = bearer.wait_for_request(bearer.stage_files("outside", "scope/to-outside", "scope/to-inside"))

    assert [file["state"] for file in files] == ["FAILED", "FAILED", "COMPLETED"]
    assert [client.get_locality(name) for name in ("outside", "scope/inside")] == ["TAPE", "DISK_AND_TAPE"]


@pytest.mark.parametrize(
    ("method", "resource", "body", "expected_status", "expected_detail"),
    [
        ("POST", "stage", b"", 400, "invalid"),
        ("POST", "stage", b'{"files": [{"path": "/\xff"}]}', 400, "invalid"),
        ("POST", "stage", b'{"x": ' + b"[" * 100_000, 400, "nested"),
        ("POST", "stage", {"files": []}, 400, "length >= 1"),
        ("POST", "stage", {"files": [{"path": 1}]}, 400, "$.files[0].path"),
        ("POST", "stage", {"files": [{"path": "/f", "diskLifetime": "soon"}]}, 400, "diskLifetime"),
        ("POST", "stage", {"files": [{"path": "/f", "diskLifetime": "-PT1H"}]}, 400, "diskLifetime"),
        ("POST", "stage", {"files": [{"path": "/f"}] * 1001}, 400, "length <= 1000"),
        (
            "POST",
            "stage",
            {"files": [{"path": f"/run/{n:08}"} for n in range(100_000)]},
            413,
            "2097152 bytes",
        ),
        ("POST", "archiveinfo", {"paths": ["/f"] * 100_000}, 400, "length <= 1000"),
        ("GET", "stage/00000000-0000-0000-0000-000000000000", None, 404, "no stage request"),
        ("DELETE", "stage/%ff", None, 404, "no stage request"),
        ("POST", "release/%ff", {"paths": ["/private/file"]}, 403, "no read grant"),
        ("GET", "stage", None, 405, "method"),
        ("GET", "other", None, 404, "no such resource"),
    ],
    ids=lambda value: value if isinstance(value, str | int) else "body",
)
def test_invalid_call_gets_problem_document(client, method, resource, body, expected_status, expected_detail):
    response = client.call_api(method, resource, body)

    assert (response.status, response.headers["Content-Type"]) == (
        expected_status,
        "application/problem+json",
    )
    assert json.loads(response.body)["status"] == expected_status
    assert expected_detail in json.loads(response.body)["detail"]


def test_request_with_1000_files_and_byte_order_mark_is_accepted(client):
    files = [{"path": f"/disk/{'x' * 200}{index}", "targetedMetadata": {"site": {}}} for index in range(1000)]
    body = json.dumps({"files": files}, indent=1).replace("\n", "\r\n").encode("utf-8-sig")

    response = client.call_api("POST", "stage", body)

    assert len(client.wait_for_request(json.loads(response.body)["requestId"])) == 1000


def test_site_stage_returns_450_until_file_is_online(client, server, library, pki):
    client.put_offline_file("a file", CONTENT)
    library.block_command("recall")
    path = server.path("a file")

    with RawFtpClient.login(server, pki) as first, RawFtpClient.login(server, pki) as second:
        pending = [ftp.command(f"SITE STAGE 0 {path}").code for ftp in (first, second)]
        library.restore_command("recall")
        finished = second.command(f"SITE STAGE 60 {path}").code

    assert (pending, finished) == ([450, 450], 250)
    assert library.list_paths("recall").count(path) == 1
    assert client("GET", quote("a file")).body == CONTENT


def test_site_stage_without_tape_file_returns_250_or_error(server, pki):
    arguments = [
        "0 /disk/file",
        "0 /disk",
        "0 /disk/missing",
        "0 /private/file",
        "/disk/file",
        "x /disk/file",
    ]

    with RawFtpClient.login(server, pki) as ftp:
        codes = [ftp.command(f"SITE STAGE {argument}").code for argument in arguments]

    assert codes == [250, 250, 550, 550, 501, 501]


def test_archive_metadata_of_put_and_pull_reaches_archive_command(client, server, library):
    metadata = {"collocation_hints": {"0": "night 1"}}
    header = base64.b64encode(json.dumps(metadata).encode()).decode()

    client("PUT", "put", CONTENT, ArchiveMetadata=header)
    client("COPY", "pull", Source=f"https://localhost:{server.https_port}/disk/file", TransferMetadata=header)
    for name in ("put", "pull"):
        client.wait_for_locality(name, "DISK_AND_TAPE")

    requests = [request for request in library.list_requests("archive") if server.prefix in request["path"]]
    assert [request["metadata"] for request in requests] == [metadata, metadata]


@pytest.mark.parametrize(
    "document",
    [b"{", b"\xff", b'"%s"' % (b"x" * 2048), b"[" * 1000 + b"]" * 1000, b"NaN", b"1e999", None],
    ids=["truncated", "not-utf-8", "long", "nested", "nan", "infinite", "not-base64"],
)
def test_malformed_archive_metadata_returns_400_and_stores_nothing(client, server, document):
    header = base64.b64encode(document).decode() if document else "not base64!"

    response = client("PUT", "file", b"data", ArchiveMetadata=header)

    assert (response.status, b"ArchiveMetadata" in response.body) == (400, True)
    assert list(server.root.iterdir()) == []


def test_faulty_plugin_fails_only_its_files_and_transient_error_is_retried(client, server):
    server.expect_bug("injected fault")

    def stage_with_disk_file(path):
        response = client.call_api("POST", "stage", {"files": [{"path": path}, {"path": "/disk/file"}]})
        file, disk_file = client.wait_for_request(json.loads(response.body)["requestId"])
        return file.get("error", file["state"]).removeprefix("Input/output error: "), disk_file["state"]

    results = [stage_with_disk_file(f"/faulty/{name}") for name in ("flaky", "lost", "no-results", "raises")]
    localities = json.loads(client.call_api("POST", "archiveinfo", {"paths": ["/faulty/flaky"]}).body)

    assert results == [
        ("COMPLETED", "COMPLETED"),
        ("the storage has lost the file's data", "COMPLETED"),
        ("the plugin returned 0 results for 1 paths", "COMPLETED"),
        ("internal error (KeyError); the server's log has the details", "COMPLETED"),
    ]
    assert localities == [{"path": "/faulty/flaky", "locality": "UNAVAILABLE"}]
