"""The parsers of the responses of S3, WebDAV and SFTP stores. See `targets.py`."""

import io
import socket
import struct
from contextlib import closing, suppress
from types import SimpleNamespace

from dsi_plugins.fsspec.sftp_protocol import SftpSession
from dsi_plugins.http_connection import HttpConnection
from dsi_plugins.s3.messages import decode_document, decode_headers
from dsi_plugins.webdav.errors import make_connection_error
from dsi_plugins.webdav.properties import parse_multistatus
from gftpd.dsi import Failure

_MAX_INPUT_BYTES = 32 << 10  # fits in a socket's buffer


def make_http_response_target(_temporary_directory):
    listener = socket.create_server(("127.0.0.1", 0))

    def check_input(data):
        with closing(HttpConnection(listener.getsockname(), None, 10, make_connection_error)) as connection:
            with listener.accept()[0] as peer:
                peer.sendall(data[:_MAX_INPUT_BYTES])
            with suppress(Failure):
                response = connection.read_response("GET", "/")
                decode_headers(response.headers)
                assert len(response.read(_MAX_INPUT_BYTES)) < len(data)

    return check_input, [
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\nx-amz-meta-a: b\r\n\r\nab",
        b"HTTP/1.1 206 OK\r\nLast-Modified: Sun, 10 Jan 2027 10:00:00 GMT\r\nTransfer-Encoding: chunked\r\n"
        b"\r\n1;a\r\nb\r\n0\r\nA: b\r\n\r\n",
    ]


def make_s3_document_target(_temporary_directory):
    def check_input(data):
        with suppress(Failure):
            result = decode_document(data) or {}
            assert isinstance(result.get("Error", {}), dict)

    return check_input, [
        b"<?xml version='1.0' encoding='UTF-8'?><Error><Code>SlowDown</Code></Error>",
        b"<Tagging><TagSet><Tag><Key>a</Key><Value/></Tag></TagSet></Tagging>",
        b"<ListBucketResult><EncodingType>url</EncodingType><IsTruncated>true</IsTruncated><Contents>"
        b"<Key>a+%41</Key><Size>1</Size><LastModified>2027-01-10T10:00:00.000Z</LastModified></Contents>"
        b"<CommonPrefixes><Prefix>b/</Prefix></CommonPrefixes></ListBucketResult>",
    ]


def make_multistatus_target(_temporary_directory):
    def check_input(data):
        with suppress(Failure):
            for resource in parse_multistatus(io.BytesIO(data), 0.0):
                assert resource.size >= 0

    return check_input, [
        b'<?xml version="1.0" encoding="utf-8"?><multistatus xmlns="DAV:"><response><href>/a</href><propstat>'
        b"<prop><getcontentlength>1</getcontentlength><getetag>W/1</getetag><resourcetype/><getlastmodified>"
        b"Sun, 10 Jan 2027 10:00:00 GMT</getlastmodified></prop><status>HTTP/1.1 200 OK</status></propstat>"
        b"</response></multistatus>"
    ]


def make_sftp_reply_target(_temporary_directory):
    def check_input(data):
        session = SftpSession(SimpleNamespace(recv=io.BytesIO(data).read))
        with suppress(OSError, EOFError):
            assert session.wait_for_reply(1).read_attributes().mtime < 1 << 32

    return check_input, [
        struct.pack("!IBIIQIIIII", 37, 105, 1, 15, 4096, 0, 0, 0o100644, 1, 2),
        struct.pack("!IBII", 9, 101, 1, 2),
    ]
