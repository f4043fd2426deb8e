import tempfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import ckptool
from ckptool.formats.hdf5 import datasets
from tests.support.cases import Case, assert_same, cut, flip_bit
from tests.support.jobs import read_bytes
from tests.support.servers import FileServer

VALUES = np.arange(24, dtype=np.float32).reshape(6, 4)


def write_virtual(folder, mappings):
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    for number, rows in enumerate(mappings):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            file["x"] = VALUES[rows]
        layout[rows] = h5py.VirtualSource(str(folder / f"{number}.h5"), "x", VALUES[rows].shape)
    with h5py.File(folder / "main.h5", "w") as file:
        file.create_virtual_dataset("v", layout, fillvalue=-1)
    return folder / "main.h5"


def test_linked_names_share_their_storage():
    rows = ckptool.ls(Case("hdf5-links").path, "*coder/*")
    assert [row.shares_with for row in rows] == [None, "decoder/hard", "decoder/hard"]


@pytest.mark.parametrize("loss", ["file", "dataset", "rows", "cut"])
def test_a_lost_virtual_source_never_reads_as_fill_values(tmp_path, loss):
    path, source = write_virtual(tmp_path, [np.s_[:2], np.s_[2:]]), tmp_path / "1.h5"
    if loss == "file":
        source.unlink()
    elif loss == "cut":
        cut(source, -8)
    else:
        with h5py.File(source, "w") as file:
            file["y" if loss == "dataset" else "x"] = VALUES[2:3]
    tensor = ckptool.open(path)["v"]
    assert_same(tensor[:2], VALUES[:2])
    with pytest.raises((ckptool.MissingError, ckptool.CorruptError), match=r"1\.h5"):
        tensor[3]


def test_interleaved_and_partial_virtual_datasets_read_as_in_h5py(tmp_path):
    path = write_virtual(tmp_path, [np.s_[::3], np.s_[1::3]])
    with h5py.File(path) as file:
        expected = file["v"][...]
    assert_same(ckptool.open(path)["v"][::-1], expected[::-1])
    with h5py.File(tmp_path / "0.h5"):
        assert_same(ckptool.open(path)["v"][...], expected)


def test_references_outside_the_folder_are_refused(tmp_path):
    (tmp_path / "inner").mkdir()
    write_virtual(tmp_path, [np.s_[:]]).rename(tmp_path / "inner/main.h5")
    with h5py.File(tmp_path / "inner/main.h5", "a") as file:
        file["link"] = h5py.ExternalLink("../0.h5", "x")
        file.create_dataset("raw", (4,), "u1", external=[(str(tmp_path / "0.h5"), 0, 4)])
    checkpoint = ckptool.open(tmp_path / "inner/main.h5")
    for name in ("v", "link", "raw"):
        with pytest.raises(ckptool.UnsupportedError, match="outside its folder"):
            checkpoint[name][...]


def test_a_cut_file_keeps_its_intact_tensors(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["first"], file["last"] = VALUES, np.ones(5000)
    size = (tmp_path / "m.h5").stat().st_size
    cut(tmp_path / "m.h5", -100)
    checkpoint = ckptool.open(tmp_path / "m.h5")
    assert_same(checkpoint["first"][...], VALUES)
    assert f"it has {size - 100} bytes, and at least {size}" in str(checkpoint.problems[0])
    with pytest.raises(ckptool.CorruptError, match="cut short"):
        checkpoint["last"][...]


def test_what_cannot_be_decoded_is_listed_and_refused(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["opaque"], file["null"] = np.zeros(3, "V2"), h5py.Empty("f4")
        filtered = file.create_dataset("filtered", (4,), "u1", compression=32015, allow_unknown_filter=True)
        filtered.id.write_direct_chunk((0,), b"abcd")
    checkpoint = ckptool.open(tmp_path / "m.h5")
    for name, words in {"opaque": "opaque16", "null": "no value", "filtered": "filter 32015"}.items():
        with pytest.raises(ckptool.UnsupportedError, match=words):
            checkpoint[name][...]


def test_a_type_of_unusual_layout_is_converted_by_the_library(tmp_path):
    narrow = h5py.h5t.STD_I32LE.copy()
    narrow.set_precision(24)
    narrow.set_offset(3)
    with h5py.File(tmp_path / "m.h5", "w") as file:
        h5py.Dataset(h5py.h5d.create(file.id, b"w", narrow, h5py.h5s.create_simple((3,))))[:] = [-5, 0, 900]
    assert ckptool.open(tmp_path / "m.h5")["w"][...].tolist() == [-5, 0, 900]


def test_a_keras_archive_reads_when_repacked_and_has_its_crc_checked_on_request(tmp_path):
    case = Case("hdf5-keras3-archive").copy_to(tmp_path)
    name, values = max(case.arrays.items(), key=lambda item: item[1].size)
    with zipfile.ZipFile(case.path) as old, zipfile.ZipFile(tmp_path / "new.zip", "w", zipfile.ZIP_DEFLATED) as new:
        for member in old.namelist():
            new.writestr(member, old.read(member))
    assert read_bytes(tmp_path / "new.zip", name, verify=True) == values.tobytes()
    assert ckptool.open(case.path).metadata["config"]["class_name"] == "Sequential"
    flip_bit(case.path, (case.folder / "model.keras").read_bytes().index(values.tobytes()))
    with pytest.raises(ckptool.CorruptError, match="checksum"):
        read_bytes(case.path, name, verify=True)


@pytest.mark.parametrize("name", ["filtered", "virtual"])
def test_a_missing_filter_is_unsupported_and_costs_only_its_tensor(tmp_path, name):
    values = np.arange(8, dtype="<f4")
    options = {"shape": (8,), "dtype": "<f4", "chunks": (8,), "compression": 32767, "allow_unknown_filter": True}
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        file.create_dataset("filtered", **options).id.write_direct_chunk((0,), b"encoded")
        file.create_dataset("skipped", **options).id.write_direct_chunk((0,), values.tobytes(), filter_mask=1)
        layout = h5py.VirtualLayout((8,), "<f4")
        layout[:] = h5py.VirtualSource(".", "filtered", (8,))
        file.create_virtual_dataset("virtual", layout)
    checkpoint = ckptool.open(path)
    assert checkpoint["skipped"][...].tolist() == values.tolist()
    with pytest.raises(ckptool.UnsupportedError, match="filter 32767"):
        checkpoint[name][...]
    assert [row.status for row in ckptool.verify(path)] == ["error", "unchecked", "error"]
    assert [row.error for row in ckptool.scan(path)] == [None] * 3


def test_a_keras_asset_that_cannot_be_decompressed_costs_no_tensor(tmp_path):
    with h5py.File(tmp_path / "weights.h5", "w") as file:
        file["w"] = [1, 2, 3]
    with zipfile.ZipFile(path := tmp_path / "m.keras", "w") as archive:
        archive.write(tmp_path / "weights.h5", "model.weights.h5")
        archive.writestr("assets/vocabulary.txt", "a b c", zipfile.ZIP_BZIP2)
    assert ckptool.open(path)["w"][...].tolist() == [1, 2, 3]
    assert [row.status for row in ckptool.verify(path)] == ["ok"]


@given(st.data())
@settings(max_examples=150, deadline=None)
def test_any_slice_of_any_chunks_reads_as_in_numpy(data):
    shape = data.draw(npst.array_shapes(max_dims=3, max_side=12))
    dtype = data.draw(st.sampled_from(["<f4", ">f8", "<f2", ">i2", "u1", "?", "<c8"]))
    values = np.random.default_rng(0).integers(100, size=shape).astype(dtype)
    filters = [{}, {"compression": "gzip"}, {"compression": "gzip", "shuffle": True}, {"compression": "lzf"}]
    written_rows = data.draw(st.sampled_from([shape[0], shape[0], shape[0] // 2]))
    values[written_rows:] = 1
    index = data.draw(st.tuples(*(st.slices(size) for size in shape)))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets, "_MAX_GROUP_CHUNKS", data.draw(st.sampled_from([1, 5, 1000])))
        path = Path(folder, "w.h5")
        libver = data.draw(st.sampled_from(["earliest", "latest"]))
        with h5py.File(path, "w", libver=libver, userblock_size=data.draw(st.sampled_from([0, 0, 0, 512]))) as file:
            dataset = file.create_dataset(
                "w",
                shape,
                dtype,
                chunks=data.draw(st.tuples(*(st.integers(1, size) for size in shape))),
                maxshape=data.draw(st.tuples(*(st.sampled_from([size, size, size + 9, None]) for size in shape))),
                fillvalue=values.dtype.type(1),
                **data.draw(st.sampled_from(filters)),
            )
            dataset[:written_rows] = values[:written_rows]
        expected = values.astype(values.dtype.newbyteorder("="))
        tensor = ckptool.open(path)["w"]
        assert_same(tensor[...], expected)
        assert_same(tensor[index], expected[index])


def save_tiny_chunks(path, **options):
    values = np.arange(5000 * 8, dtype=np.float32).reshape(5000, 8)
    with h5py.File(path, "w") as file:
        file.create_dataset("w", data=values, chunks=(1, 4), **options)
    return values


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_tiny_chunks_share_their_requests(tmp_path, compression):
    values = save_tiny_chunks(tmp_path / "w.h5", compression=compression)
    with FileServer(tmp_path) as server:
        assert_same(ckptool.open(f"{server.url}/w.h5")["w"][...], values)
        assert len(server.requests) < 200  # There are 10,000 chunks.


def test_the_library_is_asked_for_few_chunks_at_a_time(tmp_path, monkeypatch):
    values = save_tiny_chunks(tmp_path / "w.h5", fletcher32=True)
    sizes = []
    read = h5py.Dataset.__getitem__

    def note_size(self, index):
        sizes.append(values[index].size)
        return read(self, index)

    monkeypatch.setattr(h5py.Dataset, "__getitem__", note_size)
    assert_same(ckptool.open(tmp_path / "w.h5")["w"][...], values)
    assert max(sizes) == 4 * datasets._MAX_GROUP_CHUNKS


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_plain_and_gzip_chunks_are_read_without_the_library(tmp_path, monkeypatch, compression):
    values = save_tiny_chunks(tmp_path / "w.h5", compression=compression)
    monkeypatch.delattr(h5py.Dataset, "__getitem__")
    tensor = ckptool.open(tmp_path / "w.h5")["w"]
    assert_same(tensor[...], values)
    assert_same(tensor.read(np.s_[7:4000, 3:6], verify=True), values[7:4000, 3:6])


def test_a_chunk_that_skipped_its_filter_reads_as_it_is(tmp_path):
    with h5py.File(tmp_path / "w.h5", "w") as file:
        dataset = file.create_dataset("w", data=VALUES, chunks=(3, 4), compression="gzip")
        dataset.id.write_direct_chunk((3, 0), (-VALUES[3:]).tobytes(), filter_mask=1)
    assert_same(ckptool.open(tmp_path / "w.h5")["w"][...], np.concatenate([VALUES[:3], -VALUES[3:]]))


def test_a_link_to_a_name_that_another_file_lacks_is_a_loss(tmp_path):
    with h5py.File(tmp_path / "part.h5", "w") as file:
        file["other"] = VALUES
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["b"], file["w"] = VALUES, h5py.ExternalLink("part.h5", "/w")
    [problem] = ckptool.open(tmp_path / "m.h5").problems
    assert (type(problem), problem.tensor) == (ckptool.MissingError, "w")
