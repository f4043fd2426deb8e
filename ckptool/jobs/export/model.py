"""Finds the model in a training checkpoint for `model=True`, and tells the user what it took and what it left.

A weight is left out only on evidence: it mirrors the model as an average does, or it is a loss's or a metric's figure
outside the model. Any other weight beside the model is kept, since one too many is seen and one too few may not be.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from ckptool import notes
from ckptool.assembly.catalog import Catalog
from ckptool.assembly.roles import has_ambiguous_name
from ckptool.conventions import STEP_KEYS, VAGUE_STEP_KEYS
from ckptool.errors import CkptoolError, UsageError, join_abridged
from ckptool.jobs.export import old_plans
from ckptool.jobs.export.wrappers import CheckpointStructure, drop_torch_wrappers, find_bookkeeping, find_wrapper_prefix
from ckptool.jobs.model_copies import find_model_copies, is_named_as_copy
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.tensor import Tensor
from ckptool.tensors.names import natural_order
from ckptool.tensors.roles import Role
from ckptool.text import quote_for_shell

_COUNTER_KEYS = {"epoch", *STEP_KEYS, *VAGUE_STEP_KEYS}
_SEPARATOR = re.compile(r"[./]")
_MAX_GROUPS_IN_MESSAGE = 4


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
    counter_keys = old_plans.COUNTER_KEYS if keeps_old_plan else _COUNTER_KEYS
    structure = _describe_structure(checkpoint, counter_keys, has_other_tensors=len(unwrapped) < len(roles))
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
        bookkeeping = find_bookkeeping(rests.values(), shared, structure)
        new_names |= {name: rest for name, rest in rests.items() if rest not in bookkeeping}
        outside = {name: plain for name, plain in outside.items() if name not in rests}
    return new_names


def _list_starts(name: str) -> list[str]:
    """Return "" and each start of a name that ends in a separator."""
    return ["", *(name[: separator.end()] for separator in _SEPARATOR.finditer(name))]


def _describe_structure(
    checkpoint: Checkpoint, counter_keys: set[str], *, has_other_tensors: bool
) -> CheckpointStructure:
    catalog = checkpoint.catalog()
    # The metadata of a safetensors file is only text about it, and says nothing of a dictionary around the model.
    keys = set() if checkpoint.format == "safetensors" else checkpoint.metadata.keys()
    has_counters = not catalog.is_joined and not counter_keys.isdisjoint(keys)
    return CheckpointStructure(
        state_dicts=catalog.tables[0].state_dicts,
        is_training_state=has_other_tensors or has_counters or checkpoint.format == "dcp",
        is_lightning="pytorch-lightning_version" in keys,
        layers={drop_torch_wrappers(name) for name in catalog.lost}
        | set(map(drop_torch_wrappers, _iter_layers(catalog))),
    )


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
