import random
import struct
from typing import get_args

import msgpack
import pytest
from msgspec import inspect

from gftpd.config.exports import Export
from gftpd.config.field_types import Section
from gftpd.ipc import messages
from gftpd.ipc.codec import (
    FRONT_END_ENVELOPES,
    MAX_FRAME_BYTES,
    NODE_ENVELOPES,
    FrameDecoder,
    IpcProtocolError,
    encode_frame,
)


def generate_value(kind, generator):
    """Return a random value of the type `kind`, so that new messages and fields are covered too."""
    match kind:
        case inspect.StructType(cls=cls) if issubclass(cls, Section):  # these validate their values
            return Export("/a", options={"root": "/srv", "n": [1, True]}) if cls is Export else cls()
        case inspect.StructType(cls=cls, fields=fields) | inspect.NamedTupleType(cls=cls, fields=fields):
            return cls(**{field.name: generate_value(field.type, generator) for field in fields})
        case inspect.UnionType(types=choices):
            return generate_value(generator.choice(choices), generator)
        case inspect.TupleType(item_types=items):
            return tuple(generate_value(item, generator) for item in items)
        case inspect.VarTupleType(item_type=item) | inspect.ListType(item_type=item):
            values = [generate_value(item, generator) for _ in range(generator.randrange(3))]
            return values if isinstance(kind, inspect.ListType) else tuple(values)
        case inspect.FrozenSetType(item_type=item):
            return frozenset({generate_value(item, generator)})
        case inspect.DictType(key_type=key, value_type=value):
            return {generate_value(key, generator): generate_value(value, generator)}
        case inspect.EnumType(cls=cls):
            return generator.choice(list(cls))
    return {
        inspect.IntType: generator.getrandbits(63),
        inspect.FloatType: generator.random(),
        inspect.BoolType: generator.random() < 0.5,
        inspect.BytesType: generator.randbytes(5),
        inspect.StrType: generator.choice(
            ["caf\xe9", generator.randbytes(6).decode(errors="surrogateescape")]
        ),
        inspect.NoneType: None,
    }[type(kind)]


@pytest.mark.parametrize(
    ("body_decoder", "union", "numbers"),
    [(NODE_ENVELOPES, messages.ToNode, (1, 2)), (FRONT_END_ENVELOPES, messages.ToFrontEnd, (1,))],
    ids=["to node", "to front end"],
)
def test_every_message_round_trips_through_fragmented_stream(body_decoder, union, numbers):
    generator = random.Random(1)
    kinds = [inspect.type_info(message) for message in get_args(union)]
    sent = [(*numbers, generate_value(kind, generator)) for kind in kinds * 10]
    stream = b"".join(encode_frame(sent[index : index + 2]) for index in range(0, len(sent), 2))
    decoder, received = FrameDecoder(body_decoder), []

    while stream:
        count = generator.randrange(1, 200)
        received += decoder.feed(stream[:count])
        stream = stream[count:]

    assert received == sent


def build_frame(body, version=messages.VERSION, encoding=0):
    return struct.pack("!BBI", version, encoding, len(body)) + body


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(build_frame(b"", version=255), "version 255", id="version"),
        pytest.param(struct.pack("!BBI", messages.VERSION, 0, MAX_FRAME_BYTES + 1), "exceeds", id="size"),
        pytest.param(encode_frame([(1, 1, messages.CallResult())]), "malformed", id="wrong direction"),
        *(
            pytest.param(build_frame(body, encoding=encoding), "malformed", id=f"{name} {encoding}")
            for encoding in (0, 1)
            for name, body in {
                "not msgpack": b"\xc1",
                "nesting": b"\x91" * 5000,
                "wrong type": msgpack.packb([[1, 1, ["Stat", 1]]]),
            }.items()
        ),
    ],
)
def test_invalid_frame_raises_protocol_error(data, cause):
    with pytest.raises(IpcProtocolError, match=cause):
        FrameDecoder(NODE_ENVELOPES).feed(data)
