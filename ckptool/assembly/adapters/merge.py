"""Merges an adapter into a catalog. It reads no values, and raises unless all of the adapter fits."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ckptool.assembly.adapters.contents import (
    AdapterContents,
    LoraConfig,
    LoraLayer,
    PeftStateDict,
    parse_config,
    refuse_other_layouts,
    sort_tensors,
)
from ckptool.assembly.adapters.layers import Orientations, find_parameters, merge_module, merge_parameters
from ckptool.assembly.adapters.model import FLOAT_DTYPES, AdaptedModel, Place, list_config_changes
from ckptool.assembly.adapters.pieces import TokenRowsPiece, make_factor_cache
from ckptool.assembly.catalog import Catalog
from ckptool.assembly.derived import Operand
from ckptool.assembly.side_files import read_side_file
from ckptool.conventions import ADAPTER_CONFIG_NAME, CONFIG_NAME, is_head
from ckptool.errors import CorruptError, UnsupportedError, join_abridged, short_path

_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")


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
    refuse_other_layouts(adapter, has_config=config_file.exists)
    config = parse_config(config_file)
    contents = sort_tensors(adapter, config)
    _require_float_factors(contents, adapter.path)
    model_config_file = read_side_file(base, CONFIG_NAME)
    model = AdaptedModel(base, model_config_file.content, config, contents, strength)

    # PEFT loads the saved tensors first, and then merges module by module, from the embedding to the head.
    _load_saved_tensors(model, contents)
    _load_token_rows(model, contents.token_rows)
    _merge_layers(model, contents.layers, adapter.path)
    model.finish()

    changed = {name for name, entry in model.entries.items() if entry is not base.entries.get(name)}
    notes = [_describe_merge(model, contents, changed, adapter.path), *model.notes]
    notes += _describe_skipped_layers(model, contents.layers)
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


def _describe_merge(model: AdaptedModel, contents: AdapterContents, changed: set[str], adapter_path: str) -> str:
    config = model.config
    method = "DoRA" if config.use_dora else "LoRA"
    if config.use_rslora:
        method = f"rank-stabilized {method}"
    added = sorted(changed - model.base.entries.keys())
    count = len(changed) - len(added)
    settings = f"rank {config.r}, alpha {config.lora_alpha:g}"
    if config.rank_pattern or config.alpha_pattern:
        settings += ", with patterns"
    noun = "tensor" if count == 1 else "tensors"
    note = f"{short_path(adapter_path)}: this {method} adapter ({settings}) is merged into {count} {noun}"
    if added:
        note += f", and adds {join_abridged(added, 4)}"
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
