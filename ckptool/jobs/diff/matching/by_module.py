"""Pairs what values cannot, by its place in the model: untrained norms and biases, tied weights, damaged tensors.

The pairs that are known show which module of A is which module of B.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ckptool.jobs.diff.matching.by_value import Evidence
from ckptool.jobs.diff.matching.names import PARAMETER_KINDS, Pairs, Side, Tokens, find_mutual_best, measure_similarity
from ckptool.jobs.diff.matching.samples import drop_unit_axes
from ckptool.tensors.names import group_by

_MAX_COMBINATIONS = 10_000
"""Where more groups than this could pair, the names say too little to choose."""
_MAX_PAIRS_TO_JUDGE_BY = 5


class _Module(NamedTuple):
    """The unpaired tensors of one module, which starts the names of A in one way and those of B in another."""

    names_a: list[str]
    names_b: list[str]
    prefix_a: Tokens = ()
    prefix_b: Tokens = ()


class _Group(NamedTuple):
    """Tensors of one size whose names differ only in numbers, in the order of those."""

    names: tuple[str, ...]
    template: Tokens
    """The template of what follows the module's prefix."""


class _Score(NamedTuple):
    """What speaks for pairing two groups, the weightiest first."""

    values_agree: bool
    similarity: float


def pair_by_module(pairs: Pairs, evidence: Evidence) -> set[str]:
    """Pair the rest of each module, and return the tensors of A that are left although B has the same values."""
    if not pairs.has_unpaired_on_both_sides():
        return set()
    matcher = _ModuleMatcher(pairs, evidence)
    for module in _find_modules(pairs):
        matcher.pair_within(module)
    return {name for name in matcher.with_equal_candidate if name not in pairs.a.partners}


def _find_modules(pairs: Pairs) -> list[_Module]:
    """Return the modules, the smallest first and the whole model last.

    Two prefixes are one module if exactly the same pairs lie under both.
    """
    prefixes_a = _find_prefixes(pairs.a, list(pairs.a.partners))
    prefixes_b = _find_prefixes(pairs.b, list(pairs.a.partners.values()))
    unpaired_a = _group_unpaired_by_prefix(pairs.a)
    unpaired_b = _group_unpaired_by_prefix(pairs.b)
    modules = []
    for members in sorted(prefixes_a, key=len):
        if members in prefixes_b and len(members) < len(pairs.a.partners):
            prefix_a = prefixes_a[members]
            prefix_b = prefixes_b[members]
            if prefix_a in unpaired_a or prefix_b in unpaired_b:
                modules.append(_Module(unpaired_a.get(prefix_a, []), unpaired_b.get(prefix_b, []), prefix_a, prefix_b))
    return [*modules, _Module(pairs.a.list_unpaired(), pairs.b.list_unpaired())]


def _find_prefixes(side: Side, paired_names: list[str]) -> dict[tuple[int, ...], Tokens]:
    """Return the shortest prefix for each set of pairs that has one. A pair is its position in `paired_names`."""
    members_of_prefix = defaultdict(list)
    for position, name in enumerate(paired_names):
        for prefix in _iter_prefixes(side, name):
            members_of_prefix[prefix].append(position)
    prefixes: dict[tuple[int, ...], Tokens] = {}
    for prefix, members in members_of_prefix.items():
        prefixes.setdefault(tuple(members), prefix)
    return prefixes


def _group_unpaired_by_prefix(side: Side) -> dict[Tokens, list[str]]:
    names_of_prefix = defaultdict(list)
    for name in side.list_unpaired():
        for prefix in _iter_prefixes(side, name):
            names_of_prefix[prefix].append(name)
    return names_of_prefix


def _iter_prefixes(side: Side, name: str) -> Iterator[Tokens]:
    """Yield the starts of a name, the shortest first. None ends just before a number, which is part of its word."""
    tokens = side.names[name].tokens
    for length in range(1, len(tokens)):
        if isinstance(tokens[length - 1], int) or not isinstance(tokens[length], int):
            yield tokens[:length]


class _ModuleMatcher:
    """Pairs the tensors of one module after another, from the smallest to the whole model."""

    def __init__(self, pairs: Pairs, evidence: Evidence) -> None:
        self._pairs = pairs
        self._evidence = evidence
        self._expected_a = _find_expected_to_pair(pairs.a)
        self._expected_b = _find_expected_to_pair(pairs.b)
        self._passed_over_a: set[str] = set()
        self._passed_over_b: set[str] = set()
        """The tensors of each side that have found no partner in a smaller module."""
        self.with_equal_candidate: set[str] = set()

    def pair_within(self, module: _Module) -> None:
        """Pair the tensors of a module that are still unpaired."""
        groups_b = _group_unpaired(self._pairs.b, module.names_b, module.prefix_b)
        for key, candidates_a in _group_unpaired(self._pairs.a, module.names_a, module.prefix_a).items():
            candidates_b = groups_b.get(key, [])
            if len(candidates_a) * len(candidates_b) <= _MAX_COMBINATIONS:
                self._pair_groups(candidates_a, candidates_b, is_whole_model=not module.prefix_a)
        self._passed_over_a.update(module.names_a)
        self._passed_over_b.update(module.names_b)

    def _pair_groups(self, candidates_a: list[_Group], candidates_b: list[_Group], *, is_whole_model: bool) -> None:
        scores = {}
        for a in candidates_a:
            for b in candidates_b:
                if self._may_pair(a, b):
                    scores[a, b] = _Score(self._do_values_agree(a, b), measure_similarity(a.template, b.template))
        while accepted := [pair for pair in find_mutual_best(scores) if self._is_sure(*pair, scores, is_whole_model)]:
            for a, b in accepted:
                for name_a, name_b in zip(a.names, b.names, strict=True):
                    self._pairs.add(name_a, name_b)
                scores = {pair: score for pair, score in scores.items() if pair[0] is not a and pair[1] is not b}
        if is_whole_model:
            for (a, _), score in scores.items():
                if score.values_agree:
                    self.with_equal_candidate.update(a.names)

    def _may_pair(self, a: _Group, b: _Group) -> bool:
        """Return False for a weight and a bias, or for tensors that are known to lie in different modules."""
        kinds = {self._pairs.a.names[a.names[0]].last_word, self._pairs.b.names[b.names[0]].last_word}
        if len(kinds.intersection(PARAMETER_KINDS)) > 1:
            return False
        return not (self._passed_over_a.issuperset(a.names) and self._passed_over_b.issuperset(b.names))

    def _do_values_agree(self, a: _Group, b: _Group) -> bool:
        """Return whether at least half of the first few pairs agree, so that one damaged tensor does not decide."""
        verdicts = []
        for name_a, name_b in zip(a.names[:_MAX_PAIRS_TO_JUDGE_BY], b.names, strict=False):
            verdicts.append(any(fit.is_close or fit.is_correlated for fit in self._evidence.list_fits(name_a, name_b)))
        return 2 * sum(verdicts) >= len(verdicts)

    def _is_sure(self, a: _Group, b: _Group, scores: dict[tuple[_Group, _Group], _Score], is_whole_model: bool) -> bool:
        """Return whether two groups that suit each other best are more than the only ones left."""
        score = scores[a, b]
        if len(a.names) != len(b.names):
            return False
        if is_whole_model and len(a.names) > 1 and not (score.similarity or self._are_numbered_alike(a, b)):
            return False  # Nothing says that the numbers on both sides run in the same order.
        if score.values_agree:
            return True
        if not self._have_related_shapes(a.names[0], b.names[0]):
            return False
        if self._pairs.a.tensors[a.names[0]].role == self._pairs.b.tensors[b.names[0]].role == "buffer":
            return score.similarity > 0  # A graph has many constants of one shape, whose names say nothing.
        is_expected = self._expected_a.issuperset(a.names) and self._expected_b.issuperset(b.names)
        return not is_whole_model or is_expected or score.similarity == 1 or self._is_one_blank(a.names[0], b.names[0])

    def _are_numbered_alike(self, a: _Group, b: _Group) -> bool:
        """Return whether two groups have the same layer numbers, in a model where most pairs do."""
        pairs = self._pairs.items()
        agreeing_count = sum(1 for pair in pairs if self._have_same_layer_number(*pair))
        is_usual = 2 * agreeing_count > len(pairs)
        return is_usual and all(map(self._have_same_layer_number, a.names, b.names))

    def _have_same_layer_number(self, name_a: str, name_b: str) -> bool:
        return self._pairs.a.names[name_a].numbers[:1] == self._pairs.b.names[name_b].numbers[:1]

    def _have_related_shapes(self, name_a: str, name_b: str) -> bool:
        shape_a = drop_unit_axes(self._pairs.a.tensors[name_a].shape)
        shape_b = drop_unit_axes(self._pairs.b.tensors[name_b].shape)
        return sorted(shape_a) == sorted(shape_b) or len(shape_a) != len(shape_b)

    def _is_one_blank(self, name_a: str, name_b: str) -> bool:
        """Return whether one of two tensors is all zero or NaN, which a trained weight is only by damage."""
        samples_a, samples_b = self._evidence.a, self._evidence.b
        if name_a not in samples_a or name_b not in samples_b:
            return False
        if self._pairs.a.tensors[name_a].ndim < 2 and name_a not in self._expected_a:
            return False  # The bias of a new head is all zero too.
        return samples_a.is_blank(name_a) != samples_b.is_blank(name_b)


def _group_unpaired(side: Side, names: list[str], prefix: Tokens) -> dict[tuple[int, bool], list[_Group]]:
    """Return the groups by what a partner must share: the size, and whether they are optimizer state."""
    unpaired = [name for name in names if name not in side.partners]
    groups = {}
    for key, alike in group_by(unpaired, lambda name: _describe_tensor(side, name)).items():
        alike.sort(key=lambda name: side.names[name].numbers)
        by_template = group_by(alike, lambda name: side.names[name].template[len(prefix) :])
        groups[key] = [_Group(tuple(members), template) for template, members in by_template.items()]
    return groups


def _describe_tensor(side: Side, name: str) -> tuple[int, bool]:
    tensor = side.tensors[name]
    return tensor.size, tensor.role == "optimizer"


def _find_expected_to_pair(side: Side) -> set[str]:
    """Return the unpaired tensors that should have a partner, since others of their template or module have one.

    Where the names show no structure at all, that is every one.
    """
    paired = [side.names[name] for name in side.partners]
    templates = {name.template for name in paired}
    modules = {name.tokens[:-1] for name in paired} - {()}
    has_structure = len(templates) < len(paired) or any(name.last_word in PARAMETER_KINDS for name in paired)
    expected = set()
    for name in side.list_unpaired():
        parsed = side.names[name]
        if not has_structure or parsed.template in templates or parsed.tokens[:-1] in modules:
            expected.add(name)
    return expected
