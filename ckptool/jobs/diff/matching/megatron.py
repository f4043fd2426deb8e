"""Finds the mistakes in a conversion from or to Megatron that are the same in every layer.

Pairing by value takes those for a layout. Megatron's names say which layout is meant.
"""

from __future__ import annotations

import numpy as np

from ckptool.errors import skipping_bad_input
from ckptool.jobs.diff.matching.match import Matching
from ckptool.jobs.diff.matching.parts import Part
from ckptool.jobs.diff.settings import read_setting
from ckptool.patterns import compile_lazily
from ckptool.reader.checkpoint import Checkpoint

_GATED = compile_lazily(r"\.linear_fc1\.(weight|bias)$")
_QKV = compile_lazily(r"(model\.)?(language_model\.)?decoder\..*\.self_attention\.linear_qkv\.(weight|bias)")
"""That of the language model. A vision tower has other heads."""
_MLP_NORM = compile_lazily(r"\.(pre_mlp_layernorm\.|linear_fc1\.layer_norm_)")
_ATTENTION_NORM = ".input_layernorm."


def mark_megatron_mistakes(matching: Matching, a: Checkpoint, b: Checkpoint) -> None:
    """Give an odd layout to each pair that is not cut or placed as Megatron's name for it says."""
    parts = (*matching.parts_a.values(), *matching.parts_b.values())
    has_qkv = any(_QKV.fullmatch(part.name) for part in parts)
    query_groups = _read_query_groups(a) or _read_query_groups(b) if has_qkv else None
    for name_a, match in matching.matches.items():
        oddity = (
            _judge_cut(matching.parts_a.get(name_a), query_groups)
            or _judge_cut(matching.parts_b.get(match.name_b), query_groups)
            or _judge_norm(name_a, match.name_b, b)
            or _judge_norm(match.name_b, name_a, a)
        )
        if oddity and not match.odd_layout:
            matching.matches[name_a] = match._replace(odd_layout=oddity)


def _read_query_groups(checkpoint: Checkpoint) -> int | None:
    count = None
    with skipping_bad_input():  # The comparison of the settings reports that.
        count = read_setting(checkpoint, "num_key_value_heads")
        if count is None:
            metadata = checkpoint.metadata
            # Without grouped queries, `num_query_groups` is left at its default of 1.
            is_grouped = metadata.get("args.group_query_attention", True)
            count = metadata.get("args.num_query_groups" if is_grouped else "args.num_attention_heads")
    return count if type(count) is int else None


def _judge_cut(part: Part | None, query_groups: int | None) -> str | None:
    if part is None or not part.cut.edges:
        return None
    groups = part.cut.groups
    if groups > 1 and _GATED.search(part.name):
        return f"out of order: it is cut as {groups} gates and ups in turns, but Megatron has all the gates first"
    if query_groups not in (None, groups) and _QKV.fullmatch(part.name):
        how = "end to end" if groups == 1 else f"in {groups} groups"
        return f"out of order: it is cut {how}, but Megatron has a query, a key and a value in each of {query_groups}"
    return None


def _judge_norm(name: str, partner: str, converted: Checkpoint) -> str | None:
    if _ATTENTION_NORM not in partner or not _MLP_NORM.search(name):
        return None
    expected = partner.replace(_ATTENTION_NORM, ".post_attention_layernorm.")
    with skipping_bad_input():
        # Untrained norms are all alike, so either may have been taken.
        if not np.array_equal(converted[partner].read(), converted[expected].read()):
            return "out of order: one side has it as the norm before the MLP, and the other before the attention"
    return None
