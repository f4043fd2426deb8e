"""Writes a job's rows to stdout as CSV, in the form that RFC 4180 gives."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from ckptool.render.terminal import iter_batches, write_bytes
from ckptool.text import escape, to_json, to_json_types

_FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(rows: Sequence[Any], row_type: type[msgspec.Struct]) -> None:
    """Write a header, and then a line for each row. The columns are the keys that any of the rows has in JSON."""
    objects = msgspec.to_builtins(list(rows))
    used_keys = set().union(*objects)
    fields = msgspec.structs.fields(row_type)
    keys = [field.encode_name for field in fields if field.required or field.encode_name in used_keys]
    write_csv_lines([keys])
    for batch in iter_batches(objects):
        write_csv_lines([values.get(key) for key in keys] for values in batch)


def write_csv_lines(lines: Iterable[Iterable[object]]) -> None:
    """Write a line of cells for each list of values. A command that prints its rows as they come calls this."""
    text = io.StringIO()
    csv.writer(text).writerows([_format_cell(value) for value in line] for line in lines)
    write_bytes(text.getvalue().encode())


def defuse_formula(text: str) -> str:
    """Return `text`, after an apostrophe if a spreadsheet would otherwise run it as a formula."""
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _format_cell(value: object) -> str:
    """Return nothing for None, a number exactly, text escaped, and anything else as JSON."""
    if value is None:
        return ""
    if isinstance(value, str):
        return defuse_formula(escape(value))
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(to_json_types(value))
    return to_json(value).decode()
