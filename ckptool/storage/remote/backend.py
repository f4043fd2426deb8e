"""Defines `Backend`, which each kind of URL implements, and what all kinds share.

That is, in this order: retries and settings, the checking of ranges, the reuse of redirects, and the errors for
requests that fail, whichever library made them.
"""

from __future__ import annotations

import math
import os
import random
import re
import stat
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from http.client import responses
from typing import NamedTuple, TypeVar

from ckptool import notes
from ckptool.errors import (
    ChangedError,
    CkptoolError,
    NoRangesError,
    NotAuthorisedError,
    StorageError,
    UnsupportedError,
    UsageError,
    missing_extra_error,
    redact,
)
from ckptool.patterns import compile_lazily
from ckptool.storage import urls
from ckptool.storage.store import Identity

R = TypeVar("R")

_EXTRA_OF_SCHEME = {"http": "http", "https": "http", "hf": "hf", "s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_PACKAGES_OF_EXTRA = {"http": "'fsspec[http]'", "hf": "fsspec huggingface_hub", "s3": "s3fs", "gcs": "gcsfs"}
_RESTORE_HINTS = {
    "InvalidObjectState": "Restore it with `aws s3api restore-object`, and try again when that has finished.",
    "BlobArchived": "Rehydrate it with `az storage blob set-tier --tier Hot`, and try again when that has finished.",
}
"""The codes with which S3 and Azure refuse to read an archived object, and the way out of each."""
_REQUESTER_PAYS = compile_lazily(r"(?i)UserProjectMissing|requester pays")
_SPENT_QUOTA = compile_lazily(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)")
"""In `RateLimit: "resolvers";r=0;t=55`, no requests remain, and the quota is renewed in 55 seconds."""

CONTENT_RANGE = compile_lazily(r"(?i)\s*bytes[ =](?P<first>\d+)-(?P<last>\d+)/(?P<size>\d+|\*)\s*")

FOLDER = Identity(size=0, modified_ns=0, inode=0, mode=stat.S_IFDIR)
_FIRST_WAIT_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 60.0
_MAX_REQUESTED_WAIT_SECONDS = 600
"""A server that asks for a longer pause is not waited for. The hub renews its quotas every five minutes."""
_MAX_SILENT_WAIT_SECONDS = 5

_MAX_REDIRECTED_FILES = 4096
_MAX_REFUSED_LINKS = 2
"""When this many links in a row are refused, the server's links are good for one request only."""
_MAX_LINK_FAILURES = 3
"""After this many transient failures in a row, the link's host may be gone, and the server may know another."""


class StatResult(NamedTuple):
    """What a server says is at a URL."""

    identity: Identity | None = None
    access_error: CkptoolError | None = None
    """Why the server would not say. Many refuse whatever they lack, so for a guessed name it means absence."""
    head: bytes = b""
    """The first bytes of the file, if the request brought them."""


class TransientError(Exception):
    """A failure that another try may not meet. `wait_seconds` is the pause that the server asked for."""

    def __init__(self, cause: str, wait_seconds: float = 0) -> None:
        super().__init__(cause)
        self.wait_seconds = wait_seconds


class Backend:
    """The client of one host, bucket or repository, for any thread. Its URLs are clean and hold no secrets."""

    has_listings = True
    stats_by_listing = False
    """Whether the cheapest way to learn of one file is to list its folder."""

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
    backoff = _FIRST_WAIT_SECONDS * 2 ** min(tries - 1, 10) * random.uniform(0.5, 1)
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


class AnsweredRange(NamedTuple):
    """The sizes that the headers of an answer to a range request announce."""

    body_bytes: int
    file_bytes: int | None
    """None where the server writes `*` for the size of the file, as HTTP allows."""


def format_range(offset: int, size: int) -> str:
    """Return the value of the `Range` header that asks for `size` bytes from `offset`."""
    return f"bytes={offset}-{offset + size - 1}"


def parse_content_range(url: str, content_range: str | None, *, offset: int, size: int) -> AnsweredRange:
    """Check a `Content-Range` header against the request. It may stop early, but may hold no other bytes."""
    if content_range is None:
        raise no_ranges_error(url)
    if match := CONTENT_RANGE.fullmatch(content_range):
        stop = int(match["last"]) + 1
        file_bytes = None if match["size"] == "*" else int(match["size"])
        is_inside_file = file_bytes is None or stop <= file_bytes
        if int(match["first"]) == offset and offset < stop <= offset + size and is_inside_file:
            return AnsweredRange(stop - offset, file_bytes)
    raise no_ranges_error(url, "the server answers a Range request with another range")


def parse_range_answer(url: str, status: int, headers: Mapping[str, str], *, offset: int, size: int) -> AnsweredRange:
    """Check a successful HTTP answer against the request. A plain 200 will do only if the whole file was asked for."""
    if headers.get("Content-Encoding", "identity") != "identity":
        raise no_ranges_error(url, "the server compresses its answers")
    if status == 206:
        return parse_content_range(url, headers.get("Content-Range"), offset=offset, size=size)
    length = headers.get("Content-Length", "")
    if status == 200 and offset == 0 and length.isdecimal() and int(length) <= size:
        return AnsweredRange(int(length), int(length))
    raise no_ranges_error(url)


class BodyReceiver:
    """A buffer that takes the chunks of a body, which must fill it exactly."""

    def __init__(self, buffer: memoryview) -> None:
        self._buffer = buffer
        self._filled = 0

    def add(self, chunk: bytes) -> None:
        """Append the next chunk."""
        stop = self._filled + len(chunk)
        if stop > len(self._buffer):
            raise TransientError("the server sends more bytes than it announces")
        self._buffer[self._filled : stop] = chunk
        self._filled = stop

    def finish(self) -> int:
        """Return the size of the body, or raise if it has ended early."""
        if self._filled < len(self._buffer):
            raise TransientError(f"the answer is cut short at {self._filled} of {len(self._buffer)} bytes")
        return self._filled


@dataclass
class _Link:
    """The address to which one file was last redirected, and how it has served since."""

    address: str | None = None
    failures: int = 0
    refused_links: int = 0


class RedirectCache:
    """The redirect targets of up to 4096 files. Threads share it unlocked, since a race costs only a request.

    The hub counts each request against the user's quota, and the servers to which it redirects do not. Neither fsspec
    nor huggingface_hub keeps a redirect from one range to the next.
    """

    def __init__(self) -> None:
        self._links: dict[str, _Link] = {}

    def remember(self, url: str, target: str | None) -> None:
        """Record where the server has just sent a request for `url`. None says that it answered by itself."""
        if target is None:
            self._links.pop(url, None)
            return
        if len(self._links) >= _MAX_REDIRECTED_FILES:
            self._links.clear()
        link = self._links.setdefault(url, _Link())
        if link.refused_links < _MAX_REFUSED_LINKS:
            link.address = target
            link.failures = 0

    def fetch(self, url: str, request: Callable[[str | None], int]) -> int:
        """Call `request` with the remembered target of `url`, and with None if there is none or it is refused."""
        link = self._links.get(url, _Link())
        address = link.address
        if address is None or link.failures >= _MAX_LINK_FAILURES:
            return request(None)
        try:
            count = request(address)
        except CkptoolError:  # The link has probably expired. Only the server that gave it can tell what is wrong.
            if link.address == address:
                link.address = None
                link.refused_links += 1
        except Exception:
            link.failures += 1
            raise
        else:
            link.failures = 0
            link.refused_links = 0
            return count
        return request(None)


def describe_error(error: BaseException) -> str:
    """Return a library's exception in a few words, without whatever looks like a query or a password."""
    text = re.sub(r"\?\S+", "", redact(str(error)))
    first_line = text.strip().partition("\n")[0][:200].rstrip(".")
    if first_line:
        return first_line
    return "timed out" if "Timeout" in type(error).__name__ else type(error).__name__


def missing_package_error(root: str, error: ImportError) -> UnsupportedError:
    """Return the error that says what to install in order to read from `root`."""
    scheme = urls.scheme_of(root)
    purpose = f"reading {scheme}:// URLs"
    if extra := _EXTRA_OF_SCHEME.get(scheme):
        return missing_extra_error(purpose, _PACKAGES_OF_EXTRA[extra], extra, root)
    hint = "Run `pip install fsspec`." if error.name == "fsspec" else f"{error}."
    return UnsupportedError(f"{purpose} needs a package that is missing", path=root, hint=hint)


def unreachable_error(url: str, cause: str) -> StorageError:
    """Return the error for a transient failure that will not be tried again."""
    return StorageError(f"cannot read it: {cause}", path=url, hint="Try again later.")


def changed_error(url: str, *, deleted: bool = False) -> ChangedError:
    """Return the error for a file that is no longer the version that was opened."""
    what = "was deleted" if deleted else "changed"
    return ChangedError(f"the file {what} after it was opened", path=url, hint="Open it again.")


def no_ranges_error(url: str, cause: str = "the server ignores Range requests") -> NoRangesError:
    """Return the error for a server that does not send the part of a file that is asked for."""
    return NoRangesError(f"{cause}, so parts of the file cannot be read", path=url, hint="Download the file first.")


def object_store_error(url: str, server_text: str, payment_hint: str) -> StorageError | None:
    """Return the error for an archived object or a requester-pays bucket, if `server_text` reports either."""
    for code, hint in _RESTORE_HINTS.items():
        if code in server_text:
            return StorageError("the object is archived, and cannot be read until it is restored", path=url, hint=hint)
    if _REQUESTER_PAYS.search(server_text):
        return NotAuthorisedError(
            "this is a requester-pays bucket, which bills its readers", path=url, hint=payment_hint
        )
    return None


def status_error(url: str, status: int, headers: Mapping[str, str], login_hint: str) -> Exception:
    """Return the error for an HTTP failure. The server's own words are left out, since they may repeat a secret."""
    status_text = f"HTTP {status} {responses.get(status, '')}".rstrip()
    if status in (401, 403, 407):
        return NotAuthorisedError(f"not authorised ({status_text})", path=url, hint=login_hint)
    if status in (408, 425, 429) or status >= 500:
        return TransientError(f"the server answers {status_text}", _parse_wait_seconds(headers))
    return StorageError(f"cannot read it: the server answers {status_text}", path=url)


def _parse_wait_seconds(headers: Mapping[str, str]) -> float:
    """Return the longest pause that `Retry-After` or `RateLimit` asks for, or 0.

    huggingface_hub's parser is not used, because it reads no dates and an https:// URL must work without it.
    """
    # The hub counts in whole seconds, so one more keeps the next try from coming a moment early.
    waits = [float(seconds) + 1 for seconds in _SPENT_QUOTA.findall(headers.get("RateLimit", ""))]
    retry_after = headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        waits.append(float(retry_after))
    elif (retry_time := _parse_date(retry_after)) is not None:
        server_time = _parse_date(headers.get("Date", ""))  # Our own clock may differ from the server's.
        waits.append(retry_time - (time.time() if server_time is None else server_time))
    return max([0, *waits])


def _parse_date(text: str) -> float | None:
    """Return an HTTP date in seconds since 1970, or None if `text` is no date."""
    fields = parsedate_tz(text)
    try:
        return mktime_tz(fields) if fields else None
    except (ValueError, OverflowError):
        return None
