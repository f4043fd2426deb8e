"""A save of many ranks has very many chunks, so each must cost little."""

import os
from pathlib import Path

import pytest

import ckptool
from ckptool.formats.dcp import chunks
from ckptool.formats.dcp.chunks import ArchiveTemplate
from ckptool.pipeline import prefetch
from tests.support.cases import Case, assert_same, flip_bit
from tests.support.servers import FileServer

GRID = Case("dcp-grid")
"""Its tensor `rows` has three chunks of two rows, and one of a single row."""


@pytest.fixture
def parsed(monkeypatch):
    """Return the list of the archives that are parsed in full."""
    archives, parse = [], chunks.open_container
    monkeypatch.setattr(chunks, "open_container", lambda source, found: archives.append(source) or parse(source, found))
    return archives


def test_the_third_of_like_chunks_is_not_parsed(tmp_path, parsed):
    case = GRID.copy_to(tmp_path)
    assert_same(ckptool.open(case.path)["rows"][...], case.arrays["rows"])
    pieces = ckptool.open(case.path)["rows"].entry.pieces
    assert [archive.path for archive in parsed] == [pieces[number].file for number in (0, 1, 3)]


def flip_bit_unnoticed(path, offset):
    """Flip a bit as a failing disk would, which leaves the time of the file as it was."""
    status = os.stat(path)
    flip_bit(path, offset)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def read_again(chunk, checkpoint):
    """Return the bytes of the third chunk of `rows`, or the error, from opening that chunk anew."""
    chunk.stored = None
    try:
        return checkpoint["rows"][4:6].tobytes()
    except ckptool.CkptoolError as error:
        return str(error)


def test_a_flipped_bit_has_the_same_outcome_with_and_without_a_template(tmp_path, monkeypatch):
    case = GRID.copy_to(tmp_path)
    checkpoint = ckptool.open(case.path)
    checkpoint["rows"][:4]
    chunk = checkpoint["rows"].entry.pieces[2]
    expected = case.arrays["rows"][4:6].tobytes()
    assert read_again(chunk, checkpoint) == expected
    outcomes = set()
    for offset in range(chunk.byte_range.offset, chunk.byte_range.offset + chunk.byte_range.length):
        flip_bit_unnoticed(chunk.file, offset)
        outcome = read_again(chunk, checkpoint)
        with monkeypatch.context() as patch:
            patch.setattr(ArchiveTemplate, "match", lambda template, archive: None)
            assert outcome == read_again(chunk, checkpoint), offset
        outcomes.add(outcome)
        flip_bit_unnoticed(chunk.file, offset)
    assert {outcome for outcome in outcomes if isinstance(outcome, bytes)} == {expected}
    assert any("checksum" in outcome for outcome in outcomes if isinstance(outcome, str))


def test_a_server_is_asked_once_for_each_small_chunk():
    with FileServer(Path(GRID.path)) as server:
        checkpoint = ckptool.open(f"{server.url}/.metadata")
        server.requests.clear()
        [row] = ckptool.scan(checkpoint, "rows")
        assert row.max == GRID.arrays["rows"].max()
        assert len(server.requests) == len(checkpoint["rows"].entry.pieces)


def test_small_chunks_are_read_without_threads(monkeypatch):
    monkeypatch.setattr(prefetch, "_MIN_THREADED_BLOCK_BYTES", GRID.arrays["rows"].nbytes // 2)
    monkeypatch.setattr(prefetch, "ThreadPoolExecutor", lambda *arguments: pytest.fail("a thread was started"))
    [row] = ckptool.scan(GRID.path, "rows", run=ckptool.Run(threads=2))
    assert row.max == GRID.arrays["rows"].max()
