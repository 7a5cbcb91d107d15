"""The `zstd` module: streaming Zstandard compression and decompression."""

import errno
import re
import sys
import threading
from collections.abc import Iterator

from gftpd.dsi import Bytes, Failure, Filter, Invalid, Unavailable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_LEVEL = 12
"""A compressor of a higher level needs over 40 MiB of memory."""
MAX_WINDOW_LOG = 27
"""A window of 128 MiB, which is also the default limit of the zstd program."""
MAX_EXPANSION_RATIO = 1000
EXPANSION_ALLOWANCE_BYTES = 128 << 20
"""Output that is allowed in addition to `MAX_EXPANSION_RATIO`, since a run of zeros shrinks far more."""
MAX_NODE_MEMORY_BYTES = 1 << 30
"""The limit on the compressors and decompression windows of all transfers of a node."""

_COMPRESSOR_MIB = (2, 2, 4, 5, 6, 6, 9, 9, 17, 29, 29, 53)
"""The memory of a compressor of each level, from libzstd's `ZSTD_estimateCStreamSize`."""
_MAX_FRAME_HEADER_BYTES = 18
_SINGLE_SEGMENT_FLAG = 0x20
_INPUT_SLICE_BYTES = 16 << 10
_OUTPUT_CHUNK_BYTES = 1 << 20
_ARGUMENTS = re.compile(r"decompress|compress(?::([0-9]{1,2}))?")


class _MemoryReservation:
    """One transfer's part of `MAX_NODE_MEMORY_BYTES`."""

    _lock = threading.Lock()
    _total_bytes = 0
    _own_bytes = 0

    def set_size(self, byte_count: int) -> None:
        """Change the reservation to `byte_count` bytes, or raise `Unavailable`."""
        with self._lock:
            other_bytes = _MemoryReservation._total_bytes - self._own_bytes
            if other_bytes + byte_count > MAX_NODE_MEMORY_BYTES:
                raise Unavailable(
                    f"zstd needs {byte_count} bytes of memory, and other transfers use {other_bytes}"
                    f" of this node's {MAX_NODE_MEMORY_BYTES}"
                )
            _MemoryReservation._total_bytes, self._own_bytes = other_bytes + byte_count, byte_count


class Zstd(Filter):
    """Zstandard on upload or download. Its arguments are `compress`, `compress:LEVEL` or `decompress`."""

    def __init__(self, arguments: str) -> None:
        match = _ARGUMENTS.fullmatch(arguments)
        level = int(match[1]) if match and match[1] else zstd.COMPRESSION_LEVEL_DEFAULT
        if not (match and 1 <= level <= MAX_LEVEL):
            raise Invalid(
                f"zstd takes compress, decompress, or compress:LEVEL with a level of 1 to {MAX_LEVEL}"
            )
        self._memory = memory = _MemoryReservation()
        self._codec = _Decompressor(memory) if arguments == "decompress" else _Compressor(level, memory)

    def process_chunk(self, data: Bytes) -> Iterator[Bytes]:
        return self._codec.process_chunk(data)

    def finish_stream(self) -> Iterator[Bytes]:
        return self._codec.finish_stream()

    def close(self) -> None:
        del self._codec  # frees its memory, even if a traceback still refers to the filter
        self._memory.set_size(0)


class _Compressor:
    def __init__(self, level: int, memory: _MemoryReservation) -> None:
        memory.set_size(_COMPRESSOR_MIB[level - 1] << 20)
        parameters = zstd.CompressionParameter
        self._compressor = zstd.ZstdCompressor(
            options={parameters.compression_level: level, parameters.checksum_flag: 1}
        )

    def process_chunk(self, data: Bytes) -> Iterator[Bytes]:
        view = memoryview(data)
        for start in range(0, len(view), _OUTPUT_CHUNK_BYTES):
            yield self._compressor.compress(view[start : start + _OUTPUT_CHUNK_BYTES])

    def finish_stream(self) -> Iterator[Bytes]:
        yield self._compressor.flush()


class _Decompressor:
    """Decodes consecutive frames. The limit applies at fixed input offsets, however the input is chunked."""

    def __init__(self, memory: _MemoryReservation) -> None:
        self._memory = memory
        self._header: bytes | None = b""
        """The first bytes of the frame, or None once its window is reserved."""
        self._frame: zstd.ZstdDecompressor | None = None
        """None between two frames."""
        self._input_bytes = self._output_bytes = 0

    def process_chunk(self, data: Bytes) -> Iterator[Bytes]:
        remaining = memoryview(data)
        while remaining:
            slice_end = (self._input_bytes // _INPUT_SLICE_BYTES + 1) * _INPUT_SLICE_BYTES
            input_slice = remaining[: slice_end - self._input_bytes]
            remaining, self._input_bytes = remaining[len(input_slice) :], self._input_bytes + len(input_slice)
            for chunk in self._decode_slice(input_slice):
                self._output_bytes += len(chunk)
                if self._output_bytes > EXPANSION_ALLOWANCE_BYTES + MAX_EXPANSION_RATIO * slice_end:
                    raise Failure(
                        f"the zstd data expands to more than {MAX_EXPANSION_RATIO} times its size"
                        f" plus {EXPANSION_ALLOWANCE_BYTES >> 20} MiB",
                        errno.EFBIG,
                    )
                yield chunk

    def finish_stream(self) -> Iterator[Bytes]:
        if self._frame or not self._input_bytes:
            raise Invalid(f"the zstd data is truncated after {self._input_bytes} bytes")
        return iter(())

    def _decode_slice(self, data: Bytes) -> Iterator[bytes]:
        while data or (self._frame and not self._frame.needs_input):
            frame = self._frame = self._frame or zstd.ZstdDecompressor(
                options={zstd.DecompressionParameter.window_log_max: MAX_WINDOW_LOG}
            )
            if self._header is not None:
                self._header += data[: _MAX_FRAME_HEADER_BYTES - len(self._header)]
            try:
                chunk, data = frame.decompress(data, _OUTPUT_CHUNK_BYTES), b""
            except zstd.ZstdError as error:
                raise Invalid(f"invalid zstd data: {str(error).rpartition(': ')[2]}") from None
            if frame.eof:
                self._frame, self._header, data = None, b"", frame.unused_data
            elif chunk and self._header is not None:  # the window takes memory only as output fills it
                self._memory.set_size(_parse_window_size(self._header))
                self._header = None
            yield chunk


def _parse_window_size(header: bytes) -> int:
    """Return the window size of a valid frame header (RFC 8878, section 3.1.1.1)."""
    if header[4] & _SINGLE_SEGMENT_FLAG:
        return zstd.get_frame_info(header).decompressed_size or 0
    exponent, mantissa = divmod(header[5], 8)
    return (8 + mantissa) << (7 + exponent)
