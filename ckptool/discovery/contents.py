"""Looks inside checkpoints, for the few questions that their names leave open. It reads no tensor's values."""

from collections.abc import Iterable

from ckptool.conventions import strip_wrappers
from ckptool.discovery.source import Source
from ckptool.errors import CorruptError, MissingError, NotFoundError, UnsupportedError
from ckptool.formats import registry
from ckptool.patterns import compile_lazily
from ckptool.storage.files import File
from ckptool.storage.store import Store
from ckptool.tables.table import Table

_CHECKPOINT_FAULTS = (CorruptError, MissingError, NotFoundError, UnsupportedError)
"""The errors that leave a question unanswered. They are reported if the checkpoint is then opened."""
_PARAMETER_NAME = compile_lazily(r"(^|[./_])(weight|bias|kernel)($|[./:_])|(^|/)vars/\d+$")


def read_tensor_names(store: Store, source: Source) -> set[str]:
    """Return the names in the checkpoint's first file, without the prefixes that wrappers of a model add.

    There are none if it cannot be read, or if it is a lone array, whose name is only that of its file.
    """
    table = _open_first_shard(store, source)
    if table is None or table.is_lone_array:
        return set()
    return {strip_wrappers(name) for name in table.entries}


def are_mostly_shared(names: set[str], other_names: set[str]) -> bool:
    """Return whether two checkpoints hold the same model: at least half of the smaller one's tensors are in both."""
    shared = names & other_names
    return bool(shared) and 2 * len(shared) >= min(len(names), len(other_names))


def has_parameter_names(names: set[str]) -> bool:
    """Return whether any tensor is named as the frameworks name a layer's parameters."""
    return any(_PARAMETER_NAME.search(name) for name in names)


def read_recorded_step(store: Store, source: Source) -> int | None:
    """Return the training step that the checkpoint itself records, if it records one and can be read."""
    read_step = registry.format_named(source.format).read_step if source.format else None
    if read_step is None:
        return None
    table = _open_first_shard(store, source)
    try:
        return read_step(table) if table else None
    except _CHECKPOINT_FAULTS:
        return None


def open_first_readable(store: Store, sources: Iterable[Source]) -> Table | None:
    """Return the table of the first of some one-file checkpoints that opens, since any one may be damaged."""
    for source in sources:
        if table := _open_first_shard(store, source):
            return table
    return None


def _open_first_shard(store: Store, source: Source) -> Table | None:
    if source.format is None or not source.shards:
        return None
    try:
        return registry.format_named(source.format).open(File(store, source.shards[0]))
    except _CHECKPOINT_FAULTS:
        return None
