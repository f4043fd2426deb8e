"""Holds a model's tensors against its config: their shapes, the ends of the model, and its layers.

There is no table of architectures. Each rule rests on a name or a key that means the same in all that have it, which
`fixtures/writers/architectures.py` lets transformers itself confirm.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from ckptool.conventions import DECODER_LAYER_KEYS, ENCODER_LAYER_KEYS, LAYER_KEYS, WIDTH_KEYS, is_embedding, is_head
from ckptool.jobs.fit.misfit import LAYER_NAME, Config, Kind, Misfit, Shapes
from ckptool.jobs.fit.wrappers import unwrap
from ckptool.patterns import compile_lazily
from ckptool.tensors.names import natural_order
from ckptool.tensors.selection import Shape
from ckptool.text import format_count

_Stacks: TypeAlias = dict[str, dict[int, set[str]]]
"""For each stack of layers, the names of the tensors within each of its layers."""
_Counted: TypeAlias = dict[str, int]
"""The stacks whose layers the config counts, each with that count."""

_LOST_HINT = "Fetch or save the model again: a shard may be lost, or the config may be another model's."


def apply_rules(shapes: Shapes, config: Config) -> list[Misfit]:
    """Return the misfits of wrappers, and then those that would remain without the wrappers."""
    misfits, shapes = unwrap(shapes, config)
    stacks: _Stacks = defaultdict(lambda: defaultdict(set))
    ends = {}
    for name, shape in shapes.items():
        if match := LAYER_NAME.match(name):
            stacks[match[1]][int(match[2])].add(match[3])
        else:
            ends[name] = shape
    counted = _find_counted_stacks(stacks, config)
    misfits += _iter_placeholders(shapes)
    if config.has_custom_code:  # Its last layers may be its first ones again, so only a gap is sure.
        with_gaps = {
            stack: count for stack, count in counted.items() if len(stacks[stack]) <= max(stacks[stack]) < count
        }
        return [*misfits, *_iter_absent_layers(stacks, with_gaps)]
    misfits += _iter_absent_layers(stacks, _find_vision_stack(stacks, config) | counted)
    misfits += _iter_flattened(shapes, config)
    misfits += _iter_wrong_sizes(shapes, counted, config)
    misfits += _iter_absent_ends(ends, stacks, counted, config)
    misfits += _iter_absent_from_layers(stacks, counted, config)
    return misfits


def _make_misfit(kind: Kind, names: list[str], cause: str, hint: str) -> Misfit:
    """Return one misfit for all the tensors that have the same fault."""
    others = f" (likewise {format_count(len(names) - 1, 'more tensor')})" if len(names) > 1 else ""
    return Misfit(kind, names[0], cause + others, hint)


# Shapes


class _Size(NamedTuple):
    """An axis whose length the config gives. The fields of plain text are patterns."""

    tensors: str
    """The ends of the weights' names. Those in layers are judged only in the stacks that the config counts."""
    rank: int
    axis: int
    keys: tuple[str, ...]
    other_keys: str
    """The keys that give the length instead in some models, or for some of their parts."""
    voiding_keys: str = ""
    """The keys with which a model computes a length that its config does not state."""


_TOKEN_TABLES = (
    r"(^|\.)(embed_tokens|wte|word_embeddings?|token_embedding|embed_in|shared|tok_embeddings|lm_head|embed_out)"
    r"|^backbone\.embeddings?"
)
_LAYER_NORMS = (
    r"\.\d+\.((input|post_attention)_layernorm|layernorm_before|final_layer_norm|output\.LayerNorm|ln_1|(layer_)?norm1)"
)
_UP_PROJECTIONS = r"\.\d+\.(mlp\.(up|gate)_proj|intermediate\.dense)"
_NUMBERED = compile_lazily(r"\.\d+\.")
_LAYER_WIDTH_KEYS = "((en|de)coder|text|vision|true)_(hidden_size|embed_dim)|embed_dim"
_OTHER_WIDTH_KEYS = r".*(hidden_(size|dim)|emb(ed(ding)?)?_(\w+_)?(size|dim|rank)|d_model|d_embed|width).*"
_PADDING_KEYS = "(pad|make|additional|extra)_vocab.*|num_codebooks|cross_attention_layers"
_SIZES = (
    _Size(_TOKEN_TABLES, 2, 0, ("vocab_size",), ".*(vocab|codebook).*|embedding_size", _PADDING_KEYS),
    _Size(_TOKEN_TABLES, 2, 1, WIDTH_KEYS, _OTHER_WIDTH_KEYS),
    _Size(_LAYER_NORMS, 1, 0, WIDTH_KEYS, _LAYER_WIDTH_KEYS, "depths"),
    _Size(_UP_PROJECTIONS, 2, 0, ("intermediate_size",), ".*(intermediate|ffn|mlp).*", "use_double_wide_mlp"),
    _Size(r"\.\d+\.fc1", 2, 0, ("ffn_dim", "decoder_ffn_dim"), ".*ffn_dim"),
)
_MATRIX = compile_lazily(r"(^|\.)(embed_tokens|wte|word_embeddings|lm_head)\.weight$")


def _iter_placeholders(shapes: Shapes) -> Iterator[Misfit]:
    if names := [name for name, shape in shapes.items() if shape == (0,) and name.endswith(".weight")]:
        cause = "it is an empty placeholder, as DeepSpeed's ZeRO-3 leaves"
        hint = "Export the run's global_step folder, or save with stage3_gather_16bit_weights_on_model_save."
        yield _make_misfit("placeholder", natural_order(names), cause, hint)


def _iter_flattened(shapes: Shapes, config: Config) -> Iterator[Misfit]:
    names = [name for name, shape in shapes.items() if shape and len(shape) == 1 and shape[0] and _MATRIX.search(name)]
    if names and config.find_sizes("vocab_size") and not config.is_quantized:
        cause = "it is flattened to one axis, as FSDP leaves a weight that was not gathered"
        yield _make_misfit("shape", natural_order(names), cause, "Save the model's full state dict.")


def _iter_wrong_sizes(shapes: Shapes, counted: _Counted, config: Config) -> Iterator[Misfit]:
    """Yield a misfit for each length that no key of any section accounts for."""
    weights = {name: shape for name, shape in shapes.items() if shape and 0 not in shape and ".experts." not in name}
    if _OTHER_MODALITY.search(config.architecture.lower()):  # Its head need not predict all that it reads.
        weights.pop("lm_head.weight", None)
    for size in _SIZES:
        key = next((key for key in size.keys if _get_count(config.main, (key,))), None)
        if key is None or config.has_setting(size.voiding_keys):
            continue
        has_name = re.compile(rf"({size.tensors})\.weight$").search
        names_of_length = defaultdict(list)
        for name, shape in weights.items():
            match = has_name(name) if len(shape) == size.rank else None
            if match and (name[: match.start()] in counted or not _NUMBERED.search(name)):
                names_of_length[shape[size.axis]].append(name)
        wrong_lengths = names_of_length.keys() - config.find_sizes("|".join((*size.keys, size.other_keys)))
        if len(wrong_lengths) < len(names_of_length) and (config.is_composite or size.rank == 1):
            continue  # A part's section may leave out its default sizes, and a first norm may have the input's.
        for length in sorted(wrong_lengths):
            names = natural_order(names_of_length[length])
            cause = f'its shape is {list(weights[names[0]])}, but config.json has "{key}": {config.main[key]}'
            hint = f'Use the config that was saved with these weights, or set "{key}" to {length}.'
            yield _make_misfit("shape", names, cause, hint)


# The ends of the model: its embedding, its last norm and its head

_LANGUAGE_CLASS = compile_lazily(r"\w+(ForCausalLM|LMHeadModel|ForConditionalGeneration)")
_TASK_CLASS = compile_lazily(r"\w+For(\w+Classification|QuestionAnswering)")
_TOKEN_CLASS = compile_lazily(r"\w+(For(MaskedLM|CausalLM|CTC)|LMHeadModel)")
_TEXT_MODEL_KEYS = {"max_position_embeddings", "pad_token_id"}
_OTHER_EMBEDDING = compile_lazily("(?i)pos|type|norm|patch|cls|class")
_TASK_HEAD_WORD = compile_lazily(r"(?<!pre_)classif|(?<!lm_)head|score|qa_outputs|logits|(final_layer|^cls)\.w")
_NO_TASK_HEADS = {"pre_classifier", "pooler", "projector", "lm_head", "cls"}
_BERT_OR_WAV2VEC = compile_lazily(r"\.(embeddings\.word_embeddings|feature_projection)\.")
"""The families whose head is more than a tied weight."""
_HEAD_WORD = compile_lazily(r"head|output|logits|proj_out|embed_out")


def _iter_absent_ends(ends: Shapes, stacks: _Stacks, counted: _Counted, config: Config) -> Iterator[Misfit]:
    if not stacks and (count := _get_count(config.main, LAYER_KEYS)) and _are_ends_alone(ends):
        cause = f"config.json promises {format_count(count, 'layer')}, but there is none"
        yield Misfit("layers", None, cause, _LOST_HINT)
    if not stacks and not any(map(is_embedding, ends)):
        return
    if _lacks_embedding(ends, config):
        yield Misfit("missing", None, 'config.json has a "vocab_size", but there is no token embedding', _LOST_HINT)
    for stack in counted:
        if config.find_sizes("vocab_size") and _lacks_last_norm(ends, stack, stacks[stack]):
            yield Misfit("missing", None, f"there is no norm after {stack}", _LOST_HINT)
    if not _lacks_head(ends, stacks, config):
        return
    if not (_LANGUAGE_CLASS.fullmatch(config.architecture) and config.unties_head):
        hint = 'Save the model with its head, or name the base model in "architectures".'
        yield Misfit("head", None, f"config.json names {config.architecture}, but there is no head", hint)
    else:
        cause = f"config.json names {config.architecture} and does not tie its head, but there is none"
        hint = 'If the head was tied in training, set "tie_word_embeddings" to true. If not, a shard may be lost.'
        yield Misfit("head", None, cause, hint)


def _are_ends_alone(ends: Shapes) -> bool:
    """Return whether there is an embedding or a head, and beside them at most the last norm."""
    others = [name for name in ends if not is_embedding(name) and not is_head(name)]
    return len(others) < len(ends) and all(re.search(r"(norm|ln_f)\.(weight|bias)$", name) for name in others)


def _lacks_embedding(ends: Shapes, config: Config) -> bool:
    sizes = config.find_sizes("vocab_size")
    reads_tokens = _LANGUAGE_CLASS.fullmatch(config.architecture) or config.main.keys() >= _TEXT_MODEL_KEYS
    if not sizes or not reads_tokens or _OTHER_MODALITY.search(config.architecture.lower()):
        return False
    if not config.unties_head and any(map(is_head, ends)):  # Either of a tied pair will do.
        return False
    return not any(_may_embed_tokens(name, shape, sizes) for name, shape in ends.items() if not is_head(name))


def _may_embed_tokens(name: str, shape: Shape | None, vocabulary_sizes: set[int]) -> bool:
    if is_embedding(name) or ("embed" in name and not _OTHER_EMBEDDING.search(name)):
        return True
    return shape is None or (len(shape) > 1 and not vocabulary_sizes.isdisjoint(shape))


def _lacks_last_norm(ends: Shapes, stack: str, layers: Mapping[int, set[str]]) -> bool:
    """Return whether layers that normalise their inputs, as Llama's do, have no norm beside them for their output."""
    if not any({"input_layernorm.weight", "post_attention_layernorm.weight"} <= names for names in layers.values()):
        return False
    parent = stack[: stack.rfind(".") + 1]
    siblings = [name for name in ends if name.startswith(parent)]
    return any(map(is_embedding, siblings)) and not any(re.search("(?i)norm|ln_", name) for name in siblings)


def _lacks_head(ends: Shapes, stacks: _Stacks, config: Config) -> bool:
    """Return whether the class has a head of its own, and the tensors are those of its base alone.

    Without the base's prefix, the base model itself was saved, under a config that still names its origin.
    """
    roots = {name.partition(".")[0] for name in (*ends, *stacks)}
    if not roots.isdisjoint(("embed_tokens", "embeddings", "layers", "h", "wte")):
        return False
    if _TASK_CLASS.fullmatch(config.architecture):
        return len(roots - _NO_TASK_HEADS) == 1 and not any(map(_TASK_HEAD_WORD.search, (*ends, *stacks)))
    if _TOKEN_CLASS.fullmatch(config.architecture) and any(map(_BERT_OR_WAV2VEC.search, ends)):
        return len(roots) == 1 and not any(map(_HEAD_WORD.search, ends))
    if not _LANGUAGE_CLASS.fullmatch(config.architecture) or not config.unties_head:
        return False
    sizes = config.find_sizes("vocab_size")
    for name, shape in ends.items():
        if name == "final_logits_bias":  # BART has it whether or not it has a head.
            continue
        if _HEAD_WORD.search(name) or (not is_embedding(name) and shape and shape[0] in sizes):
            return False
    return any(map(is_embedding, ends))


# Layers

_OTHER_MODALITY = compile_lazily(r"vision|visual|audio|speech_|image|qformer|resampler|projector|vqmodel|codec")
_VISION_STACK = compile_lazily(r"(vision_(model|tower)\.encoder\.layers?|visual\.blocks)$")
_IRREGULAR_STACK_KEYS = r"(.*_)?(loops|cycles|repeats|block_configs|backbone_config)"
"""Such keys describe layers that are used twice, left empty, or counted by a detector's own rules."""
_MAX_NAMED_LAYERS = 8

_STAPLE = compile_lazily(
    r"(.*\.)?((q|k|v|o|qkv|in|out|up|down|gate|gate_up)_proj|attn\.(qkv|proj)|query|key|value|query_key_value|dense\w*"
    r"|c_(attn|proj|fc)|fc\d|w\d|[qkvo]|w[io](_\d)?|\w+_lin|lin\d|LayerNorm|(ln_|layer_norm)\d?"
    r"|(input|post_attention)_layernorm|(final|self_attn)_layer_norm|layernorm_(before|after))\.(weight|bias)"
)
"""The tensors that no model leaves out of its first or last layer, as it may a norm, a shortcut or a downsampling."""
_BETWEEN_LAYERS = compile_lazily("sampl|pool|merg|resiz")
_OPTIONAL = compile_lazily(
    r"inv_freq|masked_bias|(attn|attention)\.bias$|num_batches_tracked|_extra_state|_scale$|cross"
)
_NESTED_LAYER = compile_lazily(r"((\w+\.)*(layers?|blocks?)\.)?\d+\.")
_MAX_KINDS_OF_LAYER = 32
"""A stack with more has no pattern to break, and comparing them all would take quadratic time."""
_SHARED_KEY_KEYS = "num_kv_shared_layers|attention_k_eq_v|kv_reuse_group|use_cla"
_KEY_OR_VALUE = compile_lazily(r"\b[kv]_")


def _find_counted_stacks(stacks: _Stacks, config: Config) -> _Counted:
    if config.has_setting(_IRREGULAR_STACK_KEYS):
        return {}
    counted = {}
    for part, count in _count_layers_by_part(config.main).items():
        candidates = [stack for stack in stacks if _find_encoder_or_decoder(stack) == part or not part]
        of_text = [stack for stack in candidates if not _OTHER_MODALITY.search(stack)]
        if of_text or config.main is not config.content:
            candidates = of_text
        present_counts = {stack: sum(number < count for number in stacks[stack]) for stack in candidates}
        if candidates:
            counted[max(candidates, key=present_counts.__getitem__)] = count
    return counted


def _find_vision_stack(stacks: _Stacks, config: Config) -> _Counted:
    count = _get_count(config.content.get("vision_config"), (*LAYER_KEYS, "depth"))
    candidates = [stack for stack in stacks if _VISION_STACK.search(stack)]
    return {candidates[0]: count} if count and len(candidates) == 1 else {}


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
    layers = _get_count(config, LAYER_KEYS)
    encoder = _get_count(config, ENCODER_LAYER_KEYS) or _get_count(config.get("encoder"), LAYER_KEYS)
    decoder_section = config.get("decoder")
    decoder = _get_count(config, DECODER_LAYER_KEYS) or _get_count(decoder_section, DECODER_LAYER_KEYS + LAYER_KEYS)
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


def _iter_absent_from_layers(stacks: _Stacks, counted: _Counted, config: Config) -> Iterator[Misfit]:
    """Yield a misfit for each layer that lacks what all its kin have."""
    if not config.find_sizes("|".join((*WIDTH_KEYS, *LAYER_KEYS))) or config.has_setting(_IRREGULAR_STACK_KEYS):
        return
    shares_keys = config.has_setting(_SHARED_KEY_KEYS)
    is_quantized = config.is_quantized
    for stack, layers in stacks.items():
        # Layers past the count predict further tokens, and are not loaded.
        loaded = {number: names for number, names in layers.items() if stack not in counted or number < counted[stack]}
        kinds = {
            number: frozenset(map(_name_weight_beside, names) if is_quantized else names)
            for number, names in loaded.items()
        }
        # T5's blocks apart, layers that hold layers are stages, which differ in depth.
        is_stage = any(_NESTED_LAYER.match(name) for kind in set(kinds.values()) for name in kind)
        if is_stage and "d_kv" not in config.main:
            continue
        for number, absent in _iter_odd_layers(kinds):
            absent = [name for name in absent if not (shares_keys and _KEY_OR_VALUE.search(name))]
            if absent:
                names = [f"{stack}.{number}.{name}" for name in natural_order(absent)]
                yield _make_misfit("missing", names, "it is absent, but the layers like its own have it", _LOST_HINT)


def _iter_odd_layers(kinds: Mapping[int, frozenset[str]]) -> Iterator[tuple[int, list[str]]]:
    """Yield each layer that alone lacks some tensors of its kin, which are the layers with all of its own and more."""
    counts = Counter(kinds.values())
    if len(counts) > _MAX_KINDS_OF_LAYER:
        return
    for number, kind in sorted(kinds.items()):
        kin = [other for other in counts if kind < other] if counts[kind] == 1 else []
        if not kin:
            continue
        absent = [name for name in frozenset.intersection(*kin) - kind if not _OPTIONAL.search(name)]
        breaks_pattern = sum(counts[other] for other in kin) > 1 and number > 0
        if any(map(_STAPLE.fullmatch, absent)) or (breaks_pattern and not any(map(_BETWEEN_LAYERS.search, absent))):
            yield number, absent


def _name_weight_beside(name: str) -> str:
    """Return the weight of a tensor's module. What else a module holds depends on whether and how it is quantized."""
    module = name.partition(".weight")[0] if ".weight" in name else name.rpartition(".")[0]
    return f"{module}.weight" if module else name
