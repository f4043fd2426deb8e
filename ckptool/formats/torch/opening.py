"""Passes a file of torch's to the reader of its container."""

from __future__ import annotations

from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats.torch.containers import FolderContainer, LegacyContainer, ZipContainer
from ckptool.formats.torch.listing import read_table
from ckptool.formats.torch.signatures import (
    PICKLE_MEMBER,
    ZIP_MAGIC,
    find_pt2_folder,
    is_tar_container,
    starts_like_pt2,
)
from ckptool.formats.torch.unzipped import find_pickle
from ckptool.formats.unpickling.foreign_pickles import record_tar_globals
from ckptool.storage.files import File
from ckptool.storage.zip_archive import ZipArchive
from ckptool.tables.pickle_globals import PickleGlobals, recording_globals
from ckptool.tables.table import Table


def read_any_table(file: File) -> Table:
    """Return the table of a file in the zip, legacy or `.pt2` container, and refuse one in the tar container."""
    with recording_globals() as found_globals:
        if is_tar_container(file):
            record_tar_globals(file, found_globals)
            cause = "this is the tar container of early torch releases, which is not read"
            hint = "Load it with torch.load(weights_only=False), if you trust it, and save it again."
            raise UnsupportedError(cause, path=file.path, hint=hint)
        if file.read(0, len(ZIP_MAGIC)) == ZIP_MAGIC:
            return _read_zip_table(file, found_globals)
        if find_pickle(file.store, file.path):
            return read_table(file, FolderContainer(file, found_globals))
        return read_table(file, LegacyContainer(file, found_globals))


def _read_zip_table(file: File, found_globals: PickleGlobals) -> Table:
    archive = ZipArchive(file)
    # If a `.pt2` archive has lost its own directory, that of a torch.save file inside it can pass for it.
    if not archive.has_own_directory and starts_like_pt2(file):
        raise CorruptError("the file is cut short: the zip directory at its end is lost", path=file.path)
    has_pickle = any(PICKLE_MEMBER.fullmatch(name) for name in archive.members)
    pt2_folder = None if has_pickle else find_pt2_folder(archive.members)
    if pt2_folder is None:
        return read_table(file, ZipContainer(archive, found_globals))
    if archive.damage:  # The names of the tensors are written after their values, and may be lost.
        raise archive.damage

    from ckptool.formats.torch.pt2 import read_table as read_pt2_table

    return read_pt2_table(file, archive, pt2_folder, found_globals)
