"""Turns URLs into the names that ckptool uses, and those names back into the URLs to request.

No name holds a password or a query, because `strip_secrets` sets them aside. So whatever is made of names (messages,
reports, manifests, states) is free of secrets without further care.
"""

from __future__ import annotations

import os
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from ckptool.errors import NotFoundError, UsageError, redact
from ckptool.storage import pathnames

# `urllib.parse` is imported inside the functions, so that a command on local files does not pay for it.

_SCHEME = r"(?:\w+::)*[A-Za-z][\w+.-]+://"
"""A single letter before the colon is a drive."""
_HUB_ROOT = r"hf://(?:(?:models|datasets|spaces|buckets)/)?[^/]*/?[^/@]*(?:@(?:refs/(?:pr|convert)/)?[^/]*)?"
_BEFORE_QUERY = r"(?:[-_]\?+-of-\?*|[^?#])*"
"""In `model-?????-of-00003` the question marks are a pattern. Any other question mark begins the query."""
_SIGNING_PARAMETER = r"(?i).*(sig|token|expir|date|credential|policy|key-?pair|keyid|auth|hmac).*|s[a-z]{1,4}"
_UNQUOTED_CHARACTERS = "%/:@!$&'()*+,;=?[]~"
_VERSION_PARAMETERS = {
    "s3": "versionId",
    "s3a": "versionId",
    "gs": "generation",
    "gcs": "generation",
    "az": "versionid",
    "abfs": "versionid",
    "abfss": "versionid",
}
"""Each object store has a query parameter that chooses one version of an object."""

_spellings: dict[str, str] = {}
"""The URL to request for each name. An entry also serves every name that begins with its own."""
_borrowed: dict[object, Mapping[str, str]] = {}
"""On a cluster's worker, the spellings of each task that is under way."""


def is_url(path: str) -> bool:
    """Return whether `path` begins with a scheme."""
    return "://" in path and re.match(_SCHEME, path) is not None


def is_http(url: str) -> bool:
    """Return whether `url` is a plain HTTP or HTTPS URL."""
    return url.startswith(("http://", "https://"))


def scheme_of(url: str) -> str:
    """Return the part of `url` before `://`."""
    return url.partition("://")[0]


def split(url: str) -> tuple[str, str]:
    """Return the root of `url` (a host, a bucket or a repository), which no name may leave, and the path below it."""
    root = re.match(f"{_HUB_ROOT}|{_SCHEME}[^/]*", url)
    assert root
    return root[0], url[root.end() :]


def clean(url: str) -> str:
    """Return `url` without `.`, `..` and a last slash. Doubled slashes stay, since a bucket's keys may have them."""
    root, path = split(url)
    return root + _clean_path(path)


def _clean_path(path: str) -> str:
    parts: list[str] = []
    for part in path.split("/")[1:]:
        if part == "..":
            del parts[-1:]
        elif part != ".":
            parts.append(part)
    return "".join(f"/{part}" for part in parts).rstrip("/")


def parent(url: str) -> str:
    """Return the folder that holds `url`. A root is its own parent."""
    root, path = split(clean(url))
    return root + path.rpartition("/")[0]


def strip_secrets(name: str) -> str:
    """Return our name for a path or URL that the user gave, and remember the secrets that the name leaves out."""
    if not is_url(name):
        if re.match(r"(?i)https?:/[^/]", name):
            raise UsageError(f"{name} has lost a slash", hint="Give a URL as a string, and not as a `Path`.")
        _require_working_folder(name)
        return pathnames.from_typed(name)
    if os.path.lexists(name):
        return f"./{name}"
    scheme, _, rest = name.partition("://")
    scheme = scheme.lower()
    if scheme in ("file", "local"):
        path = pathnames.from_file_url(rest)
        return path if os.path.lexists(path) else pathnames.from_file_url(_unquote(rest))
    if re.search(r"::(\w+://|[/.~])", rest) or (scheme in ("zip", "tar") and "::" in rest):
        hint = "Name the archive by its own path or URL, as in models.zip/model.pt."
        raise UsageError(f"a {scheme}:// URL that is chained to another is not read", hint=hint)
    if scheme.rpartition("::")[2] in ("http", "https"):
        return _strip_http_secrets(scheme, rest)
    if login := re.match(r"[^/:]*:[^/]*@(?P<host>[^/]*)", rest):
        _spellings[f"{scheme}://{login['host']}/"] = f"{scheme}://{login[0]}/"
        rest = rest[login.start("host") :]
    url = f"{scheme}://{rest}"
    if redact(url) != url:
        hint = "Give a signed URL in its https:// form, and write / in a password as %2F."
        raise UsageError(f"the {scheme}:// URL has a token or a password that cannot be used there", hint=hint)
    return clean(_move_version_to_root(url))


def _move_version_to_root(url: str) -> str:
    """Turn `s3://bucket/key?versionId=V` into `s3://bucket;versionId=V/key`, and likewise for other object stores.

    The name then ends as the file's own does, holds nothing that looks like a pattern, and differs between versions.
    """
    parameter = _VERSION_PARAMETERS.get(scheme_of(url).rpartition("::")[2])
    if parameter is None:
        return url
    root, path = split(url)
    # A generation is a time in microseconds. A shorter number after a `#` is part of the object's own name.
    version_pattern = r"(?:\?generation=|#(?=\d{16}))(\d+)$" if parameter == "generation" else r"(?i)\?versionId=(.+)$"
    match = re.search(version_pattern, path)
    if not match:
        return url
    return f"{root};{parameter}={_quote(_unquote(match[1]), safe='')}{path[: match.start()]}"


def split_version(root: str) -> tuple[str, str]:
    """Return a bucket's root without the version that it names, and the query for that version, which may be empty."""
    bucket, separator, version = root.partition(";")
    if separator and scheme_of(root).rpartition("::")[2] in _VERSION_PARAMETERS:
        return bucket, f"?{_unquote(version)}"
    return root, ""


def _strip_http_secrets(scheme: str, rest: str) -> str:
    """Do the work of `strip_secrets` for the HTTP URL `scheme://rest`."""
    address, query = re.findall(f"({_BEFORE_QUERY})([^#]*)", rest)[0]
    authority = address.partition("/")[0]
    typed_path = address.removeprefix(authority)
    login, _, host = authority.rpartition("@")
    if login and not query and f"{scheme}://{address}" in _spellings:  # This is a name that `_choose_name` made.
        return clean(f"{scheme}://{address}")
    if not re.fullmatch(r"(\[[^]]+\]|[^:]+)(:\d+)?", host):  # The host is not shown, since it may hold a password.
        raise UsageError("the URL has no valid host", hint="Write / ? and # in a password as %2F, %3F and %23.")
    path = _clean_path(_unquote(typed_path))
    query = _quote(query, safe=_UNQUOTED_CHARACTERS)
    if path and "?" not in typed_path and _unquote(typed_path) == path:
        request_path = _quote(typed_path, safe=_UNQUOTED_CHARACTERS)  # A signature covers the path as it was spelled.
    else:
        request_path = _quote(path) if path else "/"
    name = _choose_name(scheme, host + (path if path else "/"), query)
    origin = f"{scheme}://{authority}"
    known = _spellings.get(name, "")
    if login or query:
        _spellings[name] = origin + request_path + query
        _spellings[parent(name) + "/"] = origin + _quote(path.rpartition("/")[0]) + "/" + query
    elif "@" not in known and "?" not in known:  # A name that is given to us again keeps its secrets.
        _spellings[name] = origin + request_path
    return clean(name)


def _choose_name(scheme: str, address: str, query: str) -> str:
    """Return the name for an HTTP address with `query`. Queries that may choose different files get different names.

    `?version=1` and `?version=2` are two files, but a new signature is not a new file.
    """
    parameters = _content_parameters(query)
    label = ""
    for parameter in parameters:
        key, _, value = parameter.partition("=")
        if key.lower() in ("versionid", "generation", "snapshot"):  # Without it, the URL means the current version.
            label = f"{key}={_quote(_unquote(value), safe='')}"
    name = f"{scheme}://{label}@{address}" if label else f"{scheme}://{address}"
    number = 1
    while query and _content_parameters(_spellings.get(name, query)) != parameters:
        number += 1
        name = f"{scheme}://query{number}@{address}"
    return name


def _content_parameters(url: str) -> list[str]:
    """Return the sorted parameters of a URL's query, without those that belong to a signature."""
    parameters = []
    for parameter in url.partition("?")[2].split("&"):
        if parameter and not re.fullmatch(_SIGNING_PARAMETER, parameter.partition("=")[0]):
            parameters.append(parameter)
    return sorted(parameters)


def _quote(text: str, safe: str = "/") -> str:
    from urllib.parse import quote

    return quote(text, safe=safe, errors="surrogateescape")


def _unquote(text: str) -> str:
    from urllib.parse import unquote

    return unquote(text, errors="surrogateescape")


def with_secrets(url: str) -> str:
    """Return the URL to request for one of our names. Files beside the one that the user gave get the same secrets."""
    spellings = ChainMap(*map(dict, list(_borrowed.values())), _spellings)
    prefix = _find_prefix(url, spellings)
    spelling = spellings.get(prefix, prefix)
    remainder = url[len(prefix) :]
    if not re.match(r"(\w+::)*https?://", url):
        return spelling + remainder
    address, question_mark, query = spelling.partition("?")
    return address + _quote(remainder) + question_mark + query


def _find_prefix(url: str, spellings: Mapping[str, str]) -> str:
    """Return the longest name in `spellings` that serves `url`, or else its root."""
    root, path = split(url)
    full_url = url if path else f"{root}/"
    return max([name for name in list(spellings) if full_url.startswith(name)], key=len, default=f"{root}/")


def add_alias(alias: str, name: str) -> bool:
    """Have `alias` be requested as `name` is. Return False if `name` was not typed in this process."""
    if name not in _spellings:
        return False
    _spellings[alias] = _spellings[name]
    _spellings[parent(alias) + "/"] = _spellings[parent(name) + "/"]
    return True


def export_secrets(names: Iterable[str], optional_names: Iterable[str]) -> dict[str, str]:
    """Return what another process needs in order to request these names, and nothing about any other.

    An optional file, such as a config, may lie beside an unrelated URL too. It gets only the secrets of `names`.
    """
    needed = _select_spellings(names)
    secrets = {_get_secrets(spelling) for spelling in needed.values()}
    optional = _select_spellings(optional_names)
    return needed | {prefix: spelling for prefix, spelling in optional.items() if _get_secrets(spelling) in secrets}


def _select_spellings(names: Iterable[str]) -> dict[str, str]:
    prefixes = {_find_prefix(name, _spellings) for name in names if is_url(name)}
    return {prefix: _spellings[prefix] for prefix in prefixes if prefix in _spellings}


def _get_secrets(spelling: str) -> tuple[str, str]:
    """Return the root of a URL, which has its login, and its query."""
    return split(spelling)[0], spelling.partition("?")[2]


@contextmanager
def borrowing_secrets(secrets: Mapping[str, str]) -> Iterator[None]:
    """Have every thread use the secrets that `export_secrets` gave in another process, until the block ends."""
    loan = object()
    _borrowed[loan] = secrets
    try:
        yield
    finally:
        del _borrowed[loan]


def name_output(typed: str | os.PathLike[str]) -> str:
    """Return our name for an output or a state that the user gave. A URL stays, for `require_local` to refuse."""
    path = os.fspath(typed)
    return path if is_url(path) else pathnames.from_typed(path)


def require_local(path: str) -> None:
    """Refuse a URL as the place of an output or a state."""
    if is_url(path):
        hint = "Upload the file afterwards."
        raise UsageError("ckptool writes only to local files", path=strip_secrets(path), hint=hint)
    _require_working_folder(path)


def _require_working_folder(path: str) -> None:
    """Refuse a relative path if the working folder is gone, as when a trainer has rotated that checkpoint away."""
    try:
        os.path.abspath(path)
    except FileNotFoundError:
        hint = "Change to another folder, or give an absolute path."
        raise NotFoundError("it is relative to a working folder that has been deleted", path=path, hint=hint) from None
