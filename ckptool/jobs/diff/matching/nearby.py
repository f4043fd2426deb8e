"""Chooses the tensors that must be sampled where only a few of a large model are selected.

A tensor's layout is judged by its neighbours and by the same tensor of other layers, so some of those are taken too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from ckptool.jobs.diff.matching.names import Pairs
from ckptool.tensors.names import NO_DIGITS, group_by

_NEIGHBOURS_EACH_WAY = 48
_LAYERS_EACH_WAY = 8
_MAX_SHARE_OF_MODEL = 1 / 4
_MAX_CANDIDATES_FOR_NEIGHBOUR = 256
"""A neighbour is not worth sampling more tensors of B than this."""


def choose_nearby(pairs: Pairs, selected: Collection[str]) -> Pairs | None:
    """Return the selected tensors of A and those near them, with all in B that may be their partners.

    `pairs` has those that names give. The result is None if it would be much of the model.
    """
    a, b = pairs.a, pairs.b
    wanted = {name if name in a.tensors else b.partners.get(name, name) for name in selected}
    max_count = _MAX_SHARE_OF_MODEL * len(a.tensors)
    if not wanted or len(wanted) > max_count or not wanted <= a.tensors.keys():
        return None
    names_a = _find_near(list(a.tensors), wanted, _NEIGHBOURS_EACH_WAY)
    for in_each_layer in group_by(a.tensors, lambda name: name.translate(NO_DIGITS)).values():
        names_a |= _find_near(in_each_layer, wanted, _LAYERS_EACH_WAY)
    if len(names_a) > max_count:
        return None

    sizes = {a.tensors[name].size for name in wanted if name not in a.partners}
    size_of_unpaired = {name: b.tensors[name].size for name in (b.list_unpaired() if sizes else ())}
    counts = Counter(size_of_unpaired.values())
    sizes_nearby = {a.tensors[name].size for name in names_a if name not in a.partners}
    sizes |= {size for size in sizes_nearby if counts[size] <= _MAX_CANDIDATES_FOR_NEIGHBOUR}
    names_b = {name for name, size in size_of_unpaired.items() if size in sizes}
    return pairs.keep_only(names_a, names_b | {a.partners[name] for name in names_a if name in a.partners})


def _find_near(names: Sequence[str], wanted: set[str], reach: int) -> set[str]:
    """Return the names that are at most `reach` places from a wanted one."""
    places = [place for place, name in enumerate(names) if name in wanted]
    return {name for place in places for name in names[max(0, place - reach) : place + reach + 1]}
