"""Reads a save's place in its run from the name of a file or folder. Only this module parses step numbers.

The patterns that only a name with a number needs are left to `re` to compile on first use.
"""

import os
import re
from collections.abc import Iterable, Sequence
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

from ckptool.discovery.file_names import (
    LAST_WORDS,
    base_name,
    is_step_name,
    is_version_name,
    split_words,
    without_format_suffix,
)
from ckptool.patterns import compile_lazily
from ckptool.tensors.names import group_by

LAST = 1
FINAL = 2
"""The values of `SaveName.end_rank`. A save named `final` comes after one named `last`."""

_UNITS = {"k": 10**3, "m": 10**6}
_COUNT_WITH_UNIT = (
    r"(?:(?<=step|iter)|(?<=(?:step|iter)[-_=]))[0-9]+(?:\.[0-9]+)?[kKmM](?![a-zA-Z])"
    r"|(?:(?<=checkpoint[-_])|(?<=ckpt[-_]))[0-9]+(?:\.[0-9]+)?[kK](?![a-zA-Z])"
)
"""As in `step_1.5k`. After any other word, `4k` or `350m` is rather the size of a context or a model."""
_NUMBER = compile_lazily(rf"({_COUNT_WITH_UNIT}|[0-9]+(?:\.[0-9]+)?(?:e-[0-9]{{1,2}})?)")
_WORD_AT_END = r"([a-z]+)[-_=. ]?-?$"
_BEFORE_VARIANT_NUMBER = r"^mp_rank_[\d_]+$|(^|[^a-z])i?q\d+[-_]$|world_size_$"
"""The text before a world size, or before the last number of `mp_rank_00_001` or of the type `Q4_1`."""
_LABEL_AT_START = r"[-_]?(step|iter|iteration|epoch)s?(?![a-z])"
_LABEL_WITHOUT_NUMBER = r"\d[-_]?(step|iter|iteration|epoch)s?(?![a-z]|[-_=.]?\d)"
"""The sign that a name puts its labels after its numbers, as `2_epochs_100_steps` does."""
_COPY_NUMBER = r"-v([0-9]+)$"
"""What Lightning appends to a name that is taken, as in `last-v1.ckpt`."""
_MILESTONE_WORDS = LAST_WORDS | {"best", "final"}
_FILLER_WORDS = {"checkpoint", "ckpt", "model", "weights", "train", "val", "valid", "eval", "recovery", "milestone"}
"""Words that come and go among the names of one run's checkpoints."""


class Meaning(IntEnum):
    """What a number in a name counts. The counters of training come first, from the outermost inwards."""

    STAGE = auto()
    EPOCH = auto()
    STEP = auto()
    UNLABELLED = auto()
    """It stands apart from the words around it, as in `model-500`, and so may be a step or a shard."""
    SHARD = auto()
    RUN = auto()
    """It tells runs, ranks or variants apart, none of which is later than another."""
    METRIC = auto()
    OTHER = auto()
    """It is part of a word, as in `resnet50` and `llama-7b`."""


_LABELLED_COUNTERS = (Meaning.STAGE, Meaning.EPOCH, Meaning.STEP)
_PROGRESS_MEANINGS = (*_LABELLED_COUNTERS, Meaning.UNLABELLED, Meaning.METRIC)
_LABELS = {
    Meaning.STAGE: r"stage|phase|round",
    Meaning.EPOCH: r".*epochs?|ep",
    Meaning.STEP: r".*(step|iter|iteration)s?|it|itr|updates?|batch|ba",
    Meaning.SHARD: r"(shard|part|layer|expert)s?",
    Meaning.RUN: r"(rank|consolidated|fold|seed|run|[mtpd]p|i?q)s?",
    Meaning.METRIC: r".*(loss|acc|accuracy|score|error)|auc|bleu|dice|fid|m?iou|map|ppl|psnr|reward|wer|lr",
}
"""The pattern of the words that give a number each meaning."""
_CHECKPOINT_LABEL = r".*(ckpt|checkpoint)s?"
_MODEL_LABEL = r".*(ckpt|checkpoint|model|weights)s?|cp|chkpt|net|params|save|snapshot|state"


class Number(NamedTuple):
    """A number in a name, with what the words around it say of it."""

    text: str
    label: str
    """The word that goes with it, in lower case. It is empty if there is none."""
    meaning: Meaning

    @property
    def value(self) -> float:
        if unit := _UNITS.get(self.text[-1]):
            return round(float(self.text[:-1]) * unit)
        return int(self.text) if self.text.isdigit() else float(self.text)


def series_key(name: str) -> tuple[str, ...]:
    """Return the text around the numbers in `name`. Names that differ only in their numbers form a series."""
    return tuple(_NUMBER.split(name)[::2])


def group_by_series(paths: Iterable[str]) -> list[list[str]]:
    """Return the paths in groups whose last parts differ only in their numbers."""
    return list(group_by(paths, lambda path: series_key(os.path.basename(path))).values())


def parse_numbers(name: str) -> list[Number]:
    """Return the numbers in `name`, from left to right."""
    name = name.lower()
    labels_follow = re.search(_LABEL_WITHOUT_NUMBER, name) is not None
    numbers: list[Number] = []
    for match in _NUMBER.finditer(name):
        before = name[: match.start()]
        after = name[match.end() :]
        if labels_follow and (following := re.match(_LABEL_AT_START, after)):
            numbers.append(Number(match[0], following[1], _meaning_of_label(following[1])))
            continue
        word = re.search(_WORD_AT_END, before)
        label = word[1] if word else ""
        meaning = _meaning_of_label(label)
        if re.search(_BEFORE_VARIANT_NUMBER, before):
            meaning = Meaning.RUN
        elif meaning == Meaning.UNLABELLED and match[0][-1] not in _UNITS:
            is_glued_to_word = before[-1:].isalpha() and not re.fullmatch(_MODEL_LABEL, label)
            if not match[0].isdigit():
                # Keras puts the score right after the epoch, as in `weights.09-0.89`.
                follows_count = not label and bool(numbers) and numbers[-1].meaning <= Meaning.UNLABELLED
                meaning = Meaning.METRIC if follows_count or before.endswith(("=", "=-")) else Meaning.OTHER
            elif is_glued_to_word or after[:1].isalpha():
                meaning = Meaning.OTHER
        numbers.append(Number(match[0], label, meaning))
    return numbers


@lru_cache(maxsize=256)
def _meaning_of_label(label: str) -> Meaning:
    for meaning, pattern in _LABELS.items():
        if re.fullmatch(pattern, label):
            return meaning
    return Meaning.UNLABELLED


def find_varying_numbers(names: Sequence[str]) -> dict[int, list[Number]]:
    """Return the numbers in which a series of names differ: for each place among a name's numbers, one per name."""
    if len({series_key(name) for name in names}) != 1:
        return {}
    places = zip(*(parse_numbers(name) for name in names), strict=True)
    return {place: list(numbers) for place, numbers in enumerate(places) if len({n.text for n in numbers}) > 1}


def common_meaning(numbers: Iterable[Number]) -> Meaning:
    """Return the meaning of one place in a series. A fraction in one name shows that none of them is a count."""
    return max(number.meaning for number in numbers)  # The later a `Meaning` is listed, the less it says of progress.


def list_counters(name: str) -> list[Number]:
    """Return the numbers in one name that may count the progress of training, the most significant first.

    An epoch comes before a step, since some trainers count the steps afresh in each epoch. So does a count of saves.
    """
    numbers = [number for number in parse_numbers(name) if number.label != "version"]
    labelled = [number for number in numbers if number.meaning in _LABELLED_COUNTERS]
    unlabelled = [number for number in numbers if number.meaning == Meaning.UNLABELLED]
    saves = [number for number in unlabelled if re.fullmatch(_CHECKPOINT_LABEL, number.label)]
    return saves + sorted(labelled, key=lambda number: number.meaning) if labelled else unlabelled


@lru_cache(maxsize=4096)  # A run that is followed is listed several times a second.
def read_counts(path: str) -> tuple[float, ...]:
    """Return the values of the counters in the last part of `path`. This is the key by which a run is sorted."""
    return tuple(number.value for number in list_counters(without_format_suffix(path)))


def sort_latest_first(paths: Sequence[str]) -> list[str] | None:
    """Return the steps of one run from the latest down, or None if they are no such, or no single one is the latest.

    They are steps if their names differ only in numbers, and those do not count something else, such as ranks or runs.
    """
    varying = list(find_varying_numbers([base_name(path) for path in paths]).values())
    meanings = [common_meaning(numbers) for numbers in varying]
    if not varying or Meaning.RUN in meanings or Meaning.SHARD in meanings:
        return None
    if Meaning.STEP not in meanings and meanings[0] == Meaning.OTHER:
        return None
    if any(meaning in _LABELLED_COUNTERS for meaning in meanings):
        keys = [read_counts(path) for path in paths]
    elif Meaning.UNLABELLED in meanings:
        # A further number breaks no tie, since it may count shards or ranks.
        first = varying[meanings.index(Meaning.UNLABELLED)]
        keys = [(number.value,) for number in first]
    else:
        return None
    if keys.count(max(keys)) > 1:
        return None
    return [path for _, path in sorted(zip(keys, paths, strict=True), reverse=True)]


def describe_latest(path: str, count: int) -> str:
    """Return the words that tell why `path` was chosen among `count` numbered names."""
    name = without_format_suffix(path)
    if is_version_name(name):
        return f"the latest of {count} versions"
    if is_step_name(name) or any(
        number.meaning in _LABELLED_COUNTERS or re.fullmatch(_MODEL_LABEL, number.label)
        for number in list_counters(name)
    ):
        return f"the latest of {count} steps"
    return f"the highest-numbered of {count}"


class SaveName(NamedTuple):
    """What a checkpoint's name says of its place in a run."""

    run_words: tuple[str, ...]
    """What is left without the counters, the metrics and words such as `last`. It tells one run from another."""
    has_progress: bool
    """Whether it gives a step, an epoch or a metric."""
    is_milestone: bool
    """Whether it is called the last, the best or the final one."""
    end_rank: int
    """`FINAL` or `LAST` for a save that is named so, and 0 for any other, which comes before both."""
    step: int | None
    copy_number: int


@lru_cache(maxsize=4096)
def parse_save_name(path: str) -> SaveName:
    """Return what the last part of `path` says of its place in a run."""
    stem = without_format_suffix(path)
    copy_number = re.search(_COPY_NUMBER, stem)
    stem = re.sub(_COPY_NUMBER, "", stem)
    numbers = parse_numbers(stem)
    progress = [number for number in numbers if number.meaning in _PROGRESS_MEANINGS]
    labels = {number.label for number in progress if number.meaning != Meaning.UNLABELLED}
    words = split_words(" ".join(series_key(stem)))
    if not numbers and not _MILESTONE_WORDS.isdisjoint(words):  # In `step_final`, a word stands for the number.
        labels = {word for word in words if _meaning_of_label(word) in (Meaning.EPOCH, Meaning.STEP)}
    run_words = [word for word in words if word not in labels | _MILESTONE_WORDS | _FILLER_WORDS]
    run_words += [number.text for number in numbers if number not in progress]
    # Beside an epoch, a step may count from the start of that epoch. Only Lightning's `step=` is known not to.
    has_local_step = any(number.meaning in (Meaning.STAGE, Meaning.EPOCH) for number in numbers) and "step=" not in stem
    steps = [int(number.value) for number in numbers if number.meaning == Meaning.STEP and not has_local_step]
    last_rank = 0 if LAST_WORDS.isdisjoint(words) else LAST
    return SaveName(
        run_words=tuple(run_words),
        has_progress=bool(progress),
        is_milestone=not _MILESTONE_WORDS.isdisjoint(words),
        end_rank=FINAL if "final" in words else last_rank,
        step=steps[0] if steps else None,
        copy_number=int(copy_number[1]) if copy_number else 0,
    )


def are_of_one_run(names: Sequence[SaveName]) -> bool:
    """Return whether all are named as saves of one run. A bare `last` or `best` fits any run."""
    if not all(name.has_progress or name.is_milestone for name in names):
        return False
    return len({name.run_words for name in names if name.run_words or not name.is_milestone}) <= 1
