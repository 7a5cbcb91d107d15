"""The parsers of the Tape REST API's requests and of `ArchiveMetadata`. See `targets.py`."""

import base64
import json
import os
from contextlib import suppress
from types import SimpleNamespace

from gftpd.auth.namespace import Namespace
from gftpd.config.exports import Export
from gftpd.dsi import Failure, Identity, Invalid, Locality
from gftpd.ipc.codec import encode_frame
from gftpd.ipc.messages import AddStageRequest, FindStageRequest, FrontEndResponse
from gftpd.runtime.job import Job
from gftpd.webdav.archive_metadata import parse_archive_metadata
from gftpd.webdav.exchange import HttpError
from gftpd.webdav.tape_api import TAPE_API_PATH, handle_tape_request

_EXPORT = Export("/tape", read=("alice",))


def make_tape_api_target(_temporary_directory):
    """An input is a request line and a body. The plugin and the front end are fakes that check arguments."""
    stage_requests = []

    def get_localities(paths):
        for path in paths:
            assert path == "/" or not {"", ".", ".."} & set(path.split("/")[1:])
            assert "/.gftpd-" not in path.lower() and not {"\0", "\r", "\n"} & set(path)
        return [Locality.TAPE] * len(paths)

    def send_request(message, *_):
        encode_frame([(1, message)])
        if isinstance(message, AddStageRequest):
            stage_requests[:] = [message.request]
            for file in message.request.files:
                os.fsencode(file.requested_path + file.path + file.error)  # as the state store does
                assert 0 <= file.pin_seconds <= _EXPORT.pin_lifetime
        is_found = stage_requests and isinstance(message, FindStageRequest)
        return FrontEndResponse(stage_request=stage_requests[0] if is_found else None)

    operation = SimpleNamespace(dsi=SimpleNamespace(get_localities=get_localities), close=lambda: None)
    request = SimpleNamespace(
        context=SimpleNamespace(
            storage=SimpleNamespace(
                frontend=SimpleNamespace(send_request=send_request), limits=SimpleNamespace(stall_timeout=1)
            )
        ),
        exchange=SimpleNamespace(send_response=lambda _status, _headers=None, body=b"0": json.loads(body)),
        headers={"host": "tape.example.org"},
        job=Job(),
        principal=SimpleNamespace(anonymous_reason=None, authorization=SimpleNamespace(token_groups=())),
        require_activity=lambda *_: None,
        storage=SimpleNamespace(
            create_operation=lambda *_: operation,
            identity=Identity("alice", "/CN=a"),
            namespace=Namespace([_EXPORT]),
        ),
    )

    def check_input(data):
        request_line, _, request.document = data.partition(b"\n")
        request.exchange.method, _, resource = os.fsdecode(request_line).partition(" ")
        request.path = TAPE_API_PATH + resource
        with suppress(Failure, HttpError):
            handle_tape_request(request)
        with suppress(Invalid):
            text = parse_archive_metadata({"archivemetadata": base64.b64encode(request.document).decode()})
            json.dumps(json.loads(text or "0"), allow_nan=False)

    request_id, paths = b"0" * 36, rb'{"paths": ["/tape//a%20b", "/tape/../\u00e9%ff", "/tape/\ud83d\ude00"]}'
    return check_input, [
        b'POST /v1/stage\n{"files": [{"path": "/tape/a%20b", "diskLifetime": "P1DT0.5S"}, {"path": "b"}]}',
        b'POST /v1/stage\n\xef\xbb\xbf{"files": [{"path": "/tape/%2e", "targetedMetadata": {"a": 1e9}}]}',
        b"POST /v1/archiveinfo\n" + paths,
        b"POST /v1/release/%s\n%s" % (request_id, paths),
        b"POST /v1/stage/%s/cancel\n%s" % (request_id, paths),
        b"GET /v1/stage/" + request_id,
        b"DELETE /v1/stage/" + request_id,
        b"GET ",
    ]
