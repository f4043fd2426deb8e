"""Sorts out the checkpoints that lie side by side in a folder: shards, copies of one model, or steps of a run."""

import os
import posixpath
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ckptool import limits
from ckptool.conventions import ADAPTER_CONFIG_NAME, CONFIG_NAME
from ckptool.discovery.contents import are_mostly_shared, read_recorded_step, read_tensor_names
from ckptool.discovery.file_names import model_name
from ckptool.discovery.rank_names import is_rank_name
from ckptool.discovery.source import Source
from ckptool.discovery.step_names import (
    LAST,
    Meaning,
    are_of_one_run,
    common_meaning,
    describe_latest,
    find_varying_numbers,
    group_by_series,
    parse_numbers,
    parse_save_name,
    series_key,
    sort_latest_first,
)
from ckptool.formats import registry
from ckptool.patterns import compile_lazily
from ckptool.storage.store import Store

_PRETRAINED_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
)
"""The names that transformers and diffusers try, in their order."""
_MLX_ADAPTER_NAME = "adapters.safetensors"
_MLX_COPY = compile_lazily(r"\d+_adapters\.safetensors")


class Siblings(NamedTuple):
    """The checkpoints of one folder, sorted out."""

    leaders: list[Source]
    """The one that the folder stands for, or all of those among which nothing decides."""
    reason: str
    earlier: list[Source]
    copies: list[Source]
    """The models that are also there in the preferred format."""


def sort_siblings(store: Store, sources: Sequence[Source]) -> Siblings:
    """Merge the shards among `sources`, set the copies aside, and find the latest of the rest."""
    source_of_name = {source.name: source for source in _without_aliases(store, sources)}
    wholes = []
    reason = ""
    for names in group_by_series(source_of_name):
        series = [source_of_name[name] for name in names]
        if len(series) > 1 and (merged := _merge_numbered_shards(store, series)):
            series, reason = [merged], f"{len(series)} shards with no index"
        wholes += series

    preferred_models = {model_name(source.name) for source in wholes if has_preferred_format(source)}
    models = []
    copies = []
    for source in wholes:
        if preferred_models and not has_preferred_format(source) and model_name(source.name) in preferred_models:
            copies.append(source)
        else:
            models.append(source)

    if len(models) == 1:
        return Siblings(models, f"the {models[0].format} copy of the model" if copies else reason, [], copies)
    if loaded := _find_mlx_adapter(models):
        return Siblings([loaded], "which mlx-lm loads", [source for source in models if source is not loaded], copies)
    if found := _find_latest(store, models):
        latest, reason = found
        return Siblings([latest], reason, [source for source in models if source is not latest], copies)
    if loaded := _find_configured(store, models):
        return Siblings(
            [loaded], f"which {CONFIG_NAME} describes", [source for source in models if source is not loaded], copies
        )
    return Siblings(models, "", [], copies)


def has_preferred_format(source: Source) -> bool:
    """Return whether the checkpoint is in a format that wins over other copies of the same model."""
    return source.format is not None and registry.format_named(source.format).is_preferred


def _without_aliases(store: Store, sources: Sequence[Source]) -> list[Source]:
    """Drop each link to another of the checkpoints, and a link called `last` whose target Lightning has deleted."""
    files = {source.shards[0] for source in sources if source.shards}
    kept = []
    for source in sources:
        if len(source.shards) == 1 and not source.indexes:
            target = store.real_path(source.shards[0])
            is_link = target != source.shards[0]
            if is_link and (
                target in files or (parse_save_name(source.name).end_rank == LAST and not store.exists(target))
            ):
                continue
        kept.append(source)
    return kept or list(sources)


def _find_latest(store: Store, sources: Sequence[Source]) -> tuple[Source, str] | None:
    """Return the latest checkpoint and the reason, or None if they are not of one run or cannot be ordered."""
    source_of_name = {source.name: source for source in sources}
    # Of names that differ only in their steps, only the latest has to be opened.
    finalists = []
    for series in group_by_series(source_of_name):
        ordered = sort_latest_first(series)
        finalists += [source_of_name[name] for name in (ordered[:1] if ordered else series)]
    if len(finalists) == 1:
        return finalists[0], describe_latest(finalists[0].name, len(sources))
    names = {source: parse_save_name(source.name) for source in sources}
    if not are_of_one_run(list(names.values())):
        return None

    recorded_steps = store.map(lambda source: read_recorded_step(store, source), finalists)
    steps = {}
    for source, recorded_step in zip(finalists, recorded_steps, strict=True):
        step = names[source].step if recorded_step is None else recorded_step
        if step is not None:
            steps[source] = step
    if len(steps) == len(finalists):
        # Of the saves of one step, the copy that was written later wins, and then the one that ends the run.
        keys = {source: (step, names[source].copy_number, names[source].end_rank) for source, step in steps.items()}
        highest_key = max(keys.values())
        winners = [source for source in finalists if keys[source] == highest_key]
        reason = f"which has the highest step ({highest_key[0]})"
    else:
        end_rank = max(names[source].end_rank for source in finalists)
        winners = [source for source in finalists if names[source].end_rank == end_rank]
        reason = "which is named as the last"
        if any(source in steps and steps[source] < max(steps.values()) for source in winners):
            return None
    return (winners[0], reason) if len(winners) == 1 else None


def _find_mlx_adapter(sources: Sequence[Source]) -> Source | None:
    """Return `adapters.safetensors` if all the others are its numbered copies. mlx-lm writes it with each of them."""
    unnumbered = [source for source in sources if not _MLX_COPY.fullmatch(os.path.basename(source.name))]
    return unnumbered[0] if [os.path.basename(source.name) for source in unnumbered] == [_MLX_ADAPTER_NAME] else None


def _find_configured(store: Store, sources: Sequence[Source]) -> Source | None:
    """Return the one that `from_pretrained` would load, if their folder has a config and no adapter to go on top."""
    source_of_name = {os.path.basename(source.name): source for source in sources}
    for name in _PRETRAINED_NAMES:
        if source := source_of_name.get(name):
            folder = os.path.dirname(source.name)
            has_config = store.is_file(posixpath.join(folder, CONFIG_NAME))
            return source if has_config and not store.is_file(posixpath.join(folder, ADAPTER_CONFIG_NAME)) else None
    return None


def _merge_numbered_shards(store: Store, series: Sequence[Source]) -> Source | None:
    """Return the one checkpoint whose shards are `series`, or None if they are not shards.

    The names of `series` differ only in numbers, and are in natural order. Shards hold different tensors, while
    steps hold the same ones. A gap in the numbers becomes a missing shard.
    """
    names = [os.path.basename(source.name) for source in series]
    # The two ends of a long run of steps rule it out, which spares parsing every name.
    ends = find_varying_numbers([names[0], names[-1]])
    if any(common_meaning(numbers) not in (Meaning.UNLABELLED, Meaning.SHARD) for numbers in ends.values()):
        return None
    formats = {source.format for source in series if source.format}
    varying = find_varying_numbers(names)
    if len(varying) != 1 or len(formats) != 1 or is_rank_name(names[0]):
        return None
    if not all(source.is_one_file for source in series):
        return None
    [(place, numbers)] = varying.items()
    if common_meaning(numbers) not in (Meaning.UNLABELLED, Meaning.SHARD):
        return None
    texts = [number.text for number in numbers]
    if not _could_number_shards(texts) or not _hold_different_tensors(store, series):
        return None

    prefix, suffix = _split_around_number(names[0], place)
    width = min(len(text) for text in texts)
    shard_of_number = {int(text): source.shards[0] for text, source in zip(texts, series, strict=True)}
    folder = os.path.dirname(series[0].shards[0])
    for number in range(1, max(shard_of_number)):  # Some writers count from 0 and some from 1.
        shard_of_number.setdefault(number, posixpath.join(folder, f"{prefix}{number:0{width}}{suffix}"))
    wildcard = "?" * width if all(len(text) == width for text in texts) else "[0-9]*"
    return Source(
        name=posixpath.join(os.path.dirname(series[0].name), f"{prefix}{wildcard}{suffix}"),
        format=formats.pop(),
        shards=tuple(shard_of_number[number] for number in sorted(shard_of_number)),
        merged=True,
    )


def _could_number_shards(texts: Sequence[str]) -> bool:
    """Return whether the numbers are padded with zeros or lie close together. `90`, `200` and `1000` are steps."""
    numbers = {int(text) for text in texts if text.isdigit()}
    if len(numbers) < len(texts) or max(numbers) > limits.MAX_SHARDS:
        return False
    is_padded = any(len(text) > 1 and text.startswith("0") for text in texts)
    return is_padded or max(numbers) <= 2 * len(numbers)


def _hold_different_tensors(store: Store, series: Sequence[Source]) -> bool:
    """Compare the first and the last file that can be read. Any overlap among the others is refused on opening."""
    first_names = _read_first_names(store, series)
    return bool(first_names) and not are_mostly_shared(first_names, _read_first_names(store, reversed(series)))


def _read_first_names(store: Store, sources: Iterable[Source]) -> set[str]:
    """Return the tensor names of the first of `sources` that gives any."""
    for source in sources:
        if names := read_tensor_names(store, source):
            return names
    return set()


def _split_around_number(name: str, place: int) -> tuple[str, str]:
    """Return the text before and after the number at `place` among the numbers of `name`."""
    numbers = parse_numbers(name)
    texts = series_key(name)
    start = sum(len(text) for text in texts[: place + 1]) + sum(len(number.text) for number in numbers[:place])
    return name[:start], name[start + len(numbers[place].text) :]
