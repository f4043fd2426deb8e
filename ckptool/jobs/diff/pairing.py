"""Pairs the tensors of two checkpoints for `diff`, and decides from the listings what must be compared of each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

from msgspec import Struct

from ckptool.assembly.catalog import Catalog
from ckptool.errors import CkptoolError, SelectionError
from ckptool.jobs.diff.comparison import Comparison
from ckptool.jobs.diff.matching.match import Match, Matching
from ckptool.jobs.diff.matching.parts import Part
from ckptool.jobs.diff.row import DiffRow, RowOrFailure
from ckptool.jobs.renaming import Renames, find_transposed
from ckptool.jobs.report import FailedRow
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selectors
from ckptool.reader.tensor import Tensor
from ckptool.tensors.layouts import SAME, Layout, swap_last_axes
from ckptool.tensors.names import Role, natural_order
from ckptool.tensors.selection import Selection, Shape, parse_index, select, select_all

if TYPE_CHECKING:
    from ckptool.pipeline.engine import Engine

_Found: TypeAlias = Tensor | CkptoolError | None
"""What one checkpoint has under a name: a tensor, the damage that took or may have taken it, or nothing."""


class Pair(Struct):
    """Two tensors whose values must be compared, and the row that awaits the figures."""

    row: DiffRow
    comparison: Comparison


class PairedNames:
    """The names of both checkpoints as one namespace for selectors. A lost tensor is a name like any other here."""

    listing_error = None

    def __init__(self, a: Checkpoint, b: Checkpoint, renames: Renames, transposes: Sequence[str]) -> None:
        self.path = f"{a.path} and {b.path}"
        self.renames = renames
        self.lost: dict[str, CkptoolError] = {}
        self.stored_parts = {**a.stored_parts, **b.stored_parts}
        self.a = a
        self.b = b
        self._catalog_b = b.catalog()
        self._catalog_a = a.catalog()
        self.stored_names_b = {name: name for name in [*self._catalog_b.entries, *b.lost]}
        self.stored_names_a = renames.apply([*self._catalog_a.entries, *a.lost], a.path)
        if a.is_lone_array and b.is_lone_array:  # Their names are those of their files, and mean nothing.
            self.stored_names_a = dict(zip(self.stored_names_b, self.stored_names_a.values(), strict=True))
        self._names = dict.fromkeys(natural_order(self.stored_names_a | self.stored_names_b))
        self.transposed = find_transposed(transposes, self.list_shapes_a() if transposes else {}, a.path)
        """The names of the tensors of A whose last two axes are swapped, as the user or the graphs say."""
        self.transposed |= self._find_transposed_by_quantizer()
        self._matching: Matching | None = None
        self._parts_a: dict[str, Part] = {}
        self._parts_b: dict[str, Part] = {}
        self._aliases: dict[str, list[str]] = {}

    def _find_transposed_by_quantizer(self) -> set[str]:
        """Return the weights that one side has quantized, and that the two graphs multiply by in different ways.

        Older versions of ONNX Runtime transpose the weight of a `Gemm` under its own name, and leave no sign of that.
        """
        tables_a, tables_b = self._catalog_a.tables, self._catalog_b.tables
        if self.a.format != self.b.format or not any(table.scaled_codes for table in tables_a + tables_b):
            return set()
        axes_a, axes_b = (
            {name: axis for table in tables for name, axis in table.read_output_axes().items()}
            for tables in (tables_a, tables_b)
        )
        found = set()
        for name in axes_b.keys() & self.stored_names_a.keys() & self._catalog_b.entries.keys():
            stored = self.stored_names_a[name]
            is_matrix = stored in self._catalog_a and len(self._catalog_a.entries[stored].shape) == 2
            if is_matrix and axes_a.get(stored, axes_b[name]) != axes_b[name]:
                found.add(name)
        return found

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    @property
    def is_matched(self) -> bool:
        """Whether `match` has been called."""
        return self._matching is not None

    def match(self, engine: Engine, selectors: Selectors) -> None:
        """Pair the tensors that their names do not. A tensor of B then goes by the name of its partner."""
        from ckptool.jobs.diff.matching.layout_choice import mark_misordered_queries
        from ckptool.jobs.diff.matching.megatron import mark_megatron_mistakes
        from ckptool.jobs.diff.matching.steps import match_tensors

        if self.a.format == self.b.format == "tflite" and all(new == old for new, old in self.stored_names_a.items()):
            from ckptool.jobs.diff.matching.counters import renumber

            self.stored_names_b = renumber(self.a, self.b)
            self._names = dict.fromkeys(natural_order(self.stored_names_a | self.stored_names_b))
        lost_names = {name for name, stored in self.stored_names_a.items() if stored not in self._catalog_a.entries}
        lost_names.update(self.b.lost)
        names = [name for name in self._names if name not in lost_names]
        stored_a, stored_b = self.stored_names_a, self.stored_names_b
        tensors_a = {name: Tensor(self.a, stored_a[name], self._catalog_a) for name in names if name in stored_a}
        tensors_b = {name: Tensor(self.b, stored_b[name], self._catalog_b) for name in names if name in stored_b}
        # Roles are left out, since they follow from the pairs.
        selected = Selectors(selectors.include, selectors.exclude).match(self) if selectors.include else []
        self._matching = match_tensors(engine, tensors_a, tensors_b, [name for name, _ in selected])
        mark_misordered_queries(self._matching.matches, self.a, self.b)
        mark_megatron_mistakes(self._matching, self.a, self.b)
        self._take_pairs(self._matching)

    def _take_pairs(self, matching: Matching) -> None:
        """Put the aliases of parts in place of their wholes, and give each partner in B its name in A."""
        for stored_names, parts in ((self.stored_names_a, matching.parts_a), (self.stored_names_b, matching.parts_b)):
            wholes = {name: stored_names.pop(name) for name in {part.name for part in parts.values()}}
            stored_names.update({alias: wholes[part.name] for alias, part in parts.items()})
        names_in_a = {match.name_b: name for name, match in matching.matches.items()}
        self.stored_names_b = {names_in_a.get(name, name): stored for name, stored in self.stored_names_b.items()}
        self._parts_a = matching.parts_a
        self._parts_b = {names_in_a.get(alias, alias): part for alias, part in matching.parts_b.items()}
        unpaired_b = {alias: part for alias, part in self._parts_b.items() if alias not in self.stored_names_a}
        for alias, part in (self._parts_a | unpaired_b).items():
            self._aliases.setdefault(part.name, []).append(alias)
        own = (self.stored_names_a.keys() | self.stored_names_b.keys()) - self._parts_a.keys() - unpaired_b.keys()
        self._names = {name: None for name in self._names if name in own or name in self._aliases}

    def list_aliases(self, name: str) -> list[str]:
        """Return the names under which the other methods know a tensor: its own, or one for each of its parts."""
        is_whole = name in self.stored_names_a or name in self.stored_names_b
        is_alias = name in self._parts_a or (name in self._parts_b and name not in self.stored_names_a)
        return [name] * (is_whole and not is_alias) + self._aliases.get(name, [])

    def find_parts(self, name: str) -> tuple[Part | None, Part | None]:
        """Return the parts that a name stands for in A and in B, where it is not a whole tensor."""
        return self._parts_a.get(name), self._parts_b.get(name)

    def find_match(self, name: str) -> Match | None:
        """Return what matching has found for a tensor of A, if anything."""
        return self._matching.matches.get(name) if self._matching else None

    def find_name_b(self, name: str) -> str | None:
        """Return the name that B itself has for a tensor, or None if B lacks it."""
        return self.stored_names_b.get(name)

    def find_sampling_error(self, name: str) -> CkptoolError | None:
        """Return the error that has kept matching from looking for a tensor's partner, if there is one."""
        if self._matching is None:
            return None
        return self._matching.errors_a.get(name) or self._matching.errors_b.get(name)

    def role_of(self, name: str) -> Role:
        """Return the role that the tensor has in B or, if only A has it, in A."""
        if name not in self.stored_names_a and name not in self.stored_names_b:  # Its parts have taken its place.
            name = self._aliases[name][0]
        if name in self.stored_names_b:
            return self._catalog_b.role_of(self.stored_names_b[name])
        return self._catalog_a.role_of(self.stored_names_a[name])

    def look_up(self, name: str) -> tuple[_Found, _Found]:
        """Return what A and what B have under `name`."""
        return (
            _look_up(self.a, self._catalog_a, name, self.stored_names_a.get(name), self._parts_a.get(name)),
            _look_up(self.b, self._catalog_b, name, self.stored_names_b.get(name), self._parts_b.get(name)),
        )

    def list_shapes_a(self) -> dict[str, Shape]:
        """Return the stored shapes of A's tensors by their new names, in natural order."""
        entries, stored = self._catalog_a.entries, self.stored_names_a
        return {name: entries[stored[name]].shape for name in self._names if stored.get(name) in entries}

    def list_shapes_b(self) -> dict[str, Shape]:
        """Return the shapes of B's tensors, in natural order."""
        entries = self._catalog_b.entries
        return {name: entries[name].shape for name in self._names if name in entries}


def line_up_parts(names: PairedNames, name: str, index: str | None) -> list[Pair | RowOrFailure]:
    """Return what `line_up` does, for a tensor or for each of its parts."""
    if not names.is_matched:
        return [line_up(names, name, index)]
    return [_line_up_part(names, alias, index) for alias in names.list_aliases(name)]


def _line_up_part(names: PairedNames, alias: str, index: str | None) -> Pair | RowOrFailure:
    """Line up a tensor, and let its row say which parts it is about, if any."""
    part_a, part_b = names.find_parts(alias)
    item = line_up(names, alias, None if part_a else index)
    if not (part := part_a or part_b):
        return item
    row = item if isinstance(item, DiffRow) else item.row
    row.layout = "part"
    row.index_b = part_b.index if part_b else None
    descriptions = [own.describe(side) for side, own in (("A", part_a), ("B", part_b)) if own]
    row.part = "; ".join(filter(None, descriptions)) or None
    if part_a or alias not in names.stored_names_a:
        row.name, row.index = part.name, part.index
    if part.is_padding:
        row.role = "buffer"
    if part_a and index is not None:
        return fail_row(row, SelectionError("the parts of a tensor can only be compared whole", tensor=row.name))
    return item


def line_up(names: PairedNames, name: str, index: str | None) -> Pair | RowOrFailure:
    """Return the row if the listings decide it, and otherwise the pair whose values must."""
    a, b = names.look_up(name)
    is_taken_as_stored = index is None and not names.is_matched and name not in names.transposed
    if is_taken_as_stored and isinstance(a, Tensor) and isinstance(b, Tensor) and a.entry.shape == b.entry.shape:
        return _line_up_alike(name, a, b)
    row = DiffRow(name, "same", dtype_a=None, dtype_b=None, shape_a=None, shape_b=None, index=index)
    row.role = names.role_of(name)
    if names.is_matched:
        row.name_b = names.find_name_b(name)
        row.layout = None
    match = None if name in names.transposed else names.find_match(name)
    if match and match.layout and isinstance(a, Tensor) and isinstance(b, Tensor):
        row.odd_layout = match.odd_layout
        return _line_up_matched(row, a, b, match.layout)

    layout = SAME
    selection_a = selection_b = None
    if isinstance(a, Tensor):
        if name in names.transposed:
            layout = swap_last_axes(a.shape)
        selection_a = _select(a, index, layout)
        row.dtype_a = a.dtype
        row.shape_a = selection_a.shape
    if isinstance(b, Tensor):
        selection_b = _select(b, index, SAME)
        row.dtype_b = b.dtype
        row.shape_b = selection_b.shape
    for found in (a, b, names.find_sampling_error(name)):
        if isinstance(found, CkptoolError):
            return fail_row(row, found)
    if not isinstance(a, Tensor):
        row.status = "only_b"
    elif not isinstance(b, Tensor) or selection_b is None:
        row.status = "only_a"
    elif selection_a != selection_b:
        row.status = "shape"
    else:
        if names.is_matched:
            row.layout = layout.kind
        return Pair(row, Comparison(a, b, layout, selection_b))
    return row


def fail_row(row: DiffRow, error: CkptoolError) -> FailedRow[DiffRow]:
    """Return the row as one whose values could not be compared."""
    row.status = "error"
    return FailedRow(row, error)


def _line_up_alike(name: str, a: Tensor, b: Tensor) -> Pair:
    """Return the pair for two whole tensors of one shape. There may be very many, so this spares calls."""
    shape = b.entry.shape
    row = DiffRow(name, "same", a.entry.dtype, b.entry.dtype, shape, shape)
    row.role = b.role
    return Pair(row, Comparison(a, b, SAME, select_all(shape)))


def _line_up_matched(row: DiffRow, a: Tensor, b: Tensor, layout: Layout) -> Pair | RowOrFailure:
    """Return the pair for two tensors that `layout` fits. An index counts along the axes of B."""
    row.layout = layout.kind
    row.dtype_a, row.shape_a = a.dtype, a.shape
    row.dtype_b, row.shape_b = b.dtype, b.shape
    selection = _select(b, row.index, SAME)
    if row.index is not None:
        if not layout.keeps_axes(b.shape):
            cause = f"a pair whose layout is {layout.kind} in this way can only be compared whole"
            return fail_row(row, SelectionError(cause, tensor=row.name))
        row.shape_a = row.shape_b = selection.shape
    return Pair(row, Comparison(a, b, layout, selection))


def _select(tensor: Tensor, index: str | None, layout: Layout) -> Selection:
    """Return what `index` selects of a tensor whose axes `layout` has reordered."""
    if not layout.factors:
        return select_all(tensor.shape) if index is None else tensor.select(parse_index(index))
    try:
        return select(layout.reordered_factors, parse_index(index or ""))
    except SelectionError as error:
        raise error.for_tensor(tensor.name) from None


def _look_up(checkpoint: Checkpoint, catalog: Catalog, name: str, stored_name: str | None, part: Part | None) -> _Found:
    if stored_name is None:
        return catalog.listing_error.for_tensor(name) if catalog.listing_error else None
    if stored_name in catalog.entries:
        return part.tensor if part else Tensor(checkpoint, stored_name, catalog)
    return catalog.lost[stored_name].for_tensor(stored_name)
