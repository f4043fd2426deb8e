"""Reports on the globals that a checkpoint's pickles name: the classes and functions that loading it would import."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from msgspec import Struct

from ckptool import notes
from ckptool.errors import CkptoolError, join_abridged, short_path


class PickleReport(Struct):
    """What loading a checkpoint's pickles would import. It can show danger, but never that there is none."""

    globals: list[str]
    """The dotted names of all the classes, functions and constants that the pickles name."""
    weights_only: bool
    """Whether `torch.load` would accept the pickles with its default, `weights_only=True`."""
    dangerous: list[str]
    """The globals that are known to run commands, evaluate code, import, or touch files or the network."""


class PickleGlobals(set[str]):
    """The set of the globals in a file's pickles, with what the names alone do not tell."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        super().__init__(names)
        self.needs_full_unpickler = False
        """Whether torch's weights-only unpickler would fail whatever the names, as it does on protocol 4."""
        self.unexplained_lookups: Counter[str] = Counter()
        """The number of uses that were not ordinary, for each function that looks up a name, such as `getattr`."""

    def merge(self, other: PickleGlobals) -> None:
        """Add all that `other` has recorded."""
        self.update(other)
        self.needs_full_unpickler |= other.needs_full_unpickler
        self.unexplained_lookups.update(other.unexplained_lookups)


@contextmanager
def recording_globals() -> Iterator[PickleGlobals]:
    """Yield a set for the globals of a file. If opening the file fails, the error takes the set with it."""
    found_globals = PickleGlobals()
    try:
        yield found_globals
    except CkptoolError as error:
        found_globals.needs_full_unpickler = True
        error.pickle_globals = found_globals
        raise


def report_pickle_globals(*globals_of_files: Collection[str]) -> PickleReport:
    """Return one report on a checkpoint, given the dotted names of the globals in each of its files."""
    from ckptool.tables.known_globals import WEIGHTS_ONLY_GLOBALS

    names: set[str] = set()
    weights_only = True
    for file_globals in globals_of_files:
        names.update(file_globals)
        if isinstance(file_globals, PickleGlobals) and file_globals.needs_full_unpickler:
            weights_only = False
    return PickleReport(
        globals=sorted(names),
        weights_only=weights_only and names <= WEIGHTS_ONLY_GLOBALS,
        dangerous=list_dangerous_globals(*globals_of_files),
    )


def list_dangerous_globals(*globals_of_files: Collection[str]) -> list[str]:
    """Return the sorted names that are dangerous. A lookup function is left out if all its uses are ordinary."""
    suspects: set[str] = set()
    for file_globals in globals_of_files:
        lookups = dict(file_globals.unexplained_lookups) if isinstance(file_globals, PickleGlobals) else {}
        suspects |= set(file_globals) - {name for name, count in lookups.items() if count == 0}
    if not suspects:
        return []
    from ckptool.tables.known_globals import is_dangerous

    return sorted(name for name in suspects if is_dangerous(name))


def warn_of_dangerous_globals(path: str, dangerous: list[str]) -> None:
    """Log a warning that names the dangerous globals of the checkpoint at `path`, if there are any."""
    if dangerous:
        notes.warn(
            f"{short_path(path)}: dangerous pickle: it names {join_abridged(dangerous)}, with which loading it "
            "can run code or reach files or the network. ckptool has run none of it. Do not load it elsewhere "
            "unless you trust its source."
        )
