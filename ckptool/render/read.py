"""Encodes the values of `ckptool read` as text, CSV, JSON, raw bytes or npy, and prints their preview on a terminal.

A record, which is one block of a selection, is encoded from its values and its offset alone. So records can be encoded
on many threads, and a resumed job can start at any of them.
"""

from __future__ import annotations

import csv
import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from math import prod
from typing import Any, ClassVar

import msgspec
import numpy as np

from ckptool import notes
from ckptool.errors import UsageError
from ckptool.formats.registry import find_model_suffix
from ckptool.jobs.read import OutputSelection, Preview
from ckptool.pipeline.records import Record
from ckptool.render.csv_rows import defuse_formula
from ckptool.render.tables import iter_paragraph_lines
from ckptool.render.terminal import apply_style, write_lines
from ckptool.render.wrapping import get_screen_width
from ckptool.tensors.dtypes import Array, array_dtype, raw_bytes, widen_to_numpy
from ckptool.tensors.selection import Shape
from ckptool.text import escape_value, selection_label, to_json, to_json_types

_MAX_EMPTY_LISTS = 10_000_000
"""A tensor of shape [n, 0] takes no bytes in a file, but n empty lists in JSON."""

_MAX_STRING_CHARACTERS = 200
_MAX_COLUMN_WIDTH = 26
_OMITTED_VALUES = "..."
_OMITTED_CHARACTERS = "…"


class Encoder:
    """The base of the output formats. A subclass is a format, and an instance encodes for one `read`."""

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    """The endings by which an output file gets this format."""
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


class _TextEncoder(Encoder):
    """A tab-separated line for each row of the last axis. Of several selections, each gets a title."""

    name = "text"
    suffixes = (".txt", ".tsv", ".text")

    def _encode_header(self, record: Record, values: Array) -> bytes:
        if len(self._selections) == 1:
            return b""
        selection = self._selections[record.work]
        label = selection_label(selection.name, selection.index)
        return f"# {label}\t{selection.dtype}\t{list(selection.shape)}\n".encode()

    def _encode_values(self, record: Record, values: Array) -> bytes:
        return _join_into_rows(format_as_text(values), record, "\t".join, separator="\t", end_row=_end_line)


class _CsvEncoder(Encoder):
    """A comma-separated line for each row of the last axis."""

    name = "csv"
    suffixes = (".csv",)

    def _encode_values(self, record: Record, values: Array) -> bytes:
        return _join_into_rows(_format_as_csv(values), record, ",".join, separator=",", end_row=_end_line)


class _JsonEncoder(Encoder):
    """A line for each selection: a JSON object, with the values as nested lists."""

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

        return _join_into_rows(_list_json_items(values), record, _join_as_json, separator=",", end_row=close_lists)


class _RawEncoder(Encoder):
    """The bytes of the values, little-endian and in C order, and nothing else."""

    name = "raw"
    suffixes = (".raw", ".bin")
    is_binary = True

    def _encode_values(self, record: Record, values: Array) -> memoryview:
        return raw_bytes(values)


class _NpyEncoder(Encoder):
    """One selection as an `.npy` file. A dtype that the format cannot name is widened."""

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
    encoder.name: encoder for encoder in (_TextEncoder, _JsonEncoder, _CsvEncoder, _NpyEncoder, _RawEncoder)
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
        return _TextEncoder
    if value_format := _find_format_by_suffix(path):
        return value_format
    hint = "Add `format=`, or end the name with .txt, .json, .csv, .npy or .raw."
    raise UsageError("the name does not say which format to write", path=path, hint=hint)


def _join_into_rows(
    items: list[Any], record: Record, join: Callable[[list[Any]], str], *, separator: str, end_row: Callable[[int], str]
) -> bytes:
    """Join the items for a record's values, which may start and stop in the middle of a row of the last axis.

    `join` gives the text of some items of one row, with `separator` between them.
    `end_row` returns what follows a row, given how many values of the selection have been written by then.
    """
    shape = record.selection.shape
    row_length = shape[-1] if shape else 1
    parts = []
    start = 0
    while start < len(items):
        left_in_row = row_length - (record.offset + start) % row_length
        stop = min(len(items), start + left_in_row)
        parts.append(join(items[start:stop]))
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
    if promised_format is _TextEncoder and not value_format.is_binary:  # CSV and JSON are text too.
        return
    if promised_format is not value_format and (promised_format or find_model_suffix(path, include_generic=False)):
        notes.warn(f"{path} is written as {value_format.name}, although its name says otherwise")


def format_as_text(values: Array) -> list[str]:
    """Return each number or string, in C order, as a word that holds no tab and no line break."""
    if values.dtype == object:
        return [escape_value(value) for value in values.flat]
    return format_numbers(values)


def _format_as_csv(values: Array) -> list[str]:
    """Return each number or string, in C order, as a cell of a CSV file."""
    if values.dtype == object:
        return [_format_csv_string(value) for value in values.flat]
    return format_numbers(values)


def _list_json_items(values: Array) -> list[Any]:
    """Return each value, in C order, as an item for `_join_as_json`. A float becomes the double that equals it."""
    flat = widen_to_numpy(values).reshape(-1)
    items: list[Any] = flat.tolist()
    if flat.dtype == object or flat.dtype.kind == "c":
        return [msgspec.Raw(to_json(item)) for item in items]
    if flat.dtype.kind == "f":
        for position in _find_nonfinite(flat):
            items[position] = to_json_types(items[position])
    return items


def _join_as_json(items: list[Any]) -> str:
    return msgspec.json.encode(items)[1:-1].decode()


def format_numbers(values: Array) -> list[str]:
    """Return each number, in C order, in the fewest digits that give it back. Narrow floats are written as float32."""
    flat = values.reshape(-1)
    if flat.itemsize <= 2:
        bit_patterns = flat.view(f"u{flat.itemsize}")
        words: list[str] = _format_every_bit_pattern(flat.dtype)[bit_patterns].tolist()
        return words
    if flat.dtype.kind == "c" or not flat.size:
        return [str(value) for value in flat]
    import orjson

    # msgspec has no float32, and would write 17 digits where 8 do. NumPy finds the digits several times as slowly.
    words = orjson.dumps(np.ascontiguousarray(flat), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].decode().split(",")
    # orjson writes a NaN or an infinity as null.
    for position in _find_nonfinite(flat):
        words[position] = str(flat[position])
    return words


@cache
def _format_every_bit_pattern(dtype: np.dtype[np.generic]) -> Array:
    """Return the text of every value of a dtype of one or two bytes, in an array that its bits index."""
    bit_patterns = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    with np.errstate(all="ignore"):
        values = bit_patterns != 0 if dtype == np.bool_ else widen_to_numpy(bit_patterns.view(dtype))
        if values.dtype == np.float16:
            values = values.astype(np.float32)
    return np.array([str(value) for value in values], object)


def _format_csv_string(value: bytes) -> str:
    """Return a string as a CSV cell, after an apostrophe if a spreadsheet would otherwise run it as a formula."""
    text = defuse_formula(escape_value(value))
    cell = io.StringIO()
    csv.writer(cell, lineterminator="").writerow([text])
    return cell.getvalue()


def _find_nonfinite(flat: Array) -> list[int]:
    positions: list[int] = np.flatnonzero(~np.isfinite(flat)).tolist()
    return positions


def print_previews(previews: Iterable[Preview]) -> None:
    """Print each preview under a title, and say so where it is abridged."""
    write_lines(_iter_preview_lines(previews))


def _iter_preview_lines(previews: Iterable[Preview]) -> Iterator[str]:
    for preview in previews:
        selection = preview.selection
        title = f"{selection_label(selection.name, selection.index)}  {selection.dtype}  {list(selection.shape)}"
        yield from iter_paragraph_lines(title, "bold")
        cells = _format_cells(preview)
        yield _align_cells(cells)
        if any(cell.endswith((_OMITTED_VALUES, _OMITTED_CHARACTERS)) for cell in cells.flat):
            yield apply_style(f"Abridged from {prod(selection.shape):,} values: --full or a pipe gives all.", "dim")


def _format_cells(preview: Preview) -> Array:
    """Return an array of the text for each position of the preview."""
    if preview.values.dtype == object:
        texts = [_quote_string(value) for value in preview.values]
    else:
        texts = format_numbers(preview.values)
    cells = np.full(preview.is_shown.shape, _OMITTED_VALUES, object)
    cells[preview.is_shown] = np.array(texts, object)
    return cells


def _quote_string(value: bytes) -> str:
    """Return a string value in quotes, or only its start if it is long."""
    # A character takes at most four bytes, so this is enough to tell whether there are too many.
    text = escape_value(value[: 4 * (_MAX_STRING_CHARACTERS + 1)])
    if len(text) <= _MAX_STRING_CHARACTERS:
        return f'"{text}"'
    return f'"{text[:_MAX_STRING_CHARACTERS]}{_OMITTED_CHARACTERS}'


def _align_cells(cells: Array) -> str:
    """Lay the cells out in nested brackets, as NumPy prints an array."""
    widest = max((len(cell) for cell in cells.flat), default=0)
    width = min(widest, _MAX_COLUMN_WIDTH)
    return np.array2string(
        cells,
        max_line_width=get_screen_width(),
        threshold=sys.maxsize,
        formatter={"all": lambda cell: str(cell).rjust(width)},
    )
