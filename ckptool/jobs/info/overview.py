"""Gives `info` a row for each of several checkpoints, which takes in the trainer's state beside each."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator, Sequence

from msgspec.structs import asdict

from ckptool import notes
from ckptool.discovery.source import Source
from ckptool.errors import CkptoolError
from ckptool.jobs.info.results import Info, InfoRow
from ckptool.jobs.report import FailedRow, Report, Verdict
from ckptool.jobs.warnings import list_damage
from ckptool.reader.cache import ReaderCache
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.targets import Target
from ckptool.storage.pathnames import has_wildcards
from ckptool.storage.registry import open_store
from ckptool.tables.rank_shares import PipelineStage
from ckptool.text import format_count


def find_several(target: Target) -> list[Source] | None:
    """Return what a pattern matches. It is None for a plain name, and for the shards or the ranks of one checkpoint."""
    if target.is_open or not has_wildcards(target.name):
        return None
    from ckptool.discovery.choosing import find_matches

    store = target.new_store()
    with store.caching(), notes.silenced():
        if store.exists(target.name):
            return None
        sources = _find_sources(target)
        if len(sources) > 1:
            return sources
        has_folders = not sources[0].has_ranks and any(map(store.is_folder, find_matches(store, target.name)))
        return sources if has_folders else None


def describe_each(
    targets: Sequence[Target], describe: Callable[[Checkpoint], Info], found: list[Source] | None = None
) -> Report[InfoRow]:
    """Return a row for each checkpoint that the targets mean. One that fails does not stop the others.

    `found` has the sources of a lone target, if they are known.
    """
    from ckptool.discovery.file_names import is_trainer_state
    from ckptool.discovery.inventory import iter_empty_matches, means_pattern

    rows: list[InfoRow | FailedRow[InfoRow]] = []
    seen: set[Hashable] = set()
    for target in targets:
        try:
            with notes.silenced():  # The rows name what was chosen.
                sources = found or _find_sources(target)
        except CkptoolError as error:
            rows.append(_make_failed_row(target.name, None, error))
            continue
        # The trainer's files that a pattern matches too count with their models.
        sources = [source for source in sources if not is_trainer_state(source.name)] or sources
        for source in sources:
            if target.is_in_memory or source.key not in seen:
                seen.add(source.key)
                rows.append(_make_row(target, source, describe))
        store = target.new_store()
        if not target.is_open and means_pattern(store, target.name):
            errors = iter_empty_matches(store, target.name, sources)
            rows += [_make_failed_row(error.path or target.name, None, error) for error in errors]
    report = Report(rows)
    finding = f"{len(report.errors):,} with a known fault" if report.errors else "no damage that their headers show"
    if misfit_count := sum(bool(row.misfits) for row in report):
        finding += f"; {misfit_count:,} with a misfit, which `info` of it alone explains"
    report.outcome = Verdict.of(f"{format_count(len(report), 'checkpoint')}: {finding}", has_error=bool(report.errors))
    return report


def _find_sources(target: Target) -> list[Source]:
    from ckptool.discovery.inventory import are_shards

    store = target.new_store()
    with store.caching():
        sources = target.find_sources(store)
        return [target.find_source(store)] if len(sources) > 1 and are_shards(store, sources) else sources


def _make_row(target: Target, source: Source, describe: Callable[[Checkpoint], Info]) -> InfoRow | FailedRow[InfoRow]:
    try:
        with notes.silenced() as silenced:
            opened = target.open_source(open_store(source.name), source)
            description = describe(opened)
    except CkptoolError as error:
        return _make_failed_row(source.name, source.format, error)
    row = InfoRow(**asdict(description))
    row.notes = [note.text for note in silenced] + row.notes
    row.errors = list(description.errors)
    row.step = row.training.step if row.training else None
    sizes = [_measure(opened)]
    if not target.is_in_memory:
        if row.step is None:
            row.step = _find_step_in_name(source.name)
        for found in _iter_beside(source):
            if isinstance(found, CkptoolError):
                row.errors.append(found)
            else:
                sizes.append(_measure(found))
                row.errors += list_damage(found)
    row.total_nbytes = sum(total for total, _ in sizes)
    row.optimizer_nbytes = sum(optimizer for _, optimizer in sizes)
    row.optimizer_share = row.optimizer_nbytes / row.total_nbytes if row.total_nbytes else None
    return FailedRow(row, row.errors[0]) if row.errors else row


def _make_failed_row(path: str, format: str | None, error: CkptoolError) -> FailedRow[InfoRow]:
    row = InfoRow(format or "unknown", path, [], 0, 0, 0, {}, None, {}, step=_find_step_in_name(path))
    row.errors = [error]
    return FailedRow(row, error)


def _iter_beside(source: Source) -> Iterator[Checkpoint | CkptoolError]:
    """Yield each file of the trainer's state that belongs to a model, or what is wrong with it."""
    from ckptool.discovery.inventory import take_inventory_beside

    store = open_store(source.name)
    try:
        inventory = take_inventory_beside(store, source)
    except CkptoolError as error:
        yield error
        return
    yield from inventory.faults
    for other in inventory.sources:
        try:
            yield ReaderCache().open_source(other, store=store)
        except CkptoolError as error:
            yield error


def _measure(checkpoint: Checkpoint) -> tuple[int, int]:
    """Return the bytes of all its tensors, and of those that are optimizer state."""
    catalog = checkpoint.catalog()
    has_stages = catalog.is_joined and any(isinstance(table.rank_share, PipelineStage) for table in catalog.tables)
    if has_stages or checkpoint.source.list_zero_ranks():  # Joining leaves out the optimizer's moments.
        tables = [(shard.file.path, shard.table) for shard in catalog.shards if shard.table]
        sizes = [
            (path.endswith("_optim_states.pt") or name.startswith("optimizer."), entry.nbytes)
            for path, table in tables
            for name, entry in table.entries.items()
        ]
    else:
        sizes = [(catalog.role_of(name) == "optimizer", entry.nbytes) for name, entry in catalog.entries.items()]
    return sum(size or 0 for _, size in sizes), sum(size or 0 for is_optimizer, size in sizes if is_optimizer)


def _find_step_in_name(path: str) -> int | None:
    """Return the step that the name of a file gives, or else that of its folder."""
    from ckptool.discovery.file_names import base_name, is_step_name
    from ckptool.discovery.step_names import parse_save_name, read_counts

    for name in map(base_name, (path.rstrip("/"), os.path.dirname(path))):
        if (step := parse_save_name(name).step) is not None:
            return step
        if is_step_name(name) and "epoch" not in name.lower() and len(counts := read_counts(name)) == 1:
            return int(counts[0])
    return None
