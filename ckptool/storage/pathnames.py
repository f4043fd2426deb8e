r"""Spells local paths with `/` between their parts, as the paths of every store are.

Windows takes either separator, but gives back `\`. So a path is respelled wherever it comes from the user or from the
system: `C:\models\a.pt` becomes `C:/models/a.pt`, and `\\server\share` becomes `//server/share`. Elsewhere a
backslash is part of a name, and stays.

`quote_word` spells a path, or any other word, for a command that a message suggests.
"""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Sequence

_PLAIN_ON_WINDOWS = r"[\w./:=+-]+"
_ACTIVE_ON_WINDOWS = r'["`\u201c-\u201e]|\$(?![/\\=]|$)|%(?=.*%)'
"""Even between double quotes, cmd or PowerShell would act on these. No way to escape them works in both."""


def with_slashes(path: str) -> str:
    """Return a local path with `/` in place of the system's separator."""
    return path.replace(os.sep, "/")


def from_typed(path: str) -> str:
    """Return our spelling of a local path that the user gave."""
    if sys.platform == "win32":
        if path.startswith("~") and not os.path.lexists(path):  # The shells of Windows leave this to the program.
            path = os.path.expanduser(path)
        if re.match(r"[A-Za-z]:(?![/\\])", path):  # `D:model.pt` is relative to the working folder of that drive.
            path = follow(os.path.abspath(path[:2]), path[2:])
    return with_slashes(path)


def from_file_url(location: str) -> str:
    """Return the path for the part of a URL after `file://`, which on Windows may name a drive or a server."""
    if sys.platform == "win32":
        if match := re.fullmatch(r"(?:localhost)?/?([A-Za-z]:.*)", location):
            location = match[1]
        elif re.match(r"[^/\\.~]", location) and not os.path.lexists(location):
            location = f"//{location}"
    return from_typed(location)


def to_file_url(path: str) -> str:
    """Return the `file:` URL of an absolute path. A server's name stays in the path, since SQLite refuses a host."""
    from urllib.parse import quote

    quoted = quote(os.fsencode(path), safe="/:")
    return f"file://{quoted}" if quoted.startswith("/") else f"file:///{quoted}"


def absolute(path: str) -> str:
    """Return `path` from the root on, without following any link."""
    return with_slashes(os.path.abspath(path))


def real(path: str) -> str:
    """Return `path` from the root on, with every link followed."""
    try:
        return with_slashes(os.path.realpath(path))
    except ValueError:  # A name from an index or a state may be one that no file can have, as with a NUL byte.
        return absolute(path)


def common(paths: Sequence[str]) -> str:
    """Return the longest path that all `paths` begin with. Those on different drives have only the empty one."""
    drives = {os.path.splitdrive(path)[0].lower() for path in paths}
    return with_slashes(os.path.commonpath(paths)) if len(drives) == 1 else ""


def follow(folder: str, name: str) -> str:
    """Return the path that the system takes `name` for when it starts from `folder`, be it on another drive."""
    return with_slashes(os.path.join(folder, name))  # noqa: TID251


def is_anchored(name: str) -> bool:
    """Return whether `name` begins at a root or a drive, and so is not relative to the folder that it is joined to."""
    return with_slashes(name).startswith("/") or bool(os.path.splitdrive(name)[0])


def names_a_host(name: str) -> bool:
    """Return whether `name` is a UNC or device path. Windows logs in to a server as soon as it is asked about one."""
    return sys.platform == "win32" and with_slashes(name).startswith(("//", "/??/"))


def is_same_file(path: str, other_path: str) -> bool:
    """Return whether two paths lead to one file or folder, or would if it were created."""
    if os.path.exists(path) and os.path.exists(other_path):
        return os.path.samefile(path, other_path)
    if sys.platform in ("darwin", "win32"):  # Their usual file systems ignore case.
        return real(path).casefold() == real(other_path).casefold()
    return real(path) == real(other_path)


def quote_word(text: str) -> str:
    """Return `text` as one word of a command. On Windows, `?` stands for each character that cannot be quoted."""
    if sys.platform == "win32":
        if re.fullmatch(_PLAIN_ON_WINDOWS, text):
            return text
        harmless = re.sub(_ACTIVE_ON_WINDOWS, "?", text)
        last_backslashes = harmless.removeprefix(harmless.rstrip("\\"))  # Unless doubled, they escape the quote.
        return f'"{harmless}{last_backslashes}"'
    return shlex.quote(text)


def has_wildcards(name: str) -> bool:
    """Return whether `name` has a character that makes it a pattern, unless a file has that very name."""
    return re.search(r"[*?[]", name) is not None
