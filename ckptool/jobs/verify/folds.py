"""The folds of `verify`: each reads values, which checks their checksums, and may digest them for a manifest."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from math import prod

from ckptool.jobs.bundling import BundleFold
from ckptool.jobs.selections import make_work_unit
from ckptool.kernels import digests
from ckptool.kernels.digests import Digest
from ckptool.pipeline.records import Fold, Record, WorkUnit
from ckptool.reader.blocks import Order
from ckptool.reader.bundles import MemberGroup
from ckptool.reader.selectors import Selected
from ckptool.reader.sparse import StoredSparse
from ckptool.reader.views import Flattened
from ckptool.tables.sparse import SparsePiece


class CheckFold(Fold[Digest, str]):
    """Reads each unit, which checks its checksums, and drops the values where they were read. Each result is empty."""

    partial_type = Digest
    result_type = str
    order: Order = "storage"
    verify = True
    keeps_values = False

    def make_unit(self, selected: Selected) -> WorkUnit:
        """Return the work unit in which this fold reads a tensor."""
        tensor = selected.tensor
        if isinstance(tensor.single_piece, SparsePiece):
            return WorkUnit(StoredSparse(tensor), tensor.name, selected.selection)
        return make_work_unit(selected)

    def transform(self, records: list[Record]) -> Sequence[str | bytes | None]:
        return [None] * len(records)

    def merge(self, partial: Digest | None, record: Record) -> Digest:
        digest = Digest() if partial is None else partial
        return digest.with_block(record.value) if record.value else digest

    def finish(self, work: int, partial: Digest) -> str:
        return ""


class DigestFold(CheckFold):
    """Checks each unit as `CheckFold` does, and gives the digest of its values in C order."""

    order = "c"

    def __init__(self, string_units: Collection[int]) -> None:
        """`string_units` are the numbers of the string tensors, whose bytes can only be hashed in `merge`."""
        self._string_units = string_units
        self.keeps_values = bool(string_units)

    def make_unit(self, selected: Selected) -> WorkUnit:
        tensor = selected.tensor
        if tensor.value_dtype in (None, "string"):
            return make_work_unit(selected)
        leaves = Flattened(tensor, selected.selection, digests.LEAF_BYTES // tensor.estimate_bytes(1))
        return WorkUnit(leaves, tensor.name, leaves.selection)

    def transform(self, records: list[Record]) -> Sequence[str | bytes | None]:
        hashed_blocks: list[str | bytes | None] = []
        for record in records:
            if record.value is None:  # Its dtype cannot be decoded.
                hashed_blocks.append(None)
            else:
                parts = record.value if isinstance(record.value, list) else [record.value]
                hashed_blocks.append(digests.hash_block(parts))
        return hashed_blocks

    def can_run_on_cluster(self, work: int) -> bool:
        return work not in self._string_units

    def finish(self, work: int, partial: Digest) -> str:
        return partial.hexdigest()


class BundleCheckFold(BundleFold[str]):
    """Reads each bundle of small tensors, which checks its members' checksums. Each result is a digest, or empty."""

    partial_type = list[str]
    result_type = list[str]
    verify = True

    def __init__(self, with_digests: bool) -> None:
        self._with_digests = with_digests

    def transform_group(self, group: MemberGroup) -> Sequence[str]:
        if not self._with_digests:
            return [""] * len(group.members)
        return digests.digest_concatenated(group.values[0], [prod(shape) for shape in group.shapes])
