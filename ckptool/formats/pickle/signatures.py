"""Recognises a plain pickle by its content."""

import re
from contextlib import suppress

from ckptool.errors import CorruptError, UnsupportedError
from ckptool.formats.detection import Probe
from ckptool.formats.npy_header import NPY_MAGIC, read_header
from ckptool.patterns import compile_lazily
from ckptool.storage.archives.signatures import detect_archive

PICKLE_START = compile_lazily(rb"\x80[\x02-\x05][\x95\x8c\x8f\x88\x89}\]()cXUTBCGJKMN]")
"""A pickle of protocol 2 or later gives its protocol, and then starts a frame or a value.

A long integer is left out, since that is how a torch.save file with a damaged magic number starts.
"""
PICKLE_START_BYTES = 3

_OLD_PICKLE_START = rb"""(?xs)
    (?!L119547037146038801333356)  # This is the magic number of torch.save.
    (?=[(\]}cNILFKMJG])
    (?: [(\]}).Ndlt] | [ILF][-+.\w]+\n | K. | M.. | J.{4} | G.{8} | [ci][\w.]+\n[\w.]+\n | [SV][^\n]*\n )+?
    (?: p[01]\n[(.SVILFNcg] | (?:[XT].\0\0\0[ -\xff]* | U.[ -\xff]*)? q[\0\1] )
    |
    (?=[(\]}c]) .*? c(?:numpy|torch|copy_reg)[\w.]*\n\w+\n
"""
"""Protocols 0 and 1 have no signature, and the first is text. They are known by some instructions that lead to the
first entry of the memo or, in a pickle that does without a memo, by a global that arrays need."""


def is_pickle_file(probe: Probe) -> bool:
    """Return whether a file is a pickle, a compressed one, or a `.npy` array of Python objects."""
    if probe.head.startswith(NPY_MAGIC):
        return _is_object_array(probe)
    if codec := find_codec(probe.head):
        from ckptool.storage.archives.decompression import read_head

        with suppress(CorruptError, UnsupportedError):
            return _starts_like_pickle(read_head(probe.file, codec))
        return False
    return _starts_like_pickle(probe.head)


def find_codec(head: bytes) -> str | None:
    """Return the codec of a compressed pickle that starts with `head`. A gzip file is opened as an archive instead."""
    if re.match(rb"\x78[\x01\x5e\x9c\xda]", head):  # This is joblib's default, and too short to mark an archive.
        return "zlib"
    kind = detect_archive(head)
    return kind if kind in ("bzip2", "xz", "lzma", "zstd") else None


def _starts_like_pickle(head: bytes) -> bool:
    return bool(PICKLE_START.match(head) or (detect_archive(head) != "tar" and re.match(_OLD_PICKLE_START, head)))


def _is_object_array(probe: Probe) -> bool:
    if b"'|O" in probe.head:
        with suppress(CorruptError, UnsupportedError):
            return read_header(probe.file).item.dtype == "object"
    return False
