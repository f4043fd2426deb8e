"""Reads TensorFlow V2 checkpoints. Their index is a sorted table that says where each tensor lies in the data files."""

from ckptool.formats.detection import Format, Probe
from ckptool.formats.recorded_steps import read_step_from_metadata
from ckptool.formats.tensorflow import folders
from ckptool.storage.files import File
from ckptool.tables.table import Table


def open_v2(index: File) -> Table:
    """Return the table of the V2 checkpoint that has this index."""
    from ckptool.formats.tensorflow.v2_listing import read_table

    return read_table(index)


def _sniff(probe: Probe) -> bool:
    from ckptool.formats.tensorflow.sstable import table_version

    return table_version(probe) == 2


FORMAT = Format(
    "tf2",
    open_v2,
    _sniff,
    suffixes=(".index",),
    find_entry_file=folders.find_index,
    display_name=folders.prefix_of,
    implied_suffixes=(".index",),
    data_file_suffixes=(".data",),
    read_step=read_step_from_metadata,
    sniffs_footer=True,
    likely_names=((), ("saved_model.pb",), ("model.index", "model.ckpt.index")),
)
