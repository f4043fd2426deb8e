"""Reads what the trainer logged up to a step: the loss, the gradient norm and the learning rate.

Hugging Face's Trainer saves its whole log with every checkpoint, in `trainer_state.json`. Only the part that is new
since the step before is read, so that a run costs one log however many copies it has.
"""

from __future__ import annotations

import math
import posixpath
import re
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from ckptool.assembly.side_files import list_side_folders
from ckptool.conventions import TRAINER_STATE_NAME
from ckptool.errors import CorruptError, skipping_bad_input
from ckptool.jobs.info.training import read_loss_and_rate
from ckptool.patterns import compile_lazily
from ckptool.reader.cache import InMemoryCheckpoint
from ckptool.reader.checkpoint import Checkpoint
from ckptool.storage.documents import read_json_as
from ckptool.storage.files import File
from ckptool.storage.sources import MemorySource

_MAX_ENTRIES = 500
"""About this many entries are kept between two checkpoints, evenly spaced. That bounds the state and the memory."""
_OPENING_ENTRIES = 10
"""These are always kept, since a run may be wrecked within its first steps."""
_MAX_STEP = 2**53
_PAGE_BYTES = 64 * 1024
_PROBE_BYTES = 4096
_MAX_WHOLE_BYTES = 2 * 1024**2
"""A longer part of a log is only sampled, since most of its entries would not be kept."""
_STEP = compile_lazily(rb'"step": ?(\d+)\D')
_GLOBAL_STEP = compile_lazily(rb'"global_step": ?(\d+)\D')
_BARE_CONSTANT = compile_lazily(rb": (NaN|Infinity)\b")


class LogEntry(Struct, gc=False):
    """The trainer's figures at one step. Each is None if it was not logged."""

    step: int | None
    loss: float | None = None
    grad_norm: float | None = None
    learning_rate: float | None = None
    is_own: bool = False
    """Whether the checkpoint itself records it, and no log beside it."""


class _Record(Struct, gc=False):
    """An item of `log_history`. Callbacks may log anything under these keys."""

    step: Any = None
    loss: Any = None
    grad_norm: Any = None
    learning_rate: Any = None


class _TrainerState(Struct):
    global_step: Any = None
    log_history: list[_Record] | None = None


def read_log(
    checkpoint: Checkpoint, step: int | None, *, find_start: Callable[[], int], until: float
) -> list[LogEntry]:
    """Return what was logged after the step that `find_start` gives, up to `until`, or else the checkpoint's record.

    Raise if the Trainer's log is there but cannot be read.
    """
    if file := _find_trainer_state(checkpoint):
        return _read_trainer_log(file, find_start(), until)
    with skipping_bad_input():  # The scan reports damage.
        loss, rate = map(_to_number, read_loss_and_rate(checkpoint))
        if loss is not None or rate is not None:
            return [LogEntry(step, loss, None, rate, is_own=True)]
    return []


def _find_trainer_state(checkpoint: Checkpoint) -> File | None:
    if isinstance(checkpoint, InMemoryCheckpoint):
        return None
    catalog = checkpoint.catalog()
    store = catalog.shards[0].file.store
    files = (File(store, posixpath.join(folder, TRAINER_STATE_NAME)) for folder in list_side_folders(catalog))
    return next((file for file in files if file.is_regular), None)


def _read_trainer_log(file: File, after: int, until: float) -> list[LogEntry]:
    try:
        state = _read_pages(file, after, until) or read_json_as(file, _TrainerState, "JSON")
    except msgspec.ValidationError as error:
        raise CorruptError(f"it is no Trainer's state ({error})", path=file.path) from error
    until = min(until, state.global_step if type(state.global_step) is int else _MAX_STEP)
    # A step that a resumed run has logged again counts as it was logged last.
    records = {
        int(step): record
        for record in state.log_history or ()
        if record.loss is not None and (step := _to_number(record.step)) is not None and after < step <= until
    }
    steps = sorted(records)
    stride = 1 + len(steps) // _MAX_ENTRIES
    kept = {step: records[step] for step in steps[:_OPENING_ENTRIES] + steps[_OPENING_ENTRIES:][::-stride][::-1]}
    return [
        LogEntry(step, _to_number(record.loss), _to_number(record.grad_norm), _to_number(record.learning_rate))
        for step, record in kept.items()
    ]


def _read_pages(file: File, after: int, until: float) -> _TrainerState | None:
    """Return the part of a long log that has the wanted steps, found by bisection.

    Return None if the log is short, or is not laid out as the Trainer writes it.
    """
    pages = range(0, file.size - _PROBE_BYTES, _PAGE_BYTES)
    global_step = _GLOBAL_STEP.search(file.read(0, _PROBE_BYTES)) if len(pages) > 1 else None
    if global_step is None:
        return None

    def read_first_step(offset: int, default: float) -> float:
        match = _STEP.search(file.read(offset, _PROBE_BYTES))
        return int(match[1]) if match else default

    # A page that shows no step is taken in, from either side.
    until = min(until, int(global_step[1]))
    first = bisect_right(pages, float(after), lo=1, key=lambda page: read_first_step(page, math.inf))
    last = bisect_right(pages, until, lo=first, key=lambda page: read_first_step(page, 0))
    start, last_page = pages[first - 1], pages[last - 1]
    end = pages[last] + _PROBE_BYTES if last < len(pages) else file.size
    spans = [(start, end - start)]
    if end - start > _MAX_WHOLE_BYTES:
        samples = range(start + 2 * _PAGE_BYTES, last_page - _PAGE_BYTES, (end - start) // (_MAX_ENTRIES // 2))
        spans = [(start, _PAGE_BYTES + _PROBE_BYTES), *((offset, _PROBE_BYTES) for offset in samples)]
        spans.append((last_page - _PROBE_BYTES, end - last_page + _PROBE_BYTES))
    parts = file.store.map(lambda span: _cut_records(file.read(*span), is_head=span[0] == 0), spans)
    text = _BARE_CONSTANT.sub(rb': "\1"', b"[%b]" % b",".join(filter(None, parts)))  # msgspec refuses them bare.
    try:
        records = read_json_as(MemorySource(file.path, text), list[_Record], "JSON")
    except (CorruptError, msgspec.ValidationError):
        return None
    return _TrainerState(int(global_step[1]), records) if records else None


def _cut_records(data: bytes, *, is_head: bool) -> bytes:
    """Return the whole records among some bytes of a log. Those of the file's head begin with the log's key."""
    opening = re.search(rb'"log_history"', data) if is_head else _STEP.search(data)
    start = data.find(b"{", opening.end()) if opening else -1
    last_step = data.rfind(b'"step":')
    end = data.find(b"}", last_step) + 1 or data.rfind(b"}", 0, last_step) + 1
    return data[start:end] if 0 <= start < last_step else b""


def _to_number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None
