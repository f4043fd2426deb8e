"""Read a zip container that a browser or a person has unpacked: a folder with `data.pkl` and `data/`."""

from __future__ import annotations

import os
from functools import partial

from ckptool import limits
from ckptool.formats.torch.containers.base import Container
from ckptool.formats.torch.containers.zip import parse_byte_order, parse_script_classes
from ckptool.formats.torch.storages import Storage, index_storage_ids
from ckptool.formats.unpickling.foreign_pickles import record_globals
from ckptool.formats.unpickling.unpickler import Unpickler
from ckptool.storage.files import File
from ckptool.storage.sources import SubSource
from ckptool.tables.pickle_globals import PickleGlobals


class FolderContainer(Container):
    """This container is a pickle, such as `data.pkl`, whose storages are the files of the folder of the same name."""

    storages: dict[str, Storage]
    kind = "unzipped"

    def __init__(self, file: File, found_globals: PickleGlobals) -> None:
        super().__init__(file)
        self._file = file
        self._found_globals = found_globals
        self._script_classes: dict[str, dict[str, set[str]]] = {}
        self.unpickler = Unpickler(file, found_globals)
        self.root = self.unpickler.load()
        constants = self._find("constants.pkl")
        if constants.is_regular and constants.path != file.path:
            record_globals(constants, found_globals)
        byte_order = self._find("byteorder")
        if byte_order.exists:
            self.big_endian = parse_byte_order(byte_order.read_available(0, 16), byte_order.path)
        self.other_files = [byte_order] if byte_order.exists else []
        self._add_storages(os.path.basename(file.path).removesuffix(".pkl"))

    def _add_storages(self, folder: str) -> None:
        """Find the file of each storage that the pickle names. One that is absent or short fails only its tensors."""
        storage_ids = index_storage_ids(self.unpickler.persistent_ids)
        files = self._file.store.map(partial(self._find, raw=True), [f"{folder}/{key}" for key in storage_ids])
        position = self._file.size
        for (key, storage_id), file in zip(storage_ids.items(), files, strict=True):
            nbytes = max(file.size, storage_id.nbytes or 0)
            self.storages[key] = Storage(SubSource(file, 0, nbytes), position)
            position += nbytes
        self.other_files += files

    def _find(self, name: str, *, raw: bool = False) -> File:
        store = self._file.store
        return File(store, store.resolve_reference(self._file.path, name, raw=raw))

    def read_script_state_names(self, class_name: str) -> set[str] | None:
        module, _, name = class_name.rpartition(".")
        if module not in self._script_classes:
            code = self._find(f"code/{module.replace('.', '/')}.py")
            is_readable = code.is_regular and code.size <= limits.MAX_DOCUMENT_BYTES
            self._script_classes[module] = parse_script_classes(code.read(0, code.size)) if is_readable else {}
        return self._script_classes[module].get(name)

    def open_constants(self) -> Container | None:
        constants = self._find("constants.pkl")
        return FolderContainer(constants, self._found_globals) if constants.is_regular else None
