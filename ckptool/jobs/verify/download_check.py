"""Holds the files of a download against the hub's hashes: first each checkpoint's own, and at the end all the others.

Such a hash cannot be joined from parts or saved halfway, so a file is one block. Files are hashed side by side, and a
job resumes at the start of one. The pass stands in for reading the values, where any bytes would do as values.
"""

from __future__ import annotations

import posixpath
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from ckptool import notes
from ckptool.errors import CkptoolError, CorruptError, MissingError, StoppedError, join_abridged, short_path
from ckptool.jobs.verify.downloads import Download, DownloadFinder, HubRecord, find_kind
from ckptool.pipeline import encoding
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.migrations import FIRST_VERSION_WITH_VALUES
from ckptool.pipeline.records import Fold, Record, WorkUnit
from ckptool.reader.blocks import Block, ChecksumProgress, Order
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.targets import Target
from ckptool.reader.tensor import Tensor
from ckptool.storage import urls
from ckptool.storage.files import File
from ckptool.storage.local import LOCAL
from ckptool.storage.store import Extent, Store, is_within
from ckptool.storage.system import MAX_REQUESTS
from ckptool.tables.checksums import PartialCrc
from ckptool.tables.pieces import StridedPiece
from ckptool.tensors.dtypes import DTYPES
from ckptool.tensors.selection import Region, Selection
from ckptool.text import format_count

Finding: TypeAlias = Literal["intact", "edited", "corrupt"]

_LOCAL_READ_BYTES = 1024 * 1024
_REMOTE_READ_BYTES = 64 * 1024 * 1024
"""What the files under way have in flight together. A large read is several requests side by side."""
_MAX_SIDE_FILE_BYTES = 64 * 1024 * 1024
"""The hub keeps no larger file in git itself, and no tokenizer is larger."""
_MIN_SELECTED_SHARE = 0.5
_FINDINGS_KEY = "hub_findings"


class _DownloadedFile:
    """A file with its record, as something to read. The value of its one block is the finding."""

    def __init__(self, file: File, record: HubRecord, checkpoint: Checkpoint | None = None) -> None:
        """`checkpoint` is the one that the file belongs to, if the file's structure has been found to hold."""
        self.file = file
        self.record = record
        self.checkpoint = checkpoint
        self.read_bytes = _LOCAL_READ_BYTES
        self.count_bytes: Callable[[int], None] = lambda nbytes: None
        """What is told of each read, and may raise to end the hashing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _look_up, (self.checkpoint, self.file.path, self.record)

    @property
    def stores(self) -> Sequence[Store]:
        return (self.file.store,)

    def iter_blocks(self, selection: Selection, order: Order, block_bytes: int, first: int = 0) -> Iterator[Block]:
        yield Block(selection.region, self.file.size, last=True)

    def locate(self, region: Region) -> Sequence[Extent]:
        return ()

    def advance_checksum(self, progress: ChecksumProgress) -> Sequence[PartialCrc]:
        return ()

    def read_block(self, selection: Selection, region: Region, verify: bool) -> tuple[Any, Sequence[ChecksumProgress]]:
        if self._has_its_hash():
            return "intact", ()
        return "edited" if self.record.shows_edit(self.file, is_sound=self.checkpoint is not None) else "corrupt", ()

    def _has_its_hash(self) -> bool:
        """Return whether the file has the recorded hash, whose length does not tell if git's header comes first."""
        import hashlib  # It loads OpenSSL, which costs 4 MB.

        size = self.file.size
        algorithm = "sha1" if len(self.record.hash) == 40 else "sha256"
        # Git may use either algorithm, and a mirror may give a plain SHA-1.
        headers = [b"", b"blob %d\0" % size]
        if size > _MAX_SIDE_FILE_BYTES and algorithm == "sha256":
            del headers[1:]
        hashes = [hashlib.new(algorithm, header, usedforsecurity=False) for header in headers]
        buffer = memoryview(bytearray(min(size, self.read_bytes)))
        for offset in range(0, size, self.read_bytes):
            part = buffer[: size - offset]
            self.file.read_directly(offset, part)
            for each in hashes:
                each.update(part)
            self.count_bytes(len(part))
        return any(each.hexdigest() == self.record.hash for each in hashes)


def _look_up(checkpoint: Checkpoint, path: str, record: HubRecord) -> _DownloadedFile:
    file = next(file.outermost for file in checkpoint.iter_files(checkpoint.catalog()) if file.outermost.path == path)
    downloaded = _DownloadedFile(file, record, checkpoint)
    downloaded.read_bytes = _REMOTE_READ_BYTES // 4 if file.is_remote else _LOCAL_READ_BYTES
    return downloaded


class _FindingFold(Fold[Finding, Finding]):
    """Collects the finding of each file. A file counts towards the progress while it is being read."""

    partial_type = Finding
    result_type = Finding
    keeps_values = False
    counts_as_progress = False

    def __init__(self, engine: Engine, files: Sequence[_DownloadedFile]) -> None:
        self._progress = engine.progress
        self._sizes = [each.file.size for each in files]
        self._bytes_under_way: Counter[int] = Counter()
        """What has been counted of each file that has no result yet."""
        self._lock = threading.Lock()
        self._has_ended = False
        self._units_of_checkpoints = {work for work, each in enumerate(files) if each.checkpoint is not None}

    def __getstate__(self) -> dict[str, Any]:
        """Return what a cluster's worker needs of the fold."""
        return {"_units_of_checkpoints": self._units_of_checkpoints}

    def can_run_on_cluster(self, work: int) -> bool:
        return work in self._units_of_checkpoints  # A worker finds a file through its checkpoint.

    def transform(self, records: list[Record]) -> Sequence[Finding]:
        return [record.value for record in records]

    def count_bytes(self, work: int, nbytes: int) -> None:
        """Add bytes of a file to the progress, from any thread. Once the fold has ended, stop that thread."""
        with self._lock:
            if self._has_ended:
                raise StoppedError("the job has ended")
            self._bytes_under_way[work] += nbytes
            self._progress.finished_bytes += nbytes
            self._progress.report()

    def end(self) -> None:
        """Stop the threads, and take out of the progress what a later run must read again."""
        with self._lock:
            self._has_ended = True
            self._progress.finished_bytes -= self._bytes_under_way.total()

    def resume(self, results: Sequence[Any], partial: Finding | None) -> None:
        self._progress.finished_bytes += sum(self._sizes[: len(results)])

    def merge(self, partial: Finding | None, record: Record) -> Finding:
        finding: Finding = record.value
        return finding

    def finish(self, work: int, partial: Finding) -> Finding:
        with self._lock:
            self._progress.finished_bytes += self._sizes[work] - self._bytes_under_way.pop(work, 0)
        return partial


class HashedFiles(Struct):
    """What the hub's hashes say of one checkpoint's files, by the paths that its pieces have."""

    intact: set[str] = set()
    edited: set[str] = set()
    errors: dict[str, CkptoolError] = {}

    @property
    def paths(self) -> set[str]:
        return self.intact | self.edited | set(self.errors)

    def find_error(self, tensor: Tensor) -> CkptoolError | None:
        """Return the fault of a file in which the tensor has values that no checksum of their own vouches for."""
        for piece in tensor.entry.pieces:
            if piece.file in self.errors and not piece.has_checksum:
                return self.errors[piece.file].for_tensor(tensor.name)
        return None

    def is_edited(self, tensor: Tensor) -> bool:
        return any(piece.file in self.edited for piece in tensor.entry.pieces)


def is_read_by_hashing(tensor: Tensor, hashed_paths: Collection[str]) -> bool:
    """Return whether reading a tensor would show no more than the hashing of those files does."""
    entry = tensor.entry
    if len(entry.pieces) != 1 or entry.error or tensor.value_dtype in (None, "string"):
        return False
    [piece] = entry.pieces
    decodes_any_bytes = isinstance(piece, StridedPiece) or tensor.dtype not in DTYPES  # The latter are GGUF's blocks.
    return piece.file in hashed_paths and decodes_any_bytes and piece.shape == tensor.shape and not piece.has_checksum


class DownloadCheck:
    """The checks of one job. Each file is judged once, whichever checkpoints and arguments lead to it."""

    def __init__(self, engine: Engine, *, has_manifest: bool) -> None:
        self._engine = engine
        self._has_manifest = has_manifest
        self._is_on = engine.journal.first_version >= FIRST_VERSION_WITH_VALUES  # An older job ends as it began.
        self._finder = DownloadFinder()
        self._findings = engine.journal.load(_FINDINGS_KEY, dict[str, Finding]) or {}

    @property
    def has_edits(self) -> bool:
        return "edited" in self._findings.values()

    def plan(self, checkpoint: Checkpoint, tensors: Sequence[Tensor]) -> dict[str, tuple[File, HubRecord]]:
        """Return each file to hash for these tensors, with its record, by the path that their pieces have."""
        if not self._is_on:
            return {}
        catalog = checkpoint.catalog()
        # Damage that shows in a file's structure is told more exactly without the hash.
        damaged = {problem.path for problem in catalog.problems if isinstance(problem, CorruptError)}
        found = {}
        with checkpoint.store.caching():
            for file in checkpoint.iter_files(catalog):
                stored = file.outermost
                is_sound = stored.is_regular and file.path not in damaged and not file.archive_damage
                if is_sound and (record := self._finder.find_record(stored.store, stored.path)):
                    found[file.path] = (stored, record)
        if not found:
            return {}
        for entry in catalog.entries.values():
            for piece in entry.pieces:
                if piece.file in found and piece.damage():
                    del found[piece.file]
        selected_bytes: dict[str, int] = {}
        for tensor in tensors:
            for piece in tensor.entry.pieces:
                is_covered = self._has_manifest or piece.has_checksum
                share = 0 if is_covered else (tensor.entry.nbytes or 0) // len(tensor.entry.pieces)
                selected_bytes[piece.file] = selected_bytes.get(piece.file, 0) + share
        is_all = len(tensors) == len(catalog.entries)
        return {
            path: (file, record)
            for path, (file, record) in found.items()
            if path in selected_bytes
            # A file on the hub is not fetched whole for a few tensors, nor for those that are checked anyway.
            and (not file.is_remote or selected_bytes[path] >= (1 if is_all else _MIN_SELECTED_SHARE * file.size))
        }

    def check_checkpoint(self, key: str, checkpoint: Checkpoint, tensors: Sequence[Tensor]) -> HashedFiles:
        """Hash the files that hold the tensors."""
        planned = self._engine.journal.load(f"{key}.plan", dict[str, HubRecord])
        if planned is None:
            planned = {path: record for path, (_, record) in self.plan(checkpoint, tensors).items()}
            self._engine.journal.store(f"{key}.plan", planned)
        if not planned:
            return HashedFiles()
        stored = {file.path: file.outermost for file in checkpoint.iter_files(checkpoint.catalog())}
        if not stored.keys() >= planned.keys():
            raise self._engine.journal.damage_error("its hashes do not match its job")
        files = {stored[path].path: _DownloadedFile(stored[path], planned[path], checkpoint) for path in planned}
        results = self._hash(key, list(files.values()))
        hashed = HashedFiles()
        for path in planned:
            result = results[stored[path].path]
            if result == "corrupt":
                result = _mismatch_error(stored[path].path)
            if isinstance(result, CkptoolError):
                hashed.errors[path] = result
            else:
                (hashed.intact if result == "intact" else hashed.edited).add(path)
        return hashed

    def check_rest(
        self,
        targets: Sequence[Target],
        reported: Sequence[CkptoolError],
        *,
        takes_side_files: bool,
        takes_weights: bool,
    ) -> list[CkptoolError]:
        """Check what else the targets hold of a download, and return the faults of files that are not `reported` yet.

        A file that could not be examined is hashed whatever the job takes, since it may be no checkpoint any more.
        """
        if not self._is_on:
            return []
        damaged = {normalise_path(error.path) for error in reported if isinstance(error, CorruptError | MissingError)}
        unexamined = {normalise_path(error.path) for error in reported} - damaged
        files: dict[str, _DownloadedFile] = {}
        faults: dict[str, CkptoolError] = {}
        # The snapshots in a cache share their blobs.
        seen = {_follow_links(path) for path in (*damaged, *self._findings)}
        for target in targets:
            if target.is_in_memory:
                continue
            store = target.new_store()
            try:
                with store.caching():
                    for path, is_lacking in self._iter_files_of(store, target.name, unexamined | damaged):
                        if _follow_links(path) in seen or not (takes_side_files or path in unexamined):
                            continue
                        if is_lacking:
                            faults[path] = _absence_error(path)
                        elif downloaded := self._choose(store, path, takes_weights or path in unexamined):
                            files[path] = downloaded
                            seen.add(_follow_links(path))
            except CkptoolError as error:
                self._engine.raise_if_fatal(error)
                if not reported:
                    faults[target.name] = error
        for path, result in self._hash_rest(list(files.values())).items():
            if isinstance(result, CkptoolError) and path not in unexamined:
                faults[path] = result
        for path, finding in self._findings.items():
            if finding == "corrupt" and path not in damaged:
                faults[path] = _mismatch_error(path)
        self._tell_findings()
        return [faults[path] for path in sorted(faults)]

    def _iter_files_of(self, store: Store, name: str, failed_paths: set[str]) -> Iterator[tuple[str, bool]]:
        """Yield each file that a target may have of a download, and whether it is one that is absent and needed."""
        if store.is_remote and not name.startswith("hf://"):
            return
        for match in [name] if store.exists(name) else store.glob(name):
            path = store.normalise(match)
            if not store.is_folder(path):
                yield path, False
                continue
            folder = store.real_path(path)
            inner_paths = [each for each in (*self._findings, *failed_paths) if is_within(each, folder)]
            yield from ((each, False) for each in inner_paths)
            inner_folders = dict.fromkeys([folder, *map(posixpath.dirname, inner_paths)])
            if not inner_paths:  # It may be a repository in the cache, of which no weights have arrived.
                snapshots = f"{folder}/snapshots"
                inner_folders |= {f"{snapshots}/{commit}": None for commit in store.list_folder(snapshots)}
            found = [self._finder.find_download(store, each) for each in inner_folders]
            for download in {each.root: each for each in found if each}.values():
                yield from (item for item in _iter_files_in(download) if is_within(item[0], folder))

    def _choose(self, store: Store, path: str, takes_weights: bool) -> _DownloadedFile | None:
        record = self._finder.find_record(store, path)
        if record is None or not (file := File(store, path)).is_regular:
            return None
        is_wanted = (takes_weights and not file.is_remote) or _is_side_file(file)
        return _DownloadedFile(file, record) if is_wanted else None

    def _hash_rest(self, files: list[_DownloadedFile]) -> dict[str, Finding | CkptoolError]:
        """Hash files that no state has pinned. If any has changed since an earlier run, all are begun afresh."""
        if not files:
            return {}
        import hashlib

        versions = sorted((each.file.path, each.file.identity, each.record.hash) for each in files)
        progress = self._engine.progress
        progress.finished_bytes = progress.total_bytes
        progress.total_bytes += sum(each.file.size for each in files)
        return self._hash(f"hub_rest/{hashlib.sha256(encoding.encode(repr(versions))).hexdigest()[:32]}", files)

    def _hash(self, key: str, files: list[_DownloadedFile]) -> dict[str, Finding | CkptoolError]:
        """Return what is found of each file, by its path. The largest come first, so that the threads end together."""
        files.sort(key=lambda each: (-each.file.size, each.file.path))
        fold = _FindingFold(self._engine, files)
        for work, each in enumerate(files):
            each.count_bytes = partial(fold.count_bytes, work)
            if each.file.is_remote:
                each.read_bytes = _REMOTE_READ_BYTES // min(len(files), MAX_REQUESTS)
        try:
            results = self._engine.fold(key, fold, [WorkUnit(each, each.file.path) for each in files])
        finally:
            fold.end()
        found = {each.file.path: result for each, result in zip(files, results, strict=True)}
        self._findings |= {path: result for path, result in found.items() if isinstance(result, str)}
        self._engine.journal.store(_FINDINGS_KEY, dict(self._findings))
        return found

    def _tell_findings(self) -> None:
        if count := list(self._findings.values()).count("intact"):
            notes.note(f"the hub's hash holds for {format_count(count, 'file')}")
        if edited := sorted(short_path(path) for path, finding in self._findings.items() if finding == "edited"):
            notes.note(f"changed since the download, and so not checked: {join_abridged(edited)}")


def _is_side_file(file: File) -> bool:
    has_known_name = find_kind(file.path) not in (None, "weights") or file.path.endswith(".index.json")
    return has_known_name and file.size <= _MAX_SIDE_FILE_BYTES


def _iter_files_in(download: Download) -> Iterator[tuple[str, bool]]:
    yield from ((f"{download.root}/{name}", False) for name in download.list_fetched())
    yield from ((f"{download.root}/{name}", True) for name in download.list_lacking())


def normalise_path(path: str | None) -> str:
    """Return an error's path as files are known here. A URL is left alone, since that would take a request."""
    if path and not urls.is_url(path):
        with suppress(ValueError):
            return LOCAL.normalise(path)
    return path or ""


def _follow_links(path: str) -> str:
    with suppress(ValueError):  # A name that was taken from an index may hold a NUL byte.
        return path if urls.is_url(path) or not path else LOCAL.real_path(path)
    return path


def _mismatch_error(path: str) -> CorruptError:
    hint = "Fetch it again, with `hf download REPO FILE --force-download`."
    return CorruptError("its bytes do not match the hub's hash", path=path, hint=None if urls.is_url(path) else hint)


def _absence_error(path: str) -> MissingError:
    return MissingError("the download lacks this file", path=path, hint="Run the download again.")
