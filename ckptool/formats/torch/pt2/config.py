"""Parse the JSON members of a `.pt2` archive that say which member holds each tensor."""

from __future__ import annotations

from typing import Annotated, TypeAlias, TypeVar

import msgspec

from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.zip_archive import ZipArchive
from ckptool.storage.zip_directory import Member

_T = TypeVar("_T")
_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
_STRIDED_LAYOUT = 7

_DTYPE_OF_CODE = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    9: "complex32",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}
"""The codes are those of `ScalarType` in `torch._export.serde.schema`."""


class SymInt(msgspec.Struct):
    """This is a size, a stride or an offset. It has no `as_int` if it is a symbolic expression."""

    as_int: _Count | None = None


class TensorMeta(msgspec.Struct):
    """This describes a tensor as a view of the bytes of a member."""

    dtype_code: int = msgspec.field(name="dtype")
    sizes: list[SymInt]
    strides: list[SymInt]
    storage_offset: SymInt
    layout: int = _STRIDED_LAYOUT

    @property
    def dtype(self) -> str:
        return _DTYPE_OF_CODE.get(self.dtype_code, f"type{self.dtype_code}")

    @property
    def is_plain_view(self) -> bool:
        """Return whether the tensor is strided, and all of its numbers are known."""
        numbers = [*self.sizes, *self.strides, self.storage_offset]
        return self.layout == _STRIDED_LAYOUT and all(number.as_int is not None for number in numbers)


class Payload(msgspec.Struct):
    """This says where one parameter, buffer or constant is stored."""

    path_name: str
    """The member of this name lies in the same folder as the config."""
    use_pickle: bool
    """If this is true the member is a torch.save file, and otherwise it is the bare bytes of a storage."""
    tensor_meta: TensorMeta | None = None
    """A constant that is no tensor has None."""


class CompiledWeight(msgspec.Struct, array_like=True):
    """This describes a weight of an AOTInductor package, as a view of the storage in a torch.save member."""

    member_name: str
    shape: tuple[_Count, ...]
    strides: tuple[_Count, ...]
    offset: _Count


class _PayloadConfig(msgspec.Struct):
    config: dict[str, Payload]


def read_payloads(archive: ZipArchive, member: Member) -> dict[str, Payload]:
    """Read a `MODEL_weights_config.json` or `MODEL_constants_config.json`."""
    return _read_json(archive, member, _PayloadConfig).config


def read_compiled_weights(archive: ZipArchive, member: Member) -> dict[str, CompiledWeight]:
    """Read the `weights_config.json` of a model that AOTInductor compiled."""
    return _read_json(archive, member, dict[str, CompiledWeight])


def _read_json(archive: ZipArchive, member: Member, schema: type[_T]) -> _T:
    with translate_parser_errors(archive.source.path, member.name, msgspec.MsgspecError):
        return msgspec.json.decode(archive.read(member), type=schema)
