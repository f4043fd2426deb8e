"""Lists the formats, and finds the one that a file belongs to.

Finding the formats of other packages is slow, so it is left until a file or a name is none of ckptool's own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib import import_module

from ckptool.errors import CkptoolError, CorruptError, UnsupportedError, UsageError
from ckptool.formats.detection import Format, Probe, diagnose_failed_download, is_named_as_text
from ckptool.storage.archives import signatures
from ckptool.storage.registry import open_as_archive, open_file
from ckptool.storage.sources import advise_joining
from ckptool.tables.table import OpenFunction, Table

# A file is offered to them in this order, so the formats with the weakest signatures come last.
_MODULES = {
    "safetensors": "safetensors",
    "tf2": "tensorflow.v2",
    "tf1": "tensorflow.v1",
    "torch": "torch",
    "hdf5": "hdf5",
    "dcp": "dcp",
    "pickle": "pickle",
    "npz": "npz",
    "gguf": "gguf",
    "orbax": "orbax",
    "zarr": "zarr",
    "onnx": "onnx",
    "flax": "flax",
    "tflite": "tflite",
    "graphdef": "tensorflow.graphdef",
}

_open_functions: dict[str, OpenFunction] = {}


@cache
def format_named(name: str) -> Format:
    """Return the format called `name`, importing its module on first use."""
    if name in _MODULES:
        found: Format = import_module(f"ckptool.formats.{_MODULES[name]}").FORMAT
        return found
    if name not in _load_plugin_formats():
        raise UsageError(f'no format is called "{name}"', hint=f"Choose from {_join_format_names()}.")
    return _load_plugin_formats()[name]


@cache
def _load_plugin_formats() -> dict[str, Format]:
    from ckptool.formats.plugins import load_formats

    return load_formats(taken_names=_MODULES)


def _join_format_names() -> str:
    return ", ".join([*_MODULES, *_load_plugin_formats()])


class _FormatOpenFunction:
    """The open function of one of our formats. It takes a path, as a caller's own open function does."""

    def __init__(self, format: Format) -> None:
        self.format = format

    def __call__(self, path: str) -> Table:
        file = open_file(path)
        with file.store.caching():
            return self.format.open(file)

    def __reduce__(self) -> tuple[Callable[[str], OpenFunction], tuple[str]]:
        return open_function_for, (self.format.name,)


def open_function_for(format: str) -> OpenFunction:
    """Return the function that turns one file of `format` into its table. It is the same object each time."""
    return _open_functions.setdefault(format, _FormatOpenFunction(format_named(format)))


def iter_formats() -> Iterator[Format]:
    """Yield our own formats in the order in which a file is offered to them, importing each when it is reached."""
    for name in _MODULES:
        yield format_named(name)


@cache
def checkpoint_suffixes(*, include_generic: bool = False) -> tuple[str, ...]:
    """Return the endings of all formats' file names, and on request those that other files have too."""
    suffixes: list[str] = []
    for format in iter_formats():
        suffixes += format.suffixes
        if include_generic:
            suffixes += format.generic_suffixes
    return tuple(suffixes)


def preferred_suffixes() -> tuple[str, ...]:
    """Return the endings of the formats that win over other copies of the same model."""
    return tuple(suffix for format in iter_formats() if format.is_preferred for suffix in format.suffixes)


@cache
def last_resort_suffixes() -> tuple[str, ...]:
    """Return the endings of the formats that every other format wins over."""
    return tuple(suffix for format in iter_formats() if format.is_last_resort for suffix in format.suffixes)


def implied_suffixes() -> list[str]:
    """Return the endings that a user may leave out of a file's name, in any format."""
    return [suffix for format in iter_formats() for suffix in format.implied_suffixes]


def find_model_suffix(path: str, *, include_generic: bool) -> str | None:
    """Return the ending of `path` if it is that of a model format. A generic one, like `.bin`, has other uses too."""
    from ckptool.formats import foreign

    suffixes = (*checkpoint_suffixes(include_generic=include_generic), *foreign.SUFFIXES, *signatures.SUFFIXES)
    return next((suffix for suffix in suffixes if path.lower().endswith(suffix)), None)


def detect_format(probe: Probe) -> Format | None:
    """Return the first format that recognises the file's content. Those of other packages are asked last."""
    formats: Iterable[Format] = iter_formats()
    if probe.file.sequential:
        # A look at the end of a compressed file inflates all of it, so it is left for last.
        formats = sorted(formats, key=lambda format: format.sniffs_footer)
    found = next((format for format in formats if format.sniff(probe)), None)
    if found is None:
        return next((format for format in _load_plugin_formats().values() if format.sniff(probe)), None)
    return found


def unknown_format_error(probe: Probe) -> CkptoolError:
    """Return the error for a file that no format recognises, saying what it is where that can be told."""
    from ckptool.formats.foreign import diagnose_foreign_format

    path = probe.file.path
    if error := diagnose_foreign_format(probe) or diagnose_failed_download(probe):
        return error
    if probe.zip and probe.zip.damage:
        return probe.zip.damage
    if archive_kind := signatures.detect_archive(probe.head):
        return _archive_error(probe, archive_kind)
    from ckptool.formats.unpickling.foreign_pickles import warn_if_dangerous_pickle

    warn_if_dangerous_pickle(probe)
    if is_named_as_text(path):
        return UnsupportedError("this is a text file, not a checkpoint", path=path)
    if probe.file.size < 8:
        return CorruptError(f"unknown format, or cut short: it has only {probe.file.size} bytes", path=path)
    if not any(probe.head):
        cause = "it begins with nothing but zeros, where its header should be"
        return CorruptError(cause, path=path, hint="Copy or download it again.")
    return UnsupportedError(
        f"unknown format (the file starts with {probe.head[:8].hex(' ')})",
        path=path,
        hint=advise_joining(path) or f"ckptool reads {_join_format_names()}.",
    )


def _archive_error(probe: Probe, kind: str) -> CkptoolError:
    """Return the error for an archive that stands where the file of a checkpoint should."""
    try:
        store = open_as_archive(probe.file.store, probe.file.path)
    except (CorruptError, UnsupportedError) as error:
        return error
    if store and store.tree.damage:
        return store.tree.damage
    hint = "Name it alone to look inside."
    return UnsupportedError(f"unknown format: an archive ({kind}), not a checkpoint", path=probe.file.path, hint=hint)
