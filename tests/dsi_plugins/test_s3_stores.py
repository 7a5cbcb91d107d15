"""The behaviours in which real S3 stores differ, through the plugin and through a running gftpd."""

import contextlib
import errno
import functools

import psutil
import pytest

from gftpd.dsi import Delete, Invalid, MakeDirectory, RemoveDirectory, Rename, Upload
from gftpd.dsi.conformance.driver import (
    Driver,
    compute_adler32,
    make_random_bytes,
    make_staging_name,
    raises_errno,
)
from gftpd.dsi.registry import create_dsi
from tests.support.ftp_client import RawFtpClient
from tests.support.s3_servers import CephGateway, RcloneS3, SeaweedFS, requires_ceph
from tests.support.storage_servers import MinIO

MIB = 1 << 20
CEPH = pytest.param(CephGateway, marks=requires_ceph)
on_every_store = pytest.mark.parametrize("server_class", [MinIO, SeaweedFS, RcloneS3, CEPH])
on_versioning_stores = pytest.mark.parametrize("server_class", [MinIO, SeaweedFS, CEPH])


@pytest.fixture(scope="module")
def get_server(tmp_path_factory):
    """Return the module's server of a class, which starts on first use."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda server_class: stack.enter_context(server_class(tmp_path_factory.mktemp("s3")))
        )


@pytest.fixture
def server(get_server, server_class):
    return get_server(server_class)


@pytest.fixture
def options(server):
    return server.create_bucket()


@pytest.fixture
def create_driver(options):
    with contextlib.ExitStack() as stack:
        yield lambda **overrides: Driver(
            stack.enter_context(contextlib.closing(create_dsi("s3", options | overrides)))
        )


@pytest.fixture
def driver(create_driver):
    return create_driver()


@pytest.fixture
def call_store(server, options):
    """Send a request as another client of the store."""
    return lambda operation, **arguments: getattr(server.client, operation)(
        Bucket=options["bucket"], **arguments
    )


@on_every_store
def test_upload_overwrite_rename_list_and_delete_through_gftpd(start_endpoint, pki, options, call_store):
    export = {"path": "/", "dsi": "s3", "read": ["*"], "write": ["*"], "options": options}
    endpoint = start_endpoint({"export": [export], "nodes": {"local": 1}})
    first_data, second_data = make_random_bytes(MIB), make_random_bytes(9 * MIB, seed=1)

    with RawFtpClient.login(endpoint, pki) as ftp:
        ftp.expect("MKD /run", 257)
        first_reply = ftp.upload("STOR /run/old", first_data)
        first_stored = call_store("get_object", Key="run/old")["Body"].read()
        second_reply = ftp.upload("STOR /run/old", second_data)
        ftp.expect("RNFR /run/old", 350)
        ftp.expect("RNTO /run/new", 250)
        listing, downloaded = ftp.download("NLST /run"), ftp.download("RETR /run/new")
        checksum_reply = ftp.command("CKSM ADLER32 0 -1 /run/new")
        ftp.expect("DELE /run/new", 250)
        ftp.expect("RMD /run", 250)

    assert (first_reply.code, second_reply.code) == (226, 226)
    assert first_data == first_stored
    assert second_data == downloaded
    assert [name.rpartition(b"/")[2] for name in listing.split()] == [b"new"]
    assert compute_adler32(second_data) in checksum_reply.text
    assert "Contents" not in call_store("list_objects_v2")


@on_every_store
def test_checksum_tag_does_not_replace_object(driver):
    data = make_random_bytes(MIB)

    driver.put("/file", data)
    with driver.open_source("/file") as source:
        source.remember("adler32", compute_adler32(data))

    assert driver.get("/file") == data


@on_every_store
def test_exclusive_multipart_upload_raises_eexist_if_name_appears(driver, call_store):
    data = make_random_bytes(9 * MIB)

    with driver.open_upload("/file", Upload(make_staging_name(), replace=False)) as transfer:
        transfer.write(data)
        call_store("put_object", Key="file", Body=b"winner")
        with raises_errno(errno.EEXIST):
            transfer.commit(data, replace=False)

    assert driver.get("/file") == b"winner"


@on_every_store
def test_new_directory_accepts_upload_and_remains_after_delete(driver):
    driver.dsi.command(MakeDirectory("/directory"))

    driver.put("/directory/file", b"data")
    names = driver.list_names("/directory")
    driver.dsi.command(Delete("/directory/file"))

    assert (names, driver.list_names("/directory")) == (["file"], [])


@on_every_store
def test_listing_omits_directory_that_another_client_emptied(driver, call_store):
    driver.put("/top/file", b"data")
    call_store("put_object", Key="top/a/b/file", Body=b"data")

    call_store("delete_object", Key="top/a/b/file")

    assert driver.list_names("/top") == ["file"]


@pytest.mark.parametrize("server_class", [SeaweedFS])
def test_backslash_does_not_address_another_object(driver):
    driver.put("/a/b", b"original")
    driver.put("/other", b"other")

    with pytest.raises(Invalid, match="backslash"):
        driver.put("/a\\b", b"new")
    with pytest.raises(Invalid, match="backslash"):
        driver.dsi.command(Rename("/other", "/a\\b"))
    with raises_errno(errno.ENOENT):
        driver.get("/a\\b")
    with raises_errno(errno.ENOENT):
        driver.dsi.command(Delete("/a\\b"))

    assert driver.get("/a/b") == b"original"


@pytest.mark.parametrize("server_class", [SeaweedFS])
def test_backslash_does_not_read_outside_prefix(create_driver, call_store):
    call_store("put_object", Key="private", Body=b"private")
    driver = create_driver(prefix="public")

    with raises_errno(errno.ENOENT, errno.EINVAL):
        driver.get("/..\\private")


@pytest.mark.parametrize("server_class", [MinIO, CEPH])
def test_removed_directory_is_not_listed_in_versioned_bucket(driver, call_store):
    call_store("put_bucket_versioning", VersioningConfiguration={"Status": "Enabled"})
    driver.put("/top/sub/file", b"data")

    driver.dsi.command(Delete("/top/sub/file"))
    driver.dsi.command(RemoveDirectory("/top/sub"))
    top_names = driver.list_names("/top")
    driver.dsi.command(RemoveDirectory("/top"))

    assert (top_names, driver.list_names("/")) == ([], [])


@on_versioning_stores
@pytest.mark.parametrize("has_retention", [False, True], ids=["versioning", "retention"])
def test_probe_and_upload_leave_no_other_version(server, options, create_driver, call_store, has_retention):
    options["bucket"] += "-versioned"
    call_store("create_bucket", ObjectLockEnabledForBucket=has_retention)
    if has_retention:
        rule = {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}
        call_store(
            "put_object_lock_configuration",
            ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule},
        )
    else:
        call_store("put_bucket_versioning", VersioningConfiguration={"Status": "Enabled"})
    driver, data = create_driver(), make_random_bytes(9 * MIB)

    driver.dsi.probe(writable=True)
    with driver.open_upload("/file", Upload(make_staging_name(), replace=False)) as transfer:
        transfer.write(data)
        transfer.commit(data, replace=False)

    versions = call_store("list_object_versions")
    assert [item["Key"] for item in versions["Versions"] + versions.get("DeleteMarkers", [])] == ["file"]
    assert driver.get("/file") == data


@pytest.mark.parametrize(
    ("server_class", "expected_unsupported"),
    [
        (MinIO, "DeleteObject If-Match"),
        (SeaweedFS, "names with a backslash"),
        (RcloneS3, "failed PutObject keeps the old object"),
        pytest.param(CephGateway, "CompleteMultipartUpload If-None-Match", marks=requires_ceph),
    ],
)
def test_probe_reports_unsupported_behaviour_and_leaves_no_object(driver, call_store, expected_unsupported):
    results = {item.name: item.is_supported for item in driver.dsi.probe(writable=True)}

    assert (results[expected_unsupported], results["multipart uploads"]) == (False, True)
    assert not {"Contents", "CommonPrefixes"} & call_store("list_objects_v2", Delimiter="/").keys()


@pytest.mark.parametrize("server_class", [CEPH])
def test_bucket_of_tenant_is_served(server, create_driver):
    access_key = server.create_tenant_user("rubin")
    client = server.create_client(access_key)
    client.create_bucket(Bucket="raw")
    driver = create_driver(bucket="rubin:raw", access_key=access_key)

    driver.put("/old", b"data")
    driver.dsi.command(Rename("/old", "/new"))

    assert driver.list_names("/") == ["new"]
    assert client.get_object(Bucket="raw", Key="new")["Body"].read() == b"data"


@pytest.mark.parametrize("server_class", [MinIO])
def test_stalled_uploads_share_buffer_budget_and_do_not_block_others(
    start_endpoint, pki, options, call_store
):
    export = {"path": "/", "dsi": "s3", "read": ["*"], "write": ["*"], "options": options}
    endpoint = start_endpoint(
        {"export": [export], "nodes": {"local": 1}, "limits": {"buffer_bytes": 32 * MIB}}
    )
    node = psutil.Process(endpoint.node_pids()[0])
    data = make_random_bytes(9 * MIB)

    with contextlib.ExitStack() as stack:
        ftp, *stalled_clients = (stack.enter_context(RawFtpClient.login(endpoint, pki)) for _ in range(9))
        ftp.upload("STOR /first", b"runs the probe")
        initial_bytes = node.memory_info().rss
        for index, client in enumerate(stalled_clients):
            client.expect(f"ALLO {31 * MIB}", 200)
            connection = client.connect_passive()
            client.send(f"STOR /stalled-{index}")
            connection.sendall(bytes(30 * MIB))
        growth_bytes = node.memory_info().rss - initial_bytes
        reply = ftp.upload("STOR /file", data)

    assert growth_bytes < 100 * MIB  # the stalled uploads have sent 240 MiB
    assert reply.code == 226
    assert data == call_store("get_object", Key="file")["Body"].read()
