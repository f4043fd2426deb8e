"""Pairs the tensors of two checkpoints by name, and on request by matching, for `diff`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from ckptool.assembly.catalog import Catalog
from ckptool.errors import CkptoolError
from ckptool.jobs.diff.matching.match import Match, Matching
from ckptool.jobs.renaming import Renames
from ckptool.jobs.transposing import find_transposed
from ckptool.pipeline.engine import Engine
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.tensor import Tensor
from ckptool.tensors.names import natural_order
from ckptool.tensors.roles import Role
from ckptool.tensors.selection import Shape

Found: TypeAlias = Tensor | CkptoolError | None
"""What one checkpoint has under a name: a tensor, the damage that took or may have taken it, or nothing."""


class PairedNames:
    """The names of both checkpoints as one namespace for selectors. A lost tensor is a name like any other here."""

    listing_error = None

    def __init__(self, a: Checkpoint, b: Checkpoint, renames: Renames, transposes: Sequence[str]) -> None:
        self.path = f"{a.path} and {b.path}"
        self.lost: dict[str, CkptoolError] = {}
        self.stored_parts = {**a.stored_parts, **b.stored_parts}
        self._a = a
        self._b = b
        self._catalog_b = b.catalog()
        self._catalog_a = a.catalog()
        self._stored_names_b = {name: name for name in [*self._catalog_b.entries, *b.lost]}
        self._stored_names_a = renames.apply([*self._catalog_a.entries, *a.lost], a.path)
        if a.is_lone_array and b.is_lone_array:  # Their names are those of their files, and mean nothing.
            self._stored_names_a = dict(zip(self._stored_names_b, self._stored_names_a.values(), strict=True))
        self._names = dict.fromkeys(natural_order(self._stored_names_a | self._stored_names_b))
        self.transposed = find_transposed(transposes, self._list_shapes_a() if transposes else {}, a.path)
        """The names of the tensors of A whose last two axes the user wants swapped."""
        self._matching: Matching | None = None

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    @property
    def is_matched(self) -> bool:
        """Whether `match` has been called."""
        return self._matching is not None

    def match(self, engine: Engine) -> None:
        """Pair the tensors that their names do not. A tensor of B then goes by the name of its partner."""
        from ckptool.jobs.diff.matching.odd_layouts import mark_unordered_queries
        from ckptool.jobs.diff.matching.steps import match_tensors

        lost_names = {name for name, stored in self._stored_names_a.items() if stored not in self._a} | {*self._b.lost}
        names = [name for name in self._names if name not in lost_names]
        tensors_a = {name: self._a[self._stored_names_a[name]] for name in names if name in self._stored_names_a}
        tensors_b = {name: self._b[name] for name in names if name in self._stored_names_b}
        self._matching = match_tensors(engine, tensors_a, tensors_b)
        mark_unordered_queries(self._matching.matches, self._b)
        for name, match in self._matching.matches.items():
            if match.name_b != name:
                self._stored_names_b[name] = self._stored_names_b.pop(match.name_b)
                del self._names[match.name_b]

    def find_match(self, name: str) -> Match | None:
        """Return what matching has found for a tensor of A, if anything."""
        return self._matching.matches.get(name) if self._matching else None

    def find_name_b(self, name: str) -> str | None:
        """Return the name that B itself has for a tensor, or None if B lacks it."""
        return self._stored_names_b.get(name)

    def find_sampling_error(self, name: str) -> CkptoolError | None:
        """Return the error that has kept matching from looking for a tensor's partner, if there is one."""
        if self._matching is None:
            return None
        return self._matching.errors_a.get(name) or self._matching.errors_b.get(name)

    def role_of(self, name: str) -> Role:
        """Return the role that the tensor has in B or, if only A has it, in A."""
        if name in self._stored_names_b:
            return self._catalog_b.role_of(self._stored_names_b[name])
        return self._catalog_a.role_of(self._stored_names_a[name])

    def look_up(self, name: str) -> tuple[Found, Found]:
        """Return what A and what B have under `name`."""
        return (
            _look_up(self._a, self._catalog_a, name, self._stored_names_a.get(name)),
            _look_up(self._b, self._catalog_b, name, self._stored_names_b.get(name)),
        )

    def _list_shapes_a(self) -> dict[str, Shape]:
        entries = self._catalog_a.entries
        return {name: entries[stored].shape for name, stored in self._stored_names_a.items() if stored in entries}


def _look_up(checkpoint: Checkpoint, catalog: Catalog, name: str, stored_name: str | None) -> Found:
    if stored_name is None:
        return catalog.listing_error.for_tensor(name) if catalog.listing_error else None
    if stored_name in catalog.entries:
        return Tensor(checkpoint, stored_name, catalog)
    return catalog.lost[stored_name].for_tensor(stored_name)
