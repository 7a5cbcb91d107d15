import socket

from gftpd.net.channel import PassiveChannel
from gftpd.runtime.job import Job
from gftpd.runtime.thread_pool import submit
from gftpd.wire.addresses import Address
from tests.support.processes import DEFAULT_TIMEOUT_SECONDS, wait_until


def test_port_scan_from_other_host_is_not_selected_as_empty_upload():
    channel = PassiveChannel(Address("127.0.0.1", 0), client="192.0.2.1")
    socket.create_connection(channel.address).close()
    selected = submit(channel.open_stream, Job(), receiving=True)
    wait_until(lambda: channel.connections, "the scan to be accepted")
    with socket.create_connection(channel.address) as sender:
        sender.sendall(b"real")
        assert selected.result(DEFAULT_TIMEOUT_SECONDS).unread == b"real"
    channel.close()
