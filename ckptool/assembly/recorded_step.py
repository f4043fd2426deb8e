"""Asks a file's format for the training step that the file records."""

from contextlib import suppress

from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats import registry
from ckptool.tables.table import Table


def read_step(table: Table) -> int | None:
    """Return the step that an open file records, or None if it has none or is of no format of ckptool's own."""
    for format in registry.iter_formats():
        if format.name == table.format:
            with suppress(CorruptError, UnsupportedError):  # `verify` reports metadata that cannot be read.
                return format.read_step(table) if format.read_step else None
    return None
