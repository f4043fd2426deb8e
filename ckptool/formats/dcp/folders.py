"""Recognises the files of a DCP folder, and chooses the one through which the folder is opened."""

import os
import posixpath
import re

from ckptool.errors import UnsupportedError
from ckptool.formats.detection import Probe
from ckptool.patterns import compile_lazily
from ckptool.storage.files import File
from ckptool.storage.store import Store

METADATA = ".metadata"
"""The file that describes the whole checkpoint."""
RANK_METADATA = compile_lazily(r"__(?P<rank>\d{1,6})\.metadata")
"""The file in which one rank describes its own chunks, in a save without collectives."""
DATA_FILE = compile_lazily(r"__(?P<rank>\d{1,6})_\d+\.distcp")
"""A file with chunks of one rank."""
HUGGING_FACE_FILE = compile_lazily(r"shard-(?P<rank>\d{1,6})-(?P<shard>model-\d+-of-(?P<count>\d+))\.safetensors")
"""A file with one rank's part of one shard of a Hugging Face model."""

_METADATA_CLASS = compile_lazily(rb"\x80.{,16}torch\.distributed\.(_shard\.)?checkpoint\.metadata", re.DOTALL)
_RANKS_PER_GUESS = 8
_MAX_RANKS = 10**6


def is_metadata(probe: Probe) -> bool:
    """Return whether a file starts like a pickle of DCP's `Metadata` class."""
    return _METADATA_CLASS.match(probe.head) is not None


def find_entry_file(store: Store, path: str) -> str | None:
    """Return the file through which a DCP folder is opened, which is the same for the folder and any file of it.

    In a folder without metadata this is a data file, whose opening says that the metadata is missing.
    """
    if store.is_folder(path):
        return _find_in_folder(store, path, given_name=None)
    folder, name = os.path.split(path)
    if HUGGING_FACE_FILE.fullmatch(name):
        if not store.can_list(folder):  # Without the files of all ranks, even the shapes would be wrong.
            cause = "the files of the other ranks cannot be found, since the server lists no folders"
            raise UnsupportedError(cause, path=path, hint="Download the folder, or read it from its bucket.")
        return _find_first_match(folder, store.list_folder(folder), HUGGING_FACE_FILE)
    if name == METADATA or _is_rank_file(name):
        return _find_in_folder(store, folder, given_name=name)
    return None


def get_display_name(entry_file: str) -> str:
    """Return the folder of the entry file, or the file itself if it is metadata under an unusual name."""
    folder, name = os.path.split(entry_file)
    if name == METADATA or _is_rank_file(name) or HUGGING_FACE_FILE.fullmatch(name):
        return folder if folder else "."
    return entry_file


def list_rank_files(store: Store, folder: str) -> list[str]:
    """Return the names in `folder`. Where it cannot be listed, the ranks' files are asked for until none is found."""
    if not store.can_list(folder):
        for first_rank in range(0, _MAX_RANKS, _RANKS_PER_GUESS):
            guesses = []
            for rank in range(first_rank, first_rank + _RANKS_PER_GUESS):
                guesses += [f"__{rank}.metadata", f"__{rank}_0.distcp"]
            if not store.find_existing(folder, guesses):
                break
    return store.list_folder(folder)


def _is_rank_file(name: str) -> bool:
    """Return whether `name` is that of one rank's data or metadata."""
    return name.endswith(".distcp") or RANK_METADATA.fullmatch(name) is not None


def _find_in_folder(store: Store, folder: str, given_name: str | None) -> str | None:
    """Return the entry file in `folder`. `given_name` is the file of it that the user named, if any."""
    metadata = posixpath.join(folder, METADATA)
    if store.is_file(metadata):
        is_data_file_given = given_name is not None and given_name.endswith(".distcp")
        if is_data_file_given or is_metadata(Probe(File(store, metadata))):
            return metadata
    if given_name and not store.can_list(folder):
        store.find_existing(folder, ["__0.metadata"])

    names = store.list_folder(folder)
    rank_files = [name for name in names if _is_rank_file(name)]
    if not rank_files:
        return None if given_name else _find_first_match(folder, names, HUGGING_FACE_FILE)
    if METADATA in names:  # The metadata is damaged, which opening it will report.
        return metadata
    rank_metadata = _find_first_match(folder, rank_files, RANK_METADATA)
    return rank_metadata if rank_metadata else posixpath.join(folder, rank_files[0])


def _find_first_match(folder: str, names: list[str], pattern: re.Pattern[str]) -> str | None:
    """Return the path in `folder` of the first name that matches."""
    for name in names:
        if pattern.fullmatch(name):
            return posixpath.join(folder, name)
    return None
