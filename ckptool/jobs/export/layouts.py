"""Lays an export out as one stream of bytes: the tensors with their headers, and then whatever follows them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, NamedTuple

from msgspec import Meta
from msgspec.structs import replace

from ckptool.jobs.export.destination import Destination
from ckptool.jobs.export.plan import PlannedTensor
from ckptool.jobs.export.side_file_names import find_kind
from ckptool.jobs.export.side_files import PlannedSideFile, iter_chunks
from ckptool.jobs.writing import Conversion, Encode, WritingFold, Written
from ckptool.kernels.packing import pack_nibbles
from ckptool.pipeline.journal import Journal
from ckptool.pipeline.output import JournaledOutput, open_folder_output, open_output
from ckptool.pipeline.records import Record
from ckptool.storage.files import File
from ckptool.storage.outputs.folder import FolderContents
from ckptool.storage.sources import ByteSource, MemorySource
from ckptool.tensors.dtypes import Array, raw_bytes, widen_to_numpy
from ckptool.writers import npz as npz_writer
from ckptool.writers import safetensors as safetensors_writer

DEFAULT_MAX_SHARD_BYTES = 5 * 1000**3


class OutputLayout:
    """The order of an output's tensors, and the bytes around them. This base is for an output of one file."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self.tensors: list[PlannedTensor] = []
        self.side_file_sources: list[File] = []
        """The output depends on these files too, besides those of the checkpoint."""
        self.notes: list[str] = []
        """What to tell the user once the output is there."""
        self._headers: dict[int, bytes] = {}
        """A header comes before the values of the tensor at each of these positions."""

    def open(self, journal: Journal) -> JournaledOutput:
        """Open the output, and continue it where an earlier run stopped."""
        return open_output(self._destination.path, journal, force=self._destination.force)

    def make_fold(self, output: JournaledOutput) -> WritingFold:
        """Return the fold that writes the tensors."""
        return WritingFold(output, self._encode, self._list_conversions())

    def iter_ending(self, results: Sequence[Any]) -> Iterator[bytes]:
        """Yield the bytes that follow the last tensor, given the fold's results."""
        return iter(())

    def _list_conversions(self) -> list[Conversion]:
        return [Conversion(tensor.selected.tensor, tensor.cast_to) for tensor in self.tensors]

    def _encode(self, record: Record, values: Array | list[Array]) -> list[bytes | memoryview]:
        """Return the bytes of a record's values, after a header if one is due."""
        if isinstance(values, list):  # Only a tensor of 4-bit values is read as a list of arrays.
            data = pack_nibbles(values)
        elif values.dtype.name == self.tensors[record.work].dtype:
            data = raw_bytes(values)
        else:
            data = raw_bytes(widen_to_numpy(values))
        if record.offset == 0 and record.work in self._headers:
            return [self._headers[record.work], data]
        return [data]


class ModelFiles(NamedTuple):
    """The tensors of one model, each of which has been given its file."""

    tensors: list[PlannedTensor]
    prefix: str = ""
    """What the files leave out of each name: that of the pipeline's part."""
    index_name: str | None = None

    def as_stored(self, tensors: Iterable[PlannedTensor]) -> list[safetensors_writer.PlannedTensor]:
        """Return tensors with the names and the files that they have within the model's own folder."""
        return [
            replace(tensor, name=tensor.name.removeprefix(self.prefix), file=os.path.basename(tensor.file))
            for tensor in tensors
        ]


class SafetensorsLayout(OutputLayout):
    """One safetensors file, or several one after another if the tensors name several."""

    def __init__(self, destination: Destination, models: Sequence[ModelFiles], metadata: Mapping[str, str]) -> None:
        super().__init__(destination)
        self._file_sizes: dict[str, int] = {}
        for model in models:
            for file, group in groupby(model.tensors, key=lambda tensor: tensor.file):
                # The widest dtypes come first, as in the reference writer, which aligns each tensor to its item size.
                tensors = sorted(group, key=lambda tensor: -safetensors_writer.BITS[tensor.dtype])
                header = safetensors_writer.encode_header(model.as_stored(tensors), metadata)
                self._headers[len(self.tensors)] = header
                self._file_sizes[file] = len(header) + sum(tensor.nbytes for tensor in tensors)
                self.tensors += tensors


class FolderLayout(SafetensorsLayout):
    """A Hugging Face folder: the shards, their indexes, and the side files."""

    def __init__(
        self,
        destination: Destination,
        models: Sequence[ModelFiles],
        metadata: Mapping[str, str],
        side_files: list[PlannedSideFile],
        list_removed: Callable[[], list[str]],
    ) -> None:
        super().__init__(destination, models, metadata)
        self._ending: dict[str, ByteSource] = {}
        for model in models:
            if name := model.index_name:
                self._ending[name] = MemorySource(name, safetensors_writer.encode_index(model.as_stored(model.tensors)))
        self._ending |= {file.name: file.content for file in side_files}
        sizes = self._file_sizes | {name: content.size for name, content in self._ending.items()}
        self.file_names = sizes.keys()
        self._contents = FolderContents(sizes, _is_entry, list_removed)

    def open(self, journal: Journal) -> JournaledOutput:
        return open_folder_output(self._destination.path, journal, self._contents, force=self._destination.force)

    def iter_ending(self, results: Sequence[Any]) -> Iterator[bytes]:
        for content in self._ending.values():
            yield from iter_chunks(content)


def _is_entry(path: str) -> bool:
    return find_kind(path) == "weights" and not safetensors_writer.is_shard_name(path)


class _WrittenMember(Written, frozen=True, gc=False):
    """What has been written of one member of a zip archive. States save these fields."""

    crc: Annotated[int, Meta(ge=0, lt=2**32)] = 0


class _NpzFold(WritingFold):
    """Keeps the CRC of each member as its blocks go by, and writes it after the last."""

    partial_type = _WrittenMember
    result_type = _WrittenMember

    def __init__(
        self, output: JournaledOutput, encode: Encode, casts: Sequence[Conversion], members: Sequence[npz_writer.Member]
    ) -> None:
        super().__init__(output, encode, casts)
        self._members = members

    def merge(self, partial: Any, record: Record) -> Written:
        parts = record.value
        member = self._members[record.work]
        written = partial or _WrittenMember(crc=member.first_crc)
        crc = npz_writer.extend_crc(written.crc, parts[-1])
        if record.last:
            parts = [*parts, member.encode_descriptor(crc)]
        return super().merge(replace(written, crc=crc), replace(record, value=parts))


class NpzLayout(OutputLayout):
    """An `.npz` file: a member for each tensor, and then the archive's directory."""

    def __init__(self, destination: Destination, plan: list[PlannedTensor]) -> None:
        super().__init__(destination)
        self.tensors = plan
        self._members = [npz_writer.Member.of(tensor.name, tensor.dtype, tensor.shape) for tensor in plan]
        self._headers = {position: member.encode_headers() for position, member in enumerate(self._members)}

    def make_fold(self, output: JournaledOutput) -> WritingFold:
        return _NpzFold(output, self._encode, self._list_conversions(), self._members)

    def iter_ending(self, results: Sequence[Any]) -> Iterator[bytes]:
        yield npz_writer.encode_directory(self._members, [written.crc for written in results])


def lay_out_file(destination: Destination, plan: list[PlannedTensor], metadata: Mapping[str, str]) -> OutputLayout:
    """Return the layout of an output that is one file."""
    for tensor in plan:
        tensor.file = os.path.basename(destination.path)
    if destination.format == "npz":
        return NpzLayout(destination, plan)
    return SafetensorsLayout(destination, [ModelFiles(plan)], metadata)
