"""A container is the file layout in which torch.save keeps a pickle and its storages: zip, or the legacy one."""

from ckptool.formats.torch.containers.base import Container
from ckptool.formats.torch.containers.legacy import LegacyContainer
from ckptool.formats.torch.containers.zip import ZipContainer
from ckptool.formats.torch.signatures import ZIP_MAGIC
from ckptool.storage.sources import ByteSource
from ckptool.storage.zip_archive import ZipArchive
from ckptool.tables.pickle_globals import PickleGlobals

__all__ = ["Container", "open_container"]


def open_container(source: ByteSource, found_globals: PickleGlobals) -> Container:
    """Read the pickle of a torch.save file, and find its storages without reading them.

    The globals that the pickle names are added to `found_globals`, even if it then fails to parse.
    """
    if source.read(0, len(ZIP_MAGIC)) == ZIP_MAGIC:
        return ZipContainer(ZipArchive(source), found_globals)
    return LegacyContainer(source, found_globals)
