"""The interface through which the record reader reads a tensor, one block at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from msgspec import Struct

from ckptool.storage.read_ahead import Extent
from ckptool.storage.store import Store
from ckptool.tables.checksums import PartialCrc
from ckptool.tensors.selection import Region, Selection, Shape

Order: TypeAlias = Literal["c", "storage"]
"""Blocks follow either the C order of the values, or the order in which they lie in the files."""


class Block(Struct, gc=False):
    """A block is a few MiB of a selection. Its edges depend only on the selection, the dtype and the stored layout."""

    region: Region
    nbytes: int
    last: bool
    sequential: bool = False
    """Whether it must be read after the block before it, and not beside it."""
    tensors: int = 1
    """This is how many tensors the block holds, which is more than one only for a bundle."""


class ChecksumProgress(NamedTuple):
    """What one block has read towards the checksum of a piece that spans several blocks."""

    piece: Shape
    """This is the start of the piece, which no other piece of the tensor has."""
    spans: Sequence[PartialCrc]
    final: bool
    """Whether no later block touches the piece."""


class Readable(Protocol):
    """A readable is a tensor, or something that a job makes of tensors, such as a pair or a bundle."""

    @property
    def stores(self) -> Sequence[Store]:
        """The stores that it reads from."""

    def iter_blocks(self, selection: Selection, order: Order, block_bytes: int, first: int = 0) -> Iterator[Block]:
        """Yield the blocks from number `first` on. Every selection has at least one."""

    def locate(self, region: Region) -> Sequence[Extent]:
        """Return roughly where the small pieces lie that a block takes whole, so that their reads can be merged."""

    def read_block(self, selection: Selection, region: Region, verify: bool) -> tuple[Any, Sequence[ChecksumProgress]]:
        """Return the values in one block's region. Any thread may call this, in any order."""

    def advance_checksum(self, progress: ChecksumProgress) -> Sequence[PartialCrc]:
        """Check the checksum of a piece if `progress` is final. Otherwise return its CRCs so far, joined up."""
