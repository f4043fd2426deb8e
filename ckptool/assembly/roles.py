"""Finds the role of each tensor: by the structure that its framework saved, or else by its name.

A tensor is a weight when in doubt, since weights are what every check and every export includes. A model may have a
module called `scaler` or `camera_optimizer`, so such a branch needs evidence of what it holds.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import Literal, TypeAlias

from ckptool.patterns import compile_lazily
from ckptool.tables.table import Entry
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.names import NO_DIGITS, Role

_Clue: TypeAlias = Literal[
    "optimizer",
    "trainer",
    "buffer",
    "branch",
    "counter",
    "attention bias",
    "keras normalization",
    "backbone norm",
]
"""What a name shows: a role, or a kind of tensor whose role depends on more than the name."""

_OPTIMIZER_BRANCH = compile_lazily(
    r"(?:^|[./])(?:\w+_)?(?:optimizers?|optim|opt_state)(?:_states?|_state_dict|_weights|_[a-z0-9]?)?[./]|^opt[./]",
    re.IGNORECASE,
)
"""Everything under this part of a name is the optimizer's."""
_TENSORFLOW_SLOT = "/.OPTIMIZER_SLOT/"
"""TensorFlow 2 names the optimizer's state for a variable after the variable, with this in between."""

# The patterns below see names without their digits, so `Adam_1` is `Adam_` and `layers.0.w` is `layers..w`.
_OPTIMIZER_SLOT = compile_lazily(
    r"""/(Adam|AdamW|Adagrad|Adadelta|Ftrl|Momentum|RMSProp)_?$ | /adam_[mv]$ | (^|/)beta_power_?$
    | \.(exp_avg|exp_avg_sq|max_exp_avg_sq|exp_avg_sq_row|exp_avg_sq_col|momentum_buffer|square_avg)$
    | (^|\.)state\..*\.step$
    """,
    re.VERBOSE,
)
_OPTIMIZER_WORD = compile_lazily(
    r"""(^|[./_])(states?|param_groups|exp_avg|momentum|moments?|velocity|slots?|iterations?|learning_rate|adam\w*|fp32)
      ([./_:\d]|$)
    | (^|[./])(mu|nu|m|v|trace|_?vars|_?variables|step|count|iter|lr|sgd|master)([./:]|$)
    """,
    re.VERBOSE | re.IGNORECASE,
)
"""An optimizer's branch has one of these in some name."""
_TRAINER_BRANCH = compile_lazily(
    r"(callbacks|loops|extra_state|metrics|(train_|val_)?data_?loader|(data_)?sampler|scaler|scheduler|rngs?)([./]|$)",
    re.IGNORECASE,
)
"""A trainer saves its state under these keys, but a model may have modules of the same names."""
_LOSS_SCALE = compile_lazily(r"growth|backoff|hysteresis|(loss|cur)_scale|good_steps|fin_steps")
_TRAINER_STATE = compile_lazily(
    r"""^(keras_api/metrics|(amp|grad|loss)_scaler)[./] | ^metrics/.*/vars/$
    | ^(scheduler|rngs?)(_state|_state_dict)([./]|$)
    | ^state\.rng[./]
    | (^|[./])(lr_schedulers?|opt_param_scheduler|rngs)(_state|_state_dict)?[./]
    | (^|[./_])(rng_states?|rng_key|rng_tracker_states|(torch|cpu|cuda|numpy|np|python)_rng|generator_state$|
        random_states?|random_seed|manual_seed|seed_generator)([./_]|$)
    | ^_CHECKPOINTABLE_OBJECT_GRAPH$ | /ITERATOR_STATE$
    """,
    re.VERBOSE | re.IGNORECASE,
)
_RANDOM_WORD = compile_lazily(r"random|generator", re.IGNORECASE)
_COUNTER = compile_lazily(
    r"""(^|[./])(global_step|save_counter|n_averaged|num_updates|best_\w+)$
    | ^((\w*state|trainer|training|meta)[./])?(\w+_)?
      (steps?|epochs?|iter|iterations?|loss|best|score|metric|acc|accuracy|lr|learning_rate|seed|tokens_seen)$
    """,
    re.VERBOSE | re.IGNORECASE,
)
"""The names that are the trainer's only if they hold a single value."""
_BUFFER = compile_lazily(
    r"""(^|[./])(
        running_mean | running_var | num_batches_tracked | moving_mean | moving_variance
      | (\w+_)?mask | masked_bias | tril
      | position_ids | token_type_ids | (\w+_)?inv_freq | _?(cos|sin)_cached | freqs_cis | rope\.freqs | pe
      | rope_freqs\.weight | rope_factors_(long|short)\.weight | relative_position_index | relative_coords_table
      | betas | \w*alphas_cumprod(_prev)? | posterior_(variance|log_variance_clipped|mean_coef)
      | mel_filters | anchors | anchor_grid | final_logits_bias | _float_tensor | _extra_state | version
      | (gate|mlp|router)\.e_score_correction_bias | tideid | layer_scalar | num_points_scale | (input|output)_(min|max)
      | amax_history\w* | (local_)?tokens_per_expert
      | _?codebook\.(cluster_size|cluster_usage|embed|embed_avg|embed_sum|inited|initialized)
      | EncDecAttention\.relative_attention_bias\.weight  # The first T5s stored this table, which they never use.
    )$
    | (^|[./])batch_stats[./]
    """,
    re.VERBOSE,
)
_PARAMETER = compile_lazily(r"[./](weight|bias|kernel)$")
_ATTENTION_BIAS = compile_lazily(r"(attn|attention)\.bias$")
_KERAS_NORMALIZATION = compile_lazily(r"(^|/)batch_normalization_?/vars/$")
_BACKBONE_NORM = compile_lazily(
    r"(^|\.)backbone\.+(conv_encoder|model|body)\.(.*\.)?(bn|downsample\.|normalization)\.(weight|bias)$"
)
_TENSORFLOW_SUFFIX = compile_lazily(r"(/\.ATTRIBUTES/VARIABLE_VALUE|:)$")


def find_roles(entries: Mapping[str, Entry]) -> dict[str, Role]:
    """Return the role of each tensor that is not a weight."""
    # A model has many names but few that differ in more than their numbers, so each of those is judged once.
    joined_names = "\n".join([name.replace("\n", " ") for name in entries])
    stems = joined_names.translate(NO_DIGITS).split("\n")
    clues = {stem: _find_clue(stem) for stem in set(stems)}
    roles: dict[str, Role] = {}
    branches: dict[str, list[str]] = {}
    for (name, entry), stem in zip(entries.items(), stems, strict=False):  # With no names there is one empty stem.
        if clues[stem] == "branch" and entry.role is None:
            branches.setdefault(_find_branch(name), []).append(name)
        elif entry.role or clues[stem]:
            role = _decide_role(name, entries, stem, clues[stem])
            if role != "weight":
                roles[name] = role
    for branch, names in branches.items():
        if branch_role := _judge_branch(branch, names, entries):
            roles |= dict.fromkeys(names, branch_role)
        else:
            roles |= {name: "buffer" for name in names if _BUFFER.search(name.translate(NO_DIGITS))}
    return roles


def guess_role(name: str) -> Role:
    """Return the role of a tensor of which only the name is known, such as one in a lost shard."""
    clue = _find_clue(name.translate(NO_DIGITS))
    if clue == "branch" and _OPTIMIZER_BRANCH.search(name.translate(NO_DIGITS)) and _OPTIMIZER_WORD.search(name):
        return "optimizer"
    return clue if clue in ("optimizer", "trainer", "buffer") else "weight"


def has_ambiguous_name(name: str) -> bool:
    """Return whether a name such as `step` or `scaler.mean` may be the trainer's as well as the model's."""
    is_tensorflows = name.startswith(("global_step", "save_counter"))
    return not is_tensorflows and _find_clue(name.translate(NO_DIGITS)) in ("branch", "counter")


def depends_on_other_tensors(name: str) -> bool:
    """Return whether the role of a tensor can be told only from the names of others, which any shard may hold."""
    if not (
        "backbone" in name or "batch_normalization" in name or "opt" in name.lower() or _TRAINER_BRANCH.match(name)
    ):
        return False
    return _find_clue(name.translate(NO_DIGITS)) in ("keras normalization", "backbone norm", "branch")


def _find_clue(stem: str) -> _Clue | None:
    stem = _TENSORFLOW_SUFFIX.sub("", stem)
    if _TENSORFLOW_SLOT in stem or _OPTIMIZER_SLOT.search(stem):
        return "optimizer"
    if _OPTIMIZER_BRANCH.search(stem):
        return "branch"
    if _TRAINER_STATE.search(stem) and not _PARAMETER.search(stem):
        return "trainer"
    if _TRAINER_BRANCH.match(stem):
        return "branch"
    if _COUNTER.search(stem):
        return "counter"
    if _BUFFER.search(stem):
        return "buffer"
    if _ATTENTION_BIAS.search(stem):
        return "attention bias"
    if _KERAS_NORMALIZATION.search(stem):
        return "keras normalization"
    if _BACKBONE_NORM.search(stem):
        return "backbone norm"
    return None


def _decide_role(name: str, entries: Mapping[str, Entry], stem: str, clue: _Clue | None) -> Role:
    entry = entries[name]
    if entry.role not in (None, "model"):
        return entry.role
    if clue == "attention bias":  # GPT-2 and its kin call their causal mask so. It has the shape [1, 1, n, n].
        return "buffer" if len(entry.shape) == 4 and entry.shape[:2] == (1, 1) else "weight"
    if clue == "keras normalization":  # Keras numbers a layer's variables, and the moving statistics are the last two.
        group, _, number = name.rpartition("/")
        return "weight" if len(number) != 1 or f"{group}/{int(number) + 2}" in entries else "buffer"
    if clue == "backbone norm":
        return "buffer" if _is_frozen_batch_norm(name.rpartition(".")[0], entries) else "weight"
    if clue is None or clue == "branch" or (entry.role == "model" and clue != "buffer"):
        # Within a model, `optimizer` or `metrics` can only be the name of a module.
        return "buffer" if clue and _BUFFER.search(stem) else "weight"
    if clue == "trainer" and _RANDOM_WORD.search(stem) and _is_float_array(entry):  # A generator's state is integers.
        return "weight"
    if clue == "counter":
        return "trainer" if prod(entry.shape) == 1 else "weight"
    return clue


def _find_branch(name: str) -> str:
    """Return the start of a name, up to the part that may be an optimizer or a part of the trainer."""
    stem = name.translate(NO_DIGITS)
    match = _OPTIMIZER_BRANCH.search(stem) or _TRAINER_BRANCH.match(stem)
    parts = re.findall(r"[^./]*[./]?", name)
    return "".join(parts[: len(re.findall(r"[./]", stem[: match.end()])) or 1]) if match else name


def _judge_branch(branch: str, names: Sequence[str], entries: Mapping[str, Entry]) -> Role | None:
    """Return the role of all the tensors in a branch, or None if it may as well be a module of the model."""
    if _OPTIMIZER_BRANCH.search(branch.translate(NO_DIGITS)):
        key_start = len(re.sub(r"[^./]*[./]$", "", branch))
        if any(_OPTIMIZER_WORD.search(name[key_start:]) for name in names):
            return "optimizer"
        if any(_PARAMETER.search(name) for name in names):
            return None
        other_shapes = {entry.shape for name, entry in entries.items() if not name.startswith(branch)}
        is_listed = all(name[len(branch) :][:1].isdigit() for name in names)
        return "optimizer" if is_listed and all(entries[name].shape in {(), *other_shapes} for name in names) else None
    if branch.lower().startswith("scaler"):
        return "trainer" if any(_LOSS_SCALE.search(name) for name in names) else None
    return None if any(_may_be_learned(name, entries[name]) for name in names) else "trainer"


def _may_be_learned(name: str, entry: Entry) -> bool:
    """Return whether a tensor is more than a count or a single figure."""
    is_integer = entry.dtype in DTYPES and DTYPES[entry.dtype].kind in ("int", "uint", "bool")
    return _PARAMETER.search(name) is not None or (prod(entry.shape) > 1 and not is_integer)


def _is_float_array(entry: Entry) -> bool:
    return entry.dtype in DTYPES and DTYPES[entry.dtype].kind == "float" and prod(entry.shape) > 1


def _is_frozen_batch_norm(module: str, entries: Mapping[str, Entry]) -> bool:
    """Return whether a module of a detector's backbone is a frozen batch norm, whose weight and bias are buffers.

    Such a norm counts no batches. DETR's `conv_encoder` freezes all of them, though some of its files keep the counts.
    """
    if f"{module}.running_mean" not in entries:
        return False
    return ".conv_encoder." in module or f"{module}.num_batches_tracked" not in entries
