"""Makes the backend for each host, bucket or repository once."""

import logging
import os
import sys
from functools import lru_cache

from ckptool.storage import urls
from ckptool.storage.remote.backend import Backend, missing_package_error
from ckptool.storage.remote.file_systems import FsspecBackend, GcsBackend, S3Backend

# These libraries log the tracebacks of failures that we report ourselves. Python prints a record that finds no handler,
# so each gets one that does nothing. A program that has set up logging still receives the records.
for _library in ("fsspec", "s3fs", "aiobotocore", "gcsfs", "google.auth", "adlfs"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


def backend_for(url: str) -> Backend:
    """Return the backend that serves `url`."""
    return _connect(urls.split(url)[0], os.getpid())


def disconnect() -> None:
    """Drop all the backends, with what they know of logins. A later request makes its backend anew."""
    _connect.cache_clear()
    # The parsers of URLs remember the last ones whole, and `yarl.cache_clear` leaves those caches out.
    for name in ("urllib.parse", "yarl._url", "yarl._parse"):
        for member in list(vars(sys.modules[name]).values()) if name in sys.modules else ():
            if hasattr(member, "cache_clear"):
                member.cache_clear()


@lru_cache(maxsize=64)
def _connect(root: str, process_id: int) -> Backend:
    """Make the backend for `root`. The process is part of the cache's key, since connections do not survive `fork`."""
    scheme = urls.scheme_of(root)
    try:
        if urls.is_http(root):
            from ckptool.storage.remote.http import HttpBackend

            return HttpBackend(root)
        if scheme == "hf" and not root.startswith("hf://buckets/"):
            from ckptool.storage.remote.hub import HubBackend

            return HubBackend(root)
    except ImportError as error:
        raise missing_package_error(root, error) from None
    if scheme in ("s3", "s3a"):
        return S3Backend(root)
    if scheme in ("gs", "gcs"):
        return GcsBackend(root)
    return FsspecBackend(root)
