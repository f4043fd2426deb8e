"""Says how Megatron's tensor parallelism has cut a tensor. No file records the axes, so they go by the names.

The tables have the names of megatron-core, of Transformer Engine and of the legacy models, which its forks share.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from ckptool.patterns import compile_lazily
from ckptool.tensors.selection import Shape

_PARAMETER = compile_lazily(r"(?P<module>.*)\.(?P<kind>weight|bias)(?P<expert>\d*)")
"""Transformer Engine's grouped layers have a `weight0`, a `weight1` and so on for their experts."""
_COLUMN_PARALLEL = compile_lazily(
    r"""(^|\.)(linear_qkv | linear_q | linear_kv | linear_q_proj | linear_(q|kv)_up_proj | eh_proj
      | word_embeddings(_for_head)? | output_layer | final_linear
      | (self_|inter_)?attention\.(query_key_value|query|key_value))$
    """,
    re.VERBOSE,
)
"""The modules whose weight and bias are cut on axis 0. A rank has whole query groups, so QKV needs no reordering."""
_ROW_PARALLEL = compile_lazily(r"(^|\.)(linear_proj|linear_fc2|dense_4h_to_h|(self_|inter_)?attention\.dense)$")
"""The modules whose weight is cut on axis 1. Each rank has all of their bias."""
_NEXT_IN_MLP = {"linear_fc1": "linear_fc2", "dense_h_to_4h": "dense_4h_to_h"}
_UNCUT = compile_lazily(
    r"""(^|\.)((\w*layernorm | (input|post_attention|final|pre_mlp)_norm | [eh]norm | router
      | (position|tokentype)_embeddings)\.(weight|bias) | layer_norm_(weight|bias) | router\.expert_bias)$
    | (^|\d\.)norm\.(weight|bias)$  # That of a layer. The one inside Mamba's mixer is cut.
    """,
    re.VERBOSE,
)


class Cut(NamedTuple):
    """How the tensor-parallel ranks share a tensor."""

    axis: int | None
    """None if each rank has all of it."""
    is_gated: bool = False
    """Whether each rank's part is its share of the gate, and then its share of the up projection."""


def find_cut(
    name: str, shapes: Mapping[str, Shape], *, rule_axis: int | None = None, swiglu: bool | None = None
) -> Cut | None:
    """Return how a tensor is cut, or None if that is not known. `shapes` are those of one rank's parts.

    A user's rule gives only an axis, so a gated weight stays gated under one that agrees. `swiglu` is from `args`.
    """
    known = _find_known_cut(name, shapes, swiglu)
    return known if rule_axis is None or (known and known.axis == rule_axis) else Cut(rule_axis)


def _find_known_cut(name: str, shapes: Mapping[str, Shape], swiglu: bool | None) -> Cut | None:
    ndim = len(shapes[name])
    if _UNCUT.search(name):
        return Cut(None)
    if name.endswith("core_attention.softmax_offset") and ndim == 1:
        return Cut(0)
    match = _PARAMETER.fullmatch(name)
    if not match or ndim != (2 if match["kind"] == "weight" else 1):
        return None
    parent, dot, module = match["module"].rpartition(".")
    if module in _NEXT_IN_MLP:
        # The shapes show any gated activation, also where `args.swiglu` holds for only one of several towers.
        next_shape = shapes.get(f"{parent}{dot}{_NEXT_IN_MLP[module]}.weight{match['expert']}", ())
        rows = shapes[name][0]
        if len(next_shape) == 2 and rows in (next_shape[1], 2 * next_shape[1]):
            return Cut(0, is_gated=rows != next_shape[1])
        return None if swiglu is None or (swiglu and rows % 2) else Cut(0, is_gated=swiglu)
    if module == "output_layer" and not _is_vocabulary(shapes[name][0], shapes):
        return None  # A reward model has a plain layer in the place of its head.
    if _COLUMN_PARALLEL.search(match["module"]):
        return Cut(0)
    if _ROW_PARALLEL.search(match["module"]):
        return Cut(1 if ndim == 2 else None)
    return None


def _is_vocabulary(rows: int, shapes: Mapping[str, Shape]) -> bool:
    embeddings = [shape[:1] for name, shape in shapes.items() if name.endswith("word_embeddings.weight")]
    return (rows,) in embeddings if embeddings else rows > 1
