"""Pins a job's inputs in its first run, so that later runs read the same files or refuse."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ckptool.discovery.source import Source
from ckptool.errors import short_path
from ckptool.formats.shards import WantedNames
from ckptool.pipeline.encoding import Count
from ckptool.pipeline.journal import Journal
from ckptool.pipeline.migrations.refusals import require_continuable
from ckptool.pipeline.migrations.values import was_shown_as_stored
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.targets import Target
from ckptool.storage.files import File
from ckptool.storage.registry import find_file, store_for
from ckptool.storage.store import Store


class PinnedInput(Struct):
    """One checkpoint of a job, as the job's first run found it."""

    name: str
    argument: Count
    """The position, among the job's arguments, of the name or pattern that led to it."""
    source: Source | None = None
    """Its format and files. None if it could not be found or opened."""
    fingerprints: list[tuple[str, str]] = []
    """The path and the fingerprint of each of its files. A run that saves no state takes none."""
    nbytes: Count = 0
    """About how many bytes the job reads of it."""


def take_fingerprints(checkpoint: Checkpoint, wanted_names: WantedNames = ()) -> list[tuple[str, str]]:
    """Return the path and the fingerprint of each file of the checkpoint, but for shards that `wanted_names` spare."""
    return [(file.path, file.fingerprint()) for file in checkpoint.iter_files(checkpoint.open_wanted(wanted_names))]


def open_pinned(
    journal: Journal, key: str, target: Target, wanted_names: WantedNames = (), *, source: Source | None = None
) -> Checkpoint:
    """Find and open the one checkpoint that `target` means, or open a `source` that it has led to.

    With a state it is pinned under `key`, and a later run gets the same files or refuses.
    If its index has the `wanted_names`, only the index and the shards of those tensors are opened and pinned.
    """
    store = target.new_store()
    with store.caching():
        pinned = journal.load(key, PinnedInput)
        if pinned is None:
            source = source or target.find_source(store, wanted_names)
            pinned = PinnedInput(source.name, argument=0, source=source)
            if journal.file or not source.shards:  # A source without shards has a damaged index, which this raises.
                pinned.fingerprints = take_fingerprints(target.open_source(store, source, wanted_names), wanted_names)
            journal.store(key, pinned)
        checkpoint = reopen_pinned(journal, store, target, pinned, wanted_names)
    require_continuable(journal, checkpoint)
    checkpoint.tell_notes()
    return checkpoint


def reopen_pinned(
    journal: Journal, store: Store, target: Target, pinned: PinnedInput, wanted_names: WantedNames = ()
) -> Checkpoint:
    """Open a pinned checkpoint, and refuse the state unless its files are those that were pinned."""
    if not (pinned.source and pinned.source.shards):
        raise journal.damage_error("an input has no files")
    pinned_paths = {path for path, _ in pinned.fingerprints}
    if pinned_paths.issuperset(pinned.source.shards):  # The first run had all open, and may have begun their checksums.
        wanted_names = ()
    with store.caching():
        try:
            checkpoint = target.open_source(store, pinned.source, wanted_names)
            if was_shown_as_stored(journal, checkpoint.open_catalog):
                checkpoint = target.open_source(store, replace(pinned.source, dequantize=False), wanted_names)
        finally:
            # This comes after the opening, so that no other version can slip in between the two.
            require_pinned_files(journal, store, pinned)
    if journal.file:
        # A cached checkpoint may have more shards open than this job reads.
        known_paths = pinned_paths.union(pinned.source.shards) if wanted_names else pinned_paths
        for file in checkpoint.iter_files(checkpoint.open_catalog):
            if file.path not in known_paths:
                raise journal.refusal_error(f"{short_path(file.path)} has appeared since this job began")
    return checkpoint


def require_pinned_files(journal: Journal, store: Store, pinned: PinnedInput) -> None:
    """Refuse the state unless each pinned file still has its fingerprint."""
    paths = [path for path, _ in pinned.fingerprints]
    present_fingerprints = store.map(lambda path: find_file(store_for(path, store), path).fingerprint(), paths)
    for (path, fingerprint), present in zip(pinned.fingerprints, present_fingerprints, strict=True):
        if present != fingerprint:
            what_happened = "is gone" if present == "missing" else "has changed"
            raise journal.refusal_error(f"{short_path(path)} {what_happened} since this job began")


def require_local_files_unchanged(checkpoint: Checkpoint, other_files: Sequence[File] = ()) -> None:
    """Raise if a local file of the open shards or of `other_files` has changed. A job calls this after its reads.

    Each read checks only its own file, and a trainer that was replacing shards when the job began may by now have
    reached the rest. A request for each remote file would cost too much, and a folder changes for many reasons.
    """
    for file in (*checkpoint.iter_files(checkpoint.open_catalog), *other_files):
        is_folder = file.identity is not None and file.identity.is_folder
        if not file.is_remote and not is_folder:
            file.require_unchanged()
