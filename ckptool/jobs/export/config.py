"""Brings a model's `config.json` into line with the weights that an export writes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from ckptool.conventions import list_sections

Config: TypeAlias = dict[str, Any]

_DTYPE_KEYS = ("dtype", "torch_dtype")
_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")
"""transformers can build a model in these dtypes only."""
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "_pre_quantization_dtype")
_ABSENT = object()


def fit_config(config: Config, *, has_values: bool, dtype: str | None, new_settings: Mapping[str, int]) -> list[str]:
    """Change `config` in place to fit the exported weights, and return a phrase for each change.

    If the output `has_values`, it has no codes for settings of quantization. `new_settings` come from an adapter.
    """
    changes = []
    if has_values:
        changes += _remove_quantization(config)
    if dtype in _MODEL_DTYPES:
        changes += _set_dtype(config, dtype)
    for key, value in new_settings.items():
        if key == "num_labels":
            changes += _set_label_count(config, value)
        else:
            changes += _set_in_language_model(config, key, value)
    if config.pop("transformers_weights", None):  # It names the source's file, which is not the exported one.
        changes.append("transformers_weights is removed")
    return list(dict.fromkeys(changes))


def _iter_sections(config: Config) -> Iterator[Config]:
    """Yield the config, and those of the model's parts within it."""
    yield config
    for key, value in list(config.items()):
        if isinstance(value, dict) and key not in _QUANTIZATION_KEYS:
            yield from _iter_sections(value)


def _remove_quantization(config: Config) -> list[str]:
    changes = []
    for section in _iter_sections(config):
        keys = [key for key in _QUANTIZATION_KEYS if key in section]
        if isinstance(section.get("quantization"), Mapping) and "bits" in section["quantization"]:  # This is MLX's.
            keys.append("quantization")
        for key in keys:
            del section[key]
            changes.append(f"{key} is removed")
    return changes


def _set_dtype(config: Config, dtype: str) -> list[str]:
    changes = []
    if "model_type" in config and not any(key in config for key in _DTYPE_KEYS):
        config["torch_dtype"] = None  # Every version of transformers reads this key.
    for section in _iter_sections(config):
        for key in _DTYPE_KEYS:
            if section.get(key, _ABSENT) in (*_MODEL_DTYPES, None) and section[key] != dtype:
                section[key] = dtype
                changes.append(f"{key} is {dtype}")
    return changes


def _set_in_language_model(config: Config, key: str, value: object) -> list[str]:
    """Set a key at the top and in a multimodal model's section for text, since models differ in where they look."""
    parts = list_sections(config)
    sections = parts if parts and key == "vocab_size" and key not in config else [config, *parts]
    if all(section.get(key) == value for section in sections):
        return []
    for section in sections:
        section[key] = value
    return [f"{key} is {str(value).lower()}"]


def _set_label_count(config: Config, count: int) -> list[str]:
    """Give a classifier as many labels as it has outputs, under the names that transformers gives by default."""
    labels = config.get("id2label")
    if count == (len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)):
        return []
    config.pop("num_labels", None)
    config["id2label"] = {str(number): f"LABEL_{number}" for number in range(count)}
    config["label2id"] = {f"LABEL_{number}": number for number in range(count)}
    return [f"id2label has {count} labels"]
