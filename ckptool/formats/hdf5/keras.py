"""Reads the members of a `.keras` file, which is a zip archive of one HDF5 file and some JSON documents."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ckptool.storage.documents import read_json
from ckptool.storage.sources import MemorySource

if TYPE_CHECKING:
    from ckptool.storage.zip_archive import ZipArchive

KERAS_WEIGHTS = "model.weights.h5"
_DOCUMENTS = ("metadata.json", "config.json")


def read_keras_documents(archive: ZipArchive) -> dict[str, Any]:
    """Return the archive's JSON documents, each under its name without the suffix."""
    documents = {}
    for name in _DOCUMENTS:
        if name in archive.members:
            source = MemorySource(archive.source.path, archive.read(archive.members[name]))
            documents[name.removesuffix(".json")] = read_json(source, name)
    return documents
