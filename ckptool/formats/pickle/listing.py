"""Builds the table of a plain pickle: one that has no container of torch's around it.

joblib's arrays and torch's storages are given the form that they have in a torch.save file, so that the same walk
finds and names them.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from msgspec.structs import replace

from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats.npy_header import NPY_MAGIC, read_header
from ckptool.formats.pickle.signatures import PICKLE_START, PICKLE_START_BYTES, find_codec
from ckptool.formats.torch.containers import Container, LegacyContainer
from ckptool.formats.torch.listing import (
    assign_roles,
    get_stem,
    list_problems,
    name_entries,
    read_metadata,
    read_metadata_under,
)
from ckptool.formats.torch.storages import Storage, StorageId, parse_shape
from ckptool.formats.torch.tensors import FROM_BUFFER, SCALAR_KINDS, get_object_items, holds_objects, parse_numpy_dtype
from ckptool.formats.torch.walk import walk_pickle
from ckptool.formats.unpickling.actions import LOAD_FROM_BYTES
from ckptool.formats.unpickling.foreign_pickles import record_globals
from ckptool.formats.unpickling.pickle_objects import (
    PERSISTENT_ID,
    Blob,
    PickledObject,
    get_attributes,
    get_kind,
    get_literal,
    get_named_items,
    open_literal,
)
from ckptool.formats.unpickling.unpickler import Unpickler, compute_pickle_limit
from ckptool.storage.archives.signatures import HEAD_BYTES
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import ByteSource, ConcatenatedSource, SubSource
from ckptool.tables.pickle_globals import PickleGlobals, list_dangerous_globals, recording_globals
from ckptool.tables.pieces import StridedPiece
from ckptool.tables.table import Entry, Table, count_values, forget_unshared_storages

_JOBLIB_WRAPPERS = frozenset(
    {"joblib.numpy_pickle.NumpyArrayWrapper", "sklearn.externals.joblib.numpy_pickle.NumpyArrayWrapper"}
)
_MAX_STORAGE_PICKLE_BYTES = 4096
"""The five pickles before the values of one storage take about 250 bytes."""

_NAME_TABLE_KEY = "StructuredToParameterName@@"
"""Every state dict that Paddle saves has this key."""
_SPLIT_TENSORS_KEY = "UnpackBigParamInfor@@"
"""Under protocols 2 and 3, Paddle splits a tensor of over 1 GiB into flat slices, and lists them under this key."""


def read_table(file: File) -> Table:
    """Return the table of a plain pickle. Its tensors are named as those of a torch.save file are."""
    codec = find_codec(file.read_available(0, HEAD_BYTES))
    with recording_globals() as found_globals:
        container = _open_compressed(file, codec, found_globals) if codec else PlainContainer(file, found_globals)
        walk = walk_pickle(container)
    entries, notes = name_entries(walk, get_stem(file))
    _restore_paddle_tensors(container, entries)
    forget_unshared_storages(entries)
    assign_roles(container.root, entries)
    problems = list_problems(container, walk)
    if not entries and not problems:
        notes.append("this pickle holds no arrays. `info` shows its other values.")
    facts: dict[str, Any] = {"container": container.kind}
    if codec:
        facts["compression"] = "bz2" if codec == "bzip2" else codec  # This is joblib's name for it.
    return Table(
        format="pickle",
        entries=entries,
        files=[file],
        read_metadata=partial(read_metadata, container, get_stem(file), facts),
        problems=problems,
        complete=not problems,
        notes=container.notes + notes,
        is_lone_array="" in walk.paths,
        pickle_globals=found_globals,
        read_metadata_under=partial(read_metadata_under, container, get_stem(file)),
    )


def _open_compressed(file: File, codec: str, found_globals: PickleGlobals) -> PlainContainer:
    """Read the pickles in a compressed file. Damage to the compression explains any that they seem to have."""
    from ckptool.storage.archives.decompression import open_content, read_to_end

    content = open_content(file, codec)
    read_to_end(content)
    try:
        container = PlainContainer(content, found_globals)
    except CorruptError as error:
        raise content.damage or error from None
    container.damage = content.damage or container.damage
    return container


class PlainContainer(Container):
    """A file of one pickle, or of several that repeated calls of `pickle.dump` have left in a row."""

    kind = "plain"
    unpickler: _PlainUnpickler

    def __init__(self, content: ByteSource, found_globals: PickleGlobals) -> None:
        super().__init__(content)
        self.notes: list[str] = []
        found_globals.needs_full_unpickler = True  # `torch.load` refuses a pickle that torch.save did not write.
        is_npy = content.read_available(0, len(NPY_MAGIC)) == NPY_MAGIC
        self._content = _skip_to(content, read_header(content).data_offset) if is_npy else content
        self.unpickler = _PlainUnpickler(self._content, found_globals, compute_pickle_limit(content.packed_bytes))
        self.storages = self.unpickler.storages
        try:
            pickles = self._load_pickles()
        finally:
            if self.unpickler.has_joblib_arrays:
                self._record_dangers_without_joblib(found_globals)

        if is_npy:
            self.kind = "npy"
            pickles[0] = _unwrap_lone_object(pickles[0])
        elif self.unpickler.has_joblib_arrays:
            self.kind = "joblib"
        self.root = pickles[0] if len(pickles) == 1 else pickles
        if len(pickles) > 1:
            self.notes.append(f"it holds {len(pickles)} pickles in a row, so each name starts with its pickle's number")

    @property
    def is_array_of_floats(self) -> bool:
        """Whether all it holds is a NumPy array of objects, and those are numbers with a float among them."""
        items = get_object_items(self.root) if type(self.root) is PickledObject else None
        kinds = {float if get_kind(item) in SCALAR_KINDS else type(item) for item in items or ()}
        return float in kinds and kinds <= {float, int}

    def get_position(self, data: Any) -> int:
        literal = get_literal(data)
        return literal.source.offset if type(literal) is Blob else 0

    def _load_pickles(self) -> list[Any]:
        """Read the pickles up to the end of the file. Damage to one costs only it and those after it."""
        unpickler = self.unpickler
        states_protocol = self._content.read(0, 1) == b"\x80"  # Protocols 0 and 1 do not.
        pickles = [unpickler.load()]
        while remaining_bytes := self._content.size - unpickler.stream.offset:
            start = self._content.read(unpickler.stream.offset, min(remaining_bytes, len(NPY_MAGIC)))
            if start == NPY_MAGIC:
                cause = "what later calls of numpy.save added after its pickle is not read"
                self.damage = UnsupportedError(cause, path=self.path)
                break
            if states_protocol and remaining_bytes >= PICKLE_START_BYTES and not PICKLE_START.match(start):
                # Damage that turns an instruction into STOP looks just like this.
                cause = f"its pickle ends {remaining_bytes} bytes before the file does, and what follows is no pickle"
                self.damage = CorruptError(cause, path=self.path)
                break
            try:
                pickles.append(unpickler.load())
            except (CorruptError, UnsupportedError) as error:
                self.damage = error
                break
        return pickles

    def _record_dangers_without_joblib(self, found_globals: PickleGlobals) -> None:
        """Record what `pickle.load` would meet, since it takes the values of joblib's arrays for instructions."""
        other_globals = PickleGlobals()
        record_globals(self._content, other_globals)
        for name in list_dangerous_globals(other_globals):
            is_chance = not name.replace(".", "_").isidentifier() or name.startswith("copyreg.extension_")
            if not is_chance and name not in found_globals:
                found_globals.add(name)


def _skip_to(file: ByteSource, offset: int) -> ByteSource:
    file.require_range(offset, 1)
    return SubSource(file, offset, file.size - offset)


def _unwrap_lone_object(array: Any) -> Any:
    """Return the one object in an array with no axes, which is how `numpy.save` stores a dict. Else return `array`."""
    items = get_object_items(array) if type(array) is PickledObject else None
    return items[0] if items and type(array.state) is tuple and () in array.state[:2] else array


class _PlainUnpickler(Unpickler):
    """An unpickler that also finds the values that joblib and torch keep outside the instructions of a pickle."""

    kinds_with_special_state = _JOBLIB_WRAPPERS

    def __init__(self, source: ByteSource, found_globals: PickleGlobals, max_parsed_bytes: int | None = None) -> None:
        super().__init__(source, found_globals, max_parsed_bytes)
        self.storages: dict[str, Storage] = {}
        self.has_joblib_arrays = False
        self._storage_ids: dict[int, tuple[Any, Any]] = {}
        """Each string that was opened as a storage and its persistent id, under the string's `id`."""

    def _push_call(self, function: Any, args: Any) -> None:
        """Replace `_load_from_bytes(data)` with a reference to the storage in `data`, which is a torch.save file."""
        super()._push_call(function, args)
        call = self._stack[-1]
        if call.kind != LOAD_FROM_BYTES.name or len(call.args) != 1:
            return
        literal = get_literal(call.args[0])
        if literal is None:
            return
        if id(literal) not in self._storage_ids:
            self._storage_ids[id(literal)] = (literal, self._add_storage(literal))
        _, persistent_id = self._storage_ids[id(literal)]
        if persistent_id is not None:
            # All that the call would unpickle has been seen, and its globals are judged like any others.
            self.found_globals.unexplained_lookups[call.kind] -= 1
            self._stack[-1] = PickledObject(PERSISTENT_ID, (persistent_id,))

    def _add_storage(self, literal: Any) -> Any:
        """Record the storage in a pickled string, and return its persistent id. If it holds none, return None."""
        try:
            data = open_literal(self.stream.source.path, literal)
            saved = LegacyContainer(data, self.found_globals, _MAX_STORAGE_PICKLE_BYTES)
            if get_kind(saved.root) != PERSISTENT_ID:
                return None
            persistent_id = saved.root.args[0]
            storage = saved.storages[StorageId.parse(persistent_id).key]
        except (CorruptError, UnsupportedError, ValueError, TypeError, LookupError):
            return None
        # The key in the file is an address in the writer's memory, which a later storage may have had too.
        key = str(len(self.storages))
        self.storages[key] = Storage(storage.source, position=max(0, self.stream.offset - data.size))
        return (*persistent_id[:2], key, *persistent_id[3:])

    def _set_state(self) -> None:
        """Replace joblib's description of an array with the array, whose values follow between two instructions."""
        super()._set_state()
        wrapper = self._stack[-1]
        if get_kind(wrapper) in _JOBLIB_WRAPPERS:
            self.has_joblib_arrays = True
            self._stack[-1] = self._read_joblib_array(get_attributes(wrapper))

    def _read_joblib_array(self, attributes: dict[str, Any]) -> Any:
        dtype = attributes["dtype"]
        if holds_objects(dtype):
            return self._load_inner_pickle()
        if attributes.get("numpy_array_alignment_bytes") is not None:  # joblib pads from release 1.2 on.
            [padding_bytes] = self.stream.read_bytes(1)
            self.stream.read_bytes(padding_bytes)
        shape = parse_shape(attributes["shape"])
        item_bytes = parse_numpy_dtype(dtype).item_bytes
        data = self.stream.skip_blob(count_values(shape, self.stream.source.path) * item_bytes, encoding=None)
        return PickledObject(FROM_BUFFER, (data, dtype, shape, attributes["order"]))

    def _load_inner_pickle(self) -> Any:
        """Read a pickle that interrupts the current one, and has a stack and a memo of its own."""
        interrupted = (self._stack, self._outer_stacks, self._memo)
        self._stack, self._outer_stacks, self._memo = [], [], []
        value = self.load()
        self._stack, self._outer_stacks, self._memo = interrupted
        return value


def _restore_paddle_tensors(container: Container, entries: dict[str, Entry]) -> None:
    """If the pickle is a state dict of Paddle's, undo in `entries` how `paddle.save` fitted it into arrays."""
    items = get_named_items(container.root)
    if _NAME_TABLE_KEY not in items:
        return
    for name, description in get_named_items(items.get(_SPLIT_TENSORS_KEY)).items():
        try:
            with translate_parser_errors(container.path, "list of a tensor's slices", TypeError):
                entries[name] = _join_slices(container.path, get_named_items(description), entries)
        except CorruptError as error:
            entries[name] = Entry("unknown", shape=(), pieces=(), error=error)

    for name, entry in entries.items():  # Paddle has no uint16, and saves bfloat16 under that name.
        if entry.dtype == "uint16" and entry.pieces and type(entry.pieces[0]) is StridedPiece:
            entries[name] = replace(entry, dtype="bfloat16", pieces=(replace(entry.pieces[0], dtype="bfloat16"),))


def _join_slices(path: str, description: dict[str, Any], entries: dict[str, Entry]) -> Entry:
    """Take the slices of one tensor out of `entries`, and return the entry of the whole."""
    shape = parse_shape(description["OriginShape"])
    pieces = []
    nbytes = 0
    for name in description["slices"]:
        if type(name) is not str:
            raise ValueError("a slice has no name")
        entry = entries.pop(name)
        [piece] = entry.pieces
        if type(piece) is not StridedPiece or len(piece.shape) != 1 or piece.source.size != entry.nbytes:
            raise ValueError("a slice is no flat array")
        pieces.append(piece)
        nbytes += piece.source.size
    kinds = {(piece.dtype, piece.big_endian) for piece in pieces}
    if len(kinds) != 1 or sum(piece.shape[0] for piece in pieces) != count_values(shape, path):
        raise ValueError("they do not make up the tensor")
    source = ConcatenatedSource(path, [piece.source for piece in pieces])
    whole = replace(pieces[0], start=(0,) * len(shape), shape=shape, source=source)
    return Entry(whole.dtype, shape, pieces=(whole,), nbytes=nbytes)
