"""Does what every layout needs for the files of its ranks: it names those that are lost, and refuses mixed saves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog, Shard
from ckptool.errors import CkptoolError, CorruptError, MissingError, short_path
from ckptool.tables.table import Entry


def lost_rank_error(shard: Shard, rank: int) -> CkptoolError:
    """Return the error for what only a rank holds whose file is absent, damaged or of another kind."""
    if isinstance(shard.error, MissingError) and not shard.file.exists:
        return MissingError(f"the file of rank {rank} is missing", path=shard.file.path)
    return shard.error or CorruptError(f"it is not the file of rank {rank} of this save", path=shard.file.path)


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


def mixed_saves_error(path: str, cause: str) -> CorruptError:
    """Return the error for rank files that were not saved together."""
    return CorruptError(cause, path=path, hint="Keep the files of each save in a folder of their own.")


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
