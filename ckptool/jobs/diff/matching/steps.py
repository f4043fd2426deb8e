"""The steps of matching, in their order: from what names say for certain, by way of values, to what names suggest."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ckptool import notes
from ckptool.jobs.diff.matching.by_module import pair_by_module
from ckptool.jobs.diff.matching.by_number import pair_by_number, predict_partners
from ckptool.jobs.diff.matching.by_value import Evidence, list_distinctive, pair_by_value
from ckptool.jobs.diff.matching.cut_search import find_cuts
from ckptool.jobs.diff.matching.latent_attention import match_latent_attention
from ckptool.jobs.diff.matching.layout_choice import (
    choose_layouts,
    find_odd_layouts,
    list_choices,
    resolve_ambiguous_layouts,
)
from ckptool.jobs.diff.matching.match import Match, Matching
from ckptool.jobs.diff.matching.names import (
    Pairs,
    pair_equal_names,
    pair_equivalent_names,
    pair_llama_cpp_names,
)
from ckptool.jobs.diff.matching.nearby import choose_nearby
from ckptool.jobs.diff.matching.part_order import find_misplaced, find_moved_layers, pair_by_place
from ckptool.jobs.diff.matching.parts import drop_unused_cuts, list_contents, list_parts, replace_by_parts
from ckptool.pipeline.engine import Engine
from ckptool.reader.tensor import Tensor

_MIN_SHARE_OF_RELATED = 1 / 3
"""A and B are taken for one model if this share of their distinctive tensors agree."""
_MIN_CORRELATION_OF_COPY = 0.98
_PAIRS_AT_ONCE = 512


def match_tensors(
    engine: Engine, a: Mapping[str, Tensor], b: Mapping[str, Tensor], selected: Collection[str] = ()
) -> Matching:
    """Return the match of each tensor of A that has one. It depends on the arguments alone, so a job can resume.

    If only the `selected` names of either side are wanted, the matches of others may be left out.
    """
    a, b = _drop_lone_optimizer_state(a, b), _drop_lone_optimizer_state(b, a)
    selected = [name for name in selected if name in a or name in b]
    known = match_latent_attention(a, b)
    if not known.matches:
        return _search(engine, a, b, selected)
    taken = {*known.matches, *(match.name_b for match in known.matches.values())}
    taken |= {part.name for part in (known.parts_a | known.parts_b).values()}
    a, b = ({name: tensor for name, tensor in side.items() if name not in taken} for side in (a, b))
    found = _search(engine, a, b, [name for name in selected if name not in taken])
    return found._replace(
        matches=found.matches | known.matches,
        parts_a=found.parts_a | known.parts_a,
        parts_b=found.parts_b | known.parts_b,
    )


def _drop_lone_optimizer_state(own: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Leave out the optimizer's state if it lies beside a model, and the other side has none.

    Its master weights and moments have the weights' shapes and much of their names, and would take their partners.
    """
    roles = {tensor.role for tensor in own.values()}
    if not roles >= {"optimizer", "weight"} or any(tensor.role == "optimizer" for tensor in other.values()):
        return own
    return {name: tensor for name, tensor in own.items() if tensor.role != "optimizer" or name in other}


def _search(engine: Engine, a: Mapping[str, Tensor], b: Mapping[str, Tensor], selected: Collection[str]) -> Matching:
    pairs = _pair_by_name(a, b)
    if (nearby := choose_nearby(pairs, selected)) and (matching := _match_nearby(engine, nearby, selected)):
        return matching
    cuts_a, cuts_b = find_cuts(engine, pairs)
    parts_a, parts_b = list_parts(a, cuts_a), list_parts(b, cuts_b)
    if parts_a or parts_b:
        pairs = _pair_by_name(replace_by_parts(a, parts_a), replace_by_parts(b, parts_b))
    evidence = Evidence(engine, pairs)
    if pairs.has_unpaired_on_both_sides():
        _pair_by_value_and_place(pairs, evidence)
    if parts_a or parts_b:
        pair_by_place(pairs, parts_a, parts_b)
    pair_equivalent_names(pairs, needs_equal_size=False)

    misplaced = find_misplaced(pairs, parts_a, parts_b) if parts_a or parts_b else {}
    return Matching(
        _make_matches(engine, "ties", pairs, evidence, misplaced),
        {name: error for name, error in evidence.a.errors.items() if name not in pairs.a.partners},
        {name: error for name, error in evidence.b.errors.items() if name not in pairs.b.partners},
        drop_unused_cuts(parts_a, pairs.a.partners),
        drop_unused_cuts(parts_b, pairs.b.partners),
    )


def _match_nearby(engine: Engine, pairs: Pairs, selected: Collection[str]) -> Matching | None:
    """Return the matches of some tensors, or None unless names or values leave no doubt about each selected one."""
    evidence = Evidence(engine, pairs, key="nearby")
    paired_by_name = set(pairs.a.partners)
    candidate_count = min(len(list_distinctive(pairs.a, evidence.a)), len(list_distinctive(pairs.b, evidence.b)))
    pair_by_value(pairs, evidence)
    expected = predict_partners(pairs)
    is_related = _are_related(pairs, evidence, candidate_count + len(paired_by_name), paired_by_name)
    for name in selected:
        name_a = name if name in pairs.a.tensors else pairs.b.partners.get(name)
        if name_a is None or (name_b := pairs.a.partners.get(name_a)) is None:
            return None
        may_be_cut = name_a != name_b and (list_contents(name_a) or list_contents(name_b))
        is_sure = name_a in paired_by_name or (is_related and expected.get(name_a, name_b) == name_b)
        if may_be_cut or not is_sure or not pairs.have_equal_size(name_a, name_b):
            return None
    return Matching(_make_matches(engine, "nearby_ties", pairs, evidence, {}), {}, {}, {}, {})


def _make_matches(
    engine: Engine, key: str, pairs: Pairs, evidence: Evidence, misplaced: dict[str, str]
) -> dict[str, Match]:
    """Give each pair its layout, and say what is odd about that or, for the `misplaced` parts, about their place."""
    choices = list_choices(pairs, evidence)
    resolve_ambiguous_layouts(engine, pairs, choices, key)
    layouts = choose_layouts(choices)
    odd_layouts = find_odd_layouts(choices) | find_moved_layers(pairs) | misplaced
    return {name_a: Match(name_b, layouts.get(name_a), odd_layouts.get(name_a)) for name_a, name_b in pairs.items()}


def _pair_by_name(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> Pairs:
    pairs = Pairs(a, b)
    pair_equal_names(pairs)
    pair_llama_cpp_names(pairs)
    pair_equivalent_names(pairs, needs_equal_size=True)
    return pairs


def _pair_by_value_and_place(pairs: Pairs, evidence: Evidence) -> None:
    """Pair by value what names have left. If A and B prove to be one model, go on by layer numbers and by modules."""
    paired_by_name = set(pairs.a.partners)
    candidate_count = min(len(list_distinctive(pairs.a, evidence.a)), len(list_distinctive(pairs.b, evidence.b)))
    pair_by_value(pairs, evidence)
    paired_by_value = pairs.a.partners.keys() - paired_by_name
    if not _are_related(pairs, evidence, candidate_count + len(paired_by_name), paired_by_name):
        for name_a in paired_by_value:
            if not _is_shared_weight(pairs, evidence, name_a):
                pairs.remove(name_a)
        notes.note("few values of A are found in B, so these do not look like one model in two forms")
        return
    pair_by_number(pairs, paired_by_value)
    pair_count = len(pairs.a.partners)
    doubtful = pair_by_module(pairs, evidence)
    if len(pairs.a.partners) > pair_count and pairs.has_unpaired_on_both_sides():
        pair_by_number(pairs, paired_by_value=())
    doubtful -= pairs.a.partners.keys()
    if doubtful:
        notes.note(
            f'{len(doubtful)} tensors such as "{min(doubtful)}" have lookalikes in B, but the names do not say '
            "which is which"
        )


def _are_related(pairs: Pairs, evidence: Evidence, candidate_count: int, paired_by_name: set[str]) -> bool:
    """Return whether enough of the tensors that could show it agree beyond chance."""
    all_pairs = pairs.items()
    agreeing_count = 0
    for number, (name_a, name_b) in enumerate(all_pairs):
        if agreeing_count >= _MIN_SHARE_OF_RELATED * candidate_count:
            return True
        if number % _PAIRS_AT_ONCE == 0:
            evidence.measure_fits(all_pairs[number : number + _PAIRS_AT_ONCE])
        fits = evidence.list_fits(name_a, name_b)
        if any(fit.is_correlated for fit in fits):
            agreeing_count += 1
        elif name_a in paired_by_name and (not fits or any(fit.is_close for fit in fits)):
            candidate_count -= 1  # This pair says nothing either way.
    return agreeing_count >= _MIN_SHARE_OF_RELATED * candidate_count


def _is_shared_weight(pairs: Pairs, evidence: Evidence, name_a: str) -> bool:
    """Return whether a pair is a copy of learned values. Masks and position tables are alike in unrelated models."""
    name_b = pairs.a.partners[name_a]
    are_weights = pairs.a.tensors[name_a].role == pairs.b.tensors[name_b].role == "weight"
    fits = evidence.list_fits(name_a, name_b)
    return are_weights and any(fit.is_correlated and fit.correlation >= _MIN_CORRELATION_OF_COPY for fit in fits)
