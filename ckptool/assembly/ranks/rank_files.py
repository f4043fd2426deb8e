"""Does what every layout needs for the files of its ranks.

It names those that are lost, refuses files that were not saved together, and decides what it means that the ranks'
copies of a tensor differ: an error, unless each rank keeps its own.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog, Shard
from ckptool.assembly.recorded_step import read_step
from ckptool.conventions import STEP_KEYS
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError, join_abridged, short_path
from ckptool.formats.replicas import CopiesDifferError, ReplicatedPiece
from ckptool.patterns import compile_lazily
from ckptool.tables.table import Entry
from ckptool.tensors.names import natural_order

_SHARED_PARAMETER = compile_lazily(r"(?!.*expert).*\.(weight|bias)")
"""Matches the name of a parameter that no kind of parallelism gives each rank its own of."""

_OPTIMIZER_STEP = compile_lazily(r"(.*\.)?state\..*\.step")


def make_catalog(
    path: str,
    shards: Sequence[Shard],
    entries: dict[str, Entry],
    *,
    lost_ranks: Sequence[CkptoolError],
    notes: Sequence[str],
) -> Catalog:
    """Return the catalog of joined entries. `lost_ranks` has the error of each file that gave nothing."""
    user_counts = Counter(entry.storage for entry in entries.values())
    for name, entry in entries.items():
        if entry.storage is not None and user_counts[entry.storage] == 1:
            entries[name] = replace(entry, storage=None)
    problems = list(lost_ranks)
    shards_without_notes = []  # A rank's own notes are about reading its file alone.
    for shard in shards:
        if shard.table:
            problems += shard.table.problems
        if shard.table and shard.table.rank_share:
            shards_without_notes.append(replace(shard, table=replace(shard.table, notes=())))
        else:
            shards_without_notes.append(shard)
    notes = [f"{short_path(path)}: {note}" for note in notes]
    return Catalog(
        path=path, shards=shards_without_notes, entries=entries, problems=problems, notes=notes, is_joined=True
    )


def lost_rank_error(shard: Shard, rank: int) -> CkptoolError:
    """Return the error for what only a rank holds whose file is absent, damaged or of another kind."""
    if isinstance(shard.error, MissingError) and not shard.file.exists:
        return MissingError(f"the file of rank {rank} is missing", path=shard.file.path)
    return shard.error or CorruptError(f"it is not the file of rank {rank} of this save", path=shard.file.path)


def mixed_saves_error(path: str, cause: str) -> CorruptError:
    """Return the error for rank files that were not saved together."""
    return CorruptError(cause, path=path, hint="Keep the files of each save in a folder of their own.")


def require_one_save(path: str, what: str, value_of_file: Mapping[str, Hashable]) -> None:
    """Raise unless the files agree on a value, such as their step. `what` is its plural, and None is unknown."""
    file_of_value: dict[Hashable, str] = {}
    for file, value in value_of_file.items():
        if value is not None:
            file_of_value.setdefault(value, file)
    if len(file_of_value) > 1:
        examples = []
        for value, file in list(file_of_value.items())[:2]:
            examples.append(f"{value} in {short_path(file)}" if type(value) is int else short_path(file))
        raise mixed_saves_error(path, f"its ranks are from different {what}: {' and '.join(examples)}")


def require_one_step(path: str, shards: Sequence[Shard]) -> None:
    """Raise if the files differ in a step that they record as a number or as a tensor. No tensor is read."""
    tables = {shard.file.path: shard.table for shard in shards if shard.table}
    require_one_save(path, "steps", {file: read_step(table) for file, table in tables.items()})
    first_file, first = next(iter(tables.items()))
    for name, entry in first.entries.items():
        if entry.shape or not (name in STEP_KEYS or _OPTIMIZER_STEP.fullmatch(name)):
            continue
        for file, table in tables.items():
            if name in table.entries and are_known_to_differ([entry, table.entries[name]]):
                files = f"{short_path(first_file)} and {short_path(file)}"
                raise mixed_saves_error(path, f'its ranks are from different steps: "{name}" differs between {files}')


def refuse_mixed_saves(catalog: Catalog) -> Catalog:
    """Return the catalog with an error for each tensor of several files, if every replicated parameter differs.

    That is what the files of two steps look like. The shards of such a tensor would fit together, and be wrong.
    """
    names = [name for name, entry in catalog.entries.items() if _has_copies(entry)]
    witnesses = [name for name in natural_order(names) if _SHARED_PARAMETER.fullmatch(name)]
    if not witnesses or not all(_find_known_difference(catalog.entries[name]) for name in witnesses):
        return catalog
    cause = f'its ranks seem to be from different steps, since their copies of "{witnesses[0]}" differ'
    error = mixed_saves_error(catalog.path, cause)
    entries = dict(catalog.entries)
    for name, entry in catalog.entries.items():
        if not entry.error and len({piece.file for piece in entry.pieces}) > 1:
            entries[name] = replace(entry, error=error)
    return replace(catalog, entries=entries)


def settle_copies(catalog: Catalog, *, maybe_split: Container[str] = ()) -> Catalog:
    """Return the catalog with the lowest rank's buffers and trainer state, and with errors for other differing copies.

    The tensors in `maybe_split` must be equal whatever their role. A difference that the stored CRCs do not show is
    found when the values are read.
    """
    entries = dict(catalog.entries)
    differing_own_names = []
    for name, entry in catalog.entries.items():
        if not _has_copies(entry):
            continue
        # The CRCs of DCP lie beside each chunk's values, and a listing does not go there.
        error = _find_known_difference(entry) if catalog.is_joined else None
        if catalog.role_of(name) in ("buffer", "trainer") and name not in maybe_split:
            entries[name] = _keep_lowest_copy(entry)
            differing_own_names += [name] if error else []
        elif error and not entry.error:
            entries[name] = replace(entry, error=error)
    return replace(
        catalog, entries=entries, notes=[*catalog.notes, *_describe_own_copies(catalog.path, differing_own_names)]
    )


def are_known_to_differ(copies: Sequence[Entry]) -> bool:
    """Return whether the shapes or the stored CRCs of some copies show that they differ. This reads nothing."""
    if any((copy.dtype, copy.shape) != (copies[0].dtype, copies[0].shape) for copy in copies):
        return True
    return len({copy.pieces[0].crc_of_values() for copy in copies if len(copy.pieces) == 1} - {None}) > 1


def _has_copies(entry: Entry) -> bool:
    return isinstance(entry.error, CopiesDifferError) or any(type(piece) is ReplicatedPiece for piece in entry.pieces)


def _find_known_difference(entry: Entry) -> CopiesDifferError | None:
    if isinstance(entry.error, CopiesDifferError):
        return entry.error
    with suppress(CorruptError, MissingError, UnsupportedError):  # Reading the tensor will report these.
        for piece in entry.pieces:
            if type(piece) is ReplicatedPiece and (error := piece.find_known_difference()):
                return error
    return None


def _keep_lowest_copy(entry: Entry) -> Entry:
    pieces = [piece.stored if type(piece) is ReplicatedPiece else piece for piece in entry.pieces]
    return replace(entry, pieces=pieces, error=None if isinstance(entry.error, CopiesDifferError) else entry.error)


def _describe_own_copies(path: str, differing_own_names: Iterable[str]) -> list[str]:
    quoted_names = join_abridged([f'"{name}"' for name in natural_order(differing_own_names)], at_most=3)
    if not quoted_names:
        return []
    return [f"{short_path(path)}: each rank keeps its own {quoted_names}; the lowest rank's is shown"]
