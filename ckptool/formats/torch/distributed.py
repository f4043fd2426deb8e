"""Reads how the DTensors and ShardedTensors in one rank's file are spread over the ranks."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from ckptool import limits
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats.torch.containers import Container
from ckptool.formats.torch.storages import parse_shape
from ckptool.formats.torch.tensors import describe_tensor, get_subclass_attributes
from ckptool.formats.unpickling.pickle_objects import PickledObject, get_attributes, get_kind
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.tables.rank_shares import DistributedTensors, ListedLayout, LocalShards, MeshLayout, Split
from ckptool.tables.table import Entry
from ckptool.tensors.selection import Shape


class _Mesh(NamedTuple):
    """A device mesh, as the rank that saved it saw it."""

    shape: Shape
    coordinate: Shape | None
    """None for a rank that is not in the mesh."""
    rank: int | None
    world_size: int


def read_distributed_tensors(
    container: Container, tensors: dict[str, PickledObject], entries: dict[str, Entry]
) -> DistributedTensors:
    """Return the layouts and local shards of `tensors`, whose entries are among `entries`."""
    reader = _LayoutReader(container)
    local_shards = {name: reader.read_tensor(tensor, entries[name].shape) for name, tensor in tensors.items()}
    inner_names = set()
    for name in entries:
        outer_name, separator, _ = name.partition("._local_tensor")
        if separator and outer_name in tensors:
            inner_names.add(name)
    return DistributedTensors(
        world_size=reader.world_size,
        rank=reader.rank,
        tensors=local_shards,
        inner_names=inner_names,
        spans_all_ranks=reader.largest_group >= reader.world_size,
    )


class _LayoutReader:
    """A reader of one file's distributed tensors, which learns the rank and the world size from them."""

    def __init__(self, container: Container) -> None:
        self.rank: int | None = None
        self.world_size = 1
        self.largest_group = 1
        """The most ranks over which any tensor is spread."""
        self._container = container
        self._meshes: dict[int, _Mesh] = {}
        """The parsed meshes by the `id` of the pickled ones, which many tensors share."""

    def read_tensor(self, tensor: PickledObject, shape: Shape) -> LocalShards:
        """Return this rank's part of a tensor. If its layout makes no sense, only this tensor has an error."""
        try:
            with translate_parser_errors(self._container.path, "layout of a tensor", TypeError, AttributeError):
                if tensor.args[1].name.endswith(".DTensor"):
                    return self._read_dtensor(tensor, shape)
                return self._read_sharded_tensor(tensor, shape)
        except (CorruptError, UnsupportedError) as error:
            return LocalShards(layout=None, error=error)

    def _record_group(self, *, rank: Any, group_size: int, world_size: int) -> None:
        limits.require_within(max(group_size, world_size), limits.MAX_SHARDS, "ranks", self._container.path)
        if type(rank) is int and 0 <= rank < limits.MAX_SHARDS:
            self.rank = rank
        self.largest_group = max(self.largest_group, group_size)
        self.world_size = max(self.world_size, world_size, group_size)

    def _read_dtensor(self, tensor: PickledObject, shape: Shape) -> LocalShards:
        attributes = get_subclass_attributes(tensor)
        spec = get_attributes(attributes["_spec"])
        if id(spec["mesh"]) not in self._meshes:
            self._meshes[id(spec["mesh"])] = _parse_mesh(spec["mesh"])
        mesh = self._meshes[id(spec["mesh"])]
        self._record_group(rank=mesh.rank, group_size=prod(mesh.shape), world_size=mesh.world_size)
        if len(spec["placements"]) != len(mesh.shape):
            raise ValueError("its placements do not fit its mesh")

        splits = {}
        for mesh_axis in _order_mesh_axes(spec):
            if split := self._parse_placement(spec["placements"][mesh_axis], mesh.shape[mesh_axis], len(shape)):
                splits[mesh_axis] = split
        part_count = prod(split.chunk_count * split.split_factor for split in splits.values())
        limits.require_within(part_count, limits.MAX_TENSORS, "shards of one tensor", self._container.path)
        layout = MeshLayout(mesh.shape, tuple(splits.values()))
        if mesh.coordinate is None:
            return LocalShards(layout)
        chunk_numbers = tuple(mesh.coordinate[mesh_axis] for mesh_axis in splits)
        return LocalShards(layout, {chunk_numbers: describe_tensor(self._container, attributes["_local_tensor"])})

    def _parse_placement(self, placement: Any, chunk_count: int, ndim: int) -> Split | None:
        """Return how one axis of the mesh cuts a tensor, or None if it replicates it."""
        kind = get_kind(placement).rpartition(".")[2]
        if kind == "Replicate":
            return None
        if kind not in ("Shard", "_StridedShard"):
            cause = f"it is a DTensor with the placement {kind}, which is not joined"
            hint = "Each rank holds one term of a reduction: save its `full_tensor()`." if "Partial" in kind else None
            raise UnsupportedError(cause, path=self._container.path, hint=hint)
        attributes = get_attributes(placement)
        axis = attributes["dim"]
        split_factor = attributes.get("split_factor", attributes.get("_split_factor")) if kind != "Shard" else 1
        if type(axis) is not int or not -ndim <= axis < ndim or type(split_factor) is not int or split_factor < 1:
            raise ValueError("a placement does not fit its shape")
        return Split(axis % ndim, chunk_count, split_factor)

    def _read_sharded_tensor(self, tensor: PickledObject, shape: Shape) -> LocalShards:
        """Read the state of a ShardedTensor, which starts with its local shards, its metadata and its process group."""
        local_shards, metadata, process_group = tensor.args[3][:3]
        group = get_attributes(process_group)
        group_size, world_size = parse_shape([group["local_world_size"], group["global_world_size"]])
        self._record_group(rank=group["global_rank"], group_size=group_size, world_size=world_size)
        boxes = [_parse_box(box, shape) for box in get_attributes(metadata)["shards_metadata"]]
        shards = {}
        for shard in local_shards:
            attributes = get_attributes(shard)
            start, box_shape = _parse_box(attributes["metadata"], shape)
            if 0 not in box_shape:  # An empty shard may start where another does.
                shards[start] = describe_tensor(self._container, attributes["tensor"])
        return LocalShards(ListedLayout(tuple(sorted(boxes))), shards)


def _parse_box(shard_metadata: Any, tensor_shape: Shape) -> tuple[Shape, Shape]:
    """Return the start and the shape of one shard of a ShardedTensor."""
    attributes = get_attributes(shard_metadata)
    start = parse_shape(attributes["shard_offsets"])
    shape = parse_shape(attributes["shard_sizes"])
    ends_fit = [first + size <= whole for first, size, whole in zip(start, shape, tensor_shape, strict=True)]
    if 0 not in shape and not all(ends_fit):
        raise ValueError("a shard lies outside it")
    return start, shape


def _order_mesh_axes(spec: dict[str, Any]) -> list[int]:
    """Return the axes of the mesh in the order in which they cut the tensor. By default that is from left to right."""
    all_axes = range(len(spec["placements"]))
    if any(get_kind(placement).endswith("._StridedShard") for placement in spec["placements"]):
        return list(all_axes)  # Its split factor already expresses the order.
    ordered: list[int] = []
    for order_of_one_axis in (spec.get("shard_order") or ())[: limits.MAX_RANK]:
        ordered += parse_shape(order_of_one_axis.args[1])
    return list(dict.fromkeys([*ordered, *all_axes]))


def _parse_mesh(mesh: Any) -> _Mesh:
    """Parse a `DeviceMesh` without reading the tensor in which it keeps its ranks."""
    attributes = get_attributes(mesh)
    if "mesh" in attributes:  # Earlier releases of torch keep the ranks in a tensor of the mesh's own shape.
        shape = parse_shape(attributes["mesh"].args[2])
    else:
        shape = _parse_mesh_layout(attributes["_layout"])
    coordinate = None if attributes["_coordinate_on_dim"] is None else parse_shape(attributes["_coordinate_on_dim"])
    if 0 in shape or (coordinate and any(place >= size for place, size in zip(coordinate, shape, strict=True))):
        raise ValueError("its rank lies outside its mesh")

    own_ranks = attributes.get("_flatten_mesh_list", ())
    rank = attributes.get("_rank")
    if rank is None and coordinate is not None and own_ranks:
        position = 0
        for place, size in zip(coordinate, shape, strict=True):
            position = position * size + place
        rank = own_ranks[position]
    highest_rank = max(attributes.get("_flatten_rank_map", own_ranks), default=0)
    if type(highest_rank) is not int:
        raise ValueError("a rank is no number")
    return _Mesh(shape, coordinate, rank, world_size=highest_rank + 1)


def _parse_mesh_layout(layout: Any) -> Shape:
    """Return the shape of a `_MeshLayout`. An axis that was made by flattening others has the sizes of them all."""
    attributes = get_attributes(layout)
    if "axes" in attributes:
        sizes = [get_attributes(axis)["shape"] for axis in attributes["axes"][: limits.MAX_RANK]]
    elif type(attributes["shape"]) is int:
        sizes = [attributes["shape"]]
    else:
        sizes = attributes["shape"][: limits.MAX_RANK]
    return parse_shape([size if type(size) is int else prod(parse_shape(size)) for size in sizes])
