"""Builds the table of a `.pt2` file of torch.export.save, in any of the layouts that releases of torch have written.

The file is a zip archive with a model's graph, weights and constants. JSON members say which member holds each tensor,
and that member is a bare storage or a torch.save file.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, TypeAlias, TypeVar

import msgspec
from msgspec.structs import replace

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, UnsupportedError
from ckptool.formats.torch.containers import (
    Container,
    compute_member_limit,
    is_big_endian,
    make_storage,
    open_container,
)
from ckptool.formats.torch.listing import CLASSES_KEY, list_problems
from ckptool.formats.torch.pieces import describe_view
from ckptool.formats.torch.signatures import ZIP_MAGIC
from ckptool.formats.torch.storages import Storage, make_unsupported_entry
from ckptool.formats.torch.walk import walk_pickle
from ckptool.formats.unpickling.foreign_pickles import record_globals
from ckptool.patterns import compile_lazily
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.zip_archive import Member, ZipArchive
from ckptool.tables.pickle_globals import PickleGlobals
from ckptool.tables.table import Entry, Table, count_values, forget_unshared_storages
from ckptool.tensors.names import number_duplicate_names
from ckptool.tensors.selection import Shape

_T = TypeVar("_T")
_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
_STRIDED_LAYOUT = 7

_DTYPE_OF_CODE = {
    1: "uint8",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "float16",
    7: "float32",
    8: "float64",
    9: "complex32",
    10: "complex64",
    11: "complex128",
    12: "bool",
    13: "bfloat16",
    28: "uint16",
    29: "float8_e4m3fn",
    30: "float8_e5m2",
    31: "float8_e4m3fnuz",
    32: "float8_e5m2fnuz",
    33: "float8_e8m0fnu",
    34: "uint32",
    35: "uint64",
}
"""The codes are those of `ScalarType` in `torch._export.serde.schema`."""

_SAVED_DICT = compile_lazily(
    r"serialized_(state_dict|constants)\.(pt|json)|data/(weights|constants)/(?P<model>[^/]+)\.pt"
)
"""Up to torch 2.8, the weights are one dict that torch.save wrote, and the constants are another."""
_PAYLOAD_CONFIG = compile_lazily(
    r"(?P<folder>data/(?P<kind>weights|constants)/)(?P<model>[^/]+)_(?P=kind)_config\.json"
)
"""From torch 2.9 on, such a config gives the member of each tensor."""
_COMPILED_CONFIG = compile_lazily(r"data/aotinductor/(?P<model>[^/]+)/weights_config\.json")
"""An AOTInductor package has such a config if its weights were packaged beside its library."""
_OTHER_PICKLE = compile_lazily(
    r"serialized_example_inputs\.pt|data/sample_inputs/.+|data/constants/(custom|opaque)_obj_.+"
)
"""Loading the archive unpickles these members too, though they hold no weights."""
_TENSOR_MEMBER = compile_lazily(r"data/(weights/weight|constants/tensor)_\d+")
_DEFAULT_MODEL = "model"


class _SymInt(msgspec.Struct):
    """A size, a stride or an offset. It has no `as_int` if it is a symbolic expression."""

    as_int: _Count | None = None


class _TensorMeta(msgspec.Struct):
    """A tensor as a view of the bytes of a member."""

    dtype_code: int = msgspec.field(name="dtype")
    sizes: list[_SymInt]
    strides: list[_SymInt]
    storage_offset: _SymInt
    layout: int = _STRIDED_LAYOUT

    @property
    def dtype(self) -> str:
        return _DTYPE_OF_CODE.get(self.dtype_code, f"type{self.dtype_code}")

    @property
    def is_plain_view(self) -> bool:
        """Whether the tensor is strided, and all of its numbers are known."""
        numbers = [*self.sizes, *self.strides, self.storage_offset]
        return self.layout == _STRIDED_LAYOUT and all(number.as_int is not None for number in numbers)


class _Payload(msgspec.Struct):
    """The place where one parameter, buffer or constant is stored."""

    path_name: str
    """The name of a member in the same folder as the config."""
    use_pickle: bool
    """Whether the member is a torch.save file, and not the bare bytes of a storage."""
    tensor_meta: _TensorMeta | None = None
    """None for a constant that is no tensor."""


class _CompiledWeight(msgspec.Struct, array_like=True):
    """A weight of an AOTInductor package, as a view of the storage in a torch.save member."""

    member_name: str
    shape: tuple[_Count, ...]
    strides: tuple[_Count, ...]
    offset: _Count


class _PayloadConfig(msgspec.Struct):
    """A `MODEL_weights_config.json` or `MODEL_constants_config.json`."""

    config: dict[str, _Payload]


def read_table(file: File, archive: ZipArchive, folder: str, found_globals: PickleGlobals) -> Table:
    """Return the parameters, buffers and constants of each model in the archive, whose top folder is `folder`."""
    reader = _MemberReader(archive, folder, found_globals)
    for name, member in reader.members.items():
        if not _TENSOR_MEMBER.fullmatch(name):
            archive.locate(member)  # This fails if damage has renamed a config, which would hide its tensors.
        if _OTHER_PICKLE.fullmatch(name):
            reader.record_globals_of(name)

    tensors_of_model: dict[str, list[tuple[str, Entry]]] = {}
    tensor_count = 0
    for model, tensors in _iter_tensor_groups(archive, reader):
        found = tensors_of_model.setdefault(model, [])
        for name, entry in tensors:
            found.append((name, replace(entry)))  # Several names may have one entry, and each gets its own.
            tensor_count += 1
            limits.require_within(tensor_count, limits.MAX_TENSORS, "tensors or more", file.path)
    if not tensors_of_model:
        raise _make_no_weights_error(file.path, reader)

    named_entries = []
    for model, model_tensors in tensors_of_model.items():
        prefix = f"{model}." if len(tensors_of_model) > 1 else ""
        named_entries += [(prefix + name, entry) for name, entry in model_tensors]
    entries, notes = number_duplicate_names(named_entries)
    if any(_COMPILED_CONFIG.fullmatch(name) for name in reader.members):
        notes.append("it is an AOTInductor package, whose compiler may have changed weights or put some into its code")
    forget_unshared_storages(entries)
    metadata = {
        "container": "pt2",
        "byte_order": "big" if reader.big_endian else "little",
        "models": list(tensors_of_model),
        CLASSES_KEY: sorted(found_globals),
    }
    return Table(
        format="torch",
        entries=entries,
        files=[file],
        read_metadata=metadata.copy,
        problems=reader.problems,
        complete=not reader.problems,
        notes=notes,
        pickle_globals=found_globals,
    )


def _iter_tensor_groups(
    archive: ZipArchive, reader: _MemberReader
) -> Iterator[tuple[str, Iterator[tuple[str, Entry]]]]:
    """Yield the name of a model with its named tensors, for each member that lists weights or constants."""
    exported_models = set()
    tensors: Iterator[tuple[str, Entry]]
    for name, member in reader.members.items():
        if match := _SAVED_DICT.fullmatch(name):
            model = match["model"] if match["model"] else _DEFAULT_MODEL
            leaves = reader.list_saved_tensors(name) if member.size else []
            tensors = ((path.removeprefix("."), entry) for path, entry in leaves)
        elif match := _PAYLOAD_CONFIG.fullmatch(name):
            model = match["model"]
            tensors = _iter_payload_tensors(archive, reader, name, match["folder"])
        else:
            continue
        exported_models.add(model)
        yield model, tensors

    for name, member in reader.members.items():
        match = _COMPILED_CONFIG.fullmatch(name)
        if match and match["model"] not in exported_models:  # A model that is there in both forms is listed once.
            weights = _read_json(archive, member, dict[str, _CompiledWeight])
            yield match["model"], ((key, reader.describe_compiled_weight(weight)) for key, weight in weights.items())


def _iter_payload_tensors(
    archive: ZipArchive, reader: _MemberReader, config_name: str, folder: str
) -> Iterator[tuple[str, Entry]]:
    payloads = _read_json(archive, reader.members[config_name], _PayloadConfig).config
    for name, payload in payloads.items():
        for path, entry in reader.describe_payload(folder, payload):
            yield name + path, entry


def _read_json(archive: ZipArchive, member: Member, schema: type[_T]) -> _T:
    with translate_parser_errors(archive.source.path, member.name, msgspec.MsgspecError):
        return msgspec.json.decode(archive.read(member), type=schema)


def _make_no_weights_error(path: str, reader: _MemberReader) -> UnsupportedError:
    if any(name.startswith("data/aotinductor/") for name in reader.members):
        cause = "this AOTInductor package has no weights to read: they are compiled into its library, or left out"
        return UnsupportedError(cause, path=path, hint="Save the exported program with torch.export.save instead.")
    return UnsupportedError("this .pt2 archive lists no weights in a layout that ckptool knows", path=path)


class _MemberReader:
    """A reader that opens each member of one archive once, so that tensors which share a member share a storage."""

    def __init__(self, archive: ZipArchive, folder: str, found_globals: PickleGlobals) -> None:
        """Read the members below `folder`, the archive's top folder. All other names are relative to it."""
        self.members = {name.removeprefix(folder): member for name, member in archive.members.items()}
        self.big_endian = is_big_endian(archive, archive.members, folder, f"{folder}data/")
        self.problems: list[CkptoolError] = []
        """The damage that may have hidden the names of tensors."""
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

    def describe_payload(self, folder: str, payload: _Payload) -> list[tuple[str, Entry]]:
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

    def describe_compiled_weight(self, weight: _CompiledWeight) -> Entry:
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

    def _describe_raw_tensor(self, name: str, meta: _TensorMeta, shape: Shape) -> Entry:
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
