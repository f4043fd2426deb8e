"""Reads the training step that a checkpoint records in its metadata."""

from ckptool.conventions import STEP_KEYS, VAGUE_STEP_KEYS
from ckptool.patterns import compile_lazily
from ckptool.tables.table import Table

_FAIRSEQ_KEY = compile_lazily(r"optimizer_history\.(\d{1,9})\.num_updates")
"""fairseq adds to this history at each save, so its last entry is the current one."""
_TOP_KEYS = {"optimizer_history", *(key.partition(".")[0] for key in (*STEP_KEYS, *VAGUE_STEP_KEYS))}
_MAX_DIGITS = 19


def read_step_from_metadata(table: Table) -> int | None:
    """Return the step under the likeliest of the usual keys, or None if there is none."""
    metadata = table.read_metadata_under(_TOP_KEYS) if table.read_metadata_under else table.read_metadata()
    counts = {key: value for key, value in metadata.items() if type(value) is int and value >= 0}
    for key in STEP_KEYS:
        if key in counts:
            return counts[key]
        text = metadata.get(key)  # Text is all that safetensors can store, for figures and settings alike.
        if isinstance(text, str) and text.isdecimal() and len(text) <= _MAX_DIGITS:
            return int(text)
    for key in VAGUE_STEP_KEYS:
        if key in counts:
            return counts[key]
    history = {int(match[1]): count for key, count in counts.items() if (match := _FAIRSEQ_KEY.fullmatch(key))}
    return history[max(history)] if history else None
