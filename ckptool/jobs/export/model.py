"""Finds the model in a training checkpoint for `model=True`, and tells the user what it took and what it left.

The model lies under a prefix such as `state_dict.model._orig_mod.`. The hard part is `model.`. It may be a key of the
saved dictionary or an attribute of a LightningModule, which are wrappers. But it is also how the names of Llama and
many other models begin.

A weight is left out only on evidence: it mirrors the model as an average does, or it is a loss's or a metric's figure
outside the model. Any other weight beside the model is kept, since one too many is seen and one too few may not be.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from msgspec import Struct

from ckptool import notes
from ckptool.assembly.catalog import Catalog
from ckptool.assembly.roles import has_ambiguous_name
from ckptool.conventions import MODEL_KEYS, MODULE_WRAPPERS, STATE_DICT_KEYS, STEP_KEYS, TORCH_WRAPPERS, VAGUE_STEP_KEYS
from ckptool.errors import CkptoolError, UsageError, join_abridged
from ckptool.jobs.export import old_plans
from ckptool.jobs.model_copies import find_model_copies, is_named_as_copy
from ckptool.patterns import compile_lazily
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.tensor import Tensor
from ckptool.tensors.names import Role, natural_order
from ckptool.text import quote_for_shell

_FIRST_PART = compile_lazily(r"[^./]*[./]")
_TORCH_WRAPPER = compile_lazily(rf"(?<![^.])({'|'.join(TORCH_WRAPPERS)})\.")
_AVERAGE_KEY = compile_lazily(r"(\w+_)?(ema|swa)(_\w+)?", re.IGNORECASE)
_TRAINING_STATE_KEYS = ("app", "state", "train_state")

_BOOKKEEPING = compile_lazily(
    r"(\w+_)?(loss(es)?|criterion|metrics?|accs?|accuracy|history)(_\w+)?([./]|$)|(n_averaged|num_updates|decay)$"
)
"""Losses, metrics and the counters of an average are saved as modules and buffers, but are no part of the model."""
_PARAMETER = compile_lazily(r"[./](weight|bias|kernel|embedding|mean|var)(/|:|$)")
_WHOLE_MODEL = compile_lazily(r"(model|module|_forward_module|lm_head)\.")
"""A name that goes on so after `model.` shows that a whole model lies under that prefix."""
_TRANSFORMERS_BODY = compile_lazily(r"(\w+\.){0,2}(embed_tokens\.|layers\.\d+\.self_attn\.q_proj\.)")
"""A name that goes on so after `model.` is that of a model from transformers, whose head may be tied and absent."""

_COUNTER_KEYS = {"epoch", *STEP_KEYS, *VAGUE_STEP_KEYS}
_SEPARATOR = compile_lazily(r"[./]")
_MAX_GROUPS_IN_MESSAGE = 4


class CheckpointStructure(Struct, kw_only=True):
    """What a checkpoint shows about its structure, besides the names of its weights."""

    state_dicts: Collection[str]
    """The prefixes under which the file says that a module's state dict lies."""
    is_training_state: bool
    """Whether its top level holds more than a model, such as an optimizer or a step."""
    is_lightning: bool
    has_model_attribute: bool = False
    """Whether a `model.` that holds all of `state_dict.` is an attribute, whatever the names under it look like."""
    layers: Collection[str] = ()
    """The names of the tensors that are surely a layer's, whatever they are called."""


class ModelNames:
    """A `Namespace` of the weights and buffers of a checkpoint's model, by the model's own names."""

    def __init__(self, checkpoint: Checkpoint, stored_names: dict[str, str]) -> None:
        """`stored_names` has the checkpoint's name for each of the model's, those of lost tensors included."""
        self._checkpoint = checkpoint
        self._stored_names = stored_names
        self.path = checkpoint.path
        self.listing_error = checkpoint.listing_error
        self.stored_parts = checkpoint.catalog().stored_parts
        lost = checkpoint.lost
        self.lost: dict[str, CkptoolError] = {name: lost[old] for name, old in stored_names.items() if old in lost}

    def role_of(self, name: str) -> Role:
        return self._checkpoint.role_of(self._stored_names[name])

    def __getitem__(self, name: str) -> Tensor:
        return self._checkpoint[self._stored_names[name]]

    def __contains__(self, name: object) -> bool:
        return name in self._stored_names and name not in self.lost

    def __iter__(self) -> Iterator[str]:
        return iter(natural_order(name for name in self._stored_names if name not in self.lost))


def is_training_checkpoint(checkpoint: Checkpoint) -> bool:
    """Return whether a checkpoint shows that it is more than a model under the model's own names."""
    catalog = checkpoint.catalog()
    if catalog.parts:
        return False
    wrappers = tuple(f"{word}." for word in (*MODULE_WRAPPERS, *STATE_DICT_KEYS))
    all_names = "\n".join(catalog.entries)
    return (
        not {"optimizer", "trainer"}.isdisjoint(catalog.other_roles.values())
        or any(catalog.tables[0].state_dicts)
        or all(name.startswith(wrappers) for name in catalog.entries)
        or any(f"{wrapper}." in all_names for wrapper in TORCH_WRAPPERS)
        or _is_training_state(checkpoint, _read_keys(checkpoint), _COUNTER_KEYS)
    )


def find_model(checkpoint: Checkpoint, *, keeps_old_plan: bool) -> ModelNames:
    """Return the model's tensors, without the trainer's, without an averaged copy and without the wrappers' prefix."""
    catalog = checkpoint.catalog()
    roles = {name: catalog.role_of(name) for name in (*catalog.entries, *catalog.lost)}
    candidates = [name for name, role in roles.items() if role in ("weight", "buffer")]
    if not candidates:
        cause = "it holds no weights, only the state of an optimizer or a trainer"
        raise catalog.listing_error or UsageError(cause, path=checkpoint.path, hint="Name the model's file.")
    copies = find_model_copies({name: catalog.entries[name] for name in candidates if name in catalog.entries})
    copied = {name for copy in copies.values() for name in copy}
    unwrapped = {name: drop_torch_wrappers(name) for name in candidates if name not in copied}
    has_other_tensors = len(unwrapped) < len(roles)
    structure = _describe_structure(checkpoint, has_other_tensors=has_other_tensors, keeps_old_plan=keeps_old_plan)
    prefix = find_wrapper_prefix(unwrapped.values(), structure)

    inside = [name for name, plain in unwrapped.items() if plain.startswith(prefix)]
    inside += _list_own_counters(catalog, roles, prefix, copies)
    new_names = {name: drop_torch_wrappers(name).removeprefix(prefix) for name in inside}
    outside = {name: plain for name, plain in unwrapped.items() if name not in new_names}
    beside = _name_other_weights(outside, prefix, structure)
    if keeps_old_plan:
        old_plans.require_same_model(catalog, inside, beside)

    stored_names: dict[str, str] = {}
    for stored_name, name in (new_names | beside).items():
        if (other := stored_names.setdefault(name, stored_name)) != stored_name:
            cause = f'"{other}" and "{stored_name}" would collide once their wrappers are stripped'
            raise UsageError(cause, path=checkpoint.path, hint="Use `select=` and `rename=` in place of `model=True`.")

    left_out = Counter(role for name, role in roles.items() if name not in new_names)
    notes.note(_describe_choice({name: stored for stored, name in new_names.items()}, left_out))
    _note_copies(copies, set(new_names.values()))
    if figures := [name for name in outside if name not in beside]:
        notes.note(f"these figures of losses and metrics are left out: {_list_groups(figures, prefix)}")
    if beside:
        groups = _list_groups(beside.values(), "")
        notes.note(f"these weights lie beside the model, and are taken too unless `exclude=` names them: {groups}")
    if not prefix:
        _note_several_models(catalog, structure)
    return ModelNames(checkpoint, stored_names)


def drop_torch_wrappers(name: str) -> str:
    """Return a name without the parts that `torch.compile`, FSDP and activation checkpointing add anywhere in it."""
    return _TORCH_WRAPPER.sub("", name)


def find_wrapper_prefix(names: Collection[str], structure: CheckpointStructure) -> str:
    """Return the prefix of the model among `names`, which are without torch's wrappers. Others may lie outside it."""
    prefix = ""
    # Outside any state dict, a part of a name is a key that the training script chose.
    is_in_state_dict = "" in structure.state_dicts
    # Right under `state_dict.`, a part such as `model.` may be the attribute in which a wrapper keeps the model.
    may_be_attribute = structure.is_lightning
    while names:
        bookkeeping = _find_bookkeeping(names, prefix, structure)
        groups = _group_by_first_part(names)
        keys = [part for part in groups if part and not is_in_state_dict and _is_state_dict(prefix, part, structure)]
        if part := _choose_state_dict(keys, groups, bookkeeping):
            is_in_state_dict = True
            may_be_attribute = _drop_separator(part) == "state_dict"
        elif wrapper := _find_sole_wrapper(groups, is_in_state_dict):
            part = wrapper
        elif part := _find_model_key(groups, bookkeeping, structure, is_in_state_dict, may_be_attribute):
            is_in_state_dict = True
            may_be_attribute = False
        else:
            break
        prefix += part
        names = groups[part]
    return prefix


def _find_bookkeeping(names: Collection[str], prefix: str, structure: CheckpointStructure) -> set[str]:
    """Return those of the names under `prefix` that are of a loss or a metric with no layer, unlike `metric_fc`."""
    found: set[str] = set()
    for part, rests in _group_by_first_part([name for name in names if _BOOKKEEPING.match(name)]).items():
        figures = {part + rest for rest in rests if prefix + part + rest not in structure.layers}
        if not part or len(figures) == len(rests):
            found |= figures
    return found


def _group_by_first_part(names: Collection[str]) -> dict[str, list[str]]:
    """Return the rests of the names by their first part and its separator. Names of one part are under ""."""
    groups: dict[str, list[str]] = {}
    for name in names:
        match = _FIRST_PART.match(name)
        part = match[0] if match else ""
        groups.setdefault(part, []).append(name[len(part) :])
    return groups


def _is_state_dict(prefix: str, part: str, structure: CheckpointStructure) -> bool:
    return prefix + part in structure.state_dicts or _drop_separator(part).lower() in STATE_DICT_KEYS


def _choose_state_dict(parts: list[str], groups: dict[str, list[str]], bookkeeping: set[str]) -> str | None:
    """Return the state dict that is named as the model, or else the only one. An encoder and a decoder give None."""
    for part in parts:
        word = _drop_separator(part)
        if word.lower() in STATE_DICT_KEYS or word in (*MODEL_KEYS, *MODULE_WRAPPERS):
            return part
    if len(parts) == 1 and not _has_parameters_beside(parts[0], groups, bookkeeping):
        return parts[0]
    return None


def _find_sole_wrapper(groups: dict[str, list[str]], is_in_state_dict: bool) -> str | None:
    """Return the first part that all the names have, if it can only be a wrapper."""
    if len(groups) != 1:
        return None
    [part] = groups
    word = _drop_separator(part)
    is_key = not is_in_state_dict and word in _TRAINING_STATE_KEYS
    return part if word in MODULE_WRAPPERS or is_key or _AVERAGE_KEY.fullmatch(word) else None


def _find_model_key(
    groups: dict[str, list[str]],
    bookkeeping: set[str],
    structure: CheckpointStructure,
    is_in_state_dict: bool,
    may_be_attribute: bool,
) -> str | None:
    """Return a part such as `model.` if the whole model lies under it, and it is not the model's own."""
    is_key = structure.is_training_state and not is_in_state_dict
    for part, rests in groups.items():
        if _drop_separator(part) not in (*MODEL_KEYS, *MODULE_WRAPPERS):
            continue
        is_alone = bookkeeping.issuperset(_iter_names_beside(part, groups))
        if not is_alone and (not is_key or _has_parameters_beside(part, groups, bookkeeping)):
            continue
        if _drop_separator(part) in MODULE_WRAPPERS or any(_WHOLE_MODEL.match(rest) for rest in rests):
            return part
        is_attribute = may_be_attribute and structure.has_model_attribute
        if part == "model." and not is_attribute and any(_TRANSFORMERS_BODY.match(rest) for rest in rests):
            continue
        if is_key or (may_be_attribute and (part == "model." or structure.is_lightning)):
            return part
    return None


def _has_parameters_beside(part: str, groups: dict[str, list[str]], bookkeeping: set[str]) -> bool:
    """Return whether a tensor outside `part` is named as a layer's, and so may belong to the model."""
    names = _iter_names_beside(part, groups)
    return any(_PARAMETER.search(name) and name not in bookkeeping for name in names)


def _iter_names_beside(part: str, groups: dict[str, list[str]]) -> Iterator[str]:
    """Yield the names that do not start with `part`."""
    for other, rests in groups.items():
        if other != part:
            yield from (other + rest for rest in rests)


def _drop_separator(part: str) -> str:
    return part[:-1]


def _list_own_counters(catalog: Catalog, roles: dict[str, Role], prefix: str, copies: Collection[str]) -> list[str]:
    """Return the tensors among the model's that only their names give to the trainer, such as Tacotron's `step`.

    They are the trainer's only if its optimizer lies among the model's tensors too, as in TensorFlow's checkpoints.
    """
    among = [name for name in catalog.entries if drop_torch_wrappers(name).startswith(prefix)]
    if any(roles[name] == "optimizer" for name in among):
        return []
    in_copies = tuple(glob.removesuffix("*") for glob in copies)
    names = [name for name in among if roles[name] == "trainer" and catalog.entries[name].role is None]
    return [name for name in names if has_ambiguous_name(name) and not name.startswith(in_copies)]


def _name_other_weights(outside: dict[str, str], prefix: str, structure: CheckpointStructure) -> dict[str, str]:
    """Return the new name of each weight beside the model, such as a classifier's. It loses the wrappers they share."""
    new_names: dict[str, str] = {}
    for shared in reversed(_list_starts(prefix)):
        rests = {name: plain[len(shared) :] for name, plain in outside.items() if plain.startswith(shared)}
        bookkeeping = _find_bookkeeping(rests.values(), shared, structure)
        new_names |= {name: rest for name, rest in rests.items() if rest not in bookkeeping}
        outside = {name: plain for name, plain in outside.items() if name not in rests}
    return new_names


def _list_starts(name: str) -> list[str]:
    """Return "" and each start of a name that ends in a separator."""
    return ["", *(name[: separator.end()] for separator in _SEPARATOR.finditer(name))]


def _describe_structure(
    checkpoint: Checkpoint, *, has_other_tensors: bool, keeps_old_plan: bool
) -> CheckpointStructure:
    catalog = checkpoint.catalog()
    keys = _read_keys(checkpoint)
    counter_keys = old_plans.COUNTER_KEYS if keeps_old_plan else _COUNTER_KEYS
    is_lightning = "pytorch-lightning_version" in keys
    return CheckpointStructure(
        state_dicts=catalog.tables[0].state_dicts,
        is_training_state=has_other_tensors or _is_training_state(checkpoint, keys, counter_keys),
        is_lightning=is_lightning,
        has_model_attribute=is_lightning and not keeps_old_plan,
        layers={drop_torch_wrappers(name) for name in catalog.lost}
        | set(map(drop_torch_wrappers, _iter_layers(catalog))),
    )


def _read_keys(checkpoint: Checkpoint) -> Collection[str]:
    # The metadata of a safetensors file is only text about it, and says nothing of a dictionary around the model.
    return () if checkpoint.format == "safetensors" else checkpoint.metadata.keys()


def _is_training_state(checkpoint: Checkpoint, keys: Collection[str], counter_keys: set[str]) -> bool:
    has_counters = not checkpoint.catalog().is_joined and not counter_keys.isdisjoint(keys)
    return has_counters or checkpoint.format == "dcp"


def _iter_layers(catalog: Catalog) -> Iterator[str]:
    """Yield the names of matrices of floats, biases and declared parameters. A loss or a metric holds none of these."""
    for name, entry in catalog.entries.items():
        is_matrix = len(entry.shape) > 1 and not entry.dtype.startswith(("int", "uint", "bool"))
        if is_matrix or entry.role == "weight" or name.endswith("bias"):
            yield name


def _describe_choice(stored_names: dict[str, str], role_counts: Counter[Role]) -> str:
    """Return the note that says which tensors are the model, and what is stripped from their names."""
    note = f"the model is {len(stored_names):,} {'tensor' if len(stored_names) == 1 else 'tensors'}"
    prefixes = {stored.removesuffix(name) for name, stored in stored_names.items() if stored.endswith(name)}
    renamed = [(stored, name) for name, stored in stored_names.items() if stored != name]
    if not renamed:
        note += ", with no wrapper's prefix to strip"
    elif len(prefixes) == 1 and all(stored.endswith(name) for name, stored in stored_names.items()):
        note += f' under "{prefixes.pop()}", which is stripped'
    else:
        stored, name = max(renamed, key=lambda pair: len(pair[0]) - len(pair[1]))
        note += f'. Wrappers are stripped, so that "{stored}" becomes "{name}"'
    others: list[Role] = ["optimizer", "trainer"]
    if counts := [f"{role_counts[role]:,} of the {role}" for role in others if role_counts[role]]:
        note += f". Tensors left out: {' and '.join(counts)}"
    return note


def _list_groups(names: Iterable[str], prefix: str) -> str:
    """Return a glob for each group of names, which ends at the first part in which it differs from `prefix`."""
    globs: dict[str, None] = {}
    for name in names:
        start = next((start for start in _list_starts(name) if not prefix.startswith(drop_torch_wrappers(start))), None)
        globs[f'"{name}"' if start is None else f'"{start}*"'] = None
    return join_abridged(list(globs), _MAX_GROUPS_IN_MESSAGE)


def _note_several_models(catalog: Catalog, structure: CheckpointStructure) -> None:
    """Give a note if the checkpoint has several state dicts, of which none is named as the model."""
    prefixes = [prefix for prefix in structure.state_dicts if prefix and not is_named_as_copy(prefix)]
    if len(prefixes) > 1:
        globs = join_abridged([f'"{prefix}*"' for prefix in prefixes], _MAX_GROUPS_IN_MESSAGE)
        rests = [name.removeprefix(prefixes[0]) for name in catalog.entries if name.startswith(prefixes[0])]
        inside = CheckpointStructure(state_dicts=[""], is_training_state=False, is_lightning=structure.is_lightning)
        prefix = prefixes[0] + find_wrapper_prefix(rests, inside)
        if all(name.startswith(f"{prefix}_orig_mod.") for name in catalog.entries if name.startswith(prefix)):
            prefix += "_orig_mod."
        options = _format_options(f"{prefix}*", f"^{re.escape(prefix)}")
        notes.note(f"it holds several modules, and all are taken: {globs}. For one alone, use {options}")


def _note_copies(copies: Mapping[str, Collection[str]], model: set[str]) -> None:
    for glob, copy in copies.items():
        message = f'"{glob}" is a second copy of the model, such as an EMA, and is left out'
        options = _suggest_copy(glob, copy, model)
        notes.note(f"{message}. For that one, use {options}" if options else message)


def _suggest_copy(glob: str, copy: Collection[str], model: set[str]) -> str | None:
    """Return the options that export a copy under all the names of the model, if there are any."""
    if glob.startswith("*"):
        is_whole = {name.removesuffix(glob[1:]) for name in copy} >= model
        return _format_options(glob, f"{re.escape(glob[1:])}$") if is_whole else None
    for prefix in _list_starts(max(copy, key=lambda name: len(_list_starts(name)))):
        rests = {name[len(prefix) :] for name in copy if name.startswith(prefix)}
        if prefix.startswith(glob[:-1]) and model <= rests and len(rests - model) <= _MAX_GROUPS_IN_MESSAGE:
            counters = [prefix + rest for rest in sorted(rests - model)]
            return _format_options(f"{prefix}*", f"^{re.escape(prefix)}", counters)
    return None


def _format_options(glob: str, dropped_pattern: str, excluded: Iterable[str] = ()) -> str:
    options = [f"`select={quote_for_shell(glob)}`", *(f"`exclude={quote_for_shell(name)}`" for name in excluded)]
    return f"{' '.join(options)} `rename={quote_for_shell(dropped_pattern + '=')}` in place of `model=True`"
