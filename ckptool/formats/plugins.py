"""Loads the formats that other packages add through the entry point group `ckptool.formats`.

A plugin that fails costs only itself: it gets a warning, or an error for the one file that it was opening.
"""

from collections.abc import Callable, Collection
from functools import partial
from importlib.metadata import entry_points

from msgspec.structs import replace

from ckptool import notes
from ckptool.errors import CkptoolError, CorruptError
from ckptool.formats.detection import Format, Probe
from ckptool.storage.files import File
from ckptool.tables.table import Table

_GROUP = "ckptool.formats"


def load_formats(taken_names: Collection[str]) -> dict[str, Format]:
    """Import the format of each installed plugin, and return them by name. None may have one of `taken_names`."""
    formats: dict[str, Format] = {}
    try:
        found = sorted(entry_points(group=_GROUP), key=lambda entry_point: entry_point.name)
    except (OSError, TypeError, ValueError) as error:  # The metadata of some installed package is damaged.
        notes.warn(f"no format plugin is used, since the installed packages cannot be listed ({error!r})")
        return formats
    for entry_point in found:
        try:
            format = entry_point.load()
            if not isinstance(format, Format):
                raise TypeError(f"{entry_point.value} is no ckptool.Format")
            if format.name in taken_names or format.name in formats:
                raise ValueError(f'another format is called "{format.name}"')
        except (Exception, SystemExit) as error:
            notes.warn(f'the format plugin "{entry_point.name}" is skipped: {_describe(error)}')
        else:
            formats[format.name] = replace(
                format, sniff=_GuardedSniff(format.name, format.sniff), open=partial(_open_guarded, format)
            )
    return formats


class _GuardedSniff:
    """A plugin's `sniff`. If it fails, the file counts as not recognised, with a warning the first time."""

    def __init__(self, name: str, sniff: Callable[[Probe], bool]) -> None:
        self._name = name
        self._sniff = sniff
        self._has_warned = False

    def __call__(self, probe: Probe) -> bool:
        try:
            return bool(self._sniff(probe))
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                notes.warn(f'the format plugin "{self._name}" failed on {probe.file.path}: {_describe(error)}')
            return False


def _open_guarded(format: Format, file: File) -> Table:
    try:
        table = format.open(file)
        if not isinstance(table, Table):
            raise TypeError("it returned no ckptool.Table")
    except CkptoolError as error:
        error.path = error.path or file.path
        raise
    except Exception as error:
        cause = f'the format plugin "{format.name}" failed to open it ({_describe(error)})'
        raise CorruptError(cause, path=file.path) from error
    return table


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
