"""Joins the layers of a DeepSpeed pipeline, each of which is a file, and looks for signs that one is lost.

A tensor is named after its layer's number, as `3.weight`. A gap in the numbers proves nothing, since a function has no
file, and neither has a tied layer with its own `forward_fn`. So the files are held against what the stages trained.
"""

from __future__ import annotations

import os
import posixpath
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import TypeAlias

from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog, Shard
from ckptool.assembly.ranks.megatron_cuts import Cut
from ckptool.assembly.ranks.plain_tensors import (
    RULE_HINT,
    find_cuts,
    join_along,
    join_copies,
    refuse_misfits,
    refuse_unknown_cuts,
)
from ckptool.assembly.ranks.rank_files import (
    make_catalog,
    mixed_saves_error,
    require_one_save,
    settle_copies,
)
from ckptool.discovery.rank_names import LayerName, parse_engine_name
from ckptool.discovery.source import Source
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError, short_path
from ckptool.formats.replicas import MIXED_SAVES_HINT
from ckptool.patterns import compile_lazily
from ckptool.tables.pieces import StridedPiece
from ckptool.tables.rank_shares import PipelineStage, ZeroPartition
from ckptool.tables.table import Entry
from ckptool.tensors.selection import Shape
from ckptool.text import format_count

_TIED_NAME = compile_lazily(r"tied_modules\.[^.]+\.(.+)")
_NUMBERED_NAME = compile_lazily(r"([0-9]{1,5})\..+")
_COMPARED_VALUES = 4
_NEOX_BIASES = ("attention.dense.bias", "mlp.dense_4h_to_h.bias")
"""GPT-NeoX's own converter adds up the ranks' copies of these, where Megatron's takes one."""
_COPY_AGAIN = "Copy the save again, or name one layer's file."

_State: TypeAlias = dict[str, Entry]
"""The tensors of one layer's file, under the layer's own names."""
_Mark: TypeAlias = tuple[Shape | None, Hashable]
"""The shape of a tensor, if that is known, and something that is equal for its copies."""


def join_layers(source: Source, shards: Sequence[Shard]) -> Catalog | None:
    """Return the model that the files of a pipeline hold, or None if the shards are something else."""
    if not source.has_ranks:
        return None
    save = _Save(source.name, shards)
    if save.stages and not save.layers and not source.join:
        cause = "it is the save of a DeepSpeed pipeline, but its layer_*-model_states.pt files are missing"
        raise MissingError(cause, path=source.name, hint="Copy the save again.")
    if not save.layers or (len(save.layers) == 1 and len(shards) == len(*save.layers.values())):
        return None  # The ranks of one layer keep its own names.

    entries, lost = _join_ranks(source, save)
    entries |= {name: replace(entry, role="buffer") for name, entry in entries.items() if save.is_buffer(name)}
    lost |= _find_lost_names(save)
    hidden = list(save.hiding_errors)
    is_accounted_for = save.names_all
    losses = [error for error in lost.values() if not isinstance(error, UnsupportedError)]
    if not (hidden or losses) and any(stage.trained for stage in save.stages):
        absent_count, is_accounted_for = _weigh_against_optimizer(save)
        if absent_count:
            cause = f"a layer's file is missing: {absent_count:,} of the values that its optimizer trains are in none"
            hidden.append(MissingError(cause, path=source.name, hint=_COPY_AGAIN))

    remark = f"joined from the files of {format_count(len(save.layers), 'layer')} of a DeepSpeed pipeline"
    problems = list({id(error): error for error in (*save.errors, *hidden, *losses)}.values())
    catalog = make_catalog(source.name, shards, entries, lost_ranks=problems, notes=[remark])
    return replace(
        settle_copies(catalog, maybe_split=entries),
        lost=lost,
        listing_error=next(iter(hidden), None),
        # No save lists what it does not train.
        untraceable="a frozen layer" if is_accounted_for else "a layer",
    )


class _Save:
    """The files of a pipeline, sorted by kind and checked to be one save."""

    def __init__(self, path: str, shards: Sequence[Shard]) -> None:
        self.path = path
        self.layers: dict[int, dict[int, Shard]] = {}
        """The files of each layer, by tensor-parallel rank."""
        self.errors: list[CkptoolError] = []
        """The error of each file that gave nothing."""
        self.hiding_errors: list[CkptoolError] = []
        """Those of the errors behind which there may be tensors whose names are not known."""
        self._first_layer: tuple[str, LayerName] | None = None
        stage_of_file: dict[str, PipelineStage] = {}
        partitions: list[ZeroPartition] = []
        for shard in shards:
            name = parse_engine_name(os.path.basename(shard.file.path))
            error = shard.error
            if layer := LayerName.parse(shard.file.path):
                self._add_layer(layer, shard)
            elif shard.table and isinstance(shard.table.rank_share, PipelineStage):
                stage_of_file[shard.file.path] = shard.table.rank_share
            elif shard.table and isinstance(shard.table.rank_share, ZeroPartition):
                partitions.append(shard.table.rank_share)
            elif name and name.is_model:
                error = _explain_lost_stage(shard)
                self.hiding_errors.append(error)
            self.errors += [error] if error else []
        self.stages = list(stage_of_file.values())
        if self.layers:
            require_one_save(path, "steps", {file: stage.step for file, stage in stage_of_file.items()})
            require_one_save(path, "numbers of stages", {file: each.world_size for file, each in stage_of_file.items()})
        self.parameters: dict[str, Shape | None] = {name: None for each in partitions for name in each.parameter_names}
        """The trained parameters that any file names."""
        for stage in self.stages:
            self.parameters |= stage.parameters
        has_all_partitions = len(partitions) == sum(stage.data_parallel_size for stage in self.stages)
        self.names_all = bool(self.parameters) and (has_all_partitions or all(each.names_all for each in self.stages))
        self._buffer_names = {name for stage in self.stages for name in stage.buffer_names}
        self._tied_buffer_names = {match[1] for name in self._buffer_names if (match := _TIED_NAME.fullmatch(name))}

    def _add_layer(self, layer: LayerName, shard: Shard) -> None:
        self._first_layer = self._first_layer or (shard.file.path, layer)
        first_path, first = self._first_layer
        if (first.rank is None) != (layer.rank is None):
            files = f"{short_path(first_path)} and {short_path(shard.file.path)}"
            raise mixed_saves_error(self.path, f"its layers are from different saves: {files}")
        self.layers.setdefault(layer.number, {})[layer.rank or 0] = shard
        if shard.error or (shard.table and not shard.table.complete):
            self.hiding_errors += shard.problems[:1]

    def count_ranks(self) -> int:
        """Return the number of tensor-parallel ranks. Each has a stage's file that names the same layers."""
        counts = [max(ranks) + 1 for ranks in self.layers.values()]
        counts += [stage.tensor_parallel_size or 1 for stage in self.stages]
        names = Counter(name for stage in self.stages for name in stage.parameters)
        return max(counts + [count for name, count in names.items() if _NUMBERED_NAME.fullmatch(name)])

    def explain_absent(self, number: int, rank: int) -> CkptoolError:
        """Return the error for a layer's file that gave nothing."""
        shard = self.layers.get(number, {}).get(rank)
        if shard and shard.error:
            return shard.error
        assert self._first_layer is not None
        first_path, first = self._first_layer
        name = LayerName(number, None if first.rank is None else rank)
        path = posixpath.join(os.path.dirname(first_path), str(name))
        return MissingError(f"the file of layer {number} is missing", path=path, hint=_COPY_AGAIN)

    def is_buffer(self, name: str) -> bool:
        return name in self._buffer_names or name.partition(".")[2] in self._tied_buffer_names

    def list_parameters(self, rank: int) -> list[_State]:
        """Return what one rank's file of each layer holds besides buffers."""
        tables = {number: shards[rank].table for number, shards in self.layers.items() if rank in shards}
        return [
            {name: entry for name, entry in table.entries.items() if not self.is_buffer(f"{number}.{name}")}
            for number, table in tables.items()
            if table
        ]


def _explain_lost_stage(shard: Shard) -> CkptoolError:
    if isinstance(shard.error, MissingError) and not shard.file.exists:
        cause = "the file of this stage is missing, and its layers may be too"
        return MissingError(cause, path=shard.file.path, hint="Copy the save again.")
    return shard.error or CorruptError("it is not the file of a stage of this pipeline", path=shard.file.path)


# Tensor parallelism


def _join_ranks(source: Source, save: _Save) -> tuple[dict[str, Entry], dict[str, CkptoolError]]:
    """Return the tensors of all the layers, and the reason for each one that lacks a rank."""
    rank_count = save.count_ranks()
    parts_of_name: dict[str, dict[str, Entry]] = {}
    absences: dict[str, CkptoolError] = {}
    for number, shards in save.layers.items():
        tables = {rank: shard.table for rank, shard in shards.items() if shard.table}
        absent_rank = next((rank for rank in range(rank_count) if rank not in tables), None)
        error = None if absent_rank is None else save.explain_absent(number, absent_rank)
        for rank, table in tables.items():
            for own_name, entry in table.entries.items():
                name = f"{number}.{own_name}"
                storage = None if entry.storage is None else (number, entry.storage)
                parts_of_name.setdefault(name, {})[shards[rank].file.path] = replace(entry, storage=storage)
                if error:
                    absences[name] = error

    shapes = {name: next(iter(parts.values())).shape for name, parts in parts_of_name.items()}
    cuts = find_cuts(source, shapes)
    if rank_count == 1:
        return {name: entry for name, parts in parts_of_name.items() for entry in parts.values()}, {}
    lost = _refuse_unknown_cuts(source.name, parts_of_name, cuts)
    for name, parts in parts_of_name.items():
        if len(parts) < rank_count:
            lost[name] = absences.get(name) or MissingError("a rank's file lacks it", path=source.name, tensor=name)
    entries = {name: _join_parts(name, parts, cuts[name]) for name, parts in parts_of_name.items() if name not in lost}
    return entries, lost


def _refuse_unknown_cuts(
    path: str, parts_of_name: dict[str, dict[str, Entry]], cuts: dict[str, Cut | None]
) -> dict[str, CkptoolError]:
    """Return an error for each tensor that cannot be joined."""
    refused = refuse_unknown_cuts(path, {name: parts_of_name[name] for name, cut in cuts.items() if cut is None})
    hint = "Merge the ranks with GPT-NeoX's own tools, or leave it out with `exclude=`."
    error = UnsupportedError("GPT-NeoX adds up the ranks' values of it, which is not done here", path=path, hint=hint)
    for name in cuts:
        number, _, own_name = name.partition(".")
        if own_name in _NEOX_BIASES and f"{number}.attention.dense.weight" in cuts:
            refused[name] = error
    return refused


def _join_parts(name: str, parts: dict[str, Entry], cut: Cut | None) -> Entry:
    """Return the tensor of which each rank has one of `parts`."""
    if cut is None or cut.axis is None:
        return join_copies(parts, hint=MIXED_SAVES_HINT if cut else RULE_HINT)
    if refused := refuse_misfits(parts, free_axis=None if cut.is_gated else cut.axis):
        return refused
    return join_along(name, list(parts.values()), cut.axis, is_gated=cut.is_gated)


# What the stages have trained


def _find_lost_names(save: _Save) -> dict[str, CkptoolError]:
    """Return the parameters and buffers that the stages name, and whose layers have no file."""
    opened = {number for number, shards in save.layers.items() if any(shard.table for shard in shards.values())}
    lost: dict[str, CkptoolError] = {}
    error_of_layer: dict[int, CkptoolError] = {}
    untied = set()
    for name in (*save.parameters, *(name for stage in save.stages for name in stage.buffer_names)):
        if match := _NUMBERED_NAME.fullmatch(name):
            untied.add(number := int(match[1]))
            if number not in opened:
                lost[name] = error_of_layer.setdefault(number, save.explain_absent(number, 0))

    # A tied layer is named by its key, so its file is one whose number the stages do not name.
    tables = [shard.table for number in opened - untied for shard in save.layers[number].values() if shard.table]
    held = {(name, shape) for table in tables for name, entry in table.entries.items() for shape in (entry.shape, None)}
    error = MissingError("the file of a tied layer is missing", path=save.path, hint=_COPY_AGAIN)
    for name, shape in save.parameters.items():
        if (match := _TIED_NAME.fullmatch(name)) and (match[1], shape) not in held and not save.hiding_errors:
            lost[name] = error
    return lost


def _weigh_against_optimizer(save: _Save) -> tuple[int, bool]:
    """Return how many trained values no file holds, and whether the files hold exactly the trained ones.

    This is for optimizers that keep no names. Files hold more if some parameters are frozen.
    """
    rank_count = save.count_ranks()
    absent_count = 0
    is_exact = True
    for rank in range(rank_count):
        stages, layers = save.stages[rank::rank_count], save.list_parameters(rank)
        trained = [entry for stage in stages for entry in stage.trained]
        held = [entry for layer in layers for entry in layer.values()]
        unheld_count = surplus = _count_values(trained) - _count_values(held)
        if not any(stage.is_flat for stage in stages):  # A frozen tensor then hides only the loss of one of its shape.
            unheld = Counter(entry.shape for entry in trained) - Counter(entry.shape for entry in held)
            unheld_count = sum(map(prod, unheld.elements()))
        tied_count = _count_tied(stages, layers) if unheld_count > 0 and layers else 0
        absent_count += max(0, unheld_count - tied_count)
        is_exact &= surplus == tied_count
    return absent_count, is_exact


def _count_values(entries: Iterable[Entry]) -> int:
    return sum(prod(entry.shape) for entry in entries)


def _count_tied(stages: Sequence[PipelineStage], layers: Sequence[_State]) -> int:
    """Return how many values at most are trained by several stages, and so more often than they are saved.

    The copies of a tied layer get the same gradients, so the optimizers of their stages have some values in common.
    """
    sizes = [_count_values(layer.values()) for layer in layers]
    largest_with_shape: dict[Shape | None, int] = {}
    for place in sorted(range(len(layers)), key=lambda place: (sizes[place], -place)):
        largest_with_shape |= dict.fromkeys([None, *(entry.shape for entry in layers[place].values())], place)
    further_uses: Counter[int] = Counter()
    seen: set[_Mark] = set()
    for stage in stages:
        marks = set(_iter_flat_marks(stage, layers[0]) if stage.is_flat else map(_mark_tensor, stage.trained))
        further_uses.update({largest_with_shape[shape] for shape, _ in marks & seen if shape in largest_with_shape})
        seen |= marks
    # Without a `forward_fn`, each use of a tied layer has a file, and those are alike.
    contents = [tuple(map(_mark_tensor, layer.values())) for layer in layers]
    count = 0
    for place, uses in further_uses.items():
        has_crcs = all(crc is not None for _, crc in contents[place])
        further_files = contents.count(contents[place]) - 1 if has_crcs else 0
        count += max(0, uses - further_files) * sizes[place]
    return count


def _mark_tensor(entry: Entry) -> _Mark:
    return entry.shape, entry.pieces[0].crc_of_values() if entry.pieces else None


def _iter_flat_marks(stage: PipelineStage, first_layer: _State) -> Iterator[_Mark]:
    """Yield a few bytes from where a tied weight would lie in each flat group. Tied layers come first in it."""
    matrices = [entry for entry in first_layer.values() if len(entry.shape) > 1]
    starts = list(accumulate((prod(entry.shape) for entry in matrices[:-1]), initial=0))
    for group in stage.trained:
        piece = group.pieces[0] if group.pieces else None
        if not isinstance(piece, StridedPiece) or group.dtype != "float32" or piece.damage():
            yield None, None  # It may be tied, for all that is known.
            continue
        for start in starts:
            count = min(_COMPARED_VALUES, prod(group.shape) - start)
            data = bytes(piece.source.read(piece.offset_bytes + 4 * start, 4 * count)) if count > 0 else b""
            if data[4:] != data[:-4]:  # Untrained norms and biases are alike without being tied.
                yield None, data
