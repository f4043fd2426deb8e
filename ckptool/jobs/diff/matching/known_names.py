"""Pairs the tensors whose names are known to mean the same, whatever their values."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from ckptool.jobs.diff.matching.names import strip_wrappers
from ckptool.jobs.diff.matching.pairs import Pairs, Side, group_by

_LLAMA_CPP_NAME = re.compile(r"(.*\.)?blk\.\d+\..*|token_embd\.weight")
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_WEIGHT_OR_BIAS = re.compile(r"\.(weight|bias)$")


def pair_equal_names(pairs: Pairs) -> None:
    """Pair the tensors that a plain `diff` pairs."""
    for name in pairs.a.tensors:
        if name in pairs.b.tensors:
            pairs.add(name, name)


def pair_llama_cpp_names(pairs: Pairs) -> None:
    """Pair by the table with which llama.cpp converts models, if either side has names like those of a GGUF file."""
    for name_a, name_b in _iter_llama_cpp_pairs(pairs.a, pairs.b):
        pairs.add(name_a, name_b)
    for name_b, name_a in _iter_llama_cpp_pairs(pairs.b, pairs.a):
        pairs.add(name_a, name_b)


def pair_equivalent_names(pairs: Pairs, *, needs_equal_size: bool) -> None:
    """Pair the names that differ only in their spelling, as `layers.0.weight` and `params/layers_0/kernel` do."""
    if not pairs.has_unpaired_on_both_sides():
        return
    templates_a = group_by(pairs.a.names, lambda name: pairs.a.names[name].template)
    templates_b = group_by(pairs.b.names, lambda name: pairs.b.names[name].template)
    for template, names_a in templates_a.items():
        if template not in templates_b or not any(str(token).isalpha() for token in template):
            continue
        numbered_a = group_by(names_a, lambda name: pairs.a.names[name].numbers)
        numbered_b = group_by(templates_b[template], lambda name: pairs.b.names[name].numbers)
        # One side may lack some layers. But if it counts from 1, or in steps of two, equal numbers mean nothing.
        is_nested = numbered_a.keys() <= numbered_b.keys() or numbered_b.keys() <= numbered_a.keys()
        if not is_nested or min(numbered_a) != min(numbered_b):
            continue
        for numbers, [name_a, *other_names_a] in numbered_a.items():
            candidates = numbered_b.get(numbers, [])
            is_unique = len(candidates) == 1 and not other_names_a
            if is_unique and (not needs_equal_size or pairs.have_equal_size(name_a, candidates[0])):
                pairs.add(name_a, candidates[0])


def _iter_llama_cpp_pairs(source: Side, converted: Side) -> Iterator[tuple[str, str]]:
    """Yield the names of `source` with their names in `converted`.

    The table depends on the architecture in a few places. Those names have several meanings here, and are left out.
    """
    converted_names = set(converted.list_unpaired())
    source_names = source.list_unpaired()
    if not source_names or not any(map(_LLAMA_CPP_NAME.fullmatch, converted_names)):
        return
    table = _load_llama_cpp_table()
    meanings = {name: _translate(name, table) & converted_names for name in source_names}
    claims = Counter(meaning for found in meanings.values() for meaning in found)
    for name, found in meanings.items():
        if len(found) == 1:
            [meaning] = found
            if claims[meaning] == 1:
                yield name, meaning


def _load_llama_cpp_table() -> dict[str, set[str]]:
    """Return llama.cpp's names for each module's name. In both, `{bid}` stands for the number of the layer."""
    from gguf.constants import TENSOR_NAMES
    from gguf.tensor_mapping import TensorNameMap

    table = defaultdict(set)
    for mapping in (TensorNameMap.mappings_cfg, TensorNameMap.block_mappings_cfg):
        for kind, source_names in mapping.items():
            if kind in TENSOR_NAMES:
                for source_name in source_names:
                    table[".".join(strip_wrappers(source_name))].add(TENSOR_NAMES[kind])
    return table


def _translate(name: str, table: dict[str, set[str]]) -> set[str]:
    """Return every name that llama.cpp may give a tensor."""
    name = ".".join(strip_wrappers(name))
    module = _WEIGHT_OR_BIAS.sub("", name)
    layer = _LAYER_NUMBER.search(module)
    templates = table.get(_LAYER_NUMBER.sub("{bid}", module, count=1), set())
    return {template.replace("{bid}", layer[0] if layer else "") + name.removeprefix(module) for template in templates}
