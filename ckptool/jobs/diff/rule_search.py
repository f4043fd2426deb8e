r"""Finds the `rename=` rules that give A's tensors the names of B's, from names and shapes alone.

Two unpaired tensors that end alike and have one shape suggest an *edit*: to replace what comes before their common
ending, as in `^h\.(\d+)\.attn\.=h.\1.attention.`. A prefix, a wrapper and a renamed module are all such edits.

An edit becomes a rule only if it explains its tensors better than any other does. A draw gives no rule, since a wrong
one is worse than none.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import filterfalse, islice, product
from typing import NamedTuple

from ckptool.conventions import (
    INNER_WRAPPERS,
    OLD_PARAMETER_NAMES,
    WRAPPERS,
    is_derived_buffer,
    is_head,
    strip_wrappers,
)
from ckptool.patterns import compile_lazily
from ckptool.tensors.names import NO_DIGITS, group_by
from ckptool.tensors.selection import Shape

_PART = compile_lazily(r"[^./]*[./]|[^./]+")
_NUMBER_PART = compile_lazily(r"[0-9]+[./]")
_LONG_NUMBER = compile_lazily(r"\.[0-9][0-9]")
_KNOWN_WRAPPERS = WRAPPERS | {*INNER_WRAPPERS, "base_model"}

# These bound the search, so that it costs little more than a few passes over the names.
_MAX_UNSAMPLED_NAMES = 5000
_MAX_ENDINGS = 1000
_MAX_PAIRS_OF_ENDING = 200
_MAX_TRIED_EDITS = 48
_MAX_ALTERNATIVES = 16
_MAX_COUNTED_KINDS = 50_000
"""To judge the edit of a single module takes a pass over all the kinds of names. This bounds those passes together."""


class Rule(NamedTuple):
    """A proposed rule, and what it mends."""

    text: str
    cause: str


class _Edit(NamedTuple):
    """A change to the start of names."""

    old: tuple[str, ...]
    """The parts that it replaces, each with its separator. A layer's number that it keeps is `#` and its separator."""
    new: tuple[str, ...]
    kept_numbers: tuple[tuple[int, int], ...]
    """The position of each such number in `old` and in `new`."""

    @property
    def shared_length(self) -> int:
        """How many parts at the start stay as they are."""
        return _count_shared(self.old, self.new)

    @property
    def is_of_wrappers(self) -> bool:
        changed = (*self.old[self.shared_length :], *self.new[self.shared_length :])
        return all(part[:-1] in _KNOWN_WRAPPERS for part in changed)

    @property
    def renames_module(self) -> bool:
        """Whether it puts one name for another, and does not just add or drop parts."""
        return self.shared_length < min(len(self.old), len(self.new)) and not self.is_of_wrappers

    def format_pattern(self, length: int | None = None) -> str:
        """Return the regular expression for `old`, or for so many of its parts."""
        numbers = dict(self.kept_numbers)
        parts = enumerate(self.old[:length])
        return "".join(r"(\d+)" + _escape(part[-1]) if at in numbers else _escape(part) for at, part in parts)

    def format_replacement(self) -> str:
        groups = {at: f"\\{group}" for group, (_, at) in enumerate(self.kept_numbers, 1)}
        parts = enumerate(self.new)
        return "".join(groups[at] + part[-1] if at in groups else _escape_replacement(part) for at, part in parts)

    def describe(self) -> str:
        old, new = "".join(self.old), "".join(self.new)
        if not (old and new):
            return f'{"A" if old else "B"} has the prefix "{old or new}"'
        if self.shared_length == len(self.new):
            return f'A has the wrapper "{old.removeprefix(new)}" inside "{new[:-1]}"'
        if self.shared_length == len(self.old):
            return f'B has the wrapper "{new.removeprefix(old)}" inside "{old[:-1]}"'
        return f'"{old.rstrip("./")}" is called "{new.rstrip("./")}" in B'


class _Suggestion(NamedTuple):
    """Two tensors, and the edit that would pair them."""

    name_a: str
    name_b: str
    edit: _Edit
    rest: str
    """Their common ending, without its digits."""
    likeness: int
    """How many words and layer numbers their names share."""


class RuleSearch:
    """A's names as the rules found so far leave them, beside B's. Both must come in natural order."""

    def __init__(
        self, a: Mapping[str, Shape], b: Mapping[str, Shape], bystanders: Collection[str], ties: Collection[set[str]]
    ) -> None:
        """`bystanders` are names of A that suggest no rule, but must not collide. Each of `ties` is one tensor of B."""
        self.rules: list[Rule] = []
        self.original_names = dict(zip(a, a, strict=True))
        """The name that each tensor of A came with, by its present one."""
        self.contested: list[str] = []
        """Names of A or B that fit one tensor of the other side equally well."""
        self._a = a
        self._b = b
        self._bystanders = bystanders
        self._ties = ties
        self._unpaired_a: dict[str, Shape] = {}
        self._unpaired_b: dict[str, Shape] = {}
        self._has_transposed = False
        self._passes_left = 0

    def run(self) -> None:
        is_sampled = len(self._a) > _MAX_UNSAMPLED_NAMES and self._take_rules_of_sample()
        self._find_unpaired()
        unpaired_count = len(self._unpaired_b)
        if not (self._unpaired_a and unpaired_count) or (is_sampled and unpaired_count > _MAX_UNSAMPLED_NAMES):
            return
        self._passes_left = _MAX_COUNTED_KINDS // len(list(group_layers(self._unpaired_a)))
        before = list(self.rules), self.original_names
        self._apply_known_rules()
        tried: set[tuple[_Edit, int]] = set()
        rule_count = -1
        while rule_count < len(self.rules) and self._unpaired_a and self._unpaired_b:
            rule_count = len(self.rules)
            for edit, suggestions in self._choose_edits().items():
                if len(tried) < _MAX_TRIED_EDITS and self._is_plausible(edit, suggestions):
                    tried.add((edit, len(self.rules)))
                    self._try_edit(edit)
        if len(self._unpaired_b) >= unpaired_count or self._are_unrelated():
            self.rules, self.original_names = before

    def _are_unrelated(self) -> bool:
        """Return whether the rules leave most tensors unpaired and unlike, so that any pair may be by chance."""
        left_a = Counter(shape for name, shape in self._unpaired_a.items() if name not in self._b)
        left_b = Counter(shape for name, shape in self._unpaired_b.items() if name not in self.original_names)
        paired_count = len(self._b) - left_b.total()
        return left_a != left_b and 2 * paired_count < min(left_a.total(), left_b.total())

    def _take_rules_of_sample(self) -> bool:
        """Search among the first ten layers and experts, and return whether what that finds holds for all the names."""
        a, b = ({name: side[name] for name in filterfalse(_LONG_NUMBER.search, side)} for side in (self._a, self._b))
        if not (0 < len(a) <= _MAX_UNSAMPLED_NAMES and b):
            return False
        sample = RuleSearch(a, b, self._bystanders, self._ties)
        sample.run()
        names = list(self._a)
        for rule in sample.rules:
            pattern, _, replacement = rule.text.rpartition("=")
            names = list(map(partial(re.compile(pattern).sub, replacement), names))
        renamed = dict(zip(names, self._a, strict=True))
        in_place = (name for name in filter(self._b.__contains__, self._a) if self._a[name] == self._b[name])
        if len(renamed) < len(names) or any(renamed.get(name) != name for name in in_place):
            return False
        self.rules, self.original_names, self.contested = sample.rules, renamed, sample.contested
        return True

    def _find_unpaired(self) -> None:
        self._unpaired_a = {}
        self._unpaired_b = dict(self._b)
        for name, original in self.original_names.items():
            shape = self._a[original]
            shape_b = self._b.get(name)
            if shape == shape_b:
                del self._unpaired_b[name]
            elif shape_b and is_transposed(shape, shape_b):
                del self._unpaired_b[name]
                self._has_transposed = True
            elif original not in self._bystanders:
                self._unpaired_a[name] = shape

    def _apply_known_rules(self) -> None:
        """Drop the wrappers that may stand anywhere in a name, and respell old parameters, unless B has them too."""
        text_a, text_b = ("\n".join([*names, ""]) for names in (self._unpaired_a, self._b))
        for wrapper in INNER_WRAPPERS:
            part = f".{wrapper}."
            is_only_in_a = part in text_a and part[1:] not in text_b
            if is_only_in_a and any(part in strip_wrappers(name) for name in self._unpaired_a if part in name):
                self._apply(rf"\b{wrapper}\.", "", f'A has the wrapper "{wrapper}." inside its names')
        for old, new in OLD_PARAMETER_NAMES.items():
            if f".{old}\n" in text_a and f".{old}\n" not in text_b:
                self._apply(rf"\.{old}$", f".{new}", f'"{old}" is called "{new}" in B')

    def _choose_edits(self) -> dict[_Edit, list[_Suggestion]]:
        """Return the edits that beat every rival for each of their tensors, those that pair the most first."""
        suggestions = list(_iter_suggestions(self._unpaired_a, self._list_targets()))
        of_edit = group_by(suggestions, lambda suggestion: suggestion.edit)
        votes = {edit: len({(each.rest, self._b[each.name_b]) for each in own}) for edit, own in of_edit.items()}

        scores = {}
        rivals = defaultdict(list)
        for each in suggestions:
            # Where some weights are transposed, the order of the axes shows nothing.
            is_exact = self._has_transposed or self._unpaired_a[each.name_a] == self._b[each.name_b]
            scores[each] = (votes[each.edit], each.likeness, is_exact, each.edit.is_of_wrappers)
            rivals["A", each.name_a].append(each)
            rivals["B", each.name_b].append(each)
        beaten: set[_Edit] = set()
        self.contested = []
        for (side, _), group in rivals.items():
            top_score = max(map(scores.__getitem__, group))
            best = [each for each in group if scores[each] == top_score]
            beaten.update(each.edit for each in group if len(best) > 1 or each is not best[0])
            has_namesake = any(each.name_a in self._b or each.name_b in self.original_names for each in best)
            if len(best) > 1 and not has_namesake and (side == "B" or not self.contested):
                self.contested = [each.name_a if side == "B" else each.name_b for each in best]
        winners = sorted(
            (edit for edit in of_edit if edit not in beaten), key=lambda edit: (not edit.is_of_wrappers, -votes[edit])
        )
        return {edit: of_edit[edit] for edit in winners}

    def _list_targets(self) -> dict[str, Shape]:
        """Return B's unpaired tensors. One that has several names is no rival of itself."""
        later_names = set()
        for tie in self._ties:
            later_names.update(sorted(tie & self._unpaired_b.keys())[1:])
        if not later_names:
            return self._unpaired_b
        return {name: shape for name, shape in self._unpaired_b.items() if name not in later_names}

    def _is_plausible(self, edit: _Edit, suggestions: list[_Suggestion]) -> bool:
        """Return whether more speaks for an edit than shapes that may agree by chance."""
        if not all(each.name_a in self._unpaired_a and each.name_b in self._unpaired_b for each in suggestions):
            return False  # An earlier rule has moved them.
        if edit.is_of_wrappers:
            return True
        modules = {"".join(_split(each.rest)[:-1]) for each in suggestions}
        renumbers = all(any(map(_NUMBER_PART.fullmatch, parts)) for parts in (edit.old, edit.new))
        if len(modules) > 1:
            return not renumbers  # One block of a model looks like the next.
        if renumbers and not (modules == {""} and self._keeps_order(edit)):
            return False
        if not self._passes_left:
            return False
        self._passes_left -= 1
        # One layer proves little: BERT's head for masked words has a layer just like the pooler of its classifier.
        scope = re.compile(edit.format_pattern(edit.shared_length))
        depth = max(len(_NUMBER_PART.findall(name)) for name in suggestions[0][:2])
        tied = {name for tie in self._ties if not tie <= self._unpaired_b.keys() for name in tie}
        kinds_a = _count_kinds(self._unpaired_a, scope, depth)
        targets = self._list_targets()
        own_names = {each.name_b for each in suggestions}
        spare = {name: shape for name, shape in targets.items() if name in tied or is_head(name)}
        needed = {name: shape for name, shape in targets.items() if name not in spare or name in own_names}
        return _count_kinds(needed, scope, depth) <= kinds_a <= _count_kinds(self._unpaired_b, scope, depth)

    def _keeps_order(self, edit: _Edit) -> bool:
        """Return whether an edit gives a layer of a sequence another number, without passing any that is paired."""
        if not edit.shared_length == len(edit.old) - 1 == len(edit.new) - 1:
            return False
        if not all(_NUMBER_PART.fullmatch(parts[-1]) for parts in (edit.old, edit.new)):
            return False
        low, high = sorted(float(parts[-1][:-1]) for parts in (edit.old, edit.new))
        sibling = re.compile(edit.format_pattern(edit.shared_length) + r"(?P<number>[0-9]+)[./]")
        paired = (sibling.match(name) for name in self._b if name not in self._unpaired_b)
        return not any(match and low < float(match["number"]) < high for match in paired)

    def _try_edit(self, edit: _Edit) -> None:
        pattern, replacement = edit.format_pattern(), edit.format_replacement()
        new_names = _substitute(f"^{pattern}", replacement, self.original_names)
        arriving = {old: new for old, new in new_names.items() if new in self._unpaired_b and old in self._unpaired_a}
        shapes = Counter((self._unpaired_a[old], self._b[new]) for old, new in arriving.items())
        if not self._do_shapes_agree(edit, shapes):
            return
        in_place = [name for name in new_names if name in self._b and name not in arriving]
        if not in_place:
            self._apply(f"^{pattern}", replacement, edit.describe(), new_names)
            return
        starts = _find_own_starts(arriving, in_place)  # The rule must pass over the names that are right already.
        if len(starts) == 1 and not edit.kept_numbers:
            further = _split(starts[0])[len(edit.old) :]
            edit = _Edit(edit.old + further, edit.new + further, ())
            end = "" if starts[0].endswith((".", "/")) else "$"
            self._apply(f"^{edit.format_pattern()}{end}", edit.format_replacement(), edit.describe())
        elif starts:
            condition = "|".join(map(_escape, starts))
            self._apply(f"^(?={condition}){pattern}", replacement, f"{edit.describe()}, for some tensors")

    def _do_shapes_agree(self, edit: _Edit, shapes: Counter[tuple[Shape, Shape]]) -> bool:
        """Return whether the pairs of an edit agree, but for those that other causes explain."""
        equal = sum(count for (a, b), count in shapes.items() if a == b)
        agreeing = equal + sum(count for (a, b), count in shapes.items() if is_transposed(a, b))
        resized = sum(count for (a, b), count in shapes.items() if is_resized(a, b))
        unexplained = shapes.total() - agreeing - resized
        if edit.renames_module:
            return agreeing > resized and not unexplained and bool(equal or self._has_transposed)
        return agreeing > 0 and (not unexplained or agreeing >= resized + unexplained)

    def _apply(self, pattern: str, replacement: str, cause: str, new_names: dict[str, str] | None = None) -> None:
        """Add a rule, if it is one to one and can be typed."""
        if new_names is None:
            new_names = _substitute(pattern, replacement, self.original_names)
        renamed = {new_names.get(name, name): original for name, original in self.original_names.items()}
        if len(renamed) == len(self.original_names) and "" not in new_names.values() and replacement.isprintable():
            self.rules.append(Rule(f"{pattern}={replacement}", cause))
            self.original_names = renamed
            self._find_unpaired()


def is_transposed(a: Shape, b: Shape) -> bool:
    """Return whether two shapes differ, and would not if the last two axes of one were swapped."""
    return a != b and len(a) >= 2 and (*a[:-2], a[-1], a[-2]) == b


def is_resized(a: Shape, b: Shape) -> bool:
    """Return whether two shapes differ in the length of just one axis."""
    return len(a) == len(b) and sum(x != y for x, y in zip(a, b, strict=True)) == 1


def group_layers(shapes: Mapping[str, Shape]) -> Iterable[list[str]]:
    """Return the names in groups that have one shape and differ only in their digits."""
    # One call for all the names is many times faster than one for each.
    plain = "\n".join([name.replace("\n", " ") for name in shapes]).translate(NO_DIGITS).split("\n")
    groups = defaultdict(list)
    for key, name in zip(zip(plain, shapes.values(), strict=False), shapes, strict=False):
        groups[key].append(name)
    return groups.values()


def _iter_suggestions(a: Mapping[str, Shape], b: Mapping[str, Shape]) -> Iterator[_Suggestion]:
    """Yield the edits for tensors with one last part and like shapes. The first and last layers stand for all."""
    alike: dict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, shapes in enumerate((a, b)):
        for names in group_layers(shapes):
            shape = shapes[names[0]]
            axes = (*shape[:-2], *sorted(shape[-2:]))
            for name in names if len(names) <= 4 else names[:2] + names[-2:]:
                alike[name.rpartition(".")[2].rpartition("/")[2], axes][side].append(name)
    for names_a, names_b in islice(filter(all, alike.values()), _MAX_ENDINGS):
        for name_a, name_b in _iter_pairs(names_a, names_b, ending_length=1):
            if name_a != name_b:
                yield _suggest(name_a, name_b)


def _iter_pairs(names_a: list[str], names_b: list[str], ending_length: int) -> Iterator[tuple[str, str]]:
    """Yield all pairs or, where they are too many, those of the names that share a longer ending."""
    if len(names_a) * len(names_b) <= _MAX_PAIRS_OF_ENDING:
        yield from product(names_a, names_b)
    elif ending_length < _MAX_ALTERNATIVES:
        groups: dict[tuple[str, ...], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, names in enumerate((names_a, names_b)):
            for name in names:
                groups[_split(name)[-ending_length - 1 :]][side].append(name)
        for group in islice(filter(all, groups.values()), _MAX_PAIRS_OF_ENDING):
            yield from _iter_pairs(*group, ending_length + 1)


def _suggest(name_a: str, name_b: str) -> _Suggestion:
    parts_a, parts_b = _split(name_a), _split(name_b)
    rest_length = _count_shared(parts_a[::-1], parts_b[::-1])
    old, new = list(parts_a[: len(parts_a) - rest_length]), list(parts_b[: len(parts_b) - rest_length])
    rest = "".join(parts_a[len(old) :])
    likeness = sum(not _NUMBER_PART.fullmatch(part) for part in {*parts_a} & {*parts_b})
    likeness += len(_NUMBER_PART.findall(rest))
    kept_numbers = []
    for at_old, at_new in zip(_locate_numbers(old), _locate_numbers(new), strict=False):
        if old[at_old] != new[at_new]:
            break
        old[at_old] = new[at_new] = f"#{old[at_old][-1]}"
        kept_numbers.append((at_old, at_new))
    edit = _Edit(tuple(old), tuple(new), tuple(kept_numbers))
    return _Suggestion(name_a, name_b, edit, rest.translate(NO_DIGITS), likeness + len(kept_numbers))


@lru_cache(maxsize=4096)
def _split(name: str) -> tuple[str, ...]:
    return tuple(_PART.findall(name))


def _count_shared(a: tuple[str, ...], b: tuple[str, ...]) -> int:
    """Return how many parts two names share at their start."""
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _locate_numbers(parts: list[str]) -> list[int]:
    return [at for at, part in enumerate(parts) if _NUMBER_PART.fullmatch(part)]


def _count_kinds(shapes: Mapping[str, Shape], scope: re.Pattern[str], depth: int) -> Counter[tuple[str, int]]:
    """Count the tensors within `scope` and under at most `depth` numbers, by their last part and number of axes."""
    kinds: Counter[tuple[str, int]] = Counter()
    for names in group_layers({name: shapes[name] for name in filter(scope.match, shapes)}):
        name = names[0]
        if len(_NUMBER_PART.findall(name)) <= depth and not is_derived_buffer(name):
            kinds["".join(_split(name)[-1:]), len(shapes[name])] += len(names)
    return kinds


def _find_own_starts(names: Iterable[str], others: Collection[str]) -> list[str]:
    """Return a few starts that cover `names` and none of `others`, or nothing if there are none."""
    text = "\n".join(["", *others])
    starts: tuple[str, ...] = ()
    for name in names:
        if not name.startswith(starts):
            candidates = (name[: part.end()] for part in _PART.finditer(name))
            start = next((start for start in candidates if f"\n{start}" not in text), None)
            if start is None or len(starts) == _MAX_ALTERNATIVES:
                return []
            starts += (start,)
    return list(starts)


def _substitute(pattern: str, replacement: str, names: Iterable[str]) -> dict[str, str]:
    """Return the new name of each name that a rule matches."""
    compiled = re.compile(pattern)
    return {name: compiled.sub(replacement, name) for name in filter(compiled.search, names)}


def _escape(text: str) -> str:
    """Return a regular expression for `text`, without characters that a terminal or a message would alter."""
    return "".join(
        re.escape(character) if character.isprintable() and character not in '`"' else f"\\U{ord(character):08x}"
        for character in text
    )


def _escape_replacement(text: str) -> str:
    """Return `text` as a replacement, which has only octal escapes. A rule is split at its last `=`."""
    return re.sub(r'[\x00-\x1f\x7f-\xa0\\=`"]', lambda match: f"\\{ord(match[0]):03o}", text)
