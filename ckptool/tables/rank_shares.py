"""What the file of one rank says about its place in a distributed save.

A format puts one of these records into its table. `assembly/ranks/` joins the ranks from them, and knows no format.
"""

from __future__ import annotations

from collections.abc import Hashable
from itertools import product
from typing import NamedTuple

from msgspec import Struct

from ckptool.errors import CkptoolError, UnsupportedError
from ckptool.tables.table import Entry, RankShare
from ckptool.tensors.selection import Shape


class RefusedShare(RankShare):
    """The share of a file that belongs to a distributed save that cannot be joined."""

    error: CkptoolError


class ZeroModel(RankShare):
    """A model file of DeepSpeed's ZeRO, which lists the parameters, and holds whatever the optimizer does not."""

    step: int | None
    parameter_groups: list[dict[str, Shape]]
    """The trained parameters of each group, in the order in which the flat buffers hold them."""
    module: dict[str, Entry]
    """The model's `state_dict()`. Under stage 3 its parameters are empty."""
    buffer_names: list[str]
    frozen_shapes: dict[str, Shape]
    frozen_fragments: dict[str, Entry]
    """Each frozen parameter whole, or under stage 3 this rank's flat share."""
    tied_names: dict[str, str]
    """The first name of a parameter, by each of its further names. Only rank 0 records them."""
    omits_frozen: bool
    """Whether it has no list of frozen parameters. Under stages 2 and 3 that means that they were left out."""


class ZeroPartition(RankShare):
    """An optimizer file of DeepSpeed's ZeRO, which holds one rank's share of the master weights, in flat buffers."""

    stage: int
    step: Hashable
    """What is equal for the ranks of one step, or None. It need not be the step's number."""
    flat_buffers: list[Entry]
    padded_sizes: list[int]
    """The sizes of the flat buffers with any padding that was cut off, which are the same on every rank."""
    parameter_paddings: list[Shape] | None
    """The number of unused values after each parameter of each group."""
    parameter_names: list[str]
    """The parameters of which this rank has some values, if it names them."""


class MegatronPlace(NamedTuple):
    """The numbers of one of Megatron's ranks."""

    stage: int
    expert: int
    tensor: int


class MegatronRank(RankShare):
    """A file of Megatron's, whose `args` describe all the ranks. Only the name of its folder says which one it is."""

    tensor_size: int
    stage_count: int
    expert_size: int
    layer_count: int | None
    swiglu: bool | None
    is_head_tied: bool
    unjoined: str | None
    """What the save has that keeps its ranks from being joined, if anything."""

    def list_places(self) -> list[MegatronPlace]:
        """Return all the ranks, in the order in which a source has their files."""
        sizes = (self.stage_count, self.expert_size, self.tensor_size)
        return [MegatronPlace(*numbers) for numbers in product(*map(range, sizes))]

    def name_folder(self, place: MegatronPlace) -> str:
        """Return the name of a rank's folder, which has no number for a kind of parallelism that was not used."""
        stage = f"_{place.stage:03}" if self.stage_count > 1 else ""
        expert = f"_{place.expert:03}" if self.expert_size > 1 else ""
        return f"mp_rank_{place.tensor:02}{stage}{expert}"

    def make_refusal(self, path: str) -> UnsupportedError:
        """Return the error for a save that is `unjoined`."""
        cause = f"it is a Megatron save with {self.unjoined}, whose ranks are not joined"
        return UnsupportedError(cause, path=path, hint="Name one rank's folder, or convert it with Megatron's tools.")


class PipelineStage(RankShare):
    """The model file of one stage of a DeepSpeed pipeline, whose weights are in a file for each layer.

    `world_size` is the number of such files: one for each tensor-parallel rank of each stage.
    """

    step: int | None
    tensor_parallel_size: int | None
    data_parallel_size: int
    parameters: dict[str, Shape | None]
    """The trained parameters that it names, as `3.weight` or `tied_modules.KEY.weight`, and any shapes."""
    names_all: bool
    """Whether those are all. The bfloat16 optimizer names only those in the first data-parallel rank's partition."""
    buffer_names: list[str]
    trained: list[Entry]
    """From an optimizer that keeps no names, a tensor for each trained parameter, of the same shape."""
    is_flat: bool
    """Whether each of those is a whole group of parameters, laid end to end."""


class Split(NamedTuple):
    """How one axis of a device mesh cuts one axis of a tensor into chunks, as `torch.chunk` does."""

    axis: int
    chunk_count: int
    split_factor: int = 1
    """The number of parts into which the axis is first cut. A rank gets its chunk of each."""


class MeshLayout(Struct, frozen=True):
    """The layout of a tensor that is cut by each of `splits` in turn. A shard is known by its chunks' numbers."""

    mesh_shape: Shape
    splits: tuple[Split, ...]


class ListedLayout(Struct, frozen=True):
    """The boxes into which a tensor is cut, each a start and a shape. A shard is known by its start."""

    boxes: tuple[tuple[Shape, Shape], ...]


class LocalShards(Struct):
    """What one rank has of one distributed tensor."""

    layout: MeshLayout | ListedLayout | None
    """None if the tensor cannot be joined, and `error` then says why."""
    shards: dict[Shape, Entry] = {}
    error: CkptoolError | None = None


class DistributedTensors(RankShare):
    """A file of tensors that each record how they are spread over the ranks. `world_size` is a lower bound."""

    rank: int | None
    tensors: dict[str, LocalShards]
    inner_names: set[str]
    """The names under which the file's table lists the local shards."""
    spans_all_ranks: bool
    """Whether some tensor is spread over every rank. If none is, as in a pipeline, ranks may have their own names."""
