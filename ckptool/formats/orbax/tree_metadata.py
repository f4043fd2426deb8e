"""This module parses `_METADATA`, the file in which Orbax lists the leaves of a tree and its storage options."""

from typing import Any

import msgspec

from ckptool.storage.documents import read_json
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors

_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")


class _Key(msgspec.Struct):
    """One step of the path from the root of the tree to a leaf."""

    key: str | int


class _LeafValue(msgspec.Struct):
    """The type of a leaf, and whether Orbax left its value out."""

    value_type: str = ""
    skip_deserialize: bool = False


class _Leaf(msgspec.Struct):
    """One leaf of the tree, with the path that leads to it."""

    key_metadata: list[_Key]
    value_metadata: _LeafValue


class TreeMetadata(msgspec.Struct):
    """The content of `_METADATA`. The fields have the names that they have in the file."""

    tree_metadata: dict[str, _Leaf] = {}
    use_ocdbt: bool | None = None
    store_array_data_equal_to_fill_value: bool = False
    custom_metadata: Any = None

    def list_array_names(self) -> list[str]:
        """Return the names of the leaves that must be in the store or, in older checkpoints, in the msgpack file."""
        return [".".join(str(key.key) for key in leaf.key_metadata) for leaf in self._list_array_leaves()]

    def needs_manifest(self) -> bool:
        """Return whether any array was written to an OCDBT store."""
        if not self.use_ocdbt:
            return False
        return any(not leaf.value_metadata.skip_deserialize for leaf in self._list_array_leaves())

    def _list_array_leaves(self) -> list[_Leaf]:
        return [leaf for leaf in self.tree_metadata.values() if leaf.value_metadata.value_type in _ARRAY_TYPES]


def read_tree_metadata(file: File) -> TreeMetadata:
    """Read a `_METADATA` file, and raise `CorruptError` if it is damaged."""
    with translate_parser_errors(file.path, "tree metadata", msgspec.MsgspecError):
        return msgspec.convert(read_json(file), TreeMetadata)
