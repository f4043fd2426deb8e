"""Holds a model's tensors against its config: their shapes, the ends of the model, and its layers.

There is no table of architectures. Each rule rests on a name or a key that means the same in all that have it, which
`fixtures/writers/architectures.py` lets transformers itself confirm.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from ckptool.conventions import (
    DECODER_LAYER_KEYS,
    ENCODER_LAYER_KEYS,
    LAYER_KEYS,
    is_embedding,
    is_head,
    is_head_tied,
    list_sections,
)
from ckptool.jobs.fit.misfit import LAYER_NAME, Config, Kind, Misfit, Shapes
from ckptool.jobs.fit.wrappers import unwrap
from ckptool.tensors.names import natural_order
from ckptool.text import format_count

_Stacks: TypeAlias = dict[str, dict[int, set[str]]]
"""For each stack of layers, the names of the tensors within each of its layers."""
_Counted: TypeAlias = dict[str, int]
"""The stacks whose layers the config counts, each with that count."""

_LOST_HINT = "Fetch or save the model again: a shard may be lost, or the config may be another model's."


def find_misfits(shapes: Shapes, config: Mapping[str, Any]) -> list[Misfit]:
    """Return how a whole model's tensors are not what its `config.json` promises. Extra tensors are no misfit.

    The misfits of wrappers come first, and the others are those that would remain without the wrappers.
    """
    settings = Config(config)
    if not settings.is_for_transformers:
        return []
    misfits, shapes = unwrap(shapes, settings)
    stacks: _Stacks = defaultdict(lambda: defaultdict(set))
    ends = {}
    for name, shape in shapes.items():
        if match := LAYER_NAME.match(name):
            stacks[match[1]][int(match[2])].add(match[3])
        else:
            ends[name] = shape
    counted = _find_counted_stacks(stacks, settings)
    misfits += _iter_placeholders(shapes)
    misfits += _iter_absent_layers(stacks, counted)
    if not settings.has_custom_code:
        misfits += _iter_wrong_sizes(shapes, counted, settings)
        misfits += _iter_absent_ends(ends, stacks, counted, settings)
        misfits += _iter_absent_from_layers(stacks, settings)
    return misfits


def _make_misfit(kind: Kind, names: list[str], cause: str, hint: str) -> Misfit:
    """Return one misfit for all the tensors that have the same fault."""
    others = f" (likewise {format_count(len(names) - 1, 'more tensor')})" if len(names) > 1 else ""
    return Misfit(kind, names[0], cause + others, hint)


# Shapes


class _Size(NamedTuple):
    """An axis whose length the config gives. The fields that are text are patterns."""

    tensors: str
    """The ends of the weights' names. Those in layers are judged only in the stacks that the config counts."""
    rank: int
    axis: int
    keys: str
    other_keys: str
    """The keys that give the length instead in some models, or for some of their parts."""
    voiding_keys: str = ""
    """The keys with which a model computes a length that its config does not state."""


_TOKEN_TABLES = r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|shared|tok_embeddings|lm_head|embed_out)"
_LAYER_NORMS = (
    r"\.\d+\.((input|post_attention)_layernorm|layernorm_before|final_layer_norm|output\.LayerNorm|ln_1|(layer_)?norm1)"
)
_UP_PROJECTIONS = r"\.\d+\.(mlp\.(up|gate)_proj|intermediate\.dense)"
_WIDTH_KEYS = "hidden_size|d_model|n_embd|dim"
_OTHER_WIDTH_KEYS = ".*(hidden_(size|dim)|emb(ed(ding)?)?_(\\w+_)?(size|dim)|d_model|d_embed|width).*"
_PADDING_KEYS = "(pad|make|additional|extra)_vocab.*|num_codebooks|cross_attention_layers"
_SIZES = (
    _Size(_TOKEN_TABLES, 2, 0, "vocab_size", ".*(vocab|codebook).*|embedding_size", _PADDING_KEYS),
    _Size(_TOKEN_TABLES, 2, 1, _WIDTH_KEYS, _OTHER_WIDTH_KEYS),
    _Size(_LAYER_NORMS, 1, 0, _WIDTH_KEYS, _OTHER_WIDTH_KEYS, "depths"),
    _Size(_UP_PROJECTIONS, 2, 0, "intermediate_size", ".*(intermediate|ffn|mlp).*", "use_double_wide_mlp"),
)


def _iter_placeholders(shapes: Shapes) -> Iterator[Misfit]:
    if names := [name for name, shape in shapes.items() if shape == (0,) and name.endswith(".weight")]:
        cause = "it is empty, as the placeholders are that DeepSpeed's ZeRO-3 leaves for its ranks' weights"
        hint = "The values are in the run's global_step folder, if it has one: export that with `model=True`."
        yield _make_misfit("placeholder", natural_order(names), cause, hint)


def _iter_wrong_sizes(shapes: Shapes, counted: _Counted, config: Config) -> Iterator[Misfit]:
    """Yield a misfit for each length that no key of any section accounts for."""
    weights = {name: shape for name, shape in shapes.items() if shape and 0 not in shape}
    for size in _SIZES:
        promised = config.find_sizes(size.keys)
        if not promised or config.has_setting(size.voiding_keys):
            continue
        allowed = promised | config.find_sizes(size.other_keys)
        has_name = re.compile(rf"{size.tensors}\.weight$").search
        names_of_length = defaultdict(list)
        for name, shape in weights.items():
            if len(shape) == size.rank and shape[size.axis] not in allowed and (match := has_name(name)):
                if name[: match.start()] in counted or not LAYER_NAME.match(name):
                    names_of_length[shape[size.axis]].append(name)
        for length, names in names_of_length.items():
            names = natural_order(names)
            value, key = min(promised.items(), key=lambda promise: abs(promise[0] - length))
            cause = f'its shape is {list(weights[names[0]])}, but config.json has "{key}": {value}'
            hint = f'Use the config that was saved with these weights, or set "{key}" to {length}.'
            yield _make_misfit("shape", names, cause, hint)


# The ends of the model: its embedding, its last norm and its head

_LANGUAGE_CLASS = re.compile(r"\w+(ForCausalLM|LMHeadModel|ForConditionalGeneration)")
_TASK_CLASS = re.compile(r"\w+For(\w+Classification|QuestionAnswering|CTC|MaskedLM)")
_HEAD_WORD = re.compile(r"head|output|logits|proj_out|embed_out")


def _iter_absent_ends(ends: Shapes, stacks: _Stacks, counted: _Counted, config: Config) -> Iterator[Misfit]:
    if not stacks:
        return
    if _lacks_embedding(ends, config):
        yield Misfit("missing", None, 'config.json has a "vocab_size", but there is no token embedding', _LOST_HINT)
    for stack in counted:
        if config.find_sizes("vocab_size") and _lacks_last_norm(ends, stack, stacks[stack]):
            yield Misfit("missing", None, f"there is no norm after {stack}", _LOST_HINT)
    if not _lacks_head(ends, stacks, config):
        return
    if _TASK_CLASS.fullmatch(config.architecture):
        hint = 'Save the model with its head, or name the base model in "architectures".'
        yield Misfit("head", None, f"config.json names {config.architecture}, but there is no head", hint)
    else:
        cause = f"config.json names {config.architecture} and does not tie its head, but there is none"
        hint = 'If the head was tied in training, set "tie_word_embeddings" to true. If not, a shard may be lost.'
        yield Misfit("head", None, cause, hint)


def _lacks_embedding(ends: Shapes, config: Config) -> bool:
    sizes = config.find_sizes("vocab_size")
    reads_tokens = _LANGUAGE_CLASS.fullmatch(config.architecture) or config.find_sizes("max_position_embeddings")
    if not sizes or not reads_tokens or _OTHER_MODALITY.search(config.architecture.lower()):
        return False
    is_untied = is_head_tied(config.content) is False
    for name, shape in ends.items():
        if is_head(name):
            if not is_untied:  # Either of a tied pair will do.
                return False
        elif is_embedding(name) or shape is None or (len(shape) > 1 and not sizes.keys().isdisjoint(shape)):
            return False
        elif "embed" in name and not re.search("pos|type|norm|patch|cls|class", name, re.IGNORECASE):
            return False
    return True


def _lacks_last_norm(ends: Shapes, stack: str, layers: Mapping[int, set[str]]) -> bool:
    """Return whether layers that normalise their inputs, as Llama's do, have no norm beside them for their output."""
    if not any({"input_layernorm.weight", "post_attention_layernorm.weight"} <= names for names in layers.values()):
        return False
    parent = stack[: stack.rfind(".") + 1]
    return not any(name.startswith(parent) and re.search("norm|ln_", name, re.IGNORECASE) for name in ends)


def _lacks_head(ends: Shapes, stacks: _Stacks, config: Config) -> bool:
    """Return whether the class has a head of its own, and the tensors are those of its base alone.

    Without the base's prefix, the base model itself was saved, under a config that still names its origin.
    """
    roots = {name.partition(".")[0] for name in (*ends, *stacks)}
    is_base = not roots.isdisjoint(("embed_tokens", "embeddings", "layers", "h", "wte"))
    if is_base:
        return False
    if _TASK_CLASS.fullmatch(config.architecture):
        if config.architecture.endswith(("CTC", "MaskedLM")) and roots <= {"model", "encoder"}:
            return False  # The whole head may be a tied weight.
        return len(roots) == 1 and not any(re.search("head|classifier|score|qa_outputs", name) for name in ends)
    if not _LANGUAGE_CLASS.fullmatch(config.architecture) or is_head_tied(config.content) is not False:
        return False
    sizes = config.find_sizes("vocab_size")
    for name, shape in ends.items():
        if _HEAD_WORD.search(name) or (not is_embedding(name) and shape and shape[0] in sizes):
            return False
    return any(map(is_embedding, ends))


# Layers

_OTHER_MODALITY = re.compile(r"vision|visual|audio|image|qformer|resampler|projector")
_IRREGULAR_STACK_KEYS = r"(.*_)?(loops|cycles|repeats|block_configs|backbone_config)"
"""Such keys describe layers that are used twice, left empty, or counted by a detector's own rules."""
_MAX_NAMED_LAYERS = 8

_STAPLE = re.compile(
    r"(.*\.)?((q|k|v|o|qkv|out|up|down|gate|gate_up)_proj|query|key|value|query_key_value|dense\w*|c_(attn|proj|fc)"
    r"|fc\d|w\d|[qkvo]|w[io](_\d)?|\w+_lin|lin\d|(input|post_attention)_layernorm|LayerNorm|ln_\d)\.(weight|bias)"
)
"""The tensors that no model leaves out of its first or last layer, as it may a norm, a shortcut or a downsampling."""
_OPTIONAL = re.compile(r"inv_freq|masked_bias|(attn|attention)\.bias$|num_batches_tracked|_extra_state|_scale$")
_SHARED_KEY_KEYS = "num_kv_shared_layers|attention_k_eq_v|kv_reuse_group|use_cla"
_KEY_OR_VALUE = re.compile(r"\b[kv]_")


def _find_counted_stacks(stacks: _Stacks, config: Config) -> _Counted:
    if config.has_setting(_IRREGULAR_STACK_KEYS):
        return {}
    counted = {}
    for part, count in _count_layers_by_part(config.content).items():
        candidates = [stack for stack in stacks if _find_encoder_or_decoder(stack) == part or not part]
        candidates = [stack for stack in candidates if not _OTHER_MODALITY.search(stack)] or candidates
        present_counts = {stack: sum(number < count for number in stacks[stack]) for stack in candidates}
        if candidates:
            counted[max(candidates, key=present_counts.__getitem__)] = count
    return counted


def _iter_absent_layers(stacks: _Stacks, counted: _Counted) -> Iterator[Misfit]:
    for stack, count in counted.items():
        if absent_count := count - sum(number < count for number in stacks[stack]):
            absent = islice((number for number in range(count) if number not in stacks[stack]), _MAX_NAMED_LAYERS)
            numbers = ("layer " if absent_count == 1 else "layers ") + ", ".join(map(str, absent))
            if absent_count > _MAX_NAMED_LAYERS:
                numbers += f" and {absent_count - _MAX_NAMED_LAYERS:,} more"
            cause = f"config.json promises {format_count(count, 'layer')}, but {stack} has no {numbers}"
            yield Misfit("layers", None, cause, _LOST_HINT)


def _count_layers_by_part(config: Mapping[str, Any]) -> dict[str, int]:
    """Return the number of layers of the `encoder` and of the `decoder`, or under "" that of a model of one stack."""
    config = next(iter(list_sections(config)), config)
    layers = _get_count(config, LAYER_KEYS)
    encoder = _get_count(config, ENCODER_LAYER_KEYS) or _get_count(config.get("encoder"), LAYER_KEYS)
    decoder = _get_count(config, DECODER_LAYER_KEYS) or _get_count(
        config.get("decoder"), DECODER_LAYER_KEYS + LAYER_KEYS
    )
    if encoder or decoder or config.get("is_encoder_decoder"):
        counts = {"encoder": encoder or layers, "decoder": decoder}
    else:
        counts = {"": layers}
    return {part: count for part, count in counts.items() if count}


def _get_count(section: object, keys: tuple[str, ...]) -> int | None:
    """Return the least count under any of `keys`. Where two differ, the larger counts the parts of layers."""
    values = [section.get(key) for key in keys] if isinstance(section, Mapping) else []
    return min((value for value in values if type(value) is int and value > 0), default=None)


def _find_encoder_or_decoder(stack: str) -> str | None:
    """Return `encoder` or `decoder`, whichever comes first in a stack's name, as in `decoder.bert.encoder`."""
    match = re.search(r"(?:^|\.)(encoder|decoder)\.", stack)
    return match[1] if match else None


def _iter_absent_from_layers(stacks: _Stacks, config: Config) -> Iterator[Misfit]:
    """Yield a misfit for each layer that lacks what all its kin have: the layers with all its tensors, and more."""
    if config.has_setting(_IRREGULAR_STACK_KEYS):
        return
    shares_keys = config.has_setting(_SHARED_KEY_KEYS)
    is_quantized = config.is_quantized
    for stack, layers in stacks.items():
        numbers_of_kind = defaultdict(list)
        for number, names in sorted(layers.items()):
            numbers_of_kind[_reduce_to_modules(names) if is_quantized else frozenset(names)].append(number)
        for kind, numbers in numbers_of_kind.items():
            kin = [other for other in numbers_of_kind if kind < other]
            if not kin or len(numbers) > 1:
                continue
            if any(LAYER_NAME.match(name) for name in kind) and not config.model_type.endswith("t5"):
                continue  # These are stages, which differ in their number of layers.
            [number] = numbers
            absent = [name for name in frozenset.intersection(*kin) - kind if not _OPTIONAL.search(name)]
            if shares_keys:
                absent = [name for name in absent if not _KEY_OR_VALUE.search(name)]
            kin_count = sum(len(numbers_of_kind[other]) for other in kin)
            is_inner = min(layers) < number < max(layers) and kin_count > 1
            if absent and (is_inner or any(_STAPLE.fullmatch(name) for name in absent)):
                full_names = [f"{stack}.{number}.{name}" for name in natural_order(absent)]
                yield _make_misfit(
                    "missing", full_names, "it is absent, but the layers like its own have it", _LOST_HINT
                )


def _reduce_to_modules(names: set[str]) -> frozenset[str]:
    """Return a weight for each module, since the tensors in one depend on whether and how it is quantized."""
    return frozenset(
        f"{name.partition('.weight')[0] if '.weight' in name else name.rpartition('.')[0]}.weight" for name in names
    )
