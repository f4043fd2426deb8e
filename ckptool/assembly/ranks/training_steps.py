"""Refuses ranks whose files record different training steps."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ckptool.assembly.catalog import Shard
from ckptool.assembly.ranks.copies import are_known_to_differ
from ckptool.assembly.ranks.rank_files import mixed_saves_error, require_one_save
from ckptool.assembly.recorded_step import read_step
from ckptool.conventions import STEP_KEYS
from ckptool.errors import short_path

_OPTIMIZER_STEP = re.compile(r"(.*\.)?state\..*\.step")


def require_one_step(path: str, shards: Sequence[Shard]) -> None:
    """Raise if the files differ in a step that they record as a number or as a tensor. No tensor is read."""
    tables = {shard.file.path: shard.table for shard in shards if shard.table}
    require_one_save(path, "steps", {file: read_step(table) for file, table in tables.items()})
    first_file, first = next(iter(tables.items()))
    for name, entry in first.entries.items():
        if entry.shape or not (name in STEP_KEYS or _OPTIMIZER_STEP.fullmatch(name)):
            continue
        for file, table in tables.items():
            if name in table.entries and are_known_to_differ([entry, table.entries[name]]):
                files = f"{short_path(first_file)} and {short_path(file)}"
                raise mixed_saves_error(path, f'its ranks are from different steps: "{name}" differs between {files}')
