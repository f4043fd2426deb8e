"""Lets an export that ckptool 0.2 or earlier began end as it would have then, since its first bytes are written.

Under `Request.keeps_old_plan`, an export differs from a new one in these ways:

- What has come to be refused is not: an unused option, a misleading suffix, complex128 (which is left out), codes that
  do not fit their settings, MLX's own layouts, an adapter in shards, one shard or rank, and a misfit.
- A folder implies no option, and no name is changed to fit its config.
- Lightning's `model.` stays if the names under it look like those of transformers.
- The metadata keeps the source's hashes, since the headers must keep their length.
- A folder has no subfolders, its shards are all called `model`, and it gets only the side files that it lacked.

Where that would end in wrong weights, the state is refused.
"""

from __future__ import annotations

from collections.abc import Collection

from ckptool import notes
from ckptool.assembly.catalog import Catalog
from ckptool.assembly.quantized.step import find_quantized_tensors
from ckptool.assembly.roles import guess_role, has_ambiguous_name
from ckptool.errors import StateError
from ckptool.jobs.export.request import Request
from ckptool.jobs.model_copies import is_named_as_copy
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.migrations import FIRST_VERSION_WITH_VALUES
from ckptool.writers.safetensors import SafetensorsWriter

COUNTER_KEYS = {"epoch", "step", "steps", "global_step", "global_steps", "iter", "iter_num", "iteration"}
"""The only keys by which those versions knew a training checkpoint, whose wrappers `model=True` strips."""


def adapt_request(engine: Engine, request: Request) -> None:
    """Change the request of a resumed job into what it meant to the version that began it."""
    request.keeps_old_plan = engine.journal.first_version < FIRST_VERSION_WITH_VALUES
    if not engine.is_resumed:
        engine.journal.store("format", request.destination.writer.name)
    elif engine.journal.load("format", str) is None:  # Version 1 wrote only safetensors, and without metadata.
        request.destination.writer = SafetensorsWriter
        request.keeps_metadata = False
    if request.keeps_old_plan:
        notes.note("an earlier ckptool began this export, and its plan is kept. For a new one, add `restart=True`.")


def require_same_model(catalog: Catalog, inside: Collection[str], beside: Collection[str]) -> None:
    """Raise if `model=True` takes tensors, `inside` the model or `beside` it, that those versions may have left out."""
    judged_by_name = [name for name in inside if name in catalog and catalog.entries[name].role is None]
    if (
        beside
        or any(is_named_as_copy(name) or has_ambiguous_name(name) for name in inside)
        or any(guess_role(name) == "trainer" for name in judged_by_name)
    ):
        raise _restart_error("may have left weights out of the model", catalog.path)


def require_uncast_codes(values: Catalog, cast_names: Collection[str]) -> None:
    """Raise if the codes or scales of quantized weights are among the tensors whose dtype changes."""
    if not find_quantized_tensors(values).keys().isdisjoint(cast_names):
        raise _restart_error("cast the codes of quantized weights as if they were values", values.path)


def _restart_error(fault: str, path: str) -> StateError:
    cause = f"an earlier ckptool began this export, and {fault}"
    return StateError(cause, path=path, hint="Start again with `restart=True`.")


def name_stem(stem_by_config: str | None, max_shard_size: int | None) -> str:
    """Return how those versions began the names of a folder's weights."""
    return stem_by_config if stem_by_config and not max_shard_size else "model"
