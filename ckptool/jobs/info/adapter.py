"""Describes an adapter by its tensors, and by the settings that its trainer saved in the file or beside it."""

from __future__ import annotations

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import TypeAlias, TypeVar

from ckptool.assembly.dialects import KIND_OF_PART, split_name
from ckptool.conventions import ADAPTER_CONFIG_NAME
from ckptool.errors import skipping_bad_input
from ckptool.jobs.info.results import Adapter, Fields
from ckptool.patterns import compile_lazily
from ckptool.reader.checkpoint import Checkpoint

_Number = TypeVar("_Number", int, float)
_Modules: TypeAlias = dict[str, dict[str, str]]
"""The names of an adapter's tensors, by the module that they adapt and then by their part in it."""

_PARTS_WITH_RANK = ("down", "lora_a", "hada_w1_b", "lokr_w2_b", "lokr_w1_b")
_ADAPTER_NAME = compile_lazily(r"(?<=\.lora_[AB])\.\w+(?=\.weight$)")
"""A PEFT model's state dict has each adapter's name in those of its factors."""
_TARGET = compile_lazily(r"[^.]+(?:\.\d+)?$")
_MAX_TARGETS = 32
"""Some trainers join a module's whole path into one word. So many different targets would say nothing."""
_MAX_REMOTE_ALPHAS = 16
"""Each is a request, and a LoRA of Stable Diffusion XL has a thousand."""
_MAX_TAGS = 10


def describe_adapter(checkpoint: Checkpoint, weights: list[str], stored: Fields) -> Adapter | None:
    """Return the adapter that a checkpoint is or holds, if any. `stored` is the checkpoint's metadata."""
    modules: _Modules = defaultdict(dict)
    for name in weights:
        if split := split_name(_ADAPTER_NAME.sub("", name)):
            modules[split[0]][split[1]] = name
    kind = _find_kind(modules, len(weights))
    is_named_adapter = os.path.basename(checkpoint.source.shards[0]).startswith("adapter")
    if not (kind or is_named_adapter or any("lora" in name for name in weights)):
        return None  # PEFT's settings beside a plain model are not about it.
    adapter = _describe_tensors(checkpoint, modules) if kind else Adapter()
    adapter.kind = kind
    if by_part := stored.get_json("lora_adapter_metadata"):
        _add_diffusers_settings(adapter, by_part)
    elif not any("alpha" in parts for parts in modules.values()):
        config = Fields.of_side_file(checkpoint.catalog(), ADAPTER_CONFIG_NAME)
        if config.get_section("lora_parameters"):
            _add_mlx_settings(adapter, config)
        elif config:
            _add_peft_settings(adapter, config)
    if adapter == Adapter():
        return None
    # kohya's trainer and llama.cpp keep their settings in the file's own metadata.
    adapter.base = adapter.base or stored.get_text(
        "ss_sd_model_name", "ss_base_model_version", "general.base_model.0.name"
    )
    if adapter.alpha is None and adapter.alpha_range is None:
        adapter.alpha = stored.get_number("ss_network_alpha", "adapter.lora.alpha")
    phrase = stored.get_text("modelspec.trigger_phrase") or ""
    adapter.trigger_words = [word.strip() for word in phrase.split(",") if word.strip()] or None
    adapter.common_tags = _list_common_tags(stored) or None
    return adapter


def _find_kind(modules: _Modules, tensor_count: int) -> str | None:
    """Return the kind of most modules. LyCORIS gives a LoHa or a LoKr some plain LoRA layers too."""
    kinds = Counter(
        next((kind for part, kind in KIND_OF_PART.items() if part in parts), None) for parts in modules.values()
    )
    if factored := [kind.lower() for kind, _ in kinds.most_common() if kind]:
        has_magnitudes = any("magnitudes" in parts or "dora_scale" in parts for parts in modules.values())
        return "dora" if factored[0] == "lora" and has_magnitudes else factored[0]
    # A model may have a tensor of its own that is called `diff`.
    differences = sum(part in ("diff", "diff_b") for parts in modules.values() for part in parts)
    return "diff" if differences == tensor_count else None


def _describe_tensors(checkpoint: Checkpoint, modules: _Modules) -> Adapter:
    """Return the ranks, alphas and targets that the tensors show. A LoKr of two whole factors uses no rank or alpha."""
    entries = checkpoint.catalog().entries
    ranks: list[int] = []
    alpha_names = []
    for parts in modules.values():
        name = next((parts[part] for part in _PARTS_WITH_RANK if part in parts), None)
        if name is not None:
            shape = entries[name].shape
            # mlx-lm's `lora_a` is the transpose of llama.cpp's, and either may have an axis of experts first.
            ranks += sorted(shape[-2:])[:1] if name.endswith(".lora_a") else shape[:1]
            if "alpha" in parts and math.prod(entries[parts["alpha"]].shape) == 1:
                alpha_names.append(parts["alpha"])
    adapted = [module for module, parts in modules.items() if not parts.keys() <= {"alpha", "magnitudes"}]
    targets = {match[0] for module in adapted if (match := _TARGET.search(module.removesuffix(".weight")))}
    is_flattened = any(module.startswith(("lora_", "lycoris_")) for module in modules)
    adapter = Adapter(targets=sorted(targets) if len(targets) <= _MAX_TARGETS and not is_flattened else None)
    adapter.rank, adapter.rank_range = _summarize(ranks)
    adapter.alpha, adapter.alpha_range = _summarize(_read_alphas(checkpoint, alpha_names))
    return adapter


def _read_alphas(checkpoint: Checkpoint, names: Collection[str]) -> list[float]:
    """Return all of them or none, since some would give a false range."""
    if len(names) <= _MAX_REMOTE_ALPHAS or not checkpoint.store.is_remote:
        with suppress(TypeError, ValueError), skipping_bad_input():
            return [float(checkpoint[name][...].item()) for name in names]
    return []


def _summarize(numbers: Iterable[_Number | None]) -> tuple[_Number | None, tuple[_Number, _Number] | None]:
    """Return the number that they all are, or else the least and the greatest."""
    known = sorted({number for number in numbers if number is not None and math.isfinite(number)})
    if len(known) > 1:
        return None, (known[0], known[-1])
    return (known[0] if known else None), None


def _add_peft_settings(adapter: Adapter, config: Fields) -> None:
    """Take PEFT's `r` and `lora_alpha` as the rank and alpha, although its patterns may give some modules others."""
    method = (config.get_text("peft_type") or "lora").lower()
    if method != "lora":
        adapter.kind = method
    adapter.base = config.get_text("base_model_name_or_path")
    adapter.rank = config.get_count("r") or adapter.rank
    adapter.alpha = config.get_number("lora_alpha", "alpha")
    patterns = config.get_section("alpha_pattern")
    _, adapter.alpha_range = _summarize([adapter.alpha, *map(patterns.get_number, patterns.content)])
    adapter.targets = config.get_names("target_modules") or adapter.targets


def _add_diffusers_settings(adapter: Adapter, settings: Fields) -> None:
    """Read PEFT's settings, which have each part's name before them, as in `unet.lora_alpha`."""
    alphas = []
    for key in settings.content:
        if key.rpartition(".")[2] == "lora_alpha":
            alphas.append(settings.get_number(key))
        elif key.rpartition(".")[2] == "alpha_pattern":
            patterns = settings.get_section(key)
            alphas += map(patterns.get_number, patterns.content)
    if alphas:
        adapter.alpha, adapter.alpha_range = _summarize(alphas)


def _add_mlx_settings(adapter: Adapter, config: Fields) -> None:
    """mlx-lm records the scale, which is alpha divided by the rank."""
    if adapter.kind is None:  # A full fine-tune has an adapter's file name, and settings that it has not used.
        return
    adapter.base = config.get_text("model")
    scale = config.get_section("lora_parameters").get_number("scale")
    if scale is not None and adapter.rank is not None:
        adapter.alpha = scale * adapter.rank


def _list_common_tags(stored: Fields) -> list[str]:
    """Return the tags that at least half the images of a training folder have, by kohya's counts, the commonest first.

    A folder without counts gives its name, as in `10_sks dog`, which kohya takes for the caption where there is none.
    """
    folders = stored.get_json("ss_dataset_dirs")
    tags_of_folder = stored.get_json("ss_tag_frequency")
    regularization = stored.get_json("ss_reg_dataset_dirs")
    totals: Counter[str] = Counter()
    for folder in {**folders.content, **tags_of_folder.content}:
        if folder in regularization.content and folder not in folders.content:
            continue
        tags = tags_of_folder.get_section(folder)
        counts: Counter[str] = Counter()
        for tag in tags.content:  # Early versions count a tag twice, with and without a space before it.
            counts[tag.strip()] += tags.get_count(tag) or 0
        images = folders.get_section(folder).get_count("img_count") or max(counts.values(), default=1)
        if not counts and (match := re.fullmatch(r"\d+_(.+)", folder)):
            counts[match[1]] = images
        least = max(images / 2, min(len(counts), 2))  # Captions that are sentences have many tags, once each.
        totals.update({tag: count for tag, count in counts.items() if tag and count >= least})
    return [tag for tag, _ in totals.most_common(_MAX_TAGS)]
