"""Read the container of torch 1.6 and later: a zip archive with a member for the pickle and one for each storage."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, UnsupportedError
from ckptool.formats.torch.containers.base import Container
from ckptool.formats.torch.signatures import PICKLE_MEMBER
from ckptool.formats.torch.sources import MemberSource
from ckptool.formats.torch.storages import Storage, index_storage_ids
from ckptool.formats.unpickling.foreign_pickles import record_globals
from ckptool.formats.unpickling.unpickler import Unpickler, compute_pickle_limit
from ckptool.storage.sources import SubSource, truncation_error
from ckptool.storage.zip_archive import ZipArchive
from ckptool.storage.zip_directory import Member
from ckptool.tables.checksums import checksum_of
from ckptool.tables.pickle_globals import PickleGlobals

_MAX_CHECKED_ARRAY_BYTES = 32 * 1024
"""Opening checks the CRC of a pickle only if that means reading no more than this of the arrays in it."""
_MAX_BYTE_ORDER_BYTES = 15
_SCRIPT_CLASS = re.compile(
    r"^class (?P<name>\w+)\(Module\):\n  __parameters__ = (?P<parameters>.*)\n  __buffers__ = (?P<buffers>.*)",
    re.MULTILINE,
)


class ZipContainer(Container):
    """This container holds `data.pkl` and the storages under `data/`, all in one top folder of any name."""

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
        """The name of the top folder ends in a slash. It is empty if there is none."""
        self._script_classes: dict[str, dict[str, set[str]]] = {}
        """This caches the parameters and buffers of each TorchScript class, by module and by class."""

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
        return parse_script_classes(self._archive.read(member))

    def open_constants(self) -> Container | None:
        if f"{self._folder}constants.pkl" not in self._members:
            return None
        return ZipContainer(self._archive, self._found_globals, constants_of=self)


class _MemberStorages(Mapping[str, Storage]):
    """These are the storages in one folder of an archive, by key.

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


def parse_script_classes(code: bytes) -> dict[str, set[str]]:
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
    content = MemberSource(archive, member) if defer else archive.open(member)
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
    return parse_byte_order(byte_order, archive.source.path)


def parse_byte_order(byte_order: bytes, path: str) -> bool:
    """Return whether the content of a `byteorder` member says big-endian."""
    if byte_order not in (b"little", b"big"):
        raise CorruptError("its byte order is neither little nor big", path=path)
    return byte_order == b"big"
