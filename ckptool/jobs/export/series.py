"""Chooses the checkpoints that `export --average` takes: the last steps of one run, or what a pattern matches."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import Struct

from ckptool import notes
from ckptool.discovery.file_names import as_finished, is_auxiliary, is_trainer_state
from ckptool.discovery.locate import locate_each
from ckptool.discovery.run_steps import RunListing, RunStep, list_run_steps
from ckptool.discovery.source import Source
from ckptool.discovery.step_names import read_counts
from ckptool.errors import CorruptError, MissingError, UnsupportedError, UsageError, join_abridged
from ckptool.jobs.export.model import find_model
from ckptool.jobs.export.request import Average
from ckptool.kernels.casting import cast_floats
from ckptool.pipeline.journal import Journal
from ckptool.pipeline.record_reader import BLOCK_BYTES
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.targets import Target
from ckptool.reader.tensor import Tensor
from ckptool.reader.views import Paired
from ckptool.storage.pathnames import has_wildcards
from ckptool.storage.store import Store
from ckptool.tensors.dtypes import DTYPES, Array
from ckptool.text import format_count

_SAMPLE_VALUES = 1024
_MAX_NAMES_IN_MESSAGE = 4
_PATTERN_HINT = "Give a pattern, in quotes, that matches the checkpoints to average."
_SOUP_HINT = "Give a pattern, in quotes, for one run. With `average=` of all, a pattern may match any checkpoints."


class Step(Struct):
    """One of the averaged checkpoints. States save these fields."""

    label: str
    """The number of its step, or else its name."""
    source: Source
    series: str
    """A text that is equal for the steps of one run."""


def choose_steps(target: Target, average: Average, journal: Journal) -> list[Step]:
    """Return the steps to average, the latest last. A resumed job gets those of its first run."""
    steps = journal.load("steps", list[Step])
    if steps is None:
        steps = [
            Step(_label(step, target.name), target.options.apply_to(step.source), step.series)
            for step in _take_last_steps(target, average)
        ]
        journal.store("steps", steps)
    if not steps:
        raise journal.damage_error("it has no steps to average")
    return steps


def describe_steps(steps: Sequence[Step]) -> str:
    """Return what the verdict says of the steps. Of a long series it gives the ends."""
    labels = [step.label for step in steps]
    word = "step" if labels[0].isdigit() else "checkpoint"
    if len(labels) == 1:
        return f"{word} {labels[0]} alone"
    if len(labels) > 10:
        return f"the mean of the {len(labels):,} {word}s from {labels[0]} to {labels[-1]}"
    return f"the mean of {word}s {', '.join(labels[:-1])} and {labels[-1]}"


def _label(step: RunStep, name: str) -> str:
    if step.step is not None:
        return str(step.step)
    path = step.path.rstrip("/")
    folder = os.path.dirname(os.path.commonprefix([name.rstrip("/") + "/", path]))  # noqa: RUF071 (It may be a URL.)
    return path.removeprefix(folder).lstrip("/")


def _take_last_steps(target: Target, average: Average) -> list[RunStep]:
    if target.is_open:
        raise UsageError("`average=` takes the name of a run, and not one open checkpoint", path=target.name)
    store = target.new_store()
    has_join_rules = bool(target.options.join)
    is_whole_pattern = average == "all" and has_wildcards(target.name) and not store.exists(target.name)
    if is_whole_pattern and len(matches := _take_matches(target, store)) > 1:
        return matches
    listing = list_run_steps(store, [target.name], has_join_rules=has_join_rules)
    if not listing.steps:
        locate_each(store, target.name, has_join_rules=has_join_rules)  # It raises as any other job would.
    series = _drop_copies(target, _find_sole_series(listing, target.name))
    taken = series if average == "all" else series[-average:]
    _require_finished(listing, taken[0] if len(taken) == average else None)
    if len(series) < (2 if average == "all" else average):
        wanted = "a mean needs at least 2" if average == "all" else f"`average=` asks for {average:,}"
        hint = "Name the folder of a run, or a pattern in quotes." if len(series) < 2 else None
        raise UsageError(f"it has {format_count(len(series), 'checkpoint')}, and {wanted}", path=target.name, hint=hint)
    return taken


def _take_matches(target: Target, store: Store) -> list[RunStep]:
    """Return all that a pattern matches: what has no place in one run in the order of names, and then the steps."""
    has_join_rules = bool(target.options.join)
    listing = RunListing(steps=[], left_out=[], unfinished=[], unmatched=[])
    with notes.silenced(), suppress(UsageError):  # The matches need not be of one run.
        listing = list_run_steps(store, [target.name], has_join_rules=has_join_rules)
    _require_finished(listing, None)
    series = [step for step in listing.steps if step.position]
    if len({step.series for step in series}) > 1:
        series = []
    placed = {shard for step in series for shard in step.source.shards} | {step.source.key for step in series}
    series = _drop_copies(target, series)
    others = []
    for source in locate_each(store, target.name, has_join_rules=has_join_rules):
        if source.key in placed or not placed.isdisjoint(source.shards):
            continue
        match = RunStep(source.name, source, source.name, None, ())
        if is_trainer_state(match.path) or (len(series) > 1 and is_auxiliary(match.path)):
            notes.note(f"leaving out {match.path}, which is no model")
        elif len(series) > 1 and (original := _find_original(target, _open(target, match), series)):
            notes.note(f"{match.path} is a copy of {original.path}, which counts once")
        else:
            others.append(match)
    return others + series


def _find_sole_series(listing: RunListing, name: str) -> list[RunStep]:
    """Return the steps of the one run. A save with no place in it, such as `best` or an earlier mean, is left out."""
    steps = [step for step in listing.steps if step.position] or listing.steps
    if left_out := listing.left_out + [step.path for step in listing.steps if step not in steps]:
        notes.note(f"leaving out what has no place among the steps: {join_abridged(left_out)}")
    ends = list({step.series: step.path for step in steps}.values())
    if len(ends) > 1:
        cause = f"its checkpoints are not the steps of one run, but {len(ends):,} series"
        raise UsageError(f"{cause}: {join_abridged(ends, _MAX_NAMES_IN_MESSAGE)}", path=name, hint=_SOUP_HINT)
    return steps


def _require_finished(listing: RunListing, first: RunStep | None) -> None:
    """Raise if a step is unfinished, unless it is older than `first`. The mean would not be the one asked for."""
    for path in listing.unfinished:
        counts = read_counts(as_finished(path))
        if not (first and counts and counts < read_counts(first.path)):
            raise UsageError("this step is unfinished", path=path, hint=f"Wait until it is saved. {_PATTERN_HINT}")


# Copies


def _drop_copies(target: Target, series: list[RunStep]) -> list[RunStep]:
    """Return the series without the saves at its end, such as `final`, that repeat the last step or the best."""
    kept = [step for step in series if not step.is_end]
    for end in series[len(kept) :]:
        checkpoint = _open(target, end)
        original = _find_original(target, checkpoint, kept)
        if original is None:
            kept.append(end)
            continue
        notes.note(f"{end.path} is a copy of {original.path}, which counts once")
        if original is kept[-1] and _list_dtypes(checkpoint) == _list_dtypes(_open(target, original)):
            kept[-1] = original._replace(source=end.source)  # It has the side files that a plain export would copy.
    return kept


def _find_original(target: Target, end: Checkpoint, steps: Sequence[RunStep]) -> RunStep | None:
    """Return the latest step whose weights `end` has, perhaps in a narrower dtype."""
    weights = _list_weights(end)

    def is_original(step: RunStep, *, only_samples: bool) -> bool:
        with suppress(CorruptError, MissingError, UnsupportedError):  # If the mean takes this step, it says so later.
            others = _list_weights(_open(target, step))
            pairs = [(tensor, others[name]) for name, tensor in weights.items() if name in others]
            return bool(pairs) and all(have_same_values(*pair, only_samples=only_samples) for pair in pairs)
        return False

    for number, step in reversed(list(enumerate(steps))):
        if is_original(step, only_samples=True):
            # Samples are proof enough if they tell this step from the one before. Sparse updates may pass them by.
            are_telling = number > 0 and not is_original(steps[number - 1], only_samples=True)
            if are_telling or is_original(step, only_samples=False):
                return step
    return None


def _open(target: Target, step: RunStep) -> Checkpoint:
    return target.open_source(target.new_store(), target.options.apply_to(step.source))


def _list_dtypes(checkpoint: Checkpoint) -> dict[str, str]:
    return {name: entry.dtype for name, entry in checkpoint.catalog().entries.items()}


def _list_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the model's floats, by names that do not depend on how the trainer wrapped it."""
    with notes.silenced():
        model = find_model(checkpoint, keeps_old_plan=False)
    tensors = {name: model[name] for name in model}
    return {
        name: each for name, each in tensors.items() if each.value_dtype and DTYPES[each.value_dtype].kind == "float"
    }


def have_same_values(copy: Tensor, original: Tensor, *, only_samples: bool = False) -> bool:
    """Return whether `copy` has the floats of `original`, rounded to its own dtype."""
    return copy.shape == original.shape and all(
        values.tobytes() == cast_floats(others, values.dtype.name)[0].tobytes()
        for values, others in _iter_blocks(copy, original, only_samples=only_samples)
    )


def _iter_blocks(a: Tensor, b: Tensor, *, only_samples: bool) -> Iterator[tuple[Array, Array]]:
    # The sample is a row from the middle, since the first and the last are often padding.
    is_sampled = only_samples and a.size > _SAMPLE_VALUES
    selection = a.select((*(length // 2 for length in a.shape[:-1]), slice(_SAMPLE_VALUES)) if is_sampled else ())
    pair = Paired(a, b)
    for block in pair.iter_blocks(selection, "c", BLOCK_BYTES):
        yield pair.read_block(selection, block.region, verify=False)[0]
