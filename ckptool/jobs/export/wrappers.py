"""Finds the prefix under which a training checkpoint holds its model, such as `state_dict.model._orig_mod.`.

The hard part is `model.`. It may be a key of the saved dictionary or an attribute of a LightningModule, which are
wrappers. But it is also how the names of Llama and many other models begin.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from msgspec import Struct

from ckptool.conventions import MODEL_KEYS, MODULE_WRAPPERS, STATE_DICT_KEYS, TORCH_WRAPPERS

_FIRST_PART = re.compile(r"[^./]*[./]")
_TORCH_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(TORCH_WRAPPERS)})\.")
_AVERAGE_KEY = re.compile(r"(\w+_)?(ema|swa)(_\w+)?", re.IGNORECASE)
_TRAINING_STATE_KEYS = ("app", "state", "train_state")

_BOOKKEEPING = re.compile(
    r"(\w+_)?(loss(es)?|criterion|metrics?|accs?|accuracy|history)(_\w+)?([./]|$)|(n_averaged|num_updates|decay)$"
)
"""Losses, metrics and the counters of an average are saved as modules and buffers, but are no part of the model."""
_PARAMETER = re.compile(r"[./](weight|bias|kernel|embedding|mean|var)(/|:|$)")
_WHOLE_MODEL = re.compile(r"(model|module|_forward_module|lm_head)\.")
"""A name that goes on so after `model.` shows that a whole model lies under that prefix."""
_TRANSFORMERS_BODY = re.compile(r"(\w+\.){0,2}(embed_tokens\.|layers\.\d+\.self_attn\.q_proj\.)")
"""A name that goes on so after `model.` is that of a model from transformers, whose head may be tied and absent."""


class CheckpointStructure(Struct, kw_only=True):
    """What a checkpoint shows about its structure, besides the names of its weights."""

    state_dicts: Collection[str]
    """The file says that a module's state dict lies under each of these prefixes."""
    is_training_state: bool
    """Whether its top level holds more than a model, such as an optimizer or a step."""
    is_lightning: bool
    layers: Collection[str] = ()
    """The names of the tensors that are surely a layer's, whatever they are called."""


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
        bookkeeping = find_bookkeeping(names, prefix, structure)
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


def find_bookkeeping(names: Collection[str], prefix: str, structure: CheckpointStructure) -> set[str]:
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
        if part == "model." and any(_TRANSFORMERS_BODY.match(rest) for rest in rests):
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
