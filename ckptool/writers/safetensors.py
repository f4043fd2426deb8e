"""Writes safetensors files, and names and indexes those of a Hugging Face folder."""

from collections.abc import Mapping

import msgspec

from ckptool.formats.safetensors import FORMAT, STORED_DTYPES
from ckptool.formats.shards import ShardName
from ckptool.storage.documents import encode_ascii_json
from ckptool.writers.writer import Writer

_METADATA_KEY = "__metadata__"
_STORED_NAMES = {dtype: name for name, (dtype, bits) in STORED_DTYPES.items() if bits != 6}
_BITS = {dtype: STORED_DTYPES[name][1] for dtype, name in _STORED_NAMES.items()}


class SafetensorsWriter(Writer):
    """One header that lists all the tensors, and then their values without gaps."""

    name = "safetensors"
    suffixes = FORMAT.suffixes
    bits = _BITS
    holds_metadata = True

    @classmethod
    def can_hold_name(cls, name: str) -> bool:
        return super().can_hold_name(name) and name != _METADATA_KEY

    @classmethod
    def sort_key(cls, dtype: str) -> int:
        """Put the widest dtypes first, as the reference writer does, which aligns each tensor to its item size."""
        return -_BITS[dtype]

    def encode_header(self, position: int) -> bytes:
        if position > 0:
            return b""
        header: dict[str, object] = {_METADATA_KEY: self.metadata}
        offset = 0
        for tensor in self.tensors:
            offsets = [offset, offset + tensor.nbytes]
            offset += tensor.nbytes
            header[tensor.name] = {"dtype": _STORED_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        text = msgspec.json.encode(header)
        text += b" " * (-len(text) % 8)  # The values must start at a multiple of 8 bytes.
        return len(text).to_bytes(8, "little") + text


def entry_names(stem: str) -> tuple[str, str]:
    """Return the names that a loader looks for in a folder: that of a model in one file, and that of an index."""
    return f"{stem}.safetensors", f"{stem}.safetensors.index.json"


def is_shard_name(name: str) -> bool:
    """Return whether a loader finds the file of this name only through an index."""
    return ShardName.parse(name) is not None


def shard_name(stem: str, number: int, count: int) -> str:
    """Return the name that Hugging Face gives to shard `number` of `count`."""
    return str(ShardName.numbered(stem, number, count, ".safetensors"))


def encode_index(file_of_tensor: Mapping[str, str], total_bytes: int) -> bytes:
    """Return the content of the index of some shards."""
    return encode_ascii_json({"metadata": {"total_size": total_bytes}, "weight_map": file_of_tensor})
