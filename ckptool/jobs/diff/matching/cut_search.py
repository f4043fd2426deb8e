"""Finds the tensors that hold several of the other side's, and how to cut them into those.

The last two axes of a tensor are a matrix, and its rows or its columns are *lines*. A *host* begins or ends with the
same line as a *guest* of the other side. Where the first and the last line of each guest lie in the host gives its cut,
whether the guests lie end to end, in groups or interleaved. Only a few hosts of each shape are searched. A cut is a
proposal: every value is compared afterwards.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import permutations
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from ckptool.jobs.diff.matching.names import Pairs, Side
from ckptool.jobs.diff.matching.parts import Cut, list_contents
from ckptool.jobs.diff.matching.samples import ValuesFold
from ckptool.patterns import compile_lazily
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.records import WorkUnit
from ckptool.reader.tensor import Tensor
from ckptool.tensors.dtypes import Array
from ckptool.tensors.names import group_by
from ckptool.tensors.selection import Selection, Shape, region_shape

_VALUES_PER_LINE = 64
_MIN_VALUES_PER_LINE = 4
_MAX_DISTANCE = 0.45
"""Unrelated lines are about 1.4 of their norm apart, and a quantization to two bits moves one by about 0.3."""
_KIN_AT_EACH_END = 64
"""Of the tensors that differ only in their numbers, so many of the first and of the last are looked at."""
_ALIKE_AT_EACH_END = 512
"""Likewise of those that share a shape, which bounds the search where names say nothing."""
_HOSTS_PER_SHAPE = 3
_GUESTS_AT_ONCE = 16
_LINES_AT_ONCE = 128
_PADDING_MULTIPLES = (8, 16, 32, 64, 128, 256, 512, 1024)
"""Megatron pads a vocabulary to a multiple of 128 times the number of tensor-parallel ranks."""
_VOCABULARY = compile_lazily(r"(word|tok|token)_emb|embed_(tokens|in|out)|wte|lm_head|output_layer|^output\.|^embed")
_MEGATRON_VOCABULARY = compile_lazily(r"embedding\.word_embeddings|output_layer")
_STACK_OF_LAYERS = compile_lazily(r"(en|de)coder\.layers\.[a-z]")
"""Megatron's torch_dist saves have no layer's number there, since that is the first axis."""

_Key: TypeAlias = tuple[int, str]
"""A side, which is 0 for A and 1 for B, and the name of one of its tensors."""


class _Lines(NamedTuple):
    """The rows or the columns of one matrix of a tensor."""

    key: _Key
    stack_index: Shape
    axis: int
    length: int
    """How many lines there are."""
    width: int

    def make_cut(self, groups: int = 1, edges: Shape = ()) -> Cut:
        return Cut(len(self.stack_index), self.axis if edges else 0, groups, edges)


def find_cuts(engine: Engine, pairs: Pairs) -> tuple[dict[str, Cut], dict[str, Cut]]:
    """Return the cuts of A's tensors and of B's. `pairs` has those that names give."""
    sides = (pairs.a, pairs.b)
    tensors = {
        (number, name): sides[number].tensors[name]
        for number in (0, 1)
        for name in _list_open(sides[number], sides[1 - number])
    }
    sizes = [Counter(tensor.size for (side, _), tensor in tensors.items() if side == number) for number in (0, 1)]
    has_spare_sizes = sizes[0] - sizes[1] and sizes[1] - sizes[0]
    if not (has_spare_sizes or (all(sizes) and any(list_contents(name) for _, name in tensors))):
        return {}, {}
    search = _Search(engine, sides, tensors)
    search.cut_padding()
    search.cut_hosts()
    search.cut_biases(sizes)
    search.cut_stacks()
    cuts_a, cuts_b = (
        {name: cut for (side, name), cut in search.cuts.items() if side == number and cut != Cut(0)}
        for number in (0, 1)
    )
    return cuts_a, cuts_b


def _list_open(side: Side, other: Side) -> Iterator[str]:
    """Yield the tensors that have no partner of their size, or one that may be fused in another way."""
    for name, tensor in side.tensors.items():
        partner = side.partners.get(name)
        is_fitting = partner is not None and other.tensors[partner].size == tensor.size
        if is_fitting and (partner == name or not (list_contents(name) or list_contents(str(partner)))):
            continue
        if tensor.size and tensor.ndim and tensor.value_dtype not in (None, "string"):
            yield name


class _Search:
    """The open tensors of both sides, and the cuts that have been found. `Cut(0)` marks a tensor as whole."""

    def __init__(self, engine: Engine, sides: Sequence[Side], tensors: dict[_Key, Tensor]) -> None:
        self._engine = engine
        self._sides = sides
        self._tensors = tensors
        self._kin = group_by(tensors, lambda key: (key[0], sides[key[0]].names[key[1]].template, tensors[key].shape))
        self.cuts: dict[_Key, Cut] = {}

    def cut_padding(self) -> None:
        """Cut each vocabulary that is one of the other side's, rounded up to a multiple of a power of two."""
        found = {}
        for plain, padded in self._list_paddings():
            shape = self._tensors[padded].shape
            lines = _Lines(padded, (), 0, shape[0], prod(shape[1:]))
            found[lines] = plain, range(len(self._tensors[plain]), shape[0])
        extra_values = self._read("padding", [(lines, extra) for lines, (_, extra) in found.items()])
        for lines, values in extra_values.items():
            plain, extra = found[lines]
            # Rows that B lacks were lost, unless they are zeros or Megatron had added them.
            if lines.key[0] == 1 or _MEGATRON_VOCABULARY.search(lines.key[1]) or not values.any():
                self.cuts[lines.key] = Cut(0, edges=(0, extra.start, extra.stop), is_padded=True)
                self.cuts[plain] = Cut(0)

    def _list_paddings(self) -> list[tuple[_Key, _Key]]:
        """Return each vocabulary with those of the other side that may be it, padded.

        One of the two must have the name of a vocabulary. If the other has not, its side must lack the very shape, and
        most rows must be tokens: a table of one or two rows would take any matrix for itself, padded.
        """
        keys = [key for key in (*self._list_vocabularies(0), *self._list_vocabularies(1)) if key in self._tensors]
        keys_of_shape = group_by(keys, lambda key: (key[0], self._tensors[key].shape))
        shapes = [{tensor.shape for tensor in side.tensors.values()} for side in self._sides]
        places = {key: place for place, key in enumerate(self._tensors)}
        paddings = {}
        for plain in keys:
            rows, *columns = self._tensors[plain].shape
            for padded_rows in {rows + -rows % multiple for multiple in _PADDING_MULTIPLES} - {rows}:
                for padded in keys_of_shape.get((1 - plain[0], (padded_rows, *columns)), ()):
                    for key, other in ((plain, padded), (padded, plain)):
                        is_only_fit = padded_rows < 2 * rows and self._tensors[key].shape not in shapes[other[0]]
                        if _VOCABULARY.search(key[1]) and (is_only_fit or _VOCABULARY.search(other[1])):
                            paddings[places[key], places[other]] = plain, padded
        return [paddings[place] for place in sorted(paddings)]

    def _list_vocabularies(self, side: int) -> list[_Key]:
        """Return the tensors of a side that have the name of a vocabulary or, where none has, the most rows."""
        tensors = self._sides[side].tensors
        if not (names := list(filter(_VOCABULARY.search, tensors))):
            most_rows = max(tensor.shape[:1] for tensor in tensors.values())
            names = [name for name, tensor in tensors.items() if tensor.shape[:1] == most_rows]
        return [(side, name) for name in names if tensors[name].ndim <= 2]

    def cut_hosts(self) -> None:
        """Cut the hosts and their guests by the majority of a few of each shape, and their kin alike."""
        keys = [key for kin in self._kin.values() for key in _take_ends(kin, _KIN_AT_EACH_END) if key not in self.cuts]
        alike_keys = group_by(keys, lambda key: (key[0], self._tensors[key].shape)).values()
        keys = [key for alike in alike_keys for key in _take_ends(alike, _ALIKE_AT_EACH_END)]
        all_lines = [lines for key in keys for lines in _iter_lines(key, self._tensors[key].shape)]
        ends = self._read("ends", [(lines, range(0, lines.length, lines.length - 1)) for lines in all_lines])
        guests = dict(self._iter_guests(ends))
        hosts = [host for host, guest in guests.items() if self._may_hold(host, guest)]
        # A QKV may have the shape of a gate and an up, and is cut in another way.
        alike_hosts = group_by(
            hosts, lambda host: (host.key[0], self._tensors[host.key].shape, host.axis, list_contents(host.key[1]))
        ).values()
        searched = [_spread(alike) for alike in alike_hosts]
        wanted = [host for some in searched for host in some]
        wanted += [guests[host] for host in wanted if guests[host].length == host.length]
        values = self._read("lines", [(lines, range(lines.length)) for lines in dict.fromkeys(wanted)])
        ends_by_side_and_width = group_by(ends, lambda lines: (lines.key[0], lines.width))

        found: dict[_Key, Cut] = {}
        for alike, some in zip(alike_hosts, searched, strict=True):
            votes: Counter[tuple[int, Shape]] = Counter()
            for host in some:
                if host in values and guests[host].length < host.length:
                    others = ends_by_side_and_width[1 - host.key[0], host.width]
                    votes[_locate_guests(values[host], [(guest.length, ends[guest]) for guest in others])] += 1
                elif host in values and guests[host] in values:
                    votes[_find_regrouping(values[host], values[guests[host]])] += 1
            groups, edges = max(votes, key=lambda vote: (len(vote[1]), votes[vote]), default=(1, ()))
            for host in alike:
                self._assign(found, host, guests[host], groups, edges)
        for host, guest in guests.items():
            if self._tensors[host.key].size == self._tensors[guest.key].size and host.length == guest.length:
                found.setdefault(host.key, Cut(0))
        self._spread_to_kin(found)

    def _iter_guests(self, ends: dict[_Lines, Array]) -> Iterator[tuple[_Lines, _Lines]]:
        """Yield lines with those of the other side that begin or end most nearly as they do."""
        for alike in group_by(ends, lambda lines: lines.width).values():
            for own, others in permutations(group_by(alike, lambda lines: lines.key[0]).values(), 2):
                other_ends = np.stack([ends[lines] for lines in others], axis=1)
                for start in range(0, len(own), _LINES_AT_ONCE):
                    batch = own[start : start + _LINES_AT_ONCE]
                    own_ends = np.stack([ends[lines] for lines in batch], axis=1)
                    # One that has both ends comes before one that has only one.
                    first, last = np.maximum(0, _MAX_DISTANCE - np.array(list(map(_measure, own_ends, other_ends))))
                    for lines, scores in zip(batch, first + last, strict=True):
                        if scores.any():
                            yield lines, others[scores.argmax()]

    def _may_hold(self, host: _Lines, guest: _Lines) -> bool:
        if host.length != guest.length:
            # A kernel with an axis for its heads has several matrices, which together are the host and no part of it.
            shape = self._tensors[guest.key].shape
            sizes = [prod(shape[depth:]) for depth in range(len(guest.stack_index))]
            is_reshaped = self._tensors[host.key].size in sizes and not list_contents(host.key[1])
            return host.length > guest.length and not is_reshaped
        is_larger = self._tensors[host.key].size > self._tensors[guest.key].size
        return is_larger or bool(list_contents(host.key[1]) or list_contents(guest.key[1]))

    def _assign(self, found: dict[_Key, Cut], host: _Lines, guest: _Lines, groups: int, edges: Shape) -> None:
        """Note the cut of a host, and of the guest if that is fused too."""
        shape, guest_size = self._tensors[host.key].shape, self._tensors[guest.key].size
        (side, name), guest_name = host.key, guest.key[1]
        has_same_name = self._sides[side].names[name] == self._sides[1 - side].names[guest_name]
        if host.length > guest.length:
            # Under one name, it is one tensor of another shape. But GGUF calls a fused gate and up `ffn_up`.
            is_renamed = self._sides[side].partners.get(name) == guest_name and 2 * guest.length != host.length
            if edges and not (has_same_name or is_renamed):
                found[host.key] = host.make_cut(groups, edges)
                if guest.stack_index:
                    found.setdefault(guest.key, guest.make_cut())
        elif edges:
            found[host.key] = host.make_cut(groups, edges)
            found[guest.key] = guest.make_cut(1, tuple(edge * groups for edge in edges))
        elif prod(shape) > guest_size and name != guest_name:
            depths = [depth for depth in range(len(host.stack_index) + 1) if prod(shape[depth:]) == guest_size]
            found.setdefault(host.key, Cut(depths[0]) if depths else host.make_cut())
            if not depths:
                found.setdefault(guest.key, guest.make_cut())

    def _spread_to_kin(self, found: dict[_Key, Cut]) -> None:
        """Take the cuts that were found, and give the tensors that showed nothing the usual one of their kin."""
        self.cuts.update(found)
        for kin in self._kin.values():
            if cuts := Counter(found[key] for key in kin if key in found):
                [(usual, _)] = cuts.most_common(1)
                self.cuts.update({key: usual for key in kin if key not in self.cuts})

    def cut_biases(self, sizes: Sequence[Counter[int]]) -> None:
        """Cut each bias as the weight of its module or, if names show none, as a weight that has its length."""
        by_module: dict[tuple[int, str], Cut] = {}
        by_shape: dict[tuple[int, Shape], Cut] = {}
        for (side, name), cut in self.cuts.items():
            shape = self._tensors[side, name].shape
            if cut.edges and not cut.is_padded:
                by_shape[side, (*shape[: cut.stacked_axes], cut.groups * cut.edges[-1])] = cut
                by_module[side, _find_module(name)] = cut
        for (side, name), tensor in self._tensors.items():
            if (side, name) not in self.cuts and (side, tensor.shape) in by_shape:
                is_alone = sizes[side][tensor.size] > sizes[1 - side][tensor.size] and _find_module(name) == name
                cut = by_module.get((side, _find_module(name)), by_shape[side, tensor.shape] if is_alone else Cut(0))
                if cut.edges and tensor.shape[cut.stacked_axes :] == (cut.groups * cut.edges[-1],):
                    self.cuts[side, name] = cut._replace(axis=0)

    def cut_stacks(self) -> None:
        """Unstack what is left, if the other side has the tensors to fill it. Norms show nothing by their values."""
        spare: list[Counter[int]] = [Counter(), Counter()]
        for key, tensor in self._tensors.items():
            cut = self.cuts.get(key, Cut(0))
            count = prod(tensor.shape[: cut.stacked_axes])
            length = cut.groups * cut.edges[-1] if cut.edges else 1
            for run in np.diff(cut.edges) * cut.groups if cut.edges else [1]:
                spare[key[0]][tensor.size // count // length * int(run)] += count
        # A stack may have the size of the parts of another, so the largest come first, and names overrule sizes.
        for (side, name), tensor in sorted(self._tensors.items(), key=lambda item: -item[1].size):
            is_open = (side, name) not in self.cuts and name not in self._sides[1 - side].tensors
            is_named = bool(_STACK_OF_LAYERS.search(name))
            if is_open and (is_named or spare[side][tensor.size] > spare[1 - side][tensor.size]):
                for depth in range(1, tensor.ndim):
                    count, size = prod(tensor.shape[:depth]), prod(tensor.shape[depth:])
                    room = spare[1 - side][size] - (0 if is_named else spare[side][size])
                    if count > 1 and size > 1 and 2 * room >= count:
                        self.cuts[side, name] = Cut(depth)
                        spare[side].update({size: count, tensor.size: -1})
                        break

    def _read(self, key: str, wanted: list[tuple[_Lines, range]]) -> dict[_Lines, Array]:
        """Return a row with the first values of each wanted line. What cannot be read is left out."""
        units = []
        for lines, indices in wanted:
            tensor = self._tensors[lines.key]
            matrix = [range(min(lines.width, _VALUES_PER_LINE))] * 2
            matrix[lines.axis] = indices
            region = (*(range(index, index + 1) for index in lines.stack_index), *matrix)
            region = (*region, *[range(1)] * tensor.ndim)[: tensor.ndim]
            units.append(WorkUnit(tensor, tensor.name, Selection(region, region_shape(region))))
        values = {}
        for (lines, indices), result in zip(wanted, self._engine.fold(key, ValuesFold(), units), strict=True):
            if isinstance(result, bytes):
                flat = np.frombuffer(result, "<f4")
                values[lines] = flat.reshape(-1, len(indices)).T if lines.axis else flat.reshape(len(indices), -1)
        return values


def _find_module(name: str) -> str:
    return re.sub(r"[./_](weight|bias|kernel|w|b)$", "", name)


def _iter_lines(key: _Key, shape: Shape) -> Iterator[_Lines]:
    """Yield the rows and the columns of a tensor's first and last matrix."""
    while shape[-1:] == (1,):  # A convolution of one pixel is a matrix.
        shape = shape[:-1]
    if len(shape) < 2:
        return
    for stack_index in dict.fromkeys([(0,) * len(shape[:-2]), tuple(length - 1 for length in shape[:-2])]):
        for axis, (length, width) in enumerate([shape[-2:], shape[:-3:-1]]):
            if length > 1 and width >= _MIN_VALUES_PER_LINE:
                yield _Lines(key, stack_index, axis, length, width)


def _take_ends(keys: list[_Key], count: int) -> list[_Key]:
    return keys if len(keys) <= 2 * count else keys[:count] + keys[-count:]


def _spread(hosts: list[_Lines]) -> list[_Lines]:
    """Return a few hosts that lie far apart."""
    return hosts[:: -(-len(hosts) // _HOSTS_PER_SHAPE)]


def _measure(lines: Array, others: Array) -> Array:
    """Return a row for each line with its distance from each other, over its spread. A constant one is near to none."""
    lines, others = lines.astype(np.float64), others.astype(np.float64)
    squares = np.square(lines).sum(axis=1, keepdims=True) + np.square(others).sum(axis=1) - 2 * lines @ others.T
    spreads = lines.var(axis=1, keepdims=True) * lines.shape[1]
    ratios = np.divide(squares, spreads, out=np.full_like(squares, np.inf), where=spreads > 0)
    distances: Array = np.sqrt(np.maximum(0, ratios))
    return distances


def _locate_guests(host: Array, guests: list[tuple[int, Array]]) -> tuple[int, Shape]:
    """Return the groups and the edges of a host's cut. `guests` has the length and the two ends of each candidate."""
    length = len(host)
    guests = [(guest_length, ends) for guest_length, ends in guests if guest_length < length]
    runs = []
    for guest_length, distances in _iter_distances(guests, host):
        first, last = distances.argmin(axis=1).tolist()
        distance = distances.min(axis=1).max()
        # The lines that a guest does not span are those that the other guests have in one group.
        groups, remainder = divmod(length - guest_length, length - (last + 1 - first) or length)
        if distance < _MAX_DISTANCE and groups and not (remainder or length % groups or guest_length % groups):
            runs.append((distance, groups, first, first + guest_length // groups))
    if not runs:
        return 1, ()
    groups = min(runs)[1]
    taken: list[tuple[int, int]] = []
    for _, own_groups, start, stop in sorted(runs):
        is_free = all(stop <= other_start or other_stop <= start for other_start, other_stop in taken)
        if own_groups == groups and stop <= length // groups and is_free:
            taken.append((start, stop))
    return groups, tuple(sorted({0, length // groups}.union(*taken)))


def _iter_distances(guests: list[tuple[int, Array]], host: Array) -> Iterator[tuple[int, Array]]:
    """Yield the length of each guest, and how far its two ends are from each line of the host."""
    for start in range(0, len(guests), _GUESTS_AT_ONCE):
        lengths, ends = zip(*guests[start : start + _GUESTS_AT_ONCE], strict=True)
        yield from zip(lengths, _measure(np.concatenate(ends), host).reshape(len(ends), 2, -1), strict=True)


def _find_regrouping(host: Array, guest: Array) -> tuple[int, Shape]:
    """Return the groups and edges by which a host holds what a guest has end to end: two halves, or Q, K and V."""
    length = len(host)
    probed = np.linspace(0, length - 1, min(length, 256)).astype(int)
    best: tuple[int, Shape] = (1, ())
    as_stored = np.linalg.norm(host[probed] - guest[probed])
    # A right guess leaves only rounding, so it is far better than the order as stored.
    least = min(as_stored / 2, _MAX_DISTANCE * np.linalg.norm(guest[probed]))
    divisors = [number for number in range(1, length + 1) if length % number == 0]
    for groups in divisors[1:]:
        size = length // groups
        positions = np.arange(length).reshape(groups, size)
        for head in [head for head in divisors if size % head == 0 and 2 * head <= size]:
            edges = tuple(sorted({0, size - 2 * head, size - head, size}))
            order = np.concatenate(np.split(positions, edges[1:-1], axis=1), axis=None)
            if (distance := np.linalg.norm(host[order[probed]] - guest[probed])) < least:
                least, best = distance, (groups, edges)
    return best
