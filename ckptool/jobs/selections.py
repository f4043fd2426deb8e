"""What several jobs need to know about their selected tensors: their size, order, checksums and losses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import TypeVar

from ckptool.errors import CkptoolError
from ckptool.jobs.warnings import counting_lost_tensors, warn_of_damage, warn_of_unused_excludes
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.records import WorkUnit
from ckptool.pipeline.shared_checks import SharedChecks
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selected, Selectors
from ckptool.reader.shared_checksums import choose_shared_checksums, list_table_checksums, may_have_shared_checksums
from ckptool.reader.tensor import Tensor
from ckptool.tensors.names import natural_order

T = TypeVar("T")


def select_readable(checkpoint: Checkpoint, selectors: Selectors) -> list[Selected]:
    """Return the selected tensors for a job that needs them all. Whatever is sure to fail does so here."""
    with counting_lost_tensors(checkpoint):
        selections = selectors.resolve(checkpoint, strict=True)
        for selected in selections:
            selected.tensor.require_values(selected.selection)
    warn_of_unused_excludes(selectors.exclude, checkpoint)
    warn_of_damage(checkpoint)
    return selections


def start_shared_checks(
    engine: Engine, key: str, checkpoint: Checkpoint, selections: Iterable[Selected], *, verify: bool = False
) -> SharedChecks:
    """Begin to check the checksums that cover many tensors: the small ones and those of whole files, or all."""
    if verify:
        return SharedChecks(engine, key, list_table_checksums(checkpoint))
    if not may_have_shared_checksums(checkpoint):
        return SharedChecks(engine, key, [])
    checksums, others = choose_shared_checksums(checkpoint, list(selections), min_share=1.0)
    # A view checks its own storage as it is read, if that is small.
    small = [shared for shared in others if shared.checksum.is_small and shared.address.tensor is None]
    return SharedChecks(engine, key, checksums, small)


def make_work_unit(selected: Selected) -> WorkUnit:
    """Return the work unit that reads a selection as it is."""
    return WorkUnit(selected.tensor, selected.tensor.name, selected.selection)


def estimate_bytes(selections: Sequence[Selected]) -> int:
    """Return about how many bytes the selected values take once they are read."""
    return sum([selected.tensor.estimate_bytes(prod(selected.selection.shape)) for selected in selections])


def order_by_storage(tensors: Sequence[Tensor]) -> list[int]:
    """Return the positions of `tensors`, ordered so that each file is read from front to back."""
    all_pieces = [tensor.entry.pieces for tensor in tensors]
    offsets = [pieces[0].position if pieces else 0 for pieces in all_pieces]
    files = [pieces[0].file if pieces else "" for pieces in all_pieces]
    # Two stable sorts take less time than one by pairs.
    order = sorted(range(len(tensors)), key=offsets.__getitem__)
    return sorted(order, key=files.__getitem__)


def restore_order(items: Sequence[T], order: Sequence[int]) -> list[T]:
    """Return the items, of which each belongs to the position that `order` has for it, in the order of positions."""
    restored = list(items)
    for item, position in zip(items, order, strict=True):
        restored[position] = item
    return restored


def iter_losses(checkpoint: Checkpoint, selectors: Selectors) -> Iterator[tuple[str | None, CkptoolError]]:
    """Yield the name and error of each selected tensor that is lost, and without a name any damage that hides more."""
    catalog = checkpoint.open_wanted(selectors.wanted_names)
    for name in natural_order(selectors.would_match(catalog, catalog.lost)):
        yield name, catalog.lost[name].for_tensor(name)
    if catalog.listing_error and selectors.is_open_ended(catalog):
        yield None, catalog.listing_error
