"""Reads Orbax checkpoints: folders of zarr arrays, kept as files or in an OCDBT store. tensorstore decodes them."""

from ckptool.formats.detection import Format
from ckptool.formats.orbax.folders import find_folder
from ckptool.storage.files import File
from ckptool.tables.table import Table


def open_orbax(file: File) -> Table:
    """Return the table of the Orbax folder at `file.path`."""
    from ckptool.formats.orbax.listing import read_table

    return read_table(file.store, file.path)


FORMAT = Format(
    "orbax",
    open_orbax,
    sniff=lambda probe: False,
    find_entry_file=find_folder,
    opens_folder=True,
    likely_names=((), ("_METADATA", "_CHECKPOINT_METADATA"), ("manifest.ocdbt",)),
)
