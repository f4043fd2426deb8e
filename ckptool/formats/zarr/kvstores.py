"""Lists the keys of a store of zarr arrays, with where each value lies, and hands the store to tensorstore."""

from __future__ import annotations

import os
import posixpath
import re
import stat
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import product
from math import prod
from typing import Any

from msgspec import Struct

from ckptool import limits
from ckptool.errors import CkptoolError, CorruptError, MissingError, StorageError, UnsupportedError, missing_extra_error
from ckptool.formats.zarr.folders import ARRAY_METADATA, VERSION3_METADATA
from ckptool.formats.zarr.layout import parse_layout
from ckptool.patterns import compile_lazily
from ckptool.storage.files import File
from ckptool.storage.os_errors import is_system_failure, translate_os_error
from ckptool.storage.store import Store
from ckptool.storage.system import cached_property

_INDEX_CACHE_BYTES = 64 * 1024 * 1024
INDEX_CACHE = "cache_pool#index"

_DETAILS = compile_lazily(r" \[(source locations|tensorstore_spec|os_error_code)\b.*", re.DOTALL)
_ERRNO = compile_lazily(r"\[os_error_code='(\d+)'\]")
_TEMPORARY_FAILURES = ("UNAVAILABLE", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED", "ABORTED")

_MAX_UNLISTED_CHUNKS = 10_000


class StoredValue(Struct):
    """The range of a file in which the value of one key lies."""

    file: File
    offset: int
    size: int
    in_node: bool = False
    """Whether the value lies in a node of OCDBT's tree, under the node's CRC. The range is then the node's."""
    data: bytes | None = None
    """The bytes of a value in a node, which are kept if they are an array's metadata or if the node is remote."""

    def damage(self) -> CkptoolError | None:
        """Return an error if the file is missing or too short for the value."""
        return self.file.missing_bytes_error(self.offset + max(self.size, 1))

    def read(self) -> bytes:
        """Return the value. One that lies in a node can be read only if its `data` was kept."""
        return self.file.read(self.offset, self.size) if self.data is None else self.data


class KeyValueStore:
    """The keys of one folder, and tensorstore's view of them.

    tensorstore is never given a spec from a checkpoint, but only ours, over the checkpoint's own folder. Nor is it
    given a URL: what it needs of a remote folder is fetched for it, and handed over in memory.
    """

    lists_every_key = False
    """Whether a key that the store lacks was surely never written, rather than lost on the way."""

    def __init__(self, store: Store, folder: str) -> None:
        self.store = store
        self.folder = folder
        self.is_remote = not store.is_local
        self.values: dict[str, StoredValue] = {}
        self.files: dict[str, File] = {}
        self.manifest: File | None = None
        self.problems: list[CkptoolError] = []

    @cached_property
    def context(self) -> Any:
        """The tensorstore context that the store's arrays share. It caches OCDBT's nodes and no chunks.

        Each opening of a checkpoint has its own, so that none sees an earlier version.
        """
        return import_tensorstore(self.folder).Context({INDEX_CACHE: {"total_bytes_limit": _INDEX_CACHE_BYTES}})

    @cached_property
    def opened(self) -> Any:
        """The store as tensorstore opens it, which needs a local folder."""
        return self._open(self._make_spec())

    def open_in_memory(self, values: dict[str, bytes]) -> Any:
        """Return a tensorstore key-value store that holds only `values`."""
        kvstore = import_tensorstore(self.folder).KvStore.open({"driver": "memory"}).result()
        for key, data in values.items():
            kvstore[os.fsencode(key)] = data
        return kvstore

    def iter_metadata_keys(self) -> Iterator[tuple[str, str]]:
        """Yield each key that may hold an array's metadata, after the name of that array."""
        for key in self.values:
            name, _, file_name = key.rpartition("/")
            if file_name in ARRAY_METADATA:
                yield name, key

    def list_keys_under(self, prefix: str) -> list[str]:
        """Return what follows `prefix` in each key that starts with it. Call this once all keys are known."""
        keys = self._sorted_keys
        found = keys[bisect_left(keys, prefix) : bisect_left(keys, f"{prefix}\U0010ffff")]
        return [key.removeprefix(prefix) for key in found]

    @cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted(self.values)

    def _make_spec(self) -> dict[str, Any]:
        return {"driver": "file", "path": posixpath.join(self.folder, "")}

    def _open(self, spec: dict[str, Any]) -> Any:
        return import_tensorstore(self.folder).KvStore.open(spec, context=self.context).result()

    def _add(self, key: str, value: StoredValue) -> None:
        limits.require_within(len(self.values) + 1, limits.MAX_CHUNKS, "chunks or more", self.folder)
        self.values[key] = value


class PlainStore(KeyValueStore):
    """A store that has a file for each key."""

    def __init__(self, store: Store, folder: str) -> None:
        super().__init__(store, folder)
        if store.can_list(folder):
            self._add_all_files()

    def _add_all_files(self) -> None:
        pending: list[tuple[str, tuple[str, ...]]] = [("", ())]  # Prefixes, with the real paths above them.
        seen = set()
        linked_count = 0
        while pending:
            prefix, ancestors = pending.pop()
            real_path = self.store.real_path(posixpath.join(self.folder, prefix))
            if real_path in ancestors:
                continue
            names = self.store.list_folder(real_path)
            if real_path in seen:  # A link may tie two arrays.
                linked_count += 1 + len(names)
                limits.require_within(linked_count, limits.MAX_EXTRA_PATHS, "names or more through links", self.folder)
            seen.add(real_path)
            subfolders = []
            for name in names:
                file = File(self.store, posixpath.join(self.folder, prefix, name))
                mode = file.identity.mode if file.identity else None
                if mode != stat.S_IFDIR:  # A link to nothing is a value that is lost, and not one that was left out.
                    self._add(prefix + name, StoredValue(file, offset=0, size=file.size))
                elif self._check_subfolder(prefix + name):
                    subfolders.append(f"{prefix}{name}/")
            if self.is_remote:  # These requests run side by side, and the store keeps the listings for later.
                self.store.map(self.store.list_folder, [posixpath.join(self.folder, name) for name in subfolders])
            pending += [(subfolder, (*ancestors, real_path)) for subfolder in subfolders]

    def _check_subfolder(self, subfolder: str) -> bool:
        """Return whether a subfolder may be entered. A link that leads out of the checkpoint is added to `problems`."""
        try:
            if not self.is_remote:
                self._resolve(f"{subfolder}/.zarray")
        except UnsupportedError as error:
            self.problems.append(error)
            return False
        return True

    def _resolve(self, key: str) -> str:
        """Return the path of the file for `key`, and refuse one outside the folder."""
        try:
            return self.store.resolve_reference(posixpath.join(self.folder, VERSION3_METADATA), key)
        except UnsupportedError as error:
            error.path = self.folder
            raise

    def find_arrays_by_name(self, arrays: Iterable[str]) -> None:
        """Find the metadata of these arrays and then the chunks that it implies, on a server that lists no folders."""
        metadata_keys = [f"{array}/{file_name}".lstrip("/") for array, file_name in product(arrays, ARRAY_METADATA)]
        chunk_keys: list[str] = []
        for key in self.add_existing(metadata_keys):
            value = self.values[key]
            file_name = key.rpartition("/")[2]
            try:
                layout = parse_layout(value.read(), ARRAY_METADATA[file_name], value.file.path)
            except (CorruptError, UnsupportedError):
                continue  # The array's entry will have this error.
            grid = layout.grid
            if max(*grid, prod(grid), 0) > _MAX_UNLISTED_CHUNKS:
                cause = "it has too many chunks to find on a server that lists no folders"
                raise UnsupportedError(cause, path=value.file.path)
            cells = product(*(range(count) for count in grid))
            chunk_keys += [key.removesuffix(file_name) + layout.key(cell) for cell in cells]
        self.add_existing(chunk_keys, with_hidden=True)

    def add_existing(self, keys: list[str], with_hidden: bool = False) -> list[str]:
        """Add those of `keys` whose files exist, and return them.

        `with_hidden` adds those too of which the server will not say, so that they do not pass for left out.
        """
        paths = [self._resolve(key) for key in keys]
        files = self.store.map(partial(File, self.store), paths)
        found = {
            key: file
            for key, file in zip(keys, files, strict=True)
            if file.exists or (with_hidden and not isinstance(file.missing_bytes_error(0), MissingError))
        }
        for key, file in found.items():
            self._add(key, StoredValue(file, offset=0, size=file.size))
        return list(found)


def import_tensorstore(path: str) -> Any:
    """Return the tensorstore module. Call this before each use, since it also refuses a forked process."""
    try:
        import tensorstore
    except ImportError as error:
        raise missing_extra_error("reading Orbax or zarr", "tensorstore", "orbax", path) from error
    if _pid_of_first_use() != os.getpid():  # tensorstore would abort a forked process.
        hint = 'Start processes with the method "spawn".'
        raise UnsupportedError("tensorstore cannot be used after a fork", path=path, hint=hint)
    return tensorstore


@cache
def _pid_of_first_use() -> int:
    return os.getpid()


@contextmanager
def translate_tensorstore_errors(path: str, what: str) -> Iterator[None]:
    """Turn what tensorstore raises while it reads `what` from `path` into ckptool's errors."""
    try:
        yield
    except MemoryError as error:
        raise UnsupportedError(f"{what} does not fit in memory", path=path) from error
    except (ValueError, IndexError, OverflowError, TypeError, RuntimeError, OSError) as error:
        message = _DETAILS.sub("", str(error))
        code = _ERRNO.search(str(error))
        if code and is_system_failure(int(code[1])):
            raise translate_os_error(OSError(int(code[1]), os.strerror(int(code[1]))), path) from error
        if message.startswith(_TEMPORARY_FAILURES):
            raise StorageError(f"cannot read {what} ({message})", path=path) from error
        if message.startswith(("PERMISSION_DENIED", "UNIMPLEMENTED")):
            raise UnsupportedError(f"cannot read {what} ({message})", path=path) from error
        raise CorruptError(f"{what} is damaged ({message})", path=path, hint="Copy or download it again.") from error
