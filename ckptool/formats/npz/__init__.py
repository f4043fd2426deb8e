"""Reads NumPy's `.npy` files, which hold one array, and `.npz` files, which are zip archives of those."""

from ckptool.formats.detection import Format, Probe
from ckptool.formats.npy_header import NPY_MAGIC
from ckptool.storage.files import File
from ckptool.tables.table import Table

_EMPTY_ZIP = b"PK\x05\x06" + bytes(18)
"""The whole of a `.npz` archive that has no arrays."""


def open_npz(file: File) -> Table:
    """Return the table of a `.npy` or `.npz` file."""
    from ckptool.formats.npz.listing import read_table

    probe = Probe(file)
    return Table("npz", {}, [file]) if probe.head == _EMPTY_ZIP else read_table(probe)


def _sniff(probe: Probe) -> bool:
    if probe.zip:
        return any(name.endswith(".npy") for name in probe.zip.members)
    return probe.head.startswith(NPY_MAGIC) or (probe.head == _EMPTY_ZIP and probe.file.path.endswith(".npz"))


FORMAT = Format("npz", open_npz, _sniff, suffixes=(".npz", ".npy"))
