"""Keeps what a job has done, as values by key, and collects in memory what the state file has yet to get."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from ckptool.errors import StateError
from ckptool.pipeline import encoding
from ckptool.version import STATE_VERSION

if TYPE_CHECKING:
    from ckptool.pipeline.state_file import StateFile

T = TypeVar("T")

FIRST_VERSION_KEY = "first_version"

CollectChanges = Callable[[], tuple[dict[str, Any], Callable[[], None]]]
"""A function that returns some unsaved values by key, and a function to call once they have been saved."""


class Journal:
    """A job's saved values by key. Keys are paths: dropping `a/` drops `a/b`.

    Without a state file it loads nothing and saves nothing, so a job need not ask whether it can be resumed.
    """

    def __init__(self, file: StateFile | None) -> None:
        self.file = file
        self._loaded = file.values if file else {}
        self._migrated: dict[str, bytes] = {}
        self._has_committed = False
        self._unsaved: dict[str, Any] = {}
        self._dropped_prefixes: list[str] = []
        self._value_getters: dict[str, Callable[[], Any]] = {}
        self._change_collectors: dict[str, CollectChanges] = {}

    @property
    def first_version(self) -> int:
        """The version of the state when its job began, whose view and plan the job keeps to its end."""
        return self.load(FIRST_VERSION_KEY, int) or STATE_VERSION

    def migrate(self, migrate: Callable[[Mapping[str, bytes], int], dict[str, bytes]]) -> None:
        """Add what `migrate` makes of the file's values and version. The file changes at the next commit."""
        if self.file is None:
            return
        try:
            self._migrated = migrate(self._loaded, self.file.version)
        except StateError as error:
            raise self.refusal_error(error.cause) from error
        self._loaded = self._loaded | self._migrated

    def load(self, key: str, type: type[T]) -> T | None:
        """Return what an earlier run stored under `key`, or None."""
        if key not in self._loaded:
            return None
        try:
            return encoding.decode(self._loaded[key], type)
        except StateError as error:
            raise self.refusal_error(error.cause) from error

    def store(self, key: str, value: Any) -> None:
        """Have the next save write `value`."""
        self.store_all({key: value})

    def store_all(self, values: dict[str, Any]) -> None:
        """Have the next save write all of `values`. A signal cannot come between them."""
        if self.file:
            self._unsaved.update(values)

    def store_on_every_save(self, key: str, get_value: Callable[[], Any]) -> None:
        """Have every save call `get_value`, and write its answer."""
        if self.file:
            self._value_getters[key] = get_value

    def store_changes_on_every_save(self, key: str, collect: CollectChanges) -> None:
        """Have every save ask `collect` what is new under the prefix `key`."""
        if self.file:
            self._change_collectors[key] = collect

    def drop(self, prefix: str) -> None:
        """Forget every key that starts with `prefix`, and have the next save remove it."""
        self._change_collectors = _without_prefix(self._change_collectors, prefix)
        self._value_getters = _without_prefix(self._value_getters, prefix)
        self._unsaved = _without_prefix(self._unsaved, prefix)
        self._loaded = _without_prefix(self._loaded, prefix)
        self._migrated = _without_prefix(self._migrated, prefix)
        self._dropped_prefixes.append(prefix)

    def save(self) -> None:
        """Write what is new, in one transaction. A run that has not advanced leaves the file as it was."""
        if self.file is None:
            return
        changes = [collect() for collect in self._change_collectors.values()]
        values = {key: get_value() for key, get_value in self._value_getters.items()} | self._unsaved
        for changed_values, _ in changes:
            values |= changed_values
        encoded = {key: encoding.encode(value) for key, value in values.items()}
        if encoded and (self._has_committed or not encoded.items() <= self._loaded.items()):
            self._has_committed = True
            self.file.commit(self._migrated | encoded, self._dropped_prefixes, version=STATE_VERSION)
            self._migrated = {}
            self._dropped_prefixes = []
        for _, mark_as_saved in changes:
            mark_as_saved()
        self._unsaved = {}

    def damage_error(self, detail: str) -> StateError:
        """Return the error for a state whose values contradict each other or the job."""
        return self.refusal_error(f"the state is damaged ({detail})")

    def refusal_error(self, cause: str) -> StateError:
        """Return the error for a state from which the job cannot continue."""
        assert self.file
        return self.file.refusal_error(cause)


def _without_prefix(values: dict[str, T], prefix: str) -> dict[str, T]:
    return {key: value for key, value in values.items() if not key.startswith(prefix)}
