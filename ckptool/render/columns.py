"""The columns of a report, and how its rows are written for a program: in a pipe, as JSON Lines or as CSV.

JSON, CSV and a notebook show every field of a row. A terminal and a pipe show what the report's list of columns names.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, get_args

import msgspec

from ckptool.render.messages import replace_keywords_with_flags
from ckptool.render.terminal import Form, Style, iter_batches, write_bytes, write_lines
from ckptool.text import escape, format_pipe_field, to_json_lines, to_json_types


class Column(NamedTuple):
    """One figure of a report: where a row has it, and how a terminal and a pipe show it."""

    title: str
    field: str | Callable[[Any], Any] | None = None
    """The row's attribute, if that is not the title, or a function of the row."""
    cell: Callable[[Any], str] | None = None
    """Formats a value for the table. Without it, a terminal does not show the column."""
    pipe: Callable[[list[Any]], Iterable[str]] | None = None
    """Formats the values of many rows at once, which is faster. Without it, a pipe does not get the column."""
    align_right: bool = False
    drop_priority: int = 0
    """A narrow terminal leaves out the columns with the highest priority first.

    A column of 0 always stays. One of 1 goes only if the table cannot fit otherwise. A higher one also goes if that
    spares many headings, or lets many more names and remarks share a line with their cells.
    """

    def list_values(self, rows: Sequence[Any]) -> list[Any]:
        get_value = self.field if callable(self.field) else attrgetter(self.field or self.title)
        return list(map(get_value, rows))


class Row(NamedTuple):
    """A row of a table, in text that is already escaped."""

    cells: Sequence[str]
    """The row's name and then its figures, which may be fewer than the columns."""
    style: Style | None = None
    remark: str = ""
    """A text that follows the last cell, or takes the next line if it does not fit."""
    details: Sequence[str] = ()
    """The lines under the row."""


class _FieldOfValue(dict[object, str]):
    """The text of each value for a pipe, which is formatted when it is first looked up."""

    def __missing__(self, value: object) -> str:
        self[value] = format_pipe_field(None if value is msgspec.UNSET else value)
        return self[value]


def format_fields(values: list[Any]) -> Iterable[str]:
    """Return words, counts or shapes for a pipe. Many rows share those, so each is formatted once."""
    return map(_FieldOfValue().__getitem__, values)


def format_names(values: list[Any]) -> Iterable[str]:
    """Return texts for a pipe that differ from row to row. Few need escaping, so all are checked at once."""
    return values if all(values) and "".join(values).isprintable() else map(format_pipe_field, values)


def format_numbers(values: list[Any]) -> list[str]:
    """Return finite numbers for a pipe. msgspec writes floats exactly, and far faster than `str`."""
    return msgspec.json.Encoder().encode_lines(values).replace(b"null", b"-").decode().splitlines()


def format_floats(values: list[Any]) -> list[str]:
    """Return floats that may be infinite for a pipe."""
    return [str(value) if isinstance(value, float) else "-" for value in values]


def _label_row(row: Any) -> str:
    name = "-" if row.name is None else row.name
    return name if row.index is None else f"{name}[{row.index}]"


NAME = Column("name", _label_row, cell=escape, pipe=format_names)
"""A tensor's name, with its index if it has one."""


def write_rows(rows: Sequence[Any], row_type: type[msgspec.Struct], columns: Sequence[Column], form: Form) -> None:
    """Write the rows in any form but a table."""
    if "error" in row_type.__struct_fields__:
        reword_errors(rows)
    if form == "json":
        _write_json_lines(rows, row_type)
    elif form == "csv":
        from ckptool.render.csv_rows import write_csv

        write_csv(rows, row_type)
    else:
        write_lines(iter_pipe_lines(rows, columns))


def reword_errors(rows: Iterable[Any]) -> None:
    """Have the error of each row name flags in place of keyword arguments."""
    for row in rows:
        if row.error:
            row.error = replace_keywords_with_flags(row.error)


def iter_pipe_lines(rows: Sequence[Any], columns: Sequence[Column]) -> Iterator[str]:
    """Yield a tab-separated line for each row. That of a row which failed ends with the error."""
    for batch in iter_batches(rows):
        fields = [column.pipe(column.list_values(batch)) for column in columns if column.pipe]
        lines = map("\t".join, zip(*fields, strict=True))
        if hasattr(batch[0], "error"):
            for row, line in zip(batch, lines, strict=True):
                yield f"{line}\t{escape(row.error)}" if row.error else line
        else:
            yield from lines


def _write_json_lines(rows: Sequence[Any], row_type: type[msgspec.Struct]) -> None:
    """Write each row as an object. msgspec would write an infinity as null, so rows near one take a slower way."""
    float_keys = [field.name for field in msgspec.structs.fields(row_type) if float in get_args(field.type)]
    for batch in iter_batches(rows):
        has_infinity = any(math.inf in map(attrgetter(key), batch) for key in float_keys)
        write_bytes(to_json_lines(to_json_types(batch) if has_infinity else batch))
