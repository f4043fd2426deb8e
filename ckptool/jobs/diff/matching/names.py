"""Splits tensor names into words and numbers, and gives each framework's word for a thing one spelling."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import TypeAlias

from msgspec import Struct

from ckptool import conventions

Tokens: TypeAlias = tuple[str | int, ...]

ANY_NUMBER = "#"
"""This stands for a number in a template."""
PARAMETER_KINDS = ("weight", "bias", "mean", "variance")
"""A layer's tensors end in these words. Keras numbers its `vars` in this order."""

_SUFFIX = re.compile(r"(:0|/\.ATTRIBUTES/VARIABLE_VALUE|[./]value)$")
_SEPARATOR = re.compile(r"[./]")
_TOKEN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]{1,18}|[^\W\dA-Za-z_]+")
_WRAPPERS = conventions.WRAPPERS - {"net", "network", "weights"} | {"", "transformer", "batch_stats"}
"""A `net` may be a layer of the model, whose name helps to pair it. Some frameworks' names begin with the others."""
_SYNONYMS = {
    "layer": "layers block blocks blk h",
    "attention": "attn self_attn self_attention",
    "mlp": "ffn feed_forward",
    "query": "q q_proj wq q_lin to_q query_dense",
    "key": "k k_proj wk k_lin to_k key_dense",
    "value": "v v_proj wv v_lin to_v value_dense",
    "output": "out o_proj out_proj out_lin output_dense",
    "norm": "normalization ln layernorm layer_norm layer_normalization LayerNorm RMSNorm rms_norm",
    "batch norm": "bn batchnorm",
    "attention norm": "input_layernorm pre_attention_norm",
    "mlp norm": "post_attention_layernorm",
    "embedding": "embed embeddings embd emb",
    "token embedding": "wte embed_tokens",
    "position embedding": "wpe embed_positions",
}
_LAST_PART_SYNONYMS = {
    "weight": "kernel gamma scale w embedding embeddings depthwise_kernel",
    "bias": "beta b offset",
    "mean": "running_mean moving_mean",
    "variance": "running_var moving_variance var",
}
_SPELLING = {synonym: word for word, synonyms in _SYNONYMS.items() for synonym in synonyms.split()}
_LAST_PART_SPELLING = {synonym: word for word, synonyms in _LAST_PART_SYNONYMS.items() for synonym in synonyms.split()}


class Name(Struct, frozen=True, gc=False):
    """A tensor's name as words and numbers: `blocks.3.attn.q_proj.kernel` is layer, 3, attention, query, weight."""

    tokens: Tokens
    template: Tokens
    """The tokens with each number replaced, which the same tensor of every layer has in common."""

    @property
    def numbers(self) -> tuple[int, ...]:
        """The numbers among the tokens."""
        return tuple(token for token in self.tokens if isinstance(token, int))

    @property
    def last_word(self) -> str:
        """The last token that is no number, which says what kind of tensor it is."""
        return next((token for token in reversed(self.tokens) if isinstance(token, str)), "")


def parse_names(names: Iterable[str]) -> dict[str, Name]:
    """Return the parsed form of all the names of one checkpoint."""
    parts_of_name = {name: _split_into_parts(name) for name in names}
    all_parts = {part for parts in parts_of_name.values() for part in parts}
    # Keras calls its layers `dense`, `dense_1` and so on.
    first_layers = {part: f"{part}_0" for part in all_parts if f"{part}_1" in all_parts}
    parsed = {}
    for name, parts in parts_of_name.items():
        tokens = tuple(token for part in parts for token in _split_into_tokens(first_layers.get(part, part)))
        parsed[name] = Name(tokens, tuple(ANY_NUMBER if isinstance(token, int) else token for token in tokens))
    return parsed


def strip_wrappers(name: str) -> list[str]:
    """Return the parts of a name, without those at its start that only wrap the model."""
    return _SEPARATOR.split(conventions.strip_wrappers(name, _WRAPPERS))


def measure_similarity(a: Tokens, b: Tokens) -> float:
    """Return the share of their words that two names have in common. Numbers and words like `weight` do not count."""
    words_a, words_b = (
        {token for token in tokens if isinstance(token, str)} - {ANY_NUMBER, *PARAMETER_KINDS} for tokens in (a, b)
    )
    return len(words_a & words_b) / max(1, len(words_a | words_b))


def _split_into_parts(name: str) -> list[str]:
    parts = strip_wrappers(_SUFFIX.sub("", name) or name)
    if len(parts) > 2 and parts[-2] == "vars" and parts[-1] in ("0", "1", "2", "3"):
        # Keras 3 names a layer's tensors by their position, and keeps the layers in a group that is not numbered.
        modules = [part for part in parts[:-2] if part != "layers"]
        return [*modules, PARAMETER_KINDS[int(parts[-1])]]
    if len(parts) > 2 and parts[0] == parts[-2] and not parts[0].isdigit():
        parts = parts[-2:]  # Keras 2 repeats the name of the layer, as in `dense/sequential/dense/kernel`.
    if len(parts) > 1:
        parts[-1] = _LAST_PART_SPELLING.get(parts[-1], parts[-1])
    return parts


@lru_cache(maxsize=4096)
def _split_into_tokens(part: str) -> Tokens:
    stem = part.rstrip("0123456789").rstrip("_")
    if stem in _SPELLING:
        part = f"{_SPELLING[stem]} {part.removeprefix(stem)}"
    tokens: list[str | int] = []
    for token in _TOKEN.findall(part):
        if token.isdecimal():
            tokens.append(int(token))
        else:
            tokens += _SPELLING.get(token.lower(), token.lower()).split()
    return tuple(tokens)
