"""Repeats on A what a converter does to values on purpose, so that the result can be compared with B.

Each change is made only where B calls for it, so a conversion that has left it out is wrong too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ckptool.assembly.derived import Operand, map_values
from ckptool.assembly.views import slice_axis
from ckptool.jobs.diff.comparison import Comparison
from ckptool.jobs.diff.matching.layout_choice import describe_unknown_order
from ckptool.jobs.diff.pairing import Pair, PairedNames
from ckptool.jobs.diff.row import DiffRow
from ckptool.patterns import compile_lazily
from ckptool.reader.tensor import Tensor
from ckptool.reader.views import TensorView
from ckptool.tensors.dtypes import Array
from ckptool.tensors.layouts import SAME
from ckptool.tensors.selection import parse_index, select_all
from ckptool.text import format_count

_NORMS_AROUND_ZERO = frozenset(
    ("gemma", "gemma2", "gemma3", "gemma-embedding", "nemotron", "qwen3next", "qwen35", "qwen35moe")
)
"""The architectures whose norms multiply by `1 + weight`. llama.cpp stores that sum."""
_NORM = compile_lazily(r"(?<!linear_attn\.)norm\.weight$")
_TOKEN_TABLES = ("token_embd.weight", "output.weight", "output.bias")


def _add_one(values: Array) -> Array:
    return values.astype(np.float32) + 1


def _negate_exponential(values: Array) -> Array:
    decays: Array = -np.exp(values.astype(np.float32))
    return decays


def _take_rows(start: int, stop: int, operand: Operand) -> Operand:
    return slice_axis(operand, 0, start, stop)


def repeat_llama_cpp(names: PairedNames, rows: Sequence[DiffRow]) -> tuple[list[Pair], list[str]]:
    """Return the pairs to compare anew if one side is a GGUF of the other, and remarks for the verdict."""
    is_b_converted = names.b.format == "gguf"
    if is_b_converted == (names.a.format == "gguf"):
        return [], []
    metadata = (names.b if is_b_converted else names.a).metadata
    pairs = []
    changes: Counter[str] = Counter()
    remarks = describe_unknown_order(*((names.a, names.b) if is_b_converted else (names.b, names.a)))
    for row in rows:
        if row.name is None or row.status not in ("same", "changed", "shape") or row.layout == "part":
            continue
        a, b = names.look_up(row.name)
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            continue
        source, converted = (a, b) if is_b_converted else (b, a)
        if row.status == "shape":
            if row.index is None and (start := _find_first_kept_row(source, converted, metadata)) is not None:
                kept = min(len(a), len(b))
                start_a, start_b = (start, 0) if is_b_converted else (0, start)
                a = TensorView(partial(_take_rows, start_a, start_a + kept), a)
                b = TensorView(partial(_take_rows, start_b, start_b + kept), b)
                row.layout = "same"
                pairs.append(Pair(row, Comparison(a, b, SAME, select_all(b.shape))))
                rest = format_count(abs(len(source) - len(converted)), "row")
                end = "first" if start else "last"
                remarks.append(f'The {end} {rest} of "{row.name}", which only one side has, were not compared')
        elif function := _find_function(source, converted, metadata):
            view = TensorView(partial(map_values, function, dtype="float32"), source)
            match = names.find_match(row.name)
            a, b = (view, b) if is_b_converted else (a, view)
            layout = match.layout if match and match.layout else SAME
            pairs.append(Pair(row, Comparison(a, b, layout, b.select(parse_index(row.index or "")))))
            changes["1 + weight" if function is _add_one else "-exp(A_log)"] += 1
    for change, count in changes.items():
        remarks.append(f"Compared {format_count(count, 'tensor')} as {change}, which llama.cpp stores")
    return pairs, remarks


def _find_function(source: Tensor, converted: Tensor, metadata: dict[str, Any]) -> Callable[[Array], Array] | None:
    if source.name.endswith(".A_log") and converted.name.endswith(".ssm_a"):
        return _negate_exponential
    if metadata.get("general.architecture") in _NORMS_AROUND_ZERO and _NORM.search(source.name):
        return _add_one
    return None


def _find_first_kept_row(source: Tensor, converted: Tensor, metadata: dict[str, Any]) -> int | None:
    """Return the row of the source with which a table begins, if llama.cpp cuts or pads it in this way."""
    if not (source.ndim and converted.ndim) or source.shape[1:] != converted.shape[1:]:
        return None
    if converted.name == "position_embd.weight":  # RoBERTa's positions count from after the padding token's id.
        start = len(source) - len(converted)
        return start if start - 1 == metadata.get("tokenizer.ggml.padding_token_id", 1) else None
    is_vocabulary = len(converted) == len(metadata.get("tokenizer.ggml.tokens", ()))
    return 0 if is_vocabulary and converted.name in _TOKEN_TABLES else None
