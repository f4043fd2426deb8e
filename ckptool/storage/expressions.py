"""Matches names against the regular expressions in a checkpoint's settings, which may backtrack for ever.

Python's `re` cannot be interrupted, and RE2 lacks the lookaheads that real settings use. `regex` has a timeout.
"""

from __future__ import annotations

import re
import time
from math import prod
from typing import Any

from ckptool import limits
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.patterns import compile_lazily

_REPEAT_COUNT = compile_lazily(r"\{\s*0*(\d{1,12})")
_SECONDS_OF_ORDINARY_MATCH = 0.0002
"""Only the time beyond this counts towards the limit, so that a model with many layers never reaches it."""
_MAX_CHARACTERS_IN_MESSAGE = 80


class Expressions:
    """The regular expressions of one file, which share a limit on their time."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._compiled: dict[str, Any] = {}
        self._seconds_left = limits.MAX_EXPRESSION_SECONDS

    def match(self, expression: str, name: str) -> re.Match[str] | None:
        """Do as `re.match` does."""
        return self._run(expression, "match", name)

    def fullmatch(self, expression: str, name: str) -> re.Match[str] | None:
        """Do as `re.fullmatch` does."""
        return self._run(expression, "fullmatch", name)

    def search(self, expression: str, name: str) -> re.Match[str] | None:
        """Do as `re.search` does."""
        return self._run(expression, "search", name)

    def require_valid(self, expression: str) -> None:
        """Raise if an expression does not compile."""
        if expression in self._compiled:
            return
        import regex

        # Compiling writes out each counted repeat, and has no timeout. At worst, the repeats lie within each other.
        repeats = prod(max(1, int(count)) for count in _REPEAT_COUNT.findall(expression)[:1000])
        if repeats * len(expression) > limits.MAX_EXPRESSION_CHARACTERS:
            raise self._limit_error(expression, "is too long once its repeats are written out")
        try:
            self._compiled[expression] = regex.compile(expression, cache_pattern=False)
        except (regex.error, ValueError, OverflowError, RecursionError) as error:
            raise CorruptError(f"a setting is not valid ({_abridge(expression)}: {error})", path=self._path) from error

    def _run(self, expression: str, method: str, name: str) -> re.Match[str] | None:
        self.require_valid(expression)
        start = time.thread_time()
        try:
            run = getattr(self._compiled[expression], method)
            found: re.Match[str] | None = run(name, concurrent=False, timeout=max(0, self._seconds_left))
        except (TimeoutError, MemoryError) as error:
            raise self._limit_error(expression, f'takes too long to match "{name}"') from error
        self._seconds_left -= max(0, time.thread_time() - start - _SECONDS_OF_ORDINARY_MATCH)
        return found

    def _limit_error(self, expression: str, fault: str) -> UnsupportedError:
        cause = f"its regular expression {_abridge(expression)} {fault}"
        return UnsupportedError(cause, path=self._path, hint="Write it more simply in a copy of the file.")


def _abridge(expression: str) -> str:
    is_long = len(expression) > _MAX_CHARACTERS_IN_MESSAGE
    return f'"{expression[:_MAX_CHARACTERS_IN_MESSAGE]}{"..." if is_long else ""}"'
