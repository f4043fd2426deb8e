"""Reads GGUF files: typed metadata, a list of tensors, and then their values, plain or in quantized blocks."""

from ckptool.formats.detection import Format
from ckptool.storage.files import File
from ckptool.tables.table import Table


def open_gguf(file: File) -> Table:
    """Return the table of one GGUF file."""
    from ckptool.formats.gguf.listing import read_table

    return read_table(file)


FORMAT = Format(
    "gguf",
    open_gguf,
    lambda probe: probe.head.startswith(b"GGUF"),
    suffixes=(".gguf",),
    shards_stand_alone=False,
)
