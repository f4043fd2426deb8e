"""Refuses to continue a job whose first part, by an earlier version, would not fit its rest."""

from __future__ import annotations

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.roles import find_roles
from ckptool.conventions import TIE_KEY
from ckptool.patterns import compile_lazily
from ckptool.pipeline.journal import Journal
from ckptool.pipeline.migrations import FIRST_VERSION_WITH_VALUES
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selectors
from ckptool.tensors.names import Role

_NEWER_ROLE_WORD = compile_lazily(
    r"""^(opt|callbacks|loops|extra_state|metrics|(train_|val_)?data_?loader|(data_)?sampler|scaler|scheduler|rngs?
      |state\.rng)(?=\d*([./]|$))
    | rng_tracker_states | (torch|cpu|cuda|numpy|np|python)_rng(?!_state|_key) | (?<!seed_)generator(?=_state)
    | amax_history | tokens_per_expert
    """,
    re.VERBOSE | re.IGNORECASE,
)
"""Version 4 has rules for these words that earlier versions lacked."""
_OLD_OPTIMIZER_BRANCH = compile_lazily(
    r"(^|[./])(\w+_)?(optimizers?|optim|opt_state)(_states?|_state_dict|_weights|_[a-z]?)?[./]", re.IGNORECASE
)
_OLD_TRAINER_BRANCH = compile_lazily(
    r"""((callbacks|loops|extra_state|metrics|(train_|val_)?data_?loader|scaler)[./] | (scheduler|rngs?)([./]|$))
    (?!(.*[./])?(weight|bias|kernel)$)
    """,
    re.VERBOSE | re.IGNORECASE,
)
"""Earlier versions gave a role to all that lies under these two, without asking for evidence."""


def require_continuable(journal: Journal, checkpoint: Checkpoint) -> None:
    """Refuse the state if the version that began its job saw other tensors in this input, or other values."""
    if journal.first_version >= FIRST_VERSION_WITH_VALUES:
        return
    if TIE_KEY in checkpoint.open_catalog.config_changes:
        raise journal.refusal_error("an earlier ckptool began this job, and merged adapters into tied weights wrongly")
    job = journal.load("job", dict[str, Any]) or {}
    selectors = msgspec.convert(job.get("selection", {}), Selectors)
    sees_other_names = any(job.get(key) for key in ("rename", "match", "model"))

    def may_select(names: list[str]) -> bool:
        return bool(names if sees_other_names else replace(selectors, roles=()).would_match(checkpoint, names))

    if may_select(_list_newly_decoded(checkpoint.open_catalog)):
        raise journal.refusal_error("an earlier ckptool began this job, and could not decode its quantized weights")
    gated_names = _list_gated_weights(checkpoint)
    if may_select(gated_names):
        cause = f'an earlier ckptool began this job, and joined the gates and the ups of "{gated_names[0]}" wrongly'
        raise journal.refusal_error(cause)
    if not selectors.roles:
        return
    changed_names = [
        name
        for name, old_role in _find_old_roles(checkpoint).items()
        if (old_role in selectors.roles) != (checkpoint.role_of(name) in selectors.roles)
    ]
    if not sees_other_names:
        changed_names = replace(selectors, roles=()).would_match(checkpoint, changed_names)
    if changed_names:
        cause = f'an earlier ckptool began this job, and chose its tensors by another role for "{changed_names[0]}"'
        raise journal.refusal_error(cause)


def _list_gated_weights(checkpoint: Checkpoint) -> list[str]:
    """Return the gated weights of Megatron's that a rule joins. Before version 4 their parts lay end to end."""
    if not checkpoint.source.join or not checkpoint.open_catalog.is_joined:
        return []
    from ckptool.assembly.ranks.megatron_cuts import find_cut
    from ckptool.assembly.ranks.plain_tensors import select_by_rule
    from ckptool.tables.rank_shares import MegatronRank

    table = checkpoint.open_catalog.tables[0]
    swiglu = table.rank_share.swiglu if isinstance(table.rank_share, MegatronRank) else None
    shapes = {name: entry.shape for name, entry in table.entries.items()}
    ruled = [name for rule in checkpoint.source.join for name in select_by_rule(rule, shapes)]
    return [name for name in ruled if (cut := find_cut(name, shapes, swiglu=swiglu)) and cut.is_gated]


def _list_newly_decoded(catalog: Catalog) -> list[str]:
    """Return the quantized weights and their stored parts, if an earlier version could not decode some of them."""
    if not any(map(_has_newly_decoded_weights, catalog.parts.values() if catalog.parts else [catalog])):
        return []
    weights = [name for name, entry in catalog.entries.items() if entry.reads_as or entry.dtype == "float8_e4m3fn"]
    return [*weights, *catalog.stored_parts, *filter(None, catalog.stored_parts.values())]


def _has_newly_decoded_weights(catalog: Catalog) -> bool:
    """Return whether a model shows weights that were refused, lost or shown as stored before version 4."""
    stored = {name: entry for table in catalog.tables for name, entry in table.entries.items()}
    if any(table.format == "gguf" for table in catalog.tables):
        return bool(catalog.quantization) or any(entry.dtype == "float8_e4m3fn" for entry in stored.values())
    for name, weight in catalog.stored_parts.items():
        entry = catalog.entries.get(weight or "")
        if entry is None or entry.error:
            continue
        has_block_axis = name in stored and len(stored[name].shape) == 3 and len(entry.shape) == 2
        if catalog.quantization in ("torchao", "onnx") or (entry.dtype.startswith("fp8") and has_block_axis):
            return True
        if catalog.quantization in ("comfyui", "auto-round") and entry.dtype.startswith(("int8", "mxfp", "nvfp")):
            return True
    return False


def _find_old_roles(checkpoint: Checkpoint) -> dict[str, Role]:
    """Return the role that each tensor had before version 4."""
    entries = checkpoint.catalog().entries
    # Without the newer words and the dtypes, today's rules give what the old ones did, but for the two branches.
    disguised = {name: _NEWER_ROLE_WORD.sub(r"x\g<0>x", name) for name in entries}
    roles = find_roles({disguised[name]: replace(entry, dtype="unknown") for name, entry in entries.items()})
    old_roles: dict[str, Role] = {}
    for name, entry in entries.items():
        role = roles.get(disguised[name], "weight")
        stem = re.sub(r"\d", "", name)
        if entry.role is None and _OLD_OPTIMIZER_BRANCH.search(stem):
            role = "optimizer"
        elif entry.role is None and role != "optimizer" and _OLD_TRAINER_BRANCH.match(stem):
            role = "trainer"
        old_roles[name] = role
    return old_roles
