"""Makes one catalog of the models of a pipeline, with each part's name before the names of its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog
from ckptool.errors import CkptoolError

T = TypeVar("T")


def join_parts(path: str, parts: Mapping[str, Catalog]) -> Catalog:
    """Return the catalog of all the `parts`, in which `conv.weight` of `unet` is called `unet.conv.weight`."""
    renamed = [_add_prefix(f"{name}.", part) for name, part in parts.items()]
    return Catalog(
        path=path,
        shards=[shard for part in renamed for shard in part.shards],
        entries={name: entry for part in renamed for name, entry in part.entries.items()},
        problems=[problem for part in renamed for problem in part.problems],
        lost={name: error for part in renamed for name, error in part.lost.items()},
        listing_error=next((part.listing_error for part in renamed if part.listing_error), None),
        boxes={name: index for part in renamed for name, index in part.boxes.items()},
        gaps=[gap for part in renamed for gap in part.gaps],
        side_files=[file for part in renamed for file in part.side_files],
        notes=[note for part in renamed for note in part.notes],
        quantization=next((part.quantization for part in renamed if part.quantization), None),
        stored_parts={name: weight for part in renamed for name, weight in part.stored_parts.items()},
        parts=parts,
    )


def _add_prefix(prefix: str, part: Catalog) -> Catalog:
    """Return the catalog with `prefix` before every name. The roles are those that the part has on its own."""

    def rename_keys(by_name: Mapping[str, T]) -> dict[str, T]:
        return {prefix + name: value for name, value in by_name.items()}

    def rename_error(error: CkptoolError) -> CkptoolError:
        return error if error.tensor is None else error.for_tensor(prefix + error.tensor)

    entries = {name: replace(entry, role=part.role_of(name)) for name, entry in part.entries.items()}
    return replace(
        part,
        entries=rename_keys(entries),
        problems=[rename_error(problem) for problem in part.problems],
        lost=rename_keys({name: rename_error(error) for name, error in part.lost.items()}),
        boxes=rename_keys(part.boxes),
        stored_parts={prefix + name: weight and prefix + weight for name, weight in part.stored_parts.items()},
        gaps=[rename_error(gap) for gap in part.gaps],
    )
