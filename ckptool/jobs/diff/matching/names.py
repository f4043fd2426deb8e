"""Pairs the tensors whose names are known to mean the same, whatever their values.

A `Name` is split into words and numbers, with one spelling for each framework's word for a thing. `Pairs` holds the
tensors of both checkpoints and the pairs found so far, which each step of matching adds to.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from copy import copy
from functools import lru_cache
from typing import TypeAlias, TypeVar

from msgspec import Struct

from ckptool import conventions
from ckptool.patterns import compile_lazily
from ckptool.reader.tensor import Tensor
from ckptool.storage.system import cached_property
from ckptool.tensors.names import group_by

Tokens: TypeAlias = tuple[str | int, ...]

_ANY_NUMBER = "#"
"""What stands for a number in a template."""
PARAMETER_KINDS = ("weight", "bias", "mean", "variance")
"""A layer's tensors end in these words. Keras numbers its `vars` in this order."""

_SUFFIX = compile_lazily(r"(:0|/\.ATTRIBUTES/VARIABLE_VALUE|[./]value)$")
_MAX_DIGITS = 18
_TOKEN = compile_lazily(rf"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]{{1,{_MAX_DIGITS}}}|[^\W\dA-Za-z_]+")
_WRAPPERS = (conventions.WRAPPERS - {"net", "network", "weights"}) | {"", "transformer", "batch_stats"}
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

KeyT = TypeVar("KeyT", bound=Hashable)

_LLAMA_CPP_NAME = compile_lazily(r"blk\.(?<![^.]blk\.)\d+\.")
_LAYER_NUMBER = compile_lazily(r"(?<![^.])\d+(?![^.])")
_WEIGHT_OR_BIAS = compile_lazily(r"\.(weight|bias)$")


class Name(Struct, frozen=True, gc=False):
    """A tensor's name as words and numbers: `blocks.3.attn.q_proj.kernel` is layer, 3, attention, query, weight."""

    tokens: Tokens
    template: Tokens
    """The tokens with each number replaced, which the same tensor of every layer has in common."""
    numbers: tuple[int, ...]
    last_word: str
    """The last token that is no number, which says what kind of tensor it is."""
    is_query_or_key: bool
    """Whether it is that of a query or key projection, whose rows llama.cpp may reorder."""


class Side:
    """The tensors of one checkpoint, by their names after renaming."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self.partners: dict[str, str] = {}
        """For each tensor that is paired, its name on the other side."""

    @cached_property
    def names(self) -> dict[str, Name]:
        """The parsed name of each tensor."""
        return _parse_names(self.tensors)

    def keep_only(self, names: Container[str]) -> Side:
        """Return a side with some of the tensors and no pairs. Names that are parsed already stay so."""
        side = copy(self)
        side.tensors = {name: tensor for name, tensor in self.tensors.items() if name in names}
        side.partners = {}
        return side

    def list_unpaired(self) -> list[str]:
        """Return the names that have no partner yet."""
        return [name for name in self.tensors if name not in self.partners]


class Pairs:
    """Both sides, with a partner for some of their tensors."""

    def __init__(self, a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> None:
        self.a = Side(a)
        self.b = Side(b)

    def keep_only(self, names_a: Container[str], names_b: Container[str]) -> Pairs:
        """Return some tensors of each side, with the pairs among them."""
        kept = copy(self)
        kept.a, kept.b = self.a.keep_only(names_a), self.b.keep_only(names_b)
        for name_a in kept.a.tensors:
            if (name_b := self.a.partners.get(name_a)) is not None and name_b in names_b:
                kept.add(name_a, name_b)
        return kept

    def items(self) -> list[tuple[str, str]]:
        """Return the name in A and the name in B of each pair."""
        return list(self.a.partners.items())

    def add(self, name_a: str, name_b: str) -> None:
        """Pair two tensors, unless one of them is taken."""
        if name_a not in self.a.partners and name_b not in self.b.partners:
            self.a.partners[name_a] = name_b
            self.b.partners[name_b] = name_a

    def remove(self, name_a: str) -> None:
        """Undo the pair that a tensor of A is in."""
        del self.b.partners[self.a.partners.pop(name_a)]

    def has_unpaired_on_both_sides(self) -> bool:
        """Return whether any further pair is possible."""
        return len(self.a.partners) < min(len(self.a.tensors), len(self.b.tensors))

    def have_equal_size(self, name_a: str, name_b: str) -> bool:
        """Return whether two tensors hold equally many values."""
        return self.a.tensors[name_a].size == self.b.tensors[name_b].size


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
    templates_a = group_by(pairs.a.tensors, lambda name: pairs.a.names[name].template)
    templates_b = group_by(pairs.b.tensors, lambda name: pairs.b.names[name].template)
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


def _iter_llama_cpp_pairs(original: Side, converted: Side) -> Iterator[tuple[str, str]]:
    """Yield the names of `original` with their names in `converted`.

    The table depends on the architecture in a few places. Those names have several meanings here, and are paired
    only if other names take all but one of these.
    """
    converted_names = set(converted.list_unpaired())
    original_names = original.list_unpaired()
    is_converted = "token_embd.weight" in converted_names or any(map(_LLAMA_CPP_NAME.search, converted_names))
    if not original_names or not is_converted:
        return
    table = _load_llama_cpp_table()
    meanings = {name: _translate(name, table) & converted_names for name in original_names}
    while True:
        claims = Counter(meaning for found in meanings.values() if len(found) == 1 for meaning in found)
        sure = {name: min(found) for name, found in meanings.items() if len(found) == 1 and claims[min(found)] == 1}
        if not sure:
            return
        yield from sure.items()
        taken = set(sure.values())
        meanings = {name: found - taken for name, found in meanings.items() if name not in sure}


def _load_llama_cpp_table() -> dict[str, set[str]]:
    """Return llama.cpp's names for each module's name. In both, `{bid}` stands for the number of the layer."""
    from gguf.constants import TENSOR_NAMES
    from gguf.tensor_mapping import TensorNameMap

    table = defaultdict(set)
    for mapping in (TensorNameMap.mappings_cfg, TensorNameMap.block_mappings_cfg):
        for kind, original_names in mapping.items():
            if kind in TENSOR_NAMES:
                for original_name in original_names:
                    table[".".join(_split_without_wrappers(original_name))].add(TENSOR_NAMES[kind])
    return table


def _translate(name: str, table: dict[str, set[str]]) -> set[str]:
    """Return every name that llama.cpp may give a tensor."""
    name = ".".join(_split_without_wrappers(name))
    module = _WEIGHT_OR_BIAS.sub("", name)
    layer = _LAYER_NUMBER.search(module)
    templates = table.get(_LAYER_NUMBER.sub("{bid}", module, count=1), set())
    return {template.replace("{bid}", layer[0] if layer else "") + name.removeprefix(module) for template in templates}


def _parse_names(names: Iterable[str]) -> dict[str, Name]:
    """Return the parsed form of all the names of one checkpoint."""
    parts_of_name = {name: _split_into_parts(name) for name in names}
    all_parts = {part for parts in parts_of_name.values() for part in parts}
    # Keras calls its layers `dense`, `dense_1` and so on.
    parsed_parts = {part: _parse_part(f"{part}_0" if f"{part}_1" in all_parts else part) for part in all_parts}
    words_of_template: dict[Tokens, tuple[Tokens, str, bool]] = {}
    parsed = {}
    for name, parts in parts_of_name.items():
        tokens, template, numbers = parsed_parts[parts[0]]
        for part in parts[1:]:
            more_tokens, more_template, more_numbers = parsed_parts[part]
            tokens += more_tokens
            template += more_template
            numbers += more_numbers
        if template not in words_of_template:
            last_word = next((token for token in reversed(tokens) if isinstance(token, str)), "")
            words_of_template[template] = template, last_word, tokens[-2:-1] in (("query",), ("key",))
        template, last_word, is_query_or_key = words_of_template[template]
        parsed[name] = Name(tokens, template, numbers, last_word, is_query_or_key)
    return parsed


def _split_without_wrappers(name: str) -> list[str]:
    """Return the parts of a name, without those at its start that only wrap the model."""
    parts = name.replace("/", ".").split(".")
    while len(parts) > 1 and parts[0] in _WRAPPERS:
        del parts[0]
    return parts


def measure_similarity(a: Tokens, b: Tokens) -> float:
    """Return the share of their words that two names have in common. Numbers and words like `weight` do not count."""
    words_a, words_b = (
        {token for token in tokens if isinstance(token, str)} - {_ANY_NUMBER, *PARAMETER_KINDS} for tokens in (a, b)
    )
    return len(words_a & words_b) / max(1, len(words_a | words_b))


def _split_into_parts(name: str) -> list[str]:
    parts = _split_without_wrappers(_SUFFIX.sub("", name) or name)
    if len(parts) > 2 and parts[-2] == "vars" and parts[-1] in ("0", "1", "2", "3"):
        # Keras 3 names a layer's tensors by their position, and keeps the layers in a group that is not numbered.
        modules = [part for part in parts[:-2] if part != "layers"]
        return [*modules, PARAMETER_KINDS[int(parts[-1])]]
    if len(parts) > 2 and parts[0] == parts[-2] and not parts[0].isdigit():
        parts = parts[-2:]  # Keras 2 repeats the name of the layer, as in `dense/sequential/dense/kernel`.
    if len(parts) > 1:
        parts[-1] = _LAST_PART_SPELLING.get(parts[-1], parts[-1])
    return parts


def _parse_part(part: str) -> tuple[Tokens, Tokens, tuple[int, ...]]:
    """Return the tokens, the template and the numbers of one part of a name. Most differ only in a last number."""
    text = part.rstrip("0123456789")
    if not 0 < len(part) - len(text) <= _MAX_DIGITS:
        return _parse_text(part)
    tokens, template, numbers = _parse_text(text)
    number = (int(part[len(text) :]),)
    return tokens + number, (*template, _ANY_NUMBER), numbers + number


@lru_cache(maxsize=4096)
def _parse_text(part: str) -> tuple[Tokens, Tokens, tuple[int, ...]]:
    stem = part.rstrip("0123456789").rstrip("_")
    if stem in _SPELLING:
        part = f"{_SPELLING[stem]} {part.removeprefix(stem)}"
    tokens: list[str | int] = []
    template = []
    numbers = []
    for token in _TOKEN.findall(part):
        if token.isdecimal():
            numbers.append(int(token))
            tokens.append(numbers[-1])
            template.append(_ANY_NUMBER)
        else:
            words = _SPELLING.get(token.lower(), token.lower()).split()
            tokens += words
            template += words
    return tuple(tokens), tuple(template), tuple(numbers)


def find_mutual_best(scores: Mapping[tuple[KeyT, KeyT], tuple[float, ...]]) -> list[tuple[KeyT, KeyT]]:
    """Return the candidate pairs that score higher than every other pair with either of their members."""
    best_a, best_b = (_find_strictly_best(scores, side) for side in (0, 1))
    return [pair for pair in best_a.values() if pair and best_b[pair[1]] == pair]


def _find_strictly_best(
    scores: Mapping[tuple[KeyT, KeyT], tuple[float, ...]], side: int
) -> dict[KeyT, tuple[KeyT, KeyT] | None]:
    """Return the best pair of each member of one side, or None where two are equally good."""
    best: dict[KeyT, tuple[KeyT, KeyT] | None] = {}
    highest: dict[KeyT, tuple[float, ...]] = {}
    for pair, score in scores.items():
        member = pair[side]
        if member not in highest or score > highest[member]:
            best[member], highest[member] = pair, score
        elif score == highest[member]:
            best[member] = None
    return best
