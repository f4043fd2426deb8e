"""Layouts in which a few rows cost as much as many are read once, and give the values that NumPy does."""

import errno
import logging
import tempfile
import weakref
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import ckptool
from ckptool.assembly import bands
from ckptool.formats.dcp import chunks as ranges
from ckptool.storage.read_context import BandCache
from ckptool.storage.temporary_files import TemporaryFile
from tests.support import pickles
from tests.support.cases import Case, assert_same, flip_bit
from tests.support.files import save
from tests.support.jobs import in_steps, read_bytes
from tests.support.servers import FileServer
from tests.support.strategies import index_text, selected
from tests.support.tensorflow_files import save_v2

VALUES = np.random.default_rng(0).standard_normal((600, 256), np.float32)
BLOCK_BYTES = 16_000
"""This makes 40 blocks of `VALUES`."""


@pytest.fixture(params=["memory", "disk"])
def place(request, monkeypatch):
    """Keep the bands in memory or in a temporary file, in several tiles."""
    monkeypatch.setattr(bands, "_MIN_TILE_BYTES", 100_000)
    if request.param == "disk":
        monkeypatch.setattr(bands, "_MAX_MEMORY_BYTES", 0)


def save_hdf5(path, values=VALUES, chunks=(600, 8)):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", data=values, chunks=chunks, compression="gzip")
    return path


def save_view(path, values, order):
    """A torch file in which `values` is a view of a storage that has its axes in `order`."""
    stored = np.ascontiguousarray(values.transpose(order))
    strides = tuple(stride // 4 for stride in stored.transpose(np.argsort(order)).strides)
    view = pickles.Call("torch._utils._rebuild_tensor_v2", pickles.Stored(stored), 0, values.shape, strides, False, {})
    return Path(pickles.save(path, {"w": view}))


def make_run(threads=2):
    return ckptool.Run(threads=threads, block_bytes=BLOCK_BYTES)


@given(st.data())
@settings(max_examples=100, deadline=None)
def test_any_selection_of_any_layout_reads_as_in_numpy(data):
    shape = data.draw(npst.array_shapes(min_dims=2, max_dims=4, min_side=2, max_side=9))
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    index = data.draw(st.one_of(st.just(()), st.tuples(*(st.slices(size) for size in shape))))
    run = ckptool.Run(threads=data.draw(st.integers(1, 3)), block_bytes=data.draw(st.sampled_from([16, 60, 200])))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(bands, "_MAX_MEMORY_BYTES", data.draw(st.sampled_from([0, 10**6])))
        patch.setattr(bands, "_MIN_TILE_BYTES", data.draw(st.sampled_from([40, 400])))
        patch.setattr(bands, "_MIN_READ_BYTES", data.draw(st.sampled_from([16, 64, 4096])))
        patch.setattr(bands, "_MIN_NARROW_PIECES", 2)
        patch.setattr(bands, "_NARROW_READ_BYTES", data.draw(st.sampled_from([16, 100])))
        layout = data.draw(st.sampled_from(["chunks", "view", "shards"]))
        if layout == "chunks":
            chunks = data.draw(st.tuples(*(st.integers(1, size) for size in shape)))
            path = save_hdf5(Path(folder, "w.h5"), values, chunks)
        elif layout == "view":
            path = save_view(Path(folder, "w.pt"), values, data.draw(st.permutations(range(len(shape)))))
        else:
            whole = tuple(slice(0, size) for size in shape)
            boxes = [(whole[0], half, *whole[2:]) for half in (slice(0, 1), slice(1, shape[1]))]
            path = save_v2(Path(folder, "w"), {"w": values}, {"w": boxes})
        assert read_bytes(path, f"w[{index_text(index)}]", run=run) == selected(values, index).tobytes()
        [row] = ckptool.scan(path, f"w[{index_text(index)}]", run=run)
        if selected(values, index).size:
            assert row.mean == pytest.approx(selected(values, index).mean())
        ckptool.export(path, Path(folder, "out.npz"), transpose="w", run=run)
        with np.load(Path(folder, "out.npz")) as exported:
            assert_same(exported["w"], values.swapaxes(-1, -2))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("job", ["read", "reversed", "export", "digest", "diff"])
def test_tall_chunks_are_read_once(tmp_path, reads, place, job, threads):
    path = save_hdf5(tmp_path / "tall.h5")
    run = make_run(threads)
    passes = 1
    if job == "read":
        assert read_bytes(path, "w", run=run) == VALUES.tobytes()
    elif job == "reversed":
        assert read_bytes(path, "w[::-1, ::-1]", run=run) == VALUES[::-1, ::-1].tobytes()
    elif job == "export":
        ckptool.export(path, tmp_path / "out.safetensors", run=run)
        assert (tmp_path / "out.safetensors").read_bytes().endswith(VALUES.tobytes())
    elif job == "digest":
        ckptool.verify(path, save=tmp_path / "manifest.json", run=run)
        assert ckptool.verify({"w": VALUES}, against=tmp_path / "manifest.json")[0].status == "ok"
    else:
        assert ckptool.diff(path, path, run=run)[0].status == "same"
        passes = 2
    assert sum(reads) < 1.3 * passes * path.stat().st_size


@pytest.mark.parametrize("chunks", [(4, 256), (70, 70), (600, 256)])
def test_a_diff_of_unlike_chunks_reads_each_file_once(tmp_path, reads, place, chunks):
    changed = VALUES.copy()
    changed[411, 77] += 1
    paths = [save_hdf5(tmp_path / "a.h5", changed, chunks), save_hdf5(tmp_path / "b.h5")]
    [row] = ckptool.diff(*paths, run=make_run())
    assert row.max_abs == pytest.approx(1)
    assert sum(reads) < 1.6 * sum(path.stat().st_size for path in paths)


def test_a_transposed_view_is_read_once_and_in_long_runs(tmp_path, reads, place):
    path = save_view(tmp_path / "w.pt", VALUES, (1, 0))
    assert read_bytes(path, "w", run=make_run()) == VALUES.tobytes()
    assert len(reads) < 30
    assert sum(reads) < 1.3 * VALUES.nbytes


def test_a_band_that_needs_a_file_anyway_takes_longer_reads(tmp_path, monkeypatch, reads):
    monkeypatch.setattr(bands, "_MIN_READ_BYTES", 400)
    monkeypatch.setattr(bands, "_MAX_MEMORY_BYTES", 100_000)
    assert read_bytes(save_view(tmp_path / "w.pt", VALUES, (1, 0)), "w", run=make_run()) == VALUES.tobytes()
    assert sum(reads) < 1.3 * VALUES.nbytes


@pytest.mark.parametrize("min_read_bytes", [400, 4096])
def test_a_transposed_view_has_its_crc_checked(tmp_path, monkeypatch, place, min_read_bytes):
    monkeypatch.setattr(bands, "_MIN_READ_BYTES", min_read_bytes)
    path = save_view(tmp_path / "w.pt", VALUES, (1, 0))
    flip_bit(path, 300_000)
    with pytest.raises(ckptool.CorruptError, match="checksum"):
        read_bytes(path, "w", run=make_run())


def test_export_transposes_a_plain_tensor_in_one_pass(tmp_path, reads, place):
    path = save(tmp_path / "w.safetensors", {"w": VALUES})
    ckptool.export(path, tmp_path / "out.safetensors", transpose="w", run=ckptool.Run(block_bytes=4000))
    assert (tmp_path / "out.safetensors").read_bytes().endswith(VALUES.T.tobytes())
    assert sum(reads) < 1.3 * VALUES.nbytes


@pytest.mark.parametrize("layout", ["chunks", "view"])
def test_a_url_is_fetched_once(tmp_path, place, layout):
    path = save_hdf5(tmp_path / "w.h5") if layout == "chunks" else save_view(tmp_path / "w.pt", VALUES, (1, 0))
    with FileServer(tmp_path) as server:
        assert read_bytes(f"{server.url}/{path.name}", "w", run=make_run()) == VALUES.tobytes()
        assert sum(server.sent) < 2.5 * path.stat().st_size


def test_compressed_shards_side_by_side_are_decompressed_once(monkeypatch, reads):
    monkeypatch.setattr(ranges, "_MAX_CACHED_BYTES", 1)
    case = Case("dcp-zstd")
    checkpoint = ckptool.open(case.path)
    assert_same(checkpoint["columns"][...], case.arrays["columns"])
    checkpoint["rows"][...]  # This evicts the decompressed columns.
    reads.clear()
    assert read_bytes(checkpoint, "columns", run=ckptool.Run(block_bytes=16)) == case.arrays["columns"].tobytes()
    assert len(reads) == 2


@pytest.mark.parametrize("layout", ["chunks", "view"])
def test_a_read_resumes_in_the_middle_of_a_band(tmp_path, place, layout):
    path = save_hdf5(tmp_path / "w.h5") if layout == "chunks" else save_view(tmp_path / "w.pt", VALUES, (1, 0))

    def job(run):
        ckptool.read(path, "w", tmp_path / "out.raw", format="raw", run=run)

    _, runs = in_steps(job, tmp_path / "state", max_bytes=150_000, block_bytes=BLOCK_BYTES)
    assert runs > 3
    assert (tmp_path / "out.raw").read_bytes() == VALUES.tobytes()


def test_a_damaged_chunk_fails_its_own_tensor_and_no_other(tmp_path, place):
    path = save_hdf5(tmp_path / "w.h5")
    with h5py.File(path, "a") as file:
        file.copy("w", "x")
        offset = file["w"].id.get_chunk_info(20).byte_offset
    flip_bit(path, offset + 5000)
    rows = ckptool.diff(path, {"w": VALUES, "x": VALUES}, run=make_run(threads=3))
    assert [bool(row.error) for row in rows] == [True, False]


def test_a_full_temporary_folder_costs_only_time(tmp_path, monkeypatch, caplog):
    def refuse(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(TemporaryFile, "append", refuse)
    monkeypatch.setattr(bands, "_MIN_TILE_BYTES", 100_000)
    monkeypatch.setattr(bands, "_MAX_MEMORY_BYTES", 0)
    with caplog.at_level(logging.WARNING):
        assert read_bytes(save_hdf5(tmp_path / "w.h5"), "w", run=make_run()) == VALUES.tobytes()
    assert ["No space left" in message and "TMPDIR" in message for message in caplog.messages] == [True]


def test_a_band_is_freed_once_it_has_served_its_blocks(tmp_path, monkeypatch, place):
    living = weakref.WeakSet()
    counts = []
    read_into = bands.Band.read_into

    def count_bands(self, *arguments):
        living.add(self)
        counts.append(len(living))
        return read_into(self, *arguments)

    monkeypatch.setattr(bands.Band, "read_into", count_bands)
    read_bytes(save_hdf5(tmp_path / "w.h5", chunks=(150, 8)), "w", run=make_run(threads=1))
    assert set(counts) == {1}
    assert not living


def test_the_tiles_of_a_slice_end_where_the_chunks_do(tmp_path, reads, place):
    path = save_hdf5(tmp_path / "w.h5", chunks=(600, 32))
    assert read_bytes(path, "w[:, 5:]", run=make_run()) == VALUES[:, 5:].tobytes()
    assert sum(reads) < 1.2 * path.stat().st_size


def test_a_compressed_array_in_fortran_order_is_read_once(tmp_path, reads, place):
    values = np.tile(VALUES, (2, 2))
    np.savez_compressed(tmp_path / "w.npz", w=np.asfortranarray(values))
    assert read_bytes(tmp_path / "w.npz", "w", run=make_run()) == values.tobytes()
    assert sum(reads) < 1.5 * (tmp_path / "w.npz").stat().st_size


def save_columns(path):
    boxes = [(slice(0, 600), slice(start, start + 4)) for start in range(0, 256, 4)]
    return save_v2(path, {"w": VALUES}, {"w": boxes})


@pytest.mark.parametrize("band_count", [1, 3])
def test_many_shards_side_by_side_are_read_once_for_each_band(tmp_path, monkeypatch, reads, place, band_count):
    monkeypatch.setattr(bands, "_NARROW_READ_BYTES", 9600 // band_count)
    checkpoint = ckptool.open(save_columns(tmp_path / "w"))
    reads.clear()
    assert read_bytes(checkpoint, "w", run=make_run()) == VALUES.tobytes()
    assert (len(reads), sum(reads)) == (64 * band_count, VALUES.nbytes)


@pytest.mark.parametrize("selector", ["w", "w[::-1]", "w[:, ::-1]"])
def test_shards_that_are_read_in_bands_have_their_crcs_checked(tmp_path, monkeypatch, selector):
    monkeypatch.setattr(bands, "_NARROW_READ_BYTES", 3200)
    path = save_columns(tmp_path / "w")
    flip_bit(next(tmp_path.glob("*.data-*")), 300_000)
    with pytest.raises(ckptool.CorruptError, match="checksum"):
        read_bytes(path, selector, run=make_run())


def test_a_band_in_use_outlasts_any_number_of_newer_ones():
    def borrow(key):
        with cache.borrow(key, lambda: SimpleNamespace(is_used_up=False)) as band:
            return band

    cache = BandCache(max_idle=4)
    with cache.borrow("in use", lambda: SimpleNamespace(is_used_up=False)) as in_use:
        abandoned = [borrow(number) for number in range(10)]
        assert borrow("in use") is in_use
        assert borrow(9) is abandoned[9]
        assert borrow(0) is not abandoned[0]
