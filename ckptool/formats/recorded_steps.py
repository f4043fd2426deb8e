"""Reads the training step that a checkpoint records in its metadata, for the formats that need no code of their own."""

from ckptool.tables.table import Table

STEP_KEYS = ("global_step", "step", "ss_steps")
"""These are the keys that trainers use, the likeliest first. kohya's LoRA trainer writes `ss_steps`."""


def read_step_from_metadata(table: Table) -> int | None:
    """Return the step under one of the usual keys. It may be text, which is all that safetensors can store."""
    metadata = table.read_metadata()
    for key in STEP_KEYS:
        text = str(metadata.get(key))
        if text.isdecimal() and len(text) < 20:
            return int(text)
    return None
