"""Defines `RecordingStore`, which tells cheaply whether a search of local folders would now find something else."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable

from ckptool.storage.local import LOCAL, LocalReader, LocalStore
from ckptool.storage.store import Identity

_LOG_ENDINGS = (".out", ".err", "log", "stdout", "stderr")
"""A search opens files so named, such as `slurm-123.out`, only to find that they are no checkpoints."""


class RecordingStore(LocalStore):
    """A local store that remembers its first answer to each question, and can ask them all again.

    Folders are listed again, since their times are coarse, and some mounts keep none. Of a file that was never opened
    only the outline counts, so that a log which grows beside the checkpoints is no change.
    """

    def __init__(self) -> None:
        super().__init__()
        self._listings: dict[str, list[str]] = {}
        self._outlines: dict[str, Hashable] = {}
        self._versions: dict[str, Identity | None] = {}

    @property
    def is_blank(self) -> bool:
        """Whether it has been asked nothing."""
        return not (self._listings or self._outlines or self._versions)

    def identity(self, path: str) -> Identity | None:
        identity = super().identity(path)
        self._outlines.setdefault(path, _outline(identity))
        return identity

    def list_folder(self, folder: str) -> list[str]:
        names = super().list_folder(folder)
        self._listings.setdefault(folder, list(names))
        return names

    def open_reader(self, path: str) -> LocalReader:
        reader = super().open_reader(path)
        if path.endswith(_LOG_ENDINGS):
            self._outlines.setdefault(path, _outline(reader.identity))
        else:
            self._versions.setdefault(path, reader.identity)
        return reader

    def pin(self, versions: Iterable[tuple[str, Identity | None]]) -> None:
        """Count any change to these files, as if they had been opened."""
        for path, identity in versions:
            self._versions.setdefault(path, identity)

    def drop_implied_answers(self) -> None:
        """Forget the answers that follow from others, which are most. Call this once the questions have ended."""
        names_in = {folder.rstrip("/") or folder: set(names) for folder, names in self._listings.copy().items()}

        def is_implied(path: str, outline: Hashable) -> bool:
            if outline is not None or path in self._versions:
                return path in self._versions or bool(self._listings.get(path))
            folder, name = os.path.split(path)
            parent = self._versions.get(folder)
            return bool(parent and parent.is_file) or (folder in names_in and name not in names_in[folder])

        outlines = self._outlines.copy()
        self._outlines = {path: outline for path, outline in outlines.items() if not is_implied(path, outline)}

    def has_changed(self) -> bool:
        """Return whether any answer would now be another."""
        # The answers are copied, since another thread may still use an archive that this store opened.
        return (
            any(LOCAL.list_folder(folder) != names for folder, names in self._listings.copy().items())
            or any(LOCAL.identity(path) != identity for path, identity in self._versions.copy().items())
            or any(_outline(LOCAL.identity(path)) != outline for path, outline in self._outlines.copy().items())
        )


def _outline(identity: Identity | None) -> Hashable:
    """Return what kind of thing is at a path, and whether it is empty."""
    return identity and (identity.mode, identity.size > 0)
