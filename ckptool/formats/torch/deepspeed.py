"""Reads what the files of DeepSpeed's ZeRO say about the model, whose weights are not their tensors.

Each rank's optimizer file holds its share of the master weights in flat buffers, and the model file lists the
parameters in them. Under stage 3 a parameter's own tensor in the model file is empty. The model file of a
pipeline's stage has no weights at all, but says something of those that the stage's layers must have.
"""

from __future__ import annotations

from collections.abc import Hashable
from math import prod
from typing import Any

from msgspec.structs import replace

from ckptool import limits
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats.torch.containers import Container
from ckptool.formats.torch.storages import parse_shape
from ckptool.formats.torch.tensors import describe_tensor, is_tensor
from ckptool.formats.unpickling.pickle_objects import PickledObject, get_named_items
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.tables.rank_shares import PipelineStage, RefusedShare, ZeroModel, ZeroPartition
from ckptool.tables.table import Entry, RankShare, count_values
from ckptool.tensors.selection import Shape

_MODEL_FILE_KEYS = {"ds_version", "ds_config", "param_shapes", "dp_world_size"}
"""DeepSpeed's model file has at least one of these keys beside `module`."""
_PARTITIONS_KEY = "single_partition_of_fp32_groups"
"""Stages 1 and 2 and the bfloat16 optimizer keep their flat buffers under this key."""
_MOMENT_KEYS = ("exp_avg", "momentum_buffer", "square_avg", "sum")
"""torch's optimizers keep a tensor of the parameter's shape under one of these."""
_PIPELINE_HINT = "Name its folder to get the model's weights, which are in the layer_*-model_states.pt files."
_ZERO_HINT = "Name its folder to get the model's weights, joined from the ranks' *_optim_states.pt files."


def read_zero_share(container: Container, entries: dict[str, Entry]) -> RankShare | None:
    """Return what a file of ZeRO says about its place, or None for any other file, such as that of stage 0."""
    top_level = get_named_items(container.root)
    is_optimizer_file = _is_optimizer_file(top_level)
    is_stage = _is_model_file(top_level) and top_level["module"] is None
    if not (is_optimizer_file or is_stage or (_is_model_file(top_level) and top_level.get("param_shapes") is not None)):
        return None
    try:
        with translate_parser_errors(container.path, "DeepSpeed ZeRO state", TypeError, AttributeError):
            if is_stage:
                return _read_stage(container, top_level)
            if layout := _find_unjoined_layout(top_level):
                cause = f"it is part of a DeepSpeed save with {layout}, whose ranks are not joined"
                raise UnsupportedError(cause, path=container.path, hint="Merge it with DeepSpeed's own tools.")
            if is_optimizer_file:
                return _read_partition(container, get_named_items(top_level["optimizer_state_dict"]))
            return _read_model(container, top_level, entries)
    except (CorruptError, UnsupportedError) as error:
        return RefusedShare(world_size=1, error=error)


def _is_model_file(top_level: dict[str, Any]) -> bool:
    return "module" in top_level and not _MODEL_FILE_KEYS.isdisjoint(top_level)


def _is_optimizer_file(top_level: dict[str, Any]) -> bool:
    state = get_named_items(top_level.get("optimizer_state_dict"))
    return "zero_stage" in state or _PARTITIONS_KEY in state


def _get_zero_config(top_level: dict[str, Any]) -> dict[str, Any]:
    return get_named_items(get_named_items(top_level.get("ds_config")).get("zero_optimization"))


def _find_unjoined_layout(top_level: dict[str, Any]) -> str | None:
    """Return the feature, if there is one, under which the flat buffers of the ranks do not make up the model."""
    config = _get_zero_config(top_level)
    state = get_named_items(top_level.get("optimizer_state_dict"))
    degrees = get_named_items(top_level.get("checkpoint_parallel_dimensions"))
    counts = state.get("partition_count")
    if degrees.get("pp_degree", 1) > 1:
        return "pipeline parallelism"
    if degrees.get("tp_degree", 1) > 1 or top_level.get("mp_world_size", 1) > 1:
        return "tensor parallelism"
    has_experts = top_level.get("num_experts") or top_level.get("ds_autoep_layers") or top_level.get("autoep_layers")
    if has_experts or "ds_zero_partition_groups" in state or (type(counts) is list and min(counts) != max(counts)):
        return "expert parallelism"
    if config.get("mics_shard_size", 0) > 0:
        return "MiCS"
    if get_named_items(config.get("offload_optimizer")).get("device") == "nvme":
        return "its optimizer offloaded to NVMe"
    return None


def _read_stage(container: Container, top_level: dict[str, Any]) -> PipelineStage:
    optimizer = get_named_items(top_level.get("optimizer"))
    parameters: dict[str, Shape | None] = dict.fromkeys(_list_partitioned_names(optimizer))
    has_shapes = top_level.get("param_shapes") is not None
    for group in _parse_groups(container, top_level) if has_shapes else ():
        parameters |= group
    data_parallel_size = _parse_world_size(top_level.get("dp_world_size", 1))
    flat_groups = optimizer.get("fp32_groups_flat")  # In 16 bits, the optimizer wraps torch's.
    tensors = flat_groups or _list_moments(get_named_items(optimizer.get("optimizer_state_dict")) or optimizer)
    degree = get_named_items(top_level.get("checkpoint_parallel_dimensions")).get("tp_degree")
    step = top_level.get("global_steps")
    return PipelineStage(
        world_size=_parse_world_size(top_level.get("mp_world_size", 1)),
        step=step if type(step) is int else None,
        tensor_parallel_size=None if degree is None else _parse_world_size(degree),
        data_parallel_size=data_parallel_size,
        parameters=parameters,
        names_all=has_shapes or (bool(parameters) and data_parallel_size == 1),
        buffer_names=[name for name in top_level.get("buffer_names") or () if type(name) is str],
        trained=[describe_tensor(container, tensor) for tensor in tensors],
        is_flat=bool(flat_groups),
    )


def _list_partitioned_names(state: dict[str, Any]) -> list[str]:
    """Return the parameters that lie in one rank's partition. Early releases do not name them."""
    groups = state.get("param_slice_mappings")
    return [name for group in groups for name in get_named_items(group)] if type(groups) is list else []


def _list_moments(optimizer: dict[str, Any]) -> list[PickledObject]:
    """Return one tensor for each parameter of which a torch optimizer keeps a moment."""
    if type(optimizer.get("state")) is not PickledObject:
        return []
    moments = []
    for _, state in optimizer["state"].iter_items():
        items = get_named_items(state)
        values = [] if "projector" in items else map(items.get, _MOMENT_KEYS)  # GaLore's moments have a lower rank.
        moments += [value for value in values if type(value) is PickledObject and is_tensor(value)][:1]
    return moments


def _parse_groups(container: Container, top_level: dict[str, Any]) -> list[dict[str, Shape]]:
    groups = top_level["param_shapes"]
    if type(groups) is not list:  # Early releases have one group, and no list around it.
        groups = [groups]
    return [_parse_shapes(container, group) for group in groups]


def _read_model(container: Container, top_level: dict[str, Any], entries: dict[str, Entry]) -> ZeroModel:
    fragments = get_named_items(top_level.get("frozen_param_fragments"))
    tied_names = get_named_items(top_level.get("shared_params"))
    step = top_level.get("global_steps")
    return ZeroModel(
        world_size=_parse_world_size(top_level["dp_world_size"]),
        step=step if type(step) is int else None,
        parameter_groups=_parse_groups(container, top_level),
        module={name.removeprefix("module."): entry for name, entry in entries.items() if name.startswith("module.")},
        buffer_names=[name for name in top_level.get("buffer_names", ()) if type(name) is str],
        frozen_shapes=_parse_shapes(container, top_level.get("frozen_param_shapes")),
        frozen_fragments={name: describe_tensor(container, tensor) for name, tensor in fragments.items()},
        tied_names={name: first_name for name, first_name in tied_names.items() if type(first_name) is str},
        omits_frozen="frozen_param_shapes" in top_level and top_level["frozen_param_shapes"] is None,
    )


def _read_partition(container: Container, state: dict[str, Any]) -> ZeroPartition:
    # The bfloat16 optimizer records no stage. It partitions as stage 1 does, but saves its padding too.
    stage = state.get("zero_stage", 1)
    if type(stage) is PickledObject:  # It is a member of an enum.
        stage = stage.args[0]
    if stage not in (1, 2, 3):
        raise ValueError("its stage is not 1, 2 or 3")
    tensors = state["fp32_flat_groups" if stage == 3 else _PARTITIONS_KEY]
    flat_buffers = [describe_tensor(container, tensor) for tensor in tensors]
    sizes = [prod(buffer.shape) for buffer in flat_buffers]
    if stage < 3 and "zero_stage" in state and "group_paddings" in state:
        cut_off = _parse_counts(state["group_paddings"])
        sizes = [size + padding for size, padding in zip(sizes, cut_off, strict=True)]
    paddings = state.get("param_alignment_paddings")
    counts = state["partition_count"]
    return ZeroPartition(
        world_size=_parse_world_size(counts[0] if type(counts) is list else counts),
        stage=stage,
        step=_identify_step(container, state),
        flat_buffers=flat_buffers,
        padded_sizes=sizes,
        parameter_paddings=None if paddings is None else [_parse_counts(group) for group in paddings],
        parameter_names=_list_partitioned_names(state),
    )


def _identify_step(container: Container, state: dict[str, Any]) -> Hashable:
    """Return the optimizer's count of steps. Where that is a tensor, its stored CRC serves, which costs no read."""
    optimizer = get_named_items(state.get("base_optimizer_state", state.get("optimizer_state_dict")))
    step = state.get("base_optimizer_state_step")
    if step is None and optimizer.get("param_groups"):
        step = get_named_items(optimizer["param_groups"][0]).get("step")
    if step is None and type(optimizer.get("state")) is PickledObject:
        _, first_state = next(optimizer["state"].iter_items(), (None, None))
        step = get_named_items(first_state).get("step")
    if type(step) is PickledObject and is_tensor(step):
        pieces = describe_tensor(container, step).pieces
        checksum = pieces[0].checksum() if pieces else None
        return f"CRC {checksum.expected:08x}" if checksum else None
    return step if type(step) is int else None


def _parse_shapes(container: Container, shapes_by_name: Any) -> dict[str, Shape]:
    shapes = {name: parse_shape(shape) for name, shape in get_named_items(shapes_by_name).items()}
    for name, shape in shapes.items():
        count_values(shape, container.path, name)
    return shapes


def _parse_counts(counts: Any) -> tuple[int, ...]:
    if not all(type(count) is int and count >= 0 for count in counts):
        raise ValueError("a padding is no count")
    return tuple(counts)


def _parse_world_size(world_size: Any) -> int:
    if type(world_size) is not int or not 1 <= world_size <= limits.MAX_SHARDS:
        raise ValueError("its number of ranks is impossible")
    return world_size


def flag_zero_placeholders(container: Container, entries: dict[str, Entry], share: RankShare | None) -> list[str]:
    """Give the empty placeholders of ZeRO-3 in `entries` an error, and return the notes that explain a ZeRO file."""
    top_level = get_named_items(container.root)
    if _is_optimizer_file(top_level):
        return [f"it holds one rank's flattened share of a DeepSpeed ZeRO run. {_ZERO_HINT}"]

    if isinstance(share, PipelineStage):
        return [f"it holds the trainer's state for one stage of a DeepSpeed pipeline. {_PIPELINE_HINT}"]
    if _is_model_file(top_level):
        placeholders = _find_placeholders(top_level, entries)
        if not placeholders and isinstance(share, ZeroModel):
            return ["it is a DeepSpeed ZeRO model file. The master weights are in the ranks' *_optim_states.pt files."]
        if not placeholders:
            return []
        error = UnsupportedError("it is an empty DeepSpeed ZeRO-3 placeholder", path=container.path, hint=_ZERO_HINT)
        for name in placeholders:
            entries[name] = replace(entries[name], error=error)
        count = len(placeholders)
        return [f"it is a DeepSpeed ZeRO-3 model file: {count} tensors are empty placeholders. {_ZERO_HINT}"]

    empty_count = sum(entry.shape == (0,) for entry in entries.values())
    if empty_count > 1 and 2 * empty_count > len(entries):
        cause = "like the placeholders of a model that was saved under DeepSpeed ZeRO-3 without gathering its weights"
        return [f"{empty_count} of its {len(entries)} tensors are empty, {cause}"]
    return []


def _find_placeholders(top_level: dict[str, Any], entries: dict[str, Entry]) -> list[str]:
    """Return the names of the empty weights in DeepSpeed's model file, if it was saved under stage 3."""
    weights = [name for name in entries if name.startswith("module.")]
    empty_weights = [name for name in weights if entries[name].shape == (0,)]
    stage = _get_zero_config(top_level).get("stage")
    # A file that does not record its stage is taken for stage 3 if half of its weights are empty.
    is_stage_3 = 2 * len(empty_weights) >= len(weights) if stage is None else stage == 3
    return empty_weights if is_stage_3 else []
