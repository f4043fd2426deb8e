"""Compares the settings that change what a model computes, as a `config.json` or the keys of a GGUF file give them.

A setting that one side leaves to its model's class is not guessed. It is named as not compared.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptool.assembly.side_files import read_side_file
from ckptool.conventions import CONFIG_NAME, LAYER_KEYS, WIDTH_KEYS, list_sections
from ckptool.errors import CkptoolError, join_abridged, raise_if_system_failed
from ckptool.jobs.diff.row import DiffRow, RowOrFailure, make_row_without_tensor
from ckptool.reader.checkpoint import Checkpoint
from ckptool.text import format_count

NOT_COMPARED = "Settings were not compared"

_FLOAT32_ROUNDING = 1e-6


class _Keys(NamedTuple):
    """Where a setting is kept. The first key that is set counts, and those of GGUF follow the architecture's name."""

    config: tuple[str, ...]
    gguf: tuple[str, ...]
    is_portable: bool = True
    """False if the two formats count it differently, so that it is compared only within one of them."""


_EPSILON_KEYS = (
    "rms_norm_eps",
    "layer_norm_eps",
    "layer_norm_epsilon",
    "norm_eps",
    "norm_epsilon",
    "layernorm_epsilon",
)
_SETTINGS = {
    "num_hidden_layers": _Keys(LAYER_KEYS, ("block_count",)),
    "hidden_size": _Keys(WIDTH_KEYS, ("embedding_length",)),
    "num_attention_heads": _Keys(
        ("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads"), ("attention.head_count",)
    ),
    "num_key_value_heads": _Keys(
        ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv"), ("attention.head_count_kv",)
    ),
    "num_experts_per_tok": _Keys(("num_experts_per_tok",), ("expert_used_count",)),
    "norm_eps": _Keys(_EPSILON_KEYS, ("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon")),
    "rope_theta": _Keys(("rope.rope_theta", "global_rope_theta", "rope_theta", "rotary_emb_base"), ("rope.freq_base",)),
    "rope_local_theta": _Keys(
        ("local_rope.rope_theta", "rope_local_base_freq", "local_rope_theta"), ("rope.freq_base_swa",)
    ),
    "rope_type": _Keys(("rope.rope_type", "rope.type"), ("rope.scaling.type",)),
    "rope_factor": _Keys(("rope.factor",), ("rope.scaling.factor", "rope.scale_linear")),
    "rope_original_length": _Keys(
        ("rope.original_max_position_embeddings",), ("rope.scaling.original_context_length",)
    ),
    "rope_beta_fast": _Keys(("rope.beta_fast",), ("rope.scaling.yarn_beta_fast",)),
    "rope_beta_slow": _Keys(("rope.beta_slow",), ("rope.scaling.yarn_beta_slow",)),
    "rope_long_factor": _Keys(("rope.long_factor",), ("rope_factors_long.weight",)),
    "rope_short_factor": _Keys(("rope.short_factor",), ("rope_factors_short.weight",)),
    "rope_dimensions": _Keys(
        ("rope.partial_rotary_factor", "partial_rotary_factor", "rotary_pct"), ("rope.dimension_count",), False
    ),
    "sliding_window": _Keys(("sliding_window",), ("attention.sliding_window",), False),
    "hidden_act": _Keys(("hidden_activation", "hidden_act", "activation_function"), (), False),
    "attn_logit_softcapping": _Keys(("attn_logit_softcapping",), ("attn_logit_softcapping",)),
    "final_logit_softcapping": _Keys(("final_logit_softcapping",), ("final_logit_softcapping",)),
    "vocab_size": _Keys(("vocab_size",), ("vocab_size",)),
    "eos_token_id": _Keys(("eos_token_id",), ("tokenizer.ggml.eos_token_id",)),
}
_SYNONYMS = {
    "default": "none",
    "mrope": "none",
    "su": "longrope",
    "swish": "silu",
    "gelu_new": "gelu_pytorch_tanh",
    "gelu_fast": "gelu_pytorch_tanh",
}
_ROPE_TYPE_OF_TENSOR = {
    "rope_freqs.weight": "llama3",
    "rope_factors_long.weight": "longrope",
    "rope_factors_short.weight": "longrope",
}
"""The kinds of scaling that GGUF stores as a tensor, with a factor for each frequency."""
_MAX_FREQUENCIES = 4096
_UNROTATED = 1e29
"""A factor above this switches its frequency off."""
_WITHOUT_SHARED_HEADS = ("llama", "gpt2", "gpt_neox", "bert", "bloom", "phi", "t5")
"""The types of model in which each query has its own key and value, unless the config says otherwise."""
_GGUF_ROPE_TYPES = {"dynamic": "none", "proportional": "llama3"}
"""What stands for these in GGUF. Dynamic scaling begins only beyond the trained length."""


class _Value(NamedTuple):
    """One side's value of a setting."""

    value: Any
    """A number, a word, or a list of numbers: one for each layer, or several end tokens."""
    is_stated: bool = True
    """False for a default."""
    equivalents: tuple[Any, ...] = ()
    """What else stands for it in the other format."""


_DEFAULT_ROPE_BASE = _Value(10000.0, is_stated=False)


class _Settings(NamedTuple):
    path: str
    is_gguf: bool
    values: dict[str, _Value]


def compare_settings(a: Checkpoint, b: Checkpoint, *, is_conversion: bool) -> tuple[list[RowOrFailure], list[str]]:
    """Return a row for each setting that differs, and sentences for the verdict.

    The check of a conversion also says what it has left out, and fails on a config that cannot be read.
    """
    try:
        settings_a = _read_settings(a)
        settings_b = _read_settings(b) if settings_a else None
    except CkptoolError as error:
        raise_if_system_failed(error)
        return [make_row_without_tensor(error)] if is_conversion else [], [NOT_COMPARED]
    pairs = list(_pair_values(settings_a, settings_b)) if settings_a and settings_b else []
    is_across_formats = (a.format == "gguf") != (b.format == "gguf")
    differing = [
        DiffRow(name, "setting", None, None, None, None, value_a=value_a.value, value_b=value_b.value)
        for name, value_a, value_b in pairs
        if value_a and value_b and not _agree(name, value_a, value_b, is_across_formats)
    ]
    remarks = [
        f"{row.name} is {format_setting(row.value_a)} in A and {format_setting(row.value_b)} in B" for row in differing
    ]
    one_sided = [name for name, value_a, value_b in pairs if not (value_a and value_b)]
    if is_conversion and len(one_sided) == len(pairs):
        remarks.append(NOT_COMPARED)
    elif is_conversion:
        if not differing:
            remarks.append(f"Same in {format_count(len(pairs) - len(one_sided), 'setting')}")
        if one_sided:
            remarks.append(f"Not compared, since one side does not state it: {', '.join(one_sided)}")
    return [*differing], remarks


def read_setting(checkpoint: Checkpoint, name: str) -> object:
    """Return one setting from the checkpoint's config or GGUF keys, or None if it has none."""
    settings = _read_settings(checkpoint)
    return settings.values[name].value if settings and name in settings.values else None


def format_setting(value: object) -> str:
    """Return a setting's value, or the start of a long list."""
    return f"[{join_abridged([str(item) for item in value], 8)}]" if isinstance(value, list) else str(value)


def _pair_values(a: _Settings, b: _Settings) -> Iterator[tuple[str, _Value | None, _Value | None]]:
    """Yield each setting that either side states. Two files beside one config have none of their own."""
    for name, keys in _SETTINGS.items():
        value_a, value_b = a.values.get(name), b.values.get(name)
        is_stated = any(value and value.is_stated for value in (value_a, value_b))
        if name == "eos_token_id" and a.is_gguf == b.is_gguf:  # It takes GGUF's list of tokens to give a text its id.
            value_a, value_b = (value if value and value.is_stated else None for value in (value_a, value_b))
        if is_stated and a.path != b.path and (keys.is_portable or a.is_gguf == b.is_gguf):
            yield name, value_a, value_b


def _agree(name: str, a: _Value, b: _Value, is_across_formats: bool) -> bool:
    if isinstance(a.value, list) and isinstance(b.value, list) and name != "eos_token_id":
        return len(a.value) == len(b.value) and all(map(_are_equal, a.value, b.value))
    # One number stands for a list that has it, since a layer without attention has 0 heads, and any end token ends.
    options_a, options_b = (
        [*_as_list(side.value), *(side.equivalents if is_across_formats else ())] for side in (a, b)
    )
    if name == "vocab_size" and is_across_formats:
        return a.value == b.value or max(a.value, b.value) in (*a.equivalents, *b.equivalents)
    return any(_are_equal(option_a, option_b) for option_a in options_a for option_b in options_b)


def _are_equal(a: object, b: object) -> bool:
    if isinstance(a, int | float) and isinstance(b, int | float) and float in (type(a), type(b)):
        return math.isclose(a, b, rel_tol=_FLOAT32_ROUNDING)
    return a == b


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _read_settings(checkpoint: Checkpoint) -> _Settings | None:
    catalog = checkpoint.catalog()
    if checkpoint.format == "gguf":
        return _Settings(catalog.shards[0].file.path, True, _read_gguf(checkpoint))
    if not any(catalog.role_of(name) == "weight" for name in catalog.entries):
        return None  # The config beside a file of optimizer state is not about that file.
    config = read_side_file(catalog, CONFIG_NAME)
    return _Settings(config.path, False, _read_config(checkpoint, config.content)) if config.content else None


def _look_up(content: Mapping[str, Any], *, is_gguf: bool) -> dict[str, _Value]:
    """Return the settings of the table that `content` has. Both formats' defaults for rope scaling are filled in."""
    values: dict[str, _Value] = {}
    for name, keys in _SETTINGS.items():
        for key in keys.gguf if is_gguf else keys.config:
            value = content.get(key)
            if name in ("rope_type", "hidden_act"):
                if isinstance(value, str):
                    values.setdefault(name, _Value(_SYNONYMS.get(value, value)))
            elif _is_number(value) or (name != "vocab_size" and _is_list_of_numbers(value)):
                values.setdefault(name, _Value(_shorten(value) if is_gguf else value))
    rope_type = values.setdefault("rope_type", _Value("linear" if "rope_factor" in values else "none", is_stated=False))
    if rope_type.value == "linear" and values.get("rope_factor", _Value(1)).value in (0, 1):
        values["rope_type"] = rope_type._replace(value="none")
    if values["rope_type"].value == "none":
        for name in ("rope_factor", "rope_original_length", "rope_beta_fast", "rope_beta_slow"):
            values.pop(name, None)
    return values


def _is_number(value: object) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < 2**64)


def _is_list_of_numbers(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_number, value))


def _shorten(value: Any) -> Any:
    """Return a float32 without the digits that widening it has added."""
    if isinstance(value, list):
        return [_shorten(item) for item in value]
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _read_gguf(checkpoint: Checkpoint) -> dict[str, _Value]:
    """Return the settings as llama.cpp takes them."""
    metadata = checkpoint.metadata
    prefix = f"{metadata.get('general.architecture')}."
    content = {key.removeprefix(prefix): value for key, value in metadata.items()}
    if "output_norm.bias" in checkpoint and "attention.layer_norm_epsilon" in content:  # RMS norms have no bias.
        content.pop("attention.layer_norm_rms_epsilon", None)
    values = _look_up(content | _read_rope_tensors(checkpoint), is_gguf=True)
    values.setdefault("rope_theta", _DEFAULT_ROPE_BASE)
    if heads := values.get("num_attention_heads"):
        values.setdefault("num_key_value_heads", heads._replace(is_stated=False))
        if heads.value == 0 and any(key.startswith(("ssm.", "wkv.")) for key in content):  # It has no attention.
            del values["num_attention_heads"], values["num_key_value_heads"]
    layers, draft_layers = values.get("num_hidden_layers"), content.get("nextn_predict_layers")
    if layers and _is_number(layers.value) and _is_number(draft_layers):
        values["num_hidden_layers"] = layers._replace(equivalents=(layers.value - draft_layers,))

    tokens = content.get("tokenizer.ggml.tokens")
    tokens = tokens if isinstance(tokens, list) else []
    rows = checkpoint["token_embd.weight"].shape[:1] if "token_embd.weight" in checkpoint else ()
    if tokens and ("vocab_size" not in values or values["vocab_size"].value in rows):
        values["vocab_size"] = _Value(len(tokens))
    if (size := values.get("vocab_size")) and size.value in rows:  # It may be padded, along with the embedding.
        values["vocab_size"] = size._replace(equivalents=rows)
    if (end := values.get("eos_token_id")) and type(end.value) is int and 0 <= end.value < len(tokens):
        values["eos_token_id"] = end._replace(equivalents=(tokens[end.value],))
    return values


def _read_rope_tensors(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the factors that a GGUF file has for each frequency, and the keys that they stand for."""
    content: dict[str, Any] = {}
    for name, rope_type in _ROPE_TYPE_OF_TENSOR.items():
        if name in checkpoint and checkpoint[name].size <= _MAX_FREQUENCIES:
            content |= {name: checkpoint[name][()].ravel().tolist(), "rope.scaling.type": rope_type}
    lowest = content.get("rope_freqs.weight", [])[-2:]
    if len(lowest) == 2 and 1 < lowest[0] == lowest[1] < _UNROTATED:  # The lowest frequencies get the whole factor.
        content["rope.scaling.factor"] = lowest[0]
    return content


def _read_config(checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, _Value]:
    """Return the settings of the model, or of its language model, in the spellings of transformers 4 and 5."""
    section = next(iter(list_sections(config)), config)
    content = {"eos_token_id": config.get("eos_token_id")}
    content |= {key: value for key, value in section.items() if value is not None}
    content |= checkpoint.catalog().config_changes
    rope = next(iter(list_sections(content, ("rope_parameters", "rope_scaling"))), {})
    for prefix, parameters in (
        ("rope", rope.get("full_attention", rope)),
        ("local_rope", rope.get("sliding_attention")),
    ):
        if isinstance(parameters, dict):
            content |= {f"{prefix}.{key}": value for key, value in parameters.items()}
    if content.get("use_sliding_window") is False:
        content.pop("sliding_window", None)
    values = _look_up(content, is_gguf=False)

    if content.get("model_type") == "llama":  # Its first configs are older than these keys.
        values.setdefault("rope_theta", _DEFAULT_ROPE_BASE)
    if (heads := values.get("num_attention_heads")) and content.get("model_type") in _WITHOUT_SHARED_HEADS:
        values.setdefault("num_key_value_heads", heads._replace(is_stated=False))
    if content.get("multi_query") and not content.get("new_decoder_architecture"):
        values["num_key_value_heads"] = _Value(1)
    if content.get("kv_lora_rank") and (shared := values.get("num_key_value_heads")):
        values["num_key_value_heads"] = shared._replace(equivalents=(1,))  # GGUF has latent attention as one head.
    if "rope.alpha" in content:  # HunYuan's converter folds this into the base.
        values.pop("rope_theta", None)
    if equivalent := _GGUF_ROPE_TYPES.get(values["rope_type"].value):
        values["rope_type"] = values["rope_type"]._replace(equivalents=(equivalent,))
    if ends := _list_end_tokens(checkpoint, config):
        end = values.get("eos_token_id", _Value(ends[0], is_stated=False))
        values["eos_token_id"] = end._replace(equivalents=ends)
    return values


def _list_end_tokens(checkpoint: Checkpoint, config: dict[str, Any]) -> tuple[int | str, ...]:
    """Return the ids and the texts of the end tokens among which a converter may choose."""
    generation, *tokenizers = (
        read_side_file(checkpoint.catalog(), name, tolerated=(CkptoolError,)).content
        for name in ("generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
    )
    tokens = [tokenizer.get("eos_token") or tokenizer.get("sep_token") for tokenizer in tokenizers]
    texts = [token.get("content") if isinstance(token, dict) else token for token in tokens]
    ids = [config.get("eos_token_id"), generation.get("eos_token_id"), config.get("eod_token_id")]
    return tuple(end for ends in (*ids, texts) for end in _as_list(ends) if isinstance(end, int | str))
