"""This module makes the entries of the arrays in one key-value store."""

from math import prod

from ckptool import limits
from ckptool.errors import CkptoolError, UnsupportedError
from ckptool.formats.zarr.arrays import OmittedChunks, ZarrArray, ZarrPiece
from ckptool.formats.zarr.folders import ARRAY_METADATA
from ckptool.formats.zarr.kvstores import KeyValueStore
from ckptool.formats.zarr.layout import parse_layout
from ckptool.storage.files import File
from ckptool.tables.table import Entry
from ckptool.tensors.dtypes import DTYPES


class ArrayEntries:
    """Makes entries, and collects the files that they depend on and their damage."""

    def __init__(self, kvstore: KeyValueStore, omitted_chunks: OmittedChunks) -> None:
        self._kvstore = kvstore
        self._omitted_chunks = omitted_chunks
        self.files: list[File] = []
        self.problems: list[CkptoolError] = []

    def make_entry(self, key: str, name: str) -> Entry:
        """Return the entry of the array whose metadata is under `key`, or raise if that metadata is of no use."""
        metadata = self._kvstore.values[key]
        file_name = key.rpartition("/")[2]
        self.files.append(metadata.file)
        if metadata.data is None:
            limits.require_within(metadata.size, limits.MAX_DOCUMENT_BYTES, "bytes of JSON", metadata.file.path)
        layout = parse_layout(metadata.read(), ARRAY_METADATA[file_name], metadata.file.path)
        if layout.dtype not in DTYPES or layout.dtype == "string":
            error = UnsupportedError(f"values of dtype {layout.dtype} cannot be decoded", path=self._kvstore.folder)
            return Entry(layout.dtype, layout.shape, (), error=error)
        nbytes = prod(layout.shape) * DTYPES[layout.dtype].item_bytes
        array = ZarrArray(self._kvstore, key.removesuffix(file_name), metadata, layout, self._omitted_chunks)
        self.files += dict.fromkeys(value.file for value in array.values)
        if array.damage:
            self.problems.append(array.damage.for_tensor(name))
        piece = ZarrPiece(array.path, (0,) * len(layout.shape), layout.shape, array)
        return Entry(layout.dtype, layout.shape, (piece,), nbytes=nbytes, error=array.diagnose_codecs())
