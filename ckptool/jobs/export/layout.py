"""Lays an export out as one stream of bytes: the tensors with their headers, and then whatever follows them.

The metadata in the headers is the checkpoint's own, with the user's keys set over it.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from ckptool import notes
from ckptool.errors import UsageError, join_abridged
from ckptool.jobs.export.plan import PlannedTensor
from ckptool.jobs.export.request import Destination, Request
from ckptool.jobs.writing import Conversion, Encode, WritingFold, Written
from ckptool.kernels.casting import pack_nibbles
from ckptool.patterns import compile_lazily
from ckptool.pipeline.journal import Journal
from ckptool.pipeline.output import JournaledOutput, open_output
from ckptool.pipeline.records import Record
from ckptool.reader.checkpoint import Checkpoint
from ckptool.storage.files import File
from ckptool.tables.checksums import CRC32
from ckptool.tensors.dtypes import Array, raw_bytes, widen_to_numpy
from ckptool.writers.writer import Writer, is_utf8

_DEFAULT_METADATA = {"format": "pt"}
"""`transformers` refuses a file whose metadata has no `format`."""
_FORMATS_OF_TRANSFORMERS = ("pt", "tf", "flax", "mlx")
_SHARDING_KEYS = ("DCP_SHARDING_INFO", "DCP_VERSION")
"""The keys that say which part of each tensor a rank's file holds. A reader would misplace the exported ones."""
_QUANTIZATION_KEYS = ("_quantization_metadata", "quantization_config")
_HASH_KEY = compile_lazily(
    r"""sshs_\w*hash | modelspec\.hash_\w+
    | ((model|file|weights?|tensors?|data|content|payload|state_?dict|safetensors?|checkpoint|ckpt|param(eter)?s)[._-])*
      (hash(es)?|checksums?|digests?|sha-?\d+|md5|blake[23]\w?|crc32c?|xxh\w*|autov[123])
      ([._-]?(hash(es)?|sums?|checksums?|sha\d+))?
    """,
    re.VERBOSE | re.IGNORECASE,
)
"""A hash of the file's own bytes. One of another file, such as `ss_sd_model_hash` of a LoRA's base, still holds."""
_MAX_KEYS_IN_MESSAGE = 4


class OutputLayout:
    """The order of an output's tensors, and the bytes around them: one file, unless it is a `FolderLayout`."""

    def __init__(self, destination: Destination, plan: Sequence[PlannedTensor], metadata: Mapping[str, str]) -> None:
        """Each tensor of `plan` has its file, and those of one file follow each other."""
        self._destination = destination
        self.tensors: list[PlannedTensor] = []
        """The tensors in the order in which they are written."""
        self.original_side_files: list[File] = []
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
        """Return what the engine runs on each block of values: the cast, the encoding and the write."""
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


def check_metadata(metadata: Mapping[str, str] | None, destination: Destination) -> dict[str, str]:
    """Return the keys that the user sets, or raise if the output cannot hold them."""
    checked = dict(metadata or {})
    if checked and not destination.writer.holds_metadata:
        hint = "Leave out `metadata=`, or write safetensors."
        raise UsageError(f"{destination.writer.name} cannot hold metadata", hint=hint)
    for key, value in checked.items():
        if not all(isinstance(text, str) and is_utf8(text) for text in (key, value)):
            raise UsageError(f"`metadata=` takes only text as keys and values, and not {key!r}: {value!r}")
    return checked


def plan_metadata(checkpoint: Checkpoint, request: Request) -> dict[str, str]:
    """Return the metadata for each of the output's files."""
    destination = request.destination
    kept = _read_checkpoint_metadata(checkpoint) if request.keeps_metadata else {}
    if not destination.writer.holds_metadata:
        if keys := [f'"{key}"' for key in kept if key not in _DEFAULT_METADATA]:
            listed = join_abridged(keys, _MAX_KEYS_IN_MESSAGE)
            notes.note(f"{destination.writer.name} cannot hold metadata, so this is left out: {listed}")
        return {}
    if checkpoint.catalog().quantization:
        kept = {key: value for key, value in kept.items() if key not in _QUANTIZATION_KEYS}
        if "tensor_names" in kept:  # torchao lists its tensors there, and describes each under its own name.
            kept = {key: value for key, value in kept.items() if key != "tensor_names" and '"_type"' not in value}
        if kept.get("format") == "mlx":  # Dequantized weights have the names and layouts of transformers.
            del kept["format"]
    if destination.is_folder and kept.get("format") not in _FORMATS_OF_TRANSFORMERS:
        kept.pop("format", None)
    if not request.keeps_old_plan:  # Even a plain export lays the bytes out anew.
        kept = {key: value for key, value in kept.items() if not _HASH_KEY.fullmatch(key)}
    return {**_DEFAULT_METADATA, **kept, **request.metadata}


def _read_checkpoint_metadata(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the metadata of the checkpoint's safetensors files. Where shards differ, the first counts."""
    metadata: dict[str, str] = {}
    for table in checkpoint.catalog().tables:
        if table.format != "safetensors":
            continue
        for key, value in table.read_metadata().items():
            if key not in metadata and key not in _SHARDING_KEYS:
                # Some writers store numbers or objects, which the safetensors library refuses to read.
                metadata[key] = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return metadata
