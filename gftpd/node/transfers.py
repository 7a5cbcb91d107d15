"""Runs the GridFTP transfers of one session over its data channel."""

import resource
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.x509.credentials import Credential
from gftpd.auth.x509.trust_store import TrustStore
from gftpd.dsi import Bytes, Changed, Filter, Offline, Unsupported
from gftpd.ipc.messages import (
    CallResult,
    ChannelParameters,
    CloseChannel,
    Connect,
    Listen,
    OpenConnections,
    ProtectionParameters,
    ReceiveFile,
    ReceiveSmallFiles,
    ReceiveStripe,
    SendFile,
    SendListing,
    SendSmallFiles,
    TransferStarted,
    UploadRequest,
)
from gftpd.ipc.rpc_job import RpcJob
from gftpd.net.channel import ActiveChannel, Channel, ConnectionOptions, PassiveChannel
from gftpd.net.channel_security import DataChannelSecurity
from gftpd.net.connection import ConnectError, ConnectionLostError
from gftpd.net.small_files import SmallFileReceiver
from gftpd.node.channel_io import (
    count_bytes,
    get_remaining_ranges,
    receive_data,
    send_filtered,
    send_generated,
    send_source_ranges,
)
from gftpd.node.checksum_trailer import receive_with_trailer
from gftpd.node.listings import list_in_batches
from gftpd.node.recall_wait import DataChannelKeepalive
from gftpd.node.small_files import BatchRunner, QueueReport
from gftpd.node.stripes import receive_as_primary, receive_as_secondary
from gftpd.runtime.job import POLL_SECONDS
from gftpd.storage.filters import FilterWriter, open_filter, reorder_blocks
from gftpd.storage.modules import find_filter_class, find_upload_filter_class
from gftpd.storage.restart import RestartError
from gftpd.storage.session import OpenSource, StorageSession
from gftpd.storage.tape import open_with_recall
from gftpd.storage.upload import UploadOperation
from gftpd.wire.checksums import TRAILER_CHECKSUM
from gftpd.wire.control_codec import encode
from gftpd.wire.ranges import clamp_range

RequestHandler = Callable[[Any, RpcJob], CallResult | Callable[[], CallResult]]
"""Returns the result, or a last step that may run concurrently with the session's next request."""

_COMMIT_SAMPLE_INTERVAL = 64
_MAX_UNREPORTED_BYTES = 64 << 10
"""A file of this size fits in the socket buffer, so the status page never shows its transfer."""
_STARTED = TransferStarted()
_BATCH_RESULT = CallResult()


class TransferRunner:
    def __init__(self, storage: StorageSession, trust_store: TrustStore, queue_report: QueueReport) -> None:
        self.channel: Channel | None = None
        self._batches = BatchRunner(storage, queue_report)
        self.handlers: dict[type, RequestHandler] = {
            SendFile: self._send_file,
            SendSmallFiles: self._send_batch,
            ReceiveSmallFiles: self._receive_batch,
            SendListing: self._send_listing,
            ReceiveFile: self._receive_file,
            ReceiveStripe: self._receive_stripe,
            Connect: self._handle_connect,
            Listen: self._handle_listen,
            OpenConnections: self._open_connections,
            CloseChannel: self._handle_close_channel,
        }
        self._storage, self._context, self._trust_store = storage, storage.context, trust_store
        self._has_skipped_download = False
        """A download failed before its first byte, so the peer would misattribute the pipelined ones."""
        self._applied_settings: tuple[object, ...] = ()
        self._security: tuple[ProtectionParameters, DataChannelSecurity] | None = None
        self._upload_count = 0
        self._commits_block = False
        self._commits: dict[str, threading.Event] = {}
        """The overlapped commits that are running, by path."""

    def close_channel(self, cleanly: bool = True) -> None:
        channel, self.channel, self._applied_settings = self.channel, None, ()
        if channel:
            channel.close(cleanly)

    def force_close_channel(self) -> None:
        """Disconnect the peer while a blocked thread may still use the channel."""
        if self.channel:
            self.channel.force_close()

    def _handle_connect(self, request: Connect, _job: RpcJob) -> CallResult:
        self.close_channel()
        self.channel = ActiveChannel(request.address)
        return CallResult()

    def _handle_listen(self, request: Listen, _job: RpcJob) -> CallResult:
        self.close_channel()
        self.channel = PassiveChannel(request.address, request.client_host, request.accepts_only_client)
        return CallResult(port=self.channel.address.port)

    def _open_connections(self, request: OpenConnections, job: RpcJob) -> CallResult:
        parameters = request.channel
        try:
            self._prepare_channel(parameters, job).open_early(
                job, parameters.stream_count, parameters.is_mode_e
            )
        except BaseException:
            self.close_channel(cleanly=False)
            raise
        return CallResult()

    def _handle_close_channel(self, request: CloseChannel, _job: RpcJob) -> CallResult:
        if request.delay_seconds:
            time.sleep(request.delay_seconds)
        self.close_channel()
        return CallResult()

    def _prepare_channel(self, parameters: ChannelParameters, job: RpcJob) -> Channel:
        if job.failure:
            raise job.failure
        channel, limits, protection = self.channel, self._storage.context.limits, parameters.protection
        if channel is None or (self._has_skipped_download and parameters.is_pipelined):
            self.close_channel()  # a reset would discard the unsent data of acknowledged downloads
            raise ConnectionLostError("an earlier transfer on this data channel failed")
        self._has_skipped_download = False
        if (settings := (protection, parameters.buffer_size, limits)) != self._applied_settings:
            security = self._get_security(protection) if protection else None
            channel.apply_options(
                ConnectionOptions(
                    security,
                    parameters.buffer_size,
                    limits.streams,
                    limits.connect_timeout,
                    limits.stall_timeout,
                )
            )
            self._storage.is_encrypted = bool(protection and protection.encrypted)
            self._applied_settings = settings
            self._batches.forget_export()
        return channel

    def _get_security(self, protection: ProtectionParameters) -> DataChannelSecurity:
        if not (self._security and self._security[0] == protection):
            pem = protection.credential or self._storage.identity.credential
            if pem is None:
                raise ConnectError("nothing was delegated to authenticate it with; send DCAU N or DCSC")
            try:
                credential = Credential.from_pem(pem)
            except AuthenticationError as error:
                raise ConnectError(str(error)) from None
            anchors = credential.chain if protection.credential else ()
            security = DataChannelSecurity(
                self._trust_store, credential, protection.encrypted, protection.subject, anchors
            )
            self._security = protection, security
        return self._security[1]

    def _fail_download(self, has_started: bool) -> None:
        """After a partial transfer, the peer could not tell which file the next bytes belong to."""
        self._has_skipped_download = True
        if has_started:
            self.close_channel(cleanly=False)

    def _send_batch(self, request: SendSmallFiles, job: RpcJob) -> CallResult:
        try:
            self._batches.send_files(self._prepare_channel(request.channel, job), request.paths, job)
        except BaseException:
            self._fail_download(has_started=True)
            raise
        return _BATCH_RESULT

    def _receive_batch(self, request: ReceiveSmallFiles, job: RpcJob) -> CallResult:
        try:
            channel = self._prepare_channel(request.channel, job)
            for path in request.paths if self._commits else ():
                self._wait_for_commit(path, job)
            self._batches.receive_files(channel, request.paths, request.size, job)
        except BaseException:
            self.close_channel(cleanly=False)
            raise
        return _BATCH_RESULT

    def _send_file(self, request: SendFile, job: RpcJob) -> CallResult:
        has_started = True
        try:
            channel = self._prepare_channel(request.channel, job)
            has_started = False
            if self._context.fireflies:
                channel.mark_flows(self._context.get_flow_label(request.path, is_outbound=True))
            if request.module and (filter_class := self._find_download_filter(request, request.module[0])):
                with open_filter(filter_class, request.module[1]) as data_filter:
                    opened, has_started = self._open_after_recall(channel, replace(request, module=None), job)
                    with opened as source:
                        if not has_started:
                            has_started, job.unsent_start = True, TransferStarted(source.version)
                        send_filtered(channel, request, source, data_filter, job)
                return CallResult(job.bytes_transferred)
            try:
                opened, sends_start = self._storage.open_download(request.path, job, request.module), True
            except Offline:
                opened, has_started = self._open_after_recall(channel, request, job)
                sends_start = not has_started
            with opened as source:
                if request.version not in (None, source.version):
                    raise Changed("the stripes see different versions of the file")
                requested_range = clamp_range(source.size, request.offset, request.length)
                ranges = get_remaining_ranges(requested_range, request.restart_ranges)
                has_started = True
                if source.size > _MAX_UNREPORTED_BYTES:
                    job.expected_bytes, job.get_peer_host = count_bytes(ranges), channel.get_peer_host
                if sends_start:
                    job.unsent_start = TransferStarted(source.version) if request.layout else _STARTED
                send_source_ranges(channel, request, source, ranges, requested_range, job)
        except BaseException:
            self._fail_download(has_started)
            raise
        return CallResult(job.bytes_transferred)

    def _find_download_filter(self, request: SendFile, module_name: str) -> type[Filter] | None:
        export = self._storage.namespace.authorize_read(self._storage.identity, request.path).export
        filter_class = find_filter_class(export, module_name)
        if filter_class and request.restart_ranges:
            raise RestartError("a download through this module cannot be restarted; fetch the file again")
        return filter_class

    def _open_after_recall(self, channel: Channel, request: SendFile, job: RpcJob) -> tuple[OpenSource, bool]:
        """Return the open file, and whether the transfer has started during the wait."""
        keepalive = DataChannelKeepalive(self._storage, channel, request, job)
        try:
            opened = open_with_recall(
                self._storage, request.path, job, keepalive.send_keepalive, request.module
            )
        except BaseException:
            self._fail_download(keepalive.has_started)
            raise
        return opened, keepalive.has_started

    def _send_listing(self, request: SendListing, job: RpcJob) -> CallResult:
        has_started = True
        try:
            channel = self._prepare_channel(request.channel, job)
            has_started = False
            batches = list_in_batches(self._storage, request.listing, job) if request.listing else iter(())
            has_started, job.unsent_start = True, _STARTED
            send_generated(
                channel, request.channel, (encode("\r\n".join(lines) + "\r\n") for lines in batches), job
            )
        except BaseException:
            self._fail_download(has_started)
            raise
        return CallResult(job.bytes_transferred)

    def _receive_file(self, request: ReceiveFile, job: RpcJob) -> CallResult | Callable[[], CallResult]:
        parameters, upload_request = request.channel, request.upload
        try:
            channel = self._prepare_channel(parameters, job)
            if self._commits:
                self._wait_for_commit(upload_request.path, job)
            if request.module:
                return self._receive_filtered(request, request.module, channel, job)
            # Line ends change the size, so that of ALLO does not describe the stored file.
            stored_request = replace(upload_request, size=None) if parameters.is_ascii else upload_request
            upload = UploadOperation(self._storage, stored_request, job)
            try:
                content = self._receive_upload(upload, request, channel, job)
            except BaseException as error:
                upload.abort(error)
                raise
        except BaseException:
            self.close_channel(cleanly=False)
            raise
        self._upload_count += 1
        if self._upload_count % _COMMIT_SAMPLE_INTERVAL == 1:
            return self._measure_commit(upload, upload_request, content, job)
        if not (self._commits_block and parameters.is_pipelined):
            return self._commit(upload, upload_request, content, job)
        self._commits[upload_request.path] = threading.Event()
        return partial(self._commit, upload, upload_request, content, job)

    def _receive_upload(
        self, upload: UploadOperation, request: ReceiveFile, channel: Channel, job: RpcJob
    ) -> memoryview | None:
        """Return the content of a small file that has arrived whole. Write any other to `upload`."""
        parameters, job.unsent_start = request.channel, _STARTED
        if self._context.fireflies:
            channel.mark_flows(self._context.get_flow_label(request.upload.path, is_outbound=False))
        if (checksum := request.upload.checksum) and checksum[1] == TRAILER_CHECKSUM:
            receive_with_trailer(
                upload, request, partial(receive_data, channel, parameters, request.upload, job)
            )
            return None
        if parameters.is_mode_e and not request.secondary_count and type(channel) is PassiveChannel:
            receiver = SmallFileReceiver(channel)
            if contents := receiver.peek_files(1, _MAX_UNREPORTED_BYTES, may_wait=True):
                receiver.consume_files(1)
                if upload.has_postponed_record:
                    job.unsent_start = None  # even a slow commit sends no preliminary reply without a record
                return contents[0]
        receive = partial(receive_data, channel, parameters, request.upload, job)
        if request.secondary_count:
            job.unsent_start = None
            receive_as_primary(
                upload, request.secondary_count, channel, self._trust_store, receive, job, upload.writer.write
            )
        else:
            receive(upload.writer.write, upload.parameters.expected_end)
        return None

    def _receive_filtered(
        self, request: ReceiveFile, module: tuple[str, str], channel: Channel, job: RpcJob
    ) -> CallResult:
        """Store the output of a filter. There are no restart markers, since its state cannot be restored."""
        storage, sent = self._storage, request.upload
        export = storage.namespace.authorize_write(storage.identity, sent.path).export
        if sent.restart_ranges:
            raise RestartError("an upload through a module cannot be restarted; send the file again")
        if sent.checksum and sent.checksum[1] == TRAILER_CHECKSUM:
            raise Unsupported("an upload through a module takes no checksum trailer")
        stored = replace(sent, size=None, checkpoint_interval=None, sends_markers=False)
        receive = partial(receive_data, channel, request.channel, sent, job)
        with open_filter(find_upload_filter_class(export, module[0]), module[1]) as data_filter:
            upload = UploadOperation(storage, stored, job)
            try:
                writer = FilterWriter(data_filter, upload.writer.write, job)
                with reorder_blocks(writer, storage.context.spill_area, job) as write:
                    if count := request.secondary_count:
                        receive_as_primary(upload, count, channel, self._trust_store, receive, job, write)
                    else:
                        job.unsent_start = _STARTED
                        receive(write, sent.size)
                writer.finish_input(None if request.channel.is_ascii else sent.size)
            except BaseException as error:
                upload.abort(error)
                raise
        upload.commit()
        return CallResult(job.bytes_transferred, upload.adler32)

    def _commit(
        self, upload: UploadOperation, request: UploadRequest, content: Bytes | None, job: RpcJob
    ) -> CallResult:
        try:
            if content is not None:
                upload.commit_content(content)
            else:
                upload.commit()
        finally:
            if self._commits and (ended := self._commits.pop(request.path, None)):
                ended.set()
        return CallResult(job.bytes_transferred, upload.adler32)

    def _measure_commit(
        self, upload: UploadOperation, request: UploadRequest, content: Bytes | None, job: RpcJob
    ) -> CallResult:
        """Commit, and determine whether commits block, as on a disk or a remote store.

        Those then overlap the next files, so that a file system can merge their flushes.
        """
        for ended in list(self._commits.values()):  # a wait for the interpreter lock would count as blocking
            ended.wait(POLL_SECONDS)
        switch_count = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        result = self._commit(upload, request, content, job)
        self._commits_block = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw > switch_count
        return result

    def _wait_for_commit(self, path: str, job: RpcJob) -> None:
        """Wait for an overlapped commit to `path`, so that two uploads to it are published in order."""
        ended = self._commits.get(path)
        while ended and not ended.wait(POLL_SECONDS):
            job.raise_if_failed()

    def _receive_stripe(self, request: ReceiveStripe, job: RpcJob) -> CallResult:
        try:
            channel = self._prepare_channel(request.channel, job)
            receive = partial(receive_data, channel, request.channel, request.target.parameters.request, job)
            channel.mark_flows(
                self._context.get_flow_label(request.target.parameters.request.path, is_outbound=False)
            )
            receive_as_secondary(self._storage, request, channel, self._trust_store, receive, job)
        except BaseException:
            self.close_channel(cleanly=False)
            raise
        return CallResult(job.bytes_transferred)
