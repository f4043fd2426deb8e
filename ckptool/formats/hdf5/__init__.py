"""Reads HDF5 files, and the Keras files made of them. h5py parses them, and is imported only then."""

from ckptool.formats.detection import Format, Probe
from ckptool.formats.hdf5.keras import KERAS_WEIGHTS
from ckptool.storage.archives.signatures import detect_archive
from ckptool.storage.files import File
from ckptool.tables.table import Table

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def open_hdf5(file: File) -> Table:
    """Return the table of an HDF5 file or a `.keras` archive."""
    from ckptool.formats.hdf5.listing import read_table

    return read_table(file)


def _sniff(probe: Probe) -> bool:
    if probe.head.startswith(_SIGNATURE):
        return True
    if probe.zip:
        return KERAS_WEIGHTS in probe.zip.members
    if detect_archive(probe.head) == "tar":  # The first file in it would pass for what follows a user block.
        return False
    # After a user block, the signature is at a power of two from 512 up.
    # In a remote file each try past the head costs a request, so only one that is named as HDF5 is searched far.
    file = probe.file
    max_offset = 2**13 if file.is_remote and not file.path.endswith(FORMAT.suffixes) else 2**26
    if file.sequential and not file.path.endswith(FORMAT.suffixes):  # In a compressed file, each try costs a seek.
        return False
    offset = 512
    while offset <= min(max_offset, file.size - len(_SIGNATURE)):
        if file.read(offset, len(_SIGNATURE)) == _SIGNATURE:
            return True
        offset *= 2
    return False


FORMAT: Format = Format(
    "hdf5",
    open_hdf5,
    _sniff,
    suffixes=(".h5", ".weights.h5", ".hdf5", ".keras"),
    framework_prefixes=("tf_",),
    likely_names=((), ("model.weights.json",), ("tf_model.h5", "model.weights.h5")),
)
