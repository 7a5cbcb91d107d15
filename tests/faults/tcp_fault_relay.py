"""A TCP relay for data connections that counts their bytes, and can close them."""

import contextlib
import socket
import struct
import threading

from tests.support.processes import DEFAULT_TIMEOUT_SECONDS

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class TcpFaultRelay:
    """A context manager. Senders connect to `addresses`. It pauses at `pause_offset` until `release`."""

    def __init__(self, targets, pause_offset=None):
        self.paused, self._released = threading.Event(), threading.Event()
        self.byte_count = 0
        self._pause_offset = pause_offset
        self._lock = threading.Lock()
        self._is_disconnected = False
        self._sockets = [socket.create_server(("127.0.0.1", 0)) for _ in targets]
        self.addresses = [listener.getsockname() for listener in self._sockets]
        self._threads = []
        for listener, target in zip(self._sockets[:], targets, strict=True):
            self._start_thread(self._accept_connections, listener, target)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.disconnect_all()
        for thread in self._threads:
            thread.join(DEFAULT_TIMEOUT_SECONDS)
        for sock in self._sockets:
            sock.close()

    def release(self):
        self._released.set()

    def disconnect_all(self):
        with self._lock:
            self._is_disconnected = True
            for sock in self._sockets:
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
        self.release()

    def _start_thread(self, function, *arguments):
        thread = threading.Thread(target=function, args=arguments, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept_connections(self, listener, target):
        with contextlib.suppress(OSError):
            while True:
                self._start_thread(self._forward_data, listener.accept()[0], target)

    def _forward_data(self, sender, target):
        """A failure on one side resets the other, as it would without a relay."""
        with sender, socket.socket() as receiver:
            with self._lock:
                self._sockets += [sender, receiver]
            try:
                receiver.connect(target)
                while not self._is_disconnected and (data := sender.recv(65536)):
                    receiver.sendall(data)
                    self._count_bytes(len(data))
            except OSError:
                for sock in (sender, receiver):
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)

    def _count_bytes(self, count):
        with self._lock:
            self.byte_count += count
        if self._pause_offset is not None and self.byte_count >= self._pause_offset:
            self.paused.set()
            self._released.wait()
