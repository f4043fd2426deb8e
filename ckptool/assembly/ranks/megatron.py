"""Joins the `mp_rank_*` folders of a Megatron save: its tensor-parallel ranks, pipeline stages and expert ranks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from msgspec.structs import astuple, replace

from ckptool.assembly.catalog import Catalog, Shard
from ckptool.assembly.ranks.plain_tensors import (
    RULE_HINT,
    PlainTensorJoiner,
    find_cuts,
    find_maybe_split,
    join_along,
    join_copies,
    make_broken_piece,
    refuse_misfits,
    refuse_unknown_cuts,
    select_by_rule,
)
from ckptool.assembly.ranks.rank_files import (
    lost_rank_error,
    make_catalog,
    mixed_saves_error,
    refuse_mixed_saves,
    require_one_save,
    require_one_step,
    settle_copies,
)
from ckptool.assembly.roles import guess_role
from ckptool.discovery.source import Source
from ckptool.errors import CkptoolError, CorruptError, MissingError, short_path
from ckptool.formats.replicas import MIXED_SAVES_HINT
from ckptool.patterns import compile_lazily
from ckptool.tables.rank_shares import MegatronPlace, MegatronRank
from ckptool.tables.table import Entry

_MODEL = "model."
_LAYER = compile_lazily(r"(?P<stack>.*?\.layers\.)(?P<number>\d{1,9})(?P<rest>\..*)")
_EXPERT = compile_lazily(r"(\.local_experts\.|\.experts\.linear_fc[12]\.(?:weight|bias))(\d{1,9})(?=\.|$)")
_TIED_HEAD = compile_lazily(r".*\.(output_layer|word_embeddings_for_head)\.weight")

_Holders: TypeAlias = dict[int, dict[str, Entry]]
"""For each tensor-parallel rank, its part of one tensor in each file that has a copy of it."""


class _Rank(NamedTuple):
    """A rank whose file opened."""

    path: str
    place: MegatronPlace
    entries: dict[str, Entry]


def join_megatron(source: Source, shards: Sequence[Shard]) -> Catalog | None:
    """Return the model that the ranks hold together, or None if the shards are not Megatron's ranks."""
    tables = {shard.file.path: shard.table for shard in shards if shard.table}
    shares = {path: table.rank_share for path, table in tables.items() if isinstance(table.rank_share, MegatronRank)}
    if not (source.is_megatron and shares):
        return None
    require_one_save(source.name, "runs", {path: astuple(share) for path, share in shares.items()})
    require_one_step(source.name, shards)
    share = next(iter(shares.values()))
    if share.world_size != len(shards):
        cause = f"its args give {share.world_size} ranks, and {short_path(shards[-1].file.path)} is none of them"
        raise mixed_saves_error(source.name, cause)
    ranks = []
    lost_ranks = {}
    for number, (place, shard) in enumerate(zip(share.list_places(), shards, strict=True)):
        if shard.file.path in shares:
            ranks.append(_Rank(shard.file.path, place, tables[shard.file.path].entries))
        else:
            lost_ranks[place] = lost_rank_error(shard, number)
    if share.unjoined:
        raise next(iter(lost_ranks.values()), share.make_refusal(source.name))

    holders = _gather_parts(source.name, share, ranks)
    other_tables = {rank.path: _select(rank.entries, in_model=False) for rank in ranks}
    # Only under tensor parallelism alone does a name outside the model mean the same on every rank.
    joins_others = bool(source.join) and share.world_size == share.tensor_size
    other_names = other_tables[ranks[0].path] if joins_others else {}
    other_rules = tuple(rule for rule in source.join if select_by_rule(rule, other_names))
    model_rules = tuple(rule for rule in source.join if rule not in other_rules or select_by_rule(rule, holders))

    joiner = _ModelJoiner(replace(source, join=model_rules), share, lost_ranks)
    entries = joiner.join(holders)
    note = f"joined from {len(shards)} ranks"
    if joins_others:
        lost_rank = next(iter(lost_ranks.values()), None)
        others = PlainTensorJoiner(replace(source, join=other_rules), other_tables, lost_rank)
        entries |= others.join()
        joiner.lost |= others.lost
    elif any(other_tables.values()):
        note += ", without the optimizer and random state that each keeps for itself"

    catalog = make_catalog(source.name, shards, entries, lost_ranks=list(lost_ranks.values()), notes=[note])
    catalog = refuse_mixed_saves(settle_copies(catalog, maybe_split=find_maybe_split(entries, joiner.cut_names)))
    # The tensor-parallel ranks of one stage and one set of experts have the same names.
    listed = {rank.place._replace(tensor=0) for rank in ranks if tables[rank.path].complete}
    is_listed = len(listed) == share.stage_count * share.expert_size
    return replace(catalog, lost=joiner.lost, listing_error=None if is_listed else next(iter(catalog.problems), None))


def _select(entries: dict[str, Entry], *, in_model: bool) -> dict[str, Entry]:
    return {name: entry for name, entry in entries.items() if name.startswith(_MODEL) == in_model}


# The names in the whole model


def _gather_parts(path: str, share: MegatronRank, ranks: Sequence[_Rank]) -> dict[str, _Holders]:
    """Return the holders of each tensor of the model, under a name with the global numbers of its layer and expert."""
    shifts = _find_layer_shifts(path, share, ranks)
    experts = (_EXPERT.search(name) for rank in ranks for name in _select(rank.entries, in_model=True))
    experts_per_rank = max((int(expert[2]) + 1 for expert in experts if expert), default=0)
    holders: dict[str, _Holders] = defaultdict(lambda: defaultdict(dict))
    for rank in ranks:
        for name, entry in _select(rank.entries, in_model=True).items():
            if layer := _LAYER.fullmatch(name):
                if rank.place.stage not in shifts:
                    continue
                number = int(layer["number"]) + shifts[rank.place.stage][layer["stack"]]
                name = f"{layer['stack']}{number}{layer['rest']}"
            if rank.place.expert and (expert := _EXPERT.search(name)):
                number = int(expert[2]) + rank.place.expert * experts_per_rank
                name = f"{name[: expert.start(2)]}{number}{name[expert.end(2) :]}"
            holders[name][rank.place.tensor][rank.path] = entry
    if share.stage_count > 1:
        _merge_tied_head(share, holders)
    return dict(holders)


def _find_layer_shifts(path: str, share: MegatronRank, ranks: Sequence[_Rank]) -> dict[int, dict[str, int]]:
    """Return what each stage adds to the numbers in each stack of layers. Those after a lost stage are left out.

    Counting the layers of the earlier stages serves for all the settings that make stages uneven.
    """
    numbers: dict[int, dict[str, set[int]]] = {rank.place.stage: defaultdict(set) for rank in ranks}
    for rank in ranks:
        for name in _select(rank.entries, in_model=True):
            if layer := _LAYER.fullmatch(name):
                numbers[rank.place.stage][layer["stack"]].add(int(layer["number"]))
    shifts: dict[int, dict[str, int]] = {}
    counts: Counter[str] = Counter()
    for stage in range(share.stage_count):
        if stage not in numbers:
            return shifts
        shifts[stage] = {}
        for stack, own in numbers[stage].items():
            # Some converters write the global numbers.
            shifts[stage][stack] = 0 if min(own) == counts[stack] else counts[stack]
            counts[stack] = max(own) + shifts[stage][stack] + 1
    if share.stage_count > 1 and share.layer_count and share.layer_count not in counts.values():
        found = max(counts.values(), default=0)
        raise CorruptError(
            f'its stages hold {found} layers, but its "args.num_layers" is {share.layer_count}', path=path
        )
    return shifts


def _merge_tied_head(share: MegatronRank, holders: dict[str, _Holders]) -> None:
    """Make the last stage's tied head a copy of the embedding, since a model without stages has no such tensor."""
    embeddings = [name for name in holders if name.endswith(".word_embeddings.weight")]
    for name in [name for name in holders if _TIED_HEAD.fullmatch(name)] if len(embeddings) == 1 else ():
        embedding = holders[embeddings[0]]
        is_tied = share.is_head_tied or "for_head" in name
        if is_tied and _get_first(holders[name]).shape == _get_first(embedding).shape:
            for tensor_rank, copies in holders.pop(name).items():
                embedding[tensor_rank] |= copies


def _list_entries(holders: _Holders) -> dict[str, Entry]:
    return {path: entry for copies in holders.values() for path, entry in copies.items()}


def _get_first(holders: _Holders) -> Entry:
    return next(iter(next(iter(holders.values())).values()))


# The values


class _ModelJoiner:
    """A joiner of the parts and the copies that the ranks have of each tensor."""

    def __init__(self, source: Source, share: MegatronRank, lost_ranks: dict[MegatronPlace, CkptoolError]) -> None:
        self.lost: dict[str, CkptoolError] = {}
        """The tensors whose shapes are not known, since their cuts are not."""
        self.cut_names: list[str] = []
        self._source = source
        self._share = share
        self._lost_ranks = lost_ranks
        self._place_of_file = dict(zip(source.shards, share.list_places(), strict=True))

    def join(self, holders: dict[str, _Holders]) -> dict[str, Entry]:
        """Return the entries of all the tensors that can be joined."""
        shapes = {name: _get_first(held).shape for name, held in holders.items()}
        cuts = find_cuts(self._source, shapes, swiglu=self._share.swiglu)
        unknown = [name for name, cut in cuts.items() if cut is None and guess_role(name) == "weight"]
        self._refuse_unknown_cuts({name: holders[name] for name in unknown})
        entries = {}
        for name, cut in cuts.items():
            if name in self.lost:
                continue
            if cut is None or cut.axis is None or self._share.tensor_size == 1:
                entries[name] = join_copies(_list_entries(holders[name]), hint=MIXED_SAVES_HINT if cut else RULE_HINT)
            else:
                self.cut_names.append(name)
                entries[name] = self._join_cut(name, holders[name], cut.axis, is_gated=cut.is_gated)
        return entries

    def _refuse_unknown_cuts(self, unknown: dict[str, _Holders]) -> None:
        """Give up on the tensors with no known cut, unless all the ranks show them to be copies."""
        held = {name: _list_entries(holders) for name, holders in unknown.items()}
        self.lost |= refuse_unknown_cuts(self._source.name, held)
        for name, holders in unknown.items():
            if len(holders) < self._share.tensor_size:
                self.lost[name] = self._explain_absence(holders, min(set(range(len(holders) + 1)) - set(holders)))

    def _join_cut(self, name: str, holders: _Holders, axis: int, *, is_gated: bool) -> Entry:
        free_axis = axis if self._source.join and not is_gated else None
        if refused := refuse_misfits(_list_entries(holders), free_axis=free_axis):
            return refused
        first = _get_first(holders)
        parts = []
        for tensor_rank in range(self._share.tensor_size):
            if tensor_rank in holders:
                parts.append(join_copies(holders[tensor_rank], hint=MIXED_SAVES_HINT))
            else:  # Megatron's parts are all of one size.
                piece = make_broken_piece(
                    self._explain_absence(holders, tensor_rank), (0,) * len(first.shape), first.shape
                )
                parts.append(replace(first, pieces=[piece], storage=None))
        return join_along(name, parts, axis, is_gated=is_gated)

    def _explain_absence(self, holders: _Holders, tensor_rank: int) -> CkptoolError:
        """Return why one tensor-parallel rank has no part of a tensor that others have."""
        place = self._place_of_file[next(iter(_list_entries(holders)))]._replace(tensor=tensor_rank)
        if place in self._lost_ranks:
            return self._lost_ranks[place]
        path = next(path for path, other in self._place_of_file.items() if other == place)
        return MissingError("it is missing from this rank's file", path=path)
