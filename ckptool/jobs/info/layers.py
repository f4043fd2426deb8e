"""Reads how many layers `config.json` promises, and warns if the checkpoint lacks one of them."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from itertools import islice

from ckptool import notes
from ckptool.conventions import LANGUAGE_MODEL_KEYS
from ckptool.discovery.file_names import is_model_name
from ckptool.discovery.rank_names import is_rank_name
from ckptool.errors import short_path
from ckptool.jobs.info.fields import Fields
from ckptool.reader.checkpoint import Checkpoint

_LAYER_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_ENCODER_KEYS = ("encoder_layers", "num_encoder_layers")
_DECODER_KEYS = ("decoder_layers", "num_decoder_layers")

_LAYER_NAME = re.compile(r"((?:^|.*?\.)(?:layers?|h|blocks?|transformer_blocks))\.(\d{1,9})\.")
"""The groups are the name of the outermost stack of layers that a tensor is in, and the number of its layer."""
_OTHER_MODALITY = re.compile(r"vision|visual|audio|image|qformer|resampler|projector")
_PART_NAME = re.compile(r"\d[-_]of[-_]\d|(part|shard|layer|stage)[-_]?\d")
_IRREGULAR_STACK_KEY = re.compile(r"(^|_)(loops|cycles|repeats|block_configs|backbone_config)$")
"""Fields with such a key describe layers that are used twice, left empty, or counted by a detector's own rules."""
_MAX_NAMED_LAYERS = 8


def count_layers(config: Fields) -> int | None:
    """Return the number of layers of the model, of its language model, or of its encoder if it has a decoder too."""
    for section in (*(config.get_section(key) for key in LANGUAGE_MODEL_KEYS), config, config.get_section("encoder")):
        count = section.get_count(*_ENCODER_KEYS, *_LAYER_KEYS, *_DECODER_KEYS)
        if count is not None:
            return count
    return None


def warn_of_absent_layers(checkpoint: Checkpoint, weights: list[str], config: Fields) -> None:
    """Warn for each stack of layers that lacks one which `config` promises. Names of no known form get no warning."""
    if not config.path or not config or not _should_hold_whole_model(checkpoint):
        return
    stacks: dict[str, set[int]] = defaultdict(set)
    for name in [*weights, *checkpoint.lost]:  # A lost tensor is reported as damage already.
        if match := _LAYER_NAME.match(name):
            stacks[match[1]].add(int(match[2]))
    for part, count in _count_layers_by_stack(config).items():
        candidates = [stack for stack in stacks if _find_encoder_or_decoder(stack) == part or not part]
        candidates = [stack for stack in candidates if not _OTHER_MODALITY.search(stack)] or candidates
        if not candidates:
            continue
        present_counts = {stack: sum(number < count for number in stacks[stack]) for stack in candidates}
        fullest = max(candidates, key=lambda stack: present_counts[stack])
        absent_count = count - present_counts[fullest]
        if absent_count:
            notes.warn(
                f"{short_path(config.path)} promises {count} {f'{part} layers'.lstrip()}, but "
                f"{checkpoint.path} has no {_name_absent_layers(fullest, stacks[fullest], count, absent_count)}"
            )


def _should_hold_whole_model(checkpoint: Checkpoint) -> bool:
    """Return False for one shard or one rank, for a file that is not named as a model, and where damage hides names."""
    source = checkpoint.source
    if checkpoint.listing_error:
        return False
    if source.is_one_file:
        name = os.path.basename(source.name)
        return is_model_name(name) and not is_rank_name(name) and not _PART_NAME.search(name)
    return not source.merged


def _count_layers_by_stack(config: Fields) -> dict[str, int]:
    """Return the number of layers of the `encoder` and of the `decoder`, or under "" that of a model of one stack."""
    for key in LANGUAGE_MODEL_KEYS:
        if config.get_section(key):
            config = config.get_section(key)
            break
    if any(value and _IRREGULAR_STACK_KEY.search(key) for key, value in config.content.items()):
        return {}
    # Where two keys differ, the larger counts the parts of layers.
    layers = min((count for key in _LAYER_KEYS if (count := config.get_count(key))), default=None)
    encoder = config.get_count(*_ENCODER_KEYS) or config.get_section("encoder").get_count(*_LAYER_KEYS)
    decoder = config.get_count(*_DECODER_KEYS) or config.get_section("decoder").get_count(*_DECODER_KEYS, *_LAYER_KEYS)
    if encoder or decoder or config.get_flag("is_encoder_decoder"):
        counts = {"encoder": encoder or layers, "decoder": decoder}
    else:
        counts = {"": layers}
    return {part: count for part, count in counts.items() if count}


def _find_encoder_or_decoder(stack: str) -> str | None:
    """Return `encoder` or `decoder`, whichever comes first in a stack's name, as in `decoder.bert.encoder`."""
    match = re.search(r"(?:^|\.)(encoder|decoder)\.", stack)
    return match[1] if match else None


def _name_absent_layers(stack: str, present: set[int], count: int, absent_count: int) -> str:
    absent = (number for number in range(count) if number not in present)
    numbers = ", ".join(str(number) for number in islice(absent, _MAX_NAMED_LAYERS))
    if absent_count == 1:
        return f"layer {numbers} in {stack}"
    rest = f" and {absent_count - _MAX_NAMED_LAYERS} more" if absent_count > _MAX_NAMED_LAYERS else ""
    return f"layers {numbers}{rest} in {stack}"
