"""Decides what it means that the ranks' copies of a tensor differ: an error, unless each rank keeps its own."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.ranks.rank_files import mixed_saves_error
from ckptool.errors import CorruptError, MissingError, UnsupportedError, join_abridged, short_path
from ckptool.formats.replicas import CopiesDifferError, ReplicatedPiece
from ckptool.tables.table import Entry
from ckptool.tensors.names import natural_order

_SHARED_PARAMETER = re.compile(r"(?!.*expert).*\.(weight|bias)")
"""Matches the name of a parameter that no kind of parallelism gives each rank its own of."""


def settle_copies(catalog: Catalog, *, maybe_split: Container[str] = ()) -> Catalog:
    """Return the catalog with the lowest rank's buffers and trainer state, and with errors for other differing copies.

    The tensors in `maybe_split` must be equal whatever their role. A difference that the stored CRCs do not show is
    found when the values are read.
    """
    entries = dict(catalog.entries)
    differing_own_names = []
    for name, entry in catalog.entries.items():
        if not _has_copies(entry):
            continue
        # The CRCs of DCP lie beside each chunk's values, and a listing does not go there.
        error = _find_known_difference(entry) if catalog.is_joined else None
        if catalog.role_of(name) in ("buffer", "trainer") and name not in maybe_split:
            entries[name] = _keep_lowest_copy(entry)
            differing_own_names += [name] if error else []
        elif error and not entry.error:
            entries[name] = replace(entry, error=error)
    return replace(catalog, entries=entries, notes=[*catalog.notes, *_describe(catalog.path, differing_own_names)])


def refuse_mixed_saves(catalog: Catalog) -> Catalog:
    """Return the catalog with an error for each tensor of several files, if every replicated parameter differs.

    That is what the files of two steps look like. The shards of such a tensor would fit together, and be wrong.
    """
    names = [name for name, entry in catalog.entries.items() if _has_copies(entry)]
    witnesses = [name for name in natural_order(names) if _SHARED_PARAMETER.fullmatch(name)]
    if not witnesses or not all(_find_known_difference(catalog.entries[name]) for name in witnesses):
        return catalog
    cause = f'its ranks seem to be from different steps, since their copies of "{witnesses[0]}" differ'
    error = mixed_saves_error(catalog.path, cause)
    entries = dict(catalog.entries)
    for name, entry in catalog.entries.items():
        if not entry.error and len({piece.file for piece in entry.pieces}) > 1:
            entries[name] = replace(entry, error=error)
    return replace(catalog, entries=entries)


def are_known_to_differ(copies: Sequence[Entry]) -> bool:
    """Return whether the shapes or the stored CRCs of some copies show that they differ. This reads nothing."""
    if any((copy.dtype, copy.shape) != (copies[0].dtype, copies[0].shape) for copy in copies):
        return True
    return len({copy.pieces[0].crc_of_values() for copy in copies if len(copy.pieces) == 1} - {None}) > 1


def _has_copies(entry: Entry) -> bool:
    return isinstance(entry.error, CopiesDifferError) or any(type(piece) is ReplicatedPiece for piece in entry.pieces)


def _find_known_difference(entry: Entry) -> CopiesDifferError | None:
    if isinstance(entry.error, CopiesDifferError):
        return entry.error
    with suppress(CorruptError, MissingError, UnsupportedError):  # Reading the tensor will report these.
        for piece in entry.pieces:
            if type(piece) is ReplicatedPiece and (error := piece.find_known_difference()):
                return error
    return None


def _keep_lowest_copy(entry: Entry) -> Entry:
    pieces = [piece.stored if type(piece) is ReplicatedPiece else piece for piece in entry.pieces]
    return replace(entry, pieces=pieces, error=None if isinstance(entry.error, CopiesDifferError) else entry.error)


def _describe(path: str, differing_own_names: Iterable[str]) -> list[str]:
    quoted_names = join_abridged([f'"{name}"' for name in natural_order(differing_own_names)], at_most=3)
    if not quoted_names:
        return []
    return [f"{short_path(path)}: each rank keeps its own {quoted_names}; the lowest rank's is shown"]
