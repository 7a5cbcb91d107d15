"""Requests to a helper and their responses: values and descriptors, checked against an agent's annotations.

A message is a header, the encoded `AgentMethod` if it is a request, and a MessagePack value. The two
sides alternate, so nothing follows a message in the socket's buffer.
"""

import errno
import os
import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple, NoReturn, get_args, get_origin, get_type_hints

import msgspec

from gftpd.dsi import (
    Changed,
    Denied,
    Descriptor,
    Failure,
    Invalid,
    SymbolicLinkError,
    Unavailable,
    Unsupported,
)
from gftpd.ipc.errors import get_errno, to_failure
from gftpd.runtime.serialization import pack_with_surrogates, unpack_with_surrogates

_HEADER = struct.Struct("=BII")  # kind, length of the method, length of the value
_MAX_MESSAGE_BYTES = 64 << 20
_FIRST_READ_BYTES = 64 << 10
_MAX_DESCRIPTOR_COUNT = 8
_ANCILLARY_BYTES = socket.CMSG_SPACE(4 * _MAX_DESCRIPTOR_COUNT)
_DESCRIPTOR_ARRAYS = [struct.Struct(f"{count}i") for count in range(_MAX_DESCRIPTOR_COUNT + 1)]
_SOL_SOCKET, _SCM_RIGHTS, _MSG_CMSG_CLOEXEC = (
    socket.SOL_SOCKET,
    socket.SCM_RIGHTS,
    int(socket.MSG_CMSG_CLOEXEC),
)
_ESCAPED = b"\xc1"
"""Unused in MessagePack. It precedes a value whose strings are not UTF-8, which msgspec rejects."""
_FAILURE_CLASSES = {
    error_class.__name__: error_class for error_class in (Changed, Denied, Invalid, Unavailable, Unsupported)
}
_encode = msgspec.msgpack.Encoder().encode


class MessageKind(IntEnum):
    VALUE = 0
    """Arguments, a result, or an iterator's last batch. Also the handshake, and a batch request."""
    BATCH = 1
    ERROR = 2
    CANCELLATION_CHECK = 3
    """From a helper during a call. The node answers with ERROR if the operation has been cancelled."""


class AgentMethod(NamedTuple):
    """Encoded once by the node, and resolved once by the helper."""

    agent_class: str
    constructor_arguments: bytes
    name: str


class ValueCodec:
    """Decodes values of one type, and finds the descriptors in them: the value, or elements of a tuple."""

    def __init__(self, value_type: Any) -> None:
        self._type = value_type
        self._decode = msgspec.msgpack.Decoder(value_type).decode
        self._is_descriptor = value_type is Descriptor
        element_types = get_args(value_type) if get_origin(value_type) is tuple else ()
        self._indexes = [index for index, element in enumerate(element_types) if element is Descriptor]
        self._descriptor_count = 1 if self._is_descriptor else len(self._indexes)

    def get_descriptors(self, value: Any) -> Sequence[int]:
        if self._indexes:
            return [value[index] for index in self._indexes]
        return (value,) if self._is_descriptor else ()

    def decode(self, data: bytes | memoryview, descriptors: Sequence[int] = ()) -> Any:
        """Decode `data`, with the received `descriptors` in place of the sender's."""
        if len(descriptors) != self._descriptor_count:
            raise OSError(errno.EMFILE, "the kernel drops descriptors that exceed the receiver's limit")
        value = (
            unpack_with_surrogates(bytes(data[1:]), self._type)
            if data[:1] == _ESCAPED
            else self._decode(data)
        )
        if not descriptors:
            return value
        if self._is_descriptor:
            return descriptors[0]
        elements = list(value)
        for index, descriptor in zip(self._indexes, descriptors):  # noqa: B905 (counted above)
            elements[index] = descriptor
        return tuple(elements)


class Signature(NamedTuple):
    arguments: ValueCodec
    result: ValueCodec
    """For an iterator, the codec of a list of its values."""
    is_iterator: bool
    has_cancellation_check: bool
    """True if the last parameter is a function. The request carries instead the time of its last call."""


@cache
def get_signature(method: Callable[..., object]) -> Signature:
    hints = get_type_hints(method)
    result_type = hints.pop("return", None)
    is_iterator = get_origin(result_type) is Iterator
    if is_iterator:
        result_type = list.__class_getitem__(get_args(result_type))
    parameter_types = list(hints.values())
    has_check = bool(parameter_types) and get_origin(parameter_types[-1]) is Callable
    if has_check:
        parameter_types[-1] = float
    arguments_type = tuple.__class_getitem__(tuple(parameter_types))
    return Signature(ValueCodec(arguments_type), ValueCodec(result_type), is_iterator, has_check)


def encode_value(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return _ESCAPED + pack_with_surrogates(value)


def enlarge_send_buffer(connection: socket.socket) -> None:
    """Let a batch of small files be sent without waiting for the receiver, if net.core.wmem_max allows."""
    connection.setsockopt(_SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)


def send_message(
    connection: socket.socket, kind: int, value: bytes, descriptors: Sequence[int] = (), method: bytes = b""
) -> None:
    head = _HEADER.pack(kind, len(method), len(value)) + method
    rights = (
        [(_SOL_SOCKET, _SCM_RIGHTS, _DESCRIPTOR_ARRAYS[len(descriptors)].pack(*descriptors))]
        if descriptors
        else ()
    )
    sent_bytes = connection.sendmsg((head, value), rights)
    if sent_bytes < len(head) + len(value):  # a signal has interrupted the call
        connection.sendall((head + value)[sent_bytes:])


def receive_message(connection: socket.socket) -> tuple[int, memoryview, Sequence[int], bytes]:
    """Return the kind, the value, the descriptors, which the caller must close, and the method."""
    message: bytes | bytearray
    message, ancillary, _, _ = connection.recvmsg(_FIRST_READ_BYTES, _ANCILLARY_BYTES, _MSG_CMSG_CLOEXEC)
    descriptors = _DESCRIPTOR_ARRAYS[len(ancillary[0][2]) // 4].unpack(ancillary[0][2]) if ancillary else ()
    try:
        if len(message) < _HEADER.size:
            raise ConnectionResetError
        kind, method_length, value_length = _HEADER.unpack_from(message)
        value_start = _HEADER.size + method_length
        missing_bytes = value_start + value_length - len(message)
        if not 0 <= missing_bytes <= _MAX_MESSAGE_BYTES:
            raise ConnectionResetError
        if missing_bytes:
            message = _receive_remainder(connection, message, missing_bytes)
    except BaseException:
        close_descriptors(descriptors)
        raise
    view = memoryview(message)
    return kind, view[value_start:], descriptors, bytes(view[_HEADER.size : value_start])


def _receive_remainder(connection: socket.socket, start: bytes, missing_bytes: int) -> bytearray:
    """Return a message that begins with `start`. The rest is received in place, since it may be file data."""
    message = bytearray(len(start) + missing_bytes)
    message[: len(start)] = start
    while missing_bytes:
        if not (
            byte_count := connection.recv_into(memoryview(message)[-missing_bytes:], 0, socket.MSG_WAITALL)
        ):
            raise ConnectionResetError
        missing_bytes -= byte_count
    return message


_ERROR_CODEC = ValueCodec(tuple[str, int, str, tuple[str, str, bool] | None])


def send_error(connection: socket.socket, error: Exception) -> None:
    """Send the errno of `error`. Only a `Failure` keeps its text, since others may name local paths."""
    if isinstance(error, OSError) and not isinstance(error, Failure) and error.errno:
        fields: object = "OSError", error.errno, "", None
    else:
        failure = to_failure(error)
        link = (
            (error.path, error.resolved_path, error.is_link) if isinstance(error, SymbolicLinkError) else None
        )
        names = (name for name, error_class in _FAILURE_CLASSES.items() if isinstance(failure, error_class))
        class_name = next(names, "Failure" if failure is error or str(failure) else "OSError")
        fields = class_name, get_errno(failure), str(failure), link
    send_message(connection, MessageKind.ERROR, encode_value(fields))


def raise_error(value: memoryview) -> NoReturn:
    """Raise the error that `send_error` encoded as `value`."""
    class_name, code, explanation, link = _ERROR_CODEC.decode(value)
    if link:
        raise SymbolicLinkError(*link)
    if class_name == "OSError":
        raise OSError(code, os.strerror(code))
    raise _FAILURE_CLASSES.get(class_name, Failure)(explanation, code)


def close_descriptors(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
