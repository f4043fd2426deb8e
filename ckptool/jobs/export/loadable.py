"""Sees to it that an export loads as the model that it passes for, or is not written.

transformers fills in random weights for those that it does not find, so a wrong folder gives no error later. What is
clear is put right: a folder takes the model out of a training checkpoint, merges a PEFT model's own adapter, and drops
a prefix that its config does not know. The rest is refused. A single file takes any subset.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from ckptool import notes
from ckptool.assembly.adapters.contents import PeftStateDict
from ckptool.assembly.catalog import Catalog
from ckptool.assembly.side_files import read_side_file
from ckptool.conventions import (
    ADAPTER_CONFIG_NAME,
    DECODER_LAYER_KEYS,
    ENCODER_LAYER_KEYS,
    LAYER_KEYS,
    is_derived_buffer,
    is_embedding,
    is_head,
)
from ckptool.discovery.finder import FolderListing
from ckptool.discovery.model_options import ModelOptions
from ckptool.discovery.rank_names import RankPath
from ckptool.errors import UnsupportedError, UsageError, short_path, skipping_bad_input
from ckptool.jobs.export.model import is_training_checkpoint
from ckptool.jobs.export.plan import PlannedTensor
from ckptool.jobs.export.request import Request
from ckptool.jobs.fit import Misfit, find_misfits
from ckptool.jobs.fit.misfit import Config
from ckptool.jobs.fit.wrappers import is_body
from ckptool.jobs.renaming import Renames
from ckptool.patterns import compile_lazily
from ckptool.pipeline import inputs
from ckptool.pipeline.journal import Journal
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.targets import Target
from ckptool.tables.rank_shares import (
    DistributedTensors,
    MegatronRank,
    PipelineStage,
    RefusedShare,
    ZeroModel,
    ZeroPartition,
)
from ckptool.tensors.selection import Shape
from ckptool.text import quote_for_shell

_FILE_HINT = "A single file, such as out.safetensors, takes any subset."
_COMPARED_VALUES = 64
_LAYER_KEYS = (*LAYER_KEYS, *ENCODER_LAYER_KEYS, *DECODER_LAYER_KEYS)
_ADDITION = compile_lazily(
    r"lora|adapter|ia3_|modules_to_save|mtp|_extra_state|[kv]_scale|fake_quant|activation_post_process",
    re.IGNORECASE,
)
"""What may lie among a model's modules although its class can do without."""
_END_OF_MODEL = compile_lazily(r"(\w*(norm|embed)\w*|ln_f|wpe)\.(weight|bias)")
_LAYER = compile_lazily(r".*?\.(\d{1,9})\.")


# Parts of a checkpoint


def require_whole(checkpoint: Checkpoint, request: Request) -> None:
    """Raise if one shard would become a folder, or one rank anything, unless the user asks for just its tensors."""
    catalog = checkpoint.catalog()
    if request.target.is_in_memory or catalog.parts:
        return
    selectors = request.selectors.include
    takes_as_stored = selectors and all(text == "*" or text in catalog for text in selectors)
    passes_for_model = request.destination.is_folder or request.model_only or not takes_as_stored
    if passes_for_model and (hint := _explain_joining(checkpoint)):
        what = "only some ranks' shares" if catalog.is_joined else "only one rank's share"
        hint += " For just these tensors, write a single file with `select='*'`."
        raise UsageError(f"it is {what} of a distributed save, and not the model", path=catalog.path, hint=hint)
    if request.destination.is_folder and checkpoint.source.is_one_file:
        file = catalog.shards[0].file
        folder, name = os.path.split(file.path)
        whole = FolderListing(file.store, folder).find_set_containing(name)
        if whole and len(whole.shards) > 1:
            cause = f"it is one of {len(whole.shards)} shards, and a folder needs the whole model"
            raise UsageError(cause, path=catalog.path, hint=f"Name {short_path(whole.name)}. {_FILE_HINT}")


def _explain_joining(checkpoint: Checkpoint) -> str | None:
    """Return how to get the model if the checkpoint lacks the other ranks of its save, and otherwise None."""
    catalog = checkpoint.catalog()
    if catalog.is_joined and not checkpoint.source.join:
        return None  # These ranks say how they fit together, so an absent one is known as damage.
    share = None if catalog.is_joined else catalog.tables[0].rank_share
    if isinstance(share, RefusedShare) and isinstance(share.error, UnsupportedError):
        return share.error.hint
    if isinstance(share, PipelineStage):
        return "Name its folder, which joins the layers."
    if isinstance(share, MegatronRank) and share.unjoined:
        return "Convert it with Megatron's tools."
    if isinstance(share, DistributedTensors | MegatronRank | ZeroPartition) and share.world_size > 1:
        return f"Name the folder of all {share.world_size} ranks, which joins them."
    file = catalog.shards[0].file
    rank = RankPath.parse(file.path)
    if rank is None or isinstance(share, ZeroModel):  # ZeRO's model file is whole, or has placeholders, which say so.
        return None
    store = file.store
    can_list = store.can_list(rank.folder)
    paths = rank.find_set(store.list_folder(rank.folder) if can_list else rank.guess_first_names())
    own_paths = {shard.file.path for shard in catalog.shards}
    others = [path for path in paths if path not in own_paths and store.exists(path)]
    if rank.is_sure:
        return rank.hint if others or (rank.implies_others and not catalog.is_joined) else None
    is_of_set = others and not catalog.is_joined and store.exists(paths[0])
    return rank.hint if is_of_set and not _is_replica(checkpoint, others[0]) else None


def _is_replica(checkpoint: Checkpoint, other_path: str) -> bool:
    """Return whether another rank's weights begin with the same values, as when each rank saves the whole model."""
    with skipping_bad_input():
        other = Target(other_path, ModelOptions(dequantize=checkpoint.source.dequantize)).open()
        names = [name for name in checkpoint if checkpoint.role_of(name) == "weight"]
        if names != [name for name in other if other.role_of(name) == "weight"]:
            return False
        for name in names:
            shape = checkpoint[name].shape
            start = (*[slice(1)] * (len(shape) - 1), slice(_COMPARED_VALUES)) if shape else ()
            if shape != other[name].shape or checkpoint[name][start].tobytes() != other[name][start].tobytes():
                return False
        return True
    return False


# What a folder implies


def imply_options(checkpoint: Checkpoint, request: Request, journal: Journal, key: str) -> Checkpoint:
    """Set `model_only` for a training checkpoint, and return the checkpoint with its own adapter merged, if it has one.

    Both change the tensors and their names, so neither is done under options that count on those. `key` is the one
    under which the checkpoint is pinned.
    """
    if not request.destination.is_folder or request.names_tensors:
        return checkpoint
    if not request.model_only and is_training_checkpoint(checkpoint):
        request.model_only = request.implies_model = True
    choice_key = "merges_own_adapter" if key == "input" else f"{key} merges_own_adapter"
    merges = journal.load(choice_key, bool)
    if merges is None:
        merges = _can_merge_own_adapter(checkpoint, request)
        journal.store(choice_key, merges)
    if not merges:
        return checkpoint
    options = ModelOptions.of(dequantize=request.dequantize is not False, adapter=checkpoint.path)
    return inputs.open_pinned(journal, f"merged {key}", Target(checkpoint, options))


def _can_merge_own_adapter(checkpoint: Checkpoint, request: Request) -> bool:
    catalog = checkpoint.catalog()
    state_dict = None if catalog.parts or checkpoint.source.adapter else PeftStateDict.find(catalog)
    if state_dict is None or not read_side_file(catalog, ADAPTER_CONFIG_NAME).exists:
        return False
    return len(request.selectors.without_excluded(state_dict.adapter.values())) == len(state_dict.adapter)


# The fit


def require_fit(
    shapes: Mapping[str, Shape | None],
    config: Mapping[str, Any],
    tensors: Sequence[PlannedTensor],
    catalog: Catalog,
    request: Request,
) -> list[str]:
    """Return the rules that make the names of a folder's `tensors` fit its config, or raise if no rules do."""
    misfits = find_misfits(shapes, config)
    rules = [rule for misfit in misfits for rule in misfit.renames]
    if request.selectors.is_narrowed:
        misfits += islice(_find_dropped_weights(tensors, rules, catalog, Config(config)), 1)
    faults = [misfit for misfit in misfits if not misfit.renames]
    if not faults and not (rules and request.renames.rules):  # Names that the user has chosen are not changed.
        return rules
    misfit = (faults or misfits)[0]
    part = tensors[0].prefix
    cause = f'"{part}{misfit.name}": {misfit.cause}' if misfit.name else misfit.cause
    whose = f"the config of {part.removesuffix('.')}" if part else "the config"
    hint = f"{_advise(misfit, rules, catalog, request)} {_FILE_HINT}"
    raise UsageError(f"the tensors would not fit {whose}: {cause}", path=request.destination.path, hint=hint)


def _find_dropped_weights(
    tensors: Sequence[PlannedTensor], rules: Sequence[str], catalog: Catalog, config: Config
) -> Iterator[Misfit]:
    """Yield a misfit for each weight that a selection drops from the model, which what is left may not show."""
    is_of_diffusers = "_class_name" in config.content
    layer_counts = config.find_sizes("|".join(_LAYER_KEYS))
    if not (is_of_diffusers or layer_counts or config.has_setting("depths")):
        return
    written_names = [tensor.as_written().name for tensor in tensors]
    new_names = list(Renames(rules).apply(written_names, catalog.path))
    stored_names = [tensor.selected.tensor.name for tensor in tensors]
    pairs = zip(stored_names, new_names, strict=True)
    wrappers = min((old.removesuffix(new) for old, new in pairs if old.endswith(new)), key=len, default="")
    taken = {name.removeprefix(wrappers) for name in stored_names}
    modules = {name.partition(".")[0] for name in taken}
    layers = {match[0] for name in taken if (match := _LAYER.match(name))}
    has_token_table = any(is_embedding(name) or is_head(name) for name in taken)
    has_parts = config.is_composite or config.architecture.endswith("ForConditionalGeneration")
    for stored_name in catalog:
        name = stored_name.removeprefix(wrappers)
        if name in taken or not stored_name.startswith(wrappers) or not _is_needed(stored_name, catalog):
            continue
        if has_token_table and (is_embedding(name) or is_head(name)):
            continue  # They may be tied. `find_misfits` knows.
        layer = _LAYER.match(name)
        if layer and layer[0] not in layers and layer_counts and int(layer[1]) >= min(layer_counts):
            continue  # The config may not count it. `find_misfits` knows.
        module = name.partition(".")[0]
        is_own = module in modules or _END_OF_MODEL.fullmatch(name) or (has_parts and is_body(module, config))
        if is_own or is_of_diffusers:
            yield Misfit("missing", name, "the selection leaves it out", "")


def _is_needed(name: str, catalog: Catalog) -> bool:
    """Return whether a class needs a tensor if it has its module."""
    is_optional = is_derived_buffer(name) or _ADDITION.search(name)
    return catalog.role_of(name) in ("weight", "buffer") and not is_optional


def _advise(misfit: Misfit, rules: Sequence[str], catalog: Catalog, request: Request) -> str:
    if misfit.renames:
        return f"Add {' '.join(f'`rename={quote_for_shell(rule)}`' for rule in rules)}."
    if misfit.kind == "peft" and not request.names_tensors and not request.selectors.exclude:
        if PeftStateDict.find(catalog) and not request.target.is_in_memory:
            return f"To have it merged, put its {ADAPTER_CONFIG_NAME}, which gives the scale, beside the checkpoint."
    elif request.changes_tensors:
        return "The config does not follow the options that choose, rename or reshape tensors."
    return misfit.hint


def mend_names(tensors: Sequence[PlannedTensor], rules: Sequence[str], path: str) -> None:
    """Give the tensors the names that the rules of `require_fit` make of theirs."""
    if not rules:
        return
    old_names = Renames(rules).apply([tensor.as_written().name for tensor in tensors], path)
    for tensor, name in zip(tensors, old_names, strict=True):
        tensor.name = tensor.prefix + name
    name, old_name = max(old_names.items(), key=lambda names: len(names[1]) - len(names[0]))
    notes.note(f'for transformers, wrappers are stripped, so that "{old_name}" becomes "{name}"')
