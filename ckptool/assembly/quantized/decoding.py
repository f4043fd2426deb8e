"""Replaces the stored codes and scales of each quantized weight with one tensor of values, or with why it has none.

No value is computed here. The weight's scheme, which is a module such as `gptq.py` that `registry.py` lists, describes
the computation, and its piece does it when a block is read (`assembly/derived.py`).
"""

from __future__ import annotations

import os
from math import prod

from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.derived import Operand
from ckptool.assembly.quantized import mlx
from ckptool.assembly.quantized.config import QuantizationConfig, read_config
from ckptool.assembly.quantized.groups import (
    Group,
    find_candidates,
    find_groups,
    find_scheme,
    find_stray_codes,
    guess_method,
)
from ckptool.assembly.quantized.registry import is_unknown_method
from ckptool.assembly.quantized.scheme import STORED_VIEW_HINT, Layer
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError, join_abridged
from ckptool.formats.shards import ShardName
from ckptool.patterns import compile_lazily
from ckptool.tables.pieces import get_subclass
from ckptool.tables.table import Entry, Piece

_ACTIVATION_SCALE = compile_lazily(
    r"(input|output)_(scale|zero_point|global_scale)|input_scale_ub|activation_scale|act_scale|scale_input|qscale_act"
)
_CACHE_SCALE = compile_lazily(r"(q|k|v|kv|prob)_(scale|zero_point)")
_COMFYUI_MARKER = "scaled_fp8"


def decode_model(catalog: Catalog) -> Catalog:
    """Return the catalog of a model's values.

    A weight that is sound but cannot be decoded is an entry with an `UnsupportedError`. A damaged one is lost, since
    even its shape may be unknown.
    """
    candidates = find_candidates(catalog)
    if not (candidates or any(name.endswith("weight") for name in catalog.entries)):
        return catalog  # The settings beside a file of data or of counters are not about that file.
    config = read_config(catalog)
    groups = find_groups(catalog, candidates, config)
    method = config.method or (guess_method(catalog, groups) if groups else None)
    is_incomplete = _lacks_other_shards(catalog)
    if is_incomplete:  # Scales whose codes are in another shard are shown as stored.
        groups = [group for group in groups if group.codes]
    groups += find_stray_codes(catalog, groups, method if is_incomplete else config.method)
    side_files = [*catalog.side_files, *config.files]
    if not (groups and method):
        return replace(catalog, side_files=side_files)

    used: dict[str, str | None] = dict.fromkeys(_find_activation_scales(catalog, groups))
    used |= {name: group.name for group in groups for name in group.stored_names.values()}
    entries = {name: entry for name, entry in catalog.entries.items() if name not in used}
    damaged: dict[str, CkptoolError] = {}
    # Some schemes read a descriptor of each weight, which a remote store does for many at once.
    outcomes = catalog.shards[0].file.store.map(lambda group: _decode_group(catalog, group, config), groups)
    for group, outcome in zip(groups, outcomes, strict=True):
        if isinstance(outcome, MissingError) and is_incomplete and outcome.tensor == group.name:
            outcome = UnsupportedError(outcome.cause, hint="Another shard may hold the rest, so name their folder.")
        if isinstance(outcome, Entry):
            entries[group.name] = outcome
        elif isinstance(outcome, UnsupportedError):
            entries[group.name] = _refuse(_describe_codes(catalog, group, method), outcome, catalog.path)
        else:
            damaged[group.name] = outcome
    if method == "mlx":
        entries = mlx.unstack_experts(entries, config.model_type)
    return replace(
        catalog,
        entries=entries,
        lost={name: error for name, error in catalog.lost.items() if name not in used} | damaged,
        boxes={name: index for name, index in catalog.boxes.items() if name not in used},
        problems=[*catalog.problems, *(error for name, error in damaged.items() if error.tensor == name)],
        quantization=method,
        stored_parts=used,
        side_files=side_files,
    )


def _lacks_other_shards(catalog: Catalog) -> bool:
    """Return whether only some of a model's shards were named, so that a weight may rightly lack some of its parts."""
    name = ShardName.parse(os.path.basename(catalog.shards[0].file.path))
    return name is not None and len(catalog.shards) < name.total and not catalog.lost


def _decode_group(catalog: Catalog, group: Group, config: QuantizationConfig) -> Entry | CkptoolError:
    """Return the entry of a group's weight, or the reason why there is none."""
    for name in group.stored_names.values():
        if name in catalog.lost:
            return catalog.lost[name]
    if config.error:
        return UnsupportedError(
            f"quantized weights cannot be decoded without this file: {config.error.cause}", path=config.error.path
        )
    if group.error:
        return group.error
    if is_unknown_method(config.method):
        return UnsupportedError(f'the quantization method "{config.method}" is not supported')
    parts = {part: Operand(name, catalog.entries[name]) for part, name in group.stored_names.items()}
    layer = Layer(group.name, parts, config)
    unknown_setting = None
    try:
        if group.codes is None:
            raise MissingError(f'its codes are missing: there is only "{next(iter(group.stored_names.values()))}"')
        for operand in parts.values():
            if not operand.entry.pieces and (damage := operand.damage()):
                raise damage
        scheme = find_scheme(catalog, group, config.method)
        if scheme is None or group.is_stray or group.is_cast:
            raise _explain_unknown_layout(group, parts[group.codes], config.method)
        unknown_setting = config.find_unknown(scheme.name, scheme.settings)
        weight = scheme.decode(layer)
    except (CorruptError, MissingError, UnsupportedError) as error:
        if unknown_setting:  # It may be why the parts do not fit.
            return unknown_setting
        if isinstance(error, MissingError) and catalog.listing_error:  # The absent part was likely in that shard.
            return catalog.listing_error
        error = error.for_tensor(group.name)
        error.path = error.path or catalog.path
        return error
    entry = replace(
        weight.values.entry,
        dtype=weight.dtype,
        reads_as="float32",
        nbytes=_count_bytes(catalog, group),
        role=parts[group.codes].entry.role,
    )
    return _refuse(entry, unknown_setting, catalog.path) if unknown_setting else entry


def _explain_unknown_layout(group: Group, codes: Operand, method: str | None) -> CkptoolError:
    stored = join_abridged(list(group.stored_names))
    if group.is_stray:
        return MissingError(f"it holds {codes.dtype} codes of a quantized model, but its scale is missing")
    if group.is_cast:
        return UnsupportedError(
            f"it is stored as {stored}, but in {codes.dtype}, so ckptool cannot tell whether the scale has been applied"
        )
    if method is None:
        return UnsupportedError(f"it is stored as {stored}, which cannot be decoded without the model's config.json")
    return UnsupportedError(f'it is stored as {stored}, which is no known layout of "{method}" quantization')


def _describe_codes(catalog: Catalog, group: Group, method: str) -> Entry:
    """Return what is listed for a weight whose own shape is not known: the shape of its codes."""
    codes = catalog.entries[group.codes_name]
    return Entry(f"{method}_codes", codes.shape, (), nbytes=_count_bytes(catalog, group), role=codes.role)


def _refuse(entry: Entry, error: UnsupportedError, path: str) -> Entry:
    """Return an entry that is listed as `entry` is, and whose reading raises `error`."""
    hint = f"{error.hint} {STORED_VIEW_HINT}" if error.hint else STORED_VIEW_HINT
    whole = Piece(path, start=(0,) * len(entry.shape), shape=entry.shape)
    refusal = UnsupportedError(error.cause, path=error.path or path, hint=hint)
    return replace(entry, pieces=(whole,), reads_as=None, error=refusal)


def _count_bytes(catalog: Catalog, group: Group) -> int | None:
    """Return the stored size of all the parts of a weight, if that of each is known."""
    entries = [catalog.entries[name] for name in group.stored_names.values()]
    sizes = [entry.nbytes for entry in entries if not get_subclass(entry)]
    return None if None in sizes else sum(size or 0 for size in sizes)


def _find_activation_scales(catalog: Catalog, groups: list[Group]) -> set[str]:
    """Return the names of the tensors that scale activations and the KV cache, which an unquantized model lacks."""
    weights = {group.name for group in groups}
    found = set()
    for name in (*catalog.entries, *catalog.lost):
        leaf = name.rpartition(".")[2]
        if _ACTIVATION_SCALE.fullmatch(leaf):
            sibling = name.removesuffix(leaf) + "weight"
            is_activation_scale = sibling in weights or sibling in catalog.entries
        elif _CACHE_SCALE.fullmatch(leaf):
            # Some models learn a vector of this name. A cache has one scale, or one for each head.
            shape = catalog.entries[name].shape if name in catalog.entries else ()
            is_activation_scale = prod(shape) == 1 or shape[1:] == (1, 1)
        elif leaf.endswith(("_activation_scale", "_input_scale")):  # Stacked experts have no module of their own.
            is_activation_scale = name.rsplit("_", 2)[0] in weights
        else:
            is_activation_scale = leaf == _COMFYUI_MARKER
        if is_activation_scale:
            found.add(name)
    return found
