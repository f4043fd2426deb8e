"""What the file of one rank says about its place in a distributed save.

A format puts one of these records into its table. `assembly/ranks/` joins the ranks from them, and knows no format.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from msgspec import Struct

from ckptool.errors import CkptoolError
from ckptool.tables.table import Entry, RankShare
from ckptool.tensors.selection import Shape


class RefusedShare(RankShare):
    """The file belongs to a distributed save that cannot be joined."""

    error: CkptoolError


class ZeroModel(RankShare):
    """A model file of DeepSpeed's ZeRO lists the parameters, and holds whatever the optimizer does not."""

    step: int | None
    parameter_groups: list[dict[str, Shape]]
    """The trained parameters of each group are in the order in which the flat buffers hold them."""
    module: dict[str, Entry]
    """This is the model's `state_dict()`. Under stage 3 its parameters are empty."""
    buffer_names: list[str]
    frozen_shapes: dict[str, Shape]
    frozen_fragments: dict[str, Entry]
    """Each frozen parameter is whole here, or under stage 3 is this rank's flat share."""
    tied_names: dict[str, str]
    """This maps each further name of a parameter to its first. Only rank 0 records them."""
    omits_frozen: bool
    """Whether it has no list of frozen parameters. Under stages 2 and 3 that means that they were left out."""


class ZeroPartition(RankShare):
    """An optimizer file of DeepSpeed's ZeRO holds one rank's share of the master weights, in flat buffers."""

    stage: int
    step: Hashable
    """This is equal for the ranks of one step, or None. It need not be the step's number."""
    flat_buffers: list[Entry]
    padded_sizes: list[int]
    """These are the sizes of the flat buffers with any padding that was cut off, which are the same on every rank."""
    parameter_paddings: list[Shape] | None
    """This many unused values follow each parameter of each group."""


class Split(NamedTuple):
    """One axis of a device mesh cuts one axis of a tensor into chunks, as `torch.chunk` does."""

    axis: int
    chunk_count: int
    split_factor: int = 1
    """The axis is first cut into this many parts, and a rank gets its chunk of each."""


class MeshLayout(Struct, frozen=True):
    """A tensor is cut by each of `splits` in turn. A shard is known by its chunk's number in each split."""

    mesh_shape: Shape
    splits: tuple[Split, ...]


class ListedLayout(Struct, frozen=True):
    """A tensor is cut into the listed boxes, each a start and a shape. A shard is known by its start."""

    boxes: tuple[tuple[Shape, Shape], ...]


class LocalShards(Struct):
    """This holds what one rank has of one distributed tensor."""

    layout: MeshLayout | ListedLayout | None
    """This is None if the tensor cannot be joined, and `error` then says why."""
    shards: dict[Shape, Entry] = {}
    error: CkptoolError | None = None


class DistributedTensors(RankShare):
    """The file holds tensors that each record how they are spread over the ranks. `world_size` is a lower bound."""

    rank: int | None
    tensors: dict[str, LocalShards]
    inner_names: set[str]
    """The file's table lists the local shards under these names."""
    spans_all_ranks: bool
    """Whether some tensor is spread over every rank. If none is, as in a pipeline, ranks may have their own names."""
