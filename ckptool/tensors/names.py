"""Sorts, groups, matches and suggests tensor names, makes them distinct, and lists the roles of tensors."""

from __future__ import annotations

import fnmatch
import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Literal, TypeAlias, TypeVar

from ckptool.errors import join_abridged
from ckptool.patterns import compile_lazily

T = TypeVar("T")
KeyT = TypeVar("KeyT", bound=Hashable)

Role: TypeAlias = Literal["weight", "buffer", "optimizer", "trainer"]
"""What a tensor is for. Buffers belong to the model but are not trained, and the trainer's are counters."""
SavedRole: TypeAlias = Role | Literal["model"]
"""A file may show only that a tensor belongs to the model, and not whether it is a weight or a buffer."""

NO_DIGITS = str.maketrans("", "", "0123456789")
"""The table with which `str.translate` gives what a name has in common with those of other layers."""
_NUMBER = compile_lazily(r"([0-9]+)")
_MAX_ENCODED_LENGTH = 0xD000
"""A sort key holds a number's length as one character, and this keeps it below the surrogates."""
_MAX_COMPARED_NAMES = 4000
"""Comparing spellings is slow, so only this many names around a mistyped one are considered."""


def natural_order(names: Iterable[str]) -> list[str]:
    """Return the names sorted with their numbers compared by value, so that `layers.2` comes before `layers.10`."""
    return sorted(names, key=_SortKeyCache().make_key)


def group_by(items: Iterable[T], key: Callable[[T], KeyT]) -> dict[KeyT, list[T]]:
    """Return the items that have each key, in their order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def is_glob(text: str) -> bool:
    """Return whether `text` holds a wildcard."""
    return "*" in text or "?" in text


def glob_matcher(glob: str) -> Callable[[str], object]:
    """Return a function whose result is true for the names that match `glob`.

    Only `*` and `?` are wildcards, since brackets are common in names. A `*` matches across `.` and `/`.
    """
    return re.compile(fnmatch.translate(glob.replace("[", "[[]"))).match


def closest_names(mistyped: str, names: Iterable[str]) -> list[str]:
    """Return up to four names that the user may have meant: those that contain `mistyped`, then those spelt like it."""
    import difflib

    alphabetical = sorted(names)
    lowered = mistyped.lower()
    containing = natural_order(name for name in alphabetical if lowered in name.lower())[:3]
    start = max(0, bisect(alphabetical, mistyped) - _MAX_COMPARED_NAMES // 2)
    similar = difflib.get_close_matches(mistyped, alphabetical[start : start + _MAX_COMPARED_NAMES], cutoff=0.5)
    distinct = list(dict.fromkeys(containing + similar))
    return distinct[:4]


def number_duplicate_names(leaves: Iterable[tuple[str, T]]) -> tuple[dict[str, T], list[str]]:
    """Return the named leaves of a tree as a dictionary, and the notes for the user.

    A name that is already taken gets `#2`, `#3` and so on at its end, and a note says so.
    """
    leaf_of_name: dict[str, T] = {}
    last_number: dict[str, int] = {}
    renamed = []
    for name, leaf in leaves:
        if name not in leaf_of_name:
            leaf_of_name[name] = leaf
            continue
        distinct_name = name
        while distinct_name in leaf_of_name:
            last_number[name] = last_number.get(name, 1) + 1
            distinct_name = f"{name}#{last_number[name]}"
        leaf_of_name[distinct_name] = leaf
        renamed.append(f'"{distinct_name}"')
    if not renamed:
        return leaf_of_name, []
    note = f"different keys join to the same name, so the later ones are numbered: {join_abridged(renamed, 3)}"
    return leaf_of_name, [note]


class _SortKeyCache(dict[str, str]):
    """The sort key of each part of a name, computed when it is first asked for.

    A key is the text with each number replaced by "0", the number's length as one character, and its digits. So a
    longer number sorts after a shorter one, and among letters a number sorts as a digit does.
    """

    def make_key(self, name: str) -> str:
        """Join the keys of three parts of a name into its own. Names are many, but distinct parts are few."""
        separator = "/" if "/" in name else "."  # The choice changes how often the cache hits, and never the key.
        head, last_separator, last = name.rpartition(separator)
        head, middle_separator, middle = head.rpartition(separator)
        return f"{self[head]}{middle_separator}{self[middle]}{last_separator}{self[last]}"

    def __missing__(self, part: str) -> str:
        if part.isdigit() and part.isascii():
            key = _make_number_key(part)
        else:
            segments = _NUMBER.split(part)  # This leaves the numbers at the odd positions.
            segments[1::2] = map(_make_number_key, segments[1::2])
            key = "".join(segments)
        self[part] = key
        return key


def _make_number_key(number: str) -> str:
    digits = number.lstrip("0")
    return f"0{chr(min(len(digits), _MAX_ENCODED_LENGTH))}{digits}"
