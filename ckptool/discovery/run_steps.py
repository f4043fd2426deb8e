"""Sorts the saves that the walk finds into series: one for each run, in step order, with no step twice.

States keep the series and the position of each step, so their spelling must not change.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

from ckptool.discovery.archives import enter_run_archive, find_top_folder
from ckptool.discovery.choosing import find_matches, list_archives
from ckptool.discovery.contents import read_recorded_step
from ckptool.discovery.file_names import (
    as_finished,
    base_name,
    is_auxiliary,
    is_step_name,
    is_trainer_state,
    without_format_suffix,
)
from ckptool.discovery.finder import SourceFinder
from ckptool.discovery.locate import locate_archive_match, locate_each
from ckptool.discovery.siblings import has_preferred_format
from ckptool.discovery.source import Source
from ckptool.discovery.step_names import (
    FINAL,
    LAST,
    Meaning,
    Number,
    find_varying_numbers,
    list_counters,
    parse_numbers,
    parse_save_name,
    read_counts,
    series_key,
)
from ckptool.discovery.walk import Kind, Reach, Save, merge_ranks, walk
from ckptool.errors import NotFoundError, UsageError
from ckptool.patterns import compile_lazily
from ckptool.storage.archives.signatures import is_archive_name
from ckptool.storage.pathnames import has_wildcards
from ckptool.storage.registry import open_store
from ckptool.storage.store import Identity, Store
from ckptool.tensors.names import group_by, natural_order

_WILDCARD = compile_lazily(r"[*?[]")
_MAX_VARIANT_DIGITS = 3
"""A longer number inside a word is a date or a hash, which may differ among the saves of one run."""
_END_POSITION = 2**62
"""The position of a save that ends its run without a step of its own, to which its `end_rank` is added."""
_TOP_MODEL_RANK = FINAL + 1
"""The `end_rank` of the model that a run's folder stands for, which comes after even a save named `final`."""


class RunStep(NamedTuple):
    """A save with its place in a run."""

    path: str
    """The file, prefix or folder whose name gives its step. A folder may hold other files beside the checkpoint."""
    source: Source
    series: str
    """A text that is equal for all the steps of one run, and does not depend on which of them exist."""
    step: int | None
    position: tuple[int | float, ...]
    """The key that orders the steps of a series. It is empty if neither the name nor the checkpoint gives a step."""

    @property
    def is_end(self) -> bool:
        """Whether it ends its run without a step of its own, as `final` does. It may be a copy of a step."""
        return self.position >= (_END_POSITION,)


class RunListing(NamedTuple):
    """What the arguments of `trend` mean at one moment."""

    steps: list[RunStep]
    """The steps of one series after another."""
    left_out: list[str]
    """The saves that have no step, such as `best`."""
    unfinished: list[str]
    """The steps that hold no whole model, and those after the one that a pointer file names."""
    unmatched: list[str]
    """The arguments that led to no save."""

    @property
    def unfinished_latest(self) -> list[str]:
        """The unfinished saves that are later than every finished step beside them."""
        latest: dict[str, tuple[float, ...]] = defaultdict(tuple)
        for step in self.steps:
            folder = os.path.dirname(step.path)
            latest[folder] = max(latest[folder], read_counts(step.path))
        return [path for path in self.unfinished if read_counts(as_finished(path)) > latest[os.path.dirname(path)]]


def list_run_steps(store: Store, names: Sequence[str], *, has_join_rules: bool = False) -> RunListing:
    """Return the steps in some folders, patterns or names of checkpoints."""
    with store.caching():
        finder = SourceFinder(enter_run_archive(store, names), has_join_rules=has_join_rules)
        listing = RunListing(steps=[], left_out=[], unfinished=[], unmatched=[])
        kinds = (Kind.MODEL, Kind.AUXILIARY) if all(_names_no_model(store, name) for name in names) else (Kind.MODEL,)
        saves = []
        for name in names:
            found = _find_saves(finder, name, is_only_name=len(names) == 1)
            listing.unfinished.extend(natural_order(save.source.name for save in found if save.kind == Kind.UNFINISHED))
            saves += [save for save in found if save.kind in kinds]
            if not any(save.kind in kinds for save in found):
                listing.unmatched.append(name)
        save_of_path = _name_saves(merge_ranks(finder, saves, trusts_names=finder.has_join_rules, allow_several=True))
        is_one_folder = (
            len(names) == 1 and names[0].rstrip("/") not in save_of_path and finder.store.is_folder(names[0])
        )
        root = _choose_root([posixpath.join(names[0], "*")] if is_one_folder else names, list(save_of_path))
        sorter = _SeriesSorter(finder.store, root, listing, save_of_path, is_one_folder=is_one_folder)
        sorter.sort(is_order_given=len(names) > 1)
    return listing


def read_stamp(step: RunStep) -> str:
    """Return a text that changes when a step is rewritten, and is the same on any machine that mounts its files."""
    identities = identify_paths(step.source.shards or step.source.indexes)
    return " ".join(f"{found.size}:{found.modified_ns}:{found.tag}" if found else "missing" for _, found in identities)


def identify_paths(paths: Sequence[str]) -> tuple[tuple[str, Identity | None], ...]:
    """Return each path with the version of the file that is there now."""
    if not paths:
        return ()
    store = open_store(paths[0])
    return tuple(zip(paths, store.map(store.identity, paths), strict=True))


def _names_no_model(store: Store, name: str) -> bool:
    """Return whether an argument asks for what is no model, as `optimizer.pt` and `step-*/latents.pt` do."""
    return is_trainer_state(name) or (
        is_auxiliary(name) and bool(os.path.splitext(name)[1]) and not store.is_folder(name)
    )


def _find_saves(finder: SourceFinder, name: str, *, is_only_name: bool) -> list[Save]:
    """Return the saves that one argument means, which may be none."""
    store = finder.store
    is_pattern = has_wildcards(name) and not store.exists(name)
    # Of several names, one may be a log that the shell has matched, so it is not refused as a name alone is.
    if not (is_pattern or store.is_folder(name) or (store.exists(name) and not is_only_name)):
        try:
            return [Save(source) for source in locate_each(store, name, has_join_rules=finder.has_join_rules)]
        except NotFoundError:
            return []
    paths = [path.rstrip("/") or path for path in (find_matches(store, name) if is_pattern else [name])]
    if store.archive_path == store.normalise(name):
        paths = [find_top_folder(store, paths[0])]
    found = walk(finder, paths, Reach.STEPS, are_matches=is_pattern or not is_only_name)
    saves = [save for each in found for save in each]
    if is_archive_name(name):
        archives = [path for path, each in zip(paths, found, strict=True) if not each]
    else:
        archives = list_archives(finder, name) if not (saves or is_pattern) else []
    for path in archives:
        is_in_step = is_archive_name(name) and read_counts(os.path.dirname(path))
        if (read_counts(path) or is_in_step) and (inside := locate_archive_match(finder, path)):
            saves.append(Save(inside, step_folder=path))
    for save in saves:
        if save.error and save.is_current and not (save.step_folder or is_pattern):
            raise save.error
    # A broken pointer that a model at the top outranks is of no account.
    return [save for save in saves if save.step_folder or not save.error]


def _name_saves(saves: Sequence[Save]) -> dict[str, Save]:
    """Return each checkpoint once, by the path that gives its step: that of its folder, if it is alone there."""
    saves_in_folder = defaultdict(set)
    for save in saves:
        saves_in_folder[save.step_folder].add(save.source.key)
    named: dict[Hashable, tuple[str, Save]] = {}
    for save in saves:
        path = (
            save.step_folder if save.step_folder and len(saves_in_folder[save.step_folder]) == 1 else save.source.name
        )
        # Of a step and a link to it, such as `latest`, the step has the better name.
        if save.source.key not in named or (read_counts(path) and not read_counts(named[save.source.key][0])):
            named[save.source.key] = path, save
    return dict(named.values())


def _choose_root(names: Sequence[str], paths: Sequence[str]) -> str:
    """Return the start of the saves' paths in which no number is a step."""
    root = _find_shared_folder(names)
    if len(paths) == 1:
        folder = root.rstrip("/")
        inner_name = parse_save_name(paths[0].removeprefix(root).partition("/")[0])
        is_step_folder = is_step_name(os.path.basename(folder)) and not os.path.basename(folder).isdigit()
        if is_step_folder and not inner_name.has_progress and not inner_name.is_milestone:
            return _find_shared_folder([folder])  # The argument is one step of a run.
    return root


def _find_shared_folder(names: Sequence[str]) -> str:
    literal_starts = [_WILDCARD.split(name.rstrip("/"))[0] for name in names]
    shared_start = os.path.commonprefix(literal_starts)  # noqa: RUF071 (`commonpath` would damage a URL)
    return posixpath.join(os.path.dirname(shared_start), "")


class _SeriesSorter:
    """The sorting of saves into the series of their runs, which it adds to a listing."""

    def __init__(
        self, store: Store, root: str, listing: RunListing, save_of_path: dict[str, Save], *, is_one_folder: bool
    ) -> None:
        self._store = store
        self._root = root
        self._listing = listing
        self._save_of_path = save_of_path
        self._is_one_folder = is_one_folder

    def sort(self, *, is_order_given: bool) -> None:
        """Add each save to the listing, as a step or as one that is left out."""
        paths = list(self._save_of_path) if is_order_given else natural_order(self._save_of_path)
        paths_of_run = self._split_by_subfolder(group_by(paths, self._name_series))
        all_series: dict[str, list[RunStep]] = defaultdict(list)
        for key, run_paths in paths_of_run.items():
            for step in self._place_numbered(key, run_paths):
                all_series[step.series].append(step)
        placed = {step.path for series in all_series.values() for step in series}
        unnumbered = [path for path in paths if path not in placed]
        if not all_series:
            self._sort_unnumbered(unnumbered, is_order_given)
            return
        for key, series in all_series.items():
            all_series[key] = self._cut_at_pointer(_drop_repeats(self._choose_varying_number(series)))
        for path in sorted(unnumbered, key=self._rank_as_end):
            self._append_if_end(path, all_series)
        for series in all_series.values():
            self._listing.steps.extend(series)

    def _is_chosen(self, path: str) -> bool:
        """Return whether the other commands take this save, or offer it as a choice, when they get the same name."""
        return self._is_one_folder and self._save_of_path[path].is_current

    def _read_recorded_step(self, path: str) -> int | None:
        return read_recorded_step(self._store, self._save_of_path[path].source)

    def _make_step(self, path: str, series: str, step: int | None, position: tuple[float, ...]) -> RunStep:
        return RunStep(path, self._save_of_path[path].source, series, step, position)

    def _split_path(self, path: str) -> tuple[str, str, str]:
        """Return the part of `path` that names the step, between the folders above it and the parts below it."""
        parts = path.removeprefix(self._root).split("/")
        numbered = [place for place, part in enumerate(parts) if list_counters(without_format_suffix(part))]
        clear = [place for place in numbered if is_step_name(base_name(parts[place]))]
        place = max(clear or numbered, default=len(parts) - 1)
        if parse_save_name(parts[-1]).is_milestone and not clear:
            place = len(parts) - 1
        return "/".join(parts[:place]), parts[place], "/".join(parts[place + 1 :])

    def _name_series(self, path: str) -> str:
        """Return the text that tells the run of a save from other runs: its folder, and its name without counters."""
        folder, name, inner_path = self._split_path(path)
        save_name = parse_save_name(name)
        words = [word for word in save_name.run_words if word.isalpha()]
        words += [number.text for number in parse_numbers(without_format_suffix(name)) if _tells_runs_apart(number)]
        if save_name.copy_number and save_name.end_rank != LAST:
            words.append(f"v{save_name.copy_number}")  # Lightning found the name taken by an earlier run.
        return "/".join([folder, "-".join(words), without_format_suffix(inner_path)])

    def _split_by_subfolder(self, paths_of_run: dict[str, list[str]]) -> dict[str, list[str]]:
        """Give a series to each of the models that one step has under one name, as in `actor/` and `critic/`."""
        split = defaultdict(list)
        for key, paths in paths_of_run.items():
            places = [(name, os.path.dirname(inner_path)) for _, name, inner_path in map(self._split_path, paths)]
            has_twins = len(set(places)) > len({name for name, _ in places})
            for path, (_, subfolder) in zip(paths, places, strict=True):
                split[f"{key}/{subfolder}" if has_twins else key].append(path)
        return split

    def _place_numbered(self, series: str, paths: Sequence[str]) -> list[RunStep]:
        """Return the place of each save of one run whose name gives a step, an epoch or a score."""
        names = {path: name for path in paths if parse_save_name(name := self._split_path(path)[1]).has_progress}
        recorded = self._read_needed_steps(names)
        steps = []
        for path, name in names.items():
            step = recorded.get(path, parse_save_name(name).step)
            if step is not None:
                steps.append(self._make_step(path, series, step, (step,)))
            elif counts := read_counts(name):
                # Epochs cannot be ordered among the steps of other saves.
                key = f"{series}/epochs" if _counts_epochs(name) else series
                steps.append(self._make_step(path, key, counts[-1] if type(counts[-1]) is int else None, counts))
        return steps

    def _read_needed_steps(self, names: dict[str, str]) -> dict[str, int]:
        """Return the steps that saves record, where their names count epochs, nothing, or perhaps different things."""
        are_named_alike = len({series_key(without_format_suffix(name)) for name in names.values()}) == 1
        recorded = {}
        for path, name in names.items():
            is_needed = not are_named_alike or _counts_epochs(name) or not read_counts(name)
            if (
                is_needed
                and parse_save_name(name).step is None
                and (step := self._read_recorded_step(path)) is not None
            ):
                recorded[path] = step
        if are_named_alike and len(recorded) > 1 and all(read_counts(names[path]) for path in recorded):
            steps = [recorded[path] for path in sorted(recorded, key=lambda path: read_counts(names[path]))]
            if steps != sorted(steps) or steps[0] == steps[-1]:
                return {}  # The trainer counts them afresh in each epoch.
        return recorded

    def _choose_varying_number(self, series: list[RunStep]) -> list[RunStep]:
        """Return the series in order. Of several unlabelled numbers, the step is the last that varies."""
        if len({len(step.position) for step in series}) > 1:
            series = [step._replace(position=step.position[-1:]) for step in series]
        # Of several saves of one step, the first is kept.
        series = sorted(series, key=lambda step: (not read_counts(step.path), not has_preferred_format(step.source)))
        series.sort(key=lambda step: (step.position, not self._is_chosen(step.path)))
        counters = list_counters(without_format_suffix(self._split_path(series[0].path)[1]))
        if len(series[0].position) < 2 or counters[-1].meaning != Meaning.UNLABELLED:
            return series
        places = zip(*(step.position for step in series), strict=True)
        place = max((place for place, values in enumerate(places) if len(set(values)) > 1), default=-1)
        for earlier, later in pairwise(series):
            if later.position != earlier.position and later.position[place] <= earlier.position[place]:
                raise _mixed_runs_error(earlier, later)
        return [step._replace(step=int(step.position[place])) for step in series]

    def _cut_at_pointer(self, series: list[RunStep]) -> list[RunStep]:
        """End a series at the step that a pointer file names. The trainer has not committed any later one."""
        for count, step in enumerate(series, 1):
            if self._save_of_path[step.path].is_pointed_to:
                self._listing.unfinished.extend(later.path for later in series[count:])
                return series[:count]
        return series

    def _rank_as_end(self, path: str) -> int:
        """Return the `end_rank` of a save's name, or a higher one for any other model that its folder stands for."""
        name = parse_save_name(self._split_path(path)[1])
        is_top_model = self._save_of_path[path].is_current and not name.is_milestone
        return name.end_rank or (_TOP_MODEL_RANK if is_top_model else 0)

    def _append_if_end(self, path: str, all_series: dict[str, list[RunStep]]) -> None:
        """Put a save that ends a run after the run's steps, unless it is a copy of one or is older."""
        end_rank = self._rank_as_end(path)
        key = self._name_series(path)
        series = self._find_series_to_end(path, all_series) if end_rank else None
        if series is None:
            if self._is_chosen(path):
                all_series[path] = [self._make_step(path, f"{key}/{self._split_path(path)[1]}", None, ())]
            else:
                self._listing.left_out.append(path)
            return
        latest = series[-1]
        step = self._read_recorded_step(path)
        latest_step = self._read_recorded_step(latest.path)
        counts_steps = latest_step is None or abs(latest_step - latest.position[-1]) <= 1
        highest = max(latest.position[-1] if counts_steps else 0, latest_step or 0)
        end_position = (_END_POSITION + end_rank,)
        if step is not None and step > highest and counts_steps:
            series.append(self._make_step(path, latest.series, step, (*latest.position[:-1], step)))
        elif step == highest and end_rank == LAST:
            return  # It is a copy of a step that is listed.
        elif (step is None or step >= highest or self._is_chosen(path)) and latest.position < end_position:
            series.append(self._make_step(path, latest.series, None, end_position))
        else:
            self._listing.left_out.append(path)

    def _find_series_to_end(self, path: str, all_series: dict[str, list[RunStep]]) -> list[RunStep] | None:
        """Return the series that a save without a number may be the end of."""
        folder, name, _ = self._split_path(path)
        numbered = [series for series in all_series.values() if series[0].position]
        beside = [series for series in numbered if self._split_path(series[0].path)[0] == folder]
        if parse_save_name(name).end_rank:
            if not beside and self._is_chosen(path):  # The steps lie in a subfolder, such as `checkpoints`.
                beside = numbered
            return beside[0] if len(beside) == 1 else all_series.get(self._name_series(path))
        # A Trainer saves its last model at the top of the run, under the name that it has in each step.
        file_name = os.path.basename(self._save_of_path[path].source.name)
        alike = [series for series in beside or numbered if os.path.basename(series[0].source.name) == file_name]
        return alike[0] if len(alike) == 1 else None

    def _sort_unnumbered(self, paths: list[str], is_order_given: bool) -> None:
        """List saves of which no name clearly gives a step. If nothing orders them, each is a run of its own."""
        if not is_order_given:
            end_ranks = {parse_save_name(path).end_rank for path in paths} - {0}
            left_out = [path for path in paths if self._is_beside_the_run(path, end_ranks)]
            self._listing.left_out.extend(left_out)
            paths = [path for path in paths if path not in left_out]
        steps = []
        for path in paths:
            step = self._read_recorded_step(path)
            steps.append(self._make_step(path, self._name_series(path), step, () if step is None else (step,)))
        if len(steps) > 1:
            steps = self._order_unnumbered(steps, is_order_given)
        self._listing.steps.extend(steps)

    def _is_beside_the_run(self, path: str, end_ranks: set[int]) -> bool:
        """Return whether a save without a number gives way to the chosen one, or to those that are named as ends."""
        name = parse_save_name(path)
        if name.end_rank or self._is_chosen(path):
            return False
        if name.is_milestone and FINAL in end_ranks and self._read_recorded_step(path) is not None:
            return False  # The best save is a step on the way to the final one.
        return bool(end_ranks) or self._is_one_folder

    def _order_unnumbered(self, steps: list[RunStep], is_order_given: bool) -> list[RunStep]:
        """Order by the recorded steps, or by the one number in which the names differ, or as the arguments are."""
        paths = [step.path.removeprefix(self._root) for step in steps]
        varying = list(find_varying_numbers(paths).values())
        is_one_folder = len({os.path.dirname(path) for path in paths}) == 1
        if len({step.position for step in steps} - {()}) == len(steps) and (is_one_folder or is_order_given):
            ordered = [step._replace(series="") for step in steps]
        elif len(varying) == 1 and all(
            number.meaning == Meaning.OTHER and number.text.isdigit() for number in varying[0]
        ):
            ordered = []
            for step, path, number in zip(steps, paths, varying[0], strict=True):
                has_unit = re.search(f"{number.text}[a-zA-Z]", path) is not None  # It is like `10k`.
                count = int(number.text)
                ordered.append(step._replace(series="", step=None if has_unit else count, position=(count,)))
        elif is_order_given:
            ordered = [step._replace(series="", position=(place,)) for place, step in enumerate(steps)]
        else:
            return [step._replace(series=path) for step, path in zip(steps, paths, strict=True)]
        return sorted(ordered, key=lambda step: step.position)


def _counts_epochs(name: str) -> bool:
    counters = list_counters(without_format_suffix(name))
    return bool(counters) and counters[-1].meaning in (Meaning.STAGE, Meaning.EPOCH)


def _drop_repeats(series: list[RunStep]) -> list[RunStep]:
    """Keep one save of each step. Two whose names differ only in another number are of different runs."""
    kept = series[:1]
    for step in series[1:]:
        if step.position != kept[-1].position:
            kept.append(step)
        elif series_key(step.path) == series_key(kept[-1].path) and not _differ_in_epoch(step, kept[-1]):
            raise _mixed_runs_error(kept[-1], step)
    return kept


def _tells_runs_apart(number: Number) -> bool:
    """Return whether a number is that of a seed, a rank or a variant such as `resnet50`."""
    if number.meaning == Meaning.OTHER:
        return number.text.isdigit() and len(number.text) <= _MAX_VARIANT_DIGITS and number.label != "v"
    return number.meaning in (Meaning.RUN, Meaning.SHARD)


def _differ_in_epoch(step: RunStep, other: RunStep) -> bool:
    """Return whether one step was saved both at the end of an epoch and at the start of the next."""
    return list_counters(base_name(step.path)) != list_counters(base_name(other.path))


def _mixed_runs_error(step: RunStep, other: RunStep) -> UsageError:
    cause = f"{step.path} and {other.path} seem to be of different runs"
    return UsageError(cause, hint="Give a pattern that matches the checkpoints of one run.")
