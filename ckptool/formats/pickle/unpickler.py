"""Read a plain pickle, and give joblib's arrays and torch's storages the form that they have in a torch.save file."""

from __future__ import annotations

from typing import Any

from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats.torch.arguments import parse_shape
from ckptool.formats.torch.containers.legacy import LegacyContainer
from ckptool.formats.torch.numpy_arrays import FROM_BUFFER, holds_objects, parse_numpy_dtype
from ckptool.formats.torch.storages import Storage, StorageId
from ckptool.formats.unpickling.lookups import LOAD_FROM_BYTES
from ckptool.formats.unpickling.pickle_objects import PERSISTENT_ID, PickledObject, get_attributes, get_kind
from ckptool.formats.unpickling.pickled_bytes import get_literal, open_literal
from ckptool.formats.unpickling.unpickler import Unpickler
from ckptool.storage.sources import ByteSource
from ckptool.tables.pickle_globals import PickleGlobals
from ckptool.tables.table import count_values

_JOBLIB_WRAPPERS = frozenset(
    {"joblib.numpy_pickle.NumpyArrayWrapper", "sklearn.externals.joblib.numpy_pickle.NumpyArrayWrapper"}
)
_MAX_STORAGE_PICKLE_BYTES = 4096
"""The five pickles before the values of one storage take about 250 bytes."""


class PlainUnpickler(Unpickler):
    """This unpickler also finds the values that joblib and torch keep outside the instructions of a pickle."""

    kinds_with_special_state = _JOBLIB_WRAPPERS

    def __init__(self, source: ByteSource, found_globals: PickleGlobals, max_parsed_bytes: int | None = None) -> None:
        super().__init__(source, found_globals, max_parsed_bytes)
        self.storages: dict[str, Storage] = {}
        self.has_joblib_arrays = False
        self._storage_ids: dict[int, tuple[Any, Any]] = {}
        """This holds each string that was opened as a storage and its persistent id, under the string's `id`."""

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
