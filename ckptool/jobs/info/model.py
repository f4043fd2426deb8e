"""Says which model a checkpoint holds, by its metadata or the config beside it."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Any

import msgspec

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.families import find_family
from ckptool.assembly.quantized.step import as_values, name_quantization
from ckptool.conventions import (
    DECODER_LAYER_KEYS,
    ENCODER_LAYER_KEYS,
    LANGUAGE_MODEL_KEYS,
    LAYER_KEYS,
)
from ckptool.jobs.info.adapter import describe_adapter
from ckptool.jobs.info.results import Fields, Model
from ckptool.patterns import compile_lazily
from ckptool.reader.cache import ReaderCache
from ckptool.reader.checkpoint import Checkpoint

_GGUF_BLOCK_DTYPE = compile_lazily(r"[it]?q\d_\w+|mxfp4|nvfp4|fp8_tensor")
_GGUF_FILE_TYPES = {
    2: "q4_0", 3: "q4_1", 7: "q8_0", 8: "q5_0", 9: "q5_1", 10: "q2_k", 11: "q3_k_s", 12: "q3_k_m", 13: "q3_k_l",
    14: "q4_k_s", 15: "q4_k_m", 16: "q5_k_s", 17: "q5_k_m", 18: "q6_k", 19: "iq2_xxs", 20: "iq2_xs", 21: "q2_k_s",
    22: "iq3_xs", 23: "iq3_xxs", 24: "iq1_s", 25: "iq4_nl", 26: "iq3_s", 27: "iq3_m", 28: "iq2_s", 29: "iq2_m",
    30: "iq4_xs", 31: "iq1_m", 36: "tq1_0", 37: "tq2_0", 38: "mxfp4_moe", 39: "nvfp4", 40: "q1_0", 41: "q2_0",
    42: "f8_e4m3",
}  # fmt: skip
"""llama.cpp's quantized values of `general.file_type`. Each names a recipe, which mixes several dtypes."""


def describe_model(
    checkpoint: Checkpoint, weights: list[str], metadata: dict[str, Any], config: Fields
) -> Model | None:
    """Return what is known of the model whose `weights` are named, or None if nothing is."""
    stored = Fields(metadata)
    model = _describe_gguf(stored) or _describe_keras(metadata) or _describe_configured(config)
    if model.architecture is None:
        model.architecture = stored.get_text("modelspec.architecture")
    model.quantization = _name_quantization(checkpoint.catalog(), weights, stored)
    model.family = find_family({name: entry.shape for name, entry in as_values(checkpoint.catalog()).entries.items()})
    if checkpoint.source.adapter:
        merged = ReaderCache.shared().open_source(checkpoint.source.adapter)
        model.adapter = describe_adapter(merged, list(merged), Fields(merged.metadata))
    else:
        model.adapter = describe_adapter(checkpoint, weights, stored)
    return None if model == Model() else model


def _describe_gguf(stored: Fields) -> Model | None:
    architecture = stored.get_text("general.architecture")
    return Model(architecture, layers=stored.get_count(f"{architecture}.block_count")) if architecture else None


def _describe_keras(metadata: dict[str, Any]) -> Model | None:
    """Read the config of a Keras model: an object in Keras 3, and JSON text in the `.h5` files of Keras 2."""
    content = metadata.get("model_config", metadata.get("config"))
    if isinstance(content, str):
        with suppress(ValueError, RecursionError):
            content = msgspec.json.decode(content)
    if not isinstance(content, dict) or not isinstance(content.get("class_name"), str):
        return None
    model = Model(content["class_name"])
    layers = content.get("config")
    if isinstance(layers, dict):  # Before Keras 2.2, the config of a Sequential was the list itself.
        layers = layers.get("layers")
    if isinstance(layers, list):
        model.layers = sum(isinstance(layer, dict) and layer.get("class_name") != "InputLayer" for layer in layers)
    return model


def _describe_configured(config: Fields) -> Model:
    """Read the `config.json` of transformers, timm or diffusers."""
    classes = config.get_names("architectures")
    architecture = classes[0] if classes else config.get_text("architecture", "_class_name", "model_type")
    return Model(architecture, layers=_count_layers(config))


def _name_quantization(catalog: Catalog, weights: list[str], stored: Fields) -> str | None:
    """Return the method of quantization. In GGUF it is the file's type, or else its largest block dtype."""
    if (method := name_quantization(catalog)) not in (None, "gguf"):
        return method
    nbytes_of_dtype: Counter[str] = Counter()
    values = as_values(catalog).entries  # FP8 is quantized only if it has a scale.
    for name in weights:
        entry = values.get(name) or catalog.entries[name]
        nbytes_of_dtype[entry.dtype] += entry.nbytes or 0
    dtypes = [dtype for dtype, _ in nbytes_of_dtype.most_common() if _GGUF_BLOCK_DTYPE.fullmatch(dtype)]
    if not dtypes:  # A file that was dequantized may still have the metadata of its original.
        return None
    return _GGUF_FILE_TYPES.get(stored.get_count("general.file_type") or 0, dtypes[0])


def _count_layers(config: Fields) -> int | None:
    """Return the number of layers of the model, of its language model, or of its encoder if it has a decoder too."""
    for section in (*(config.get_section(key) for key in LANGUAGE_MODEL_KEYS), config, config.get_section("encoder")):
        count = section.get_count(*ENCODER_LAYER_KEYS, *LAYER_KEYS, *DECODER_LAYER_KEYS)
        if count is not None:
            return count
    return None
