"""Recognises archives and compressed files, by their content or their name."""

import re

HEAD_BYTES = 512
"""How many bytes from the start of a file tell what it is."""
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".lzma", ".zst", ".zstd")
SUFFIXES = (".zip", ".tar", ".nemo", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst", *COMPRESSION_SUFFIXES)
"""Discovery looks into files with these endings when it has found no other checkpoint."""

_SIGNATURES = rb"""(?xs)
    (?P<gzip>\x1f\x8b)
    | (?P<bzip2>BZh[1-9])
    | (?P<xz>\xfd7zXZ\0)
    | (?P<lzma>\x5d\0\0(?!\0\0))
    | (?P<zstd>\x28\xb5\x2f\xfd | [\x50-\x5f]\x2a\x4d\x18)  # pzstd starts with a skippable frame.
    | (?P<zip>PK\x03\x04)
"""


def detect_archive(head: bytes) -> str | None:
    """Return the kind of archive or compressed file that starts with `head`, if it is one that can be read."""
    if match := re.match(_SIGNATURES, head):
        return match.lastgroup
    return "tar" if head[257:262] == b"ustar" else None


def is_archive_name(path: str) -> bool:
    """Return whether `path` ends as the name of an archive does."""
    return path.endswith(SUFFIXES)


def leads_through_archive(path: str) -> bool:
    """Return whether a part of `path` before the last is named as an archive."""
    return any(f"{suffix}/" in path for suffix in SUFFIXES)
