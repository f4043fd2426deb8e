"""Chooses the store that a path belongs to."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ckptool.storage.archives.signatures import HEAD_BYTES, detect_archive
from ckptool.storage.files import File
from ckptool.storage.local import LocalStore
from ckptool.storage.store import Store
from ckptool.storage.urls import is_url, strip_secrets

if TYPE_CHECKING:
    from ckptool.storage.archives.store import ArchiveStore


def open_store(path: str) -> Store:
    """Return a new store for `path` and the files around it. It remembers nothing, and has made no request yet."""
    if is_url(path):
        from ckptool.storage.remote.store import RemoteStore

        return RemoteStore()
    return LocalStore()


def store_for(path: str, at_hand: Store) -> Store:
    """Return `at_hand` if it can reach `path`, and otherwise a new store. A local model may have a remote adapter."""
    return at_hand if at_hand.is_remote == is_url(path) else open_store(path)


def resolve_name(typed: str | os.PathLike[str]) -> tuple[Store, str]:
    """Return a new store for what the user typed, and our name for it, which holds no password or query."""
    name = strip_secrets(os.fspath(typed))
    return open_store(name), name


def open_file(path: str) -> File:
    """Return the file at a local path or a URL, for a caller that has no store at hand."""
    return find_file(open_store(path), path)


def find_file(store: Store, path: str) -> File:
    """Return the file at `path`, which may lead through archives that `store` holds."""
    file = File(store, path)
    if file.exists:
        return file
    inner_store = enter_archives(store, path)
    return file if inner_store is store else File(inner_store, path)


def enter_archives(store: Store, path: str) -> Store:
    """Return the store of the innermost archive that `path` leads through, or `store` if it leads through none."""
    with store.caching():
        ancestor = os.path.dirname(path)
        while ancestor and not store.exists(ancestor) and store.parent(ancestor) != ancestor:
            ancestor = store.parent(ancestor)
        archive_store = open_as_archive(store, ancestor)
        return enter_archives(archive_store, path) if archive_store else store


def open_as_archive(store: Store, path: str) -> ArchiveStore | None:
    """Return the store of the files in the archive at `path`, or None if no archive that we can read is there."""
    if not path or not store.is_file(path):
        return None
    file = File(store, path)
    kind = detect_archive(file.read_available(0, HEAD_BYTES))
    if kind is None:
        return None
    from ckptool.storage.archives.store import open_archive

    return open_archive(file, kind)
