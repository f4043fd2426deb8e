"""Defines the interface that each kind of URL implements, with the retries and settings that all kinds share."""

from __future__ import annotations

import math
import os
import random
import re
import stat
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ckptool import notes
from ckptool.errors import CkptoolError, UsageError
from ckptool.storage import urls
from ckptool.storage.identity import Identity
from ckptool.storage.remote.failures import TransientError, unreachable_error

R = TypeVar("R")

FOLDER = Identity(size=0, modified_ns=0, inode=0, mode=stat.S_IFDIR)
FIRST_WAIT_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 60.0
_MAX_REQUESTED_WAIT_SECONDS = 600
"""A server that asks for a longer pause is not waited for. The hub renews its quotas every five minutes."""
_MAX_SILENT_WAIT_SECONDS = 5


class StatResult(NamedTuple):
    """What a server says is at a URL."""

    identity: Identity | None = None
    access_error: CkptoolError | None = None
    """This is why the server would not say. Many refuse whatever they lack, so for a guessed name it means absence."""
    head: bytes = b""
    """These are the first bytes of the file, if the request brought them."""


class Backend:
    """Makes the requests to one host, bucket or repository, from any thread. Its URLs are clean and hold no secrets."""

    has_listings = True
    stats_by_listing = False
    """This is true where the cheapest way to learn of one file is to list its folder."""

    def pin(self, root: str) -> str:
        """Return a spelling of `root` that will always mean what it means now."""
        return root

    def stat(self, url: str) -> StatResult:
        """Ask what is at `url`."""
        raise NotImplementedError

    def list_folder(self, url: str) -> dict[str, Identity]:
        """Return the identity of each name in the folder at `url`, or nothing if it is no folder."""
        raise NotImplementedError

    def fetch(self, url: str, identity: Identity, offset: int, buffer: memoryview) -> int:
        """Fill `buffer`, or a start of it, from that version of the file, and return the count of bytes."""
        raise NotImplementedError

    def translate_error(self, url: str, error: Exception) -> Exception:
        """Return our error, or a `TransientError`, for an exception of the library that made a request."""
        raise NotImplementedError

    def call_with_retries(self, url: str, request: Callable[[], R]) -> R:
        """Call `request` until it succeeds, fails for good or has used up `CKPTOOL_RETRIES`.

        The loop is ours because fsspec retries no HTTP request, and huggingface_hub logs the signed URLs that it
        retries. For the same reason a library's exception is not kept as the cause of ours.
        """
        max_tries = 1 + int(_read_setting("CKPTOOL_RETRIES", 5))
        tries = 0
        while True:
            tries += 1
            try:
                return request()
            except (CkptoolError, TransientError) as error:
                failure: Exception = error
            except Exception as error:
                failure = self.translate_error(url, error)
            failure.__context__ = None
            if not isinstance(failure, TransientError):
                raise failure.with_traceback(None) from None
            if tries == max_tries:
                times = "once" if tries == 1 else f"{tries} times"
                raise unreachable_error(url, f"{failure} (tried {times})") from None
            _wait_to_retry(url, failure, tries)


def _wait_to_retry(url: str, failure: TransientError, tries: int) -> None:
    """Pause for longer with each try, and for at least as long as the server asks."""
    if failure.wait_seconds > _MAX_REQUESTED_WAIT_SECONDS:
        raise unreachable_error(url, f"{failure}, and asks for a wait of {failure.wait_seconds:.0f} seconds")
    if failure.wait_seconds > _MAX_SILENT_WAIT_SECONDS:
        # Whole minutes make the notes of all waiting threads equal, so that the terminal shows only one.
        minutes = math.ceil(failure.wait_seconds / 60)
        notes.note(f"{urls.split(url)[0]}: {failure}; waiting up to {minutes} min, as it asks")
    backoff = FIRST_WAIT_SECONDS * 2 ** min(tries - 1, 10) * random.uniform(0.5, 1)
    time.sleep(max(min(backoff, _MAX_BACKOFF_SECONDS), failure.wait_seconds))


def timeout_seconds() -> float:
    """Return how long a connection may stay silent."""
    return _read_setting("CKPTOOL_TIMEOUT", 20)


def _read_setting(variable: str, default: float) -> float:
    text = os.environ.get(variable) or str(default)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise UsageError(f'{variable} must be a number, not "{text}"')
    return float(text)


def file_identity(size: int, version: object = None, modified: object = None) -> Identity:
    """Return a remote file's identity. A time proves less than a version, so `@` marks it for `File.fingerprint`."""
    if version:
        tag = str(version).strip('"')
    elif modified:
        tag = f"@{modified}"
    else:
        tag = "@"
    return Identity(size=size, modified_ns=0, inode=0, mode=stat.S_IFREG, tag=tag)
