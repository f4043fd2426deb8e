"""Lays an export out as one stream of bytes: the tensors with their headers, and then whatever follows them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from ckptool.jobs.export.plan import PlannedTensor
from ckptool.jobs.export.request import Destination
from ckptool.jobs.writing import Conversion, Encode, WritingFold, Written
from ckptool.kernels.packing import pack_nibbles
from ckptool.pipeline.journal import Journal
from ckptool.pipeline.output import JournaledOutput, open_output
from ckptool.pipeline.records import Record
from ckptool.storage.files import File
from ckptool.tables.checksums import CRC32
from ckptool.tensors.dtypes import Array, raw_bytes, widen_to_numpy
from ckptool.writers.writer import Writer


class Layout:
    """The order of an output's tensors, and the bytes around them. It is one file, unless it is a `FolderLayout`."""

    def __init__(self, destination: Destination, plan: Sequence[PlannedTensor], metadata: Mapping[str, str]) -> None:
        """Each tensor of `plan` has its file, and those of one file follow each other."""
        self._destination = destination
        self.tensors: list[PlannedTensor] = []
        """The tensors in the order in which they are written."""
        self.side_file_sources: list[File] = []
        """The files that the output depends on, besides those of the checkpoint."""
        self.notes: list[str] = []
        """What to tell the user once the output is there."""
        self._headers: list[bytes] = []
        self._writers: list[Writer] = []
        for _, group in groupby(plan, key=lambda tensor: tensor.file):
            tensors = sorted(group, key=lambda tensor: destination.writer.sort_key(tensor.dtype))
            writer = destination.writer([tensor.as_written() for tensor in tensors], metadata)
            self.tensors += tensors
            self._headers += map(writer.encode_header, range(len(tensors)))
            self._writers.append(writer)

    def measure_files(self) -> dict[str, int]:
        """Return the bytes that the headers and the values of each file take."""
        sizes: Counter[str] = Counter()
        for tensor, header in zip(self.tensors, self._headers, strict=True):
            sizes[tensor.file] += len(header) + tensor.nbytes
        return dict(sizes)

    def open(self, journal: Journal) -> JournaledOutput:
        """Open the output, and continue it where an earlier run stopped."""
        return open_output(self._destination.path, journal, force=self._destination.force)

    def make_fold(self, output: JournaledOutput) -> WritingFold:
        """Return the fold that writes the tensors."""
        conversions = [Conversion(tensor.selected.tensor, tensor.cast_to) for tensor in self.tensors]
        if not self._destination.writer.holds_crcs:
            return WritingFold(output, self._encode, conversions)
        [writer] = self._writers
        return _CrcWritingFold(output, self._encode, conversions, writer)

    def iter_ending(self, results: Sequence[Any]) -> Iterator[bytes]:
        """Yield the bytes that follow the last tensor, given the fold's results."""
        [writer] = self._writers
        if ending := writer.encode_ending([written.crc for written in results] if writer.holds_crcs else []):
            yield ending

    def _encode(self, record: Record, values: Array | list[Array]) -> list[bytes | memoryview]:
        """Return the bytes of a record's values, after a header if one is due."""
        if isinstance(values, list):  # Only a tensor of 4-bit values is read as a list of arrays.
            data = pack_nibbles(values)
        elif values.dtype.name == self.tensors[record.work].dtype:
            data = raw_bytes(values)
        else:
            data = raw_bytes(widen_to_numpy(values))
        if record.offset == 0 and self._headers[record.work]:
            return [self._headers[record.work], data]
        return [data]


class _WrittenWithCrc(Written, frozen=True, gc=False):
    """What has been written of one tensor, and its CRC so far. States save these fields."""

    crc: Annotated[int, Meta(ge=0, lt=2**32)] = 0


class _CrcWritingFold(WritingFold):
    """Keeps the CRC of each tensor as its blocks go by, and writes its trailer after the last."""

    partial_type = _WrittenWithCrc
    result_type = _WrittenWithCrc

    def __init__(
        self, output: JournaledOutput, encode: Encode, conversions: Sequence[Conversion], writer: Writer
    ) -> None:
        super().__init__(output, encode, conversions)
        self._writer = writer

    def merge(self, partial: Any, record: Record) -> Written:
        parts = record.value
        data = parts[-1]
        written = partial or _WrittenWithCrc(crc=self._writer.begin_crc(record.work))
        crc = CRC32.compute(data, written.crc) if len(data) else written.crc
        if record.last:
            parts = [*parts, self._writer.encode_trailer(record.work, crc)]
        return super().merge(replace(written, crc=crc), replace(record, value=parts))
