"""Opens an archive as a store, and remembers its listing."""

from __future__ import annotations

from ckptool import limits
from ckptool.storage.archives.compressed_files import list_compressed
from ckptool.storage.archives.listings import compressed_listings
from ckptool.storage.archives.store import ArchiveStore
from ckptool.storage.archives.tar_files import list_plain_tar
from ckptool.storage.archives.tree import Tree
from ckptool.storage.archives.zip_files import list_zip
from ckptool.storage.files import File


def open_archive(file: File, kind: str) -> ArchiveStore:
    """Return the store of the files in `file`, which is of one of the kinds that can be read."""
    outer = file.store
    depth = outer.depth + 1 if isinstance(outer, ArchiveStore) else 1
    limits.require_within(depth, limits.MAX_ARCHIVE_DEPTH, "levels of archives in archives", file.path)
    with outer.archive_lock, outer.caching():
        # Later reads must not depend on the working folder, so they go by the normalised path.
        archive = File(outer, outer.normalise(file.path))
        store = outer.archives.get(archive.path)
        if not isinstance(store, ArchiveStore) or store.archive.identity != archive.identity:
            store = outer.archives[archive.path] = ArchiveStore(archive, _list_files(archive, kind))
        store.add_spelling(file.path)
        return store


def _list_files(file: File, kind: str) -> Tree:
    if kind == "zip":
        return list_zip(file)
    if kind == "tar":
        return list_plain_tar(file)
    key = (file.path, file.identity)
    tree = compressed_listings.get(key)
    if tree is None:
        tree = compressed_listings[key] = list_compressed(file, kind)
    return tree
