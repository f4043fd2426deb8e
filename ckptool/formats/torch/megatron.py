"""Reads how a model is spread over the ranks from the `args` that Megatron saves in each rank's file."""

from __future__ import annotations

from typing import Any

from ckptool import limits
from ckptool.formats.unpickling.pickle_objects import get_attributes, get_named_items
from ckptool.tables.rank_shares import MegatronRank

_ENCODER_SETTINGS = ("encoder_pipeline_model_parallel_size", "pipeline_model_parallel_split_rank")


def read_megatron_share(root: Any) -> MegatronRank | None:
    """Return what the file of one of Megatron's several ranks says about them all, or None for any other file."""
    top_level = get_named_items(root)
    if "args" not in top_level or top_level.keys().isdisjoint(("model", "model0")):
        return None
    args = get_attributes(top_level["args"]) or get_named_items(top_level["args"])
    counts = {key: value for key, value in args.items() if type(value) is int and value > 0}
    tensor_size = counts.get("tensor_model_parallel_size", counts.get("model_parallel_size", 1))
    stage_count = counts.get("pipeline_model_parallel_size", 1)
    expert_size = counts.get("expert_model_parallel_size", 1)
    world_size = tensor_size * stage_count * expert_size
    if not 1 < world_size <= limits.MAX_SHARDS:
        return None

    # Some converters leave the version out. Only the legacy models have ever had another order of QKV.
    is_legacy = "language_model" in get_named_items(top_level.get("model"))
    version = top_level.get("checkpoint_version", 0 if is_legacy else 3)
    has_experts = "num_experts" in counts or expert_size > 1
    unjoined = None
    if "model" not in top_level or (stage_count > 1 and counts.get("virtual_pipeline_model_parallel_size", 1) > 1):
        unjoined = "virtual pipeline stages"
    elif type(version) not in (int, float) or version < 2:
        unjoined = "an old order of query, key and value (its checkpoint_version is not 2.0 or later)"
    elif not counts.keys().isdisjoint(_ENCODER_SETTINGS):
        unjoined = "pipeline stages of their own for an encoder"
    elif has_experts and counts.get("expert_tensor_parallel_size", tensor_size) != tensor_size:
        unjoined = "an expert_tensor_parallel_size other than its tensor_model_parallel_size"
    return MegatronRank(
        world_size,
        tensor_size=tensor_size,
        stage_count=stage_count,
        expert_size=expert_size,
        layer_count=counts.get("num_layers"),
        swiglu=args["swiglu"] if type(args.get("swiglu")) is bool else None,
        is_head_tied=args.get("untie_embeddings_and_output_weights") is False,
        unjoined=unjoined,
    )
