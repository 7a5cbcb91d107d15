"""The store clients of `store_gateway`: one connection each, and only the requests that the guarantees need.

Any unexpected response fails an assertion.
"""

import base64
import itertools
import os
import posixpath
import re
import socket
import zlib
from urllib.parse import quote, urlsplit

import paramiko
from botocore.credentials import ReadOnlyCredentials

from dsi_plugins.fsspec.sftp_file import FSYNC, OPEN_FLAGS
from dsi_plugins.fsspec.sftp_protocol import RequestType, SftpSession
from dsi_plugins.fsspec.ssh import prepare_login
from dsi_plugins.s3.messages import Request
from dsi_plugins.s3.signing import sign_request

_find_length = re.compile(rb"\n[Cc]ontent-[Ll]ength: (\d+)").search
_find_etag = re.compile(rb'\nETag: (?:W/)?(".*")').search


def receive_message(sock, has_body=True):
    """Return the head and the body of one HTTP message, or None at the end of the stream."""
    data = b""
    while b"\r\n\r\n" not in data:
        if not (block := sock.recv(65536)):
            return None
        data += block
    head, _, body = data.partition(b"\r\n\r\n")
    length = int(match[1]) if has_body and (match := _find_length(head)) else 0
    while len(body) < length:
        block = sock.recv(65536)
        assert block, "the body is truncated"
        body += block
    return head, body


def make_staging_path(path):
    return f"{posixpath.dirname(path)}/.staging-{os.urandom(8).hex()}"


class HttpStore:
    def __init__(self, url):
        self._url, self._socket = urlsplit(url), None

    def send_request(self, method, target, header_lines, expected_status, body=b""):
        request = f"{method} {target} HTTP/1.1\r\n{header_lines}Content-Length: {len(body)}\r\n\r\n".encode()
        response = None
        while response is None:  # the store closes idle connections
            self._socket = self._socket or socket.create_connection((self._url.hostname, self._url.port))
            self._socket.sendall(request + body)
            if (response := receive_message(self._socket, method != "HEAD")) is None:
                self._socket = None
        assert int(response[0][9:12]) == expected_status, response
        return response


class S3Store(HttpStore):
    def __init__(self, options):
        super().__init__(options["endpoint_url"])
        self._bucket = f"/{options['bucket']}"
        self._credentials = ReadOnlyCredentials(options["access_key"], options["secret_key"], None)

    def put_file(self, path, data):
        """Check that `path` is no directory, and store `data` with a checksum. Ancestors are unchecked."""
        query = [("list-type", "2"), ("max-keys", "1"), ("prefix", quote(f"{path[1:]}/", safe=""))]
        assert b"<Key>" not in self._send_signed("GET", "", query, {})
        checksum = base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()
        self._send_signed("PUT", path, [], {"x-amz-checksum-crc32": checksum}, data)

    def get_file(self, path):
        return self._send_signed("GET", path, [], {})

    def _send_signed(self, method, path, query, headers, body=b""):
        request, path = Request(method, None, query, headers, None, False), self._bucket + path
        headers = sign_request(request, self._url.netloc, path, "us-east-1", self._credentials)
        target = f"{path}?{'&'.join(map('='.join, query))}" if query else path
        header_lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        return self.send_request(method, target, header_lines, 200, body)[1]


class WebDavStore(HttpStore):
    def __init__(self, options):
        super().__init__(options["url"])
        self._host_line = f"Host: {self._url.netloc}\r\n"

    def put_file(self, path, data):
        """Stage `data`, read it back because Apache verifies no checksum, and publish it."""
        staging_path = make_staging_path(path)
        self.send_request("PUT", staging_path, self._host_line, 201, data)
        assert self.send_request("GET", staging_path, self._host_line, 200)[1] == data
        move_lines = f"Destination: http://{self._url.netloc}{path}\r\nOverwrite: F\r\n"
        self.send_request("MOVE", staging_path, self._host_line + move_lines, 201)

    def get_file(self, path):
        """Read the file, and check that it was not changed meanwhile."""
        head, data = self.send_request("GET", path, self._host_line, 200)
        assert _find_etag(head)[1] == _find_etag(self.send_request("HEAD", path, self._host_line, 200)[0])[1]
        return data


class SftpStore:
    def __init__(self, options):
        url, self._client = urlsplit(options["url"]), paramiko.SSHClient()
        with prepare_login(options["known_hosts"]) as settings:
            self._client.set_missing_host_key_policy(settings.pop("host_key_policy"))
            self._client.connect(
                url.hostname, url.port, url.username, **settings, **options["storage_options"]["sftp"]
            )
        self._root, self._sftp = url.path, self._client.open_sftp()
        self._session = SftpSession(self._sftp.get_channel())

    def put_file(self, path, data):
        """Check for links, stage and sync `data`, publish it, and sync the directory."""
        self._stat_components(path)
        target = self._root + path
        staging_path = make_staging_path(target)
        file, directory = (
            reply.read_bytes()
            for reply in self._run_requests(
                (RequestType.OPEN, staging_path, OPEN_FLAGS["wb"], 0),
                (RequestType.OPEN, posixpath.dirname(target), OPEN_FLAGS["rb"], 0),
            )
        )
        self._run_requests((RequestType.WRITE, file, 0, 0, data), (*FSYNC, file), (RequestType.CLOSE, file))
        self._run_requests(
            (RequestType.RENAME, staging_path, target), (*FSYNC, directory), (RequestType.CLOSE, directory)
        )

    def get_file(self, path):
        """Check for links, read the file, and check that it was not changed meanwhile."""
        attributes = self._stat_components(path).check_status().read_attributes()
        file = self._session.run_request(
            RequestType.OPEN, self._root + path, OPEN_FLAGS["rb"], 0
        ).read_bytes()
        read_reply, stat_reply, _ = self._run_requests(
            (RequestType.READ, file, 0, 0, attributes.size),
            (RequestType.LSTAT, self._root + path),
            (RequestType.CLOSE, file),
        )
        assert stat_reply.read_attributes() == attributes
        return read_reply.read_bytes()

    def _stat_components(self, path):
        """Send the LSTAT requests that would find a link, and return the last reply."""
        _, *locations = itertools.accumulate(path[1:].split("/"), posixpath.join, initial=self._root)
        return self._session.run_pipeline(*[(RequestType.LSTAT, location) for location in locations])[-1]

    def _run_requests(self, *requests):
        return [reply.check_status() for reply in self._session.run_pipeline(*requests)]


STORE_CLASSES = {"s3": S3Store, "webdav": WebDavStore, "fsspec": SftpStore}
