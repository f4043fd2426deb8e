"""Says which model a checkpoint holds, by its metadata or the config beside it, and warns of layers that it lacks."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from ckptool import notes
from ckptool.assembly.catalog import Catalog
from ckptool.assembly.quantized.step import name_quantization
from ckptool.conventions import ADAPTER_CONFIG_NAME, LANGUAGE_MODEL_KEYS
from ckptool.discovery.file_names import is_model_name
from ckptool.discovery.rank_names import is_rank_name
from ckptool.errors import short_path
from ckptool.jobs.info.results import Adapter, Fields, Model
from ckptool.reader.cache import ReaderCache
from ckptool.reader.checkpoint import Checkpoint

_LORA_DOWN = re.compile(r"(?:^|\.)([^.]+(?:\.\d+)?)\.lora[_.](?:A|down)(?:\.\w+)?\.weight$")
"""The name of the first factor of a LoRA, whose first axis is the rank. Its group is the adapted module."""
_GGUF_BLOCK_DTYPE = re.compile(r"[it]?q\d_\w+|mxfp4|nvfp4")
_MAX_TARGETS = 32
"""Some trainers join a module's whole path into one word. So many different targets would say nothing."""

_LAYER_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_ENCODER_KEYS = ("encoder_layers", "num_encoder_layers")
_DECODER_KEYS = ("decoder_layers", "num_decoder_layers")

_LAYER_NAME = re.compile(r"((?:^|.*?\.)(?:layers?|h|blocks?|transformer_blocks))\.(\d{1,9})\.")
"""The groups are the name of the outermost stack of layers that a tensor is in, and the number of its layer."""
_OTHER_MODALITY = re.compile(r"vision|visual|audio|image|qformer|resampler|projector")
_PART_NAME = re.compile(r"\d[-_]of[-_]\d|(part|shard|layer|stage)[-_]?\d")
_IRREGULAR_STACK_KEY = re.compile(r"(^|_)(loops|cycles|repeats|block_configs|backbone_config)$")
"""Fields with such a key describe layers that are used twice, left empty, or counted by a detector's own rules."""
_MAX_NAMED_LAYERS = 8


def describe_model(
    checkpoint: Checkpoint, weights: list[str], metadata: dict[str, Any], config: Fields
) -> Model | None:
    """Return what is known of the model whose `weights` are named, or None if nothing is."""
    stored = Fields(metadata)
    model = _describe_gguf(stored) or _describe_keras(metadata) or _describe_configured(config)
    if model.architecture is None:
        model.architecture = stored.get_text("modelspec.architecture")
    model.quantization = _name_quantization(checkpoint.catalog(), weights)
    if checkpoint.source.adapter:
        merged = ReaderCache.shared().open_source(checkpoint.source.adapter)
        model.adapter = _describe_adapter(merged, list(merged), Fields(merged.metadata))
    else:
        model.adapter = _describe_adapter(checkpoint, weights, stored)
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


def _name_quantization(catalog: Catalog, weights: list[str]) -> str | None:
    """Return the method of quantization. GGUF names none, so there it is the block dtype with the most bytes."""
    if (method := name_quantization(catalog)) not in (None, "gguf"):
        return method
    nbytes_of_dtype: Counter[str] = Counter()
    for name in weights:
        entry = catalog.entries[name]
        nbytes_of_dtype[entry.dtype] += entry.nbytes or 0
    return next((dtype for dtype, _ in nbytes_of_dtype.most_common() if _GGUF_BLOCK_DTYPE.fullmatch(dtype)), None)


def _describe_adapter(checkpoint: Checkpoint, weights: list[str], stored: Fields) -> Adapter | None:
    """Return the adapter that a checkpoint is or holds. PEFT's settings beside a plain model are not about it."""
    catalog = checkpoint.catalog()
    has_lora = any("lora" in name for name in weights)
    is_adapter = has_lora or os.path.basename(checkpoint.source.shards[0]).startswith("adapter")
    if is_adapter and (config := Fields.of_side_file(catalog, ADAPTER_CONFIG_NAME)):
        return Adapter(
            base=config.get_text("base_model_name_or_path"),
            rank=config.get_count("r"),
            alpha=config.get_number("lora_alpha", "alpha"),
            targets=config.get_names("target_modules"),
        )
    if not has_lora:
        return None
    # kohya's trainer and llama.cpp keep their settings in the file's own metadata.
    adapter = _describe_lora_factors(catalog, weights)
    adapter.base = stored.get_text("ss_sd_model_name", "ss_base_model_version", "general.base_model.0.name")
    adapter.alpha = stored.get_number("ss_network_alpha", "adapter.lora.alpha")
    return None if adapter == Adapter() else adapter


def _describe_lora_factors(catalog: Catalog, weights: list[str]) -> Adapter:
    """Return the rank and the targets that a LoRA's tensors show. There is no rank if theirs differ."""
    ranks: set[int] = set()
    targets = set()
    for name in weights:
        if match := _LORA_DOWN.search(name):
            ranks.update(catalog.entries[name].shape[:1])
            targets.add(match[1])
    return Adapter(
        rank=ranks.pop() if len(ranks) == 1 else None,
        targets=sorted(targets) if 0 < len(targets) <= _MAX_TARGETS else None,
    )


def _count_layers(config: Fields) -> int | None:
    """Return the number of layers of the model, of its language model, or of its encoder if it has a decoder too."""
    for section in (*(config.get_section(key) for key in LANGUAGE_MODEL_KEYS), config, config.get_section("encoder")):
        count = section.get_count(*_ENCODER_KEYS, *_LAYER_KEYS, *_DECODER_KEYS)
        if count is not None:
            return count
    return None


def warn_of_absent_layers(checkpoint: Checkpoint, weights: list[str], config: Fields) -> None:
    """Warn for each stack of layers that lacks one which `config` promises. Names of no known form get no warning."""
    if not config.path or not config or not _should_hold_whole_model(checkpoint):
        return
    stacks: dict[str, set[int]] = defaultdict(set)
    for name in [*weights, *checkpoint.lost]:  # A lost tensor is reported as damage already.
        if match := _LAYER_NAME.match(name):
            stacks[match[1]].add(int(match[2]))
    for part, count in _count_layers_by_stack(config).items():
        candidates = [stack for stack in stacks if _find_encoder_or_decoder(stack) == part or not part]
        candidates = [stack for stack in candidates if not _OTHER_MODALITY.search(stack)] or candidates
        if not candidates:
            continue
        present_counts = {stack: sum(number < count for number in stacks[stack]) for stack in candidates}
        fullest = max(candidates, key=lambda stack: present_counts[stack])
        absent_count = count - present_counts[fullest]
        if absent_count:
            notes.warn(
                f"{short_path(config.path)} promises {count} {f'{part} layers'.lstrip()}, but "
                f"{checkpoint.path} has no {_name_absent_layers(fullest, stacks[fullest], count, absent_count)}"
            )


def _should_hold_whole_model(checkpoint: Checkpoint) -> bool:
    """Return False for one shard or one rank, for a file that is not named as a model, and where damage hides names."""
    source = checkpoint.source
    if checkpoint.listing_error:
        return False
    if source.is_one_file:
        name = os.path.basename(source.name)
        return is_model_name(name) and not is_rank_name(name) and not _PART_NAME.search(name)
    return not source.merged


def _count_layers_by_stack(config: Fields) -> dict[str, int]:
    """Return the number of layers of the `encoder` and of the `decoder`, or under "" that of a model of one stack."""
    for key in LANGUAGE_MODEL_KEYS:
        if config.get_section(key):
            config = config.get_section(key)
            break
    if any(value and _IRREGULAR_STACK_KEY.search(key) for key, value in config.content.items()):
        return {}
    # Where two keys differ, the larger counts the parts of layers.
    layers = min((count for key in _LAYER_KEYS if (count := config.get_count(key))), default=None)
    encoder = config.get_count(*_ENCODER_KEYS) or config.get_section("encoder").get_count(*_LAYER_KEYS)
    decoder = config.get_count(*_DECODER_KEYS) or config.get_section("decoder").get_count(*_DECODER_KEYS, *_LAYER_KEYS)
    if encoder or decoder or config.get_flag("is_encoder_decoder"):
        counts = {"encoder": encoder or layers, "decoder": decoder}
    else:
        counts = {"": layers}
    return {part: count for part, count in counts.items() if count}


def _find_encoder_or_decoder(stack: str) -> str | None:
    """Return `encoder` or `decoder`, whichever comes first in a stack's name, as in `decoder.bert.encoder`."""
    match = re.search(r"(?:^|\.)(encoder|decoder)\.", stack)
    return match[1] if match else None


def _name_absent_layers(stack: str, present: set[int], count: int, absent_count: int) -> str:
    absent = (number for number in range(count) if number not in present)
    numbers = ", ".join(str(number) for number in islice(absent, _MAX_NAMED_LAYERS))
    if absent_count == 1:
        return f"layer {numbers} in {stack}"
    rest = f" and {absent_count - _MAX_NAMED_LAYERS} more" if absent_count > _MAX_NAMED_LAYERS else ""
    return f"layers {numbers}{rest} in {stack}"
