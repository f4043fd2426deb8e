"""Makes the model that a run started from its step 0, under the names that the run gives its tensors."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from ckptool.conventions import INNER_WRAPPERS, OLD_PARAMETER_NAMES, strip_wrappers
from ckptool.errors import UsageError
from ckptool.jobs.scan.row import ScanRow
from ckptool.patterns import compile_lazily

_ADAPTER_NAME = compile_lazily(r"lora|lokr|hada_|ia3|adapter|prompt_embeddings|^base_model\.", re.IGNORECASE)


def line_up_base(base: Sequence[ScanRow], first_step: Sequence[ScanRow]) -> list[ScanRow]:
    """Return the rows of the base that a step has too, under the step's names. An adapter shares none, and gets all.

    Two tensors are one if they have one shape, and no other tensor of the base shares as long an end of the name.
    """
    rows_of_ending = defaultdict(list)
    for row in base:
        for ending in _list_endings(row):
            rows_of_ending[ending, row.index].append(row)
    base_row_of_name = {(row.name, row.index): row for row in base}
    rows = []
    for row in first_step:
        keys = ((ending, row.index) for ending in _list_endings(row))
        candidates = next((rows_of_ending[key] for key in keys if key in rows_of_ending), [])
        partner = base_row_of_name.get((row.name, row.index)) or (candidates[0] if len(candidates) == 1 else None)
        if partner and partner.shape == row.shape:
            rows.append(replace(partner, name=row.name))
    names = [row.name for row in first_step if row.name is not None]
    if base and names and not rows and not any(map(_ADAPTER_NAME.search, names)):
        hint = "Give the model that the run started from."
        raise UsageError(f"it has no tensor of {first_step[0].checkpoint}", path=base[0].checkpoint, hint=hint)
    return rows or list(base)


def _list_endings(row: ScanRow) -> list[tuple[str, ...]]:
    """Return the ends of a tensor's name, the longest first. A last part such as `weight` says too little alone."""
    parts = re.split(r"[./]", strip_wrappers(row.name or ""))
    parts = [OLD_PARAMETER_NAMES.get(part, part) for part in parts if part not in INNER_WRAPPERS]
    return [tuple(parts[start:]) for start in range(max(1, len(parts) - 1))]
