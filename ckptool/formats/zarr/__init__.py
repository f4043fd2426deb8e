"""Reads zarr groups: folders of arrays and further groups. Each array has JSON metadata and a file for each chunk.

Orbax stores its arrays in the same way, and shares this package's code.
"""

from ckptool.formats.detection import Format
from ckptool.formats.zarr.folders import NODE_METADATA, SUFFIX, find_folder
from ckptool.storage.files import File
from ckptool.tables.table import Table


def open_zarr(file: File) -> Table:
    """Return the table of the zarr group or array at `file.path`."""
    from ckptool.formats.zarr.listing import read_table

    return read_table(file.store, file.path)


FORMAT = Format(
    "zarr",
    open_zarr,
    sniff=lambda probe: False,
    suffixes=(SUFFIX,),
    prefix_suffixes=(SUFFIX,),
    find_entry_file=find_folder,
    opens_folder=True,
    is_last_resort=True,
    likely_names=((), (), (), NODE_METADATA),
)
