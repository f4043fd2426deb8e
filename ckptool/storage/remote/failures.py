"""Makes the errors for requests that fail, whichever library made them."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from http.client import responses

from ckptool.errors import (
    ChangedError,
    NoRangesError,
    NotAuthorisedError,
    StorageError,
    UnsupportedError,
    missing_extra_error,
    redact,
)
from ckptool.storage import urls

_EXTRA_OF_SCHEME = {"http": "http", "https": "http", "hf": "hf", "s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_PACKAGES_OF_EXTRA = {"http": "'fsspec[http]'", "hf": "fsspec huggingface_hub", "s3": "s3fs", "gcs": "gcsfs"}
_RESTORE_HINTS = {
    "InvalidObjectState": "Restore it with `aws s3api restore-object`, and try again when that has finished.",
    "BlobArchived": "Rehydrate it with `az storage blob set-tier --tier Hot`, and try again when that has finished.",
}
"""These are the codes with which S3 and Azure refuse to read an archived object, and the way out of each."""
_REQUESTER_PAYS = re.compile(r"(?i)UserProjectMissing|requester pays")
_SPENT_QUOTA = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)")
"""In `RateLimit: "resolvers";r=0;t=55`, no requests remain, and the quota is renewed in 55 seconds."""


class TransientError(Exception):
    """A failure that another try may not meet. `wait_seconds` is the pause that the server asked for."""

    def __init__(self, cause: str, wait_seconds: float = 0) -> None:
        super().__init__(cause)
        self.wait_seconds = wait_seconds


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
