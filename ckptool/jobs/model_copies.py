"""Finds the second copy of a model that a training checkpoint may hold, such as its moving average (EMA).

A name alone shows nothing, since `avg_head` may be a layer. A copy also has the names and shapes of a model.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from math import prod
from typing import TypeAlias

from ckptool.patterns import compile_lazily
from ckptool.tables.table import Entry

_Weights: TypeAlias = dict[str, Entry]

_COPY_KEY = compile_lazily(
    r"(?<![^./])(?:\w*_)?(?:ema|swa|avg|averaged|shadow|best|current_model_state)(?:_\w*|model|callback)?[./]",
    re.IGNORECASE,
)
"""A copy of the model lies under such a part of a name."""
_EMA_WORDS = {"ema", "emamodel", "emacallback"}
_COPY_WORDS = _EMA_WORDS | {"swa", "swamodel", "avg", "averaged", "shadow", "best", "current", "callback"}
_MODEL_WORDS = {"model", "module", "net", "network", "online", "orig", "mod", "params", "weights", "state", "dict"}
_PART = compile_lazily(r"[^./]*[./]")
_LAYER_NUMBER = compile_lazily(r"[./]\d+[./]")
_TENSORFLOW_AVERAGE = "/ExponentialMovingAverage"
_MIN_EMA_SHARE = 0.1
"""An EMA has at least this share of the values of the other weights. It may leave out those that are frozen."""
_MIN_COPY_SHARE = 0.9
"""A copy under a vaguer name, such as `avg`, has nearly all."""


def find_model_copies(weights: _Weights) -> dict[str, _Weights]:
    """Return each copy of the model, under a glob that matches it."""
    groups: dict[str, _Weights] = defaultdict(dict)
    copies: dict[str, _Weights] = defaultdict(dict)
    for name, entry in weights.items():
        if _TENSORFLOW_AVERAGE in name:
            if name.replace(_TENSORFLOW_AVERAGE, "") in weights:
                copies[f"*{_TENSORFLOW_AVERAGE}"][name] = entry
            continue
        for key in _COPY_KEY.finditer(name):
            if not _LAYER_NUMBER.search(name, 0, key.end()):
                groups[name[: key.end()]][name] = entry
    # Where `ema.` holds the model and `ema.ema_model.` its average, the inner one is the copy.
    for prefix in sorted(groups, key=len, reverse=True):
        taken = {name for copy in copies.values() for name in copy}
        group = {name: entry for name, entry in groups[prefix].items() if name not in taken}
        others = {name: entry for name, entry in weights.items() if name not in taken and name not in group}
        if _is_copy(prefix, group, others):
            copies[f"{prefix}*"] = group
    return dict(copies)


def is_named_as_copy(name: str) -> bool:
    """Return whether a tensor lies under a name such as `ema.` or `avg_head.`."""
    return _TENSORFLOW_AVERAGE in name or _COPY_KEY.search(name) is not None


def count_elements(weights: _Weights) -> int:
    """Return how many values the tensors have together."""
    return sum(prod(entry.shape) for entry in weights.values())


def _is_copy(prefix: str, group: _Weights, others: _Weights) -> bool:
    """Return whether the weights under `prefix` mirror a whole model among `others`."""
    words = _list_words_of_last_part(prefix)
    is_ema = not words.isdisjoint(_EMA_WORDS)
    # An average keeps its decay and its step as single values, which mirror nothing.
    rests = _drop_wrappers(
        {name[len(prefix) :]: entry for name, entry in group.items() if entry.shape not in ((), (1,))}
    )
    share = _MIN_EMA_SHARE if is_ema or "shadow" in words else _MIN_COPY_SHARE
    if not rests or count_elements(rests) < share * count_elements(others):
        return False
    own_words = words - _COPY_WORDS - _MODEL_WORDS
    if all(rest.isdigit() for rest in rests):  # torch_ema and diffusers keep a list, without the names.
        has_originals = _count_shapes(rests) <= _count_shapes(others)
        return has_originals and not own_words and (is_ema or "shadow" in words)
    has_several_layers = len({re.sub(r"[^./]*$", "", rest) for rest in rests}) > 1
    for original in _find_mirrored_prefixes(rests, others):
        original_words = _list_words_of_last_part(original)
        is_model = original_words <= _MODEL_WORDS or has_several_layers
        is_named_for_it = not own_words or (is_ema and own_words == original_words - _MODEL_WORDS)  # As `G_ema` is.
        if is_model and is_named_for_it:
            return True
    return False


def _drop_wrappers(rests: _Weights) -> _Weights:
    """Return the weights without the parts such as `module.` with which all their names begin."""
    while (part := _PART.match(next(iter(rests), ""))) and all(rest.startswith(part[0]) for rest in rests):
        if not _list_words_of_last_part(part[0]) <= _MODEL_WORDS | _COPY_WORDS:
            break
        rests = {rest[part.end() :]: entry for rest, entry in rests.items()}
    return rests


def _find_mirrored_prefixes(rests: _Weights, others: _Weights) -> list[str]:
    """Return the prefixes under which `others` has all these names, with the same shapes.

    Dots do not count, since Stable Diffusion's average drops them from its names.
    """
    shapes = {name.replace(".", ""): entry.shape for name, entry in others.items()}
    wanted = {rest.replace(".", ""): entry.shape for rest, entry in rests.items()}
    example = max(wanted, key=len)
    prefixes: set[str] = set()
    for name in others:
        if name.replace(".", "").endswith(example):
            ends = [0, *(part.end() for part in _PART.finditer(name))]
            prefixes.update(name[:end] for end in ends if name[end:].replace(".", "") == example)
    return [
        prefix
        for prefix in prefixes
        if all(shapes.get(prefix.replace(".", "") + rest) == shape for rest, shape in wanted.items())
    ]


def _list_words_of_last_part(prefix: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", "".join(_PART.findall(prefix)[-1:]).lower()))


def _count_shapes(weights: _Weights) -> Counter[tuple[int, ...]]:
    return Counter(entry.shape for entry in weights.values())
