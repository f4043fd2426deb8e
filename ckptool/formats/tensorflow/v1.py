"""Reads TensorFlow V1 checkpoints. Each file is one sorted table, with both the listing of tensors and their values."""

from ckptool.formats.detection import Format, Probe
from ckptool.formats.recorded_steps import read_step_from_metadata
from ckptool.formats.tensorflow import folders
from ckptool.storage.files import File
from ckptool.tables.table import Table


def open_v1(file: File) -> Table:
    """Return the table of one V1 file."""
    from ckptool.formats.tensorflow.v1_listing import read_table

    return read_table(file)


def _sniff(probe: Probe) -> bool:
    from ckptool.formats.tensorflow.sstable import table_version

    return table_version(probe) == 1


FORMAT = Format(
    "tf1",
    open_v1,
    _sniff,
    suffixes=(".ckpt",),
    resolve_pointer=folders.follow_pointer,
    first_shard=0,
    shards_stand_alone=False,
    prefix_suffixes=(".ckpt",),
    companion_suffixes=(".meta",),
    read_step=read_step_from_metadata,
    sniffs_footer=True,
    likely_names=((), ("checkpoint",)),
)
