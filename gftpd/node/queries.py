"""The requests that need the storage but no data channel."""

from gftpd.dsi import DiscardStage, GetSpace, Invalid
from gftpd.ipc.errors import to_failure
from gftpd.ipc.messages import (
    CallResult,
    Checksum,
    FileResult,
    ListingBatch,
    ReadListing,
    RecallFiles,
    ReleaseFiles,
    RunCommand,
    RunSiteCommand,
    StageFile,
    Stat,
    ToNode,
)
from gftpd.ipc.rpc_job import RpcJob
from gftpd.node.listings import list_in_batches
from gftpd.storage.checksums import compute_checksum
from gftpd.storage.commands import audit_failed_command, discard_staged_data, remove_tree, run_command
from gftpd.storage.session import StorageSession
from gftpd.storage.site_commands import run_site_command
from gftpd.storage.tape import recall_stored_files, release_stored_files, stage_file


def run_query(storage: StorageSession, query: ToNode, job: RpcJob) -> CallResult:
    match query:
        case Stat():
            return CallResult(entry=storage.stat(query.path, job))
        case RunCommand():
            if type(query.command) is GetSpace:
                return CallResult(space=storage.get_space(query.command.path, job))
            if type(query.command) is DiscardStage:
                discard_staged_data(storage, query.command, job)
            else:
                _run_change(storage, query, job)
        case RunSiteCommand(site_command, path, arguments):
            return CallResult(text=run_site_command(storage, site_command, path, arguments, job))
        case Checksum(path, algorithm, offset, length):
            with storage.open_for_checksum(path, job, is_whole_file=offset == 0 and length is None) as source:
                return CallResult(text=compute_checksum(source, algorithm, job, offset, length))
        case ReadListing(listing):
            for lines in list_in_batches(storage, listing, job):
                job.report_with_flow_control(ListingBatch(lines))
            job.wait_for_continue()
        case StageFile(path, timeout):
            return CallResult(file_results=(FileResult(stage_file(storage, path, timeout, job)),))
        case RecallFiles(paths, pin_seconds):
            return CallResult(file_results=recall_stored_files(storage, paths, pin_seconds, job))
        case ReleaseFiles(paths):
            return CallResult(file_results=release_stored_files(storage, paths, job))
        case _:
            raise Invalid(f"{type(query).__name__} is not a session request")
    return CallResult()


def _run_change(storage: StorageSession, request: RunCommand, job: RpcJob) -> None:
    """Run `request`, and audit a failure that `run_command` and `remove_tree` leave to their caller."""
    try:
        if request.is_recursive:
            remove_tree(storage, request.command.path, job)
        else:
            run_command(storage, request.command, job)
    except Exception as error:
        failure = to_failure(error)
        if not job.is_failure_audited:
            audit_failed_command(storage, request.command, job, failure)
        raise failure from None
