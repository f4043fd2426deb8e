"""Tells the user of things that are no error: at once through the logger `ckptool`, and later in the job's result."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, ParamSpec, Protocol, TypeVar


class Note(NamedTuple):
    text: str
    is_warning: bool


_log = logging.getLogger("ckptool")
_collected: ContextVar[list[Note] | None] = ContextVar("notes", default=None)

_silenced: ContextVar[list[Note] | None] = ContextVar("silenced_notes", default=None)


class _Result(Protocol):
    notes: list[str]


P = ParamSpec("P")
ResultT = TypeVar("ResultT", bound=_Result)


def note(message: str) -> None:
    """Say what was chosen or done."""
    _tell(Note(message, is_warning=False))


def warn(message: str) -> None:
    """Point to a fault that the result does not depend on. One that it does depend on is an error."""
    _tell(Note(message, is_warning=True))


def _tell(new: Note) -> None:
    if not new.is_warning and (kept_back := _silenced.get()) is not None:
        kept_back.append(new)
        return
    collected = _collected.get()
    if collected is not None and new not in collected:
        collected.append(new)
    _log.log(logging.WARNING if new.is_warning else logging.INFO, "%s", new.text)


@contextmanager
def collect() -> Iterator[list[Note]]:
    """Give a list that gains each distinct note and warning of the block. Nested blocks share one."""
    collected = _collected.get()
    if collected is None:
        collected = []
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


@contextmanager
def silenced() -> Iterator[list[Note]]:
    """Give a list that gains the block's notes in the user's place. Warnings are told as ever."""
    kept_back: list[Note] = []
    token = _silenced.set(kept_back)
    try:
        yield kept_back
    finally:
        _silenced.reset(token)


def kept_in_result(job: Callable[P, ResultT]) -> Callable[P, ResultT]:
    """Have a job's result hold the notes and warnings that the job gave, before any of its own."""

    @functools.wraps(job)
    def run(*args: P.args, **kwargs: P.kwargs) -> ResultT:
        with collect() as collected:
            result = job(*args, **kwargs)
        result.notes = [each.text for each in collected] + result.notes
        return result

    return run
