"""The report that a job returns: its rows, their order, the errors behind those that failed, and its verdict."""

from __future__ import annotations

import copy
import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from itertools import islice
from types import UnionType
from typing import Any, Generic, NamedTuple, Protocol, SupportsIndex, TypeVar, Union, get_args, get_origin, overload

import msgspec
from msgspec import Struct
from msgspec.structs import fields

from ckptool import exit_codes
from ckptool.errors import CkptoolError, UnsupportedError, UsageError
from ckptool.jobs.notebook_display import Displayable
from ckptool.notes import Note
from ckptool.text import escape, format_count

AnyRowT = TypeVar("AnyRowT")

RowsT = TypeVar("RowsT", bound=list[Any])


class _Row(Protocol):
    error: str | None


RowT = TypeVar("RowT", bound=_Row)
"""The type of a row that can fail."""


_MAX_ROWS_IN_REPR = 5
_ABRIDGER = reprlib.Repr()
_ABRIDGER.maxlevel = 2
_ABRIDGER.maxtuple = 16
_ABRIDGER.maxstring = _ABRIDGER.maxother = 300


def abridge_result(result: Struct) -> str:
    """Return the `repr` of a result that may hold long lists, with only their first items."""
    values = {name: getattr(result, name) for name in result.__struct_fields__}
    parts = [f"{name}={_ABRIDGER.repr(value)}" for name, value in values.items() if value is not msgspec.UNSET]
    return f"{type(result).__name__}({', '.join(parts)})"


class FailedRow(Generic[RowT]):
    """A row with the error that it reports, which is still an object. `Report` writes the message into the row."""

    def __init__(self, row: RowT, error: CkptoolError) -> None:
        self.row = row
        self.error = error.without_traceback()


class Verdict(NamedTuple):
    """The sentence that ends a command's output, and the exit code that goes with it."""

    text: str
    exit_code: int
    is_clean: bool
    """Whether all was examined and nothing was found. A job that does not check exits with 0 even if not."""
    parts: Mapping[str, Verdict] = {}
    """The verdict on each series, where a trend has several."""

    @classmethod
    def of(
        cls, text: str, *, has_error: bool = False, has_gap: bool = False, has_finding: bool = False, check: bool = True
    ) -> Verdict:
        """Return the verdict of any job. `has_gap` means that something selected was not examined, or nothing was."""
        exit_code = 0
        if has_error or (check and has_gap):
            exit_code = exit_codes.ERROR
        elif check and has_finding:
            exit_code = exit_codes.FINDING
        return cls(text, exit_code, is_clean=not (has_error or has_gap or has_finding))


class Report(list[AnyRowT], Displayable):
    """A job's rows, as a list that a notebook shows as a table. A row that failed has a message as its `error`."""

    def __init__(self, rows: Iterable[AnyRowT | FailedRow[Any]] = ()) -> None:
        super().__init__()
        self.errors: list[CkptoolError] = []
        """The error of each row that failed, in the order in which the job gave the rows."""
        self.notes: list[str] = []
        """What the command prints as notes and warnings."""
        self.row_notes: list[Note] = []
        """Those of the notes that put into words what the rows hold."""
        self.outcome = Verdict.of("")
        """The verdict, which the job sets once it has all its rows."""
        self.renames: list[str] = []
        """If `diff` has found a rule that lines A up with B, all the `rename=` that do so, the given ones first."""
        self.command: str | None = None
        """The `export` command with which `diff` with `keys=True` would mend A, if that has files."""
        for row in rows:
            if isinstance(row, FailedRow):
                row.row.error = str(row.error)
                self.append(row.row)
                self.errors.append(row.error)
            else:
                self.append(row)

    def __repr__(self) -> str:
        """Return the verdict and the first rows. `list(report)` shows them all."""
        lines = [f"<Report of {format_count(len(self), 'row')}: {escape(self.verdict)}"]
        for row in islice(self, _MAX_ROWS_IN_REPR):
            lines.append(abridge_result(row) if isinstance(row, Struct) else repr(row))
        if len(self) > _MAX_ROWS_IN_REPR:
            lines.append(f"... and {len(self) - _MAX_ROWS_IN_REPR:,} more")
        return "\n  ".join(lines) + ">"

    def add_row_notes(self, row_notes: Sequence[Note]) -> None:
        self.row_notes += row_notes
        self.notes += [note.text for note in row_notes]

    @property
    def verdict(self) -> str:
        """The sentence that ends the command's output."""
        return self.outcome.text

    @property
    def exit_code(self) -> int:
        """The code with which the command exits."""
        return self.outcome.exit_code

    @overload
    def __getitem__(self, index: SupportsIndex) -> AnyRowT: ...

    @overload
    def __getitem__(self, index: slice) -> Report[AnyRowT]: ...

    def __getitem__(self, index: SupportsIndex | slice) -> AnyRowT | Report[AnyRowT]:
        """Return a row, or for a slice a report of those rows and their errors, with the verdict on the whole."""
        if not isinstance(index, slice):
            return super().__getitem__(index)
        part = Report(super().__getitem__(index))
        part.notes = self.notes
        part.row_notes = self.row_notes
        part.outcome = self.outcome
        part.renames = self.renames
        part.command = self.command
        messages = {getattr(row, "error", None) for row in part}
        part.errors = [error for error in self.errors if str(error) in messages]
        return part

    def to_pandas(self) -> Any:
        """Return the rows as a `pandas.DataFrame`, with their JSON keys as its columns."""
        try:
            pandas = import_module("pandas")
        except ImportError as error:
            cause = "`to_pandas()` needs pandas, which is not installed"
            raise UnsupportedError(cause, hint="Run `pip install pandas`.") from error
        records = to_records(self)
        return pandas.DataFrame(records, columns=list_keys(self, records))


class RowOrder:
    """The rows that `sort=` and `top=` show, and their order. Make it before the job, to refuse a bad key early."""

    def __init__(self, row_type: type[Struct], *, sort: str | None = None, top: int | None = None) -> None:
        if sort is not None and sort not in (keys := _list_numeric_keys(row_type)):
            raise UsageError(f'`sort=` cannot be "{sort}"', hint=f"Choose from {', '.join(keys)}.")
        if top is not None and top < 1:
            raise UsageError("`top=` must be at least 1")
        self.sort = sort
        self.top = top

    def apply(self, rows: RowsT) -> RowsT:
        """Return `rows`, or a copy that is sorted or cut. The copy of a `Report` has the errors of all its rows."""
        if self.sort is None and self.top is None:
            return rows
        shown = copy.copy(rows)
        if (key := self.sort) is not None:
            shown.sort(key=lambda row: _rank_figure(getattr(row, key)))
        if self.top is not None:
            del shown[self.top :]
        return shown


def to_records(rows: Sequence[Any]) -> list[dict[str, Any]]:
    """Return each row as a dict with its JSON keys. Shapes stay tuples, and a NaN stays a float."""
    records: list[dict[str, Any]] = msgspec.to_builtins(list(rows))
    return records


def list_keys(rows: Sequence[Any], records: Sequence[dict[str, Any]]) -> list[str]:
    """Return the keys that any of the records of `rows` has, in the order of the rows' fields."""
    if not rows:
        return []
    present = set().union(*records)
    return [field.encode_name for field in fields(rows[0]) if field.encode_name in present]


def list_errors(rows: Iterable[RowT | FailedRow[RowT]]) -> list[CkptoolError]:
    """Return the errors of those rows that failed."""
    return [row.error for row in rows if isinstance(row, FailedRow)]


def _list_numeric_keys(row_type: type[Struct]) -> list[str]:
    """Return the names of the fields of a row that hold one number."""
    keys = []
    for field in fields(row_type):
        is_union = get_origin(field.type) in (Union, UnionType)
        alternatives = get_args(field.type) if is_union else (field.type,)
        if int in alternatives or float in alternatives:
            keys.append(field.name)
    return keys


def _rank_figure(figure: object) -> tuple[int, float]:
    """Return a key that puts NaN and the infinities first, then numbers from the largest, then absent figures."""
    if not isinstance(figure, int | float):
        return 2, 0
    return (1, -figure) if math.isfinite(figure) else (0, 0)
