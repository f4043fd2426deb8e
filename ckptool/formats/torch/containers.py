"""Reads the containers in which torch.save keeps a pickle and its storages.

- Zip, from torch 1.6 on: an archive with a member for the pickle and one for each storage.
- Unzipped: such an archive that a browser or a person has unpacked, into a folder with `data.pkl` and `data/`.
- Legacy: five pickles, and then the storages end to end.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, UnsupportedError
from ckptool.formats.torch.signatures import LEGACY_MAGIC, PICKLE_MEMBER, ZIP_MAGIC
from ckptool.formats.torch.storages import Storage, StorageId, index_storage_ids
from ckptool.formats.unpickling.foreign_pickles import record_globals
from ckptool.formats.unpickling.unpickler import Unpickler, compute_pickle_limit
from ckptool.patterns import compile_lazily
from ckptool.storage.files import File
from ckptool.storage.os_errors import translate_parser_errors
from ckptool.storage.sources import ByteSource, SubSource, truncation_error
from ckptool.storage.zip_archive import Member, ZipArchive
from ckptool.tables.checksums import Checksum, checksum_of
from ckptool.tables.pickle_globals import PickleGlobals

_COUNT_BYTES = 8
"""The size of the count of values that precedes each storage in the legacy container."""

_MAX_CHECKED_ARRAY_BYTES = 32 * 1024
"""Opening checks the CRC of a pickle only if that means reading no more than this of the arrays in it."""
_MAX_BYTE_ORDER_BYTES = 15
_SCRIPT_CLASS = compile_lazily(
    r"^class (?P<name>\w+)\(Module\):\n  __parameters__ = (?P<parameters>.*)\n  __buffers__ = (?P<buffers>.*)",
    re.MULTILINE,
)


class Container:
    """A pickle that has been read, and the storages to which it may refer."""

    kind: str
    """The name under which `info` shows the container."""
    root: Any
    """The object that was saved, as the unpickler describes it."""
    unpickler: Unpickler

    def __init__(self, source: ByteSource) -> None:
        self.source = source
        self.path = source.path
        self.big_endian = False
        self.damage: CkptoolError | None = None
        """An error if the file is cut short or has lost its zip directory, though the pickle could be read."""
        self.storages: Mapping[str, Storage] = {}
        self.other_files: list[File] = []
        """The files that hold the storages, if `source` does not."""
        self.deferred_pickle_checksum: Checksum | None = None
        """The CRC of the pickle, if the arrays in it are too large to be checked on opening."""

    def get_position(self, data: Any) -> int:
        """Return about where in the file the pickled values of a NumPy array lie, or 0 if that is not known."""
        return 0

    def read_script_state_names(self, class_name: str) -> set[str] | None:
        """Return the parameters and buffers that a TorchScript class declares, or None if its code is not found."""
        return None

    def open_constants(self) -> Container | None:
        """Read the second pickle of a TorchScript archive, which holds the constants of its code."""
        return None


def open_container(source: ByteSource, found_globals: PickleGlobals) -> Container:
    """Read the pickle of a torch.save file, and find its storages without reading them.

    The globals that the pickle names are added to `found_globals`, even if it then fails to parse.
    """
    if source.read(0, len(ZIP_MAGIC)) == ZIP_MAGIC:
        return ZipContainer(ZipArchive(source), found_globals)
    return LegacyContainer(source, found_globals)


class ZipContainer(Container):
    """An archive with `data.pkl` and the storages under `data/`, all in one top folder of any name."""

    kind = "zip"

    def __init__(
        self, archive: ZipArchive, found_globals: PickleGlobals, constants_of: ZipContainer | None = None
    ) -> None:
        """Read `data.pkl`. Given `constants_of`, read the `constants.pkl` beside that container's pickle instead."""
        super().__init__(archive.source)
        self._archive = archive
        self._found_globals = found_globals
        self._members: dict[str, Member] = {}
        self._folder = ""
        """The name of the top folder with its slash, or empty if there is none."""
        self._script_classes: dict[str, dict[str, set[str]]] = {}
        """The parameters and buffers of each TorchScript class that has been read, by module and by class."""

        if constants_of:
            self._members = constants_of._members
            self._load_pickle(self._members[f"{constants_of._folder}constants.pkl"])
        elif archive.damage:
            self._recover_members()
        else:
            self._members = archive.members
            pickle_member = self._find_pickle()
            self._record_other_pickles(pickle_member)
            self._load_pickle(pickle_member)

        storage_folder = self._folder + ("constants/" if constants_of else "data/")
        self.storages = _MemberStorages(archive, self._members, storage_folder, defer=self.damage is None)
        if self.damage:
            self._add_lost_storages(self.damage)
        self.unpickler.persistent_ids.clear()  # Each can now be freed once its tensor is described.
        self.big_endian = is_big_endian(archive, self._members, self._folder, storage_folder)

    def _find_pickle(self) -> Member:
        for member in self._members.values():
            if PICKLE_MEMBER.fullmatch(member.name):
                return member
        raise self._no_pickle_error()

    def _record_other_pickles(self, pickle_member: Member) -> None:
        """Record the globals of TorchScript's constants, and of any member that torch might take for the pickle."""
        for member in self._members.values():
            if member is not pickle_member and member.name.lower().endswith(("/data.pkl", "/constants.pkl")):
                with suppress(CorruptError, UnsupportedError):
                    limit = compute_member_limit(self._archive, member)
                    record_globals(self._archive.open(member), self._found_globals, limit)

    def _no_pickle_error(self) -> CkptoolError:
        if self._archive.damage:
            return self._archive.damage
        return CorruptError("the zip archive has no data.pkl", path=self.path)

    def _load_pickle(self, member: Member) -> None:
        folder, slash, _ = member.name.rpartition("/")
        self._folder = folder + slash
        content = self._archive.open(member)
        self.unpickler = Unpickler(content, self._found_globals, compute_member_limit(self._archive, member))
        self.root = self.unpickler.load()
        checksum = checksum_of(member, content)
        if self.unpickler.stream.skipped_bytes > _MAX_CHECKED_ARRAY_BYTES:
            self.deferred_pickle_checksum = checksum
        elif checksum:
            checksum.check()

    def _recover_members(self) -> None:
        """Find the members by their local headers, since the zip directory is lost.

        The pickle comes first and gives the storages' sizes, so the search can leap from one header to the next.
        """
        member_sizes: dict[str, int | None] = {}
        has_pickle = False
        for member in self._archive.iter_local_members(member_sizes.get):
            self._members[member.name] = member
            if not has_pickle and PICKLE_MEMBER.fullmatch(member.name):
                has_pickle = True
                self._load_pickle(member)
                for key, storage_id in index_storage_ids(self.unpickler.persistent_ids).items():
                    member_sizes[f"{self._folder}data/{key}"] = storage_id.nbytes
        if not has_pickle:
            raise self._no_pickle_error()
        self.damage = self._archive.damage

    def _add_lost_storages(self, damage: CkptoolError) -> None:
        """Place the storages that were not found past the end of the file, and tell `damage` how many they are.

        Their tensors are then listed, and reading one says that the file is cut short.
        """
        self.storages = storages = dict(self.storages)
        known_end = self.source.size
        for storage in self.storages.values():
            if not storage.source.sequential:  # The size of a deflated member is not its size in the file.
                known_end = max(known_end, storage.position + storage.source.size)
        offset = known_end
        for key, storage_id in index_storage_ids(self.unpickler.persistent_ids).items():
            if key not in self.storages:
                nbytes = storage_id.nbytes or 0
                storages[key] = Storage(SubSource(self.source, offset, nbytes), position=offset)
                offset += nbytes
        if offset > known_end:
            damage.cause = truncation_error(self.path, self.source.size, offset).cause
        sources = [storage.source for storage in self.storages.values()]
        complete = sum(source.missing_bytes_error(source.size) is None for source in sources)
        damage.hint = f"{complete} of its {len(sources)} storages are complete. Did the disk fill up, or a copy stop?"

    def read_script_state_names(self, class_name: str) -> set[str] | None:
        module, _, name = class_name.rpartition(".")
        if module not in self._script_classes:
            self._script_classes[module] = self._read_script_classes(module)
        return self._script_classes[module].get(name)

    def _read_script_classes(self, module: str) -> dict[str, set[str]]:
        """Return the names of the parameters and buffers of each class in one file of TorchScript code."""
        member = self._members.get(f"{self._folder}code/{module.replace('.', '/')}.py")
        if member is None or member.size > limits.MAX_DOCUMENT_BYTES:
            return {}
        return _parse_script_classes(self._archive.read(member))

    def open_constants(self) -> Container | None:
        if f"{self._folder}constants.pkl" not in self._members:
            return None
        return ZipContainer(self._archive, self._found_globals, constants_of=self)


class _MemberStorages(Mapping[str, Storage]):
    """The storages in one folder of an archive, by key.

    Each is made when it is first asked for, and so takes the memory that the tensors described before it have freed.
    """

    def __init__(self, archive: ZipArchive, members: dict[str, Member], folder: str, *, defer: bool) -> None:
        self._archive = archive
        self._members = members
        self._folder = folder
        self._defer = defer
        self._storages: dict[str, Storage] = {}

    def __getitem__(self, key: str) -> Storage:
        if key not in self._storages:
            self._storages[key] = make_storage(self._archive, self._members[self._folder + key], defer=self._defer)
        return self._storages[key]

    def __iter__(self) -> Iterator[str]:
        return (name.removeprefix(self._folder) for name in self._members if name.startswith(self._folder))

    def __len__(self) -> int:
        return sum(name.startswith(self._folder) for name in self._members)


class FolderContainer(Container):
    """A pickle, such as `data.pkl`, whose storages are the files of the folder of the same name."""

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
            self.big_endian = _parse_byte_order(byte_order.read_available(0, 16), byte_order.path)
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
            self._script_classes[module] = _parse_script_classes(code.read(0, code.size)) if is_readable else {}
        return self._script_classes[module].get(name)

    def open_constants(self) -> Container | None:
        constants = self._find("constants.pkl")
        return FolderContainer(constants, self._found_globals) if constants.is_regular else None


class LegacyContainer(Container):
    """A file in which each storage's place follows from the sizes that the pickle gives for those before it."""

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


def _parse_script_classes(code: bytes) -> dict[str, set[str]]:
    """Return the names of the parameters and buffers of each class in some TorchScript code."""
    classes = {}
    for match in _SCRIPT_CLASS.finditer(code.decode(errors="replace")):
        quoted_names = re.findall(r'"([^"]*)"', match["parameters"] + match["buffers"])
        classes[match["name"]] = set(quoted_names)
    return classes


def compute_member_limit(archive: ZipArchive, member: Member) -> int:
    """Return how many bytes of the pickle in a member may be parsed."""
    return compute_pickle_limit(min(member.stored_bytes, archive.source.packed_bytes))


def make_storage(archive: ZipArchive, member: Member, *, defer: bool) -> Storage:
    """Return the storage that a zip member holds. With `defer`, its local header is not read until its values are."""
    content = _MemberSource(archive, member) if defer else archive.open(member)
    return Storage(content, member.header_offset, checksum_of(member, content))


def is_big_endian(archive: ZipArchive, members: dict[str, Member], folder: str, storage_folder: str) -> bool:
    """Read the `byteorder` member in `folder`. Older files lack it, and are little-endian."""
    name = f"{folder}byteorder"
    if name not in members:
        # Damage may have renamed the member. Locating a member compares its name with that in its local header.
        for other in members.values():
            if len(other.name) == len(name) and not other.name.startswith(storage_folder):
                archive.locate(other)
        return False
    byte_order = archive.read(members[name]) if members[name].size <= _MAX_BYTE_ORDER_BYTES else b""
    return _parse_byte_order(byte_order, archive.source.path)


def _parse_byte_order(byte_order: bytes, path: str) -> bool:
    """Return whether the content of a `byteorder` member says big-endian."""
    if byte_order not in (b"little", b"big"):
        raise CorruptError("its byte order is neither little nor big", path=path)
    return byte_order == b"big"


class _DeferredSource(ByteSource):
    """A source that opens another on first use. That costs a read, which a listing should not pay for each tensor."""

    _source: ByteSource | None = None

    def require_range(self, offset: int, size: int) -> None:
        """Ask the real source too, since the caller is about to allocate `size` bytes on the answer."""
        super().require_range(offset, size)
        self._open_once().require_range(offset, size)

    def read_runs(self, offsets: Sequence[int], run_bytes: int, buffer: memoryview) -> None:
        self.require_range(max(offsets), run_bytes)
        self._open_once().read_runs(offsets, run_bytes, buffer)

    def _fill(self, offset: int, buffer: memoryview) -> None:
        self._open_once().read_into(offset, buffer)

    def _open_once(self) -> ByteSource:
        if self._source is None:
            self._source = self._open()
        return self._source

    def _open(self) -> ByteSource:
        """Return the real source."""
        raise NotImplementedError


class _MemberSource(_DeferredSource):
    """The content of a zip member, whose local header is not read until the content is."""

    def __init__(self, archive: ZipArchive, member: Member) -> None:
        file = archive.source
        self.path = file.path
        self.size = member.size
        self.sequential = bool(member.method) or file.sequential
        self.max_gap_bytes = file.max_gap_bytes
        self._archive = archive
        self._member = member
        self._source = None

    def _open(self) -> ByteSource:
        return self._archive.open(self._member)


class _CountedSource(_DeferredSource):
    """The data of a storage, whose count is compared with the pickle's when the data is first read."""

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
