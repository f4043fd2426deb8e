"""Reads frozen TensorFlow graphs. Each is one protobuf message, a `GraphDef`, whose `Const` nodes hold the weights."""

import re

from ckptool.formats.detection import Format, Probe
from ckptool.storage.files import File
from ckptool.tables.table import Table

_FIRST_NODE = rb"\n[\x80-\xff]{0,4}[\0-\x7f]\n[\x80-\xff]?[\0-\x7f][\w.]"
"""A graph begins with a node, and a node with its name."""


def open_graphdef(file: File) -> Table:
    """Return the table of one frozen graph."""
    from ckptool.formats.tensorflow.graphdef_listing import read_table

    return read_table(file)


def _sniff(probe: Probe) -> bool:
    if not re.match(_FIRST_NODE, probe.head):
        return False
    from ckptool.formats.tensorflow.graphdef_nodes import starts_with_nodes

    return starts_with_nodes(probe.file)


# It claims no suffix, since most files that end in `.pb` are other messages, and no damaged graphs.
FORMAT = Format("graphdef", open_graphdef, _sniff, is_last_resort=True)
