"""Reads a PROXY protocol header from a socket, and leaves the client's own bytes unread."""

import socket

from gftpd.wire.proxy_header import MAX_HEADER_BYTES, ProxyHeader, parse_proxy_header


def receive_proxy_header(sock: socket.socket) -> ProxyHeader | None:
    """Return the header, or None if the peer closes first. Raise ValueError if it is invalid.

    It blocks until the header is complete or the socket is shut down.
    """
    consumed = b""
    while True:
        try:
            data = sock.recv(MAX_HEADER_BYTES, socket.MSG_PEEK)
        except BlockingIOError:  # the socket has a receive timeout
            continue
        if not data:
            return None
        if header := parse_proxy_header(consumed + data):
            sock.recv(header.length - len(consumed), socket.MSG_WAITALL)
            return header
        consumed += sock.recv(len(data))
