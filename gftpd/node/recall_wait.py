"""Keeps the peer of a GridFTP download from timing out while the file is recalled."""

from gftpd.ipc.messages import SendFile, TransferStarted
from gftpd.ipc.rpc_job import RpcJob
from gftpd.net.channel import ActiveChannel, Channel
from gftpd.storage.session import StorageSession
from gftpd.wire.mode_e import pack_data_header


class DataChannelKeepalive:
    """Connects the data channel early. In MODE E, it then sends empty blocks."""

    has_started = False

    def __init__(self, storage: StorageSession, channel: Channel, request: SendFile, job: RpcJob) -> None:
        self._storage, self._channel, self._request, self._job = storage, channel, request, job

    def send_keepalive(self) -> None:
        channel, request, job = self._channel, self._request, self._job
        if not self.has_started:
            self.has_started = True
            # The other stripes start after this report. A recall does not change the version.
            job.send_report(
                TransferStarted(self._storage.stat(request.path, job).version if request.layout else None)
            )
        if request.channel.is_mode_e:
            assert isinstance(channel, ActiveChannel)
            channel.open_streams(job, request.channel.stream_count)[0].send(pack_data_header(0, 0))
        else:
            channel.open_stream(job, receiving=False)
