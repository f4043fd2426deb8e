"""Joins tensors that do not record their layout: along a rule's axis, as copies, or from flat buffers."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from math import prod

from msgspec.structs import replace

from ckptool import notes
from ckptool.assembly.derived import Operand
from ckptool.assembly.ranks.megatron_cuts import Cut, find_cut
from ckptool.assembly.ranks.rank_files import are_known_to_differ
from ckptool.assembly.views import concatenate, slice_axis, with_axis
from ckptool.discovery.source import JoinRule, Source
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError, UsageError, short_path
from ckptool.formats.replicas import CopiesDifferError, replicate
from ckptool.tables.pieces import StridedPiece
from ckptool.tables.table import BrokenPiece, Entry, Piece
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.names import glob_matcher
from ckptool.tensors.selection import Shape, region_shape, select_all
from ckptool.tensors.tiling import iter_flat_parts

RULE_HINT = "If the ranks' parts lie end to end, give its axis with `join=`. One rank's file can be read alone."
_NO_RULE_HINT = "If the ranks each hold a part of it, give its axis with `join=`. If not, they are not of one step."


class PlainTensorJoiner:
    """A joiner of the tensors that the ranks have under one name."""

    def __init__(self, source: Source, tables: dict[str, dict[str, Entry]], lost_rank: CkptoolError | None) -> None:
        """`tables` has each file's entries, in rank order. `lost_rank` is the error of a file that gave none."""
        self.lost: dict[str, CkptoolError] = {}
        """The tensors that are cut along an axis and lack a rank, so that their shapes are not known."""
        self.maybe_split: set[str] = set()
        """The tensors without a rule in the modules that have one, such as the statistics of a norm that is split."""
        self._source = source
        self._files = list(tables)
        self._lost_rank = lost_rank
        self._parts: dict[str, dict[str, Entry]] = {}
        """The entries of each name, by the paths of their files."""
        for file, entries in tables.items():
            for name, entry in entries.items():
                self._parts.setdefault(name, {})[file] = entry

    def join(self) -> dict[str, Entry]:
        """Return the joined entries. The ranks' tensors without a rule are copies of one another."""
        entries = {}
        shapes = {name: next(iter(parts.values())).shape for name, parts in self._parts.items()}
        for name, rule in match_rules(self._source, self._parts).items():
            if self._lost_rank:
                self.lost[name] = self._lost_rank
            else:
                entries[name] = self._concatenate(name, rule, shapes)
        split_names = [*entries, *self.lost]
        for name, parts in self._parts.items():
            if name in entries or name in self.lost:
                continue
            entries[name] = join_copies(parts, hint=_NO_RULE_HINT)
        self.maybe_split = find_maybe_split(entries, split_names)
        return entries

    def _concatenate(self, name: str, rule: JoinRule, shapes: Mapping[str, Shape]) -> Entry:
        """Return the entry whose parts lie in rank order along the rule's axis. `shapes` are those of one rank."""
        parts = self._parts[name]
        first = next(iter(parts.values()))
        error = next((part.error for part in parts.values() if part.error and part.dtype == "unknown"), None)
        if error:
            return replace(first, pieces=(), error=error)
        axis = resolve_axis(self._source.name, name, rule, first.shape)
        error = find_disagreement(parts, free_axis=axis)
        if len(parts) < len(self._files):
            absent = next(file for file in self._files if file not in parts)
            error = MissingError("it is missing from this rank's file", path=absent)
        if error:
            return replace(first, pieces=(), error=error, storage=None)
        cut = find_cut(name, shapes, rule_axis=axis)
        return join_along(name, list(parts.values()), axis, is_gated=bool(cut and cut.is_gated))


def match_rules(source: Source, names: Collection[str]) -> dict[str, JoinRule]:
    """Return the first rule that matches each name, if any does, and warn of each rule that gets no name."""
    rules: dict[str, JoinRule] = {}
    for rule in source.join:
        matched = select_by_rule(rule, names)
        if not (own := [name for name in matched if name not in rules]):
            reason = "only tensors that an earlier rule joins" if matched else "no tensor"
            notes.warn(f'{short_path(source.name)}: the rule "{rule.glob}" of `join=` matches {reason}')
        rules |= dict.fromkeys(own, rule)
    return rules


def select_by_rule(rule: JoinRule, names: Iterable[str]) -> list[str]:
    """Return the names that a rule matches, as a glob or as it is."""
    matches = glob_matcher(rule.glob)
    return [name for name in names if name == rule.glob or matches(name)]


def find_cuts(source: Source, shapes: Mapping[str, Shape], *, swiglu: bool | None = None) -> dict[str, Cut | None]:
    """Return how Megatron or a fork of it has cut each tensor, by the user's rules and else by the known names."""
    rules = match_rules(source, shapes)
    axes = {name: resolve_axis(source.name, name, rule, shapes[name]) for name, rule in rules.items()}
    return {name: find_cut(name, shapes, rule_axis=axes.get(name), swiglu=swiglu) for name in shapes}


def refuse_unknown_cuts(path: str, unknown: Mapping[str, Mapping[str, Entry]]) -> dict[str, CkptoolError]:
    """Return an error for the tensors of each module in which one with no known cut differs between the files.

    The rest are copies. The parts of a bias or a norm may all be equal still, so alone they would pass for copies too.
    """
    differing = [name for name, parts in unknown.items() if are_known_to_differ(list(parts.values()))]
    modules = tuple({f"{name.rpartition('.')[0]}." for name in differing})
    error = UnsupportedError("it is not known how the ranks cut it", path=path, hint=RULE_HINT)
    return {name: error for name in unknown if name.startswith(modules)}


def find_maybe_split(entries: Mapping[str, Entry], split_names: Collection[str]) -> set[str]:
    """Return the other tensors of the modules in which some tensor is split. Their copies may really be parts."""
    split_modules = {name.rpartition(".")[0] for name in split_names} - {""}
    names = set()
    for name in entries.keys() - split_names:
        module, _, own_name = name.rpartition(".")
        # Transformer Engine pickles each rank's own scaling history into `_extra_state`.
        if module in split_modules and entries[name].shape and own_name != "_extra_state":
            names.add(name)
    return names


def resolve_axis(path: str, name: str, rule: JoinRule, shape: Shape) -> int:
    """Return a rule's axis counted from the front. Raise if the tensor called `name` has no such axis."""
    if not -len(shape) <= rule.axis < len(shape):
        cause = f'the rule "{rule.glob}" of `join=` gives it axis {rule.axis}, but its shape is {list(shape)}'
        raise UsageError(cause, path=path, tensor=name, hint="Narrow the glob, or correct the axis.")
    return rule.axis % len(shape)


def join_copies(parts: Mapping[str, Entry], *, hint: str) -> Entry:
    """Return the entry of a tensor that should be the same in each file."""
    copies = list(parts.values())
    first = copies[0]
    error = next((copy.error for copy in copies if copy.error), None)
    if not error and (disagreement := find_disagreement(parts)):
        error = CopiesDifferError(disagreement.cause, hint=hint)
    boxes = [(piece.start, piece.shape) for piece in first.pieces]
    if not error and any([(piece.start, piece.shape) for piece in copy.pieces] != boxes for copy in copies):
        error = CorruptError("its copies are stored in different slices, and cannot be compared", hint=hint)
    if error:
        return replace(first, error=error)
    same_boxes = zip(*(copy.pieces for copy in copies), strict=True)
    return replace(first, pieces=[replicate(same_box, hint=hint) for same_box in same_boxes])


def join_along(name: str, parts: Sequence[Entry], axis: int, *, is_gated: bool) -> Entry:
    """Return the tensor of which `parts` are the parts, in rank order. A gated one has all its gates first."""
    operands = [Operand(name, part) for part in parts]
    if is_gated:
        halves = [(operand, operand.shape[axis] // 2) for operand in operands]
        operands = [slice_axis(operand, axis, 0, half) for operand, half in halves]
        operands += [slice_axis(operand, axis, half, operand.shape[axis]) for operand, half in halves]
    return replace(concatenate(operands, axis).entry, storage=identify_storage(parts))


def refuse_misfits(parts: Mapping[str, Entry], *, free_axis: int | None) -> Entry | None:
    """Return an entry that has only an error if the parts cannot be joined, or else None."""
    error = next((part.error for part in parts.values() if part.dtype == "unknown"), None)
    error = error or find_disagreement(parts, free_axis=free_axis)
    return replace(next(iter(parts.values())), pieces=(), error=error, storage=None) if error else None


def find_disagreement(parts: Mapping[str, Entry], *, free_axis: int | None = None) -> CkptoolError | None:
    """Return an error if the files give a tensor different dtypes, or different shapes other than on `free_axis`."""
    first_file, first = next(iter(parts.items()))
    for file, part in parts.items():
        shape = part.shape
        if free_axis is not None and len(shape) == len(first.shape):
            shape = with_axis(shape, free_axis, first.shape[free_axis])
        if (part.dtype, shape) != (first.dtype, first.shape):
            cause = (
                f"the ranks disagree: it is {first.dtype} {list(first.shape)} in {short_path(first_file)}, "
                f"but {part.dtype} {list(part.shape)} in {short_path(file)}"
            )
            return CorruptError(cause)
    return None


def identify_storage(parts: Sequence[Entry]) -> Hashable:
    """Return what is equal for joined tensors whose parts are the same stored bytes, as those of tied weights are."""
    places = [(part.storage, part.pieces[0].position) for part in parts if part.storage is not None]
    return tuple(places) if places else None


def view_flat_run(stored: Entry | CkptoolError, *, offset: int, shape: Shape, run: range) -> Iterator[Piece]:
    """Yield the few boxes that hold a run of a tensor's values, counted in C order.

    The values lie in the flat tensor `stored` from `offset` on. If that is lost, the boxes get its error.
    """
    piece = stored if isinstance(stored, CkptoolError) else _find_viewable_piece(stored)
    if isinstance(piece, StridedPiece) and piece.strides:
        piece = UnsupportedError("its flat buffer is not contiguous", path=piece.file)
    if not run:
        return
    for box in iter_flat_parts(select_all(shape).region, run.start, run.stop):
        start = tuple(axis.start for axis in box)
        box_shape = region_shape(box)
        if isinstance(piece, CkptoolError):
            yield make_broken_piece(piece, start, box_shape)
        elif prod(box_shape) == prod(piece.shape):
            yield replace(piece, start=start, shape=box_shape)
        else:
            yield _BufferPart(
                piece.file,
                start,
                box_shape,
                source=piece.source,
                offset_bytes=piece.offset_bytes + offset * DTYPES[piece.dtype].item_bytes,
                dtype=piece.dtype,
                big_endian=piece.big_endian,
                stored_checksum=piece.stored_checksum,
                source_position=piece.source_position,
            )
        offset += prod(box_shape)


def make_broken_piece(error: CkptoolError, start: Shape, shape: Shape) -> Piece:
    """Return a piece for a box whose values `error` has taken."""
    return BrokenPiece(error.path or "", start, shape, error=error)


def make_joined_entry(dtype: str, shape: Shape, pieces: list[Piece], *, file: str) -> Entry:
    """Return the entry of a tensor of plain values. One with no values gets an empty piece in `file`."""
    if 0 in shape:
        pieces = [Piece(file, (0,) * len(shape), shape)]
    nbytes = prod(shape) * DTYPES[dtype].item_bytes if dtype in DTYPES else None
    return Entry(dtype, shape, pieces=pieces, nbytes=nbytes)


class _BufferPart(StridedPiece):
    """A part of a flat buffer, whose checksum covers the rest of the buffer too."""

    @property
    def checked_on_read(self) -> bool:
        return False


def _find_viewable_piece(stored: Entry) -> StridedPiece | CkptoolError:
    """Return the one piece of raw values that is the stored tensor, or the reason why there is none."""
    if stored.error:
        return stored.error
    piece = stored.pieces[0]
    if len(stored.pieces) == 1 and isinstance(piece, StridedPiece) and piece.dtype in DTYPES:
        return piece
    return UnsupportedError("a rank's share of it is not stored as plain values", path=piece.file)
