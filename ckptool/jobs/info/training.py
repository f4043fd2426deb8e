"""Finds the step, epoch, loss and learning rate that a checkpoint records, or that `trainer_state.json` does."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from math import prod
from typing import Any, NamedTuple

from ckptool.assembly.recorded_step import read_step
from ckptool.conventions import STEP_KEYS, TRAINER_STATE_NAME, VAGUE_STEP_KEYS
from ckptool.errors import skipping_bad_input
from ckptool.jobs.info.results import Fields, Training
from ckptool.patterns import compile_lazily
from ckptool.reader.checkpoint import Checkpoint

_SECTION = r"(?:(?:\w*state|trainer|training|meta|extra)[./])?"
"""A training loop may keep its figures one level down, under such a key."""
_OPTIMIZER = r"(?:model[./])?optimizer(?:_weights)?/"

# Each figure is the first number whose name matches, trying the patterns in their order.
_STEP = (
    *(_SECTION + re.escape(key) for key in (*STEP_KEYS, *VAGUE_STEP_KEYS)),
    rf"{_OPTIMIZER}(?:\w+/)*(?:_?iterations?|iter)",
    rf"{_OPTIMIZER}vars/0",  # Keras 3 numbers its optimizer's variables. The learning rate follows the step.
)
_EPOCH = (rf"{_SECTION}epoch", "ss_epoch")
_LOSS = (rf"{_SECTION}loss", rf"{_SECTION}(?:train|training|last)_loss", rf"{_SECTION}(?:val|valid|eval)_loss")
_LEARNING_RATE = (
    r"(?:.*\.)?param_groups\.0\.lr",
    rf"{_SECTION}(?:lr|learning_rate)",
    rf"{_OPTIMIZER}_?learning_rate",
    rf"{_OPTIMIZER}vars/1",
    "ss_learning_rate",
)
_VALIDATION = compile_lazily(r"val|test|dev", re.IGNORECASE)
_LOGGED_LOSSES = ("loss", "train_loss", "eval_loss")
_VARIABLE_SUFFIX = compile_lazily(r"(/\.ATTRIBUTES/VARIABLE_VALUE|:0)$")
_MONITOR = compile_lazily(r"(callbacks\..*)\.monitor")


class _Match(NamedTuple):
    """A number and its name. Both are None if nothing has matched."""

    name: str | None
    value: float | None


class _Scalars:
    """The single numbers of a checkpoint by name, whether its metadata holds them or a tensor does."""

    def __init__(self, checkpoint: Checkpoint, metadata: dict[str, Any]) -> None:
        self._checkpoint = checkpoint
        self._metadata = metadata
        catalog = checkpoint.catalog()
        self._tensor_names: dict[str, str] = {}
        for name, role in catalog.other_roles.items():
            if role != "buffer" and prod(catalog.entries[name].shape) == 1:
                self._tensor_names[_VARIABLE_SUFFIX.sub("", name)] = name
        # A log adds millions of names, so they are searched once, and not once for each pattern.
        self._names = [name for name in chain(metadata, self._tensor_names) if _may_name_figure(name)]

    def find(self, *patterns: str) -> _Match:
        """Return the name and the value of the first number that one of `patterns` matches."""
        for pattern in patterns:
            matches = re.compile(pattern).fullmatch
            for name in self._names:
                if matches(name) and (number := self.get(name)) is not None:
                    return _Match(name, number)
        return _Match(None, None)

    def get(self, name: str) -> float | None:
        """Return the number called `name`, or None if there is none or it cannot be read."""
        value = self._metadata.get(name)
        if name in self._tensor_names:
            with skipping_bad_input():  # Damage is for `verify` to report.
                value = self._checkpoint[self._tensor_names[name]].read().item()
        return Fields({name: value}).get_number(name)


def _may_name_figure(name: str) -> bool:
    """Return whether any of the patterns above could match. All but one allow a single dot at most."""
    return name.count(".") <= 1 or name.endswith("param_groups.0.lr")


def read_own_training(checkpoint: Checkpoint, metadata: dict[str, Any]) -> tuple[Training, list[str]]:
    """Return the figures that the checkpoint itself records, and sentences on which they are."""
    scalars = _Scalars(checkpoint, metadata)
    step = read_step(checkpoint.catalog().tables[0])
    if step is None:
        step = Fields({"step": scalars.find(*_STEP).value}).get_count("step")
    loss, notes = _find_loss(scalars, metadata)
    epoch = scalars.find(*_EPOCH).value
    if epoch is not None and epoch < 0:  # It stands for none: Ultralytics sets -1 once a run has finished.
        epoch = None
    training = Training(step, epoch, loss, learning_rate=scalars.find(*_LEARNING_RATE).value)
    return training, notes


def read_loss_and_rate(checkpoint: Checkpoint) -> tuple[float | None, float | None]:
    """Return the training loss and the learning rate that it records. A validation loss also rises by overfitting."""
    scalars = _Scalars(checkpoint, checkpoint.metadata)
    losses = (*_iter_monitored_losses(scalars, checkpoint.metadata), scalars.find(*_LOSS))
    loss = next((value for name, value in losses if not _VALIDATION.search(name or "")), None)
    return loss, scalars.find(*_LEARNING_RATE).value


def describe_training(checkpoint: Checkpoint, metadata: dict[str, Any]) -> tuple[Training | None, list[str]]:
    """Return how far training had come, or None if nothing says, and sentences on where the figures are from."""
    training, notes = read_own_training(checkpoint, metadata)
    state = Fields.of_side_file(checkpoint.catalog(), TRAINER_STATE_NAME)
    # A checkpoint that records another step is not the one that the state beside it was saved with.
    if state and training.step in (None, state.get_count("global_step")):
        notes += _add_trainer_state(training, state)
    return (None if training == Training() else training), notes


def _iter_monitored_losses(scalars: _Scalars, metadata: dict[str, Any]) -> Iterator[_Match]:
    """Yield the losses by which Lightning's callbacks choose checkpoints."""
    for key, monitored in metadata.items():
        if isinstance(monitored, str) and (callback := _MONITOR.fullmatch(key)) and "loss" in monitored.lower():
            loss = scalars.get(f"{callback[1]}.current_score")
            if loss is not None:
                yield _Match(monitored, loss)


def _find_loss(scalars: _Scalars, metadata: dict[str, Any]) -> tuple[float | None, list[str]]:
    for name, loss in _iter_monitored_losses(scalars, metadata):
        return loss, [f'The loss is "{name}", as Lightning\'s ModelCheckpoint last recorded it.']
    name, loss = scalars.find(*_LOSS)
    return loss, [] if name in (None, "loss") else [f'The loss is "{name}".']


def _add_trainer_state(training: Training, state: Fields) -> list[str]:
    """Give `training` the figures that it lacks from the state of Hugging Face's Trainer. Return notes on them."""
    history = state.content.get("log_history")
    records = [record for record in history if isinstance(record, dict)] if isinstance(history, list) else []
    training.step = state.get_count("global_step")
    if training.epoch is None:
        training.epoch = state.get_number("epoch")
    notes = []
    record_of_figure = {}
    if training.loss is None:
        key = next((key for key in _LOGGED_LOSSES if any(key in record for record in records)), "loss")
        record_of_figure["loss"] = _find_last_record(records, key, state.path)
        training.loss = record_of_figure["loss"].get_number(key)
        if key != "loss":
            notes.append(f'The loss is "{key}".')
    if training.learning_rate is None:
        record_of_figure["learning rate"] = _find_last_record(records, "learning_rate", state.path)
        training.learning_rate = record_of_figure["learning rate"].get_number("learning_rate")
    return notes + _note_earlier_steps(record_of_figure, training.step)


def _note_earlier_steps(record_of_figure: dict[str, Fields], step: int | None) -> list[str]:
    """Return a sentence for each other step than `step` at which some figure was logged."""
    figures_of_step = defaultdict(list)
    for figure, record in record_of_figure.items():
        logged_step = record.get_count("step")
        if logged_step not in (None, step):
            figures_of_step[logged_step].append(figure)
    return [
        f"The Trainer last logged the {' and the '.join(figures)} at step {logged_step:,}."
        for logged_step, figures in figures_of_step.items()
    ]


def _find_last_record(records: list[dict[str, Any]], key: str, path: str | None) -> Fields:
    return Fields(next((record for record in reversed(records) if key in record), {}), path)
