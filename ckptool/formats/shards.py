"""Parses the names of shards, and reads the JSON index that Hugging Face and Keras write beside them.

A shard's name numbers it within its set, as in `model-00001-of-00003.safetensors`. No other module parses such names.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeAlias, cast
from weakref import WeakKeyDictionary

import msgspec

from ckptool.errors import CorruptError
from ckptool.patterns import compile_lazily
from ckptool.storage.documents import read_json_as, require_limited_depth
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.store import Identity, Store

_SHARD_NAME = compile_lazily(r"(.*[-_])(\d{1,6})-of-(\d{1,6})((?:\D.*)?)", re.DOTALL)
_SET_PATTERN = compile_lazily(r"([^*?[]*[-_])(\?+|\*)-of-(\d{1,6}|\?+)([^*?[]*)")
_LIKELY_SHARD_COUNTS = (*range(1, 17), 20, 24, 32, 64, 128, 256, 512, 1024)

INDEX_EXTENSION = ".json"
_INDEX_NAME = compile_lazily(r"[^.].*\.(index(\.\w+)?|weights)\.json")
_REMEMBERED_INDEXES = 2
"""A model's folder often has two indexes: one for safetensors, and one for torch's files."""

WantedNames: TypeAlias = Sequence[Sequence[str]]
"""For each tensor that a job asks for, the names that it may have, the likeliest first. If there are none, the
job needs the whole checkpoint."""


class ShardName(NamedTuple):
    """The parts of a name with `-N-of-M` in it. The numbers are kept as they are written, with their zeros."""

    prefix: str
    """All that comes before N, with the `-` or `_` at its end."""
    number_text: str
    total_text: str
    suffix: str

    @classmethod
    def parse(cls, name: str) -> ShardName | None:
        """Return the parts of `name`, or None if it has no `-N-of-M`."""
        match = _SHARD_NAME.fullmatch(name)
        return cls(*match.groups()) if match else None

    @classmethod
    def numbered(cls, stem: str, number: int, total: int, suffix: str = "") -> ShardName:
        """Return the name that TensorFlow, Hugging Face and llama.cpp give a shard, with five digits to a number."""
        return cls(f"{stem}-", f"{number:05}", f"{total:05}", suffix)

    def __str__(self) -> str:
        return f"{self.prefix}{self.number_text}-of-{self.total_text}{self.suffix}"

    @property
    def stem(self) -> str:
        """The prefix without its last `-` or `_`."""
        return self.prefix[:-1]

    @property
    def number(self) -> int:
        return int(self.number_text)

    @property
    def total(self) -> int:
        return int(self.total_text)

    @property
    def set_key(self) -> tuple[str, str, str]:
        """What all the shards of one set have in common."""
        return self.prefix, self.total_text, self.suffix

    @property
    def set_pattern(self) -> str:
        """The file pattern of the whole set, with a `?` for each digit of N."""
        return str(self._replace(number_text="?" * len(self.number_text)))

    def sibling(self, number: int) -> str:
        """Return the name of another shard of the same set."""
        return str(self._replace(number_text=str(number).zfill(len(self.number_text))))


def any_set_pattern(prefix: str) -> str:
    """Return the pattern of the shards that TensorFlow writes for `prefix`, however many they are."""
    return f"{prefix}-?????-of-?????"


def without_shard_numbers(name: str) -> str:
    """Return `model.safetensors` for the pattern `model-?????-of-00003.safetensors`, and any other name as it is."""
    match = _SET_PATTERN.fullmatch(name)
    return match[1][:-1] + match[4] if match else name


def glob_shards(store: Store, pattern: str) -> list[str]:
    """Return the matches of `pattern`. Where folders cannot be listed, it still finds the ends of a `-N-of-M` set.

    The ends are enough, since their names give the rest.
    """
    folder, name = os.path.split(pattern)
    match = _SET_PATTERN.fullmatch(name)
    with store.caching():
        if match and not store.can_list(folder):
            store.find_existing(folder, _likely_ends(*match.groups()))
        return store.glob(pattern)


def _likely_ends(prefix: str, number_pattern: str, total_pattern: str, suffix: str) -> list[str]:
    """Return the names that the first or last shard of a set may have, given the parts of the set's pattern."""
    digits = len(total_pattern if number_pattern == "*" else number_pattern)
    first = ShardName(prefix, "0" * digits, total_pattern, suffix)
    if total_pattern.isdecimal():
        return [first.sibling(number) for number in {0, 1, first.total}]
    return [str(first._replace(total_text=str(total).zfill(len(total_pattern)))) for total in _LIKELY_SHARD_COUNTS]


class _Document(msgspec.Struct):
    """The index as it is stored."""

    weight_map: dict[str, str | list[str]]
    metadata: dict[str, Any] | None = None


class ShardIndex(msgspec.Struct):
    """The shards of a checkpoint, and which tensors are in each."""

    file: File
    shards: list[str]
    """The paths of the shards, sorted by the names that the index gives them."""
    shard_of_tensor: dict[str, str] | None
    """None for Keras, whose keys are groups and not tensors."""
    metadata: dict[str, Any]
    groups: dict[str, list[str]]
    """The shards that hold the datasets of each group of a Keras index. It is empty for other indexes."""

    def find_wanted(self, wanted_names: WantedNames) -> dict[str, str]:
        """Return the shard of each wanted tensor by the tensor's name, or nothing if the index lacks one of them."""
        shard_of_tensor = self.shard_of_tensor or {}
        found = {}
        for names in wanted_names:
            name = next((name for name in names if name in shard_of_tensor), None)
            if name is None:
                return {}
            found[name] = shard_of_tensor[name]
        return found


class _Contents(msgspec.Struct):
    """What one version of an index says, as in `ShardIndex`. It has no `File`, which would keep its store alive."""

    path: str
    identity: Identity | None
    shards: list[str]
    shard_of_tensor: dict[str, str] | None
    metadata: dict[str, Any]
    groups: dict[str, list[str]]


_latest_contents: WeakKeyDictionary[Store, tuple[_Contents, ...]] = WeakKeyDictionary()
"""Each store's latest indexes are kept while it lives, so that opening does not parse again what discovery has."""


def is_index_name(path: str) -> bool:
    """Return whether `path` is named as Hugging Face or Keras names an index."""
    return _INDEX_NAME.fullmatch(os.path.basename(path)) is not None


def starts_like_index(head: bytes) -> bool:
    """Return whether a file that starts with `head` is an index, whatever its name."""
    return b'"weight_map"' in head


def index_name_for(unsharded_name: str) -> str:
    """Return the name of the index for a model that would be called `unsharded_name` if it were one file."""
    return f"{unsharded_name}.index.json"


def without_index_suffix(name: str) -> str:
    """Return `model.safetensors` for `model.safetensors.index.json`, and `model.weights` for `model.weights.json`."""
    if not is_index_name(name):
        return name
    return name.removesuffix(INDEX_EXTENSION).removesuffix(".index")


def read_index(store: Store, path: str) -> ShardIndex:
    """Read the index at `path`, and refuse one that names no shard or a shard outside its folder."""
    file = File(store, path)
    latest = _latest_contents.get(store, ())
    contents = next((each for each in latest if (each.path, each.identity) == (path, file.identity)), None)
    if contents is None:
        contents = _parse_index(file)
        _latest_contents[store] = (contents, *latest)[:_REMEMBERED_INDEXES]
    return ShardIndex(file, contents.shards, contents.shard_of_tensor, contents.metadata, contents.groups)


def _parse_index(file: File) -> _Contents:
    with translate_parser_errors(file.path, "shard index", msgspec.ValidationError):
        document = read_json_as(file, _Document, "shard index")
        require_limited_depth([document.metadata])
    weight_map = document.weight_map
    if list in set(map(type, weight_map.values())):
        names_of_key = {key: [names] if isinstance(names, str) else names for key, names in weight_map.items()}
        if any(len(names) != 1 for names in names_of_key.values()):
            return _index_groups(file, names_of_key, document.metadata or {})
        weight_map = {key: names[0] for key, names in names_of_key.items()}
    name_of_key = cast(dict[str, str], weight_map)
    path_of_name = _resolve_shards(file, name_of_key.values())
    if any(name.endswith(".h5") for name in path_of_name):
        return _index_groups(file, {key: [name] for key, name in name_of_key.items()}, document.metadata or {})
    for key, name in name_of_key.items():  # A second dict of a million names would cost as much as parsing them.
        name_of_key[key] = path_of_name[name]
    shards = list(dict.fromkeys(path_of_name.values()))
    return _Contents(file.path, file.identity, shards, name_of_key, document.metadata or {}, groups={})


def _index_groups(file: File, names_of_group: dict[str, list[str]], metadata: dict[str, Any]) -> _Contents:
    """Return the contents of an index whose keys are Keras's groups, each of which may span several shards."""
    path_of_name = _resolve_shards(file, chain.from_iterable(names_of_group.values()))
    groups = {key.strip("/"): [path_of_name[name] for name in names] for key, names in names_of_group.items()}
    return _Contents(file.path, file.identity, list(dict.fromkeys(path_of_name.values())), None, metadata, groups)


def _resolve_shards(file: File, names: Iterable[str]) -> dict[str, str]:
    """Return the path of each shard by its name in the index `file`, sorted by those names."""
    path_of_name = {name: file.store.resolve_reference(file.path, name) for name in sorted(set(names))}
    if not path_of_name:
        raise CorruptError("the shard index names no files", path=file.path)
    return path_of_name
