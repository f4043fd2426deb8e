"""Looks a module up in PEFT's `rank_pattern` or `alpha_pattern`, which may have a key for each of thousands.

A key is a regular expression for the end of a module's name, from a dot on, and the first that matches counts. Nearly
all keys are plain names, in which only the dots are wildcards. Those are found by hashing, and are never compiled.
Any other key is tried only on the names that have the rarest of its literal texts.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

from ckptool.patterns import compile_lazily
from ckptool.storage.expressions import Expressions
from ckptool.tensors.names import group_by

T = TypeVar("T")

_PLAIN_KEY = compile_lazily(r"(\^|\.\*|)((?:[\w.]|\\\.)+)\$?")
_ITEM = compile_lazily(
    r"(?P<literal>\w|\\\.)(?![*+?])|[\w.^$*+?]|\\[.dw]|\[[\w-]+\]|\((\?:|(?![?*]))([\w|.*+?]|\\[.dw])*\)"
)
"""One character, quantifier, class or flat group of a simple expression."""


class _Form(NamedTuple):
    """What plain keys have in common if the same characters of a name decide whether they match."""

    start: str
    """What stands before the name: `^`, `.*` or nothing."""
    part_lengths: tuple[int, ...]
    """The lengths of the texts between the wildcards."""


class _Group:
    """The plain keys of one form."""

    def __init__(self, form: _Form) -> None:
        self._start = form.start
        slices, self._length = [], -1
        for length in form.part_lengths:
            slices.append(slice(self._length + 1, self._length + 1 + length))
            self._length += length + 1
        self._take_parts: Callable[[str], object] = itemgetter(*slices)
        self._positions: dict[object, int] = {}

    def add(self, text: str, position: int) -> None:
        self._positions.setdefault(self._take_parts(text), position)

    def find(self, name: str) -> int | None:
        """Return the position of the first key that matches."""
        start = len(name) - self._length
        if start == 0 or (start > 0 and self._start != "^" and (self._start == ".*" or name[start - 1] == ".")):
            return self._positions.get(self._take_parts(name[start:]))
        return None


class Pattern(Generic[T]):
    """The values that a setting gives to some modules."""

    def __init__(self, values: Mapping[str, T], default: T, expressions: Expressions) -> None:
        """Raise if a key is not a valid expression."""
        self._by_key = values
        self._values = list(values.values())
        self._default = default
        self._expressions = expressions
        self._groups: dict[_Form, _Group] = {}
        self._others: dict[int, str] = {}
        for position, key in enumerate(values):
            if match := _PLAIN_KEY.fullmatch(key):
                parts = [part.replace("\0", ".") for part in match[2].replace("\\.", "\0").split(".")]
                form = _Form(match[1], tuple(map(len, parts)))
                if form not in self._groups:
                    self._groups[form] = _Group(form)
                self._groups[form].add(".".join(parts), position)
            else:
                self._others[position] = rf"(.*\.)?({key})$"
                expressions.require_valid(self._others[position])
        literals = {position: _list_literals(key) for position, key in enumerate(values) if position in self._others}
        counts = Counter(text for texts in literals.values() for text in texts)
        self._others_of_text = group_by(literals, lambda at: min(literals[at], key=counts.__getitem__, default=""))

    def look_up(self, module: str) -> T:
        """Return the value of the first key that matches, or the default."""
        found = [position for group in self._groups.values() if (position := group.find(module)) is not None]
        first = min(found, default=len(self._values))
        for position in sorted([at for text, some in self._others_of_text.items() if text in module for at in some]):
            if position < first and self._expressions.match(self._others[position], module):
                return self._values[position]
        return self._values[first] if found else self._by_key.get(module, self._default)


def _list_literals(key: str) -> list[str]:
    """Return texts that lie in every name that a key matches. A key that is not simple has none."""
    items = list(_ITEM.finditer(key))
    if sum(len(item[0]) for item in items) < len(key):
        return []
    return "".join(item[0][-1] if item["literal"] else " " for item in items).split()
