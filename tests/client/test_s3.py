"""Multipart uploads and failures on S3."""

import os

import pytest

from dsi_plugins.s3.bucket import Bucket
from dsi_plugins.s3.directories import Directories
from gftpd.client import Client, Copied, CopyOptions
from gftpd.client.file_task import LARGE_FILE_BYTES
from gftpd.dsi import Denied, Unavailable
from tests.support.files import compute_fingerprint, write_random_file
from tests.support.processes import allocate_port


def fail_third_part(client, source, url, monkeypatch, error):
    def send_data(bucket, operation, data, send=Bucket.send_data, **parameters):
        if parameters.get("PartNumber") == 3 and len(data) > 1000:
            raise error
        return send(bucket, operation, data, **parameters)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=str(error)):
        patch.setattr(Bucket, "send_data", send_data)
        client.copy(source, url, CopyOptions(retries=0, streams=1))


@pytest.mark.parametrize("is_source_changed", [False, True])
def test_multipart_upload_resumes_unless_source_has_changed(
    client, bucket, tmp_path, monkeypatch, is_source_changed
):
    path, events = tmp_path / "f", []
    write_random_file(path, LARGE_FILE_BYTES + 1)
    fail_third_part(client, path, bucket.url("f"), monkeypatch, Unavailable("injected"))
    snapshot_after_failure = bucket.take_snapshot()
    if is_source_changed:  # with the same size and time, so that only the checksum shows it
        status = path.stat()
        with path.open("r+b") as file:
            file.write(os.urandom(16))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    client.copy(path, bucket.url("f"), on_event=events.append)

    assert "f" not in snapshot_after_failure
    assert [event.resumed for event in events if isinstance(event, Copied)] == [
        0 if is_source_changed else 16 << 20
    ]
    assert bucket.take_snapshot() == {"f": compute_fingerprint(path.read_bytes())}
    assert "Uploads" not in bucket.client.list_multipart_uploads(Bucket=bucket.bucket)


def test_permanent_failure_aborts_multipart_upload(client, bucket, tmp_path, monkeypatch):
    write_random_file(tmp_path / "f", LARGE_FILE_BYTES + 1)

    fail_third_part(client, tmp_path / "f", bucket.url("f"), monkeypatch, Denied("injected"))

    assert bucket.take_snapshot() == {}
    assert "Uploads" not in bucket.client.list_multipart_uploads(Bucket=bucket.bucket)


def test_small_files_take_one_request_each_and_sync_downloads_none(client, bucket, local, monkeypatch):
    def record_request(store, operation, send=Bucket.send_request, **parameters):
        if "/file" in parameters.get("Key", ""):
            operations.append(operation)
        return send(store, operation, **parameters)

    operations = []
    for index in range(5):
        write_random_file(local.root / f"file{index}", 300_000)
    monkeypatch.setattr(Bucket, "send_request", record_request)

    summaries = [
        client.copy(local.root, bucket.url(), CopyOptions(recursive=True, sync=True)) for _ in range(2)
    ]

    assert [summary.skipped for summary in summaries] == [0, 5]
    assert operations == ["put_object"] * 5


@pytest.mark.parametrize("name", ["", ".."])
def test_key_without_a_path_fails_and_other_files_are_copied(client, bucket, local, monkeypatch, name):
    def list_pages(bucket, prefix, list_pages=Bucket.list_pages, **parameters):
        for page in list_pages(bucket, prefix, **parameters):  # MinIO cannot store such a key
            yield {**page, "CommonPrefixes": [{"Prefix": f"{prefix}{name}/"}]}

    bucket.write_file("f", b"data")
    monkeypatch.setattr(Bucket, "list_pages", list_pages)
    monkeypatch.setattr(Directories, "_omit_empty_prefixes", lambda _, prefixes: prefixes)

    with pytest.raises(OSError, match="have no path"):
        client.copy(bucket.url(), local.root, CopyOptions(recursive=True))

    assert [path.name for path in local.root.iterdir()] == ["f"]
    assert [match.path for match in client.glob(bucket.url() + "*")] == ["/top/f"]


def test_missing_bucket_exits_1_with_one_line(gftpd, bucket, local):
    write_random_file(local.root / "f", 10)

    result = gftpd("copy", "-r", local.root, "s3://missing-bucket/d")

    assert (result.returncode, result.stderr) == (
        1,
        "gftpd: s3://missing-bucket/d: the bucket does not exist; create it, or check its name and "
        "AWS_ENDPOINT_URL\n",
    )


@pytest.mark.parametrize("arguments", [["-f", "f"], ["-rf", "d"], ["-f", "*"]], ids=" ".join)
def test_forced_rm_in_missing_bucket_exits_1(gftpd, bucket, arguments):
    result = gftpd("rm", arguments[0], f"s3://missing-bucket/{arguments[1]}")

    assert result.returncode == 1
    assert "the bucket does not exist" in result.stderr


@pytest.mark.parametrize(
    ("variable", "value", "expected_pattern"),
    [
        ("AWS_SECRET_ACCESS_KEY", "wrong", "AWS_SECRET_ACCESS_KEY"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:{port}", "cannot connect .*check AWS_ENDPOINT_URL"),
        ("AWS_PROFILE", "missing-profile", "check AWS_PROFILE"),
    ],
)
def test_wrong_setting_is_named_in_error(bucket, monkeypatch, variable, value, expected_pattern):
    monkeypatch.setenv(variable, value.format(port=allocate_port()))

    with Client() as client, pytest.raises(OSError, match=expected_pattern):
        client.stat(bucket.url("f"))
