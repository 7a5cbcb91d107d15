"""Sends signed requests to one bucket on pooled connections, and retries those that fail temporarily."""

import base64
import random
import ssl
import time
from collections import deque
from contextlib import closing, suppress
from functools import cached_property
from urllib.parse import SplitResult, unquote

from dsi_plugins.http_connection import HttpConnection, Response
from dsi_plugins.s3.aws_settings import DEFAULT_PORTS, AwsSettings, BucketAddress
from dsi_plugins.s3.errors import make_connection_error, make_response_error
from dsi_plugins.s3.messages import Request, Result, decode_document, decode_headers
from dsi_plugins.s3.options import S3Options
from dsi_plugins.s3.signing import sign_request
from gftpd.dsi import Failure, Unavailable, raise_if_lock_lost

_MAX_POOLED_CONNECTIONS = 256
_MAX_DOCUMENT_BYTES = 16 << 20
_RETRYABLE_STATUSES = (429, 500, 502, 503, 504)
_RETRYABLE_CODES = ("RequestTimeout", "SlowDown")
_WRONG_REGION_STATUSES = (301, 307, 400)


class ResponseBody:
    """Returns its connection to the pool on `close`, if it was read to the end."""

    def __init__(self, response: Response, pool: deque[HttpConnection]) -> None:
        self.read, self._response, self._pool = response.read, response, pool

    def close(self) -> None:
        if self._response.is_connection_reusable:
            self._pool.append(self._response.connection)
        else:
            self._response.connection.close()


class Transport:
    def __init__(self, options: S3Options) -> None:
        self._options, self._settings = options, AwsSettings(options)
        self._set_region(self._settings.default_region)

    @property
    def url(self) -> str:
        return self._route[0].url.geturl()

    def close(self) -> None:
        pool = self._route[1]
        while pool:
            pool.pop().close()

    def send_request(self, request: Request, is_streaming: bool) -> Result:
        """Return the fields of the response. With `is_streaming`, "Body" is a `ResponseBody` to close."""
        retry_count, is_redirected = 0, False
        while True:
            is_last_attempt = retry_count + 1 == self._options.attempts
            if request.method not in ("GET", "HEAD"):
                raise_if_lock_lost()
            try:
                address, status, result = self._send_once(request, is_streaming)
            except Unavailable:
                if is_last_attempt:
                    raise
            else:
                if status < 300:
                    return result
                code, region = result["Error"].get("Code", ""), result["Error"].get("Region")
                if (
                    status in _WRONG_REGION_STATUSES
                    and region
                    and region != address.region
                    and not is_redirected
                ):
                    self._set_region(region)
                    is_redirected = True
                    continue
                if is_last_attempt or not (status in _RETRYABLE_STATUSES or code in _RETRYABLE_CODES):
                    raise make_response_error(code, status)
            time.sleep(random.uniform(0, min(0.5 * 2**retry_count, 20)))
            retry_count += 1

    def _set_region(self, region: str) -> None:
        """Send later requests to `region`. Other threads see the address and its pool change together."""
        self._route = (
            self._settings.locate_bucket(region),
            deque[HttpConnection](maxlen=_MAX_POOLED_CONNECTIONS),
        )

    def _send_once(self, request: Request, is_streaming: bool) -> tuple[BucketAddress, int, Result]:
        address, pool = self._route
        url = address.url
        path = (url.path or "/") if request.key is None else f"{url.path}/{request.key}"
        headers = sign_request(request, url.netloc, path, address.region, self._settings.get_credentials())
        query = "&".join([f"{name}={value}" if value else name for name, value in request.query])
        target = f"{path}?{query}" if query else path
        if address.proxy and url.scheme == "http":
            target, headers = f"http://{url.netloc}{target}", headers | _get_proxy_headers(address.proxy)
        if request.body is not None:
            headers["Content-Length"] = str(len(request.body))
        connection = self._acquire_connection(address, pool)
        try:
            connection.send_request(
                request.method, target, headers, None if request.body is None else [request.body]
            )
            response = connection.read_response(request.method, target)
            result = decode_headers(response.headers)
        except BaseException:
            connection.close()
            raise
        body = ResponseBody(response, pool)
        if is_streaming and response.status < 300:
            return address, response.status, result | {"Body": body}
        with closing(body):
            return address, *_read_document(response, result, request.needs_document)

    def _acquire_connection(self, address: BucketAddress, pool: deque[HttpConnection]) -> HttpConnection:
        with suppress(IndexError):
            while not (connection := pool.pop()).is_idle():
                connection.close()
            return connection
        url, proxy = address.url, address.proxy
        host, port = url.hostname or "", url.port or DEFAULT_PORTS[url.scheme]
        peer = (proxy.hostname or "", proxy.port or 80) if proxy else (host, port)
        connection = HttpConnection(peer, None, self._options.timeout, make_connection_error)
        if url.scheme == "https":
            if proxy:
                authority = url.netloc if url.port else f"{url.netloc}:{port}"
                connection.send_request(
                    "CONNECT", authority, {"Host": authority, **_get_proxy_headers(proxy)}, None
                )
                if (status := connection.read_response("HEAD", authority).status) >= 300:
                    raise Failure(f"the HTTP proxy refuses to connect to the S3 store (HTTP {status})")
            connection.start_tls(self._tls_context, host)
        return connection

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            context.load_verify_locations(self._settings.ca_file)
        except OSError:
            raise Failure("the export's ca_file cannot be loaded") from None
        return context


def _read_document(response: Response, header_fields: Result, needs_document: bool) -> tuple[int, Result]:
    """Return the status and the fields of `response`. Those of a failure include "Error"."""
    status, headers = response.status, response.headers
    if status < 300 and "content-range" in headers and "etag" in headers:
        return status, header_fields  # the store has ignored the query, and sends the object's data
    document = b""
    while data := response.read(_MAX_DOCUMENT_BYTES):
        if len(document := document + data) > _MAX_DOCUMENT_BYTES:
            raise Failure(f"the S3 store's response exceeds {_MAX_DOCUMENT_BYTES} bytes")
    fields = decode_document(document) if document or needs_document else {}
    if status < 300 and fields is not None and "Error" not in fields:
        return status, header_fields | fields
    error = (fields or {}).get("Error", {})
    if "x-amz-bucket-region" in headers:
        error["Region"] = headers["x-amz-bucket-region"]
    # A copy or a completion that fails after its response has started has status 200.
    return 500 if status < 300 else status, {"Error": error}


def _get_proxy_headers(proxy: SplitResult) -> dict[str, str]:
    if proxy.username is None:
        return {}
    credentials = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
    return {"Proxy-Authorization": f"Basic {base64.b64encode(credentials).decode()}"}
