"""Pairs the `kv_b_proj` of DeepSeek's latent attention with the two tensors that llama.cpp makes of it.

Each head has its rows of keys and then its rows of values. llama.cpp stacks the heads' values, and their transposed
keys. No search for cuts finds that, but the names and shapes say it all.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ckptool.jobs.diff.matching.match import Match, Matching
from ckptool.jobs.diff.matching.parts import Cut, Part, list_parts
from ckptool.patterns import compile_lazily
from ckptool.reader.tensor import Tensor
from ckptool.tensors.layouts import RESHAPED, Layout

_FUSED = compile_lazily(r"layers\.(\d+)\.\w+\.kv_b_proj\.weight$")


def match_latent_attention(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> Matching:
    """Return the matches and parts of these tensors alone. Either side may be the GGUF file."""
    matching = Matching({}, {}, {}, {}, {})
    for alias, part, name, layout in _iter_parts(a, b):
        matching.parts_a[alias] = part
        matching.matches[alias] = Match(name, layout, None)
    for alias, part, name, layout in _iter_parts(b, a):
        matching.parts_b[alias] = part
        inverse = Layout(layout.kind, layout.reordered_factors, layout.order)
        matching.matches[name] = Match(alias, inverse, None)
    return matching


def _iter_parts(
    original: Mapping[str, Tensor], converted: Mapping[str, Tensor]
) -> Iterator[tuple[str, Part, str, Layout]]:
    """Yield each part of the original with its alias, and the name and layout that it has once converted."""
    for name, fused in original.items():
        if not (name.endswith("kv_b_proj.weight") and (found := _FUSED.search(name))):
            continue
        partners = [f"blk.{found[1]}.attn_{kind}_b.weight" for kind in "kv"]
        shapes = [converted[partner].shape for partner in partners if partner in converted]
        if [len(shape) for shape in shapes] != [3, 3]:
            continue
        (heads, rank, key_rows), value_rows = shapes[0], shapes[1][1]
        rows = key_rows + value_rows
        if fused.size and (fused.shape, shapes[1]) == ((heads * rows, rank), (heads, value_rows, rank)):
            parts = list_parts(original, {name: Cut(0, groups=heads, edges=(0, key_rows, rows))})
            layouts = Layout("permuted", (heads, key_rows, rank), (0, 2, 1)), RESHAPED
            yield from zip(parts, parts.values(), partners, layouts, strict=False)
