"""Find the pickles in a file that has no container of torch's around them, and read them."""

from __future__ import annotations

from typing import Any

from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats.npy_header import NPY_MAGIC, read_header
from ckptool.formats.pickle.signatures import PICKLE_START, PICKLE_START_BYTES
from ckptool.formats.pickle.unpickler import PlainUnpickler
from ckptool.formats.torch.containers import Container
from ckptool.formats.torch.numpy_arrays import SCALAR_KINDS, get_object_items
from ckptool.formats.unpickling.foreign_pickles import record_globals
from ckptool.formats.unpickling.pickle_objects import Blob, PickledObject, get_kind
from ckptool.formats.unpickling.pickled_bytes import get_literal
from ckptool.formats.unpickling.unpickler import compute_pickle_limit
from ckptool.storage.sources import ByteSource, SubSource
from ckptool.tables.pickle_globals import PickleGlobals, list_dangerous_globals


class PlainContainer(Container):
    """This container is a file of one pickle, or of several that repeated calls of `pickle.dump` have left in a row."""

    kind = "plain"
    unpickler: PlainUnpickler

    def __init__(self, content: ByteSource, found_globals: PickleGlobals) -> None:
        super().__init__(content)
        self.notes: list[str] = []
        found_globals.needs_full_unpickler = True  # `torch.load` refuses a pickle that torch.save did not write.
        is_npy = content.read_available(0, len(NPY_MAGIC)) == NPY_MAGIC
        self._content = _skip_to(content, read_header(content).data_offset) if is_npy else content
        self.unpickler = PlainUnpickler(self._content, found_globals, compute_pickle_limit(content.packed_bytes))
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
