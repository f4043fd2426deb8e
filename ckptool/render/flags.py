"""Turn the keyword arguments that the library's messages name into the flags of the command line.

The library writes an option as Python would take it, in backticks: `exclude=`, `force=True` or `format="json"`. That is
plain text, so it survives a log record, a saved state and the way back from a cluster.
"""

import re
from collections.abc import Iterable
from typing import Protocol

# The first alternative matches a quoted name, so that text from a checkpoint is passed over.
_QUOTED_NAME_OR_KEYWORD = re.compile(r'"[^"]*"|`(?P<keyword>[a-z_]+)=(?P<value>[^`]*)`')
_IRREGULAR_FLAGS = {"index": "--slice"}


class _Row(Protocol):
    """This stands for a row of any job that can report an error in its rows."""

    error: str | None


def replace_keywords_with_flags(message: str) -> str:
    """Return `message` as the command line shows it, with `--exclude`, `--force` and `--format json`."""
    return _QUOTED_NAME_OR_KEYWORD.sub(_format_flag, message)


def replace_keywords_in_rows(rows: Iterable[_Row]) -> None:
    """Reword the error of each row for the command line, in place."""
    for row in rows:
        if row.error:
            row.error = replace_keywords_with_flags(row.error)


def _format_flag(match: re.Match[str]) -> str:
    keyword = match["keyword"]
    if keyword is None:
        return match[0]
    flag = _IRREGULAR_FLAGS.get(keyword, "--" + keyword.replace("_", "-"))
    value = match["value"].strip('"')
    if value == "False":
        return f"--no-{flag.removeprefix('--')}"
    return flag if value in ("", "True") else f"{flag} {value}"
