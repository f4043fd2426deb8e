"""A GGUF file holds typed metadata, a list of tensors, and then their values, plain or in quantized blocks."""

from ckptool.formats.detection import Format
from ckptool.formats.gguf.signatures import MAGIC, may_name_byte_range
from ckptool.storage.files import File
from ckptool.storage.store import Store
from ckptool.tables.table import Table


def open_gguf(file: File) -> Table:
    """Return the table of one GGUF file."""
    from ckptool.formats.gguf.byte_ranges import check_for_ranges
    from ckptool.formats.gguf.listing import read_table

    return read_table(check_for_ranges(file))


def _find_first_range(store: Store, path: str) -> str | None:
    """Return the file to open if `path` is a later one of the byte ranges into which a GGUF file was cut."""
    if not may_name_byte_range(path) or not store.is_file(path):
        return None
    from ckptool.formats.gguf.byte_ranges import find_entry_file

    return find_entry_file(store, path, open_gguf)


FORMAT = Format(
    "gguf",
    open_gguf,
    lambda probe: probe.head.startswith(MAGIC),
    suffixes=(".gguf",),
    find_entry_file=_find_first_range,
    shards_stand_alone=False,
)
