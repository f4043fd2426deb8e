"""Find the training step among the values that a trainer saved beside its tensors."""

from __future__ import annotations

import re

from ckptool.tables.table import Table

_STEP_KEYS = (
    "global_step",  # Lightning
    "global_steps",  # DeepSpeed
    "iteration",  # Megatron, Detectron2
    "iter_num",  # nanoGPT
    "meta.iter",  # MMEngine
    "completed_steps",
    "num_updates",
    "train_step",
    "step",
    "steps",
    "iter",
)
"""The first of these keys that holds a count gives the step. An epoch is no step, and neither is a setting."""
_FAIRSEQ_KEY = re.compile(r"optimizer_history\.(\d{1,9})\.num_updates")
"""fairseq adds to this history at each save, so its last entry is the current one."""
_TOP_KEYS = {"optimizer_history", *(key.partition(".")[0] for key in _STEP_KEYS)}


def read_step(table: Table) -> int | None:
    """Return the training step that a torch.save file records, or None if it has none under a usual key."""
    metadata = table.read_metadata_under(_TOP_KEYS) if table.read_metadata_under else table.read_metadata()
    counts = {key: value for key, value in metadata.items() if type(value) is int and value >= 0}
    for key in _STEP_KEYS:
        if key in counts:
            return counts[key]
    history = {}
    for key, count in counts.items():
        if match := _FAIRSEQ_KEY.fullmatch(key):
            history[int(match[1])] = count
    return history[max(history)] if history else None
