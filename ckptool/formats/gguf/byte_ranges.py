"""This module recognises a GGUF file that was cut into byte ranges, as uploaders do to meet a limit on file size.

Only the first range has a header, so the others are known by their names.
"""

import os
import posixpath
import re
from collections.abc import Callable
from typing import NamedTuple

from ckptool.errors import CkptoolError, CorruptError, UnsupportedError, short_path
from ckptool.formats.detection import Probe, diagnose_failed_download
from ckptool.formats.gguf.signatures import MAGIC
from ckptool.storage.files import File
from ckptool.storage.shell_commands import format_concatenation
from ckptool.storage.store import Store
from ckptool.tables.table import Table

_RANGE_NAME_PATTERNS = [
    re.compile(r"(.*part)([0-9]{1,6})(of[0-9]{1,4}(?:\.gguf)?)"),
    re.compile(r"(.*(?:part|split)[-_.]?)([0-9]{1,6}|[a-z]{1,2})((?:\.gguf)?)"),
    re.compile(r"(.*?)([0-9]{1,6}|[a-e][a-z])()"),  # `split` appends these to any prefix.
]
_EXPLICIT_RANGE_SUFFIX = re.compile(r"\.gguf(?:[-_.]?(?:part|split).+|[-_.]?a[a-z])$")


class _ByteRangeError(CorruptError):
    """The file is one of several byte ranges."""


class _RangeName(NamedTuple):
    """The name of a byte range, split around its counter: `model.gguf.part`, `1` and `of2`."""

    prefix: str
    counter: str
    suffix: str

    @classmethod
    def parse(cls, name: str) -> "_RangeName | None":
        """Return the parts of `name`, or None if no byte range would be called so."""
        for pattern in _RANGE_NAME_PATTERNS:
            if match := pattern.fullmatch(name):
                return cls(*match.groups())
        return None

    def __str__(self) -> str:
        return "".join(self)

    @property
    def series_key(self) -> tuple[str, int, str]:
        """All the ranges of one file have the same key."""
        letter_count = 0 if self.counter.isdigit() else len(self.counter)
        return self.prefix, letter_count, self.suffix

    @property
    def first_names(self) -> list[str]:
        """The first range of the same file may have any of these names."""
        width = len(self.counter)
        counters = ["0".zfill(width), "1".zfill(width), "1"] if self.counter.isdigit() else ["a" * width]
        return [self.prefix + counter + self.suffix for counter in counters]


class _FirstRangeFile(File):
    """The first byte range of a file. An error for bytes past its end says that they are in the other ranges."""

    def __init__(self, store: Store, path: str, hint: str) -> None:
        super().__init__(store, path)
        self._hint = hint

    def missing_bytes_error(self, stop: int) -> CkptoolError | None:
        if stop <= self.size:
            return super().missing_bytes_error(stop)
        cause = (
            "one GGUF file was cut into byte ranges, and this is the first: "
            f"it has {self.size} bytes, and at least {stop} are expected"
        )
        return _ByteRangeError(cause, path=self.path, hint=self._hint)


def check_for_ranges(file: File) -> File:
    """Return the file to read. A later range is refused, and the first one explains where its end has gone."""
    store = file.store
    path = file.path
    name = _RangeName.parse(os.path.basename(path))
    if name is None or not store.is_file(path):
        return file
    ranges = _list_ranges(store, path, name)
    is_named_as_range = _EXPLICIT_RANGE_SUFFIX.search(path)
    if _lacks_header(store, path) and is_named_as_range and str(name) != name.first_names[0]:
        cause = "one GGUF file was cut into byte ranges, and this is a later one, without a header"
        raise _ByteRangeError(cause, path=path, hint=_make_join_hint(store, name, ranges))
    if ranges[0] != path:
        return file
    has_later_range = any(_lacks_header(store, later) for later in ranges[1:])
    if has_later_range or (is_named_as_range and len(ranges) == 1):
        return _FirstRangeFile(store, path, _make_join_hint(store, name, ranges))
    return file


def find_entry_file(store: Store, path: str, open_gguf: Callable[[File], Table]) -> str | None:
    """Return the path to open if `path` is a later byte range, and None if it is not.

    That is the first range, whose table says how to join them, or `path` itself if the first is not there.
    """
    folder, base = os.path.split(path)
    name = _RangeName.parse(base)
    if name is None or not store.is_file(path):
        return None
    first_names = [posixpath.join(folder, first) for first in name.first_names if first != base]
    first = next((candidate for candidate in first_names if _has_magic(store, candidate)), None)
    if not (first or _EXPLICIT_RANGE_SUFFIX.search(base)) or not _lacks_header(store, path):
        return None
    if first and _is_first_range(File(store, first), open_gguf):
        return first
    return path if _EXPLICIT_RANGE_SUFFIX.search(base) else None


def _is_first_range(file: File, open_gguf: Callable[[File], Table]) -> bool:
    try:
        return any(isinstance(problem, _ByteRangeError) for problem in open_gguf(file).problems)
    except (CorruptError, UnsupportedError) as error:
        return isinstance(error, _ByteRangeError)


def _has_magic(store: Store, path: str) -> bool:
    try:
        return store.is_file(path) and Probe(File(store, path)).head.startswith(MAGIC)
    except UnsupportedError:  # A neighbour that may not be read must not cost the file that was named.
        return False


def _lacks_header(store: Store, path: str) -> bool:
    """Return whether the file has no GGUF header, and is not the remains of a failed download either."""
    try:
        return (
            store.is_file(path)
            and not _has_magic(store, path)
            and not diagnose_failed_download(Probe(File(store, path)))
        )
    except UnsupportedError:
        return False


def _list_ranges(store: Store, path: str, name: _RangeName) -> list[str]:
    """Return the paths of all the ranges that belong with `path`, itself included, in order."""
    folder = os.path.dirname(path)
    found = {name}
    for file_name in store.list_folder(folder):
        if file_name.startswith(name.prefix):
            other = _RangeName.parse(file_name)
            if other and other.series_key == name.series_key:
                found.add(other)
    in_order = sorted(found, key=lambda other: other.counter.zfill(6))
    return [posixpath.join(folder, str(other)) for other in in_order]


def _make_join_hint(store: Store, name: _RangeName, ranges: list[str]) -> str:
    """Return advice that gives the command to join `ranges`, or says that some are missing."""
    stem = re.sub(r"(\.gguf)?[-_.]?((part|split)[-_.]?)?$", "", name.prefix) or "model"
    whole = posixpath.join(os.path.dirname(ranges[0]), f"{stem}.gguf")
    if store.exists(whole):  # The suggested command must not overwrite a file.
        whole = whole.removesuffix(".gguf") + "-joined.gguf"
    stated_count = re.match(r"of(\d+)", name.suffix)
    min_count = int(stated_count[1]) if stated_count else 2
    if len(ranges) < min_count or not _has_magic(store, ranges[0]):
        present = ", ".join(map(os.path.basename, ranges))
        return f"Some ranges are missing (present: {present}). Get them all, and join them in order."
    return f"Join them: {format_concatenation([short_path(path) for path in ranges], short_path(whole))}"
