"""Decides when an archive is looked into, and where the search inside it begins."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckptool.discovery.finder import sniff_file
from ckptool.errors import CkptoolError
from ckptool.formats import registry
from ckptool.formats.detection import Format, Probe
from ckptool.storage.archives.signatures import is_archive_name, leads_through_archive
from ckptool.storage.registry import enter_archives, open_as_archive
from ckptool.storage.store import Store

if TYPE_CHECKING:
    from ckptool.storage.archives.store import ArchiveStore


def is_zipped_folder(probe: Probe, format: Format) -> bool:
    """Return whether a `.zip` that `format` has recognised is rather a folder that holds one of its files."""
    if probe.zip is None:
        return False
    if not probe.zip.has_own_directory:
        return True
    # A format whose own files are the members, as `.npy` files are, also takes a model's folder with one such file.
    names = probe.zip.members
    others = tuple(suffix for suffix in registry.checkpoint_suffixes() if suffix not in format.suffixes)
    has_own_files = any(name.endswith(format.suffixes) for name in names)
    return has_own_files and any(name.endswith(others) for name in names)


def find_top_folder(store: Store, folder: str) -> str:
    """Return the first folder from `folder` down that is more than a wrapper, since `tar` keeps whole paths."""
    seen = set()
    while store.real_path(folder) not in seen:  # A link may lead back up.
        seen.add(store.real_path(folder))
        names = [name for name in store.list_folder(folder) if not name.startswith(".")]
        if len(names) != 1 or not store.is_folder(posixpath.join(folder, names[0])):
            break
        parent, folder = folder, posixpath.join(folder, names[0])
        if len([name for name in store.list_folder(folder) if not name.startswith(".")]) != 1:
            return parent  # The search takes the last step itself, and so says which folder it opens.
    return folder


def enter_run_archive(store: Store, names: Sequence[str]) -> Store:
    """Return the store in which to look for the steps of a run: that of an archive, if one holds them all."""
    if not store.exists(names[0]):
        return enter_archives(store, names[0]) if not store.is_remote or leads_through_archive(names[0]) else store
    if len(names) > 1 or not is_archive_name(names[0]) or sniff_file(store, names[0]):
        return store
    inside = open_as_archive(store, names[0])
    if inside is None or inside.tree.lone_name:
        return store
    if inside.tree.damage:  # A run that has lost its last steps would look like a shorter one.
        raise inside.tree.damage.without_traceback()
    return inside


def explain_failure(store: ArchiveStore, error: CkptoolError) -> CkptoolError:
    """Return the error for a search in an archive that found nothing. A file that is lost or unreadable may be why."""
    return (store.tree.damage or store.tree.refusal or error).without_traceback()
