"""This module defines what torch's containers and a plain pickle have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckptool.errors import CkptoolError
from ckptool.formats.torch.storages import Storage
from ckptool.formats.unpickling.unpickler import Unpickler
from ckptool.storage.files import File
from ckptool.storage.sources import ByteSource
from ckptool.tables.checksums import Checksum


class Container:
    """A container holds a pickle that has been read, and the storages to which the pickle may refer."""

    kind: str
    """`info` shows the container under this name."""
    root: Any
    """This is the object that was saved, as the unpickler describes it."""
    unpickler: Unpickler

    def __init__(self, source: ByteSource) -> None:
        self.source = source
        self.path = source.path
        self.big_endian = False
        self.damage: CkptoolError | None = None
        """This is set if the file is cut short or has lost its zip directory, though the pickle could be read."""
        self.storages: Mapping[str, Storage] = {}
        self.other_files: list[File] = []
        """The storages lie in these files, if they do not lie in `source`."""
        self.deferred_pickle_checksum: Checksum | None = None
        """This is the CRC of the pickle, if the arrays in it are too large to be checked on opening."""

    def get_position(self, data: Any) -> int:
        """Return about where in the file the pickled values of a NumPy array lie, or 0 if that is not known."""
        return 0

    def read_script_state_names(self, class_name: str) -> set[str] | None:
        """Return the parameters and buffers that a TorchScript class declares, or None if its code is not found."""
        return None

    def open_constants(self) -> Container | None:
        """Read the second pickle of a TorchScript archive, which holds the constants of its code."""
        return None
