"""Read the container from before torch 1.6: five pickles, and then the storages end to end."""

from __future__ import annotations

from ckptool.errors import CkptoolError, CorruptError, UnsupportedError
from ckptool.formats.torch.containers.base import Container
from ckptool.formats.torch.signatures import LEGACY_MAGIC
from ckptool.formats.torch.sources import DeferredSource
from ckptool.formats.torch.storages import Storage, StorageId, index_storage_ids
from ckptool.formats.unpickling.unpickler import Unpickler
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import ByteSource, SubSource
from ckptool.tables.pickle_globals import PickleGlobals

_COUNT_BYTES = 8
"""Each storage is preceded by the count of its values, in this many bytes."""


class LegacyContainer(Container):
    """In this container, each storage's place follows from the sizes that the pickle gives for those before it."""

    storages: dict[str, Storage]
    kind = "legacy"

    def __init__(self, source: ByteSource, found_globals: PickleGlobals, max_parsed_bytes: int | None = None) -> None:
        super().__init__(source)
        self.unpickler = Unpickler(source, found_globals, max_parsed_bytes)
        if self.unpickler.load() != LEGACY_MAGIC:
            raise CorruptError("not a file of torch.save", path=self.path)
        _version = self.unpickler.load()
        _system_facts = self.unpickler.load()
        self.root = self.unpickler.load()
        storage_keys = self.unpickler.load()

        storage_ids = index_storage_ids(self.unpickler.persistent_ids)
        self.unpickler.persistent_ids.clear()  # Each can now be freed once its tensor is described.
        offset = self.unpickler.stream.offset
        with translate_parser_errors(self.path, "list of storages", TypeError):
            for key in storage_keys:
                if type(key) not in (str, int):
                    raise ValueError("a key is neither text nor a number")
                offset = self._add_storage(storage_ids[str(key)], offset)
        self.damage = source.missing_bytes_error(offset)

    def _add_storage(self, storage_id: StorageId, offset: int) -> int:
        """Record the storage whose count lies at `offset`, and return the offset of the next."""
        nbytes = storage_id.nbytes
        if nbytes is None:
            cause = f"the size of a {storage_id.dtype} value is not known, so its storages cannot be located"
            raise UnsupportedError(cause, path=self.path)
        data = SubSource(self.source, offset + _COUNT_BYTES, nbytes)
        self.storages[storage_id.key] = Storage(_CountedSource(data, storage_id.count), position=offset)
        return offset + _COUNT_BYTES + nbytes


class _CountedSource(DeferredSource):
    """This is the data of a storage, whose count is compared with the pickle's when the data is first read."""

    def __init__(self, data: SubSource, expected_count: int) -> None:
        self.path = data.path
        self.size = data.size
        self.sequential = data.sequential
        self.max_gap_bytes = data.max_gap_bytes
        self._data = data
        self._expected_count = expected_count

    def missing_bytes_error(self, stop: int) -> CkptoolError | None:
        return self._data.missing_bytes_error(stop)

    def _open(self) -> ByteSource:
        """Return the data if the count before it is the pickle's. One wrong size would shift all later storages."""
        data = self._data
        count = int.from_bytes(data.source.read(data.offset - _COUNT_BYTES, _COUNT_BYTES), "little")
        if count != self._expected_count:
            cause = f"its storage has {count} values, but the pickle says {self._expected_count}"
            raise CorruptError(cause, path=self.path)
        return data
