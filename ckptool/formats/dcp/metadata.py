"""Parse one metadata file of a DCP folder, which is a pickle of torch's `Metadata` class, into plain data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from msgspec import Struct

from ckptool import limits
from ckptool.formats.dcp.ranges import ByteRange
from ckptool.formats.torch.arguments import parse_dtype, parse_shape
from ckptool.formats.unpickling.pickle_objects import get_attributes, get_kind, get_named_items
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.tables.table import count_values
from ckptool.tensors.selection import Shape

_MAX_TRANSFORMS = 8

_RangeIndex: TypeAlias = dict[tuple[str, Shape | None], ByteRange]
"""The key is a name and the start of a chunk. An item that is no tensor has None for its start."""


class ChunkMetadata(Struct):
    """This is the box that a chunk covers in its tensor, and the byte range that holds it, if one is recorded."""

    start: Shape
    shape: Shape
    byte_range: ByteRange | None


class TensorMetadata(NamedTuple):
    """This is a whole tensor, and the chunks of it that one metadata file knows."""

    dtype: str
    shape: Shape
    chunks: list[ChunkMetadata]


class Metadata(Struct):
    """This holds what one metadata file says."""

    tensors: dict[str, TensorMetadata] = {}
    items: dict[str, ByteRange] = {}
    """An item is a saved value that is no tensor, such as the step."""
    facts: dict[str, str] = {}
    """These are the version of the format and the id of the save, under the keys that `info` shows."""


def parse_metadata(file: File, pickled: Any, get_data_file: Callable[[str], File]) -> Metadata:
    """Parse the unpickled content of `file`. `get_data_file` gives the file to which a relative path refers."""
    root = get_attributes(pickled)
    metadata = Metadata()
    with translate_parser_errors(file.path, "metadata", TypeError, AttributeError):
        ranges = _parse_ranges(root["storage_data"], get_data_file)
        descriptions = root["state_dict_metadata"].named_items
        limits.require_within(len(descriptions), limits.MAX_TENSORS, "tensors", file.path)
        chunk_count = 0
        for name, description in descriptions.items():
            if get_kind(description).endswith(".BytesStorageMetadata"):
                if (name, None) in ranges:
                    metadata.items[name] = ranges[name, None]
                continue
            attributes = get_attributes(description)
            # Many tensors could share one long list of chunks, and so multiply the work.
            chunk_count += len(attributes["chunks"])
            if chunk_count > file.size:
                raise ValueError("it lists more chunks than it could describe")
            metadata.tensors[name] = _parse_tensor(file.path, name, attributes, ranges)

    save_id = get_attributes(root.get("storage_meta")).get("save_id")
    for key, value in (("dcp_version", root.get("version")), ("dcp_save_id", save_id)):
        if type(value) is str:
            metadata.facts[key] = value
    return metadata


def _parse_ranges(storage_data: Any, get_data_file: Callable[[str], File]) -> _RangeIndex:
    """Parse the dict from each `MetadataIndex` to its `_StorageInfo`."""
    ranges: _RangeIndex = {}
    for key, value in storage_data.iter_items():
        index = get_attributes(key)
        location = get_attributes(value)
        name = index["fqn"]
        relative_path, offset, length = location["relative_path"], location["offset"], location["length"]
        has_range = type(offset) is int and type(length) is int and offset >= 0 and length >= 0
        if not has_range or type(name) is not str or type(relative_path) is not str:
            raise ValueError("the place of a chunk is not a range of a file")
        transforms = _parse_transforms(location.get("transform_descriptors"))
        start = None if index.get("offset") is None else parse_shape(index["offset"])
        ranges[name, start] = ByteRange(get_data_file(relative_path), offset, length, transforms)
    return ranges


def _parse_transforms(descriptors: Any) -> tuple[str, ...]:
    if not descriptors:
        return ()
    transforms = tuple(descriptors[:_MAX_TRANSFORMS])
    if not all(type(transform) is str for transform in transforms):
        raise ValueError("a transform has no name")
    return transforms


def _parse_tensor(path: str, name: str, attributes: dict[str, Any], ranges: _RangeIndex) -> TensorMetadata:
    """Parse the attributes of a `TensorStorageMetadata`."""
    # Newer releases of torch pickle the properties as a tuple, and older ones as a dict.
    properties = attributes["properties"].state
    dtype = parse_dtype(properties[0] if type(properties) is tuple else get_named_items(properties)["dtype"])
    shape = parse_shape(attributes["size"])
    count_values(shape, path, name)
    chunks = []
    for chunk in attributes["chunks"]:
        box = get_attributes(chunk)
        start = parse_shape(box["offsets"])
        chunks.append(ChunkMetadata(start, parse_shape(box["sizes"]), ranges.get((name, start))))
    return TensorMetadata(dtype, shape, chunks)
