"""Receives the checksum that follows the data of an upload after `SCKS algorithm TRAILER`.

A sender can then compute the checksum while it reads the file, instead of reading the file twice.
"""

from collections.abc import Callable

from gftpd.dsi import Bytes, Invalid
from gftpd.ipc.messages import ReceiveFile
from gftpd.net.receiving import TransferProtocolError, Write
from gftpd.storage.upload import UploadOperation
from gftpd.wire.checksums import ALGORITHMS, parse_checksum_value


def receive_with_trailer(
    upload: UploadOperation, request: ReceiveFile, receive: Callable[[Write, int | None], None]
) -> None:
    """Call `receive`. The hexadecimal digits from the offset of ALLO onwards are the expected checksum."""
    size, checksum = request.upload.size, request.upload.checksum
    assert checksum
    if size is None or not request.channel.is_mode_e or request.channel.is_ascii or request.secondary_count:
        raise Invalid("SCKS with TRAILER requires ALLO, MODE E, TYPE I and a single stripe")
    algorithm, write_data = checksum[0], upload.writer.write
    trailer = bytearray(ALGORITHMS[algorithm])

    def write(offset: int, data: Bytes) -> None:
        if offset < size:
            write_data(offset, data)
        elif offset - size + len(data) > len(trailer):
            raise TransferProtocolError(f"the checksum trailer exceeds {len(trailer)} digits")
        else:
            trailer[offset - size : offset - size + len(data)] = data

    receive(write, upload.parameters.expected_end)
    try:
        upload.set_expected_checksum(algorithm, parse_checksum_value(algorithm, trailer.decode("latin-1")))
    except ValueError as error:
        raise TransferProtocolError(f"the checksum trailer is missing or malformed: {error}") from None
