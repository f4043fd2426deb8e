"""Defines the parts of TensorFlow's protobuf messages that checkpoints use, and interprets their fields."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ckptool import limits
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.tensors.selection import Shape

# Each field is "number type name"; a star repeats it. Names are bytes, since TensorFlow allows any.
_SCHEMA = {
    "Dim": "1 int64 size",
    "Shape": "2 Dim* dim",
    "Extent": "1 int64 start, 2 int64 length",
    "Slice": "1 Extent* extent",
    "Version": "2 int32 min_consumer, 3 int32* bad_consumers",
    "TensorMeta": "1 bytes name, 2 Shape shape, 3 int32 dtype, 4 Slice* slice",
    "Meta": "1 TensorMeta* tensor, 2 Version version",
    "Listing": "1 Meta meta",
    "Values": "5 float* f5, 6 double* f6, 7 int32* f7, 9 float* f9, 10 int64* f10, 11 bool* f11, "
    "12 double* f12, 13 int32* f13, 16 uint32* f16, 17 uint64* f17",
    "Header": "1 int32 num_shards, 2 int32 endianness, 3 Version version",
    "Entry": "1 int32 dtype, 2 Shape shape, 3 int32 shard_id, 4 int64 offset, 5 int64 size, "
    "6 fixed32 crc, 7 Slice* slice",
    "Attribute": "2 bytes full_name, 3 bytes checkpoint_key",
    "Node": "2 Attribute* attribute",
    "Graph": "1 Node* node",
    "State": "1 bytes model_checkpoint_path, 2 bytes* all_model_checkpoint_paths, "
    "3 double* all_model_checkpoint_timestamps, 4 double last_preserved_timestamp",
}

# In the order of TensorFlow's DataType enum, in which each also has a reference type 100 further on.
_DTYPE_NAMES = (
    "invalid float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8 qint32 "
    "bfloat16 qint16 quint16 uint16 complex128 float16 resource variant uint32 uint64 float8_e5m2 "
    "float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 int2 uint2 float4_e2m1fn"
)
_DTYPES = dict(enumerate(_DTYPE_NAMES.split())) | dict(enumerate(_DTYPE_NAMES.split(), start=100))
_OUR_VERSION = 1

VALUE_FIELDS = {
    "float32": 5,
    "float64": 6,
    **dict.fromkeys(["int8", "int16", "int32", "uint8", "uint16", "qint8", "quint8", "quint16", "qint32"], 7),
    "string": 8,
    "complex64": 9,
    "int64": 10,
    "bool": 11,
    "complex128": 12,
    "float16": 13,
    "uint32": 16,
    "uint64": 17,
}
"""The number of the field of TensorProto that holds the values of each dtype that V1 files can have."""


def _build_messages() -> dict[str, Any]:
    field_proto = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="checkpoint.proto", package="tf")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for definition in fields.split(","):
            number, kind, name = definition.split()
            label = field_proto.LABEL_REPEATED if kind.endswith("*") else field_proto.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            kind = kind.rstrip("*")
            if kind in _SCHEMA:
                field.type = field_proto.TYPE_MESSAGE
                field.type_name = f".tf.{kind}"
            else:
                field.type = getattr(field_proto, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"tf.{name}")) for name in _SCHEMA}


MESSAGES = _build_messages()
"""The protobuf class of each message in the schema, by its name."""


def parse(message: str, data: bytes, path: str) -> Any:
    """Parse `data` as the message of that name. `path` is for the error."""
    try:
        return MESSAGES[message].FromString(data)
    except DecodeError as error:
        raise CorruptError(f"a damaged {message} record", path=path) from error


def check_version(version: Any, path: str) -> None:
    """Refuse a checkpoint whose version record says that it needs a newer reader."""
    if version.min_consumer > _OUR_VERSION or _OUR_VERSION in version.bad_consumers:
        raise UnsupportedError("written in a newer version of TensorFlow's checkpoint format", path=path)


def dtype_name(number: int) -> str:
    """Return ckptool's name for a number of TensorFlow's DataType enum."""
    return _DTYPES.get(number, f"tf_dtype_{number}")


def decode_name(name: bytes) -> str:
    """Return a tensor's name as text, keeping any bytes that are not UTF-8."""
    return name.decode(errors="surrogateescape")


def shape_of(message: Any) -> Shape:
    """Return the sizes in a Shape message."""
    return tuple([dim.size for dim in message.dim])


def iter_slices(name: bytes, tensor: Any, shape: Shape, path: str) -> Iterator[tuple[Shape, Shape, bytes]]:
    """Yield the start, shape and key of each stored slice of a tensor."""
    if len(name) > limits.MAX_NAME_RATIO:  # Every key repeats the name, so a long one could fill the memory.
        key_bytes = len(name) * len(tensor.slice)
        limit = limits.MAX_NAME_RATIO * (tensor.ByteSize() + len(name))
        limits.require_within(key_bytes, limit, "bytes of keys for the slices of one tensor", path)
    for stored in tensor.slice:
        # The length of a whole axis is -1.
        extents = [(extent.start, extent.length if extent.HasField("length") else -1) for extent in stored.extent]
        start, box = _extents_to_box(extents, shape, path, decode_name(name))
        yield start, box, slice_key(name, extents)


def _extents_to_box(extents: Sequence[tuple[int, int]], shape: Shape, path: str, tensor: str) -> tuple[Shape, Shape]:
    """Return the start and shape of a slice, given its start and length along each axis of the tensor's `shape`."""
    start = tuple(start for start, _ in extents)
    box = tuple(size if length == -1 else length for (_, length), size in zip(extents, shape, strict=False))
    fits = all(0 <= first <= first + length <= size for first, length, size in zip(start, box, shape, strict=False))
    if len(extents) != len(shape) or not fits:
        raise CorruptError(f"a stored slice does not fit the shape {list(shape)}", path=path, tensor=tensor)
    return start, box


def slice_key(name: bytes, extents: Sequence[tuple[int, int]]) -> bytes:
    """Return the key under which a slice is stored, in the encoding that TensorFlow calls "ordered code"."""
    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
    rank = len(extents).to_bytes((len(extents).bit_length() + 7) // 8, "big")
    numbers = b"".join(_encode_ordered_number(start) + _encode_ordered_number(length) for start, length in extents)
    return b"\0" + escaped + b"\0\1" + bytes([len(rank)]) + rank + numbers


def _encode_ordered_number(value: int) -> bytes:
    """Encode `value` as two's complement in the fewest bytes n that hold it in 7n bits, and invert the top n bits."""
    size = max(value, ~value).bit_length() // 7 + 1
    twos_complement = value % (1 << (8 * size))
    top_bits = ((1 << size) - 1) << (7 * size)
    return (twos_complement ^ top_bits).to_bytes(size, "big")
