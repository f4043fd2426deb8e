"""This module encodes the header of a safetensors file, and the index of a Hugging Face folder of such files."""

from collections.abc import Iterable, Mapping
from typing import Protocol

import msgspec

from ckptool.formats.output_names import find_model_suffix
from ckptool.formats.safetensors import FORMAT, STORED_DTYPES
from ckptool.formats.shard_names import ShardName
from ckptool.storage.documents import encode_ascii_json
from ckptool.tensors.selection import Shape

DEFAULT_METADATA = {"format": "pt"}
"""`transformers` refuses a file whose metadata has no `format`."""
RESERVED_NAME = "__metadata__"
"""No tensor may have this name, since the header keeps its metadata under it."""

_STORED_NAMES = {dtype: name for name, (dtype, bits) in STORED_DTYPES.items() if bits != 6}
BITS = {dtype: STORED_DTYPES[name][1] for dtype, name in _STORED_NAMES.items()}
"""This gives the bits of one value, for each dtype that can be written."""


class PlannedTensor(Protocol):
    """A tensor that is to be written, with the name of the file that will hold it."""

    name: str
    dtype: str
    shape: Shape
    nbytes: int
    file: str


def find_misleading_suffix(path: str) -> str | None:
    """Return the ending of `path` if it promises another format than safetensors."""
    suffix = find_model_suffix(path, include_generic=True)
    return None if suffix in FORMAT.suffixes else suffix


def is_utf8(text: str) -> bool:
    """Return whether `text` can be encoded. It cannot if it stands for bytes that were no text."""
    return text == text.encode(errors="replace").decode()


def can_hold_name(name: str) -> bool:
    """Return whether a tensor can have this name."""
    return name != RESERVED_NAME and is_utf8(name)


def entry_names(stem: str) -> tuple[str, str]:
    """Return the names that a loader looks for in a folder: that of a model in one file, and that of an index."""
    return f"{stem}.safetensors", f"{stem}.safetensors.index.json"


def is_shard_name(name: str) -> bool:
    """Return whether a loader finds the file of this name only through an index."""
    return ShardName.parse(name) is not None


def shard_name(stem: str, number: int, count: int) -> str:
    """Return the name that Hugging Face gives to shard `number` of `count`."""
    return str(ShardName.numbered(stem, number, count, ".safetensors"))


def encode_header(tensors: Iterable[PlannedTensor], metadata: Mapping[str, str]) -> bytes:
    """Return the start of a file in which the values of `tensors` follow in the same order."""
    header: dict[str, object] = {RESERVED_NAME: metadata}
    offset = 0
    for tensor in tensors:
        offsets = [offset, offset + tensor.nbytes]
        offset += tensor.nbytes
        header[tensor.name] = {"dtype": _STORED_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)  # The values must start at a multiple of 8 bytes.
    return len(text).to_bytes(8, "little") + text


def encode_index(tensors: list[PlannedTensor]) -> bytes:
    """Return the content of the index, which says which file holds each tensor."""
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors)},
        "weight_map": {tensor.name: tensor.file for tensor in tensors},
    }
    return encode_ascii_json(index)
