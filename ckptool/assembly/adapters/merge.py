"""Merges an adapter into a catalog. It reads no values, and raises unless all of the adapter fits."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from ckptool.assembly.adapters.contents import (
    AdapterContents,
    LoraConfig,
    LoraLayer,
    PeftStateDict,
    has_peft_factors,
    parse_config,
    parse_settings,
    sort_tensors,
)
from ckptool.assembly.adapters.layers import Orientations, find_parameters, merge_module, merge_parameters
from ckptool.assembly.adapters.model import FLOAT_DTYPES, AdaptedModel, Place, list_config_changes
from ckptool.assembly.adapters.modules import (
    METADATA_KEY,
    merge_modules,
    name_kinds,
    read_diffusers_scales,
    read_mlx_scale,
    sort_modules,
)
from ckptool.assembly.adapters.pieces import TokenRowsPiece, make_factor_cache
from ckptool.assembly.catalog import Catalog
from ckptool.assembly.derived import Operand
from ckptool.assembly.dialects import split_name
from ckptool.assembly.families import find_family
from ckptool.assembly.side_files import SideFile, read_side_file
from ckptool.conventions import ADAPTER_CONFIG_NAME, CONFIG_NAME, PEFT_PREFIX, is_head
from ckptool.errors import CorruptError, UnsupportedError, UsageError, join_abridged, short_path
from ckptool.patterns import compile_lazily

_DIFFUSERS_PREFIX = compile_lazily(r"(unet|transformer|diffusion_model|text_encoders?(_\d)?)\.|lora_(unet|te\d?)_")
_CONVERTED_PREFIXES = ("diffusion_model.", "lora_unet_", "lora_te")
"""ComfyUI's and kohya's, which PEFT never writes. Some trainers keep PEFT's file name for such an adapter."""
_LAYER_NUMBER = compile_lazily(r"(?<![^.])\d+(?=\.)")


def merge_adapter(base: Catalog, adapter: Catalog, strength: float) -> Catalog:
    """Return the tensors of `base` with which it computes what it does with the adapter beside it."""
    if not base.tables:  # The error of the base's files says more than any misfit would.
        return base
    if damage := adapter.listing_error or next(iter(adapter.lost.values()), None):
        raise damage.for_tensor(None)
    is_own_adapter = base.shards[0].file.path == adapter.shards[0].file.path
    if is_own_adapter and (state_dict := PeftStateDict.find(base)):
        return _merge_state_dict(base, state_dict, strength)
    return _merge(base, adapter, strength)


def _merge_state_dict(whole: Catalog, state_dict: PeftStateDict, strength: float) -> Catalog:
    """Return the checkpoint with a plain model in the place of its PEFT model. Its other tensors stay as they are."""
    if len(state_dict.adapter_names) > 1:
        cause = f"it holds several adapters: {join_abridged(sorted(state_dict.adapter_names))}"
        raise UnsupportedError(cause, path=whole.path, hint="Save one with PEFT's `save_pretrained`, and merge that.")

    def take(stored_names: Mapping[str, str]) -> Catalog:
        entries = {name: whole.entries[stored] for name, stored in stored_names.items()}
        return replace(whole, entries=entries, boxes={})

    merged = _merge(take(state_dict.base), take(state_dict.adapter), strength)
    used = {*state_dict.base.values(), *state_dict.adapter.values()}
    entries = {name: entry for name, entry in whole.entries.items() if name not in used}
    boxes = {name: index for name, index in whole.boxes.items() if name not in used}
    for name, entry in merged.entries.items():
        entries[state_dict.prefix + name] = entry
        stored = state_dict.base.get(name, "")
        if stored in whole.boxes and entry is whole.entries[stored]:
            boxes[state_dict.prefix + name] = whole.boxes[stored]
    unadapted = {state_dict.prefix + name: entry for name, entry in merged.unadapted.items()}
    return replace(merged, entries=entries, boxes=boxes, unadapted=unadapted, problems=whole.problems)


def _merge(base: Catalog, adapter: Catalog, strength: float) -> Catalog:
    config_file = read_side_file(adapter, ADAPTER_CONFIG_NAME)
    model_config_file = read_side_file(base, CONFIG_NAME)
    merge_dialect = _merge_peft if _is_peft(adapter, config_file) else _merge_other_dialect
    model, notes = merge_dialect(base, model_config_file.content, adapter, config_file, strength)
    changed = model.list_changed()
    return replace(
        base,
        entries=model.entries,
        lost=model.lost,
        boxes={name: boxes for name, boxes in base.boxes.items() if name not in changed},
        problems=[*base.problems, *adapter.list_problems()],
        side_files=[*base.side_files, *config_file.files, *model_config_file.files],
        notes=[*base.notes, *dict.fromkeys(notes)],
        config_changes=list_config_changes(model),
        unadapted={
            name: entry
            for name, entry in model.unadapted.items()
            if name in changed and entry is not model.entries[name] and entry.shape == model.entries[name].shape
        },
    )


def _is_peft(adapter: Catalog, config_file: SideFile) -> bool:
    """Return whether an adapter needs PEFT's config. Those of diffusers and LyCORIS may have the same names."""
    names = adapter.entries
    splits = [split for name in names if (split := split_name(name))]
    factored = {module for module, part in splits if part != "alpha"}
    has_alphas = any(part == "alpha" and module in factored for module, part in splits)
    is_of_mlx = "lora_parameters" in config_file.content and not has_peft_factors(adapter)
    if has_alphas or METADATA_KEY in adapter.tables[0].read_metadata() or is_of_mlx:
        return False
    file_name = os.path.basename(adapter.shards[0].file.path)
    is_converted = not config_file.exists and all(name.startswith(_CONVERTED_PREFIXES) for name in names)
    has_peft_file_name = file_name.startswith("adapter_model") and not is_converted
    is_saved_by_peft = has_peft_file_name or any(PEFT_PREFIX in name for name in names)
    if is_saved_by_peft or (not splits and config_file.exists):
        return True
    if not has_peft_factors(adapter):
        return False
    if "peft_type" in config_file.content:
        return True
    is_of_diffusers = file_name.startswith("pytorch_lora_weights") or all(map(_DIFFUSERS_PREFIX.match, names))
    return not (is_of_diffusers or find_family({name: entry.shape for name, entry in names.items()}))


def _merge_other_dialect(
    base: Catalog, model_config: dict[str, Any], adapter: Catalog, config_file: SideFile, strength: float
) -> tuple[AdaptedModel, list[str]]:
    """Return the model with an adapter of kohya, LyCORIS, diffusers, ComfyUI or mlx-lm merged in, and the notes."""
    no_settings = parse_settings({"peft_type": "LORA"}, adapter.path)
    model = AdaptedModel(base, model_config, no_settings, AdapterContents(), strength)
    if config_file.content.get("fine_tune_type") == "full":  # mlx-lm saves the layers that it trained, whole.
        if strength != 1:
            raise UsageError("it holds whole weights, and no update for `adapter_scale=`", path=adapter.path)
        kind = "full"
        for name, entry in adapter.entries.items():
            model.replace_with_saved(name, Operand(name, entry))
    else:
        modules = sort_modules(adapter, base)
        is_mlx = any(module.has("lora_") for module in modules)
        merge_modules(
            model, adapter, modules, read_mlx_scale(config_file) if is_mlx else read_diffusers_scales(adapter)
        )
        kind = name_kinds(modules)
    model.finish()
    return model, [_describe_merge(model, f"{kind} adapter", adapter.path), *model.notes]


def _merge_peft(
    base: Catalog, model_config: dict[str, Any], adapter: Catalog, config_file: SideFile, strength: float
) -> tuple[AdaptedModel, list[str]]:
    """Return the model with a PEFT adapter merged in, and the notes."""
    config = parse_config(config_file)
    contents = sort_tensors(adapter, config)
    _require_float_factors(contents, adapter.path)
    model = AdaptedModel(base, model_config, config, contents, strength)

    # PEFT loads the saved tensors first, and then merges module by module, from the embedding to the head.
    _load_saved_tensors(model, contents)
    _load_token_rows(model, contents.token_rows)
    _merge_layers(model, contents.layers, adapter.path)
    model.finish()

    notes = [_describe_peft_merge(model, contents, adapter.path), *model.notes]
    if strength != 1 and (contents.saved or contents.copies or contents.token_rows):
        notes.append("the tensors that the adapter holds whole are not scaled, as in PEFT")
    return model, notes + _describe_skipped_layers(model, contents.layers)


def _is_head(module: str) -> bool:
    return is_head(f"{module}.weight")


def _require_float_factors(contents: AdapterContents, path: str) -> None:
    tensors: list[Operand | None] = list(contents.token_rows.values())
    for layer in contents.layers:
        tensors += [layer.a, layer.b, layer.bias, layer.magnitudes]
    for tensor in tensors:
        if tensor and tensor.dtype not in FLOAT_DTYPES:
            raise UnsupportedError(f"an adapter of dtype {tensor.dtype} is not merged", path=path, tensor=tensor.name)


def _load_saved_tensors(model: AdaptedModel, contents: AdapterContents) -> None:
    """Put the tensors that the adapter holds whole into the model."""
    for name in sorted(contents.saved, key=is_head):
        # The original of a module that the base lacks, such as a new classifier, is dropped for its trained copy.
        if model.find(name) or name not in contents.copies:
            model.replace_with_saved(name, contents.saved[name])
    for name, saved in contents.copies.items():
        model.replace_module_to_save(name, saved)


def _load_token_rows(model: AdaptedModel, token_rows: Mapping[str, Operand]) -> None:
    """Put in the trained rows. PEFT gives the input embedding's to tied modules too, unless they have other tokens."""
    tokens = {module: tuple(model.config.token_indices_of(module)) for module in token_rows}
    named = [module for module in token_rows if tokens[module]]
    weights = [f"{module}.weight" for module in named]
    have_other_tokens = len({tokens[module] for module in named}) > 1 and model.are_tied(weights)
    is_by_module = isinstance(model.config.trainable_token_indices, dict)
    unties = have_other_tokens or (is_by_module and not any(map(model.is_input_embedding, weights)))
    if not unties and token_rows and model.has_separate_t5_head:
        cause = "whether its trained tokens reach the head of this T5 depends on the release of transformers"
        raise UnsupportedError(cause, path=model.base.path, tensor=weights[0] if weights else None)
    for module in sorted(token_rows, key=_is_head):
        is_repeat = not tokens[module] and model.are_tied([f"{module}.weight", *weights[:1]])
        if not is_repeat:
            _replace_token_rows(model, module, token_rows[module], unties=unties)


def _replace_token_rows(model: AdaptedModel, module: str, rows: Operand, *, unties: bool) -> None:
    model.require_floats(module)
    name = model.require(f"{module}.weight")
    if name is None:
        return
    shape = model.entries[name].shape
    tokens = model.config.token_indices_of(module)
    if len(shape) != 2 or not tokens or rows.shape != (len(tokens), shape[1]):
        reason = f"it has rows of {list(rows.shape)} for {len(tokens)} trainable tokens, and the base is {list(shape)}"
        raise model.misfit_error(name, reason)
    if max(tokens) >= shape[0]:
        raise model.misfit_error(name, f"it trains the token {max(tokens)}, and the base has {shape[0]} rows")
    if unties:
        model.untie(name)
    model.apply_update(Place(name), TokenRowsPiece, [rows], tokens=tokens)


def _merge_layers(model: AdaptedModel, layers: Sequence[LoraLayer], adapter_path: str) -> None:
    orientations = Orientations(model, layers)
    cache = make_factor_cache()
    layers_by_module: dict[str, list[LoraLayer]] = {}
    for layer in sorted(layers, key=lambda layer: _is_head(layer.module)):
        layers_by_module.setdefault(layer.module, []).append(layer)
    for module, own_layers in layers_by_module.items():
        if model.config.target_parameters and (parameters := find_parameters(model, module)):
            merge_parameters(model, own_layers, parameters, cache)
            continue
        layer = own_layers[0]
        merge_module(model, layer, orientations, cache)
        if model.find(f"{module}.weight") in model.entries and not _is_targeted(model.config, own_layers):
            cause = "the adapter's config disagrees: it does not target this module, so PEFT would ignore the tensor"
            raise CorruptError(cause, path=adapter_path, tensor=layer.a.name)


def _is_targeted(config: LoraConfig, layers: Sequence[LoraLayer]) -> bool:
    """Return whether the config accounts for the layers that an adapter has for one module."""
    layer = layers[0]
    if len(layers) > 1:
        return False
    if config.ensure_weight_tying and (layer.is_embedding or _is_head(layer.module)):
        return True
    target = layer.module.removesuffix(".out_proj") if layer.depth else layer.module
    return config.targets_module(target) is not False


def _describe_merge(model: AdaptedModel, adapter: str, adapter_path: str) -> str:
    changed = model.list_changed()
    added = sorted(changed - model.base.entries.keys())
    count = len(changed) - len(added)
    note = f"{short_path(adapter_path)}: this {adapter} is merged into {count} {'tensor' if count == 1 else 'tensors'}"
    if model.strength != 1:
        note += f" at a scale of {model.strength:g}"
    return f"{note}, and adds {join_abridged(added, 4)}" if added else note


def _describe_peft_merge(model: AdaptedModel, contents: AdapterContents, adapter_path: str) -> str:
    config = model.config
    method = "DoRA" if config.use_dora else "LoRA"
    if config.use_rslora:
        method = f"rank-stabilized {method}"
    settings = f"rank {config.r}, alpha {config.lora_alpha:g}"
    if config.rank_pattern or config.alpha_pattern:
        settings += ", with patterns"
    note = _describe_merge(model, f"{method} adapter ({settings})", adapter_path)
    for layer in contents.layers:
        renamed = model.names.renaming.apply(f"{layer.module}.").removesuffix(".")
        if renamed != layer.module and model.names.list_children(layer.module):
            return f'{note}. Its "{layer.module}" is the base\'s "{renamed}"'
    return note


def _describe_skipped_layers(model: AdaptedModel, layers: Sequence[LoraLayer]) -> list[str]:
    """Return a note if the config targets modules in layers for which the adapter has nothing, as PEFT warns."""
    adapted = {layer.module for layer in layers}
    texts_around_number = set()
    for module in adapted:
        if match := _LAYER_NUMBER.search(module):
            texts_around_number.add((module[: match.start()], module[match.end() :]))
    skipped = set()
    for before, after in texts_around_number:
        for number in model.names.list_children(before.removesuffix(".")):
            module = f"{before}{number}{after}"
            if module not in adapted and model.config.targets_module(module) and model.names.find(f"{module}.weight"):
                skipped.add(module)
    if not skipped:
        return []
    names = join_abridged(sorted(skipped), 3)
    return [f"the adapter has no tensors for {names}, which its config targets. It may belong to a smaller model"]
