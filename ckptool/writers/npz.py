"""Writes `.npz` files, which are zip archives of uncompressed `.npy` members.

The file is written from front to back. So each member's CRC follows its values, in a data descriptor, as it does when
`numpy.savez` writes to a pipe. Sizes and offsets always use zip64. The records are those of PKWARE's APPNOTE, 4.3.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ckptool.tables.checksums import CRC32
from ckptool.tensors.dtypes import STRUCT_CODES
from ckptool.writers.writer import OutputTensor, Writer

_BITS = {dtype: 8 * np.dtype(dtype).itemsize for dtype in (*STRUCT_CODES, "complex64", "complex128")}
"""The dtypes that NumPy reads back without another package."""

_MEMBER_SUFFIX = ".npy"
_MAX_NAME_BYTES = 0xFFFF - len(_MEMBER_SUFFIX)
_ZIP64_VERSION = 45
_MADE_ON_UNIX = 3 << 8
_REGULAR_FILE_MODE = 0o100644 << 16
_HAS_DESCRIPTOR_AND_UTF8_NAME = 0x0808
_JANUARY_1_1980 = 0x0021
_ZIP64_EXTRA_ID = 1
_SEE_ZIP64 = 0xFFFFFFFF
_COMMON_FIELDS = struct.pack("<5H", _ZIP64_VERSION, _HAS_DESCRIPTOR_AND_UTF8_NAME, 0, 0, _JANUARY_1_1980)
"""A member's local header and its entry in the directory share these: version, flags, method, time and date."""


class NpzWriter(Writer):
    """A member for each tensor, and then the archive's directory."""

    name = "npz"
    suffixes = (".npz",)
    bits = _BITS
    holds_crcs = True

    def __init__(self, tensors: Sequence[OutputTensor], metadata: Mapping[str, str]) -> None:
        super().__init__(tensors, metadata)
        self._members = [_Member.of(tensor) for tensor in tensors]

    @classmethod
    def can_hold_name(cls, name: str) -> bool:
        """Return whether NumPy would read this name back, and unzipping it would stay within one folder."""
        is_path = "\0" not in name and ".." not in name.split("/")
        return super().can_hold_name(name) and is_path and len(name.encode()) <= _MAX_NAME_BYTES

    def encode_header(self, position: int) -> bytes:
        return self._members[position].encode_headers()

    def begin_crc(self, position: int) -> int:
        return CRC32.compute(self._members[position].npy_header)

    def encode_trailer(self, position: int, crc: int) -> bytes:
        return self._members[position].encode_descriptor(crc)

    def encode_ending(self, crcs: Sequence[int]) -> bytes:
        return _encode_directory(self._members, crcs)


class _Member(NamedTuple):
    """One array of the archive."""

    name: bytes
    npy_header: bytes
    nbytes: int
    """The size of the `.npy` header and the values."""

    @classmethod
    def of(cls, tensor: OutputTensor) -> _Member:
        header = io.BytesIO()
        fields = {"descr": np.dtype(tensor.dtype).str, "fortran_order": False, "shape": tuple(tensor.shape)}
        np.lib.format.write_array_header_1_0(header, fields)
        return cls((tensor.name + _MEMBER_SUFFIX).encode(), header.getvalue(), header.tell() + tensor.nbytes)

    def encode_headers(self) -> bytes:
        """Return what comes before the values."""
        extra = struct.pack("<2H2Q", _ZIP64_EXTRA_ID, 16, self.nbytes, self.nbytes)
        fields = struct.pack("<3I2H", 0, _SEE_ZIP64, _SEE_ZIP64, len(self.name), len(extra))
        return b"PK\x03\x04" + _COMMON_FIELDS + fields + self.name + extra + self.npy_header

    def encode_descriptor(self, crc: int) -> bytes:
        """Return what comes after the values."""
        return b"PK\x07\x08" + struct.pack("<I2Q", crc, self.nbytes, self.nbytes)

    def encode_directory_entry(self, crc: int, offset: int) -> bytes:
        """Return its entry in the central directory, given the offset of its headers."""
        extra = struct.pack("<2H3Q", _ZIP64_EXTRA_ID, 24, self.nbytes, self.nbytes, offset)
        sizes = struct.pack("<3I2H", crc, _SEE_ZIP64, _SEE_ZIP64, len(self.name), len(extra))
        # The comment's length, the disk's number and the internal attributes are all 0.
        place = struct.pack("<3H2I", 0, 0, 0, _REGULAR_FILE_MODE, _SEE_ZIP64)
        made_by = struct.pack("<H", _MADE_ON_UNIX | _ZIP64_VERSION)
        return b"PK\x01\x02" + made_by + _COMMON_FIELDS + sizes + place + self.name + extra


def _encode_directory(members: Sequence[_Member], crcs: Sequence[int]) -> bytes:
    """Return the end of an archive in which `members` lie one after another from its start."""
    entries = []
    offset = 0
    for member, crc in zip(members, crcs, strict=True):
        entries.append(member.encode_directory_entry(crc, offset))
        values_bytes = member.nbytes - len(member.npy_header)
        offset += len(member.encode_headers()) + values_bytes + len(member.encode_descriptor(crc))
    directory = b"".join(entries)
    count = len(members)
    record = struct.pack("<2H2I4Q", _ZIP64_VERSION, _ZIP64_VERSION, 0, 0, count, count, len(directory), offset)
    zip64_end = b"PK\x06\x06" + struct.pack("<Q", len(record)) + record
    locator = b"PK\x06\x07" + struct.pack("<IQI", 0, offset + len(directory), 1)
    short_count = min(count, 0xFFFF)
    place = (min(len(directory), _SEE_ZIP64), min(offset, _SEE_ZIP64))
    end = b"PK\x05\x06" + struct.pack("<4H2IH", 0, 0, short_count, short_count, *place, 0)
    return directory + zip64_end + locator + end
