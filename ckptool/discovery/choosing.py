"""Chooses the checkpoint that a folder or a pattern means from what the walk has found, and says which it is."""

import os
import posixpath
from collections.abc import Callable, Sequence
from functools import partial

from ckptool import notes
from ckptool.conventions import PIPELINE_INDEX_NAME
from ckptool.discovery.contents import open_first_readable
from ckptool.discovery.file_names import is_auxiliary, is_step_name, is_unfinished
from ckptool.discovery.finder import SourceFinder, sniff_file
from ckptool.discovery.rank_names import describe_ranks
from ckptool.discovery.source import Source, distinct_sources
from ckptool.discovery.step_names import parse_save_name, series_key, sort_latest_first
from ckptool.discovery.walk import Kind, Reach, Save, list_entries, merge_ranks, rank_siblings, select_leaders, walk
from ckptool.errors import (
    CkptoolError,
    NotFoundError,
    UsageError,
    join_abridged,
    short_path,
)
from ckptool.formats import registry
from ckptool.formats.detection import UnfinishedError
from ckptool.formats.shards import ShardName, glob_shards, index_name_for, is_index_name
from ckptool.storage.archives.signatures import SUFFIXES, is_archive_name
from ckptool.storage.store import Store, is_within
from ckptool.tensors.names import natural_order

_MAX_NAMED_RIVALS = 3


# Folders


def choose_in_folder(finder: SourceFinder, folder: str) -> Source | None:
    """Return the checkpoint that `folder` means, or None if it holds none. Raise if the choice is not clear."""
    [saves] = walk(finder, [folder], Reach.MODEL)
    leaders = _find_leaders(finder, saves)
    if len(leaders) > 1:
        raise _ambiguous_folder_error(finder.store, folder, [save.source for save in leaders])
    if leaders:
        if leaders[0].error:
            raise leaders[0].error
        _note_choice(finder, folder, leaders[0], saves)
        return leaders[0].source
    if unfinished := _list_unfinished(saves):
        raise _only_unfinished_error(folder, "this folder holds", unfinished)
    return None


def _find_leaders(finder: SourceFinder, saves: Sequence[Save]) -> list[Save]:
    """Return the saves that a folder stands for. With rules to join by, names alone make files the ranks of one."""
    leaders = select_leaders(saves)
    if not (finder.has_join_rules and leaders):
        return leaders
    peers = [save for save in saves if save.kind == leaders[0].kind]
    joined = select_leaders(merge_ranks(finder, peers, trusts_names=True))
    if 1 < len(joined) < len(leaders):  # The ranks of several steps may lie side by side.
        return select_leaders(rank_siblings(finder, [save.source for save in joined], leaders[0].kind))
    return joined


def list_archives(finder: SourceFinder, folder: str) -> list[str]:
    """Return the archives in a folder that may hold a model. None is opened to decide this."""
    paths = [path for path in list_entries(finder, folder) if path.endswith(SUFFIXES) and finder.store.is_file(path)]
    return [path for path in natural_order(paths) if not is_auxiliary(_without_archive_suffixes(path))]


def choose_archive(finder: SourceFinder, folder: str) -> str | None:
    """Return the archive that a folder without any other checkpoint stands for."""
    paths: list[str] | None = list_archives(finder, folder)
    names = [os.path.basename(path) for path in paths or ()]
    if paths and len(paths) > 1:
        are_steps = all(is_step_name(_without_archive_suffixes(name)) and not ShardName.parse(name) for name in names)
        paths = sort_latest_first(paths) if are_steps else None
    if paths is None:
        cause = f"this folder holds no checkpoint, but several archives: {join_abridged(names)}"
        raise UsageError(cause, path=folder, hint="Name one of them.")
    return paths[0] if paths else None


def _without_archive_suffixes(name: str) -> str:
    while name.endswith(SUFFIXES):
        name = name.rpartition(".")[0]
    return name


# Patterns


def find_matches(store: Store, pattern: str) -> list[str]:
    """Return the paths that `pattern` matches, as it is or as a pattern of prefixes, in natural order."""
    for suffix in ("", *registry.implied_suffixes()):
        if matches := glob_shards(store, pattern + suffix):
            if store.is_remote:  # The store keeps what it reads, so this fetches the start of every file at once.
                store.map(partial(sniff_file, store), matches)
            return natural_order(matches)
    return []


def choose_among_matches(
    finder: SourceFinder, pattern: str, look_into_archive: Callable[[str], Source | None], *, allow_several: bool
) -> list[Source]:
    """Return the checkpoints that `pattern` means, in natural order. The list is empty if no file matches.

    With `allow_several`, a matched folder of unrelated checkpoints gives them all. Otherwise, and with join rules,
    the matches are the shards or the ranks of one checkpoint.
    """
    store = finder.store
    matches = find_matches(store, pattern)
    chosen: list[Save] = []
    skipped: dict[str, list[str]] = {"opens only when it is named": [], "is no checkpoint": [], "is unfinished": []}
    for path, saves in zip(matches, walk(finder, matches, Reach.MODEL, are_matches=True), strict=True):
        leaders = _find_leaders(finder, saves) if store.is_folder(path) else select_leaders(saves)
        kinds = {save.kind for save in saves}
        if finder.any_format and not leaders:
            leaders = [save for save in saves if save.kind == Kind.LAST_RESORT]
        if is_archive_name(pattern) and not is_unfinished(path) and not any(save.source.format for save in leaders):
            leaders = [Save(inside)] if (inside := look_into_archive(path)) else leaders
        if len(leaders) > 1 and not allow_several:
            raise _ambiguous_folder_error(store, path, [save.source for save in leaders])
        if len(leaders) == 1 and store.is_folder(path):
            if leaders[0].error and len(matches) == 1:
                raise leaders[0].error
            _note_choice(finder, path, leaders[0], saves)
        if leaders:
            chosen += [Save(save.source) for save in leaders]
        elif Kind.UNFINISHED in kinds:
            skipped["is unfinished"].append(path)
        else:
            skipped["opens only when it is named" if kinds else "is no checkpoint"].append(path)

    if matches and not chosen:
        if skipped["is unfinished"]:
            raise _only_unfinished_error(pattern, "it matches", skipped["is unfinished"])
        raise NotFoundError(f"none of its matches is a checkpoint: {join_abridged(matches)}", path=pattern)
    for why, paths in skipped.items():
        if paths:
            notes.note(f"skipping what {why}: {join_abridged(paths)}")
    merged = merge_ranks(finder, chosen, trusts_names=finder.has_join_rules, allow_several=allow_several)
    sources = distinct_sources(save.source for save in merged)
    are_ranks = finder.has_join_rules and not any(source.has_ranks for source in sources)
    if len(sources) > 1 and (are_ranks or not allow_several):
        return [_merge_matches(finder, pattern, sources)]
    return sources


def _merge_matches(finder: SourceFinder, pattern: str, sources: Sequence[Source]) -> Source:
    """Return the checkpoint whose shards are those of all the `sources` that `pattern` has matched."""
    if any(source.has_ranks or source.parts for source in sources):
        raise _listing_error(pattern, "it matches several checkpoints", sources)
    formats = {source.format for source in sources if source.format}
    if len(formats) > 1 and not finder.any_format:
        raise _listing_error(pattern, "it matches checkpoints of different formats", sources)
    shards = tuple(dict.fromkeys(shard for source in sources for shard in source.shards))
    indexes = tuple(index for source in sources for index in source.indexes)
    return Source(pattern, min(formats, default=None), shards=shards, indexes=indexes, merged=True)


# The note and the errors


def _note_choice(finder: SourceFinder, folder: str, chosen: Save, saves: Sequence[Save]) -> None:
    """Say in one line what was chosen and why, what else the user may have meant, and what is unfinished."""
    remarks = [chosen.reason] if chosen.reason else []
    if rivals := _name_rivals(finder, folder, chosen):
        remarks.append(f"and not {join_abridged(rivals, _MAX_NAMED_RIVALS)}")
    line = f"opening {', '.join([short_path(chosen.source.name), *remarks])}"
    if unfinished := _list_unfinished(saves):
        notes.note(f"{line}; skipping what is unfinished: {join_abridged(unfinished)}")
    elif remarks or chosen.source.name != folder:
        notes.note(line)


def _name_rivals(finder: SourceFinder, folder: str, chosen: Save) -> list[str]:
    """Return the other models on the way from `folder` to the chosen one, going by their names alone."""
    source = chosen.source
    top = posixpath.join(folder, "")
    if not source.name.startswith(top):  # The folder is itself the checkpoint, so only files of other kinds are rivals.
        own_suffixes = registry.format_named(source.format).suffixes if source.format else ()
        return [name for name in _name_checkpoints(finder, folder, source) if not name.endswith((*own_suffixes, "/"))]
    parts = source.name.removeprefix(top).split("/")
    rivals = []
    for depth, part in enumerate(parts):
        ends_run = parse_save_name(part).end_rank > 0
        for name in _name_checkpoints(finder, posixpath.join(folder, *parts[:depth]), source):
            is_alike = series_key(name.rstrip("/")) == series_key(part)
            is_earlier_step = (is_alike and not chosen.is_pointed_to) or (ends_run and is_step_name(name))
            if name.rstrip("/") != part and not is_earlier_step:
                rivals.append(posixpath.join(*parts[:depth], name))
    return natural_order(rivals)


def _name_checkpoints(finder: SourceFinder, folder: str, chosen: Source) -> list[str]:
    """Return the names of the models that a folder seems to hold, other than by the files of the `chosen` one."""
    listed = set(finder.list_folder(folder).names)
    own_names = {os.path.basename(path) for path in (*chosen.shards, *chosen.indexes)}
    names = {PIPELINE_INDEX_NAME} & listed if not chosen.parts else set()
    for path in list_entries(finder, folder):
        name = os.path.basename(path)
        if name in own_names or is_auxiliary(name) or is_unfinished(name):
            continue
        if finder.store.is_folder(path):
            if (
                is_step_name(name)
                or parse_save_name(name).is_milestone
                or name.endswith(registry.checkpoint_suffixes())
            ):
                names.add(f"{name}/")
        elif name.endswith(registry.checkpoint_suffixes(include_generic=True)) or is_index_name(name):
            names.add(_name_whole(name, listed))
    return sorted(names)


def _name_whole(name: str, listed: set[str]) -> str:
    """Return the name of the checkpoint that a file is a part of, among the `listed` names of its folder."""
    if shard := ShardName.parse(name):
        index = index_name_for(shard.stem + shard.suffix)
        return index if index in listed else shard.set_pattern
    for suffix in registry.implied_suffixes():
        name = name.removesuffix(suffix)
    return name


def _list_unfinished(saves: Sequence[Save]) -> list[str]:
    return natural_order(save.source.name for save in saves if save.kind == Kind.UNFINISHED)


def _only_unfinished_error(path: str, opening_words: str, names: Sequence[str]) -> UnfinishedError:
    cause = f"{opening_words} only an unfinished save or download: {join_abridged(names)}"
    return UnfinishedError(cause, path=path, hint="Wait for its writer to finish, or save or download it again.")


def _listing_error(path: str, cause: str, sources: Sequence[Source], hint: str = "Name one of them.") -> UsageError:
    return UsageError(f"{cause}: {join_abridged([source.name for source in sources])}", path=path, hint=hint)


def _ambiguous_folder_error(store: Store, folder: str, sources: Sequence[Source]) -> CkptoolError:
    """Return the error for equally good checkpoints. It names the innermost folder that holds them all."""
    sources = distinct_sources(sources)
    common_folder = os.path.dirname(sources[0].name)
    while len(common_folder) > len(folder) and not all(is_within(source.name, common_folder) for source in sources):
        common_folder = os.path.dirname(common_folder)
    folder = max(folder, common_folder, key=len)
    unjoined = [source for source in sources if not source.has_ranks]
    if ranks := describe_ranks([os.path.relpath(source.name, folder).split(os.sep)[0] for source in unjoined]):
        from ckptool.tables.rank_shares import MegatronRank

        table = open_first_readable(store, unjoined)
        if table and isinstance(share := table.rank_share, MegatronRank) and share.unjoined:
            return share.make_refusal(folder)
        description, hint = ranks
        cause = f"this folder holds {description}, each with a share of one checkpoint"
        return _listing_error(folder, cause, sources, hint)
    return _listing_error(folder, "this folder holds several checkpoints that are not steps of one run", sources)
