"""COPY within this endpoint."""

from http import HTTPStatus as Status

from gftpd.auth.tokens.scopes import Activity
from gftpd.dsi import Delete, Direction, MakeDirectory, RemoveDirectory, Unsupported
from gftpd.net.range_reader import read_ranges
from gftpd.net.receiving import Write
from gftpd.storage.preconditions import Precondition, require_version
from gftpd.storage.tape import open_with_recall
from gftpd.storage.upload import UploadOperation
from gftpd.webdav.conditions import has_conditions
from gftpd.webdav.exchange import HttpError
from gftpd.webdav.methods.destination import log_cleanup_failure, parse_destination, prepare_destination
from gftpd.webdav.methods.get import describe_source
from gftpd.webdav.methods.put import PreconditionError, check_conditions_again, store_upload
from gftpd.webdav.request import Request

_UndoLog = list[tuple[Delete | RemoveDirectory, Precondition | None]]
"""The commands that remove what a copy has written, and spare what other clients wrote into its tree."""


def handle_local_copy(request: Request) -> None:
    source, target = request.path, parse_destination(request)
    is_recursive = request.parse_flag("Depth", {"0": False, "infinity": True}, True)
    request.require_activity(Activity.DOWNLOAD, source)
    request.require_activity(Activity.UPLOAD, target)
    request.storage.namespace.authorize_read(request.storage.identity, source)
    entry = request.stat(source)
    with prepare_destination(request, entry, target) as (may_replace, did_exist):
        if entry.is_dir:
            _copy_tree(request, source, target, is_recursive)
        else:
            _copy_file(request, source, target, may_replace)
    request.exchange.send_response(Status.NO_CONTENT if did_exist else Status.CREATED)


def _copy_tree(request: Request, source: str, target: str, is_recursive: bool) -> None:
    request.require_activity(Activity.LIST, source)
    request.require_activity(Activity.MKDIR, target)
    request.run_command(MakeDirectory(target))
    undo_log: _UndoLog = [(RemoveDirectory(target), None)]
    try:
        if is_recursive:
            _copy_contents(request, source, target, undo_log)
    except BaseException:
        if request.is_allowed(Activity.DELETE, target):
            for command, precondition in reversed(undo_log):
                with log_cleanup_failure(request, command.path):
                    request.job.record_activity()
                    request.run_command(command, precondition)
        raise


def _copy_contents(request: Request, source: str, target: str, undo_log: _UndoLog) -> None:
    pending = [(source, target)]
    while pending:
        source, target = pending.pop()
        request.job.record_activity_or_raise()
        for entry in request.storage.listdir(source, request.job):
            request.poll_client()
            paths = f"{source}/{entry.name}", f"{target}/{entry.name}"
            if not entry.is_dir:
                version = _copy_file(request, *paths, request.is_allowed(Activity.DELETE, paths[1]))
                undo_log.append((Delete(paths[1]), require_version(version)))
            elif entry.link:
                raise Unsupported("a link to a directory cannot be copied")
            else:
                request.run_command(MakeDirectory(paths[1]))
                undo_log.append((RemoveDirectory(paths[1]), None))
                pending.append(paths)


def _copy_file(request: Request, source_path: str, target: str, may_replace: bool) -> str | None:
    """Copy one file, and return the version of the copy."""
    job = request.job
    upload: UploadOperation

    def copy_file() -> str | None:
        nonlocal upload
        with open_with_recall(request.storage, source_path, job, request.exchange.send_keepalive) as source:
            if source_path == request.path and has_conditions(request.headers):
                check_conditions_again(request, describe_source(request, source))

            def read_body(write: Write) -> None:
                job.expected_bytes = source.size
                for chunk in read_ranges(source, [(0, source.size)]):
                    write(job.bytes_transferred, chunk)
                    job.add_progress(len(chunk))
                    request.poll_client()

            stored_adler32 = source.checksum("adler32")
            checksums = {"adler32": stored_adler32} if stored_adler32 else {}
            upload = store_upload(
                request, target, source.size, may_replace, read_body, checksums, needs_version=True
            )
            return upload.adler32

    try:
        request.run_transfer(Direction.RECEIVE, target, copy_file, remote=source_path)
    except OSError as error:
        job.clear_failure()  # the caller still has to restore the destination
        if isinstance(error, PreconditionError):
            raise HttpError(Status.PRECONDITION_FAILED, str(error)) from None
        raise
    return upload.version
