"""A loop over the rows of a tensor decodes each value about once, and keeps the errors of a single read."""

import os

import h5py
import numpy as np
import pytest

import ckptool
from ckptool.storage.local import LocalReader
from tests.support.cases import assert_same, flip_bit
from tests.support.files import save
from tests.support.quantized import QUANTIZED_CASES

VALUES = np.random.default_rng(0).random((600, 40), np.float32)


def save_hdf5(path, chunks=(100, 16)):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", data=VALUES, chunks=chunks, compression="gzip")
    return path


@pytest.fixture
def read_sizes(monkeypatch):
    """The size of each read of a local file."""
    sizes = []
    read_runs = LocalReader.read_runs

    def count(self, offsets, run_bytes, buffer):
        sizes.append(len(buffer))
        read_runs(self, offsets, run_bytes, buffer)

    monkeypatch.setattr(LocalReader, "read_runs", count)
    return sizes


@pytest.mark.parametrize("chunks", [(100, 16), (1, 40), (1, 8), (600, 1)])
def test_loop_reads_each_chunk_about_once(tmp_path, read_sizes, chunks):
    path = save_hdf5(tmp_path / "m.h5", chunks)
    checkpoint = ckptool.open(path)
    read_sizes.clear()
    assert_same(np.stack([checkpoint["w"][row] for row in range(len(VALUES))]), VALUES)
    assert sum(read_sizes) < 2 * os.path.getsize(path)


@pytest.mark.parametrize("chunks", [(100, 16), (1, 8)])
def test_any_index_gives_the_same_values_again(tmp_path, chunks):
    tensor = ckptool.open(save_hdf5(tmp_path / "m.h5", chunks))["w"]
    for index in np.s_[7, -1, 99:102, (599, 39), 5:300:3, ::-7, ::250, (..., 17), (None, np.int64(3), slice(1, 20, 2))]:
        for _ in range(3):
            values = tensor[index]
            assert_same(values, np.asarray(VALUES[index]))
            values[...] = 0  # The array is the caller's own.


@pytest.mark.parametrize("name", ["m.h5", "m.safetensors"])
def test_loop_notices_a_replaced_file(tmp_path, name):
    write = save_hdf5 if name == "m.h5" else lambda path: save(path, {"w": VALUES})
    write(tmp_path / name)
    tensor = ckptool.open(tmp_path / name)["w"]
    assert_same(tensor[0], VALUES[0])
    write(tmp_path / f"new-{name}")
    os.replace(tmp_path / f"new-{name}", tmp_path / name)
    with pytest.raises(ckptool.ChangedError):
        tensor[1]


@pytest.mark.parametrize("case", QUANTIZED_CASES, ids=repr)
def test_rows_of_quantized_weights_are_those_of_the_library(case):
    checkpoint = ckptool.open(case.path)
    for name, values in case.arrays.items():
        if values.ndim > 1:
            case.assert_close(np.stack(list(checkpoint[name])), values)


def damage_chunk(path, row):
    with h5py.File(path) as file:
        chunk = file["w"].id.get_chunk_info_by_coord((row, 0))
    flip_bit(path, chunk.byte_offset + chunk.size // 2)


def test_damaged_chunk_costs_only_its_own_row(tmp_path):
    path = save_hdf5(tmp_path / "m.h5", (1, 40))
    damage_chunk(path, 5)
    tensor = ckptool.open(path)["w"]
    for row in range(5):
        assert_same(tensor[row], VALUES[row])
    with pytest.raises(ckptool.CorruptError):
        tensor[5]


def test_verifying_trusts_no_kept_values(tmp_path):
    path = save_hdf5(tmp_path / "m.h5")
    tensor = ckptool.open(path)["w"]
    assert_same(tensor[0], VALUES[0])
    status = os.stat(path)
    damage_chunk(path, 0)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(ckptool.CorruptError):
        tensor.read(1, verify=True)
