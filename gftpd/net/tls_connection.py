"""Reads and writes TLS application data with few interpreter steps for each record.

OpenSSL returns one 16 KiB record for each read. pyOpenSSL's `recv_into` adds an allocation, a copy and a
second release of the interpreter lock to each, which cost as much as the decryption. So this module calls
`SSL_read` and `SSL_write` in pyOpenSSL's binding. No other module uses pyOpenSSL's private names.
"""

from collections.abc import Sequence
from contextlib import suppress

from OpenSSL import SSL
from OpenSSL._util import ffi, lib, no_zero_allocator

from gftpd.dsi import Bytes

RECORD_BYTES = 16384
_MAX_READ_BYTES = 1 << 30
"""SSL_read takes its length as a C int."""
_RECORD_TYPE = ffi.typeof(f"char[{RECORD_BYTES}]")
_ssl_read, _ssl_write, _from_buffer = lib.SSL_read, lib.SSL_write, ffi.from_buffer
_bio_read, _bio_write, _allocate, _unpack = lib.BIO_read, lib.BIO_write, ffi.new, ffi.unpack
_BUFFER_TYPE = ffi.typeof("char[]")
_OUTPUT_BYTES = 400
"""Holds the record of most replies, and is small enough for the interpreter's own allocator."""


class TlsConnection(SSL.Connection):
    """A TLS connection on a blocking socket. Its methods raise `SSL.Error` unless the socket timed out."""

    has_ended = False
    """True once the peer has ended the stream."""

    def read_record(self) -> bytes | None:
        """Return the data of one record, b"" at the end of the stream, or None if the socket timed out."""
        if not self.has_ended:
            record = no_zero_allocator(_RECORD_TYPE)
            if (result := _ssl_read(self._ssl, record, RECORD_BYTES)) > 0:
                return ffi.unpack(record, result)  # type: ignore[no-any-return]
            self._handle_failed_read(result)
        return b"" if self.has_ended else None

    def read_records_into(self, buffer: memoryview) -> int:
        """Fill `buffer` until it is full, the stream ends or the socket times out. Return the byte count."""
        if self.has_ended:
            return 0
        ssl, size, filled = self._ssl, min(len(buffer), _MAX_READ_BYTES), 0
        with _from_buffer(buffer, require_writable=True) as pointer:
            while filled < size:
                if (result := _ssl_read(ssl, pointer + filled, size - filled)) <= 0:
                    self._handle_failed_read(result)
                    break
                filled += result
        return filled

    def write_records(self, data: Bytes) -> int:
        """Send `data`, which is not empty, and return the byte count.

        Return 0 if the socket timed out. The next call must then pass the same bytes.
        """
        result: int = _ssl_write(self._ssl, _from_buffer(data), len(data))
        if result > 0:
            return result
        self._raise_unless_timeout(result)
        return 0

    def decrypt_record(self, record: bytes) -> bytes:
        """Return the data of one whole `record`, on a connection with memory BIOs. It may have none."""
        size = len(record)
        buffer = _allocate(_BUFFER_TYPE, size)
        _bio_write(self._into_ssl, record, size)
        if (result := _ssl_read(self._ssl, buffer, size)) > 0:
            return _unpack(buffer, result)  # type: ignore[no-any-return]
        self._raise_unless_timeout(result)
        return b""

    def encrypt_messages(self, messages: Sequence[bytes]) -> list[bytes]:
        """Return the records of each message, on a connection with memory BIOs."""
        ssl, bio, outputs = self._ssl, self._from_ssl, []
        buffer = _allocate(_BUFFER_TYPE, _OUTPUT_BYTES)
        for message in messages:
            result = _ssl_write(ssl, message, len(message))
            if result != len(message):
                if result <= 0:
                    self._raise_ssl_error(ssl, result)
                self.sendall(message[result:])
            output = b""
            while (size := _bio_read(bio, buffer, _OUTPUT_BYTES)) > 0:
                output += _unpack(buffer, size)
                if size < _OUTPUT_BYTES:
                    break
            outputs.append(output)
        return outputs

    def _handle_failed_read(self, result: int) -> None:
        """Set `has_ended` at the end of the stream, and raise for any other error but a timeout.

        Globus ends an encrypted stream with a bare FIN, which OpenSSL reports as an error, once.
        """
        try:
            self._raise_unless_timeout(result)
        except SSL.Error as error:
            if not (isinstance(error, SSL.ZeroReturnError) or "unexpected eof" in str(error).lower()):
                raise
            self.has_ended = True

    def _raise_unless_timeout(self, result: int) -> None:
        with suppress(SSL.WantReadError, SSL.WantWriteError):
            self._raise_ssl_error(self._ssl, result)
