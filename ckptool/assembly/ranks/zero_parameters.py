"""Finds the values of each parameter in the flat buffers of a ZeRO save.

Under stages 1 and 2, the parameters of a group lie end to end, and each rank has one partition of that. Under stage 3
each parameter is padded and cut into equal shares, and a rank's shares lie end to end in its flat buffers.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import TypeAlias

from ckptool.assembly.ranks.joined_pieces import make_joined_entry, view_flat_run
from ckptool.assembly.ranks.zero_files import ZeroFiles
from ckptool.errors import CkptoolError, CorruptError
from ckptool.tables.rank_shares import ZeroPartition
from ckptool.tables.table import Entry, Piece
from ckptool.tensors.selection import Shape
from ckptool.tensors.tiling import divide_rounding_up

_SizedBuffer: TypeAlias = tuple[Entry | CkptoolError, int]
"""This is a flat buffer, or the reason why it is lost, with its number of values."""


def join_parameters(files: ZeroFiles) -> dict[str, Entry]:
    """Return the entries of the trained parameters and of the frozen ones."""
    if files.stage == 3:
        return _join_stage_3_parameters(files) | _join_stage_3_frozen(files)
    return _join_parameter_groups(files) | files.model.frozen_fragments


class _FlatValues:
    """Treats some flat buffers as one, by laying them end to end."""

    def __init__(self, buffers: Sequence[_SizedBuffer]) -> None:
        self._buffers = [buffer for buffer, _ in buffers]
        self._starts = list(accumulate((size for _, size in buffers), initial=0))
        self.size = self._starts[-1]

    def iter_pieces(self, offset: int, shape: Shape, run: range) -> Iterator[Piece]:
        """Yield the pieces for a run of a tensor's values, which lie here from `offset` on."""
        while run:
            number = bisect_right(self._starts, offset) - 1
            count = min(len(run), self._starts[number + 1] - offset)
            within = offset - self._starts[number]
            yield from view_flat_run(self._buffers[number], offset=within, shape=shape, run=run[:count])
            offset += count
            run = run[count:]


def _join_parameter_groups(files: ZeroFiles) -> dict[str, Entry]:
    """Return the trained parameters of stage 1 or 2."""
    groups = files.model.parameter_groups
    paddings = [(0,) * len(group) for group in groups]
    if files.partition and files.partition.parameter_paddings is not None:
        paddings = files.partition.parameter_paddings
    buffer_counts = {len(share.flat_buffers) for share in files.partitions if isinstance(share, ZeroPartition)}
    if buffer_counts - {len(groups)} or [len(group) for group in groups] != [len(sizes) for sizes in paddings]:
        raise CorruptError("its model file and its optimizer files have different parameter groups", path=files.path)

    entries = {}
    for number, group in enumerate(groups):
        sizes = [prod(shape) + padding for shape, padding in zip(group.values(), paddings[number], strict=True)]
        values = _concatenate_ranks(files, number, sum(sizes))
        for (name, shape), offset in zip(group.items(), accumulate(sizes, initial=0), strict=False):
            pieces = list(values.iter_pieces(offset, shape, range(prod(shape))))
            entries[name] = make_joined_entry(files.master_dtype, shape, pieces, file=files.model_path)
    return entries


def _concatenate_ranks(files: ZeroFiles, group: int, needed: int) -> _FlatValues:
    """Return the flat buffers of one group in rank order, and raise unless they hold the `needed` values."""
    padded_size = (
        files.partition.padded_sizes[group] if files.partition else divide_rounding_up(needed, files.world_size)
    )
    buffers: list[_SizedBuffer] = []
    for rank, share in enumerate(files.partitions):
        if isinstance(share, CkptoolError):
            buffers.append((share, min(padded_size, max(0, needed - rank * padded_size))))
        else:
            buffers.append((share.flat_buffers[group], prod(share.flat_buffers[group].shape)))
    values = _FlatValues(buffers)
    # DeepSpeed pads a group to a multiple of twice the number of ranks.
    if not needed <= values.size < needed + 2 * files.world_size:
        raise _wrong_size_error(files.path, found=values.size, needed=needed)
    return values


def _join_stage_3_parameters(files: ZeroFiles) -> dict[str, Entry]:
    """Return the trained parameters of stage 3."""
    shapes: dict[str, Shape] = {}
    for group in files.model.parameter_groups:
        shapes |= group
    share_sizes = [_size_of_share(shape, files.world_size) for shape in shapes.values()]
    needed = sum(share_sizes)
    ranks = []
    for share in files.partitions:
        if isinstance(share, CkptoolError):
            ranks.append(_FlatValues([(share, needed)]))
        else:
            ranks.append(_FlatValues([(buffer, prod(buffer.shape)) for buffer in share.flat_buffers]))
        if ranks[-1].size != needed:
            raise _wrong_size_error(files.path, found=ranks[-1].size, needed=needed)

    entries = {}
    for (name, shape), offset in zip(shapes.items(), accumulate(share_sizes, initial=0), strict=False):
        pieces = _join_shares(ranks, offset, shape)
        entries[name] = make_joined_entry(files.master_dtype, shape, pieces, file=files.model_path)
    return entries


def _join_stage_3_frozen(files: ZeroFiles) -> dict[str, Entry]:
    """Return the frozen parameters of stage 3, whose shares are in the ranks' model files."""
    entries = {}
    for name, shape in files.model.frozen_shapes.items():
        size = _size_of_share(shape, files.world_size)
        ranks = []
        dtype = files.model.frozen_fragments[name].dtype if name in files.model.frozen_fragments else "unknown"
        for rank, model in enumerate(files.models):
            fragment = model if isinstance(model, CkptoolError) else model.frozen_fragments.get(name)
            is_misshapen = isinstance(fragment, Entry) and (fragment.dtype, fragment.shape) != (dtype, (size,))
            if fragment is None or is_misshapen:
                fragment = CorruptError(f"the share of rank {rank} is not {size} values of {dtype}", path=files.path)
            ranks.append(_FlatValues([(fragment, size)]))
        entries[name] = make_joined_entry(dtype, shape, _join_shares(ranks, 0, shape), file=files.model_path)
    return entries


def _size_of_share(shape: Shape, world_size: int) -> int:
    return divide_rounding_up(prod(shape), world_size)


def _join_shares(ranks: Sequence[_FlatValues], offset: int, shape: Shape) -> list[Piece]:
    """Return the pieces of a parameter whose share lies at `offset` on each rank. The last shares end in padding."""
    size = _size_of_share(shape, len(ranks))
    all_values = range(prod(shape))
    pieces: list[Piece] = []
    for rank, values in enumerate(ranks):
        pieces += values.iter_pieces(offset, shape, all_values[rank * size : (rank + 1) * size])
    return pieces


def _wrong_size_error(path: str, *, found: int, needed: int) -> CorruptError:
    cause = f"its flat buffers have {found} values where the parameters of its model file need {needed}"
    return CorruptError(cause, path=path, hint="Are the files from one save?")
