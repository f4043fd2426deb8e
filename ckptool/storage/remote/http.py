"""Reads from web servers over plain HTTP, on the session of fsspec's HTTP file system.

The requests are our own, because fsspec's show neither the ETag of an answer nor that its `Range` was ignored. So is
the following of redirects, because aiohttp either quotes a `Location` anew, which breaks its signature, or leaves even
its spaces unquoted.
"""

from __future__ import annotations

import os
import string
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urljoin
from urllib.request import getproxies

import aiohttp
import fsspec
from fsspec.asyn import sync
from yarl import URL

from ckptool.errors import CorruptError, NotAuthorisedError, StorageError
from ckptool.patterns import compile_lazily
from ckptool.storage import urls
from ckptool.storage.remote.backend import (
    CONTENT_RANGE,
    FOLDER,
    Backend,
    BodyReceiver,
    RedirectCache,
    StatResult,
    TransientError,
    changed_error,
    describe_error,
    file_identity,
    format_range,
    no_ranges_error,
    object_store_error,
    parse_range_answer,
    status_error,
    timeout_seconds,
)
from ckptool.storage.store import Identity

_BUFFER_BYTES = 1024 * 1024
_MAX_REDIRECTS = 10
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_CREDENTIAL_HEADERS = ("authorization", "cookie", "proxy-authorization")

_HEAD_BYTES = 16 * 1024
_FILE_WITHOUT_HEADER = compile_lazily(r"\.(data-\d+-of-\d+|distcp)$")
_MAX_ERROR_BODY_BYTES = 16 * 1024
_LOGIN_HINT = "Check the password or the signature of the URL, which may have expired."
_PAYMENT_HINT = "To pay for the requests, use its s3:// or gs:// URL, or a URL that was signed with a payer."


async def _stat_from_failure(url: str, response: aiohttp.ClientResponse) -> StatResult:
    """Return what a failed request for a file's first bytes says about the file, or raise if it says nothing."""
    error = await _read_error(url, response)
    if response.status in (404, 410):
        return StatResult()
    if response.status == 416:  # Only an empty file has no first byte.
        return StatResult(file_identity(0))
    if isinstance(error, StorageError) and (isinstance(error, NotAuthorisedError) or response.status in (400, 403)):
        return StatResult(access_error=error)
    raise error


async def _read_error(url: str, response: aiohttp.ClientResponse) -> Exception:
    """Return the error for a failed request. Reading a short body to its end also lets the connection serve again."""
    body = b""
    length = response.content_length
    if length is not None and length <= _MAX_ERROR_BODY_BYTES:
        body = await response.read()
    elif response.status in (400, 403, 409):  # S3 sends its errors without a length.
        while len(body) < _MAX_ERROR_BODY_BYTES and (chunk := await response.content.readany()):
            body += chunk
    if response.status in (400, 403, 409):
        server_text = f"{response.headers.get('x-ms-error-code')} {body.decode(errors='replace')}"
        if known := object_store_error(url, server_text, _PAYMENT_HINT):
            return known
    return status_error(url, response.status, response.headers, _LOGIN_HINT)


async def _receive_body(response: aiohttp.ClientResponse, buffer: memoryview) -> int:
    receiver = BodyReceiver(buffer)
    async for chunk, _ in response.content.iter_chunks():
        receiver.add(chunk)
    return receiver.finish()


class HttpBackend(Backend):
    """The backend for one web server, whose files it reads by range requests."""

    has_listings = False

    def __init__(self, root: str) -> None:
        self._session = _HttpSession(urls.scheme_of(root))
        self._redirects = RedirectCache()

    def stat(self, url: str) -> StatResult:
        """Ask by GET, which brings the file's first bytes too. A signature is often good for no other method."""
        head_bytes = 1 if _FILE_WITHOUT_HEADER.search(url) else _HEAD_BYTES
        result: StatResult = self.call_with_retries(url, lambda: sync(self._session.loop, self._stat, url, head_bytes))
        return result

    def fetch(self, url: str, identity: Identity, offset: int, buffer: memoryview) -> int:
        def request(target: str | None) -> int:
            return int(sync(self._session.loop, self._fetch_once, url, target, identity, offset, buffer))

        return self.call_with_retries(url, lambda: self._redirects.fetch(url, request))

    def translate_error(self, url: str, error: Exception) -> Exception:
        if isinstance(error, aiohttp.ClientPayloadError):
            return TransientError("the answer is cut short")
        if isinstance(error, aiohttp.ClientResponseError):
            return TransientError("the answer is not valid HTTP")
        if isinstance(error, aiohttp.ClientSSLError | ValueError):
            return StorageError(f"cannot read it: {describe_error(error)}", path=url)
        return TransientError(describe_error(error))

    async def _stat(self, url: str, head_bytes: int) -> StatResult:
        # An earlier redirect is not reused here, since the URL may lead to a newer version by now.
        response, target, is_folder = await self._session.get(url, format_range(0, head_bytes))
        async with response:
            if is_folder:
                return StatResult(FOLDER)
            if response.status >= 300:
                return await _stat_from_failure(url, response)
            if response.status == 200 and response.content_type == "text/html":
                hint = "Give the direct link to the file. It may also be a login or error page."
                error = CorruptError("this is a web page, not a checkpoint", path=url, hint=hint)
                return StatResult(access_error=error)
            count, size = parse_range_answer(url, response.status, response.headers, offset=0, size=head_bytes)
            head = bytearray(count)
            await _receive_body(response, memoryview(head))
        self._redirects.remember(url, target)
        if size is None:
            size = await self._request_size(url, at_least=count)
        if response.status == 200 and size > 1:  # A server that honours `Range` cannot answer so for one byte too.
            await self._stat(url, 1)
        identity = _parse_identity(size, response.headers) if size else file_identity(0)
        return StatResult(identity, head=bytes(head))

    async def _request_size(self, url: str, at_least: int) -> int:
        """Find the size of a file whose server writes `*` for it, by asking for the last byte."""
        response = (await self._session.get(url, "bytes=-1")).response
        async with response:
            size = 0
            match = CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
            if response.status == 206 and match and match["first"] == match["last"]:
                size = int(match["last"]) + 1
            elif response.status == 200:
                size = response.content_length or 0
            elif response.status >= 400 and response.status not in (400, 416):
                raise await _read_error(url, response)
        if size < at_least:
            raise no_ranges_error(url, "the server does not tell the size of the file")
        return size

    async def _fetch_once(
        self, url: str, target: str | None, identity: Identity, offset: int, buffer: memoryview
    ) -> int:
        response, final_target, _ = await self._session.get(url, format_range(offset, len(buffer)), target)
        async with response:
            if response.status in (404, 410, 412, 416):
                raise changed_error(url, deleted=response.status in (404, 410))
            if response.status >= 300:
                raise await _read_error(url, response)
            count, size = parse_range_answer(url, response.status, response.headers, offset=offset, size=len(buffer))
            if _parse_identity(identity.size if size is None else size, response.headers) != identity:
                raise changed_error(url)
            if target is None:
                self._redirects.remember(url, final_target)
            return await _receive_body(response, buffer[:count])


class _FinalResponse(NamedTuple):
    """The response at the end of a chain of redirects. The caller must close it."""

    response: aiohttp.ClientResponse
    target: str | None
    """The address that gave the response, or None if the request was not redirected."""
    is_folder: bool
    """Whether the last redirect only added a slash, as servers do for a folder."""


class _HttpSession:
    """The connections for one host, with the user's settings for fsspec. It decides where credentials go."""

    def __init__(self, scheme: str) -> None:
        self._fs = fsspec.filesystem(scheme, skip_instance_cache=True)
        self.loop = self._fs.loop
        # Trusting the environment costs each request a visit to another thread, so it is on only where it matters.
        has_netrc = "NETRC" in os.environ or os.path.exists(os.path.expanduser("~/.netrc"))
        defaults = {"trust_env": has_netrc or scheme in getproxies(), "read_bufsize": _BUFFER_BYTES}
        self._fs.client_kwargs = defaults | self._fs.client_kwargs
        self._options = dict(self._fs.kwargs)
        self._headers = dict(self._options.pop("headers", {}))
        if "auth" in self._fs.client_kwargs:  # The session would send it to every host.
            self._options.setdefault("auth", self._fs.client_kwargs.pop("auth"))

    async def get(self, url: str, byte_range: str, target: str | None = None) -> _FinalResponse:
        """Request a range of `url` and follow its redirects. `target` is where an earlier redirect led."""
        named = URL(urls.with_secrets(url), encoded=True)
        is_folder = False
        for _ in range(_MAX_REDIRECTS):
            response = await self._send(named, target, byte_range)
            location = response.headers.get("Location")
            if response.status not in _REDIRECT_STATUSES or location is None:
                return _FinalResponse(response, target, is_folder)
            response.release()
            target = urljoin(str(response.url), quote(location, safe=string.punctuation, errors="surrogateescape"))
            if not urls.is_http(target):
                raise StorageError("cannot read it: the server redirects to an address that is not HTTP", path=url)
            is_folder = URL(target, encoded=True).path == response.url.path + "/"
        raise StorageError("cannot read it: the server redirects without end", path=url)

    async def _send(self, named: URL, target: str | None, byte_range: str) -> aiohttp.ClientResponse:
        """Send one request, which carries credentials only if it goes to the host that the user named."""
        session: aiohttp.ClientSession = await self._fs.set_session()
        for name in _CREDENTIAL_HEADERS:
            if name in session.headers:  # The session would send it to every host.
                value = session.headers.pop(name)
                if name not in {given.lower() for given in self._headers}:
                    self._headers[name] = value
        seconds = timeout_seconds()
        options: dict[str, Any] = {"timeout": aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)}
        options |= self._options | {"allow_redirects": False}
        headers = self._headers | {"Range": byte_range, "Accept-Encoding": "identity"}
        address = named
        if target is not None:
            address = URL(target, encoded=True)
            options.pop("params", None)
            if (address.scheme, address.host, address.port) != (named.scheme, named.host, named.port):
                options.pop("auth", None)
                options.pop("cookies", None)
                headers = {name: value for name, value in headers.items() if name.lower() not in _CREDENTIAL_HEADERS}
            elif "@" in named.raw_authority:
                address = URL(f"{named.scheme}://{named.raw_authority}{address.raw_path_qs}", encoded=True)
        return await session.get(address, headers=headers, **options)


def _parse_identity(size: int, headers: Mapping[str, str]) -> Identity:
    return file_identity(size, headers.get("ETag", "").removeprefix("W/"), headers.get("Last-Modified"))
