"""Encode the values of `read` as text, CSV, JSON, raw bytes or npy.

A record, which is one block of a selection, is encoded from its values and its offset alone. So records can be encoded
on many threads, and a resumed job can start at any of them.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from math import prod
from typing import ClassVar

import numpy as np

from ckptool import notes
from ckptool.errors import UsageError
from ckptool.formats.output_names import find_model_suffix
from ckptool.jobs.read import OutputSelection
from ckptool.pipeline.records import Record
from ckptool.render.value_text import format_as_csv, format_as_json, format_as_text
from ckptool.tensors.dtypes import Array, array_dtype, raw_bytes, widen_to_numpy
from ckptool.tensors.selection import Shape
from ckptool.text import selection_label, to_json

_MAX_EMPTY_LISTS = 10_000_000
"""A tensor of shape [n, 0] takes no bytes in a file, but n empty lists in JSON."""


class Encoder:
    """This is the base of the output formats. A subclass is a format, and an instance encodes for one `read`."""

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    """An output file whose name has one of these endings gets this format."""
    is_binary: ClassVar[bool] = False

    def __init__(self, selections: Sequence[OutputSelection], checkpoint_path: str) -> None:
        self._selections = selections
        for selection in selections:
            self._require_encodable(selection, checkpoint_path)

    def encode(self, record: Record, values: Array) -> list[bytes | memoryview]:
        """Return the bytes of a record with these values, after a header if it is the first of its selection."""
        parts: list[bytes | memoryview] = []
        if record.offset == 0:
            parts.append(self._encode_header(record, values))
        if values.size:
            parts.append(self._encode_values(record, values))
        return parts

    def _require_encodable(self, selection: OutputSelection, checkpoint_path: str) -> None:
        """Raise `UsageError` if the format cannot hold a selection."""
        if self.is_binary and selection.value_dtype == "string":
            hint = 'Use `format="json"`, or leave it out with `exclude=`.'
            cause = f"strings cannot be written as {self.name}"
            raise UsageError(cause, path=checkpoint_path, tensor=selection.name, hint=hint)

    def _encode_header(self, record: Record, values: Array) -> bytes:
        """Return what comes before the first value of a selection."""
        return b""

    def _encode_values(self, record: Record, values: Array) -> bytes | memoryview:
        """Return the bytes of one or more values, with whatever must follow the last of them."""
        raise NotImplementedError


class TextEncoder(Encoder):
    """This writes a tab-separated line for each row of the last axis. Of several selections, each gets a title."""

    name = "text"
    suffixes = (".txt", ".tsv", ".text")

    def _encode_header(self, record: Record, values: Array) -> bytes:
        if len(self._selections) == 1:
            return b""
        selection = self._selections[record.work]
        label = selection_label(selection.name, selection.index)
        return f"# {label}\t{selection.dtype}\t{list(selection.shape)}\n".encode()

    def _encode_values(self, record: Record, values: Array) -> bytes:
        return _join_into_rows(format_as_text(values), record, separator="\t", end_row=_end_line)


class CsvEncoder(Encoder):
    """This writes a comma-separated line for each row of the last axis."""

    name = "csv"
    suffixes = (".csv",)

    def _encode_values(self, record: Record, values: Array) -> bytes:
        return _join_into_rows(format_as_csv(values), record, separator=",", end_row=_end_line)


class JsonEncoder(Encoder):
    """This writes a line for each selection: a JSON object, with the values as nested lists."""

    name = "json"
    suffixes = (".json", ".jsonl", ".ndjson")

    def _require_encodable(self, selection: OutputSelection, checkpoint_path: str) -> None:
        shape = selection.shape
        if 0 in shape and prod(shape[: shape.index(0)]) > _MAX_EMPTY_LISTS:
            cause = f"shape {list(shape)} is too many empty lists"
            raise UsageError(cause, path=checkpoint_path, tensor=selection.name)

    def _encode_header(self, record: Record, values: Array) -> bytes:
        selection = self._selections[record.work]
        fields = {"name": selection.name, "dtype": selection.dtype, "shape": selection.shape}
        if selection.index is not None:
            fields["index"] = selection.index
        open_object = to_json(fields).removesuffix(b"}") + b',"values":'
        if not values.size:
            # No values follow, so the object ends here.
            return open_object + _encode_empty_lists(selection.shape) + b"}\n"
        return open_object + b"[" * len(selection.shape)

    def _encode_values(self, record: Record, values: Array) -> bytes:
        shape = record.selection.shape
        values_per_list = [prod(shape[axis:]) for axis in range(len(shape))]

        def close_lists(written_values: int) -> str:
            """Close each list that is now full. Then open as many again, or end the object after its last value."""
            full_lists = sum(written_values % size == 0 for size in values_per_list)
            if full_lists == len(shape):
                return "]" * full_lists + "}\n"
            return "]" * full_lists + "," + "[" * full_lists

        return _join_into_rows(format_as_json(values), record, separator=",", end_row=close_lists)


class RawEncoder(Encoder):
    """This writes the bytes of the values, little-endian and in C order, and nothing else."""

    name = "raw"
    suffixes = (".raw", ".bin")
    is_binary = True

    def _encode_values(self, record: Record, values: Array) -> memoryview:
        return raw_bytes(values)


class NpyEncoder(Encoder):
    """This writes one selection as an `.npy` file, widening a dtype that the format cannot name."""

    name = "npy"
    suffixes = (".npy",)
    is_binary = True

    def __init__(self, selections: Sequence[OutputSelection], checkpoint_path: str) -> None:
        if len(selections) != 1:
            raise UsageError(f"npy holds one selection, not {len(selections)}", path=checkpoint_path)
        super().__init__(selections, checkpoint_path)
        dtype = selections[0].value_dtype
        written_dtype = _widen_dtype(array_dtype(dtype))
        if written_dtype != array_dtype(dtype):
            notes.note(f"npy has no {dtype}, so the values are widened to {written_dtype}, without loss")

    def _encode_header(self, record: Record, values: Array) -> bytes:
        fields = {"descr": _widen_dtype(values.dtype).str, "fortran_order": False, "shape": record.selection.shape}
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, fields)
        return header.getvalue()

    def _encode_values(self, record: Record, values: Array) -> memoryview:
        return raw_bytes(widen_to_numpy(values))


_FORMATS: dict[str, type[Encoder]] = {
    encoder.name: encoder for encoder in (TextEncoder, JsonEncoder, CsvEncoder, NpyEncoder, RawEncoder)
}


def choose_value_format(name: str | None, path: str | None) -> type[Encoder]:
    """Return the format called `name`. Without a name the suffix of `path` decides, and without either it is text."""
    if name is not None:
        if name not in _FORMATS:
            raise UsageError(f'no output format is called "{name}"', hint=f"Choose from {', '.join(_FORMATS)}.")
        if path is not None:
            _warn_of_misleading_suffix(path, _FORMATS[name])
        return _FORMATS[name]
    if path is None:
        return TextEncoder
    if value_format := _find_format_by_suffix(path):
        return value_format
    hint = "Add `format=`, or end the name with .txt, .json, .csv, .npy or .raw."
    raise UsageError("the name does not say which format to write", path=path, hint=hint)


def _join_into_rows(words: list[str], record: Record, *, separator: str, end_row: Callable[[int], str]) -> bytes:
    """Join the words for a record's values, which may start and stop in the middle of a row of the last axis.

    `end_row` returns what follows a row, given how many values of the selection have been written by then.
    """
    shape = record.selection.shape
    row_length = shape[-1] if shape else 1
    parts = []
    start = 0
    while start < len(words):
        left_in_row = row_length - (record.offset + start) % row_length
        stop = min(len(words), start + left_in_row)
        parts.append(separator.join(words[start:stop]))
        written_values = record.offset + stop
        parts.append(end_row(written_values) if written_values % row_length == 0 else separator)
        start = stop
    return "".join(parts).encode()


def _end_line(written_values: int) -> str:
    return "\n"


def _encode_empty_lists(shape: Shape) -> bytes:
    """Return the nested JSON lists of an array without values, such as `[[],[]]` for the shape [2, 0]."""
    if shape[0] == 0:
        return b"[]"
    return b"[" + b",".join([_encode_empty_lists(shape[1:])] * shape[0]) + b"]"


def _widen_dtype(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """Return the dtype that `widen_to_numpy` gives to values of `dtype`."""
    return widen_to_numpy(np.empty(0, dtype)).dtype


def _find_format_by_suffix(path: str) -> type[Encoder] | None:
    return next((encoder for encoder in _FORMATS.values() if path.lower().endswith(encoder.suffixes)), None)


def _warn_of_misleading_suffix(path: str, value_format: type[Encoder]) -> None:
    promised_format = _find_format_by_suffix(path)
    if promised_format is TextEncoder and not value_format.is_binary:  # CSV and JSON are text too.
        return
    if promised_format is not value_format and (promised_format or find_model_suffix(path, include_generic=False)):
        notes.warn(f"{path} is written as {value_format.name}, although its name says otherwise")
