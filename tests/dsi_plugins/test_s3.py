"""The S3 plugin on MinIO, behind a relay that records requests, injects faults and imitates other stores."""

import contextlib
import errno
import re
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgspec
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from gftpd.dsi import Delete, MakeDirectory, RemoveDirectory, Rename, Unavailable, Unsupported, Upload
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
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, allocate_port, wait_until
from tests.support.storage_servers import MinIO

SINGLE_PART_DATA = make_random_bytes(600_000)
TWO_PART_DATA = make_random_bytes((8 << 20) + 5)
SLOW_DOWN = RelayedResponse(503, body=b"<Error><Code>SlowDown</Code></Error>")
ACCESS_DENIED = RelayedResponse(403, body=b"<Error><Code>AccessDenied</Code></Error>")


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with MinIO(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def relay(minio):
    with HttpFaultRelay(minio.port) as relay:
        yield relay


@pytest.fixture
def options(minio, relay):
    return minio.create_bucket() | {"endpoint_url": relay.url, "attempts": 2}


@pytest.fixture
def create_driver(options):
    with contextlib.ExitStack() as stack:

        def create_driver(**overrides):
            return Driver(stack.enter_context(contextlib.closing(create_dsi("s3", options | overrides))))

        yield create_driver


@pytest.fixture
def unprobed_driver(create_driver):
    return create_driver()


@pytest.fixture(scope="module")
def minio_capabilities(minio):
    with contextlib.closing(create_dsi("s3", minio.create_bucket())) as dsi:
        return dsi._store.probe.get_capabilities()


@pytest.fixture
def driver(unprobed_driver, relay, minio_capabilities):
    """A driver with the module's probe result, so that faults and request counts concern only the test."""
    unprobed_driver.dsi._store.probe._capabilities.get_result(lambda: minio_capabilities)
    unprobed_driver.dsi._store.scratch.can_delete_objects()
    unprobed_driver.dsi.recv("/unused", Upload(make_staging_name(), 0)).abort()
    relay.requests.clear()
    return unprobed_driver


@pytest.fixture
def call_store(minio, options):
    """Send a request as another client of the store."""
    return lambda operation, **arguments: getattr(minio.client, operation)(
        Bucket=options["bucket"], **arguments
    )


def put_unannounced(driver, path, data=TWO_PART_DATA, replace=True):
    with driver.open_upload(path) as transfer:
        transfer.write(data)
        transfer.commit(data, replace)


def get_stored_adler32(driver, path):
    with driver.open_source(path) as source:
        return source.checksum("adler32")


def is_part_request(request):
    return "partNumber=" in request.target


def is_complete_request(request):
    return request.method == "POST" and "uploadId=" in request.target


def ignore_in_requests(relay, headers="(?!)", parameters="(?!)"):
    """Imitate a store that ignores the headers and query parameters whose names match these patterns."""
    forward_request = relay.handler

    def forward_modified(request):
        path, _, query = request.target.partition("?")
        kept_query = "&".join(item for item in query.split("&") if not re.match(parameters, item))
        target = f"{path}?{kept_query}".removesuffix("?")
        kept_headers = {
            name: value for name, value in request.headers.items() if not re.match(headers, name, re.I)
        }
        modified = AWSRequest(request.method, relay.url + target, kept_headers, request.body)
        S3SigV4Auth(Credentials(MinIO.access_key, MinIO.secret_key), "s3", "us-east-1").add_auth(modified)
        return forward_request(replace(request, target=target, headers=modified.headers))

    relay.handler = forward_modified


def flip_first_bit(data):
    return bytes([data[0] ^ 1]) + data[1:]


def corrupt_uploaded_data(relay):
    forward_request = relay.handler
    relay.inject_fault(
        lambda request: request.method == "PUT" and len(request.body) > 100_000,
        lambda request: forward_request(replace(request, body=flip_first_bit(request.body))),
    )


def test_small_file_takes_two_requests_to_store_and_one_to_read(driver, relay):
    driver.put("/small", b"data")
    upload_methods = relay.pop_request_methods()
    content = driver.get("/small")

    assert content == b"data"
    assert (upload_methods, relay.pop_request_methods()) == (["GET", "PUT"], ["GET"])


def test_path_check_does_not_grow_with_directory_depth(driver, relay):
    driver.put("/a/b/c/d/first", b"data")
    relay.requests.clear()

    driver.put("/a/b/c/d/second", b"data")

    assert relay.pop_request_methods() == ["GET", "HEAD", "PUT"]


def test_upload_below_file_that_replaced_last_directory_raises_enotdir(driver, call_store):
    driver.put("/a/b/first", b"data")
    call_store("delete_object", Key="a/b/first")
    call_store("put_object", Key="a/b")

    with raises_errno(errno.ENOTDIR):
        driver.put("/a/b/second", b"data")


@pytest.mark.parametrize(
    ("concurrent_path", "expected_count"), [("/a/other", 0), ("/b/other", 1)], ids=["sibling", "unrelated"]
)
def test_ancestor_check_is_skipped_only_if_sibling_is_committed_concurrently(
    driver, relay, concurrent_path, expected_count
):
    def commit_other_file(request):
        driver.put(concurrent_path, b"data")
        relay.requests.clear()
        return relay.forward_request(request)

    relay.inject_fault(lambda request: request.method == "GET", commit_other_file, times=1)

    driver.put("/a/file", b"data")

    assert relay.pop_request_methods() == ["HEAD"] * expected_count + ["PUT"]


def test_file_announced_as_20_mb_is_one_put(driver, relay):
    driver.put("/exposure", bytes(20_000_000))

    assert [len(request.body) for request in relay.requests if len(request.body) > 1000] == [20_000_000]
    assert "POST" not in relay.pop_request_methods()


def test_requests_reuse_connections_and_do_not_sign_payload(driver, relay):
    put_unannounced(driver, "/large")
    content = driver.get("/large")

    assert content == TWO_PART_DATA
    assert len({request.client_port for request in relay.requests}) == 1
    hashes = {
        request.headers["X-Amz-Content-SHA256"] for request in relay.requests if is_part_request(request)
    }
    assert hashes == {"UNSIGNED-PAYLOAD"}


@pytest.mark.parametrize("data", [SINGLE_PART_DATA, TWO_PART_DATA], ids=len)
@pytest.mark.parametrize("ignored_headers", ["(?!)", "x-amz-checksum", "x-amz-checksum|content-md5"])
def test_corrupted_upload_fails_and_keeps_old_file(create_driver, relay, data, ignored_headers):
    ignore_in_requests(relay, headers=ignored_headers)
    driver = create_driver(attempts=1)
    driver.put("/file", b"old")
    corrupt_uploaded_data(relay)

    with pytest.raises(Unavailable, match="corrupted"):
        put_unannounced(driver, "/file", data)

    assert driver.get("/file") == b"old"


def test_small_object_corrupted_in_transit_is_read_again(driver, relay):
    def corrupt_response(request):
        response = relay.forward_request(request)
        return replace(response, body=flip_first_bit(response.body))

    driver.put("/file", b"data")
    relay.inject_fault(lambda request: request.method == "GET", corrupt_response, times=1)

    checksum = get_stored_adler32(driver, "/file")

    assert (relay.injected_count, checksum) == (1, compute_adler32(b"data"))


@pytest.mark.parametrize("data", [b"", b"tiny", SINGLE_PART_DATA, TWO_PART_DATA], ids=len)
def test_adler32_is_known_after_upload(driver, data):
    put_unannounced(driver, "/file", data)

    assert get_stored_adler32(driver, "/file") == compute_adler32(data)


def test_checksum_tag_copied_to_new_content_is_ignored(driver, call_store):
    driver.put("/file", SINGLE_PART_DATA)
    tags = call_store("get_object_tagging", Key="file")["TagSet"]

    call_store("put_object", Key="file", Body=SINGLE_PART_DATA[::-1])
    call_store("put_object_tagging", Key="file", Tagging={"TagSet": tags})

    assert get_stored_adler32(driver, "/file") is None


def test_remember_keeps_other_tags(driver, call_store):
    call_store("put_object", Key="file", Body=SINGLE_PART_DATA, Tagging="project=sky")

    with driver.open_source("/file") as source:
        source.remember("adler32", compute_adler32(SINGLE_PART_DATA))

    assert get_stored_adler32(driver, "/file") == compute_adler32(SINGLE_PART_DATA)
    assert {"Key": "project", "Value": "sky"} in call_store("get_object_tagging", Key="file")["TagSet"]


def test_reads_and_read_only_probe_write_nothing(unprobed_driver, relay, call_store):
    call_store("put_object", Key="a/b\\c", Body=SINGLE_PART_DATA)

    unprobed_driver.dsi.probe(writable=False)
    names, content = unprobed_driver.list_names("/"), unprobed_driver.get("/a/b\\c")
    with unprobed_driver.open_source("/a/b\\c") as source:
        source.remember("adler32", compute_adler32(SINGLE_PART_DATA))

    assert (names, content) == (["a"], SINGLE_PART_DATA)
    assert set(relay.pop_request_methods()) <= {"GET", "HEAD"}


@pytest.mark.parametrize("response", [RelayedResponse(501), RelayedResponse(500), ACCESS_DENIED])
def test_store_that_rejects_tagging_accepts_uploads(create_driver, relay, response):
    relay.inject_fault(lambda request: "tagging" in request.target, response)
    driver = create_driver(attempts=1)

    driver.put("/file", SINGLE_PART_DATA)

    assert (driver.get("/file"), get_stored_adler32(driver, "/file")) == (SINGLE_PART_DATA, None)


def test_store_that_ignores_upload_id_is_rejected_before_multipart_upload(unprobed_driver, relay):
    ignore_in_requests(relay, parameters="uploadId|partNumber")
    unprobed_driver.put("/file", b"old")

    with pytest.raises(Unsupported, match="multipart"):
        unprobed_driver.dsi.recv("/file", Upload(make_staging_name(), 64 << 20))
    with pytest.raises(Unsupported, match="multipart"):
        put_unannounced(unprobed_driver, "/file")

    assert (unprobed_driver.list_names("/"), unprobed_driver.get("/file")) == (["file"], b"old")


def test_store_that_ignores_copy_source_rejects_rename(unprobed_driver, relay):
    ignore_in_requests(relay, headers="x-amz-copy-source")
    unprobed_driver.put("/source", b"source")
    unprobed_driver.put("/target", b"target")

    with pytest.raises(Unsupported, match="cannot copy"):
        unprobed_driver.dsi.command(Rename("/source", "/target"))

    assert (unprobed_driver.get("/source"), unprobed_driver.get("/target")) == (b"source", b"target")


def test_store_that_ignores_delimiter_fails_listing(unprobed_driver, relay, call_store):
    call_store("put_object", Key="a/b")
    ignore_in_requests(relay, parameters="delimiter")

    with pytest.raises(OSError, match="prefix and delimiter"):
        unprobed_driver.list_names("/")


@pytest.mark.parametrize("data", [b"loser", TWO_PART_DATA], ids=len)
def test_exclusive_upload_raises_eexist_on_store_that_ignores_if_none_match(
    unprobed_driver, relay, call_store, data
):
    ignore_in_requests(relay, headers="if-none-match")

    with unprobed_driver.open_upload("/file", Upload(make_staging_name(), replace=False)) as transfer:
        transfer.write(data)
        call_store("put_object", Key="file", Body=b"winner")
        with raises_errno(errno.EEXIST):
            transfer.commit(data, replace=False)

    assert unprobed_driver.get("/file") == b"winner"


def test_parts_stay_equal_on_store_that_rejects_unequal_parts(unprobed_driver, relay):
    part_sizes = {}

    def has_unequal_parts(request):
        sizes = part_sizes.setdefault(request.target.partition("?")[0], [])
        if is_part_request(request):
            sizes.append(len(request.body))
        return is_complete_request(request) and len(set(sizes[:-1])) > 1

    relay.inject_fault(
        has_unequal_parts, RelayedResponse(400, body=b"<Error><Code>InvalidPart</Code></Error>")
    )

    with unprobed_driver.open_upload("/file") as transfer:
        sizes = {len(transfer.sink.part(offset)) for offset in (0, 8 << 30, 78 << 30)}
        with pytest.raises(OSError, match=r"equal parts.*ALLO"):
            transfer.sink.part(79 << 30)

    assert sizes == {8 << 20}


def test_transient_error_during_probe_is_not_cached(create_driver, relay):
    driver = create_driver(attempts=1)
    relay.inject_fault(is_part_request, SLOW_DOWN, times=1)

    with pytest.raises(Unavailable, match="SlowDown"):
        driver.put("/file", b"data")
    put_unannounced(driver, "/file")

    assert driver.get("/file") == TWO_PART_DATA


def test_keys_that_may_not_query_versioning_create_no_probe_object(unprobed_driver, relay, call_store):
    call_store("put_bucket_versioning", VersioningConfiguration={"Status": "Enabled"})
    relay.inject_fault(
        lambda request: re.search("versioning|object-lock|versionId", request.target), ACCESS_DENIED
    )

    unprobed_driver.put("/old", SINGLE_PART_DATA)
    unprobed_driver.dsi.command(Rename("/old", "/new"))
    unprobed_driver.dsi.command(MakeDirectory("/directory"))

    assert (unprobed_driver.list_names("/"), unprobed_driver.get("/new")) == (
        ["directory", "new"],
        SINGLE_PART_DATA,
    )
    assert not [item for item in call_store("list_object_versions")["Versions"] if "probe" in item["Key"]]


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_download_fails_when_object_changes(driver, change):
    driver.put("/file", SINGLE_PART_DATA)

    with driver.open_source("/file") as source:
        driver.put("/file", SINGLE_PART_DATA[::-1]) if change == "replaced" else driver.command(
            Delete("/file")
        )
        with raises_errno(errno.ESTALE):
            read_source(source)


def test_verify_detects_change_on_store_that_ignores_if_match(unprobed_driver, relay, call_store):
    ignore_in_requests(relay, headers="if-match")
    call_store("put_object", Key="file", Body=SINGLE_PART_DATA)

    with unprobed_driver.open_source("/file") as source:
        read_source(source)
        call_store("put_object", Key="file", Body=b"new")
        with raises_errno(errno.ESTALE):
            source.verify()


def test_interrupted_download_continues_at_its_offset(driver, relay):
    driver.put("/file", TWO_PART_DATA)

    with driver.open_source("/file") as source:
        relay.inject_fault(
            lambda _: True,
            lambda request: replace(relay.forward_request(request), truncate_at=1_200_000),
            times=3,
        )
        content = read_source(source)

    assert (relay.injected_count, content) == (3, TWO_PART_DATA)


def test_download_continues_after_damaged_tls_record(create_driver, minio, monkeypatch):
    receive, failure_count = socket.socket.recv, 0

    def fail_once_within_body(sock, max_bytes):
        nonlocal failure_count
        if max_bytes > 64 << 10 and not failure_count:
            failure_count += 1
            error = ssl.SSLError("bad record mac")
            error.reason = "DECRYPTION_FAILED_OR_BAD_RECORD_MAC"
            raise error
        return receive(sock, max_bytes)

    driver = create_driver(endpoint_url=minio.url)
    driver.put("/file", SINGLE_PART_DATA)

    with driver.open_source("/file") as source:
        monkeypatch.setattr(socket.socket, "recv", fail_once_within_body)
        content = read_source(source)

    assert (failure_count, content) == (1, SINGLE_PART_DATA)


def test_repeatedly_interrupted_download_fails(driver, relay):
    driver.put("/file", SINGLE_PART_DATA)
    relay.handler = lambda request: replace(relay.forward_request(request), truncate_at=10)

    with pytest.raises(Unavailable, match="was lost"):
        driver.get("/file")


def build_listing_page(names, is_truncated, continuation_token=""):
    prefixes = "".join(f"<CommonPrefixes><Prefix>{name}/</Prefix></CommonPrefixes>" for name in names)
    token = f"<NextContinuationToken>{continuation_token}</NextContinuationToken>"
    body = f"<ListBucketResult><IsTruncated>{str(is_truncated).lower()}</IsTruncated>{token}{prefixes}"
    return RelayedResponse(200, body=f"{body}</ListBucketResult>".encode())


def test_listing_reads_all_pages(driver, relay):
    expected_names = [f"{number:04}" for number in range(1005)]
    relay.inject_fault(lambda _: True, build_listing_page(expected_names[:1000], True, "next"))
    relay.inject_fault(
        lambda request: "token=next" in request.target, build_listing_page(expected_names[1000:], False)
    )

    names = driver.list_names("/")

    assert names == expected_names


def test_truncated_listing_without_continuation_token_fails(driver, relay):
    relay.inject_fault(lambda _: True, build_listing_page(["a"], True), times=5)

    with pytest.raises(OSError, match="continuation token"):
        driver.list_names("/")


def test_directory_removal_sends_no_recursive_delete(unprobed_driver, relay, call_store):
    def delete_recursively(request):
        for item in call_store("list_objects_v2", Prefix=request.target.split("/", 2)[2]).get("Contents", ()):
            call_store("delete_object", Key=item["Key"])
        return RelayedResponse(204)

    def is_directory_delete(request):
        return request.method == "DELETE" and request.target.endswith("/")

    relay.inject_fault(is_directory_delete, delete_recursively)
    call_store("put_object", Key="foreign/")
    unprobed_driver.dsi.command(MakeDirectory("/own"))
    relay.requests.clear()

    unprobed_driver.dsi.command(RemoveDirectory("/own"))
    with pytest.raises(Unsupported, match="keys below it"):
        unprobed_driver.dsi.command(RemoveDirectory("/foreign"))

    assert unprobed_driver.list_names("/") == ["foreign"]
    assert not any(map(is_directory_delete, relay.requests))


def test_prefix_confines_export(create_driver, call_store):
    for key in ("in/file", "inner/file", "outside"):
        call_store("put_object", Key=key)

    names = create_driver(prefix="/in/").list_names("/")

    assert names == ["file"]


def test_implicit_directory_remains_after_last_file_is_deleted(driver, call_store):
    call_store("put_object", Key="a/b/file")

    driver.command(Delete("/a/b/file"))
    inner_names = driver.list_names("/a/b")
    driver.command(RemoveDirectory("/a/b"))

    assert (inner_names, driver.list_names("/a")) == ([], [])


def test_path_below_file_raises_enotdir(driver):
    driver.put("/file", b"data")

    with raises_errno(errno.ENOTDIR):
        driver.put("/file/a/below", b"data")
    with raises_errno(errno.ENOTDIR):
        driver.command(MakeDirectory("/file/below"))


@pytest.mark.parametrize(
    ("first_path", "second_path", "expected_errno"),
    [
        ("/x", "/x/child", errno.ENOTDIR),
        ("/x/child", "/x", errno.EISDIR),
        ("/a/x", "/a/x/y/z", errno.ENOTDIR),
    ],
)
def test_commit_rejects_file_and_directory_of_one_name(driver, first_path, second_path, expected_errno):
    with driver.open_upload(second_path) as second_upload:
        second_upload.write(b"second")

        driver.put(first_path, b"first")
        with raises_errno(expected_errno):
            second_upload.commit(b"second")

    assert driver.get(first_path) == b"first"


def test_only_empty_directory_can_be_renamed(driver):
    driver.command(MakeDirectory("/a"))

    driver.dsi.command(Rename("/a", "/b"))
    driver.put("/b/file", b"data")
    with pytest.raises(Unsupported, match="atomically"):
        driver.dsi.command(Rename("/b", "/c"))

    assert (driver.list_names("/"), driver.list_names("/b")) == (["b"], ["file"])


@pytest.mark.parametrize(("copy_part_bytes", "min_part_count"), [(128 << 20, 0), (5 << 20, 2)])
def test_rename_keeps_data_checksum_and_metadata(
    driver, relay, call_store, monkeypatch, copy_part_bytes, min_part_count
):
    monkeypatch.setattr("dsi_plugins.s3.rename.COPY_PART_BYTES", copy_part_bytes)
    data = TWO_PART_DATA * 4
    call_store("put_object", Key="old", Body=data, ContentType="image/fits", Metadata={"band": "r"})
    with driver.open_source("/old") as source:
        source.remember("adler32", compute_adler32(data))

    driver.dsi.command(Rename("/old", "/new"))

    assert sum(map(is_part_request, relay.requests)) >= min_part_count
    assert (driver.list_names("/"), get_stored_adler32(driver, "/new")) == (["new"], compute_adler32(data))
    copy = call_store("get_object", Key="new")
    assert (copy["Body"].read(), copy["ContentType"], copy["Metadata"]["band"]) == (data, "image/fits", "r")


def test_rename_keeps_source_version_written_during_copy(driver, relay, call_store):
    def copy_then_overwrite(request):
        response = relay.forward_request(request)
        call_store("put_object", Key="old", Body=b"second")
        return response

    driver.put("/old", b"first")
    relay.inject_fault(lambda request: "x-amz-copy-source" in request.headers, copy_then_overwrite)

    driver.dsi.command(Rename("/old", "/new"))

    assert (driver.get("/new"), driver.get("/old")) == (b"first", b"second")


def test_exclusive_rename_raises_eexist_if_target_appears_during_copy(driver, relay, call_store):
    def create_target(request):
        call_store("put_object", Key="new", Body=b"winner")
        return relay.forward_request(request)

    driver.put("/old", b"loser")
    relay.inject_fault(is_complete_request, create_target)

    with raises_errno(errno.EEXIST):
        driver.dsi.command(Rename("/old", "/new", replace=False))

    assert (driver.get("/new"), driver.get("/old")) == (b"winner", b"loser")
    assert "Uploads" not in call_store("list_multipart_uploads", Prefix="new")


def test_parts_of_abandoned_rename_are_aborted_by_later_rename(driver, relay, call_store, monkeypatch):
    driver.put("/old", b"data")
    relay.inject_fault(
        lambda request: request.method != "PUT" and "uploadId=" in request.target, ACCESS_DENIED, times=2
    )
    with raises_errno(errno.EACCES):  # neither completed nor aborted, as after a crash
        driver.dsi.command(Rename("/old", "/abandoned", replace=False))
    abandoned_uploads = call_store("list_multipart_uploads", Prefix="abandoned")["Uploads"]
    monkeypatch.setattr("dsi_plugins.s3.rename.ABANDONED_AFTER_SECONDS", -60)

    driver.dsi.command(Rename("/old", "/new", replace=False))

    assert len(abandoned_uploads) == 1
    assert "Uploads" not in call_store("list_multipart_uploads", Prefix="abandoned")
    assert driver.list_names("/") == ["new"]


def test_stalled_probe_does_not_block_another_export(create_driver, unprobed_driver, minio, relay):
    def start_upload(driver):
        driver.dsi.recv("/file", Upload(make_staging_name(), replace=False)).abort()

    def stall_request(request):
        may_respond.wait(DEFAULT_TIMEOUT_SECONDS)
        return relay.forward_request(request)

    may_respond = threading.Event()
    relay.inject_fault(lambda request: request.method == "PUT", stall_request, times=1)

    with ThreadPoolExecutor() as pool:
        stalled_upload = pool.submit(start_upload, unprobed_driver)
        wait_until(lambda: relay.injected_count, "the store to stall")
        start_upload(create_driver(endpoint_url=minio.url))
        put_count = relay.pop_request_methods().count("PUT")
        may_respond.set()
        stalled_upload.result()

    assert put_count == 1


def test_throttled_part_is_retried(driver, relay):
    relay.inject_fault(is_part_request, SLOW_DOWN, times=1)

    put_unannounced(driver, "/file")

    assert (relay.injected_count, driver.get("/file")) == (1, TWO_PART_DATA)


def test_upload_succeeds_if_only_complete_response_is_lost(driver, relay):
    relay.inject_fault(is_complete_request, relay.drop_response, times=1)

    put_unannounced(driver, "/file", replace=False)

    assert (relay.injected_count, driver.get("/file")) == (1, TWO_PART_DATA)


def test_failed_part_keeps_old_file_and_leaves_no_parts(create_driver, relay, call_store):
    driver = create_driver(attempts=1)
    driver.put("/file", b"old")
    relay.inject_fault(lambda request: "partNumber=2" in request.target, SLOW_DOWN)

    with pytest.raises(Unavailable, match="503 SlowDown"):
        put_unannounced(driver, "/file")

    assert (driver.list_names("/"), driver.get("/file")) == (["file"], b"old")
    assert "Uploads" not in call_store("list_multipart_uploads", Prefix="file")


def test_upload_with_missing_part_is_not_published(driver):
    with driver.open_upload("/file") as transfer:
        transfer.write(TWO_PART_DATA, transfer.get_write_ranges(len(TWO_PART_DATA))[1:])

        with pytest.raises(OSError, match="lost a part"):
            transfer.commit(TWO_PART_DATA)

    driver.assert_missing("/file")


def test_announced_size_above_s3_limit_raises_efbig(driver):
    with raises_errno(errno.EFBIG):
        driver.dsi.recv("/file", Upload(make_staging_name(), 100 << 40))


@pytest.mark.parametrize(
    ("overrides", "expected_errno", "expected_message"),
    [
        ({"access_key": "wrong-access-key"}, errno.EACCES, "does not know the export's access key"),
        ({"secret_key": "wrong-secret-key"}, errno.EACCES, "rejects the export's secret key"),
        ({"bucket": "missing-bucket"}, errno.EIO, "no bucket"),
        ({"endpoint_url": f"http://127.0.0.1:{allocate_port()}"}, errno.EAGAIN, "cannot connect"),
    ],
    ids=["access key", "secret key", "bucket", "down"],
)
def test_error_names_wrong_option_without_its_value(
    create_driver, overrides, expected_errno, expected_message
):
    driver = create_driver(attempts=1, **overrides)

    for operation in (lambda: driver.dsi.stat("/"), lambda: driver.put("/a", b""), lambda: driver.get("/a")):
        with pytest.raises(OSError, match=expected_message) as caught:
            operation()

        assert caught.value.errno == expected_errno
        assert not any(value in str(caught.value) for value in overrides.values())


@pytest.mark.parametrize(
    ("option", "expected_message"), [("profile", "no profile"), ("region", "region is not")]
)
def test_error_names_option_that_botocore_rejects(create_driver, option, expected_message):
    with pytest.raises(OSError, match=expected_message):
        create_driver(**{option: "no such thing"})


def test_listing_and_stat_return_last_modified_time(driver, call_store):
    driver.put("/file", b"data")
    expected_mtime = call_store("head_object", Key="file")["LastModified"].timestamp()

    entries = [driver.dsi.stat("/file"), *driver.dsi.listdir("/")]

    assert [entry.mtime for entry in entries] == [expected_mtime] * 2


def test_unresponsive_store_times_out(create_driver, relay):
    relay.handler = relay.stall_request

    with pytest.raises(Unavailable, match="timeout"):
        create_driver(attempts=1, timeout=0.05).dsi.stat("/")


@pytest.mark.parametrize("status", [200, 404])
def test_web_server_is_not_treated_as_empty_bucket(unprobed_driver, relay, status):
    relay.handler = lambda _: RelayedResponse(status, body=b"<html></html>")

    with pytest.raises(OSError, match="like an S3 store"):
        unprobed_driver.dsi.stat("/")


def test_credentials_default_to_environment(create_driver, minio, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.secret_key)

    entry = create_driver(access_key=None, secret_key=None).dsi.stat("/")

    assert entry.is_dir


def test_options_repr_omits_secret_key(unprobed_driver, minio):
    text = repr(unprobed_driver.dsi.options)

    assert minio.secret_key not in text


def test_access_key_without_secret_key_is_rejected(create_driver):
    with pytest.raises(msgspec.ValidationError, match="set together"):
        create_driver(secret_key=None)
