"""Reads Flax files. Each is one msgpack value, in which an array is an extension with its shape, dtype and bytes."""

import re

from ckptool.errors import UnsupportedError
from ckptool.formats.detection import Format, Probe
from ckptool.formats.recorded_steps import read_step_from_metadata
from ckptool.storage.files import File
from ckptool.tables.table import Table
from ckptool.tensors.names import number_duplicate_names

_SUFFIXES = (".msgpack", ".flax")
_TREE_START = rb"[\x81-\x8f\x91-\x9f\xc7-\xc9\xd8\xdc-\xdf]"
"""The first bytes of a map or list that is not empty, or of an extension that is long enough for an array."""


def open_flax(file: File) -> Table:
    """Return the table of a Flax file. The leaves that are not arrays are its metadata."""
    from ckptool.formats.flax.tree import is_other_msgpack, read_tree

    tree = read_tree(file)
    is_plain_data = not (tree.problems or tree.arrays or tree.has_bytes)
    if not tree.is_flax and not is_plain_data and is_other_msgpack(file):
        hint = "Load it with its own library, and save the weights as safetensors or npz."
        raise UnsupportedError(
            "this is msgpack that Flax did not write, which ckptool does not read", path=file.path, hint=hint
        )
    entries, notes = number_duplicate_names(tree.arrays)
    return Table(
        format="flax",
        entries=entries,
        files=[file],
        read_metadata=lambda: number_duplicate_names(tree.values)[0],
        problems=tree.problems,
        complete=tree.complete,
        notes=notes,
    )


def _sniff(probe: Probe) -> bool:
    if not re.match(_TREE_START, probe.head):
        return False
    from ckptool.formats.flax.tree import read_tree

    return probe.file.path.endswith(_SUFFIXES) or read_tree(probe.file, sample=True).is_flax


FORMAT = Format(
    "flax",
    open_flax,
    _sniff,
    suffixes=_SUFFIXES,
    framework_prefixes=("flax_",),
    read_step=read_step_from_metadata,
    likely_names=((), (), ("flax_model.msgpack",)),
)
