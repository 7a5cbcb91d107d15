"""WebDAV-specific plugin behaviour, on XRootD and on Apache behind a fault-injecting relay."""

import base64
import contextlib
import errno
import gzip
import hashlib
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import pytest

from dsi_plugins.http_connection import HttpConnection
from dsi_plugins.webdav.http_client import get_redirect_url
from gftpd.dsi import Changed, Denied, Identity, MakeDirectory, RemoveDirectory, Rename, Unavailable, Upload
from gftpd.dsi.conformance.driver import (
    Driver,
    compute_adler32,
    make_random_bytes,
    make_staging_name,
    raises_errno,
    read_source,
)
from gftpd.dsi.registry import create_dsi
from tests.support.http_fault_relay import HttpFaultRelay, RelayedResponse
from tests.support.processes import allocate_port, wait_until
from tests.support.storage_servers import Apache

STREAMED_CONTENT = make_random_bytes(1_500_007)
MULTI_RANGE_CONTENT = make_random_bytes((8 << 20) + 5)


@pytest.fixture(scope="module")
def apache():
    with Apache() as server:
        yield server


@pytest.fixture
def directory(apache):
    return apache.create_directory()


@pytest.fixture
def relay(apache):
    with HttpFaultRelay(apache.port) as relay:
        yield relay


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(url, **options):
            dsi = create_dsi("webdav", {"url": url, "attempts": 2} | options)
            return Driver(stack.enter_context(contextlib.closing(dsi)))

        yield connect


@pytest.fixture
def url(relay, directory):
    return f"{relay.url}/{directory.name}"


@pytest.fixture
def store(connect, url):
    return connect(url)


@pytest.fixture
def xrootd_store(connect, xrootd, pki):
    return connect(xrootd.url(), ca=str(pki.ca_dir), cert=str(pki.cert()), key=str(pki.key()))


def upload_file(store, path, data, size=None, replace=True):
    with store.open_upload(path, Upload(make_staging_name(), size)) as transfer:
        transfer.write(data)
        transfer.commit(data, replace)


def get_checksum(store, path, algorithm="adler32"):
    with store.open_source(path) as source:
        return source.checksum(algorithm)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".DAV"}


def match_method(name):
    return lambda request: request.method == name


def is_chunked(request):
    return "Transfer-Encoding" in request.headers


def test_small_upload_sends_one_put_and_one_move_on_one_connection(store, relay):
    store.put("/first", b"runs the probe")
    relay.requests.clear()
    store.put("/file", b"data")

    assert len({request.client_port for request in relay.requests}) == 1
    assert relay.pop_request_methods() == ["PROPFIND", "PUT", "GET", "MOVE"]


def test_directory_is_not_checked_only_while_commit_runs_in_it(store, relay):
    def open_uploads_and_move(request):
        relay.requests.clear()
        store.dsi.recv("/sibling", Upload(make_staging_name(), 1))
        concurrent_methods.append(relay.pop_request_methods())
        store.dsi.recv("/dir/other", Upload(make_staging_name(), 1))
        concurrent_methods.append(relay.pop_request_methods())
        return relay.forward_request(request)

    concurrent_methods = []
    store.command(MakeDirectory("/dir"))
    store.put("/first", b"runs the probe")
    relay.inject_fault(match_method("MOVE"), open_uploads_and_move, times=1)

    store.put("/file", b"data")
    store.dsi.recv("/later", Upload(make_staging_name(), 1))

    assert concurrent_methods == [[], ["PROPFIND"]]
    assert relay.pop_request_methods() == ["PROPFIND"]


@pytest.fixture
def warm_store(store, relay):
    """A store whose last download was small, so that it opens the next file by GET."""
    store.put("/first", b"data")
    store.get("/first")
    relay.requests.clear()
    return store


def test_small_download_after_another_sends_get_and_propfind(warm_store, relay, directory):
    (directory / "file").write_bytes(b"content")

    content = warm_store.get("/file")

    assert (content, relay.pop_request_methods()) == (b"content", ["GET", "PROPFIND"])


def test_stale_response_of_caching_proxy_raises_changed(warm_store, relay, directory):
    def respond_from_cache(request):
        return cached_responses.setdefault(request.method, relay.forward_request(request))

    cached_responses = {}
    relay.inject_fault(lambda request: request.method in ("GET", "HEAD"), respond_from_cache)
    warm_store.get("/first")
    (directory / "first").write_bytes(b"changed")

    with pytest.raises(Changed):
        warm_store.get("/first")


def test_small_file_changed_during_its_get_is_read_again(warm_store, relay, directory):
    def get_and_change(request):
        response = relay.forward_request(request)
        (directory / "first").write_bytes(b"changed")
        return response

    relay.inject_fault(match_method("GET"), get_and_change, times=1)

    content = warm_store.get("/first")

    assert content == b"changed"


@pytest.mark.parametrize(
    ("path", "headers", "expected_errno"),
    [
        ("/dir", {"Content-Type": "text/html"}, errno.EISDIR),
        ("/a", {"Content-Location": "a.txt"}, errno.ENOENT),
    ],
    ids=["index-page", "negotiated-file"],
)
def test_get_response_of_another_resource_is_not_served(
    warm_store, relay, directory, path, headers, expected_errno
):
    (directory / "dir").mkdir()
    headers = headers | {"ETag": '"1"', "Content-Range": "bytes 0-4/5"}
    relay.inject_fault(match_method("GET"), RelayedResponse(206, headers, b"other"))

    with raises_errno(expected_errno):
        warm_store.dsi.send(path)


@pytest.mark.parametrize("content", [b"", STREAMED_CONTENT], ids=["empty", "large"])
def test_empty_or_large_download_after_small_one_is_complete(warm_store, directory, content):
    (directory / "file").write_bytes(content)

    downloaded = warm_store.get("/file")

    assert downloaded == content


def test_interrupted_get_of_small_file_is_repeated(warm_store, relay):
    relay.inject_fault(
        match_method("GET"), lambda request: replace(relay.forward_request(request), truncate_at=2), times=1
    )

    content = warm_store.get("/first")

    assert content == b"data"


@pytest.mark.parametrize("status", [411, 501, 201], ids=["411", "501", "stores-nothing"])
def test_upload_is_spooled_if_store_rejects_chunked_put(store, relay, directory, status):
    relay.inject_fault(is_chunked, RelayedResponse(status))
    upload_file(store, "/file", STREAMED_CONTENT)

    assert (relay.injected_count, read_directory(directory)) == (1, {"file": STREAMED_CONTENT})


def test_upload_above_spool_limit_raises_efbig(connect, url, relay, directory):
    relay.inject_fault(is_chunked, RelayedResponse(411))
    with raises_errno(errno.EFBIG):
        upload_file(connect(url, spool_limit=len(STREAMED_CONTENT) - 1), "/file", STREAMED_CONTENT)

    assert read_directory(directory) == {}


@pytest.mark.parametrize("size_difference", [-1, 1])
def test_upload_that_differs_from_announced_size_is_not_published(store, directory, size_difference):
    with raises_errno(errno.EINVAL):
        upload_file(store, "/file", STREAMED_CONTENT, size=len(STREAMED_CONTENT) + size_difference)

    assert not (directory / "file").exists()


def test_file_is_read_with_one_request_if_store_ignores_range(connect, apache, directory):
    (directory / "file").write_bytes(MULTI_RANGE_CONTENT)
    with connect(f"{apache.url}/no-ranges/{directory.name}").open_source("/file") as source:
        assert (source.piece_size, source.read_ahead) == (source.size, 0)
        downloaded = read_source(source, 3_000_001, 2_000_000)

    assert downloaded == MULTI_RANGE_CONTENT[3_000_001:5_000_001]


def test_read_ahead_is_enabled_if_store_supports_range(store, directory):
    (directory / "file").write_bytes(MULTI_RANGE_CONTENT)
    with store.open_source("/file") as source:
        assert source.read_ahead > 0
        downloaded = read_source(source)

    assert downloaded == MULTI_RANGE_CONTENT


def test_interrupted_download_resumes_at_its_offset(store, relay):
    store.put("/file", data := STREAMED_CONTENT * 3)
    relay.inject_fault(
        match_method("GET"),
        lambda request: replace(relay.forward_request(request), truncate_at=1_200_000),
        times=3,
    )
    downloaded = store.get("/file")

    assert downloaded == data
    assert relay.injected_count == 3


def test_download_without_progress_raises_unavailable(store, relay):
    store.put("/file", STREAMED_CONTENT)
    relay.inject_fault(
        match_method("GET"), lambda request: replace(relay.forward_request(request), truncate_at=10)
    )
    with pytest.raises(Unavailable):
        store.get("/file")


@pytest.mark.parametrize(
    "data, size",
    [(b"small", 5), (STREAMED_CONTENT, len(STREAMED_CONTENT)), (STREAMED_CONTENT, None)],
    ids=["small", "large", "unsized"],
)
def test_redirects_to_other_origin_are_followed_without_password(connect, url, relay, apache, data, size):
    store = connect(url, username="alice", password="secret")
    with HttpFaultRelay(apache.port) as data_server:
        relay.inject_fault(
            lambda request: request.method in ("PUT", "GET"),
            lambda request: RelayedResponse(307, {"Location": data_server.url + request.target}),
        )
        upload_file(store, "/file", data, size)
        downloaded = store.get("/file")

    assert downloaded == data
    assert all("Authorization" in request.headers for request in relay.requests)
    assert not any("Authorization" in request.headers for request in data_server.requests)
    assert set(data_server.pop_request_methods()) == {"PUT", "GET"}


def test_redirect_loop_raises_error(store, relay):
    relay.handler = lambda request: RelayedResponse(307, {"Location": request.target})
    with pytest.raises(OSError, match="too many redirects"):
        store.dsi.stat("/")


def test_stored_checksum_is_ignored_after_external_change(store, directory):
    store.put("/file", STREAMED_CONTENT)
    checksum_before = get_checksum(store, "/file")
    (directory / "file").write_bytes(STREAMED_CONTENT[1:])
    checksum_after = get_checksum(store, "/file")

    assert checksum_before == compute_adler32(STREAMED_CONTENT)
    assert checksum_after is None


def test_checksums_come_from_xrootd_digest(xrootd_store):
    content = bytes(1 << 20)  # the plugin reads a small file itself
    xrootd_store.put("/file", content)

    checksums = [get_checksum(xrootd_store, "/file", name) for name in ("adler32", "md5", "sha256")]

    assert checksums == [f"{zlib.adler32(content):08x}", hashlib.md5(content).hexdigest(), None]


@pytest.mark.parametrize("name", ["a%20b%41", "ends in é", "a#b+c&d"])
def test_xrootd_stores_names_with_url_syntax_exactly(xrootd_store, xrootd, name):
    xrootd_store.command(MakeDirectory(f"/{name}"))
    xrootd_store.put(f"/{name}/{name}", b"data")

    assert read_directory(xrootd.root / name) == {name: b"data"}
    assert xrootd_store.list_names(f"/{name}") == [name]


def test_question_mark_in_name_is_rejected_on_xrootd(xrootd_store):
    xrootd_store.put("/a", b"data")
    with raises_errno(errno.EINVAL):
        xrootd_store.get("/a?b")


@pytest.mark.parametrize("driver_fixture", ["store", "xrootd_store"])
def test_file_used_as_directory_raises_enotdir(request, driver_fixture):
    store = request.getfixturevalue(driver_fixture)
    store.put("/file", b"data")
    for operation in (lambda: store.list_names("/file"), lambda: store.put("/file/below", b"data")):
        with raises_errno(errno.ENOTDIR):
            operation()


def test_reader_waits_while_overwriting_move_has_deleted_target(store, relay, directory):
    def delete_target_then_move(request):
        (directory / "file").unlink()
        relay.requests.clear()
        read_futures.append(pool.submit(store.get, "/file"))
        wait_until(lambda: len(relay.requests) > 2 or read_futures[0].done(), "the reader to miss the file")
        return relay.forward_request(request)

    store.put("/file", b"old")
    read_futures = []
    relay.inject_fault(lambda request: request.headers["Overwrite"] == "T", delete_target_then_move)
    with ThreadPoolExecutor(1) as pool:
        store.put("/file", b"new")

    assert read_futures[0].result() == b"new"


def test_overwrite_marker_of_crashed_node_blocks_neither_readers_nor_writers(store, relay, directory):
    marker = directory / f".gftpd-overwrite-{hashlib.sha256(b'file').hexdigest()}"
    marker.touch()
    marker.chmod(0o666)
    os.utime(marker, (1e9, 1e9))
    relay.requests.clear()

    store.assert_missing("/file")
    stat_request_count = relay.pop_request_methods().count("PROPFIND")
    store.put("/file", b"old")
    store.put("/file", b"newer")

    assert stat_request_count == 3
    assert read_directory(directory) == {"file": b"newer"}


def test_small_upload_is_not_downloaded_if_store_verifies_content_md5(store, relay, directory):
    def has_wrong_md5(request):
        actual_md5 = base64.b64encode(hashlib.md5(request.body).digest()).decode()
        return request.headers["Content-MD5"] not in (None, actual_md5)

    relay.inject_fault(has_wrong_md5, RelayedResponse(400))
    store.put("/file", b"runs the probe")
    relay.requests.clear()

    store.put("/file", b"data")

    assert all("Content-MD5" in request.headers for request in relay.requests if request.method == "PUT")
    assert "GET" not in relay.pop_request_methods()
    assert read_directory(directory) == {"file": b"data"}


def test_upload_that_contradicts_xrootd_digest_is_not_published(xrootd_store, xrootd):
    with xrootd_store.open_upload("/file") as transfer:
        transfer.write(b"corrupted")

        with pytest.raises(OSError, match=f"expected {compute_adler32(b'different')}"):
            transfer.commit(b"different")

    assert read_directory(xrootd.root) == {}


def test_overwrite_is_rejected_before_data_if_store_gives_no_version(store, relay, directory):
    def remove_version_properties(request):
        body = request.body.replace(b"<getlastmodified/><getetag/>", b"")
        request.headers.replace_header("Content-Length", str(len(body)))
        return relay.forward_request(replace(request, body=body))

    relay.inject_fault(match_method("PROPFIND"), remove_version_properties)
    store.put("/file", b"old")

    with raises_errno(errno.ENOTSUP):
        store.dsi.recv("/file", Upload(make_staging_name()))

    assert read_directory(directory) == {"file": b"old"}


def test_response_compressed_by_store_is_rejected(store, relay, directory):
    (directory / "file").write_bytes(bytes(1000))
    relay.inject_fault(
        match_method("GET"), RelayedResponse(200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(1000)))
    )

    with pytest.raises(OSError, match="compresses its response"):
        store.get("/file")


def test_remove_directory_keeps_file_created_concurrently(store, relay, directory):
    def create_file_first(request):
        (directory / "dir" / "late").write_bytes(b"data")
        return relay.forward_request(request)

    store.command(MakeDirectory("/dir"))
    relay.inject_fault(lambda request: request.method in ("MOVE", "DELETE"), create_file_first, times=1)
    with raises_errno(errno.ENOTEMPTY):
        store.command(RemoveDirectory("/dir"))

    assert read_directory(directory / "dir") == {"late": b"data"}


def test_rename_of_directory_onto_directory_raises_eexist(store, directory):
    for name in ("/a", "/b"):
        store.command(MakeDirectory(name))
    store.put("/b/kept", b"data")
    with raises_errno(errno.EEXIST):
        store.command(Rename("/a", "/b"))

    assert read_directory(directory / "b") == {"kept": b"data"}


def test_throttled_request_is_retried(store, relay, directory):
    relay.inject_fault(match_method("MOVE"), RelayedResponse(503), times=1)
    store.put("/file", b"data")

    assert (relay.injected_count, read_directory(directory)) == (1, {"file": b"data"})


@pytest.mark.parametrize(
    ("response", "expected_errno"),
    [(RelayedResponse(507), errno.ENOSPC), (lambda _: None, errno.EAGAIN), (RelayedResponse(201), errno.EIO)],
    ids=["full", "disconnects", "stores-nothing"],
)
def test_store_failure_during_upload_keeps_old_file(store, relay, directory, response, expected_errno):
    store.put("/file", b"old")
    relay.inject_fault(lambda request: request.body == STREAMED_CONTENT, response)
    with raises_errno(expected_errno):
        store.put("/file", STREAMED_CONTENT)

    assert read_directory(directory) == {"file": b"old"}


def test_upload_raises_unavailable_when_store_exits(connect):
    with Apache() as stopped_server:
        sink = connect(stopped_server.url).dsi.recv("/file", Upload(make_staging_name(), 1 << 40))
        sink.write(0, STREAMED_CONTENT)
    with pytest.raises(Unavailable):
        for offset in range(len(STREAMED_CONTENT), 1 << 30, len(STREAMED_CONTENT)):
            sink.write(offset, STREAMED_CONTENT)


def test_unresponsive_store_times_out(connect, url, relay):
    relay.handler = relay.stall_request
    with pytest.raises(Unavailable, match="within the export's timeout"):
        connect(url, timeout=0.05).dsi.stat("/")


def test_connection_failure_is_reported(connect):
    with pytest.raises(Unavailable, match="cannot connect"):
        connect(f"http://127.0.0.1:{allocate_port()}").dsi.stat("/")


def test_url_without_collection_is_reported(connect, url):
    with pytest.raises(OSError, match="no collection"):
        connect(f"{url}/missing").dsi.stat("/")


@pytest.mark.parametrize(
    "body",
    [
        b"<html>Welcome</html>",
        b'<multistatus xmlns="DAV:"><response>',
        b'<!DOCTYPE a [<!ENTITY b "c">]><multistatus xmlns="DAV:">&b;</multistatus>',
        b'<multistatus xmlns="DAV:"><response>' + b"<a/>" * 300_000 + b"</response></multistatus>",
    ],
    ids=["html", "truncated", "entities", "oversized"],
)
def test_invalid_propfind_response_raises_error(store, relay, body):
    relay.handler = lambda _: RelayedResponse(207, body=body)
    with pytest.raises(OSError, match="not valid WebDAV"):
        store.list_names("/")


def test_password_is_sent_to_store_and_omitted_from_repr(connect, apache):
    url = f"{apache.url}/basic"
    store = connect(url, username=apache.username, password=apache.password)
    root = store.dsi.stat("/")

    assert root.is_dir
    assert apache.password not in repr(store.dsi.options)
    with pytest.raises(Denied, match="401"):
        connect(url, username=apache.username, password="wrong").dsi.stat("/")


def test_renewed_token_is_used_by_next_request(connect, apache, tmp_path):
    token = tmp_path / "token"
    store = connect(f"{apache.url}/bearer", token_file=str(token))
    with pytest.raises(Denied, match="token_file"):
        store.dsi.stat("/")
    token.write_text("expired")
    with pytest.raises(Denied, match="403"):
        store.dsi.stat("/")
    token.write_text(f"{apache.token}\n")
    root = store.dsi.stat("/")

    assert root.is_dir


def test_each_session_uses_its_own_delegated_proxy(connect, xrootd, pki):
    dsi = connect(xrootd.url(), ca=str(pki.ca_dir), delegated=True).dsi

    def open_session(user):
        return Driver(dsi.init(Identity(user, credential=pki.proxy(user).read_bytes())))

    open_session("alice").put("/file", b"data")
    with pytest.raises(Denied):
        open_session("mallory").get("/file")
    downloaded = open_session("bob").get("/file")

    assert downloaded == b"data"


def test_session_without_proxy_can_only_stat_root_of_delegated_export(connect, xrootd, pki):
    def open_session(url):
        return connect(url, ca=str(pki.ca_dir), delegated=True).dsi.init(Identity("alice"))

    root = open_session(xrootd.url()).stat("/")

    assert root.is_dir
    with pytest.raises(Denied, match="delegated"):
        open_session(xrootd.url()).listdir("/")
    with pytest.raises(Unavailable, match="cannot connect"):
        open_session(xrootd.url(port=allocate_port())).stat("/")


def test_store_with_untrusted_certificate_is_rejected(connect, xrootd, pki):
    with pytest.raises(OSError, match="not trusted"):
        connect(xrootd.url(), cert=str(pki.proxy())).dsi.stat("/")


def test_redirect_from_https_to_http_is_rejected():
    response = SimpleNamespace(status=307, headers={"location": "http://localhost/file"})
    with pytest.raises(OSError, match="from https to http"):
        get_redirect_url("https://localhost/file", response)


@pytest.mark.parametrize(
    "options",
    [
        {"url": "ftp://localhost/"},
        {"url": "https://alice:secret@localhost/"},
        {"url": "https://localhost/", "username": "alice"},
        {"url": "https://localhost/", "token_file": "token", "delegated": True},
        {"url": "http://localhost/", "delegated": True},
    ],
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(msgspec.ValidationError):
        create_dsi("webdav", options)


def test_error_from_xrootd_is_raised_after_it_has_closed_the_connection(xrootd_store, monkeypatch):
    def record_wait(connection, _timeout):
        results.append(wait_for_peer_close(connection, 30))
        return results[-1]

    results, wait_for_peer_close = [], HttpConnection.wait_for_peer_close
    monkeypatch.setattr(HttpConnection, "wait_for_peer_close", record_wait)

    with pytest.raises(FileNotFoundError):
        xrootd_store.dsi.stat("/missing")

    assert set(results) == {True}
