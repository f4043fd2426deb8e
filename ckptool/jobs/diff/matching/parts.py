"""Describes the parts of a fused or stacked tensor, and shows each as a tensor with a name of its own.

`cut_search.py` finds the cuts. The parts are then paired like any other tensor, and `part_order.py` judges their order.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Mapping
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

from msgspec import Struct

from ckptool.assembly.derived import Operand
from ckptool.assembly.views import slice_groups, take_rows
from ckptool.patterns import compile_lazily
from ckptool.reader.tensor import Tensor
from ckptool.reader.views import TensorView
from ckptool.tensors.names import natural_order
from ckptool.tensors.selection import Shape

_FUSED_NAMES = {
    r"qkv|query_key_value|(?<!crossattention\.)c_attn|w_pack|in_proj_(weight|bias)": ("query", "key", "value"),
    r"(?<![a-z])kv(?![a-z]|_[ab])|key_value|c_attn": ("key", "value"),
    r"gate_?up|gating_einsum|input_linear|linear_fc1\.(weight|bias)|(?<![a-z])w13": ("gate", "up"),
    r"up_?gate": ("up", "gate"),
}
"""What a fused tensor's name says that it holds, in order."""
_NUMBER = compile_lazily(r"\.\d+\.")
_IDLE_DIGITS = compile_lazily(r"\d(?<![cw\d]\d)\d*")
"""Digits that mean nothing to `_FUSED_NAMES`, unlike those of `fc1` and `w13`."""
_UNNUMBERED_LAYERS = compile_lazily(r"(?<![^./])(layers?|blocks?|h)(?=[./]\D)")
_LAST_WORD = compile_lazily(r"([./_](weight|bias|kernel|scale))?$")


class Cut(NamedTuple):
    """How a tensor falls into parts: first by each index of its leading axes, then along one other axis."""

    stacked_axes: int
    axis: int = 0
    """The fused axis, counted after the stacked ones."""
    groups: int = 1
    """The fused axis is so many equal groups, and each part has a run in every one. With 1, they lie end to end."""
    edges: Shape = ()
    """Where the runs of one group begin and end. There are none if the tensor is only stacked."""
    is_padded: bool = False
    """Whether the second of two parts only fills up a vocabulary."""


class Part(Struct, gc=False):
    """One part of a tensor. Under `Cut(0)` it is the whole."""

    name: str
    """The name of the whole tensor."""
    cut: Cut = Cut(0)
    stack_index: Shape = ()
    slot: int = 0
    """Which run of the fused axis it takes."""
    tensor: Tensor | None = None
    """The view that shows it."""

    @property
    def is_padding(self) -> bool:
        return self.cut.is_padded and self.slot == 1

    @property
    def index(self) -> str | None:
        """The NumPy index that takes it, if there is one."""
        items = [str(index) for index in self.stack_index]
        if self.cut.edges:
            start, stop = self.cut.edges[self.slot : self.slot + 2]
            if self.cut.groups > 1 and stop - start > 1:
                return None
            run = f"{start}:{stop}" if self.cut.groups == 1 else f"{start}::{self.cut.edges[-1]}"
            items += [":"] * self.cut.axis + [run]
        return ", ".join(items) or None

    def describe(self, side: str) -> str | None:
        """Return in words which part of A's or B's tensor it is, where no index can say so."""
        if self.index or not self.cut.edges:
            return None
        start, stop = self.cut.edges[self.slot : self.slot + 2]
        whole = f"{side}{list(self.stack_index) or ''}"
        lines = "columns" if self.cut.axis else "rows"
        return f"{lines} {start}:{stop} in each of {self.cut.groups} groups of {whole}"


def list_contents(name: str) -> tuple[str, ...]:
    """Return what a name says is fused in its tensor, in order, or nothing."""
    # Names that differ only in their numbers share the answer.
    return _list_contents(_IDLE_DIGITS.sub("0", _NUMBER.sub(".", name).lower()))


@lru_cache(maxsize=4096)
def _list_contents(name: str) -> tuple[str, ...]:
    return next((contents for pattern, contents in _FUSED_NAMES.items() if re.search(pattern, name)), ())


def list_parts(tensors: Mapping[str, Tensor], cuts: Mapping[str, Cut]) -> dict[str, Part]:
    """Return the parts of the tensors that have a cut, by aliases: the names that they might have on their own."""
    parts: dict[str, Part] = {}
    for name in natural_order(cuts):
        for part in _iter_parts(name, tensors[name], cuts[name]):
            alias = _make_alias(part)
            while alias in parts or (alias != name and alias in tensors):
                alias += "'"
            parts[alias] = part
    return parts


def replace_by_parts(tensors: Mapping[str, Tensor], parts: Mapping[str, Part]) -> dict[str, Tensor]:
    """Return the tensors to pair: the parts in place of their wholes, and no padding."""
    cut_names = {part.name for part in parts.values()}
    shown = {name: tensor for name, tensor in tensors.items() if name not in cut_names}
    shown |= {alias: part.tensor for alias, part in parts.items() if part.tensor is not None and not part.is_padding}
    return {name: shown[name] for name in natural_order(shown)}


def drop_unused_cuts(parts: Mapping[str, Part], paired: Container[str]) -> dict[str, Part]:
    """Return the parts of the tensors of which any has a partner. The others are reported whole."""
    used = {part.name for alias, part in parts.items() if alias in paired}
    return {alias: part for alias, part in parts.items() if part.name in used}


def _iter_parts(name: str, tensor: Tensor, cut: Cut) -> Iterator[Part]:
    for stack_index in product(*map(range, tensor.shape[: cut.stacked_axes])):
        for slot in range(max(1, len(cut.edges) - 1)):
            yield Part(name, cut, stack_index, slot, TensorView(partial(_take, cut, stack_index, slot), tensor))


def _make_alias(part: Part) -> str:
    """Return a name such as `layers.3.qkv.partb.weight`, by which pairing can tell the part's layer and module."""
    if part.cut.is_padded:
        return f"{part.name}.padding" if part.is_padding else part.name
    name, words = part.name, [str(index) for index in part.stack_index]
    if words and _UNNUMBERED_LAYERS.search(name):
        name = _UNNUMBERED_LAYERS.sub(rf"\1.{words.pop(0)}", name, count=1)
    if part.cut.edges:
        words.append(f"part{chr(ord('a') + part.slot % 26)}")
    return _LAST_WORD.sub(lambda last: "".join(f".{word}" for word in words) + last[0], name, count=1)


def _take(cut: Cut, stack_index: Shape, slot: int, operand: Operand) -> Operand:
    if not cut.edges:
        return take_rows(operand, stack_index)
    start, stop = cut.edges[slot : slot + 2]
    if cut.axis == 0 and cut.groups == 1:
        return take_rows(operand, stack_index, range(start, stop))
    return slice_groups(take_rows(operand, stack_index), cut.axis, cut.groups, start, stop)
