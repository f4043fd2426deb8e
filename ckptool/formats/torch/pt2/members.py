"""Describe the tensors in the members of a `.pt2` archive, each of which is a storage or a torch.save file."""

from __future__ import annotations

from ckptool.errors import CkptoolError, CorruptError, UnsupportedError
from ckptool.formats.torch.containers import Container, open_container
from ckptool.formats.torch.containers.zip import compute_member_limit, is_big_endian, make_storage
from ckptool.formats.torch.listing import list_problems
from ckptool.formats.torch.pt2.config import CompiledWeight, Payload, TensorMeta
from ckptool.formats.torch.signatures import ZIP_MAGIC
from ckptool.formats.torch.storages import Storage
from ckptool.formats.torch.unsupported import make_unsupported_entry
from ckptool.formats.torch.views import describe_view
from ckptool.formats.torch.walk import walk_pickle
from ckptool.formats.unpickling.foreign_pickles import record_globals
from ckptool.storage.zip_archive import ZipArchive
from ckptool.tables.pickle_globals import PickleGlobals
from ckptool.tables.table import Entry, count_values
from ckptool.tensors.selection import Shape


class MemberReader:
    """This opens each member of one archive once, so that tensors which share a member share a storage."""

    def __init__(self, archive: ZipArchive, folder: str, found_globals: PickleGlobals) -> None:
        """Read the members below `folder`, the archive's top folder. All other names are relative to it."""
        self.members = {name.removeprefix(folder): member for name, member in archive.members.items()}
        self.big_endian = is_big_endian(archive, archive.members, folder, f"{folder}data/")
        self.problems: list[CkptoolError] = []
        """This is the damage that may have hidden the names of tensors."""
        self._archive = archive
        self._path = archive.source.path
        self._found_globals = found_globals
        self._storages: dict[str, Storage] = {}
        self._containers: dict[str, Container] = {}
        self._tensors: dict[str, list[tuple[str, Entry]]] = {}

    def list_saved_tensors(self, name: str) -> list[tuple[str, Entry]]:
        """Return the key paths and entries of the tensors in a torch.save member. A bare tensor has an empty path."""
        if name not in self._tensors:
            container = self._open_container(name)
            walk = walk_pickle(container)
            self.problems += list_problems(container, walk)
            self._tensors[name] = list(walk.iter_leaves())
        return self._tensors[name]

    def describe_payload(self, folder: str, payload: Payload) -> list[tuple[str, Entry]]:
        """Return the key paths and entries of a payload: the tensor itself, and any that a subclass stores."""
        meta = payload.tensor_meta
        name = folder + payload.path_name
        if meta is None:
            if name in self.members:
                self.record_globals_of(name)
            return []
        shape = tuple(0 if size.as_int is None else size.as_int for size in meta.sizes)
        count_values(shape, self._path)
        if not payload.use_pickle:
            return [("", self._describe_raw_tensor(name, meta, shape))]
        try:
            return self.list_saved_tensors(name)
        except CorruptError as error:
            return [("", Entry(meta.dtype, shape, pieces=(), error=error))]

    def describe_compiled_weight(self, weight: CompiledWeight) -> Entry:
        """Return the entry of a weight of an AOTInductor package."""
        name = f"data/weights/{weight.member_name}"
        leaves = self.list_saved_tensors(name)
        if not leaves or leaves[0][0] or len(weight.strides) != len(weight.shape):
            raise CorruptError(f'member "{name}" does not hold the tensor that its config describes', path=self._path)
        saved = leaves[0][1]
        container = self._containers[name]
        if saved.error:
            return saved
        if saved.reads_as or len(container.storages) != 1:
            return make_unsupported_entry(self._path, saved.dtype, weight.shape, cause="it is not a plain tensor")
        [storage] = container.storages.values()
        return describe_view(
            self._path,
            storage,
            storage_key=name,
            dtype=saved.dtype,
            offset=weight.offset,
            shape=weight.shape,
            strides=weight.strides,
            big_endian=container.big_endian,
        )

    def record_globals_of(self, name: str) -> None:
        """Record the globals of a member that is a torch.save file or a bare pickle, unless it has been opened."""
        member = self.members[name]
        if name in self._containers or not member.size:
            return
        try:
            content = self._archive.open(member)
            is_zip = content.read(0, min(content.size, len(ZIP_MAGIC))) == ZIP_MAGIC
            if is_zip or "opaque_obj_" not in name:
                open_container(content, self._found_globals)
            else:
                record_globals(content, self._found_globals, compute_member_limit(self._archive, member))
        except (CorruptError, UnsupportedError):
            # No tensor depends on the member. Whatever it named before it failed has been recorded.
            self._found_globals.needs_full_unpickler = True

    def _open_container(self, name: str) -> Container:
        member = self.members.get(name)
        if member is None:
            raise CorruptError(f'the archive has no member "{name}"', path=self._path)
        container = open_container(self._archive.open(member), self._found_globals)
        for storage in container.storages.values():
            storage.position += member.header_offset  # It counted from the start of the member.
        self._containers[name] = container
        return container

    def _describe_raw_tensor(self, name: str, meta: TensorMeta, shape: Shape) -> Entry:
        path = self._path
        if not meta.is_plain_view:
            cause = "its layout is not strided, or its shape is symbolic"
            return make_unsupported_entry(path, meta.dtype, shape, cause=cause)
        strides = tuple(stride.as_int for stride in meta.strides if stride.as_int is not None)
        if len(strides) != len(shape):
            error = CorruptError("its strides do not fit its shape", path=path)
            return Entry(meta.dtype, shape, pieces=(), error=error)
        member = self.members.get(name)
        if member and not member.size and 0 not in shape:  # torch would load zeros, which were never its values.
            cause = "it was exported as a fake or meta tensor, which has a shape but no values"
            return make_unsupported_entry(path, meta.dtype, shape, cause=cause, nbytes=0)
        if member and name not in self._storages:
            self._storages[name] = make_storage(self._archive, member, defer=True)
        return describe_view(
            path,
            self._storages.get(name),
            storage_key=name,
            dtype=meta.dtype,
            offset=meta.storage_offset.as_int if meta.storage_offset.as_int else 0,
            shape=shape,
            strides=strides,
            big_endian=self.big_endian,
        )
