"""Lets reads outside any job check the small checksums that cover them, and a loop of such reads check each once."""

from __future__ import annotations

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from ckptool.assembly.catalog import Catalog
from ckptool.storage.read_context import ReadContext
from ckptool.tables.checksums import Checksum

_MAX_IDLE_BANDS = 2
"""A loop over the rows of a quantized weight shares its bands too. Threads may work on both sides of a band's edge."""


class SmallChecksums:
    """The checks and bands that the slices of one open checkpoint share. No job, and no `verify=True`, relies on it."""

    def __init__(self) -> None:
        self.forget()
        self._index: tuple[Catalog, dict[str, list[Checksum]]] | None = None
        """The small checksums of a catalog's tables, by the files whose tensors they cover."""

    def forget(self) -> None:
        """Start anew, so that each checksum is checked again."""
        self.read_context = ReadContext(_MAX_IDLE_BANDS)

    def list_covering(self, catalog: Catalog, files: Iterable[str]) -> list[Checksum]:
        """Return the small checksums that cover all of one of these files, such as that of a zip archive's member."""
        index = self._index
        if index is None or len(index[0].shards) < len(catalog.shards):
            index = self._index = (catalog, _index_by_file(catalog))
        _, checksums_of_file = index
        if not checksums_of_file:
            return []
        return [checksum for file in set(files) for checksum in checksums_of_file.get(file, ())]


_of_checkpoint: WeakKeyDictionary[object, SmallChecksums] = WeakKeyDictionary()


def get_small_checksums(checkpoint: object) -> SmallChecksums:
    """Return the record of a checkpoint, which is freed with it."""
    return _of_checkpoint.get(checkpoint) or _of_checkpoint.setdefault(checkpoint, SmallChecksums())


def _index_by_file(catalog: Catalog) -> dict[str, list[Checksum]]:
    checksums_of_file: dict[str, list[Checksum]] = {}
    for shard in catalog.shards:
        for checksum in shard.table.checksums if shard.table else ():
            if checksum.affects_tensors and checksum.is_small:
                for path in {shard.file.path, checksum.source.path}:
                    checksums_of_file.setdefault(path, []).append(checksum)
    return checksums_of_file
