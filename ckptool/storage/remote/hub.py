"""Reads from the Hugging Face hub, with huggingface_hub's session, endpoint and token.

The requests are our own, because that library lists folders without a timeout and does not check an answer's range.
"""

from __future__ import annotations

import re
from contextlib import AbstractContextManager
from typing import Any
from urllib.parse import quote, unquote

import fsspec
from huggingface_hub import get_session
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from ckptool.errors import GatedError, NotFoundError, StorageError, UsageError
from ckptool.patterns import compile_lazily
from ckptool.storage import urls
from ckptool.storage.remote.backend import (
    FOLDER,
    Backend,
    BodyReceiver,
    RedirectCache,
    TransientError,
    changed_error,
    describe_error,
    file_identity,
    format_range,
    parse_range_answer,
    status_error,
    timeout_seconds,
)
from ckptool.storage.store import Identity

_ROOT = compile_lazily(r"hf://(?:(?P<kind>models|datasets|spaces)/)?(?P<name>[\w.-]+/[\w.-]+)(?:@(?P<revision>.+))?")
_LOGIN_HINT = "Log in with `hf auth login`, or set HF_TOKEN."


class HubBackend(Backend):
    """One revision of one repository. A file at a commit never changes, so reads have no version to check."""

    stats_by_listing = True

    def __init__(self, root: str) -> None:
        match = _ROOT.fullmatch(root)
        if not match:
            raise UsageError("not the name of a repository", path=root, hint="Write hf://owner/model[@revision].")
        kind = match["kind"] if match["kind"] else "models"
        self._root = root
        self._revision = unquote(match["revision"]) if match["revision"] else "main"
        self._fs = fsspec.filesystem("hf")
        self._api_address = f"{self._fs.endpoint}/api/{kind}/{match['name']}"
        page_prefix = "" if kind == "models" else f"{kind}/"
        self._page_address = f"{self._fs.endpoint}/{page_prefix}{match['name']}"
        self._redirects = RedirectCache()

    def pin(self, root: str) -> str:
        if re.fullmatch(r"[0-9a-f]{40}", self._revision):
            return root

        def request_commit() -> Any:
            with self._get(f"{self._api_address}/revision/{quote(self._revision, safe='')}") as response:
                return self._read_json(root, response)["sha"]

        return f"{root.partition('@')[0]}@{self.call_with_retries(root, request_commit)}"

    def list_folder(self, url: str) -> dict[str, Identity]:
        return self.call_with_retries(url, lambda: self._list_pages(url))

    def fetch(self, url: str, identity: Identity, offset: int, buffer: memoryview) -> int:
        def request(target: str | None) -> int:
            address = f"{self._page_address}/resolve/{self._revision_and_path(url)}" if target is None else target
            headers = {"Range": format_range(offset, len(buffer)), "Accept-Encoding": "identity"}
            with self._get(address, headers) as response:
                self._require_success(url, response)
                status = response.status_code
                count, size = parse_range_answer(url, status, response.headers, offset=offset, size=len(buffer))
                if size not in (None, identity.size):
                    raise changed_error(url)
                if target is None:
                    self._redirects.remember(url, str(response.url) if response.history else None)
                receiver = BodyReceiver(buffer[:count])
                for chunk in response.iter_raw():
                    receiver.add(chunk)
                return receiver.finish()

        return self.call_with_retries(url, lambda: self._redirects.fetch(url, request))

    def translate_error(self, url: str, error: Exception) -> Exception:
        if isinstance(error, OfflineModeIsEnabled):
            return StorageError("the hub is not asked while HF_HUB_OFFLINE is set", path=url)
        if isinstance(error, ValueError | LookupError | TypeError):
            return TransientError("the hub's answer is not understood")
        return TransientError(describe_error(error))

    def _revision_and_path(self, url: str) -> str:
        return self._revision + quote(urls.split(url)[1], errors="surrogateescape")

    def _list_pages(self, url: str) -> dict[str, Identity]:
        """Request each page of a folder's listing."""
        found = {}
        visited = set()
        address = f"{self._api_address}/tree/{self._revision_and_path(url)}"
        while address and address not in visited:
            visited.add(address)
            with self._get(address) as response:
                code = response.headers.get("X-Error-Code")
                if response.status_code == 404 and url != self._root and code in (None, "EntryNotFound"):
                    break
                for entry in self._read_json(url, response):
                    name = entry["path"].rpartition("/")[2]
                    found[name] = _identify_file(entry) if entry["type"] == "file" else FOLDER
                address = response.links.get("next", {}).get("url", "")
        return found

    def _get(self, address: str, headers: dict[str, str] | None = None) -> AbstractContextManager[Any]:
        """Start a request. The token goes to the hub alone, and the client drops it on a redirect to another host."""
        token = self._fs.token if address.startswith(f"{self._fs.endpoint}/") else False
        headers = build_hf_headers(token=token, headers=headers)
        return get_session().stream("GET", address, headers=headers, follow_redirects=True, timeout=timeout_seconds())

    def _read_json(self, url: str, response: Any) -> Any:
        self._require_success(url, response)
        response.read()
        return response.json()

    def _require_success(self, url: str, response: Any) -> None:
        """Raise our error for a failure. `hf_raise_for_status` would call most refused tokens an absent repository."""
        status = response.status_code
        if status < 300:
            return
        code = response.headers.get("X-Error-Code")
        repository = self._root.partition("@")[0]
        if code == "GatedRepo":
            hint = f"Ask for access at {self._page_address}. {_LOGIN_HINT}"
            raise GatedError("this model is gated, and you have not been given access", path=repository, hint=hint)
        if code == "RevisionNotFound":
            raise NotFoundError(f'the revision "{self._revision}" is not found', path=repository)
        # To those who are not logged in, the hub does not tell an absent repository from a private one.
        is_anonymous = "authorization" not in response.request.headers and "/api/" in response.url.path
        if code == "RepoNotFound" or (status == 401 and is_anonymous) or (status == 404 and url == self._root):
            hint = f"Check its name. Is it private? {_LOGIN_HINT}"
            raise NotFoundError("the repository is not found on the hub", path=repository, hint=hint)
        if status == 404:
            raise StorageError("the hub lists this file, but it is not found there", path=url)
        raise status_error(url, status, response.headers, _LOGIN_HINT)


def _identify_file(entry: dict[str, Any]) -> Identity:
    """Return the identity of a listed file. Git's hash of a large file is that of its pointer, and not of its bytes."""
    hub_hash = entry["lfs"]["oid"] if entry.get("lfs") else entry["oid"]
    return file_identity(entry["size"], entry["oid"])._replace(hub_hash=str(hub_hash))
