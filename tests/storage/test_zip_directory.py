"""The parser of a zip archive's directory, with `zipfile` as its judge."""

import io
import struct
import zipfile
from contextlib import suppress

import pytest

from ckptool.errors import CkptoolError
from ckptool.storage.sources import MemorySource
from ckptool.storage.zip_archive import ZipArchive, read_directory

CONTENTS = {"a/data.pkl": b"x" * 300, "a/größe": b"y" * 5, "a/empty": b"", "a/noted": b"z" * 40}


def make_archive(comment=b""):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.comment = comment
        for name, content in CONTENTS.items():
            entry = zipfile.ZipInfo(name)
            if name == "a/noted":
                entry.comment = b"a comment"
                entry.extra = struct.pack("<HH3s", 0x7777, 3, b"abc")
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED if len(content) > 100 else zipfile.ZIP_STORED)
    return stream.getvalue()


@pytest.fixture(params=["zip", "zip64"])
def variant(request, monkeypatch):
    if request.param == "zip64":
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 20)


@pytest.mark.parametrize("comment_bytes", [0, 1, 65535])
@pytest.mark.parametrize("prefix", [b"", b"#!/bin/sh\n"])
def test_the_members_are_those_that_zipfile_finds(variant, prefix, comment_bytes):
    data = make_archive(b"c" * comment_bytes)
    expected = [
        (entry.filename, len(prefix) + entry.header_offset, entry.compress_size, entry.file_size, entry.CRC)
        for entry in zipfile.ZipFile(io.BytesIO(data)).infolist()
    ]
    members = read_directory(MemorySource("a.zip", prefix + data))
    assert [(each.name, each.header_offset, each.stored_bytes, each.size, each.crc) for each in members] == expected


def test_an_empty_archive_has_no_members():
    zipfile.ZipFile(stream := io.BytesIO(), "w").close()
    assert read_directory(MemorySource("a.zip", stream.getvalue())) == []


def test_damage_to_the_directory_gives_our_error_or_the_right_content(variant):
    data = make_archive()
    for offset in range(data.index(b"PK\x01\x02"), len(data)):
        flipped = [data[:offset] + bytes([data[offset] ^ mask]) + data[offset + 1 :] for mask in (0x01, 0x80)]
        for damaged in [data[:offset], *flipped]:
            archive = ZipArchive(MemorySource("a.zip", damaged))
            for name, member in archive.members.items():
                with suppress(CkptoolError):
                    assert archive.read(member) == CONTENTS.get(name) or not member.crc
