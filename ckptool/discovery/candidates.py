"""Holds the ranked candidates of a folder, from which the choice, the notes and the error all follow."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from ckptool import notes
from ckptool.discovery.rank_names import describe_ranks
from ckptool.discovery.source import Source, distinct_sources
from ckptool.errors import UsageError, join_abridged, short_path
from ckptool.formats.detection import UnfinishedError
from ckptool.storage.store import is_within
from ckptool.tensors.names import natural_order

_MAX_NAMED_RIVALS = 3


class Standing(IntEnum):
    """Says how good a candidate is, and why. The best comes first."""

    CONTENDER = auto()
    """Nothing speaks against it."""
    UNEXAMINED = auto()
    """It seems by its name to hold a checkpoint, but a better candidate was found before it was looked at."""
    AUXILIARY = auto()
    """It holds a trainer's state, a log or data, and no model."""
    OTHER_FORMAT = auto()
    """The same model is there in the preferred format."""
    EARLIER_STEP = auto()
    """A later step of the same run is there."""
    EMPTY_STEP = auto()
    """It is the folder of a later step, but holds no finished checkpoint."""
    UNFINISHED = auto()
    """It is still being written or downloaded, or that was interrupted."""


_RIVAL_STANDINGS = (Standing.CONTENDER, Standing.UNEXAMINED, Standing.OTHER_FORMAT)


class Candidate(NamedTuple):
    """A file or subfolder that a folder might stand for."""

    path: str
    standing: Standing
    source: Source | None = None
    """The checkpoint. It is None if there was no need to look, and the candidate then cannot be chosen."""
    reason: str = ""
    """Why it beats the other candidates, in words that follow its name in a note."""

    @classmethod
    def from_source(cls, source: Source, standing: Standing = Standing.CONTENDER, reason: str = "") -> Candidate:
        """Return the candidate for a checkpoint that has been found."""
        return cls(source.name, standing, source, reason)


class AmbiguousError(UsageError):
    """A name stands for several checkpoints where one is needed."""

    sources: Sequence[Source] = ()
    """The checkpoints among which the user must choose."""

    @classmethod
    def listing(
        cls, sources: Sequence[Source], *, path: str, cause: str, hint: str = "Name one of them."
    ) -> AmbiguousError:
        """Return the error whose message lists `sources` after `cause`."""
        error = cls(f"{cause}: {join_abridged([source.name for source in sources])}", path=path, hint=hint)
        error.sources = sources
        return error


def only_unfinished_error(path: str, opening_words: str, names: Sequence[str]) -> UnfinishedError:
    """Return the error for a folder or pattern in which nothing is finished."""
    cause = f"{opening_words} only an unfinished save or download: {join_abridged(names)}"
    return UnfinishedError(cause, path=path, hint="Wait for its writer to finish, or save or download it again.")


def find_leaders(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Return the candidates that can be opened and share the best standing."""
    openable = [candidate for candidate in candidates if candidate.source]
    best = min((candidate.standing for candidate in openable), default=None)
    return [candidate for candidate in openable if candidate.standing == best]


def leading_sources(candidates: Iterable[Candidate]) -> list[Source]:
    """Return the checkpoints of the candidates that share the best standing."""
    return [leader.source for leader in find_leaders(candidates) if leader.source]


def has_contender(candidates: Iterable[Candidate]) -> bool:
    """Return whether any candidate is a model that nothing speaks against."""
    return any(candidate.standing == Standing.CONTENDER for candidate in candidates)


def choose_candidate(folder: str, candidates: Sequence[Candidate]) -> Source | None:
    """Return the checkpoint of the one best candidate, and log what was chosen. Raise if several are equally good."""
    if empty_steps := _paths_with_standing(candidates, Standing.EMPTY_STEP):
        notes.warn(f"no finished checkpoint in {join_abridged(empty_steps)}")
    leaders = find_leaders(candidates)
    if len(leaders) > 1:
        raise _ambiguity_error(folder, distinct_sources(leading_sources(candidates)))
    unfinished = sorted(_paths_with_standing(candidates, Standing.UNFINISHED))
    if unfinished and not leaders:
        raise only_unfinished_error(folder, "this folder holds", unfinished)
    if unfinished:
        notes.note(f"skipping what is unfinished: {join_abridged(unfinished)}")
    if not leaders:
        return None
    chosen = leaders[0]
    remarks = [chosen.reason] if chosen.reason else []
    if rivals := _name_rivals(folder, candidates, chosen):
        remarks.append(f"and not {join_abridged(rivals, _MAX_NAMED_RIVALS)}")
    if remarks or chosen.path != folder:
        notes.note(f"opening {', '.join([short_path(chosen.path), *remarks])}")
    return chosen.source


def _name_rivals(folder: str, candidates: Sequence[Candidate], chosen: Candidate) -> list[str]:
    """Return the names within `folder` of the other models, which the user may have meant."""
    rivals = [other for other in candidates if other is not chosen and other.standing in _RIVAL_STANDINGS]
    return natural_order({rival.path.removeprefix(folder).lstrip("/") for rival in rivals})


def _paths_with_standing(candidates: Iterable[Candidate], standing: Standing) -> list[str]:
    return [candidate.path for candidate in candidates if candidate.standing == standing]


def _ambiguity_error(folder: str, sources: Sequence[Source]) -> AmbiguousError:
    """Return the error for equally good checkpoints. It names the innermost folder that holds them all."""
    common_folder = os.path.dirname(sources[0].name)
    while len(common_folder) > len(folder) and not all(is_within(source.name, common_folder) for source in sources):
        common_folder = os.path.dirname(common_folder)
    folder = max(folder, common_folder, key=len)
    unjoined = [source for source in sources if not source.has_ranks]
    entry_names = [os.path.relpath(source.name, folder).split(os.sep)[0] for source in unjoined]
    if ranks := describe_ranks(entry_names):
        description, hint = ranks
        cause = f"this folder holds {description}, each with a share of one checkpoint"
        return AmbiguousError.listing(sources, path=folder, cause=cause, hint=hint)
    cause = "this folder holds several checkpoints that are not steps of one run"
    return AmbiguousError.listing(sources, path=folder, cause=cause)
