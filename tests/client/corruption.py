"""Corrupts the data that the client sends, after it has computed its checksum."""

from gftpd.net.connection import Connection


def corrupt_sent_data(monkeypatch, original, replacement):
    """Replace `original` with `replacement`, of the same length, in all that this process sends."""
    send, send_while_writable = Connection.send, Connection.send_while_writable

    def send_corrupted(connection, data, *arguments, **options):
        return send(connection, bytes(data).replace(original, replacement), *arguments, **options)

    def send_corrupted_parts(connection, parts, *arguments):
        return send_while_writable(connection, [b"".join(parts).replace(original, replacement)], *arguments)

    monkeypatch.setattr(Connection, "send", send_corrupted)
    monkeypatch.setattr(Connection, "send_while_writable", send_corrupted_parts)
