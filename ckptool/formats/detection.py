"""Defines how a format describes and recognises its files, and diagnoses files that belong to no format."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from ckptool.errors import CkptoolError, CorruptError
from ckptool.storage.files import File
from ckptool.storage.store import Store
from ckptool.storage.system import cached_property
from ckptool.tables.table import Table

if TYPE_CHECKING:
    from ckptool.storage.zip_archive import ZipArchive

_HEAD_BYTES = 512


class UnfinishedError(CorruptError):
    """A save that is still under way, or was interrupted. Among the steps of a run it is passed over."""


class Probe:
    """A file whose format is not yet known. It keeps what one format has read of it for the next."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.head = self.file.read(0, min(self.file.size, _HEAD_BYTES))
        """The first bytes of the file."""

    @cached_property
    def zip(self) -> ZipArchive | None:
        """The file as a zip archive, or None if it does not start like one."""
        if not self.head.startswith(b"PK\x03\x04"):
            return None
        from ckptool.storage.zip_archive import ZipArchive

        return ZipArchive(self.file)


class Format(Struct, frozen=True):
    """What the rest of ckptool needs to recognise, find and open the checkpoints of one format.

    A format's module defines one as `FORMAT`, and imports nothing slow until a file is opened.
    """

    name: str
    open: Callable[[File], Table]
    """Return the table of one file."""
    sniff: Callable[[Probe], bool]
    """Return whether the content is of this format. A file that is cut short should still be recognised."""
    suffixes: tuple[str, ...] = ()
    """The endings of its files' names. A file so named that no format recognises counts as a damaged checkpoint."""
    find_entry_file: Callable[[Store, str], str | None] | None = None
    """Return the path to open for a prefix, folder or headerless file that is part of such a checkpoint.

    It raises for a checkpoint that cannot be opened: `UnfinishedError` if its writer has not committed it.
    """
    resolve_pointer: Callable[[Store, str], str | None] | None = None
    """Return the name of the checkpoint to which a file merely points. It raises if that is missing."""
    display_name: Callable[[str], str] = str
    """Return what people call the checkpoint that is opened through a path."""
    first_shard: int = 1
    """The N of the first file in names with `-N-of-M`."""
    shards_stand_alone: bool = True
    """Whether a shard that the user names opens alone. If not, naming one shard means the whole set."""
    read_step: Callable[[Table], int | None] | None = None
    """Return the training step that the checkpoint itself records, if it records one."""
    is_preferred: bool = False
    """Whether a folder's copy of a model in this format wins over its copies in other formats."""
    is_last_resort: bool = False
    """Whether a folder or pattern stands for a checkpoint of this format only if it has none of another.

    That suits what often lies beside the checkpoint that the user means, such as an export of it or a data set.
    """
    framework_prefixes: tuple[str, ...] = ()
    """The words that the hub puts before `model` to name a copy in this format, as in `pytorch_model.bin`."""
    generic_suffixes: tuple[str, ...] = ()
    """Endings that its files often have, but that files which are no checkpoint have too."""
    implied_suffixes: tuple[str, ...] = ()
    """Endings that users leave out, when they name a checkpoint by the prefix of its files."""
    prefix_suffixes: tuple[str, ...] = ()
    """Endings that such a prefix often has, although they look like a file's."""
    companion_suffixes: tuple[str, ...] = ()
    """The endings of pointer files that belong to one checkpoint. Following one is no choice, and gets no note."""
    data_file_suffixes: tuple[str, ...] = ()
    """What comes before `-N-of-M` in the names of files that only the format's own index can describe."""
    likely_names: tuple[tuple[str, ...], ...] = ()
    """The names to ask a server for, in a folder that it will not list. They come in rounds, the likeliest first.

    Each round is asked together with the same round of every other format, and a round that finds a file is the last.
    """
    entry_file_name: str | None = None
    """The name of what `find_entry_file` finds, if it is the format's only file without a signature."""
    opens_folder: bool = False
    """Whether `open` takes a folder. An archive then stands for the folder at its top."""
    sniffs_footer: bool = False
    """Whether `sniff` may read the end of a file."""


def is_named_as_text(path: str) -> bool:
    """Return whether a file's name says that it is text, so that it is sound though it is empty, XML or a web page."""
    return path.lower().endswith((".xml", ".pmml", ".svg", ".html", ".htm", ".txt", ".md", ".py", ".yaml", ".yml"))


def diagnose_failed_download(probe: Probe) -> CkptoolError | None:
    """Return the error for an empty file, a Git LFS pointer or a web page, and None for any other file."""
    path = probe.file.path
    head = probe.head
    if is_named_as_text(path):
        return None
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        hint = "Its download or save failed, or has not begun."
        return CorruptError("the file is empty (0 bytes)", path=path, hint=hint)
    if text.startswith(b"version https://git-lfs.github.com/spec/"):
        size = re.search(rb"\nsize (\d+)", text)
        weights = f"the {size[1].decode()} bytes of weights" if size else "the weights"
        return CorruptError(f"this is a Git LFS pointer, not {weights}", path=path, hint="Run `git lfs pull`.")
    if re.match(rb"(?s)<(!doctype html|html|head|body|!--|meta|title|script|\?xml.*<(!doctype html|html|error))", text):
        hint = "The server sent an error or login page: download the file again from its direct link."
        return CorruptError("this is a web page (HTML or XML), not a checkpoint", path=path, hint=hint)
    return None
