"""What `export` needs to know of a format to write it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from msgspec import Struct

from ckptool.tensors.selection import Shape


class OutputTensor(Struct, gc=False):
    """A tensor as its file lists it."""

    name: str
    dtype: str
    shape: Shape
    nbytes: int


class Writer(ABC):
    """The bytes that one file has around its tensors' values, which are little-endian and in C order.

    A file is written from front to back, so that a job can resume: each tensor's header, values and trailer, and then
    the ending. A writer does no I/O, and its methods take a tensor by its position in `tensors`.
    """

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    bits: ClassVar[Mapping[str, int]]
    """The bits of one value, for each dtype that the format can hold."""
    holds_metadata: ClassVar[bool] = False
    holds_crcs: ClassVar[bool] = False
    """Whether the trailers and the ending need the CRC-32 of each tensor. If not, they are given none."""

    def __init__(self, tensors: Sequence[OutputTensor], metadata: Mapping[str, str]) -> None:
        self.tensors = tensors
        self.metadata = metadata

    @classmethod
    def can_hold_name(cls, name: str) -> bool:
        """Return whether a tensor of this name would be read back under it."""
        return is_utf8(name)

    @classmethod
    def sort_key(cls, dtype: str) -> int:
        """Return the key by which a file's tensors are sorted. Those with equal keys keep their order."""
        return 0

    @abstractmethod
    def encode_header(self, position: int) -> bytes:
        """Return what comes before a tensor's values. The first tensor's header is the start of the file."""

    def begin_crc(self, position: int) -> int:
        """Return the CRC of whatever a tensor's CRC covers before its values."""
        return 0

    def encode_trailer(self, position: int, crc: int) -> bytes:
        """Return what comes after a tensor's values. Only a format that holds CRCs is asked."""
        return b""

    def encode_ending(self, crcs: Sequence[int]) -> bytes:
        """Return what comes after the last tensor."""
        return b""


def is_utf8(text: str) -> bool:
    """Return whether `text` can be encoded. It cannot if it stands for bytes that were no text."""
    return text == text.encode(errors="replace").decode()
