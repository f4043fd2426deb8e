"""Groups the `mp_rank_*` folders of a Megatron save into one checkpoint, with every rank that its `args` give."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Sequence

from ckptool.discovery.contents import open_first_readable
from ckptool.discovery.file_names import match_megatron_file
from ckptool.discovery.finder import SourceFinder
from ckptool.discovery.source import Source
from ckptool.tables.rank_shares import MegatronRank


def find_megatron_saves(finder: SourceFinder, paths: Sequence[str]) -> dict[str, Source]:
    """Return the checkpoint of each of `paths` that is the file of one of Megatron's ranks."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path in paths:
        if match := match_megatron_file(path):
            groups[match[1], match[2]].append(path)
    whole_of_path: dict[str, Source] = {}
    for (prefix, name), members in groups.items():
        if whole := _find_save(finder, members, prefix, name):
            whole_of_path |= dict.fromkeys(members, whole)
    return whole_of_path


def _find_save(finder: SourceFinder, paths: Sequence[str], prefix: str, name: str) -> Source | None:
    """Return the save whose files are called `name` in the folders after `prefix`, if `paths` stand for all of it."""
    store = finder.store
    # A pattern that picks one rank among the others means that rank.
    if len(paths) == 1 and _has_other_ranks(finder, paths[0], prefix, name):
        return None
    files = [file for path in paths if (file := finder.find_containing(path))]
    table = open_first_readable(store, files)
    if table is None or not isinstance(share := table.rank_share, MegatronRank):
        return None
    expected = [f"{prefix}{share.name_folder(place)}/{name}" for place in share.list_places()]
    strays = sorted(set(paths) - set(expected))
    if len(strays) == len(paths):
        return None  # Some other writer has named these folders.
    if share.unjoined and len(paths) > 1:
        return None  # Each file can still be verified or scanned, and the user may have rules to join by.
    shards = tuple(map(store.normalise, expected + strays))
    return Source(f"{prefix}mp_rank_*/{name}", table.format, shards, has_ranks=True, is_megatron=True)


def _has_other_ranks(finder: SourceFinder, path: str, prefix: str, name: str) -> bool:
    folder = os.path.dirname(prefix)
    others = (posixpath.join(folder, entry, name) for entry in finder.list_folder(folder).names)
    return any(other != path and match_megatron_file(other) and finder.store.exists(other) for other in others)
