"""Reads from any file system that fsspec knows.

S3 and Cloud Storage have backends of their own, which use their libraries' lower-level calls: `cat_file` does not show
which version it has read, and asking would double the requests.
"""

from __future__ import annotations

from datetime import datetime
from typing import Any

from ckptool.errors import CkptoolError, NotAuthorisedError, NotFoundError, StorageError, UsageError
from ckptool.storage import urls
from ckptool.storage.remote.backend import (
    FOLDER,
    Backend,
    BodyReceiver,
    StatResult,
    TransientError,
    changed_error,
    describe_error,
    file_identity,
    format_range,
    missing_package_error,
    no_ranges_error,
    object_store_error,
    parse_content_range,
    unreachable_error,
)
from ckptool.storage.store import Identity

# fsspec's `ukey` does not serve as a version: it costs a request, and hashes details that a listing lacks.
_VERSION_KEYS = ("generation", "ETag", "etag", "sha", "md5", "CRC")
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "modificationTime", "modify", "created")

_CHUNK_BYTES = 1024 * 1024


class FsspecBackend(Backend):
    """A backend on fsspec's common interface, with the user's own settings and credentials."""

    login_hint = "Check the credentials that fsspec has for it."
    payment_hint = "To pay for the requests, turn on the file system's requester-pays setting in fsspec."
    library_retries = False
    """Whether the library has already retried any request that it reports as failed."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._bucket, self._version_query = urls.split_version(root)
        self.has_listings = not self._version_query  # A listing shows only the current version of each object.
        self._fs = self.call_with_retries(root, self._connect)

    def _connect(self) -> Any:
        options = {"version_aware": True} if self._version_query else {}
        address = urls.with_secrets(self._bucket)
        if address != f"{self._bucket}/":  # fsspec's own cache would keep the password for good.
            options["skip_instance_cache"] = True
        try:
            import fsspec

            return fsspec.url_to_fs(address, use_listings_cache=False, **options)[0]
        except ImportError as error:
            raise missing_package_error(self._root, error) from None
        except ValueError as error:
            raise UsageError(f"fsspec cannot open it: {describe_error(error)}", path=self._root) from None

    def _library_path(self, url: str) -> str:
        """Return the path by which the file system knows `url`, with the version that the root names."""
        address = urls.with_secrets(self._bucket + urls.split(url)[1])
        return str(self._fs._strip_protocol(address.rpartition("::")[2])) + self._version_query

    def stat(self, url: str) -> StatResult:
        def request() -> StatResult:
            try:
                return StatResult(_parse_identity(self._fs.info(self._library_path(url))))
            except (FileNotFoundError, NotADirectoryError):
                return StatResult(access_error=_absent_version_error(url) if self._version_query else None)

        try:
            return self.call_with_retries(url, request)
        except (NotAuthorisedError, NotFoundError) as error:
            return StatResult(access_error=error)

    def list_folder(self, url: str) -> dict[str, Identity]:
        folder = self._library_path(url)

        def request() -> Any:
            try:
                return self._fs.ls(folder, detail=True)
            except (FileNotFoundError, NotADirectoryError):
                if url == self._root:
                    raise NotFoundError("not found: no such bucket or folder", path=url) from None
                return []

        found: dict[str, Identity] = {}
        for entry in self.call_with_retries(url, request):
            path = entry["name"].strip("/")
            name = path.rpartition("/")[2]
            if path == folder.strip("/") or name in ("", ".", ".."):
                continue
            # A bucket may have an object and a folder of one name. An empty object then only marks the folder.
            identity = _parse_identity(entry)
            if name not in found or identity.size or (identity.is_folder and not found[name].size):
                found[name] = identity
        return found

    def fetch(self, url: str, identity: Identity, offset: int, buffer: memoryview) -> int:
        return self.call_with_retries(url, lambda: self._fetch_once(url, identity, offset, buffer))

    def _fetch_once(self, url: str, identity: Identity, offset: int, buffer: memoryview) -> int:
        path = self._library_path(url)
        data = self._fs.cat_file(path, start=offset, end=offset + len(buffer))
        if _parse_identity(self._fs.info(path)) != identity:  # The check follows the read, so two versions never mix.
            raise changed_error(url)
        return _copy_body(url, data, buffer)

    def translate_error(self, url: str, error: Exception) -> Exception:
        if isinstance(error, FileNotFoundError):
            return changed_error(url, deleted=True)
        # s3fs leaves the service's error code in the cause.
        if known := object_store_error(url, f"{error} {error.__cause__}", self.payment_hint):
            return known
        cause = describe_error(error)
        if self._is_login_failure(error):
            return NotAuthorisedError(f"not authorised ({cause})", path=url, hint=self.login_hint)
        if isinstance(error, OSError | EOFError):
            return unreachable_error(url, cause) if self.library_retries else TransientError(cause)
        return StorageError(f"cannot read it: {cause}", path=url)

    def _is_login_failure(self, error: Exception) -> bool:
        return isinstance(error, PermissionError)


class S3Backend(FsspecBackend):
    """The backend for S3. s3fs retries each request, which leaves to us only a body that breaks off."""

    library_retries = True
    # To a user who is logged in, S3 refuses a requester-pays bucket in the same words as a private one.
    login_hint = (
        "Check your AWS credentials. For a public bucket set FSSPEC_S3_ANON=true, "
        "and for a requester-pays bucket FSSPEC_S3_REQUESTER_PAYS=true."
    )
    payment_hint = "To pay for the requests, use your AWS credentials and set FSSPEC_S3_REQUESTER_PAYS=true."

    def _fetch_once(self, url: str, identity: Identity, offset: int, buffer: memoryview) -> int:
        from fsspec.asyn import sync

        return int(sync(self._fs.loop, self._get_object, url, identity, offset, buffer))

    async def _get_object(self, url: str, identity: Identity, offset: int, buffer: memoryview) -> int:
        bucket, key, version_id = self._fs.split_path(self._library_path(url))
        arguments = {"Bucket": bucket, "Key": key, "Range": format_range(offset, len(buffer)), **self._fs.req_kw}
        if version_id:
            arguments["VersionId"] = version_id
        response = await self._fs._call_s3("get_object", **arguments)
        try:
            count, file_bytes = parse_content_range(url, response.get("ContentRange"), offset=offset, size=len(buffer))
            size = identity.size if file_bytes is None else file_bytes
            if _parse_identity(response | {"type": "file", "size": size}) != identity:
                raise changed_error(url)
            receiver = BodyReceiver(buffer[:count])
            try:
                while chunk := await response["Body"].read(_CHUNK_BYTES):
                    receiver.add(chunk)
            except Exception as error:
                raise TransientError(f"the answer is cut short ({describe_error(error)})") from None
            return receiver.finish()
        finally:
            response["Body"].close()

    def translate_error(self, url: str, error: Exception) -> Exception:
        response = getattr(error.__cause__ or error, "response", None)
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        if status == 416:
            return changed_error(url)
        if self._version_query and status in (400, 405):  # The version is malformed, or is a delete marker.
            return _absent_version_error(url)
        return super().translate_error(url, error)

    def _is_login_failure(self, error: Exception) -> bool:
        is_about_credentials = any(word in type(error).__name__ for word in ("Credential", "Token", "Profile"))
        return is_about_credentials or isinstance(error, PermissionError)


class GcsBackend(FsspecBackend):
    """The backend for Google Cloud Storage. gcsfs retries each request, body and all."""

    library_retries = True
    login_hint = "Run `gcloud auth application-default login`, or for a public bucket set FSSPEC_GS_TOKEN=anon."
    payment_hint = "To pay for the requests, set FSSPEC_GS_REQUESTER_PAYS to the ID of the project to bill."

    def _fetch_once(self, url: str, identity: Identity, offset: int, buffer: memoryview) -> int:
        address = f"{self._fs.url(self._library_path(url))}&ifGenerationMatch={identity.tag}"
        headers, body = self._fs.call("GET", address, headers={"Range": format_range(offset, len(buffer))})
        if headers.get("x-goog-generation", identity.tag) != identity.tag:
            raise changed_error(url)
        count = len(buffer)
        if count < identity.size:
            count = parse_content_range(url, headers.get("Content-Range"), offset=offset, size=count).body_bytes
        return _copy_body(url, body, buffer[:count])

    def translate_error(self, url: str, error: Exception) -> Exception:
        # gcsfs raises `FileExistsError` for a precondition that fails.
        if isinstance(error, FileExistsError) or getattr(error, "code", None) in (412, 416):
            return changed_error(url)
        return super().translate_error(url, error)

    def _is_login_failure(self, error: Exception) -> bool:
        if isinstance(error, PermissionError) or getattr(error, "code", None) in (401, 403):
            return True
        return str(error).startswith("Forbidden") or "Refresh" in type(error).__name__


def _absent_version_error(url: str) -> CkptoolError:
    """Return the error for an object that does not have the version which its URL names."""
    hint = "A version belongs to one object, so it can only name a checkpoint that is a single file."
    return NotFoundError("this version of the object is not found", path=url, hint=hint)


def _parse_identity(entry: dict[str, Any]) -> Identity:
    """Return the identity of a file or folder from fsspec's description of it."""
    if entry["type"] == "directory":
        return FOLDER
    version = next((entry[key] for key in _VERSION_KEYS if entry.get(key)), None)
    modified = next((entry[key] for key in _TIME_KEYS if entry.get(key)), None)
    if isinstance(modified, datetime):  # Some file systems give a number in a listing, and a datetime for one file.
        modified = modified.timestamp()
    return file_identity(int(entry["size"] or 0), version, modified)


def _copy_body(url: str, body: bytes, buffer: memoryview) -> int:
    """Copy the whole body of an answer into `buffer`, which it must fill exactly, and return its size."""
    if len(body) > len(buffer):
        raise no_ranges_error(url)
    receiver = BodyReceiver(buffer)
    receiver.add(body)
    return receiver.finish()
