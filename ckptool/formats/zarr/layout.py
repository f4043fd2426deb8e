"""Parses the metadata of a zarr 2 or zarr 3 array, as far as listing it and planning its reads need."""

import re
from typing import Annotated, Any

import msgspec

from ckptool.errors import UnsupportedError
from ckptool.patterns import compile_lazily
from ckptool.storage.documents import encode_ascii_json, parse_with_constants_as_text
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.tables.table import count_values
from ckptool.tensors.dtypes import NUMPY_KINDS
from ckptool.tensors.selection import Shape
from ckptool.tensors.tiling import divide_rounding_up

_Sizes = tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
_VERSION2_COMPRESSORS = {"blosc", "bz2", "gzip", "zlib", "zstd"}
_VERSION3_COMPRESSORS: dict[str, dict[str, Any]] = {
    "blosc": {"cname": "lz4", "clevel": 5, "shuffle": "noshuffle", "blocksize": 0},
    "gzip": {"level": 6},
    "zstd": {"level": 3},
}
"""Each has some settings that tensorstore accepts. Any will do, since a chunk's own header says how to decode it."""
_USUAL_VERSION3_CODECS = {"bytes", "crc32c", "transpose", *_VERSION3_COMPRESSORS}
_KEYS_FOR_DECODING = {"zarr": ("compressor", "fill_value", "filters", "order"), "zarr3": ("fill_value",)}
_BARE_CONSTANT = compile_lazily(rb"[\s:,\[-](NaN|Infinity)")
"""zarr-python writes these among the attributes, though JSON has none."""


class ShardIndexForm(msgspec.Struct):
    """Where the index of each shard lies, and whether a CRC ends it."""

    is_at_start: bool
    has_crc: bool


class Layout(msgspec.Struct):
    """The dtype and shape of a zarr array, and how it is cut into chunks."""

    driver: str
    """tensorstore's name for the version of zarr."""
    dtype: str
    shape: Shape
    stored_chunk: Shape
    """The shape of the box that is stored under one key."""
    chunk: Shape
    """The shape of the box that is decoded as one. Zarr 3 may pack several under a key."""
    key_prefix: str
    separator: str
    omits_fill: bool
    """Whether it has a fill value. Writers, unless told otherwise, leave out the chunks that hold only that."""
    is_sharded: bool = False
    """Whether each key holds several chunks with an index of them."""
    shard_index: ShardIndexForm | None = None
    """None if there are no shards, or if only tensorstore can take one apart."""
    is_compressed: bool = True
    checksummed: bool = False
    unusual_codecs: list[str] = []
    """The array's codecs, filters and storage transformers that tensorstore may lack."""

    @property
    def grid(self) -> list[int]:
        """The number of stored chunks along each axis."""
        return [divide_rounding_up(size, chunk) for size, chunk in zip(self.shape, self.stored_chunk, strict=True)]

    def key(self, cell: Shape) -> str:
        """Return the key, within the array, of the stored chunk at the position `cell` of the grid."""
        parts = [str(index) for index in cell]
        if self.key_prefix:
            parts.insert(0, self.key_prefix)
        return self.separator.join(parts) if parts else "0"

    def is_key(self, key: str) -> bool:
        """Return whether `key` is spelled as those of its chunks are."""
        numbers = re.findall("[0-9]{1,18}", key)
        return key == self.key(tuple(map(int, numbers[: len(self.shape)]))) and len(numbers) >= len(self.shape)


class _Version2Codec(msgspec.Struct):
    """A compressor or filter in a `.zarray` file."""

    id: str


class _Version2Metadata(msgspec.Struct):
    """The fields of a `.zarray` file that ckptool needs."""

    shape: _Sizes
    chunks: _Sizes
    dtype: str | list[Any]
    fill_value: Any = None
    dimension_separator: str = "."
    compressor: _Version2Codec | None = None
    filters: list[_Version2Codec] | None = None


class _Extension(msgspec.Struct):
    """A named part of zarr 3 metadata, such as a codec, a data type or a chunk grid."""

    name: str
    configuration: dict[str, Any] = {}


class _Version3Metadata(msgspec.Struct):
    """The fields of a `zarr.json` file that ckptool needs."""

    shape: _Sizes
    data_type: str | _Extension
    chunk_grid: _Extension
    chunk_key_encoding: _Extension
    codecs: list[_Extension | str]
    storage_transformers: list[_Extension | str] = []


def parse_layout(data: bytes, driver: str, path: str) -> Layout:
    """Parse an array's metadata, which is in the version of zarr that `driver` names."""
    with translate_parser_errors(path, "zarr metadata", msgspec.MsgspecError):
        if _BARE_CONSTANT.search(data):
            data = encode_ascii_json(parse_with_constants_as_text(data))
        layout = _parse_version2(data) if driver == "zarr" else _parse_version3(data, path)
        for outer, inner in zip(layout.stored_chunk, layout.chunk, strict=True):
            if not inner or not outer or outer % inner or len(layout.chunk) != len(layout.shape):
                raise ValueError(f"chunks of {list(layout.chunk)} for a shape of {list(layout.shape)}")
        if len(layout.chunk) != len(layout.shape):
            raise ValueError("its chunks have no axes")
    count_values(layout.shape, path)
    return layout


def reduce_metadata(data: bytes, driver: str) -> dict[str, Any]:
    """Return metadata that `parse_layout` has accepted, without what decoding does not need.

    tensorstore is stricter about that than zarr-python is: it rejects a repeated name of an axis, and such settings of
    a compressor as zlib's level -1.
    """
    document = msgspec.convert(parse_with_constants_as_text(data), dict[str, Any])
    document.pop("attributes", None)
    document.pop("dimension_names", None)
    # tensorstore would take its own default for a key that damage has lost.
    if lost := [key for key in _KEYS_FOR_DECODING[driver] if key not in document]:
        raise ValueError(f'it lacks "{lost[0]}"')
    if driver == "zarr3":
        document["codecs"] = _reduce_codecs(document["codecs"])
    elif (compressor := document["compressor"]) and compressor["id"] in _VERSION2_COMPRESSORS:
        document["compressor"] = {"id": compressor["id"]}
    return document


def _reduce_codecs(listed: Any) -> list[dict[str, Any]]:
    reduced = []
    for codec in map(_as_extension, msgspec.convert(listed, list[_Extension | str])):
        name = _standard_name(codec.name)
        if name == "sharding_indexed":
            codec.configuration["codecs"] = _reduce_codecs(codec.configuration["codecs"])
        reduced.append({"name": name, "configuration": _VERSION3_COMPRESSORS.get(name, codec.configuration)})
    return reduced


def _standard_name(codec: str) -> str:
    """Return zarr 3's own name for a compressor that zarr-python also offers as `numcodecs.NAME`."""
    name = codec.removeprefix("numcodecs.")
    return name if name in _VERSION3_COMPRESSORS else codec


def _parse_version2(data: bytes) -> Layout:
    array = msgspec.json.decode(data, type=_Version2Metadata)
    dtype = array.dtype if isinstance(array.dtype, str) else "structured"
    if match := re.fullmatch(r"[<>|]([iufc])(\d{1,2})", dtype):
        dtype = f"{NUMPY_KINDS[match[1]]}{8 * int(match[2])}"
    elif dtype[1:] == "b1":
        dtype = "bool"
    unusual_codecs = [codec.id for codec in array.filters or []]
    if array.compressor and array.compressor.id not in _VERSION2_COMPRESSORS:
        unusual_codecs.append(array.compressor.id)
    return Layout(
        driver="zarr",
        dtype=dtype,
        shape=array.shape,
        stored_chunk=array.chunks,
        chunk=array.chunks,
        key_prefix="",
        separator=array.dimension_separator,
        omits_fill=array.fill_value is not None,
        is_compressed=array.compressor is not None,
        unusual_codecs=unusual_codecs,
    )


def _parse_version3(data: bytes, path: str) -> Layout:
    array = msgspec.json.decode(data, type=_Version3Metadata)
    key_encoding = array.chunk_key_encoding
    if array.chunk_grid.name != "regular":
        raise UnsupportedError(f'the zarr chunk grid "{array.chunk_grid.name}" is unknown', path=path)
    if key_encoding.name not in ("default", "v2"):
        raise UnsupportedError(f'the zarr key encoding "{key_encoding.name}" is unknown', path=path)
    stored_chunk = msgspec.convert(array.chunk_grid.configuration["chunk_shape"], _Sizes)
    chunk = stored_chunk
    codecs = [_as_extension(codec) for codec in array.codecs]
    outer_codecs = []
    shard_index = None
    is_sharded = bool(codecs) and codecs[0].name == "sharding_indexed"
    if is_sharded:
        sharding, *outer_codecs = codecs
        chunk = msgspec.convert(sharding.configuration["chunk_shape"], _Sizes)
        shard_index = None if outer_codecs else _parse_shard_index(sharding)
        inner_codecs = msgspec.convert(sharding.configuration["codecs"], list[_Extension | str])
        codecs = [_as_extension(codec) for codec in inner_codecs]
    for codec in codecs:
        codec.name = _standard_name(codec.name)
    unusual_codecs = [codec.name for codec in codecs + outer_codecs if codec.name not in _USUAL_VERSION3_CODECS]
    unusual_codecs += [_as_extension(transformer).name for transformer in array.storage_transformers]
    has_version2_keys = key_encoding.name == "v2"
    separator = key_encoding.configuration.get("separator", "." if has_version2_keys else "/")
    return Layout(
        driver="zarr3",
        dtype=_as_extension(array.data_type).name,
        shape=array.shape,
        stored_chunk=stored_chunk,
        chunk=chunk,
        key_prefix="" if has_version2_keys else "c",
        separator=msgspec.convert(separator, str),
        omits_fill=True,
        is_sharded=is_sharded,
        shard_index=shard_index,
        is_compressed=any(codec.name in _VERSION3_COMPRESSORS for codec in codecs),
        checksummed=any(codec.name == "crc32c" or codec.configuration.get("checksum") is True for codec in codecs),
        unusual_codecs=unusual_codecs,
    )


def _parse_shard_index(sharding: _Extension) -> ShardIndexForm | None:
    """Return the form of the shards' index, if it is little-endian numbers with at most a CRC after them."""
    listed = msgspec.convert(sharding.configuration.get("index_codecs", []), list[_Extension | str])
    codecs = [_as_extension(codec) for codec in listed]
    names = [codec.name for codec in codecs]
    if names not in (["bytes"], ["bytes", "crc32c"]) or codecs[0].configuration.get("endian") != "little":
        return None
    return ShardIndexForm(
        is_at_start=sharding.configuration.get("index_location") == "start", has_crc="crc32c" in names
    )


def _as_extension(extension: _Extension | str) -> _Extension:
    """Return the full form of an extension, which zarr 3 allows to be given by its name alone."""
    return _Extension(extension) if isinstance(extension, str) else extension
