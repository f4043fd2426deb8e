"""Reads what a download from the Hugging Face hub has left on the disk: each file's hash, and which files belong to it.

huggingface_hub has two layouts. In its cache, `snapshots/COMMIT/FILE` is a link to `blobs/HASH`. In a folder of the
user's, `.cache/huggingface/download/FILE.metadata` has the commit, the hash and the time. Newer versions add to both a
listing of the whole repository, `trees/COMMIT.json`. A record that cannot be read counts as none.
"""

from __future__ import annotations

import math
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache, partial

from msgspec import Struct, ValidationError

from ckptool import limits
from ckptool.conventions import ADAPTER_CONFIG_NAME, CONFIG_NAME, MODULES_NAME, PIPELINE_INDEX_NAME, VOCABULARY_NAMES
from ckptool.errors import CorruptError, MissingError, UnsupportedError
from ckptool.storage import pathnames, urls
from ckptool.storage.documents import read_json, read_json_as
from ckptool.storage.files import File
from ckptool.storage.local import LOCAL
from ckptool.storage.store import Store
from ckptool.storage.system import cached_property

_HASH = r"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_RECORDS_FOLDER = ".cache/huggingface"
_UNREADABLE = (CorruptError, MissingError, UnsupportedError, ValidationError, ValueError, OSError)
_MAX_LINKS = 8
_MAX_METADATA_BYTES = 1024

_CLOCK_SLACK_SECONDS = 1.0
"""huggingface_hub allows as much between a file's time and that of its download."""
_COPIED_BYTES_PER_SECOND = 50e6
_TEXT_SUFFIXES = (".json", ".txt", ".md", ".py", ".jinja", ".yaml", ".yml", ".gitattributes")

_MODULE_FOLDER = r"\d+_\w+"
"""Where sentence-transformers keeps a module, such as `1_Pooling`."""
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf", ".onnx", ".pt", ".pth", ".ckpt", ".npz", ".nemo", ".keras", ".h5")
_CONFIG_NAMES = (CONFIG_NAME, ADAPTER_CONFIG_NAME, PIPELINE_INDEX_NAME)
_INPUT_CONFIG_NAMES = ("tokenizer_config.json", "preprocessor_config.json", "scheduler_config.json")
_NAMES_THAT_NO_LOADER_FETCHES = ("README.md", ".gitattributes")


class HubRecord(Struct, frozen=True):
    """What is known of one file as the hub has it."""

    hash: str
    """Git's hash, of 40 or 64 digits, or the SHA-256 of the bytes."""
    size: int | None = None
    is_newer: bool | None = False
    """Whether the file was written after its download. None if the times do not tell, as in a copy of the folder."""
    is_blob: bool = False
    """Whether it lies in the cache under the name of its hash, where nobody saves weights of their own."""

    def shows_edit(self, file: File, *, is_sound: bool) -> bool:
        """Return whether a file that lacks the hash is its owner's work, and not damage.

        `is_sound` says that it is a checkpoint whose structure holds, which a file that is cut short is not.
        """
        has_other_size = self.size not in (None, file.size)
        if not file.path.endswith(_TEXT_SUFFIXES):
            if is_sound and has_other_size:
                return True
            return bool(self.is_newer) and not self.is_blob and not _is_largely_zeros(file)
        if not _is_well_formed_text(file):
            return False
        may_be_cut = self.size is not None and file.size < self.size and not file.path.endswith(".json")
        return bool(self.is_newer) or (not may_be_cut and (has_other_size or self.is_newer is None))


def _is_largely_zeros(file: File) -> bool:
    """Return whether a quarter of the file is blank, as a broken copy leaves it and training does not."""
    step = max(file.size // 64, 16)
    samples = [file.read_available(offset, min(step, 4096)) for offset in range(0, file.size, step)]
    return 4 * sum(not any(sample) for sample in samples) >= len(samples)


def _is_well_formed_text(file: File) -> bool:
    if not 0 < file.size <= limits.MAX_HEADER_BYTES:
        return False
    try:
        if file.path.endswith(".json"):
            read_json(file)
            return True
        return "\0" not in file.read(0, file.size).decode()
    except (CorruptError, UnsupportedError, ValueError):
        return False


class _ListedFile(Struct):
    """One file of `trees/COMMIT.json`."""

    size: int
    blob_id: str
    lfs_sha256: str | None = None
    xet_hash: str | None = None

    @property
    def hash(self) -> str:
        return self.blob_id if self.lfs_sha256 is None else self.lfs_sha256


class _Tree(Struct):
    format_version: int
    files: dict[str, _ListedFile]


def _read_tree(folder: str, commit: str) -> dict[str, _ListedFile]:
    with suppress(*_UNREADABLE):
        tree = read_json_as(File(LOCAL, f"{folder}/trees/{commit}.json"), _Tree, "listing")
        if tree.format_version == 1:
            return {name: listed for name, listed in tree.files.items() if _stays_inside(name)}
    return {}


def _stays_inside(name: str) -> bool:
    return not pathnames.is_anchored(name) and ".." not in pathnames.with_slashes(name).split("/")


def _make_record(
    etag: str, listed: _ListedFile | None, is_newer: bool | None, is_blob: bool = False
) -> HubRecord | None:
    """Return the record of a file that was downloaded under `etag`, unless that is no hash that we can compute."""
    if listed and etag == listed.xet_hash:
        etag = listed.hash
    size = listed.size if listed and listed.hash == etag else None
    return HubRecord(etag, size, is_newer, is_blob) if re.fullmatch(_HASH, etag) else None


def _iter_names(store: Store, root: str, folder: str = "") -> Iterator[str]:
    """Yield what lies below `root`, by its path from there. A link to a folder is not entered."""
    for name in store.list_folder(f"{root}/{folder}"):
        path = f"{root}/{folder}{name}"
        if not store.is_folder(path):
            yield folder + name
        elif not (store.is_local and os.path.islink(path)):
            yield from _iter_names(store, root, f"{folder}{name}/")


class Download:
    """One repository's files under `root`. A name is a file's path from there."""

    def __init__(self, store: Store, root: str) -> None:
        self.store = store
        self.root = root

    @cached_property
    def listing(self) -> dict[str, _ListedFile]:
        """Every file of the repository, if that is on record."""
        return self._read_listing()

    def _read_listing(self) -> dict[str, _ListedFile]:
        return {}

    def find_record(self, name: str) -> HubRecord | None:
        raise NotImplementedError

    def list_fetched(self) -> Collection[str]:
        """Return the files that were downloaded or begun, whether or not they are there now."""
        raise NotImplementedError

    def list_lacking(self) -> list[str]:
        """Return the absent files that the model needs. People leave out other formats and whole parts on purpose."""
        fetched = set(self.list_fetched())
        names = fetched | set(self.listing)
        present = {name for name in names if self.store.exists(f"{self.root}/{name}")}
        return _Gaps(names - present, present, fetched).list_needed() if names - present else []

    def _list_begun(self, folder: str) -> list[str]:
        """Return the listed files of which `folder` holds the beginning, in a file with the hash in its name."""
        unfinished = [name for name in _iter_names(LOCAL, folder) if name.endswith(".incomplete")]
        hashes = {part for name in unfinished for part in posixpath.basename(name).split(".")}
        return [name for name, listed in self.listing.items() if listed.hash in hashes]


class _HubRepository(Download):
    """A repository on the hub itself."""

    def find_record(self, name: str) -> HubRecord | None:
        identity = self.store.identity(f"{self.root}/{name}")
        return _make_record(identity.hub_hash, None, is_newer=False) if identity else None

    def list_fetched(self) -> Collection[str]:
        return list(_iter_names(self.store, self.root))

    def list_lacking(self) -> list[str]:
        return []


class _Snapshot(Download):
    """One commit in the hub's cache."""

    def __init__(self, root: str) -> None:
        super().__init__(LOCAL, root)
        self._repository = posixpath.dirname(posixpath.dirname(root))
        self._names = list(_iter_names(LOCAL, root))
        self._has_links = any(os.path.islink(f"{root}/{name}") for name in self._names)

    def _read_listing(self) -> dict[str, _ListedFile]:
        return _read_tree(self._repository, posixpath.basename(self.root))

    def find_record(self, name: str) -> HubRecord | None:
        path = f"{self.root}/{name}"
        listed = self.listing.get(name)
        with suppress(OSError):
            # The blob may be a link too, into a shared store whose names look like hashes of this kind and are not.
            folder, etag = posixpath.split(pathnames.with_slashes(os.readlink(path)))
            if posixpath.basename(folder) == "blobs":
                is_newer = os.stat(path).st_mtime > os.lstat(path).st_mtime + _CLOCK_SLACK_SECONDS
                return _make_record(etag, listed, is_newer, is_blob=True)
        # Where the system has links, a file in the place of one is its owner's. Elsewhere every file is a plain one.
        return _make_record(listed.hash, listed, is_newer=self._has_links or None) if listed else None

    def list_fetched(self) -> Collection[str]:
        blobs = f"{self._repository}/blobs"
        names = [*self._names, *self._list_begun(blobs)]
        if len(LOCAL.list_folder(f"{self._repository}/snapshots")) == 1:  # Otherwise a blob may be another commit's.
            copies = Counter(listed.hash for listed in self.listing.values())
            hashes = {name for name in LOCAL.list_folder(blobs) if copies[name] == 1}
            names += [name for name, listed in self.listing.items() if listed.hash in hashes]
        return names


class _Metadata(Struct):
    """One `.metadata` file, with times in seconds."""

    commit: str
    etag: str
    download_time: float
    modified_time: float
    """The time of the `.metadata` file itself."""


class _LocalFolder(Download):
    """A folder that was given as `local_dir`. Its files may be of several commits."""

    def __init__(self, root: str) -> None:
        super().__init__(LOCAL, root)
        self._records_folder = f"{root}/{_RECORDS_FOLDER}"
        self._get_tree = cache(partial(_read_tree, self._records_folder))

    def _read_metadata(self, name: str) -> _Metadata | None:
        with suppress(*_UNREADABLE):
            file = File(LOCAL, f"{self._records_folder}/download/{name}.metadata")
            commit, etag, time = file.read_available(0, _MAX_METADATA_BYTES).decode().split()[:3]
            if file.identity and commit.isalnum():
                return _Metadata(commit, etag, float(time), file.identity.modified_ns / 1e9)
        return None

    @cached_property
    def _all_metadata(self) -> dict[str, _Metadata]:
        paths = _iter_names(LOCAL, f"{self._records_folder}/download")
        names = [path.removesuffix(".metadata") for path in paths if path.endswith(".metadata")]
        return {name: metadata for name in names if (metadata := self._read_metadata(name))}

    def _read_listing(self) -> dict[str, _ListedFile]:
        latest = max(self._all_metadata.values(), key=lambda metadata: metadata.download_time, default=None)
        return self._get_tree(latest.commit) if latest else {}

    @cached_property
    def _copy_seconds(self) -> float:
        """If the folder is a copy that did not keep the files' times, about how long that took. Otherwise -inf."""
        if any(each.modified_time <= each.download_time + _CLOCK_SLACK_SECONDS for each in self._all_metadata.values()):
            return -math.inf
        return sum(File(LOCAL, f"{self.root}/{name}").size for name in self._all_metadata) / _COPIED_BYTES_PER_SECOND

    def find_record(self, name: str) -> HubRecord | None:
        metadata = self._read_metadata(name)
        identity = LOCAL.identity(f"{self.root}/{name}")
        if metadata is None or identity is None:
            return None
        time = identity.modified_ns / 1e9 - _CLOCK_SLACK_SECONDS
        is_newer: bool | None = time > metadata.download_time
        if is_newer and time <= metadata.modified_time + self._copy_seconds:
            is_newer = None
        return _make_record(metadata.etag, self._get_tree(metadata.commit).get(name), is_newer)

    def list_fetched(self) -> Collection[str]:
        return [*self._all_metadata, *self._list_begun(f"{self._records_folder}/download")]


class DownloadFinder:
    """Finds the download that a path lies in. It reads the records of each once."""

    def __init__(self) -> None:
        self._download_of_folder: dict[str, Download | None] = {}

    def find_download(self, store: Store, folder: str) -> Download | None:
        """Return the download that a normalised folder is, or lies in."""
        if store.is_remote:
            return _HubRepository(store, urls.split(folder)[0]) if folder.startswith("hf://") else None
        if folder not in self._download_of_folder:
            self._download_of_folder[folder] = self._look_at(store, folder)
        return self._download_of_folder[folder]

    def _look_at(self, store: Store, folder: str) -> Download | None:
        parent, name = os.path.split(folder)
        if not store.is_local or parent == folder:
            return None
        with suppress(UnsupportedError):  # The folder is not ours to see.
            if store.is_folder(f"{folder}/{_RECORDS_FOLDER}/download"):
                return _LocalFolder(folder)
            if posixpath.basename(parent) == "snapshots" and re.fullmatch(_HASH, name):
                return _Snapshot(folder)
        return self.find_download(store, parent)

    def find_record(self, store: Store, path: str) -> HubRecord | None:
        """Return the record of the file at a normalised path, which may be a link of the user's into a download."""
        for _ in range(_MAX_LINKS):
            folder, name = posixpath.split(path)
            download = self.find_download(store, folder)
            if download and (record := download.find_record(path[len(download.root) + 1 :])):
                return record
            if not store.is_local:
                break
            if posixpath.basename(folder) == "blobs" and store.is_folder(f"{store.parent(folder)}/snapshots"):
                return _make_record(name, None, is_newer=False, is_blob=True)
            if not os.path.islink(path):
                break
            path = store.normalise(pathnames.follow(folder, pathnames.with_slashes(os.readlink(path))))
        return None


def find_kind(name: str) -> str | None:
    """Return what a library takes a file for, such as `weights` or `tokenizer`, or None if none looks for it."""
    from ckptool.jobs.export import side_file_search  # A plain file is verified without `export`'s modules.

    return side_file_search.find_kind(name)


class _Gaps(Struct):
    """The files of a download that is not the whole repository."""

    absent: set[str]
    present: set[str]
    fetched: set[str]

    def list_needed(self) -> list[str]:
        """Return the absent files without which what is there does not load."""
        needed = {name for name in self.absent & self.fetched if find_kind(name) not in (None, "weights")}
        present_by_folder = _group_by_folder(self.present)
        for folder, absent in _group_by_folder(self.absent).items():
            present = present_by_folder[folder]
            names = [*self._iter_model_gaps(folder, absent, present), *self._iter_input_gaps(folder, absent, present)]
            needed.update(posixpath.join(folder, name) for name in names)
        return sorted(needed)

    def _iter_model_gaps(self, folder: str, absent: set[str], present: set[str]) -> Iterator[str]:
        """Yield the config and the index that a folder's weights lack, or the weights that its config lacks."""
        is_module = re.fullmatch(_MODULE_FOLDER, folder) is not None and MODULES_NAME in self.present
        weights = [name for name in present if find_kind(name) == "weights"]
        if weights or is_module:
            yield from absent.intersection(_CONFIG_NAMES)
        shards = [re.subn(r"-\d+-of-\d+", "", name) for name in weights]
        indexes = {f"{name}.index.json" for name, is_shard in shards if is_shard}
        if indexes <= absent and all(is_shard for _, is_shard in shards):
            yield from indexes
        if not weights and (is_module or not (folder or self._has_any_weights())):
            formats = [name for name in absent if find_kind(name) == "weights"]
            yield from sorted(formats, key=lambda name: (not name.endswith(".safetensors"), name))[:1]

    def _has_any_weights(self) -> bool:
        """Return whether any file may hold weights, under whatever name."""
        return any(find_kind(name) == "weights" or name.endswith(_WEIGHT_SUFFIXES) for name in self.present)

    def _iter_input_gaps(self, folder: str, absent: set[str], present: set[str]) -> Iterator[str]:
        """Yield what a folder's tokenizer or processor lacks. A loader of the model alone fetches none of that."""
        has_weights = any(find_kind(name) == "weights" for name in present)
        was_all_wanted = has_weights and not self.present.isdisjoint(_NAMES_THAT_NO_LOADER_FETCHES)
        has_tokenizer = any(find_kind(name) == "tokenizer" for name in present)
        if was_all_wanted and not folder:
            yield from absent.intersection(_INPUT_CONFIG_NAMES)
        is_in_use = has_weights or folder.startswith("tokenizer")
        if not ((has_tokenizer and is_in_use) or (was_all_wanted and not folder)):
            return
        if present.isdisjoint(VOCABULARY_NAMES):
            yield from [name for name in VOCABULARY_NAMES if name in absent][:1]
        elif "tokenizer.json" not in present and "vocab.json" in present:
            yield from absent & {"merges.txt"}


def _group_by_folder(paths: Collection[str]) -> defaultdict[str, set[str]]:
    names_of_folder = defaultdict(set)
    for folder, name in map(posixpath.split, paths):
        names_of_folder[folder].add(name)
    return names_of_folder
