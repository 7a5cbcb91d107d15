"""The WLCG Tape REST API, version 1. The front end stores the requests and drives their recalls."""

import errno
import json
import re
import time
import uuid
from codecs import BOM_UTF8
from collections.abc import Sequence
from datetime import timedelta
from http import HTTPStatus as Status
from typing import Annotated, TypeVar
from urllib.parse import unquote

import msgspec

from gftpd.auth.namespace import Namespace, normalize_path
from gftpd.auth.tokens.scopes import Activity
from gftpd.dsi import Denied, Failure, Invalid, Locality
from gftpd.ipc.errors import describe_failure
from gftpd.ipc.messages import AddStageRequest, EndStageFiles, FindStageRequest, FrontEndResponse, TapeRequest
from gftpd.state.tape_records import FileState, RequestedFile, StageRequest
from gftpd.storage.session import Authorize
from gftpd.storage.tape import PathResult, check_recallable, get_localities
from gftpd.webdav.exchange import HttpError
from gftpd.webdav.framing import Headers
from gftpd.webdav.request import Request

Body = TypeVar("Body")

TAPE_API_PATH = "/.well-known/wlcg-tape-rest-api"
MAX_BODY_BYTES = 2 << 20
MAX_FILE_COUNT = 1000
_VERSION = "v1"
_ANY_REQUEST_ID = "gfal2-placeholder-id"
"""gfal2 releases with this id if its caller has none. It stands for all of the client's requests."""
_is_request_id = re.compile("[0-9a-f-]{36}").fullmatch
_is_authority = re.compile(r"[\w.-]+(:\d+)?|\[[\w:.]+\](:\d+)?", re.ASCII).fullmatch


class _StageFile(msgspec.Struct, rename="camel"):
    path: str
    disk_lifetime: timedelta | None = None


class _StageBody(msgspec.Struct):
    files: Annotated[list[_StageFile], msgspec.Meta(min_length=1, max_length=MAX_FILE_COUNT)]


class _PathsBody(msgspec.Struct):
    paths: Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_FILE_COUNT)]


def handle_tape_request(request: Request) -> None:
    method = request.exchange.method
    match request.path.removeprefix(TAPE_API_PATH).split("/"):
        case [""]:
            handlers = {"GET": lambda: _send_discovery_document(request)}
        case ["", "v1", "stage"]:
            handlers = {"POST": lambda: _submit_stage_request(request)}
        case ["", "v1", "stage", request_id]:
            handlers = {
                "GET": lambda: _send_progress(request, request_id),
                "DELETE": lambda: _delete_stage_request(request, request_id),
            }
        case ["", "v1", "stage", request_id, "cancel"]:
            handlers = {"POST": lambda: _cancel_files(request, request_id)}
        case ["", "v1", "release", request_id]:
            handlers = {"POST": lambda: _release_files(request, request_id)}
        case ["", "v1", "archiveinfo"]:
            handlers = {"POST": lambda: _send_localities(request)}
        case _:
            raise HttpError(Status.NOT_FOUND, "the Tape REST API has no such resource")
    if method not in handlers:
        raise HttpError(
            Status.METHOD_NOT_ALLOWED, "the method is not supported", {"Allow": ", ".join(handlers)}
        )
    handlers[method]()


def to_problem_document(error: HttpError) -> HttpError:
    """Return `error` with a body in the format of RFC 7807."""
    document = json.dumps({"status": error.status.value, "title": error.status.phrase, "detail": str(error)})
    return HttpError(error.status, document, error.headers | {"Content-Type": "application/problem+json"})


def _send_discovery_document(request: Request) -> None:
    endpoint = {"uri": _get_api_uri(request), "version": _VERSION, "metadata": {}}
    _send_json(request, {"sitename": re.sub(r":\d+$", "", request.headers["host"]), "endpoints": [endpoint]})


def _submit_stage_request(request: Request) -> None:
    _require_credential(request)
    _require_any_access(request)
    api_uri, now = _get_api_uri(request), time.time()
    lifetimes: dict[str, float | None] = {}
    for file in _parse_body(request, _StageBody).files:
        if file.disk_lifetime is not None and file.disk_lifetime < timedelta(0):
            raise Invalid("diskLifetime must not be negative")
        lifetime = None if file.disk_lifetime is None else file.disk_lifetime.total_seconds()
        lifetimes.setdefault(_collapse_slashes(file.path), lifetime)
    results = _find_localities(request, list(lifetimes), Activity.STAGE, Namespace.authorize_read)
    files, export_paths = [], []
    for (requested_path, lifetime), (path, locality) in zip(lifetimes.items(), results, strict=True):
        try:
            if locality is Locality.EMPTY:
                raise Invalid("the file is empty")
            if not (isinstance(locality, Failure) and locality.errno == errno.EAGAIN):
                check_recallable(locality)
            export = request.storage.namespace.authorize_read(request.storage.identity, path).export
        except Failure as error:
            message = describe_failure(error).message
            files.append(RequestedFile(requested_path, path, FileState.FAILED, 0, message, now))
        else:
            pin_seconds = export.pin_lifetime if lifetime is None else min(lifetime, export.pin_lifetime)
            files.append(RequestedFile(requested_path, path, FileState.SUBMITTED, pin_seconds))
            export_paths.append(export.path)
    token_groups = request.principal.authorization.token_groups
    stage_request = StageRequest(str(uuid.uuid4()), request.storage.identity, now, tuple(files), token_groups)
    _call_front_end(request, AddStageRequest(stage_request, export_paths[0] if export_paths else ""))
    location = {"Location": f"{api_uri}/stage/{stage_request.id}"}
    _send_json(request, {"requestId": stage_request.id}, Status.CREATED, location)


def _send_progress(request: Request, request_id: str) -> None:
    stage_request = _get_stage_request(request, request_id)
    is_owner = stage_request.owner.subject == request.storage.identity.subject
    created_time, files = int(stage_request.created_time), []
    for file in stage_request.files:
        status: dict[str, object] = {"path": file.requested_path}
        try:
            if not (is_owner and file.state is FileState.FAILED):
                _authorize_poll(request, file.path)
        except Failure as error:
            if not is_owner:
                continue  # the path itself is outside this client's grants or scopes
            status["error"] = describe_failure(error).message
        else:
            status["state"] = file.state.value
            if file.state is not FileState.SUBMITTED:
                status["startedAt"] = created_time
            if file.finished_time is not None:
                status["finishedAt"] = int(file.finished_time)
            if file.error:
                status["error"] = file.error
        files.append(status)
    if not files:
        raise Denied("the stage request belongs to another client")
    document = {"id": request_id, "createdAt": created_time, "startedAt": created_time, "files": files}
    if all(file.finished_time is not None for file in stage_request.files):
        document["completedAt"] = int(max(file.finished_time or 0 for file in stage_request.files))
    _send_json(request, document)


def _cancel_files(request: Request, request_id: str) -> None:
    requested_paths = [_collapse_slashes(path) for path in _parse_body(request, _PathsBody).paths]
    files = {file.requested_path: file for file in _get_own_request(request, request_id).files}
    for index, path in enumerate(requested_paths):
        if path not in files:
            raise Invalid(f"paths[{index}] is not in the stage request")
    _end_files(request, request_id, [files[path] for path in requested_paths], deletes_request=False)


def _delete_stage_request(request: Request, request_id: str) -> None:
    _end_files(request, request_id, _get_own_request(request, request_id).files, deletes_request=True)


def _end_files(
    request: Request, request_id: str, files: Sequence[RequestedFile], deletes_request: bool
) -> None:
    paths = tuple(file.path for file in files if file.state is not FileState.FAILED)
    for path in paths:
        request.require_activity(Activity.STAGE, path)
    _call_front_end(
        request, EndStageFiles(request.storage.identity, request_id, paths, False, deletes_request)
    )
    request.exchange.send_response(Status.OK)


def _release_files(request: Request, request_id: str) -> None:
    """End the client's pins, and let the plugin evict the files that no other request needs."""
    _require_credential(request)
    requested_paths = _parse_body(request, _PathsBody).paths
    results = _find_localities(request, requested_paths, Activity.STAGE, Namespace.authorize_read)
    for _, locality in results:
        if isinstance(locality, Denied | Invalid):
            raise locality
    paths = tuple(path for path, _ in results if path)
    selected_id = None if request_id == _ANY_REQUEST_ID else request_id
    _call_front_end(request, EndStageFiles(request.storage.identity, selected_id, paths, True, False))
    request.exchange.send_response(Status.OK)


def _send_localities(request: Request) -> None:
    requested_paths = list(dict.fromkeys(map(_collapse_slashes, _parse_body(request, _PathsBody).paths)))
    _require_any_access(request)
    results = _find_localities(request, requested_paths, Activity.POLL, Namespace.authorize_stat)
    document = []
    for requested_path, (_, locality) in zip(requested_paths, results, strict=True):
        if not isinstance(locality, Failure):
            document.append({"path": requested_path, "locality": str(locality)})
        elif locality.errno == errno.EAGAIN:  # gfal2 polls again, whereas any `error` fails the file
            document.append({"path": requested_path, "locality": "UNAVAILABLE"})
        else:
            document.append({"path": requested_path, "error": describe_failure(locality).message})
    _send_json(request, document)


def _find_localities(
    request: Request, requested_paths: Sequence[str], activity: Activity, authorize: Authorize
) -> list[PathResult[Locality]]:
    """Decode each path, check the token's scope, and return its resolved path with its locality or error."""
    errors: dict[int, PathResult[Locality]] = {}
    paths = []
    for index, requested_path in enumerate(requested_paths):
        try:
            if not requested_path.startswith("/"):
                raise Invalid("the path must be absolute")
            path = normalize_path(unquote(requested_path, errors="surrogateescape"))
            request.require_activity(activity, path)
            paths.append(path)
        except Failure as error:
            errors[index] = PathResult("", error.with_traceback(None))
    results = iter(get_localities(request.storage, paths, authorize, request.job))
    return [errors.get(index) or next(results) for index in range(len(requested_paths))]


def _authorize_poll(request: Request, path: str) -> None:
    if not path:
        raise Denied
    request.require_activity(Activity.POLL, path)
    request.storage.namespace.authorize_stat(request.storage.identity, path)


def _require_credential(request: Request) -> None:
    if request.principal.anonymous_reason:
        raise Denied


def _require_any_access(request: Request) -> None:
    if not request.storage.namespace.has_any_grant(request.storage.identity):
        raise Denied("no grant on any export")


def _get_stage_request(request: Request, request_id: str) -> StageRequest:
    _require_credential(request)
    response = _call_front_end(request, FindStageRequest(request_id)) if _is_request_id(request_id) else None
    if response and response.stage_request:
        return response.stage_request
    raise HttpError(Status.NOT_FOUND, "there is no stage request with this id")


def _get_own_request(request: Request, request_id: str) -> StageRequest:
    stage_request = _get_stage_request(request, request_id)
    if stage_request.owner.subject != request.storage.identity.subject:
        raise Denied("the stage request belongs to another client")
    return stage_request


def _call_front_end(request: Request, message: TapeRequest) -> FrontEndResponse:
    context = request.context.storage
    try:
        return context.frontend.send_request(
            message, request.job.record_activity_or_raise, context.limits.stall_timeout
        )
    except Failure as error:
        if isinstance(message, FindStageRequest):  # FTS repeats a poll after 502, and gives up after 503
            raise HttpError(Status.BAD_GATEWAY, describe_failure(error).message) from None
        raise


def _parse_body(request: Request, body_type: type[Body]) -> Body:
    try:
        return msgspec.json.decode(request.document.removeprefix(BOM_UTF8), type=body_type)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Invalid(f"the body is invalid: {error}") from None
    except RecursionError:
        raise Invalid("the body is nested too deeply") from None


def _collapse_slashes(path: str) -> str:
    return re.sub("//+", "/", path) if "//" in path else path


def _get_api_uri(request: Request) -> str:
    """Return the API's URI under the name that the client used, which may be that of a load balancer."""
    if not _is_authority(authority := request.headers.get("host", "")):
        raise Invalid("the Host header must be a host name or address, with an optional port")
    return f"https://{authority}{TAPE_API_PATH}/{_VERSION}"


def _send_json(
    request: Request, document: object, status: Status = Status.OK, headers: Headers | None = None
) -> None:
    common_headers = {"Content-Type": "application/json", "Cache-Control": "no-store"}
    request.exchange.send_response(status, common_headers | (headers or {}), json.dumps(document).encode())
