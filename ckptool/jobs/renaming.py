"""Applies the user's `rename=` and `transpose=` to names, and suggests the rule that would line up two sets of them."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from ckptool.conventions import WRAPPERS, strip_wrappers
from ckptool.errors import UsageError
from ckptool.jobs.warnings import report_unused
from ckptool.tensors.names import glob_matcher
from ckptool.tensors.selection import Shape

_WRAPPERS = WRAPPERS | {"ema"}
_PREFIX_END = re.compile(r"[./]")
_MAX_PREFIX_PARTS = 4
_MAX_PREFIXES_OF_REST = 8
"""A rest such as `weight` follows thousands of prefixes, and trying them all would take quadratic time."""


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


def suggest_rename(only_a: Collection[str], only_b: Collection[str], paired: int) -> str | None:
    """Return the rule that gives A's names the prefix of B's, if it would pair more than the `paired` ones now."""
    votes = _count_prefix_changes(only_a, only_b)
    # The change that pairs the most names comes first, and among equals the shortest.
    for old, new in sorted(votes, key=lambda change: (-votes[change], len("".join(change)), change)):
        count = votes[old, new]
        if count <= paired or 2 * count < min(len(only_a), len(only_b)):
            break
        is_wrapper = not old or not new or not strip_wrappers(old + new, _WRAPPERS)
        can_be_typed = (old + new).isprintable() and "=" not in new and "\\" not in new
        if is_wrapper and can_be_typed:
            return f"^{re.escape(old)}={new}"
    return None


def _count_prefix_changes(names_a: Iterable[str], names_b: Iterable[str]) -> Counter[tuple[str, str]]:
    """Count, for each change of an old prefix to a new one, how many of A's names it would turn into one of B's."""
    prefixes_of_rest = defaultdict(list)
    for name in names_b:
        for prefix, rest in _split_at_each_prefix(name):
            prefixes_of_rest[rest].append(prefix)
    votes: Counter[tuple[str, str]] = Counter()
    for name in names_a:
        for old, rest in _split_at_each_prefix(name):
            new_prefixes = prefixes_of_rest.get(rest, [])[:_MAX_PREFIXES_OF_REST]
            votes.update((old, new) for new in new_prefixes)
    return votes


def _split_at_each_prefix(name: str) -> list[tuple[str, str]]:
    """Return the name as a prefix and a rest, for the empty prefix and for each of its first few parts."""
    ends = [match.end() for match in _PREFIX_END.finditer(name)][:_MAX_PREFIX_PARTS]
    return [(name[:end], name[end:]) for end in [0, *ends]]
