"""Reads torch.distributed.checkpoint: a folder of chunks from many ranks, and a pickle that says where each lies."""

import os

from ckptool.formats.dcp import folders
from ckptool.formats.detection import Format
from ckptool.formats.recorded_steps import read_step_from_metadata
from ckptool.storage.files import File
from ckptool.tables.table import Table


def open_dcp(file: File) -> Table:
    """Return the table of the whole folder, given the file that `find_entry_file` chose in it."""
    if folders.HUGGING_FACE_FILE.fullmatch(os.path.basename(file.path)):
        from ckptool.formats.dcp.hugging_face import read_table
    else:
        from ckptool.formats.dcp.listing import read_table
    return read_table(file)


FORMAT = Format(
    "dcp",
    open=open_dcp,
    sniff=folders.is_metadata,
    suffixes=(".distcp",),
    find_entry_file=folders.find_entry_file,
    display_name=folders.get_display_name,
    read_step=read_step_from_metadata,
    likely_names=((), (".metadata",), ("__0.metadata",)),
)
