"""Every error that ckptool raises, and how one is worded.

An error, a hint or a logged note names an option as a keyword argument in backticks: `exclude=`, `force=True` or
`format="json"`. It never names a flag. `render/messages.py` turns these into flags for the command line.
"""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self, TypeAlias

_SECRET_QUERY = r"(?i)[?#](?:[^\s?#]*&)?[\w.-]{0,40}(?:sig|token|credential|passw|secret|auth|key)[\w.-]{0,40}="
"""Matches the start of a query that holds a secret. Outside HTTP, any other question mark is a wildcard."""
_USER_AND_PASSWORD = r"(\w://?)[^/\s@:[]*:(?!\d+(?![^/\s]))\S{0,4096}@"
"""A password may have a slash in it, but digits alone before a slash are a port."""
_HTTP_TOKEN = r"(?i)(https?://?)(?!(?:versionid|generation|snapshot)=|query\d+@)[^/\s]+@"
"""Our own names for URLs have one of those labels in the place of a user."""
_QUERY_END = r"""\S*[^\s'".,:)]"""

_MAX_SEPARATE_ERRORS = 5
"""So many damaged tensors are still named one by one. Those of a missing file never are."""
_MAX_NAMED_TENSORS = 2

Fault: TypeAlias = tuple[str | None, str]
"""The file and the cause that the errors of many tensors may have in common."""


class CkptoolError(Exception):
    """The base of all errors. The message gives the file, the tensor, the cause and what to try, and no secret."""

    pickle_globals: Collection[str] | None = None
    """If a file with a pickle failed to open, these are the globals that it had named by then."""

    def __init__(
        self, cause: str, *, path: str | None = None, tensor: str | None = None, hint: str | None = None
    ) -> None:
        self.cause = redact(cause)
        super().__init__(self.cause)
        self.path = path
        self.tensor = tensor
        self.hint = hint

    def __str__(self) -> str:
        parts = [short_path(self.path)] if self.path else []
        if self.tensor is not None:
            parts.append(f'tensor "{self.tensor}"')
        message = ": ".join([*parts, self.cause])
        return redact(f"{message}. {self.hint}" if self.hint else message)

    def for_tensor(self, tensor: str | None) -> Self:
        """Return a copy that names `tensor`, since one stored error serves many tensors and many threads."""
        error = copy.copy(self)
        error.tensor = tensor
        error.__cause__ = self.__cause__
        return error

    def without_traceback(self) -> Self:
        """Return a copy that is cheap to keep. A traceback holds its frames, and so the values that were read."""
        return copy.copy(self)


class CorruptError(CkptoolError):
    """The bytes are not what the format demands: cut short, inconsistent, or failing a checksum."""


class MissingError(CkptoolError):
    """A part that the checkpoint should have is absent: a shard, a chunk or a slice."""


class UnsupportedError(CkptoolError):
    """The input may be sound, but ckptool cannot or will not decode it."""


class NotFoundError(CkptoolError, KeyError):
    """No checkpoint or tensor has that name."""


class SelectionError(CkptoolError, IndexError):
    """An index that is malformed or does not fit its tensor."""


class UsageError(CkptoolError, ValueError):
    """Arguments that cannot be carried out as given."""


class ChangedError(CkptoolError):
    """A file was rewritten, replaced or deleted after it was opened."""


class StorageError(CkptoolError):
    """The system failed a read or a write. The same call may succeed later."""


class NotAuthorisedError(StorageError):
    """A server wants other credentials. A job that gets them can continue."""


class GatedError(NotAuthorisedError):
    """A model on the hub whose owner has not given access."""


class NoRangesError(StorageError):
    """A server that will not send just a part of a file."""


class StateError(CkptoolError):
    """A saved state that cannot be used: damaged, locked, too new, or of another job."""


class ClusterError(CkptoolError):
    """The cluster cannot run the job. Nothing is known to be wrong with the checkpoints."""


class StoppedError(CkptoolError):
    """A job reached its `max_bytes`. Its state is saved."""


class QueueClosedError(CkptoolError):
    """A queue takes no more items, or has none left to give."""


class InternalError(CkptoolError):
    """A rule of ckptool's own was broken."""


def raise_if_system_failed(error: CkptoolError) -> None:
    """Raise a failed read, which says nothing about a file and so is no ground for skipping a check.

    A server's refusal is not raised, since a link may be signed for the weights alone.
    """
    if isinstance(error, StorageError) and not isinstance(error, NotAuthorisedError):
        raise error


@contextmanager
def skipping_bad_input() -> Iterator[None]:
    """Leave the block if what it reads is damaged, absent or unsupported. A failed read is still raised."""
    try:
        yield
    except CkptoolError as error:
        raise_if_system_failed(error)


def missing_extra_error(purpose: str, packages: str, extra: str, path: str | None = None) -> UnsupportedError:
    """Return the error for an optional package that is not installed, with the command that installs it."""
    hint = (
        f"Run `pip install {packages}` in ckptool's environment. "
        f"With uv or pipx, install `ckptool[{extra}]` from its clone, as `'.[{extra}]'`."
    )
    return UnsupportedError(f"{purpose} needs a package that is missing", path=path, hint=hint)


def redact(text: str) -> str:
    """Return text without the passwords, tokens and queries of the URLs in it."""
    if ":/" not in text:
        return text
    text = re.sub(_USER_AND_PASSWORD, r"\1", text)
    text = re.sub(_HTTP_TOKEN, r"\1", text)
    text = re.sub(rf"""(?i)(https?:/(?:[-_]\?+-of-\?*|[^?\s"])*+)\?{_QUERY_END}""", r"\1", text)
    return re.sub(_SECRET_QUERY + _QUERY_END, "", text)


def short_path(path: str) -> str:
    """Return `path` without the working folder in front, as a person would type it."""
    try:
        working_folder = os.getcwd()
    except OSError:  # It has been deleted.
        return path
    return path.removeprefix(working_folder.replace(os.sep, "/").rstrip("/") + "/") or "."


def join_abridged(names: Sequence[str], at_most: int = 12) -> str:
    """Return the first few names and a count of the rest, since a thousand names would bury a message."""
    shown = ", ".join(names[:at_most])
    return f"{shown} and {len(names) - at_most} more" if len(names) > at_most else shown


def identify_fault(error: CkptoolError) -> Fault:
    """Return the file and the cause of an error, without the details after a colon, which differ between tensors."""
    return error.path, error.cause.partition(":")[0]


def group_errors(errors: Iterable[CkptoolError]) -> list[CkptoolError]:
    """Return the distinct errors in order, with one that counts the tensors in the place of many with one fault.

    A missing shard, for one, is an error in each of its tensors.
    """
    errors_of_fault: dict[Fault, dict[str, CkptoolError]] = {}
    for error in errors:
        errors_of_fault.setdefault(identify_fault(error), {}).setdefault(str(error), error)
    grouped = []
    for errors_by_message in errors_of_fault.values():
        alike = list(errors_by_message.values())
        names = list(dict.fromkeys(error.tensor for error in alike if error.tensor is not None))
        if len(names) > _MAX_SEPARATE_ERRORS or (names and len(alike) > 1 and isinstance(alike[0], MissingError)):
            grouped.append(_merge_errors(alike, names))
        else:
            grouped += alike
    return grouped


def _merge_errors(errors: list[CkptoolError], names: list[str]) -> CkptoolError:
    merged = errors[0].for_tensor(None)
    if any(error.cause != merged.cause for error in errors):
        _, merged.cause = identify_fault(merged)
    count = "1 tensor" if len(names) == 1 else f"{len(names):,} tensors"
    listed = join_abridged([f'"{name}"' for name in names], _MAX_NAMED_TENSORS)
    merged.cause += f"; this affects {count} ({listed})"
    return merged
