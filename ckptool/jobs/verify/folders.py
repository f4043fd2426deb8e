"""Lets `verify` take all that a folder holds, and treats those files as one input where the user is concerned."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from ckptool import notes
from ckptool.discovery.source import Source
from ckptool.errors import CkptoolError, CorruptError, MissingError, NotFoundError, UnsupportedError, join_abridged
from ckptool.pipeline.journal import Journal
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selected, Selectors
from ckptool.reader.targets import Target
from ckptool.storage.pathnames import has_wildcards
from ckptool.storage.store import Store
from ckptool.tensors.names import glob_matcher
from ckptool.text import format_count

_KEY = "folders"


class _NamedRow(Protocol):
    name: str | None


class _Contents(Struct):
    """What the job's first run found in its folders."""

    names: list[str] = []
    """The arguments that led to more than one checkpoint."""
    files: list[str] = []
    """The shards of those checkpoints."""
    unfinished: list[str] = []
    used_excludes: list[str] = []
    rank_sets: dict[str, tuple[str, int]] = {}
    """For the first file of each set that only its names show to be ranks, the set's folder and number of files."""
    untraceable: list[str] = []
    """What the checkpoints could have lost without a sign."""


class Folders:
    """The folders among a job's arguments.

    A selector need match in only one of their checkpoints, and none of those gives notes, which would be the same
    for every step.
    """

    def __init__(self, journal: Journal, selectors: Selectors) -> None:
        self._journal = journal
        self._selectors = selectors
        self._contents = journal.load(_KEY, _Contents) or _Contents()
        self._files = set(self._contents.files)

    def __contains__(self, checkpoint: Checkpoint) -> bool:
        return not self._files.isdisjoint(checkpoint.source.shards)

    def find(self, target: Target, store: Store) -> list[Source | CkptoolError] | None:
        """Return the checkpoints and the faults in a folder, or None if `target` means no folder that has any."""
        if target.is_open or store.is_file(target.name):
            return None
        if not (store.is_remote or store.is_folder(target.name) or has_wildcards(target.name)):  # Such as a prefix.
            return None
        from ckptool.discovery.inventory import count_ranks, drop_repeated, take_inventory

        inventory = take_inventory(store, target.name)
        if inventory is None:
            return None
        options = target.options
        # Rules to join by and an adapter are about the model, and not about what else is there.
        models = target.find_sources(store) if options.join or options.adapter else []
        others = drop_repeated(store, inventory.sources, taken=models) if models else inventory.sources
        sources = models + [replace(options, join=(), adapter=None).apply_to(source) for source in others]
        if len(sources) > 1:
            self._contents.names.append(target.name)
            self._files.update(path for source in sources for path in source.shards)
            self._contents.files = sorted(self._files)
        self._contents.unfinished += inventory.unfinished
        self._contents.rank_sets |= count_ranks(sources, store.real_path(target.name))
        self._journal.store(_KEY, self._contents)
        if self._selectors.include:  # A side file holds none of the tensors that are asked for.
            return [*sources, *(fault for fault in inventory.faults if not (fault.path or "").endswith(".json"))]
        return [*sources, *inventory.faults]

    def resolve(self, checkpoint: Checkpoint) -> list[Selected]:
        """Return the selected tensors of one of the checkpoints, which may be none."""
        selectors = self._selectors
        for glob in set(selectors.exclude).difference(self._contents.used_excludes):
            if any(map(glob_matcher(glob), [*checkpoint, *checkpoint.lost])):
                self._contents.used_excludes.append(glob)
                self._journal.store(_KEY, self._contents)
        selected: dict[tuple[str, str | None], Selected] = {}
        includes: list[tuple[str, ...]] = [(text,) for text in selectors.include]
        for include in includes or [()]:
            # Where damage may have taken a match, `iter_losses` gives it a row.
            with suppress(NotFoundError, CorruptError, MissingError, UnsupportedError):
                for each in replace(selectors, include=include).resolve(checkpoint):
                    selected[each.tensor.name, each.index] = each
        return list(selected.values())

    def iter_absent_ranks(self, checkpoint: Checkpoint) -> Iterator[CkptoolError]:
        """Yield an error if it is the first of some unjoined ranks in a folder, and records more than are there."""
        catalog = checkpoint.catalog()
        file = catalog.shards[0].file
        if file.path not in self._contents.rank_sets or catalog.is_joined:
            return
        from ckptool.assembly.ranks.step import find_absent_ranks

        folder, count = self._contents.rank_sets[file.path]
        if error := find_absent_ranks(folder, catalog.tables[0], count):
            yield error

    @property
    def untraceable(self) -> str | None:
        """What one of the job's checkpoints could have lost without a sign. The fewest words cover the most."""
        return min(self._contents.untraceable, key=len, default=None)

    def remember_untraceable(self, checkpoint: Checkpoint) -> None:
        """Keep what the checkpoint could have lost without a sign, for the verdict of a job that may be resumed."""
        what = checkpoint.catalog().untraceable
        if what and what not in self._contents.untraceable:
            self._contents.untraceable.append(what)
            self._journal.store(_KEY, self._contents)

    def check_selectors(self, rows: Sequence[_NamedRow]) -> Iterator[CkptoolError]:
        """Yield an error for each selector that has matched nowhere, and warn of each such glob of `exclude`."""
        selectors = self._selectors
        if not self._contents.names:
            return
        path = self._contents.names[0]
        for glob in selectors.exclude:
            if glob not in self._contents.used_excludes:
                notes.warn(f'{path}: `exclude=` "{glob}" matches no tensor')
        names = {row.name for row in rows if row.name is not None}
        for text in selectors.include:
            if text not in names and not any(map(glob_matcher(text), names)):
                yield NotFoundError(f'no tensor matches "{text}"', path=path, hint="`ckptool ls` shows the names.")
        if not rows and not selectors.include and (selectors.roles or selectors.exclude):
            yield NotFoundError(f"`{'role' if selectors.roles else 'exclude'}=` leaves no tensor", path=path)

    def describe(self) -> str:
        """Return what the verdict adds to its counts: how many files were opened, and what was passed over."""
        text = f"; in {format_count(len(self._contents.files), 'file')}" if self._contents.files else ""
        if unfinished := self._contents.unfinished:
            text += f". Not examined, since unfinished: {join_abridged(unfinished)}"
        return text
