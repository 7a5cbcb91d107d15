"""Addressing, signing and region redirects. MinIO verifies the signatures of the other S3 tests."""

import errno
import time
from unittest import mock

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from dsi_plugins.s3.aws_settings import AwsSettings
from dsi_plugins.s3.bucket import Bucket
from dsi_plugins.s3.messages import encode_request
from dsi_plugins.s3.options import S3Options
from dsi_plugins.s3.signing import sign_request
from tests.support.http_fault_relay import HttpFaultRelay, RelayedResponse

KEYS = {"access_key": "access", "secret_key": "secret"}


@pytest.fixture
def store():
    with HttpFaultRelay(None) as relay:
        yield relay


@pytest.mark.parametrize(
    ("options", "expected_url"),
    [
        ({"bucket": "raw"}, "https://raw.s3.eu-west-1.amazonaws.com"),
        ({"bucket": "raw.data"}, "https://s3.eu-west-1.amazonaws.com/raw.data"),
        ({"bucket": "raw", "endpoint_url": "http://127.0.0.1:9/s3/"}, "http://127.0.0.1:9/s3/raw"),
        ({"bucket": "vo:raw", "endpoint_url": "http://127.0.0.1:9"}, "http://127.0.0.1:9/vo%3Araw"),
        ({"bucket": "raw", "endpoint_url": "https://127.0.0.1:443"}, "https://127.0.0.1/raw"),
    ],
)
def test_bucket_url_is_virtual_hosted_only_on_aws_and_has_no_default_port(options, expected_url):
    address = AwsSettings(S3Options(**options, **KEYS)).locate_bucket("eu-west-1")

    assert address.url.geturl() == expected_url


def test_signature_with_session_token_equals_that_of_botocore():
    credentials = Credentials("access", "secret", "token")
    request = encode_request("upload_part", {"Key": "a b+é", "UploadId": "x/y=", "PartNumber": 2})
    path = f"/raw/{request.key}"

    headers = sign_request(request, "127.0.0.1:9", path, "eu-west-1", credentials.get_frozen_credentials())

    signature = headers.pop("authorization").rpartition("=")[2]
    expected = AWSRequest("PUT", f"http://127.0.0.1:9{path}?uploadId=x%2Fy%3D&partNumber=2", headers)
    expected.context["timestamp"] = headers["x-amz-date"]
    signer = S3SigV4Auth(credentials, "s3", "eu-west-1")
    text = signer.string_to_sign(expected, signer.canonical_request(expected))
    assert signature == signer.signature(text, expected)


def test_signature_covers_utf8_header_bytes_that_are_spaces_in_latin1():
    credentials = Credentials("access", "secret").get_frozen_credentials()

    def get_signature(value):
        request = encode_request("copy_object", {"Key": "a", "ContentDisposition": value})
        return sign_request(request, "127.0.0.1:9", "/raw/a", "eu-west-1", credentials)["authorization"]

    with mock.patch("time.gmtime", return_value=time.gmtime(0)):
        signatures = [get_signature(value) for value in ("\xc3 b", " \xc3 \t b", "\xc3\xa0b")]

    assert signatures[0] == signatures[1] != signatures[2]


def test_error_with_empty_region_does_not_change_the_signing_region(store):
    body = b"<Error><Code>BadDigest</Code><Region></Region></Error>"
    store.handler = lambda _: RelayedResponse(400, body=body)
    bucket = Bucket(S3Options("raw", endpoint_url=store.url, region="us-east-1", attempts=1, **KEYS))

    with pytest.raises(OSError, match="corrupted"):
        bucket.send_data("put_object", b"data", Key="a")

    assert ["/us-east-1/" in request.headers["Authorization"] for request in store.requests] == [True]


def test_request_is_signed_again_for_the_region_that_the_store_names(store):
    def require_region(request):
        is_correct = "/eu-west-1/" in request.headers["Authorization"]
        return RelayedResponse(200 if is_correct else 301, {"x-amz-bucket-region": "eu-west-1"})

    store.handler = require_region
    bucket = Bucket(S3Options("raw", endpoint_url=store.url, region="us-east-1", attempts=1, **KEYS))

    results = [bucket.head_object("a"), bucket.head_object("b")]

    assert None not in results
    assert [request.target for request in store.requests] == ["/raw/a", "/raw/a", "/raw/b"]


def test_error_document_with_status_200_fails_the_request(store):
    store.handler = lambda _: RelayedResponse(200, body=b"  <Error><Code>InternalError</Code></Error>")
    bucket = Bucket(S3Options("raw", endpoint_url=store.url, attempts=1, **KEYS))

    with pytest.raises(OSError, match="HTTP 500 InternalError") as caught:
        bucket.send_request("copy_object", Key="b", CopySource={"Bucket": "raw", "Key": "a"})

    assert caught.value.errno == errno.EAGAIN


@pytest.mark.parametrize(
    ("operation", "parameters"),
    [
        ("copy_object", {"CopySource": {"Bucket": "raw", "Key": "a"}}),
        ("complete_multipart_upload", {"UploadId": "1", "MultipartUpload": {"Parts": []}}),
    ],
)
def test_copy_or_completion_with_status_200_and_no_body_fails(store, operation, parameters):
    store.handler = lambda _: RelayedResponse(200)
    bucket = Bucket(S3Options("raw", endpoint_url=store.url, attempts=1, **KEYS))

    with pytest.raises(OSError, match="HTTP 500"):
        bucket.send_request(operation, Key="b", **parameters)


def test_proxy_url_with_tls_is_rejected(monkeypatch):
    monkeypatch.setenv("https_proxy", "https://user:password@127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "")

    with pytest.raises(OSError, match="https_proxy must be an http:// URL"):
        Bucket(S3Options("raw", endpoint_url="https://127.0.0.1:9", **KEYS))


@pytest.mark.parametrize(
    ("scheme", "expected_request"),
    [("http", ("HEAD", "http://127.0.0.1:9/raw/a")), ("https", ("CONNECT", "127.0.0.1:9"))],
)
def test_request_goes_to_the_proxy_of_the_environment(store, monkeypatch, scheme, expected_request):
    store.handler = lambda _: RelayedResponse(403)
    monkeypatch.setenv(f"{scheme}_proxy", store.url.replace("//", "//user:password@"))
    monkeypatch.setenv("no_proxy", "")
    bucket = Bucket(S3Options("raw", endpoint_url=f"{scheme}://127.0.0.1:9", attempts=1, **KEYS))

    with pytest.raises(OSError, match="HTTP 403"):
        bucket.head_object("a")

    [request] = store.requests
    assert (request.method, request.target) == expected_request
    assert request.headers["Proxy-Authorization"] == "Basic dXNlcjpwYXNzd29yZA=="
