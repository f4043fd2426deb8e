"""Groups the rows of `ls` and `diff` by module and by layer, and names the groups."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from math import prod
from typing import Generic, TypeVar

from ckptool.errors import UsageError
from ckptool.patterns import compile_lazily
from ckptool.tensors.names import group_by

RowT = TypeVar("RowT")

_NAME_PART = compile_lazily(r"[./]*[^./]+")
LAYER_NUMBER = compile_lazily(r"(?<![A-Za-z0-9])([0-9]{1,18})(?![A-Za-z0-9])")


class Adder(Generic[RowT]):
    """How the rows of one job add up."""

    def get_name(self, row: RowT) -> str | None:
        """Return the name by which a row is grouped, or None if it must stay as it is."""
        raise NotImplementedError

    def get_module_key(self, row: RowT) -> Hashable:
        """Return what the rows of a module must share to be added up."""
        return None

    def get_layer_key(self, row: RowT) -> Hashable:
        """Return what rows must share to count as repeats of one layer."""
        raise NotImplementedError

    def add_up(self, name: str, rows: Sequence[RowT], *, are_repeats: bool) -> RowT:
        """Return the row of a group, whose own rows may be groups."""
        raise NotImplementedError


class Grouping:
    """The groups that `depth=` and `fold=` ask for. Make it before the job, to refuse a bad depth early."""

    def __init__(self, depth: int | None = None, fold: bool = False) -> None:
        if depth is not None and depth < 1:
            raise UsageError("`depth=` must be at least 1")
        self.depth = depth
        self.fold = fold

    def __bool__(self) -> bool:
        return bool(self.depth or self.fold)

    def apply(self, rows: list[RowT], adder: Adder[RowT]) -> list[RowT]:
        """Return a row for each group, in the order of their first members."""
        if self.depth:
            rows = _group_by_prefix(rows, self.depth, adder)
        return _group_layers(rows, adder) if self.fold else rows


def _group_by_prefix(rows: list[RowT], depth: int, adder: Adder[RowT]) -> list[RowT]:
    """Make one row of all those whose names share their first `depth` parts."""
    groups: dict[tuple[str | None, Hashable], list[RowT]] = defaultdict(list)
    for position, row in enumerate(rows):
        if (name := adder.get_name(row)) is None:
            groups[None, position].append(row)
        else:
            groups["".join(_NAME_PART.findall(name)[:depth]), adder.get_module_key(row)].append(row)
    return [
        group[0] if prefix is None else adder.add_up(prefix, group, are_repeats=False)
        for (prefix, _), group in groups.items()
    ]


def _group_layers(rows: list[RowT], adder: Adder[RowT]) -> list[RowT]:
    """Make one row, such as `layers.{0..11}.bias`, of all those that differ only in the numbers in their names."""
    groups: dict[tuple[Hashable, Hashable], list[RowT]] = defaultdict(list)
    for position, row in enumerate(rows):
        if (name := adder.get_name(row)) is None:
            groups[None, position].append(row)
        else:
            groups[drop_numbers(name), adder.get_layer_key(row)].append(row)
    return [
        group[0]
        if text is None
        else adder.add_up(format_common_name(str(adder.get_name(row)) for row in group), group, are_repeats=True)
        for (text, _), group in groups.items()
    ]


def drop_numbers(name: str) -> tuple[str, ...]:
    """Return the text between the numbers of a name, which is what repeated layers share."""
    return tuple(LAYER_NUMBER.split(name)[::2])


def format_common_name(names: Iterable[str]) -> str:
    """Return one name for several that differ only in their numbers, with a set of ranges wherever they do."""
    name = ""
    for parts in zip(*map(LAYER_NUMBER.split, names), strict=True):
        name += parts[0] if len(set(parts)) == 1 else format_ranges(set(map(int, parts)))
    return name


def fold_names(names: Iterable[str]) -> list[str]:
    """Return common names that stand for exactly these names.

    Expert 2 of layer 0 and expert 5 of layer 1 stay apart, since `{0..1}.experts.{2,5}` would mean four.
    """
    folded = []
    for group in group_by(dict.fromkeys(names), drop_numbers).values():
        choices = [set(parts) for parts in zip(*map(LAYER_NUMBER.split, group), strict=True)]
        if prod(map(len, choices)) == len(group):
            folded.append(format_common_name(group))
            continue
        position = next(position for position, parts in enumerate(choices) if len(parts) > 1)
        names_of_number = defaultdict(list)
        for name in group:
            names_of_number[LAYER_NUMBER.split(name)[position]].append(name)
        for subgroup in names_of_number.values():
            folded += fold_names(subgroup)
    return folded


def format_ranges(numbers: set[int]) -> str:
    """Return `{0..2,5}` for the numbers 0, 1, 2 and 5."""
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    ranges = [str(first) if first == last else f"{first}..{last}" for first, last in zip(firsts, lasts, strict=True)]
    return "{" + ",".join(ranges) + "}"
