"""Finds a checkpoint's files by asking for likely names, where folders cannot be listed, as over plain HTTP.

The store remembers the files that it finds, and gives them as the folder's listing from then on.
"""

import os
import posixpath
import re
from itertools import zip_longest

from ckptool import limits
from ckptool.conventions import PIPELINE_INDEX_NAME
from ckptool.discovery.pointers import read_short_text
from ckptool.discovery.rank_names import LayerName, ZeroName, is_rank_name
from ckptool.formats import registry
from ckptool.formats.shards import INDEX_EXTENSION, ShardName, any_set_pattern, glob_shards, index_name_for
from ckptool.patterns import compile_lazily
from ckptool.storage import urls
from ckptool.storage.store import Store

_WILDCARD = compile_lazily(r"\*|\?+")
_RANKS_PER_ROUND = 8
"""The search ends once this many ranks in a row are absent, so that one missing rank does not hide the rest."""
_FIRST_LAYERS = 4
_MAX_LAYER_GAP = 100
"""A pipeline's functions have no files, so the search for layers goes on through this many numbers without one."""
_ZERO_NAMES = [
    str(ZeroName(is_model=True, rank=None)),
    *(str(ZeroName(is_model=True, rank=rank)) for rank in (0, 1)),
    *(str(ZeroName(is_model=False, rank=rank)) for rank in (0, 1)),
    *(str(ZeroName(is_model=False, rank=rank, precision_prefix="bf16_")) for rank in (0, 1)),
]
"""Any of these files says how many ranks there are, which gives the names of the others."""
_LIKELY_PATTERNS = [
    "consolidated.??.pth",
    *(f"mp_rank_??{others}/model_optim_rng.pt" for others in ("", "_000", "_000_000")),
    *(f"model_world_size_{world_size}_rank_*.pt" for world_size in (2, 4, 8, 16, 32, 64)),
]


def probe_likely_names(store: Store, url: str) -> bool:
    """Ask the server for the files that `url` may stand for. Return False if it lists folders, so there is no need."""
    folder = store.parent(url)
    name = os.path.basename(urls.split(url)[1])
    is_pattern = re.search(r"[*?]", name) is not None or _is_rank_pattern(url)
    folder_to_list = url if not is_pattern and store.is_folder(url) else folder
    if store.can_list(folder_to_list):
        return False
    if is_pattern:
        glob_shards(store, url)
        _probe_rank_pattern(store, url)
    elif store.is_file(url):
        _probe_other_shards(store, folder, name)
    elif store.is_folder(url) or not (_is_prefix_of_file(store, url) or _is_named_as_file(name)):
        is_folder = _probe_folder(store, url) or _probe_rank_folder(store, url) or store.is_folder(url)
        if not is_folder:
            glob_shards(store, any_set_pattern(url))
    return True


def _probe_other_shards(store: Store, folder: str, name: str) -> None:
    """If `name` is that of a shard, ask for the two ends of its set and for its index."""
    shard = ShardName.parse(name)
    if shard is None:
        return
    if any(shard.stem.endswith(format.data_file_suffixes) for format in registry.iter_formats()):
        return
    index_name = index_name_for(shard.stem + shard.suffix)
    store.find_existing(folder, [shard.sibling(0), shard.sibling(shard.total), index_name])


def _probe_folder(store: Store, folder: str) -> bool:
    """Ask for the formats' likely names in `folder`, a round at a time, and return whether any is there."""
    rounds = zip_longest(*(format.likely_names for format in registry.iter_formats()), fillvalue=())
    for names_by_format in rounds:
        if store.find_existing(folder, [name for names in names_by_format for name in names]):
            return True
    return bool(store.find_existing(folder, [PIPELINE_INDEX_NAME]))


def _is_prefix_of_file(store: Store, url: str) -> bool:
    """Return whether `url` names a checkpoint by leaving out the suffix of its file."""
    return any(store.is_file(url + suffix) for suffix in registry.implied_suffixes())


def _is_named_as_file(name: str) -> bool:
    """Return whether `name` ends as only a file's does, so that it is neither a folder nor a prefix."""
    if any(name.endswith(format.prefix_suffixes) for format in registry.iter_formats()):
        return False
    return name.endswith((INDEX_EXTENSION, *registry.checkpoint_suffixes(include_generic=True)))


def _probe_rank_folder(store: Store, folder: str) -> bool:
    """Ask for the usual names of ranks in `folder`, or in the step that its `latest` names. Say whether any exists."""
    found = store.find_existing(folder, ["latest", *_ZERO_NAMES])
    step = read_short_text(store, posixpath.join(folder, "latest")) if "latest" in found else ""
    if re.fullmatch(r"\w[\w.=-]*", step):
        folder = posixpath.join(folder, step)
        found += store.find_existing(folder, _ZERO_NAMES)
    if _ZERO_NAMES[0] in found:
        _probe_layers(store, folder)
    if found:
        return True
    patterns = [posixpath.join(folder, pattern) for pattern in _LIKELY_PATTERNS]
    has_first_rank = store.map(lambda pattern: store.exists(_fill_in(pattern, 0, width=1)), patterns)
    for pattern, is_there in zip(patterns, has_first_rank, strict=True):
        if is_there:
            _probe_rank_pattern(store, pattern)
    return any(has_first_rank)


def _probe_layers(store: Store, folder: str) -> None:
    """Ask for the files of a DeepSpeed pipeline's layers, if one of the first few is there."""
    first_names = [str(LayerName(number, rank)) for number in range(_FIRST_LAYERS) for rank in (None, 0)]
    first = next(map(LayerName.parse, store.find_existing(folder, first_names)), None)
    if first is None:
        return
    layers: list[LayerName] = []
    numbers = range(_MAX_LAYER_GAP)
    while numbers and numbers.stop < limits.MAX_SHARDS:
        found = store.find_existing(folder, [str(LayerName(number, first.rank)) for number in numbers])
        layers += filter(None, map(LayerName.parse, found))
        numbers = range(numbers.stop, max(layer.number for layer in (first, *layers)) + 1 + _MAX_LAYER_GAP)
    for rank in range(1, limits.MAX_SHARDS) if first.rank == 0 else ():
        if not store.find_existing(folder, [str(layer._replace(rank=rank)) for layer in layers]):
            break


def _is_rank_pattern(url: str) -> bool:
    """Return whether `url` has one wildcard, and that stands where a name has its rank."""
    parts = [part for part in url.split("/") if _WILDCARD.search(part)]
    if len(parts) != 1 or len(_WILDCARD.findall(parts[0])) != 1:
        return False
    return is_rank_name(_fill_in(parts[0], 0, width=1))


def _probe_rank_pattern(store: Store, pattern: str) -> None:
    """If the pattern is one of ranks, ask for them in order. A `*` may stand for a number with a leading zero."""
    if _is_rank_pattern(pattern) and not _probe_ranks(store, pattern, width=1):
        _probe_ranks(store, pattern, width=2)


def _probe_ranks(store: Store, pattern: str, *, width: int) -> bool:
    """Ask for the ranks whose numbers have at least `width` digits, and return whether any is there."""
    has_found_any = False
    for first in range(0, limits.MAX_SHARDS, _RANKS_PER_ROUND):
        paths = [_fill_in(pattern, rank, width=width) for rank in range(first, first + _RANKS_PER_ROUND)]
        if not any(store.map(store.exists, paths)):
            break
        has_found_any = True
    return has_found_any


def _fill_in(pattern: str, rank: int, *, width: int) -> str:
    """Put a rank in the place of the wildcard. It gets a digit for each `?`, and at least `width` for a `*`."""
    return _WILDCARD.sub(lambda match: str(rank).zfill(width if match[0] == "*" else len(match[0])), pattern)
