"""Lets a job check a sparse tensor without reading its dense values."""

from collections.abc import Iterator, Sequence
from typing import Any

from ckptool.errors import CkptoolError
from ckptool.reader.blocks import Block, ChecksumProgress, Order
from ckptool.reader.tensor import Tensor
from ckptool.storage.store import Extent, Store
from ckptool.tables.checksums import PartialCrc
from ckptool.tables.sparse import SparsePiece
from ckptool.tensors.selection import Region, Selection


class StoredSparse:
    """What is stored of a tensor whose one piece is sparse. It is one block, which is checked and gives no values."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @property
    def stores(self) -> Sequence[Store]:
        return self._tensor.stores

    def iter_blocks(self, selection: Selection, order: Order, block_bytes: int, first: int = 0) -> Iterator[Block]:
        # A state of versions 1 to 3 may have stopped at any of the dense blocks, so `first` is of no account.
        yield Block(selection.region, self._tensor.nbytes or 0, last=True)

    def locate(self, region: Region) -> Sequence[Extent]:
        return ()

    def read_block(self, selection: Selection, region: Region, verify: bool) -> tuple[Any, Sequence[ChecksumProgress]]:
        piece = self._tensor.single_piece
        assert isinstance(piece, SparsePiece)
        try:
            piece.check_stored()
        except CkptoolError as error:
            raise self._tensor._name_error(error) from error.__cause__
        return None, ()

    def advance_checksum(self, progress: ChecksumProgress) -> Sequence[PartialCrc]:
        return ()
