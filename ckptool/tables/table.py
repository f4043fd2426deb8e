"""What an open function returns: the tensors of one file, and the pieces of them that it holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, TypeAlias, final

from msgspec import Struct

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, UnsupportedError
from ckptool.storage.files import File
from ckptool.storage.sources import ByteSource
from ckptool.storage.store import Extent
from ckptool.tables.checksums import Checksum, PartialCrc
from ckptool.tensors.names import SavedRole
from ckptool.tensors.selection import Region, Shape

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array


class Piece(Struct):
    """A box of a tensor that is stored in one place. A format subclasses it, with `read` at the least."""

    file: str
    start: Shape
    shape: Shape

    def read(self, region: Region) -> Array:
        """Return the values in `region`, whose ranges ascend, are not empty, and count from the piece's start.

        The array has an axis for each range and the machine's byte order. Any thread may call this.
        """
        raise NotImplementedError

    def read_with_crc(self, region: Region) -> tuple[Array, PartialCrc | None]:
        """Return what `read` does, and the CRC of the bytes read, which spares `check` reading them again."""
        return self.read(region), None

    def check(self, spans: Sequence[PartialCrc]) -> None:
        """Raise unless the stored checksum matches. `spans` are the CRCs of the bytes that have been read already."""
        if checksum := self.checksum():
            checksum.check(spans)

    def for_verifying(self) -> Piece:
        """Return the piece to read in its place when verifying. One with copies on other ranks reads them all."""
        return self

    def checksum(self) -> Checksum | None:
        """Return the stored CRC that covers the piece, if there is one."""
        return None

    def crc_of_values(self) -> int | None:
        """Return the stored CRC if it covers just these values in C order, so that it tells copies apart unread."""
        return None

    def damage(self) -> CkptoolError | None:
        """Return why the piece cannot be read whole, if that is known without reading it."""
        return None

    @property
    def has_checksum(self) -> bool:
        """Whether reading it whole and calling `check` would notice a flipped bit."""
        return self.checksum() is not None

    def is_under_checksums(self, covered_files: Collection[str]) -> bool:
        """Return whether a checksum covers all of it: its own, or that of a whole file among `covered_files`."""
        return self.has_checksum or self.file in covered_files

    @property
    def checked_on_read(self) -> bool:
        """Whether a whole read checks it. A part of what a large checksum covers is checked only on request."""
        return True

    @property
    def is_cheap_to_check(self) -> bool:
        """Whether it has a checksum that covers so little that any read checks it, even that of one value."""
        checksum = self.checksum()
        return checksum is not None and checksum.is_small

    @property
    def position(self) -> int:
        """The byte of its file near which it begins. This orders the reads, and lets small ones be merged."""
        return 0

    def locate(self, nbytes: int) -> Sequence[Extent]:
        """Return about what a whole read of it takes from its file, given that its values have `nbytes`."""
        position = self.position
        return ((self.file, position, position + nbytes),)

    @property
    def axes(self) -> Sequence[int]:
        """Its axes, from the one that varies slowest in storage to the fastest."""
        return range(len(self.shape))

    @property
    def chunk(self) -> Shape | None:
        """The shape of the boxes that have to be decoded as one, if there are such."""
        return None

    @property
    def sequential(self) -> bool:
        """Whether its blocks are cheap only when read one after another."""
        return False

    @property
    def is_costly_to_decode(self) -> bool:
        """Whether slices should keep the values around them. Such a piece defines `list_sources` too."""
        return False

    def list_sources(self, region: Region) -> Sequence[ByteSource]:
        """Return what the values in `region` are read from, or nothing if that is unknown."""
        return ()


@final
class BrokenPiece(Piece):
    """A box whose values are known to be lost."""

    error: CkptoolError

    def read(self, region: Region) -> Array:
        raise self.error.for_tensor(None)

    def damage(self) -> CkptoolError:
        return self.error


class Entry(Struct):
    """One tensor, as far as one file knows it."""

    dtype: str
    shape: Shape
    """The shape of the whole tensor, of which other files may hold other pieces."""
    pieces: Sequence[Piece]
    nbytes: int | None = None
    """The size of the pieces here, in the stored dtype and before compression."""
    reads_as: str | None = None
    """The dtype that the values read as, where decoding changes it."""
    error: CkptoolError | None = None
    """Why its values are refused. An `UnsupportedError` means that nothing is wrong with the file."""
    storage: Hashable = None
    """What is equal for the tensors of one file that share their bytes."""
    role: SavedRole | None = None
    """Its role, as far as the structure of the file shows it. Otherwise its name decides."""


class ScaledCodes(Struct, kw_only=True):
    """A weight whose file declares its values to be `(code - zero point) * scale`."""

    stored_names: Sequence[str]
    """The entries of the table that it takes the place of, the codes first."""
    codes: Entry
    """The weight takes its role, and its `storage`, which two weights may share only if their scales are equal."""
    scales: Entry
    """One for each block, in C order and in any shape."""
    zero_points: Entry | None = None
    """One for each scale, or one for all."""
    block: Shape = ()
    """The shape of the boxes of codes that share a scale. Without it, all of them do."""
    factors: list[Entry] = []
    """Single numbers by which every scale is multiplied."""
    is_transposed: bool = False
    """Whether the values are shown with the last two axes of the codes swapped."""


def channel_block(shape: Shape, axis: int) -> Shape:
    """Return the block of codes that have one scale for each index of `axis`."""
    return tuple(1 if index == axis else size for index, size in enumerate(shape))


class RankShare(Struct):
    """How one rank's file fits into a distributed save. `rank_shares.py` has the kinds."""

    world_size: int


class Table(Struct):
    """The tensors of one file by name, with whatever else opening the file has found."""

    format: str
    entries: dict[str, Entry]
    files: Sequence[File] = ()
    """The files on which the table depends, absent ones too. A change to one outdates the table."""
    read_metadata: Callable[[], dict[str, Any]] = dict
    """A function that returns what is stored beside the tensors, as plain data. Only `info` calls it."""
    problems: Sequence[CkptoolError] = ()
    """The damage that opening found, other than the entries' errors."""
    complete: bool = True
    """False if damage may have hidden the names of some tensors."""
    notes: Sequence[str] = ()
    """What the format has to tell the user, which is no damage."""
    checksums: Sequence[Checksum] = ()
    """Those that cover many tensors at once, and so are checked only on request."""
    checksums_cover_values: bool = False
    """Whether those checksums together cover every tensor of the file."""
    is_lone_array: bool = False
    """Whether the file is one array with no name of its own."""
    pickle_globals: Collection[str] | None = None
    """The dotted names to which the file's pickles refer. A file with no pickle has None."""
    rank_share: RankShare | None = None
    """What a rank's file says about its place. Its `notes` then hold only while it is opened alone."""
    has_replicas: bool = False
    """Whether the table is that of several ranks, each of which may have saved its own copy of a tensor."""
    scaled_codes: Mapping[str, ScaledCodes | UnsupportedError] = {}
    """The quantized weights that the file itself declares, by the names under which their values are shown.

    An entry whose codes cannot be decoded has the reason, under its own name.
    """
    activation_scales: Collection[str] = ()
    """Further scales and zero points, such as those of activations, which are not shown beside those values."""
    read_output_axes: Callable[[], Mapping[str, int]] = dict
    """A function that returns the axis of each linear layer's outputs, by its weight, if the file holds a graph."""
    read_modules: Callable[[], Mapping[str, str]] = dict
    """A function that returns the module in which each weight is used, if a graph names it."""
    state_dicts: Sequence[str] = ()
    """The prefixes under each of which the file's structure shows one module's names. One may be ""."""
    read_metadata_under: Callable[[Collection[str]], dict[str, Any]] | None = None
    """A function for the metadata under some top-level keys, if the format can pass over the rest, such as a log."""


OpenFunction: TypeAlias = Callable[[str], Table]
"""A function that takes the path of one file and returns its table."""


def count_values(shape: Shape, path: str, tensor: str | None = None) -> int:
    """Return the number of values in a shape that a file gives, and refuse a shape that no array could have."""
    if len(shape) > limits.MAX_RANK:
        cause = f"impossible shape: it has {len(shape)} axes, and the limit is {limits.MAX_RANK}"
        raise CorruptError(cause, path=path, tensor=tensor)
    count = prod(shape)
    # An empty array is refused too if its other axes are impossibly long.
    count_without_empty_axes = count if count else prod(size for size in shape if size)
    if (shape and min(shape) < 0) or count_without_empty_axes > limits.MAX_VALUES:
        raise CorruptError(f"impossible shape {list(shape)}", path=path, tensor=tensor)
    return count


def forget_unshared_storages(entries: dict[str, Entry]) -> None:
    """Clear `storage` in each entry that shares its storage with no other."""
    user_counts = Counter(entry.storage for entry in entries.values())
    for entry in entries.values():
        if user_counts[entry.storage] == 1:
            entry.storage = None
