"""Builds the table of a `.npy` file or a `.npz` archive."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, UnsupportedError
from ckptool.formats.detection import Probe
from ckptool.formats.npy_header import NPY_MAGIC, Header, ItemType, read_header
from ckptool.storage.files import File
from ckptool.storage.sources import ByteSource
from ckptool.tables.checksums import Checksum, checksum_of
from ckptool.tables.pieces import BytesPiece, PaddedStrings, StridedPiece, fortran_strides
from ckptool.tables.table import Entry, Table, forget_unshared_storages
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.names import number_duplicate_names

if TYPE_CHECKING:
    from ckptool.formats.pickle.listing import PlainContainer
    from ckptool.storage.zip_archive import Member, ZipArchive
    from ckptool.tables.pickle_globals import PickleGlobals


def read_table(probe: Probe) -> Table:
    """List the arrays of the probed file, whichever of the two kinds it is."""
    return _ArchiveReader(probe.zip).read_table(probe.file) if probe.zip else _read_file(probe.file)


def _read_file(file: File) -> Table:
    """List a `.npy` file. Repeated calls of `numpy.save` on one open file leave several arrays in it."""
    stem = os.path.splitext(os.path.basename(file.path))[0]
    table = Table("npz", {}, [file])
    header = read_header(file)
    while True:
        limits.require_within(len(table.entries) + 1, limits.MAX_TENSORS, "tensors or more", file.path)
        name = f"{stem}#{len(table.entries) + 1}" if table.entries else stem
        table.entries[name] = _make_entry(header, file)
        end = file.size if header.nbytes is None else header.data_offset + header.nbytes
        if end >= file.size or not NPY_MAGIC.startswith(file.read(end, min(len(NPY_MAGIC), file.size - end))):
            break
        try:
            header = read_header(file, end)
        except (CorruptError, UnsupportedError) as error:
            table.problems = [error]
            table.complete = False
            return table
    if truncation := file.missing_bytes_error(end):
        table.problems = [truncation]
    elif end < file.size:
        cause = f"its last array ends {file.size - end} bytes before the file does"
        table.problems = [CorruptError(cause, path=file.path)]
    table.is_lone_array = len(table.entries) == 1
    if len(table.entries) > 1:
        table.notes = [f'it holds {len(table.entries)} arrays in a row; the second is called "{stem}#2"']
    return table


class _ArchiveReader:
    """A reader that collects the arrays of a `.npz` archive, and what else its members hold."""

    def __init__(self, archive: ZipArchive) -> None:
        self._archive = archive
        self._entries: list[tuple[str, Entry]] = []
        self._problems: list[CkptoolError] = [archive.damage] if archive.damage else []
        self._other_members: list[str] = []
        self._pickles: list[tuple[str, PlainContainer]] = []
        self._pickle_globals: PickleGlobals | None = None
        self._checksums: list[Checksum] = []

    def read_table(self, file: File) -> Table:
        """Return the table of the archive, which is in `file`."""
        archive = self._archive
        for member in archive.members.values():
            name = member.name.removesuffix(".npy")
            try:
                if self._is_array(member):
                    self._add_member(name, member)
                elif not name.endswith("/"):
                    self._other_members.append(member.name)
            except (CorruptError, UnsupportedError) as error:
                is_last = member is next(reversed(archive.members.values()))
                if not (archive.damage and is_last):  # The archive's own error explains a last member that is cut.
                    self._problems.append(error.for_tensor(name))
        entries, notes = number_duplicate_names(self._entries)
        forget_unshared_storages(entries)
        if others := self._other_members:
            notes.append(f'zip members that are no arrays are left out: {len(others)}, such as "{others[0]}"')
        return Table(
            format="npz",
            entries=entries,
            files=[file],
            read_metadata=self._read_metadata,
            problems=self._problems,
            complete=not self._problems,
            notes=notes,
            checksums=self._checksums,
            pickle_globals=self._pickle_globals,
        )

    def _is_array(self, member: Member) -> bool:
        """Return whether a member is named as an array, or else starts as one, which is enough for `numpy.load`."""
        if member.name.endswith(".npy") and not member.name.startswith("__MACOSX/"):
            return True
        self._archive.locate(member)  # This raises if it is an array whose name is damaged.
        with suppress(UnsupportedError):
            return self._archive.open(member).read_available(0, len(NPY_MAGIC)) == NPY_MAGIC
        return False

    def _add_member(self, name: str, member: Member) -> None:
        try:
            content = self._archive.open(member)
        except UnsupportedError as error:
            self._entries.append((name, Entry("unknown", (), (), error=error)))
            return
        checksum = checksum_of(member, content)
        try:
            header = read_header(content)
        except UnsupportedError as error:
            # The header may only seem unsupported because it is damaged, which the CRC will show.
            piece = BytesPiece(
                content.path, (), (), source=content, offset_bytes=0, nbytes=content.size, stored_checksum=checksum
            )
            self._entries.append((name, Entry("unknown", (), (piece,), error=error)))
            return
        if header.item.dtype == "object" and self._add_objects(name, content, checksum):
            return
        entry = _make_entry(header, content, checksum, member_offset=member.header_offset)
        present = content.size - header.data_offset
        if header.nbytes not in (None, present):
            cause = f"its header describes {header.nbytes} bytes of values, but its zip member holds {present}"
            entry.error = CorruptError(cause, path=content.path)
        self._entries.append((name, entry))

    def _add_objects(self, name: str, content: ByteSource, checksum: Checksum | None) -> bool:
        """Add the arrays among a member's pickled objects, as in a dict or a ragged list, under the member's name.

        Return False for an array of Python's own floats, which is itself a tensor, though one that cannot be read.
        """
        from ckptool.formats.pickle.listing import PlainContainer
        from ckptool.formats.torch.listing import list_problems
        from ckptool.formats.torch.walk import walk_pickle
        from ckptool.tables.pickle_globals import PickleGlobals

        if self._pickle_globals is None:
            self._pickle_globals = PickleGlobals()
        container = PlainContainer(content, self._pickle_globals)
        if container.is_array_of_floats:
            return False
        if checksum and container.unpickler.stream.skipped_bytes:
            self._checksums.append(checksum)
        elif checksum:  # All of the member has just been read.
            checksum.check()
        container.deferred_pickle_checksum = checksum
        walk = walk_pickle(container)
        self._entries += [(name + path, entry) for path, entry in walk.iter_leaves()]
        self._problems += list_problems(container, walk)
        self._pickles.append((name, container))
        return True

    def _read_metadata(self) -> dict[str, Any]:
        values: list[tuple[str, Any]] = [
            ("compressed", any(member.method for member in self._archive.members.values()))
        ]
        if self._other_members:
            values.append(("other_members", self._other_members))
        for name, container in self._pickles:
            from ckptool.formats.torch.walk import walk_pickle

            walk = walk_pickle(container, with_tensors=False, with_values=True)
            values += [(name + path, value) for path, value in walk.iter_leaves()]
        return number_duplicate_names(values)[0]


def _make_entry(header: Header, source: ByteSource, checksum: Checksum | None = None, member_offset: int = 0) -> Entry:
    """Return the entry of the array that `header` describes. `member_offset` is where `source` lies in its archive."""
    item = header.item
    shape = header.shape
    if item.dtype not in DTYPES or not item.item_bytes:
        undecoded = BytesPiece(
            file=source.path,
            start=(0,) * len(shape),
            shape=shape,
            source=source,
            offset_bytes=header.data_offset,
            nbytes=source.size - header.data_offset if header.nbytes is None else header.nbytes,
            stored_checksum=checksum,
            source_position=member_offset,
        )
        return Entry(item.dtype, shape, (undecoded,), nbytes=header.nbytes, error=_unsupported_error(item, source.path))
    is_string = item.dtype == "string"
    piece_class = PaddedStrings if is_string else StridedPiece
    piece = piece_class(
        file=source.path,
        start=(0,) * len(shape),
        shape=shape,
        source=source,
        offset_bytes=header.data_offset,
        dtype=f"V{item.item_bytes}" if is_string else item.dtype,
        strides=fortran_strides(shape) if header.fortran_order else None,
        big_endian=item.big_endian,
        stored_checksum=checksum,
        source_position=member_offset,
    )
    if isinstance(piece, PaddedStrings):
        piece.encoding = item.encoding
    return Entry(item.dtype, shape, (piece,), nbytes=header.nbytes)


def _unsupported_error(item: ItemType, path: str) -> UnsupportedError:
    cause = f"values of dtype {item.dtype} cannot be decoded"
    hint = "Read it with numpy.load."
    if item.dtype == "object" or (item.dtype == "record" and item.item_bytes is None):
        cause = "its items are Python objects, which are stored as a pickle"
        hint = "If you trust the file, load it with NumPy and save it with a numeric dtype."
    elif item.dtype.startswith("void"):
        hint = "NumPy saves float8 and other ml_dtypes types as bare bytes, and the file does not say which it was."
    elif item.dtype == "string":
        cause = "strings of width 0 cannot be decoded"
    return UnsupportedError(cause, path=path, hint=hint)
