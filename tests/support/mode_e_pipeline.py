"""Pipelined transfers on a cached MODE E channel. Shares no code with gftpd.

The first file of a channel is a general transfer. The later ones may form batches. After a failed transfer,
the next call opens a new channel.
"""

import contextlib
import socket
import threading

from tests.support.mode_e_blocks import (
    assemble_blocks,
    encode_block,
    encode_last_block,
    read_blocks,
    read_streams,
)

_SOCKET_BUFFER_BYTES = 32 << 10
"""A send of this size does not block."""


class UploadPipeline:
    def __init__(self, ftp, stream_count=1):
        self.ftp, self.connections, self._stream_count = ftp, [], stream_count
        ftp.expect("MODE E", 200)

    def store_files(self, files):
        """Store `files`, which are pairs of path and content. Return the final reply of each."""
        sender = self.start_uploads(files)
        replies = [self.ftp.read_final_reply() for _ in files]
        if any(reply.code != 226 for reply in replies):
            self.disconnect_data()
            self.connections = []
        if sender:
            sender.join()
        return replies

    def start_uploads(self, files, later_commands=()):
        """Send the data and the commands of `files`. Return the thread that sends large data, if any."""
        if not self.connections:
            address = self.ftp.request_passive_address()
            self.connections = [self.ftp.connect(address) for _ in range(self._stream_count)]
            for connection in self.connections:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        contents, sender = [content for _, content in files], None
        if sum(map(len, contents)) <= _SOCKET_BUFFER_BYTES:
            self.send_contents(contents)  # before the commands, so that one batch finds all of it
        else:
            sender = threading.Thread(target=self.send_contents, args=[contents], daemon=True)
            sender.start()
        self.ftp.send(*(f"STOR {path}" for path, _ in files), *later_commands)
        return sender

    def send_contents(self, contents):
        """Send each file as one block. Its size selects the stream."""
        connections = self.connections
        with contextlib.suppress(OSError):  # the replies give the cause
            for content in contents:
                for index, connection in enumerate(connections):
                    has_block = content and index == len(content) % len(connections)
                    last_block = encode_last_block(None if index else len(connections))
                    connection.sendall(encode_block(content) + last_block if has_block else last_block)

    def disconnect_data(self):
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class DownloadPipeline:
    """It reads no data of a file before the file's preliminary reply."""

    def __init__(self, ftp, stream_count=1, receive_buffer_bytes=None):
        self.ftp, self.connections, self._stream_count = ftp, [], stream_count
        self._listener, self._receive_buffer_bytes = None, receive_buffer_bytes
        ftp.expect("MODE E", 200)
        if receive_buffer_bytes:
            ftp.expect("SBUF 65536", 200)  # also limits what the server's socket retains
        ftp.expect(f"OPTS RETR Parallelism={stream_count},{stream_count},{stream_count};", 200)

    def fetch_files(self, paths):
        """Return the final reply of each path, with its content or None."""
        if not self._listener:
            self._listener = self.ftp.listen_active()
            if self._receive_buffer_bytes:
                self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, self._receive_buffer_bytes)
        self.ftp.send(*(f"RETR {path}" for path in paths))
        results = [self._receive_file() for _ in paths]
        if any(reply.code != 226 for reply, _ in results):
            for resource in (self._listener, *self.connections):
                resource.close()
            self._listener, self.connections = None, []
        return results

    def read_content(self):
        """Return the next file on the data connections, or None if they end before it does."""
        with contextlib.suppress(EOFError, ConnectionError):
            first, *others = self.connections
            return assemble_blocks(read_streams(self.connections) if others else read_blocks(first))
        return None

    def _receive_file(self):
        if (reply := self.ftp.read_reply()).code >= 200:
            return reply, None
        if not self.connections:
            self.connections = [self.ftp.accept_connection(self._listener) for _ in range(self._stream_count)]
        content = self.read_content()
        return self.ftp.read_final_reply(), content
