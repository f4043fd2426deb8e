"""Lists a compressed file, which holds a tar archive or one other file.

It has no directory, and need not record its size. So listing takes one pass over the whole content. That pass checks
the checksums, and leaves behind what later reads need: a copy or places to start from, and a CRC for each file.
"""

from __future__ import annotations

import os
from functools import partial

from fastcrc import crc32

from ckptool.storage.archives.decompression import Content, open_content, read_to_end
from ckptool.storage.archives.signatures import COMPRESSION_SUFFIXES, HEAD_BYTES, detect_archive
from ckptool.storage.archives.tar_files import list_tar
from ckptool.storage.archives.tree import Member, Tree
from ckptool.storage.files import File
from ckptool.storage.sources import SubSource

_STEP_BYTES = 1024 * 1024
_TAIL_BYTES = 64


class _FileWithKeptEnds(SubSource):
    """A part of the content whose two ends are in memory, so that asking each file for its format decodes nothing."""

    def __init__(self, content: Content, offset: int, size: int, head: bytes, tail: bytes) -> None:
        super().__init__(content, offset, size)
        self._head = head
        self._tail = tail

    def _fill(self, offset: int, buffer: memoryview) -> None:
        tail_offset = self.size - len(self._tail)
        if offset + len(buffer) <= len(self._head):
            buffer[:] = self._head[offset : offset + len(buffer)]
        elif offset >= tail_offset:
            buffer[:] = self._tail[offset - tail_offset :][: len(buffer)]
        else:
            super()._fill(offset, buffer)


def list_compressed(file: File, codec: str) -> Tree:
    """Return the files in a compressed file."""
    content = open_content(file, codec)
    if detect_archive(content.read_available(0, HEAD_BYTES)) == "tar":
        tree = list_tar(content, partial(_pass_over_member, content))
    else:
        tree = Tree(file.path)
        name = os.path.basename(file.path)
        stem = name.rpartition(".")[0] if name.endswith(COMPRESSION_SUFFIXES) else name
        tree.lone_name = stem.lstrip("._") or "data"
        tree.add(tree.lone_name, _pass_over_member(content, 0, content.size))
    read_to_end(content)
    tree.has_sound_crcs = content.is_checked  # Otherwise they were taken of bytes that nothing has confirmed.
    tree.damage = tree.damage or content.damage
    return tree


def _pass_over_member(content: Content, offset: int, stated_bytes: int) -> Member:
    """Read as much of one file as is there, and return it with its CRC."""
    head = tail = b""
    size = crc = 0
    while data := content.read_available(offset + size, min(_STEP_BYTES, stated_bytes - size)):
        head = head or data[:HEAD_BYTES]
        tail = (tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        crc = crc32.iso_hdlc(data, crc)
        size += len(data)
    return Member(size, partial(_FileWithKeptEnds, content, offset, size, head, tail), crc)
