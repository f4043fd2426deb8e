"""Watches the folder of a live training run, and tells which steps are there and how long each has been unchanged."""

from __future__ import annotations

import os
import posixpath
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ckptool import notes
from ckptool.discovery.run_steps import RunStep, identify_paths, read_stamp
from ckptool.errors import ChangedError, CorruptError, MissingError, NotAuthorisedError, StorageError
from ckptool.pipeline.typed_queue import produce_in_background
from ckptool.storage.recording import RecordingStore
from ckptool.storage.registry import open_store, store_for
from ckptool.storage.store import Identity, Store
from ckptool.storage.urls import is_url

POLL_SECONDS = 0.2
_MAX_POLL_SECONDS = 10.0
_FAILED_LOOKS_BEFORE_WARNING = 10
_REST_PER_LOOKING_TIME = 10
"""The watcher rests this many times as long as a look took, so that a long or remote run costs little."""
_REST_PER_GLANCING_TIME = 60
_IDLE_REST_PER_LOOKING_TIME = 300
"""Even if no glance shows a change it looks now and then, since a library may read files behind the store's back."""


class Sighting(NamedTuple):
    """One step, as the watcher saw it."""

    step: RunStep
    stamp: str
    """What `read_stamp` gave."""
    files: tuple[tuple[str, Identity | None], ...]
    """The version of the step's own files and of all that belong with them."""
    is_unchanged: bool
    """Whether the look before this one saw the same."""
    quiet_seconds: float
    """How long ago any of those files last changed."""

    @property
    def modified_ns(self) -> int:
        """When the newest of the files was written, by the clock of their file system."""
        return max((identity.modified_ns for _, identity in self.files if identity), default=0)


class Watcher:
    """An observer that looks at a run again and again, on a thread of its own."""

    def __init__(self, list_steps: Callable[[Store], list[RunStep]]) -> None:
        self._list_steps = list_steps
        self._sightings: dict[str, Sighting] = {}
        self._last_look_time = 0.0
        self._recording: RecordingStore | None = None
        """All that the last look found out from local files. It is None if that look failed, or the run is remote."""
        self._look_seconds = 0.0
        self._look_end_time = 0.0

    @contextmanager
    def watch_in_background(self) -> Iterator[Iterator[list[Sighting]]]:
        """Give an endless iterator over what each look saw, through a typed queue. The watching ends with the block."""
        stop = threading.Event()
        try:
            with produce_in_background(self._iter_looks(stop), list, capacity=1) as looks:
                yield looks
        finally:
            stop.set()

    def look(self, now: float) -> list[Sighting]:
        """Return the steps that exist, one series after another. `now` is the time in seconds since 1970."""
        self._recording = None
        store = RecordingStore()
        seen = []
        for step in self._list_steps(store):
            # The stamp is taken last, so that any change which outdates it also shows in the files.
            files = _identify_files(store_for(step.path, store), step)
            if not is_url(step.path):
                store.pin(files)
            seen.append(Sighting(step, read_stamp(step), files, is_unchanged=False, quiet_seconds=0.0))
        store.drop_implied_answers()
        self._recording = None if store.is_blank else store
        return self._date(seen, now)

    def glance(self, now: float) -> list[Sighting] | None:
        """Return what `look` would, at a fraction of the cost, or None if something has changed since the last."""
        if self._recording is None or self._recording.has_changed():
            return None
        return self._date(list(self._sightings.values()), now)

    def _date(self, seen: list[Sighting], now: float) -> list[Sighting]:
        """Return the sightings, each with how long it has been unchanged, and remember them."""
        sightings = {}
        for sighting in seen:
            step = sighting.step
            earlier = self._sightings.get(step.path)
            if earlier and earlier.step == step and earlier.files == sighting.files:
                quiet_seconds = earlier.quiet_seconds + max(0.0, now - self._last_look_time)
                sighting = sighting._replace(is_unchanged=True, quiet_seconds=quiet_seconds)
            elif not self._last_look_time and sighting.modified_ns:
                # Only what was there before the watching began is dated by another machine's clock.
                sighting = sighting._replace(quiet_seconds=max(0.0, now - sighting.modified_ns / 1e9))
            sightings[step.path] = sighting
        self._sightings = sightings
        self._last_look_time = now
        return list(sightings.values())

    def _iter_looks(self, stop: threading.Event) -> Iterator[list[Sighting]]:
        failed_looks = 0
        while not stop.is_set():
            rest_seconds = POLL_SECONDS
            try:
                started = time.thread_time()
                sightings = self.glance(time.time())
                rest_seconds = max(rest_seconds, _REST_PER_GLANCING_TIME * (time.thread_time() - started))
                if self._is_look_due(has_changed=sightings is None):
                    sightings, rest_seconds = self._look_and_time(), POLL_SECONDS
                failed_looks = 0
            except (ChangedError, CorruptError, MissingError) as error:
                sightings = None  # Most often, the trainer changed the files during the look.
                failed_looks += 1
                if failed_looks == _FAILED_LOOKS_BEFORE_WARNING:
                    notes.warn(f"still waiting to see the run's steps: {error}")
            except NotAuthorisedError:
                raise
            except StorageError as error:
                notes.warn(f"{error}; trying again")
                stop.wait(_MAX_POLL_SECONDS)
                continue
            if sightings is not None:
                yield sightings
            is_remote = any(open_store(path).is_remote for path in list(self._sightings)[:1])
            stop.wait(_MAX_POLL_SECONDS if is_remote else min(rest_seconds, _MAX_POLL_SECONDS))

    def _is_look_due(self, *, has_changed: bool) -> bool:
        rested_seconds = time.monotonic() - self._look_end_time
        if has_changed:
            return rested_seconds >= min(_REST_PER_LOOKING_TIME * self._look_seconds, _MAX_POLL_SECONDS)
        return rested_seconds >= _IDLE_REST_PER_LOOKING_TIME * self._look_seconds

    def _look_and_time(self) -> list[Sighting]:
        started = time.thread_time()
        try:
            return self.look(time.time())
        finally:
            self._look_seconds = time.thread_time() - started
            self._look_end_time = time.monotonic()


def _identify_files(store: Store, step: RunStep) -> tuple[tuple[str, Identity | None], ...]:
    """Return the version of a step's own files, and of the others in its folder or with its prefix."""
    paths = [*step.source.shards, *step.source.indexes]
    if store.is_folder(step.path):
        paths += [posixpath.join(step.path, name) for name in store.list_folder(step.path)]
    elif not step.source.is_one_file:
        folder, prefix = os.path.split(step.path)
        paths += [posixpath.join(folder, name) for name in store.list_folder(folder) if name.startswith(f"{prefix}.")]
    return identify_paths(paths)
