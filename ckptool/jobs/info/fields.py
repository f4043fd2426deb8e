"""Looks up facts in side files and metadata. A damaged file or an odd value is a warning, and no error."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from ckptool import notes
from ckptool.assembly.catalog import Catalog
from ckptool.assembly.side_files import read_side_file
from ckptool.errors import CkptoolError, short_path

_MAX_NUMBER = 2**63


class Fields:
    """The keys of a JSON object. Each lookup takes some keys, and returns the first value of its type, or None."""

    def __init__(self, content: Mapping[str, Any], path: str | None = None) -> None:
        """A value of the wrong type gets one warning that names the file at `path`, or none if there is no path."""
        self.content = content
        self.path = path
        self._keys_warned_of: set[str] = set()
        self._sections: dict[str, Fields] = {}

    @classmethod
    def of_side_file(cls, catalog: Catalog, name: str) -> Fields:
        """Return those of the file called `name` beside a checkpoint. There are none if it is absent or damaged."""
        side_file = read_side_file(catalog, name, tolerated=(CkptoolError,))
        if side_file.error:
            notes.warn(f"{short_path(side_file.path)} is ignored: {side_file.error.cause}")
        return cls(side_file.content, side_file.path)

    def __bool__(self) -> bool:
        return bool(self.content)

    def get_section(self, key: str) -> Fields:
        """Return the object under `key`, which is empty if there is none."""
        if key not in self._sections:
            value = self.content.get(key)
            self._sections[key] = Fields(value if isinstance(value, dict) else {}, self.path)
        return self._sections[key]

    def get_text(self, *keys: str) -> str | None:
        """Return a string that is not empty."""
        text: str | None = self._get(keys, str, "text")
        return text if text else None

    def get_names(self, *keys: str) -> list[str] | None:
        """Return a list of strings. One string counts as a list of one."""
        names: list[str] | str | None = self._get(keys, list[str] | str, "a list of names")
        return [names] if isinstance(names, str) else names

    def get_count(self, *keys: str) -> int | None:
        """Return a whole number of at least 0. It may be text, which is all that safetensors can store."""
        count: int | None = self._get(keys, int, "a whole number")
        return count if count is not None and count >= 0 else None

    def get_number(self, *keys: str) -> float | None:
        """Return any number, which may be stored as text."""
        number: float | None = self._get(keys, int | float, "a number")
        return number

    def get_flag(self, *keys: str) -> bool | None:
        """Return true or false."""
        flag: bool | None = self._get(keys, bool, "true or false")
        return flag

    def _get(self, keys: tuple[str, ...], kind: Any, description: str) -> Any:
        for key in keys:
            if self.content.get(key) is None:
                continue
            try:
                value = msgspec.convert(self.content[key], kind, strict=False)
                if not isinstance(value, int) or abs(value) < _MAX_NUMBER:
                    return value
            except (msgspec.ValidationError, UnicodeError):
                pass
            # Some models give a list or an object, with a value for each of their parts. That is no mistake.
            is_for_parts = isinstance(self.content[key], list | dict)
            if self.path and not is_for_parts and key not in self._keys_warned_of:
                self._keys_warned_of.add(key)
                notes.warn(f'{short_path(self.path)}: "{key}" is ignored, since it is not {description}')
        return None
