"""MessagePack for values whose strings may contain surrogate escapes, as non-UTF-8 file names do.

msgspec's own encoder is faster, but rejects such strings.
"""

from typing import Any

import msgpack
import msgspec


def pack_with_surrogates(value: object) -> bytes:
    """Encode `value`, which may be of any type that msgspec supports."""
    fields = msgspec.to_builtins(value, builtin_types=(bytes,))
    data: bytes = msgpack.Packer(unicode_errors="surrogateescape", buf_size=1024).pack(fields)
    return data


def unpack_with_surrogates(data: bytes | bytearray, value_type: Any) -> Any:
    """Decode `data` as `value_type`. Raise ValueError or `msgspec.DecodeError` if it is malformed."""
    fields = msgpack.unpackb(data, unicode_errors="surrogateescape")
    return msgspec.convert(fields, value_type, builtin_types=(bytes,))
