"""Applies the user's `rename=` and `transpose=` to names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from itertools import takewhile

from ckptool.errors import UsageError
from ckptool.jobs.warnings import report_unused
from ckptool.tensors.names import glob_matcher
from ckptool.tensors.selection import Shape


class Renames:
    """A list of rules `REGEX=REPLACEMENT`. Each is split at its last `=`, and works on the result of the one before."""

    def __init__(self, rules: str | Iterable[str]) -> None:
        self.rules = [rules] if isinstance(rules, str) else list(rules)
        self._substitutions = []
        for rule in self.rules:
            pattern, equals, replacement = rule.rpartition("=")
            if not equals or not pattern:
                hint = r"To drop a prefix, leave the replacement empty: '^module\.='."
                raise UsageError(f'the rename "{rule}" is not of the form REGEX=REPLACEMENT', hint=hint)
            try:
                compiled = re.compile(pattern)
                compiled.sub(replacement, "")  # This checks the groups that the replacement refers to.
            except (re.error, IndexError, OverflowError) as error:
                raise UsageError(f'the rename "{rule}" has a bad regular expression: {error}') from error
            self._substitutions.append((rule, compiled, replacement))

    def apply(self, names: Iterable[str], path: str, *, strict: bool = False) -> dict[str, str]:
        """Return the old names by their new ones, in the same order. `path` is the checkpoint's, for errors."""
        if not self.rules:
            return {name: name for name in names}
        renamed: dict[str, str] = {}
        used_rules = set()
        for name in names:
            new = name
            for rule, pattern, replacement in self._substitutions:
                new, match_count = pattern.subn(replacement, new)
                if match_count:
                    used_rules.add(rule)
            if new in renamed:
                cause = f'"{renamed[new]}" and "{name}" would collide: both would be named "{new}"'
                raise UsageError(cause, path=path, hint="Change `rename=`, or leave one of them out.")
            if name and not new:
                raise UsageError(f'`rename=` would leave "{name}" with no name', path=path)
            renamed[new] = name
        for rule in self.rules:
            if rule not in used_rules:
                report_unused(f'`rename=` "{rule}" matches none of the names that it applies to', path, strict=strict)
        return renamed

    def list_used(self, names: list[str]) -> list[str]:
        """Return the rules that apply to any of the names."""
        unused = set(self.rules)
        for name in takewhile(lambda _: unused, names):
            new = name
            for rule, pattern, replacement in self._substitutions:
                new, match_count = pattern.subn(replacement, new)
                if match_count:
                    unused.discard(rule)
        return [rule for rule in self.rules if rule not in unused]


def find_transposed(globs: Iterable[str], shapes: Mapping[str, Shape], path: str, *, strict: bool = False) -> set[str]:
    """Return the names that match a glob and have two axes to swap. `path` is the checkpoint's, for messages."""
    found = set()
    for glob in globs:
        matches = glob_matcher(glob)
        names = {name for name, shape in shapes.items() if len(shape) >= 2 and matches(name)}
        if not names:
            report_unused(f'`transpose=` "{glob}" matches no tensor with two axes or more', path, strict=strict)
        found |= names
    return found
