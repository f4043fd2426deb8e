"""Makes the entries of ONNX tensors, with pieces that read their values from the model or from its external data."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import partial
from math import prod
from typing import TYPE_CHECKING

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, MissingError, UnsupportedError
from ckptool.formats.detection import Probe, diagnose_failed_download
from ckptool.formats.onnx.graph import StoredTensor, has_varints
from ckptool.formats.protobuf.pieces import RepeatedField, StringsPiece, VarintPiece, require_count
from ckptool.formats.protobuf.wire import MAX_VARINT_BYTES
from ckptool.storage.files import File
from ckptool.storage.sources import ByteSource
from ckptool.tables.pieces import EncodedPiece, PackedPiece, StridedPiece, c_strides
from ckptool.tables.sparse import SparsePiece
from ckptool.tables.table import Entry, Piece, count_values
from ckptool.tensors.dtypes import DTYPES, array_dtype
from ckptool.tensors.selection import Shape
from ckptool.tensors.tiling import divide_rounding_up

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_MAX_DIGITS = 19

_BATCH_VALUES = 16384

_BITS_OF_PACKED_DTYPE = {
    "int2": 2,
    "uint2": 2,
    "int4": 4,
    "uint4": 4,
    "float4_e2m1fn": 4,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
}


class EntryMaker:
    """The maker of the entries of one model's tensors."""

    def __init__(self, model: File, external_data: ExternalData) -> None:
        self._model = model
        self._path = model.path
        self._external_data = external_data

    def make_entry(self, tensor: StoredTensor) -> Entry:
        """Return the entry of a tensor. One that is damaged or cannot be decoded has the error in it."""
        try:
            count_values(tensor.shape, self._path)
        except CorruptError as error:
            return Entry(tensor.dtype, (), (), error=error)
        try:
            piece = self._make_piece(tensor)
        except (CorruptError, UnsupportedError) as error:
            return Entry(tensor.dtype, tensor.shape, (), error=error.without_traceback())
        storage = (piece.file, piece.position) if tensor.external else None
        return Entry(tensor.dtype, tensor.shape, (piece,), nbytes=_count_bytes(tensor), storage=storage)

    def _make_piece(self, tensor: StoredTensor) -> Piece:
        if tensor.dtype == "undefined":
            raise CorruptError("it has no dtype", path=self._path)
        if tensor.dtype not in DTYPES:
            raise UnsupportedError(f"values of dtype {tensor.dtype} cannot be decoded", path=self._path)
        if tensor.is_segment:
            raise UnsupportedError("it is stored in segments, which ONNX itself does not read", path=self._path)
        if tensor.sparse:
            return self._make_sparse_piece(tensor, *tensor.sparse)
        if tensor.dtype == "string":
            return self._make_strings_piece(tensor)
        if tensor.typed and has_varints(tensor.dtype):
            return self._make_varint_piece(tensor, tensor.typed)
        source, offset = self._locate_bytes(tensor)
        if tensor.dtype in _BITS_OF_PACKED_DTYPE:
            return _unpack(tensor, StridedPiece(source.path, (0,), (_count_bytes(tensor),), source, offset, "uint8"))
        return StridedPiece(source.path, _origin(tensor.shape), tensor.shape, source, offset, tensor.dtype)

    def _locate_bytes(self, tensor: StoredTensor) -> tuple[ByteSource, int]:
        """Return the source and offset of values that are stored as they lie in memory, and check their size."""
        nbytes = _count_bytes(tensor)
        if tensor.external is not None and nbytes:
            return self._external_data.locate(tensor.external, nbytes)
        stored = tensor.typed or tensor.raw
        stored_bytes = stored.size if stored else 0
        if stored_bytes != nbytes:
            raise CorruptError(f"it has {stored_bytes} bytes of values where its shape needs {nbytes}", path=self._path)
        if tensor.typed:
            return tensor.typed.locate()
        return self._model, (tensor.raw or tensor.message).start

    def _make_varint_piece(self, tensor: StoredTensor, varints: RepeatedField) -> Piece:
        """Return the piece of varints that each hold one value, or one byte of packed 2-bit or 4-bit values."""
        is_packed = _BITS_OF_PACKED_DTYPE.get(tensor.dtype) in (2, 4)
        dtype, shape = ("uint8", (_count_bytes(tensor),)) if is_packed else (tensor.dtype, tensor.shape)
        count = prod(shape)
        if not count <= varints.size <= count * MAX_VARINT_BYTES:
            raise CorruptError(f"{varints.size} bytes cannot be its {count} stored values", path=self._path)
        source, offset = varints.locate()
        piece = VarintPiece(self._path, _origin(shape), shape, source, offset, varints.size, dtype=dtype)
        return _unpack(tensor, piece) if is_packed else piece

    def _make_strings_piece(self, tensor: StoredTensor) -> Piece:
        require_count(tensor.typed.count if tensor.typed else 0, prod(tensor.shape), self._path)
        return StringsPiece(
            self._path,
            _origin(tensor.shape),
            tensor.shape,
            source=self._model,
            offset_bytes=tensor.message.start,
            nbytes=tensor.message.size,
            field_number=tensor.typed.first.number if tensor.typed else 0,
        )

    def _make_sparse_piece(self, tensor: StoredTensor, values: StoredTensor, indices: StoredTensor) -> Piece:
        count = count_values(values.shape, self._path)
        fitting_shapes = [(count,), (count, len(tensor.shape))] if tensor.shape else [(count,)]
        has_integer_indices = indices.dtype in ("int8", "int16", "int32", "int64")
        if values.shape != (count,) or indices.shape not in fitting_shapes or not has_integer_indices:
            cause = f"its sparse indices, {indices.dtype} {list(indices.shape)}, do not fit its {count} values"
            raise CorruptError(cause, path=self._path)
        zero_bytes = (prod(tensor.shape) - count) * DTYPES[tensor.dtype].item_bytes
        limits.require_within(zero_bytes, limits.MAX_UNSTORED_BYTES, "bytes of zeros that are not stored", self._path)
        values_piece = self._make_piece(values)
        return _SparsePiece(
            values_piece.file,
            _origin(tensor.shape),
            tensor.shape,
            dtype=tensor.dtype,
            values=values_piece,
            indices=self._make_piece(indices),
        )


def _origin(shape: Shape) -> Shape:
    return (0,) * len(shape)


def _count_bytes(tensor: StoredTensor) -> int:
    """Return the size of the values as `raw_data` would hold them, or that of the text of strings.

    That of a sparse tensor is the size of its stored values and their indices.
    """
    if tensor.sparse:
        return sum(map(_count_bytes, tensor.sparse))
    if tensor.dtype == "string":
        return tensor.typed.size if tensor.typed else 0
    bits = _BITS_OF_PACKED_DTYPE.get(tensor.dtype, 8 * DTYPES[tensor.dtype].item_bytes)
    return divide_rounding_up(prod(tensor.shape) * bits, 8)


def _unpack(tensor: StoredTensor, packed: Piece) -> Piece:
    bits = _BITS_OF_PACKED_DTYPE[tensor.dtype]
    return PackedPiece(packed.file, _origin(tensor.shape), tensor.shape, packed=packed, dtype=tensor.dtype, bits=bits)


class ExternalData:
    """The files that `locations` name, each relative to the folder of `model`, which it may not leave."""

    def __init__(self, model: File, locations: Iterable[str]) -> None:
        self._model = model
        self._refusals: dict[str, CkptoolError] = {}
        self._needed_bytes: dict[File, int] = {}
        distinct = [location for location in dict.fromkeys(locations) if location]
        limits.require_within(len(distinct), limits.MAX_SHARDS, "files of external data", model.path)
        paths = {}
        for location in distinct:
            try:
                paths[location] = model.store.resolve_reference(model.path, location, raw=True)
            except UnsupportedError as error:
                self._refusals[location] = error
        self.files = dict(zip(paths, model.store.map(partial(File, model.store), paths.values()), strict=True))
        """The file, which may be absent, of each location that may be opened."""

    def locate(self, external: dict[str, str], nbytes: int) -> tuple[File, int]:
        """Return the file and offset of the `nbytes` that a tensor's `external_data` describes."""
        location = external.get("location")
        if not location:
            raise CorruptError("its external data has no location", path=self._model.path)
        if location in self._refusals:
            raise self._refusals[location].for_tensor(None)
        file = self.files[location]
        if file.exists and not file.is_regular:
            raise CorruptError("not a regular file", path=file.path)
        offset = self._parse_count(external, "offset")
        length = self._parse_count(external, "length")
        if length not in (0, nbytes):  # The length is optional.
            cause = f"its external data has {length} bytes where its shape needs {nbytes}"
            raise CorruptError(cause, path=self._model.path)
        self._needed_bytes[file] = max(self._needed_bytes.get(file, 0), offset + nbytes)
        return file, offset

    def _parse_count(self, external: dict[str, str], key: str) -> int:
        text = external.get(key, "").strip() or "0"
        if not (text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS):
            raise CorruptError(f'the {key} of its external data is "{text}"', path=self._model.path)
        return int(text)

    def diagnose_files(self) -> tuple[list[CkptoolError], dict[str, CkptoolError]]:
        """Return an error for each file that lacks bytes which were located in it.

        Also return, by path, the errors of those that hold no values at all, such as a Git LFS pointer.
        """
        problems = []
        unusable: dict[str, CkptoolError] = {}
        for file, needed_bytes in self._needed_bytes.items():
            error = file.missing_bytes_error(needed_bytes)
            if isinstance(error, MissingError):
                error.hint = "It holds the model's external data: copy or download it too."
                unusable[file.path] = error
            elif error and file.exists and (failed_download := diagnose_failed_download(Probe(file))):
                error = unusable[file.path] = failed_download
            if error:
                problems.append(error)
        return problems, unusable


class _SparsePiece(EncodedPiece, SparsePiece):
    """A tensor that is zero, or the empty string, but for `values` at `indices`, which ascend.

    Each index is a position in C order, or a row with a number for each axis. The first read checks them all, and notes
    where each batch of them begins.
    """

    dtype: str
    values: Piece
    indices: Piece
    first_positions: list[int] | None = None

    @property
    def parts(self) -> Sequence[Piece]:
        return self.indices, self.values

    def check_indices(self) -> None:
        self._load_first_positions()

    def damage(self) -> CkptoolError | None:
        return self.values.damage() or self.indices.damage()

    @property
    def position(self) -> int:
        return self.values.position

    def read_run(self, start: int, stop: int) -> Array:
        import numpy as np

        first_positions = self._load_first_positions()
        dense = np.zeros(stop - start, array_dtype(self.dtype))
        if self.dtype == "string":
            dense[:] = b""
        for batch in range(max(0, bisect_right(first_positions, start) - 1), bisect_left(first_positions, stop)):
            first = batch * _BATCH_VALUES
            positions = self._read_positions(first)
            low, high = np.searchsorted(positions, [start, stop]).tolist()
            if low < high:
                dense[positions[low:high] - start] = self.values.read((range(first + low, first + high),))
        return dense

    def _read_positions(self, first: int) -> Array:
        """Return the positions in C order of the batch of values that begins with the value numbered `first`."""
        import numpy as np

        count, *axes = self.indices.shape
        rows = range(first, min(first + _BATCH_VALUES, count))
        indices = self.indices.read((rows, *map(range, axes))).astype(np.int64)
        bounds = self.shape if axes else np.prod(self.shape)
        if (indices < 0).any() or (indices >= bounds).any():
            raise CorruptError(f"a sparse index lies outside the shape {list(self.shape)}", path=self.file)
        return indices @ np.array(c_strides(self.shape), np.int64) if axes else indices

    def _load_first_positions(self) -> list[int]:
        if self.first_positions is None:
            first_positions = []
            previous = -1
            for first in range(0, self.values.shape[0], _BATCH_VALUES):
                positions = self._read_positions(first)
                if positions[0] <= previous or (positions[1:] <= positions[:-1]).any():
                    raise CorruptError("its sparse indices do not ascend", path=self.file)
                first_positions.append(int(positions[0]))
                previous = int(positions[-1])
            self.first_positions = first_positions
        return self.first_positions
