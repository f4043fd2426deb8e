"""Chooses the shared checksums that a job should check, and lets the record reader read their bytes.

A *shared* checksum covers many tensors at once, so no read of one tensor checks it. A Keras archive has one for all its
weights, and a torch file has one for a storage of which each tensor views a part.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ckptool.reader.blocks import Block, ChecksumProgress, Order
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selected
from ckptool.storage.store import Extent, Store
from ckptool.tables.checksums import Checksum, PartialCrc
from ckptool.tables.table import Table
from ckptool.tensors.selection import Region, Selection


class ChecksumAddress(NamedTuple):
    """Where a checksum is in a checkpoint, in terms that hold in another process too."""

    shard: str
    """The path of the shard's file."""
    tensor: str | None
    """If this is given, the checksum is that of one of this tensor's pieces. If not, it is one of the table's."""
    number: int
    """The position among those pieces, or among the table's checksums."""
    is_unjoined: bool = False
    """Whether the tensor is one of the shard's own table, and not of the catalog."""


class SharedChecksum:
    """One shared checksum, as something to read. The value of each block is the CRC of its bytes."""

    def __init__(self, checkpoint: Checkpoint, address: ChecksumAddress, checksum: Checksum) -> None:
        self._checkpoint = checkpoint
        self.address = address
        self.checksum = checksum

    def __reduce__(self) -> tuple[Any, ...]:
        return _look_up, (self._checkpoint, self.address)

    @property
    def stores(self) -> Sequence[Store]:
        return self._checkpoint.stores

    def iter_blocks(self, selection: Selection, order: Order, block_bytes: int, first: int = 0) -> Iterator[Block]:
        [offsets] = selection.region
        for start in range(offsets.start, offsets.stop, block_bytes)[first:]:
            block = range(start, min(start + block_bytes, offsets.stop))
            yield Block((block,), len(block), block.stop == offsets.stop, self.checksum.source.sequential)

    def locate(self, region: Region) -> Sequence[Extent]:
        return ()

    def read_block(self, selection: Selection, region: Region, verify: bool) -> tuple[Any, Sequence[ChecksumProgress]]:
        [block] = region
        return PartialCrc(block.start, block.stop, self.checksum.extend(0, block.start, block.stop)), ()

    def advance_checksum(self, progress: ChecksumProgress) -> Sequence[PartialCrc]:
        return ()


def list_table_checksums(checkpoint: Checkpoint) -> list[SharedChecksum]:
    """Return the checksums of the open shards' tables. A job that verifies checks these, and its pieces the rest."""
    found = []
    for shard in checkpoint.open_catalog.shards:
        if shard.table:
            found += _list_checksums_of_table(checkpoint, shard.file.path, shard.table)
    return found


def list_unjoined_checksums(checkpoint: Checkpoint) -> list[SharedChecksum]:
    """Return the checksums of what ranks store beside the joined tensors, such as ZeRO's moments and spare copies."""
    catalog = checkpoint.catalog()
    if not catalog.is_joined:
        return []
    seen = {id(piece.checksum()) for entry in catalog.entries.values() for piece in entry.pieces}
    found = []
    for shard in catalog.shards:
        for name, entry in shard.table.entries.items() if shard.table else ():
            for number, piece in enumerate(entry.pieces):
                if (checksum := piece.checksum()) and id(checksum) not in seen:
                    seen.add(id(checksum))
                    address = ChecksumAddress(shard.file.path, name, number, is_unjoined=True)
                    found.append(SharedChecksum(checkpoint, address, checksum))
    return found


def may_have_shared_checksums(checkpoint: Checkpoint) -> bool:
    """Return whether `choose_shared_checksums` could find any, whatever is selected."""
    catalog = checkpoint.open_catalog
    if catalog.is_joined or any(table.checksums for table in catalog.tables):
        return True
    return any(entry.storage is not None for entry in catalog.entries.values())


def choose_shared_checksums(
    checkpoint: Checkpoint, selections: Sequence[Selected], *, min_share: float
) -> tuple[list[SharedChecksum], list[SharedChecksum]]:
    """Return the shared checksums on which the selections depend: those to check, and those that would cost too much.

    A shard's are checked if the tensors that are selected whole make up at least `min_share` of its tensors' bytes.
    """
    catalog = checkpoint.open_catalog
    tables = {shard.file.path: shard.table for shard in catalog.shards if shard.table}
    candidates = _list_checksums_of_views(checkpoint, selections)
    for path, table in tables.items():
        candidates += _list_checksums_of_table(checkpoint, path, table)
    if not candidates:
        return [], []

    whole = {selected.tensor.name: selected.tensor for selected in selections if _is_whole(selected)}
    whole_bytes: Counter[str] = Counter()
    for tensor in whole.values():
        for path in {piece.file for piece in tensor.entry.pieces}:
            whole_bytes[path] += tensor.entry.nbytes or 0
    touched_paths: set[str] = set()
    for selected in selections:
        touched_paths.update(piece.file for piece in selected.tensor.entry.pieces)
    stored_bytes = {path: sum(entry.nbytes or 0 for entry in table.entries.values()) for path, table in tables.items()}
    if catalog.is_joined:  # Each rank holds a like share of every tensor, beside state that the catalog leaves out.
        whole_bytes = Counter(dict.fromkeys(whole_bytes, sum(tensor.entry.nbytes or 0 for tensor in whole.values())))
        stored_bytes = dict.fromkeys(tables, sum(entry.nbytes or 0 for entry in catalog.entries.values()))

    to_check = []
    too_costly = []
    for candidate in candidates:
        path = candidate.address.shard
        is_touched = path in touched_paths or candidate.checksum.source.path in touched_paths
        if not is_touched or not candidate.checksum.affects_tensors:
            continue
        takes_enough = path in whole_bytes and whole_bytes[path] >= min_share * stored_bytes.get(path, 0)
        if takes_enough or len(whole) == len(catalog.entries):
            to_check.append(candidate)
        else:
            too_costly.append(candidate)
    return to_check, too_costly


def _is_whole(selected: Selected) -> bool:
    return selected.index is None or selected.selection.size == selected.tensor.size


def _list_checksums_of_table(checkpoint: Checkpoint, path: str, table: Table) -> list[SharedChecksum]:
    return [
        SharedChecksum(checkpoint, ChecksumAddress(path, None, number), checksum)
        for number, checksum in enumerate(table.checksums)
    ]


def _list_checksums_of_views(checkpoint: Checkpoint, selections: Sequence[Selected]) -> list[SharedChecksum]:
    """Return the checksum of each storage that the selections view in part, unless one of them reads it all."""
    of_views: dict[int, SharedChecksum] = {}
    checked_anyway = set()
    is_joined = checkpoint.open_catalog.is_joined
    for selected in selections:
        entry = selected.tensor.entry
        if entry.storage is None and not is_joined:
            continue
        for number, piece in enumerate(entry.pieces):
            checksum = piece.checksum()
            if checksum is None:
                continue
            if not piece.checked_on_read:
                address = ChecksumAddress(piece.file, selected.tensor.name, number)
                of_views.setdefault(id(checksum), SharedChecksum(checkpoint, address, checksum))
            elif _is_whole(selected):
                checked_anyway.add(id(checksum))
    return [shared for key, shared in of_views.items() if key not in checked_anyway]


def _look_up(checkpoint: Checkpoint, address: ChecksumAddress) -> SharedChecksum:
    if address.tensor is None:
        return next(shared for shared in list_table_checksums(checkpoint) if shared.address == address)
    if address.is_unjoined:
        [table] = [shard.table for shard in checkpoint.catalog().shards if shard.file.path == address.shard]
        assert table
        entry = table.entries[address.tensor]
    else:
        entry = checkpoint[address.tensor].entry
    checksum = entry.pieces[address.number].checksum()
    assert checksum
    return SharedChecksum(checkpoint, address, checksum)
