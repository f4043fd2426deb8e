"""A read of any part of what a small checksum covers checks it."""

import io
import zipfile

import numpy as np
import pytest

import ckptool
from ckptool.tables.checksums import MAX_SMALL_BYTES
from tests.support import pickles
from tests.support.cases import assert_same, flip_bit
from tests.support.files import save
from tests.support.jobs import command
from tests.support.tensorflow_files import save_v2

VALUES = np.random.default_rng(0).random((64, 32), np.float32)


def save_torch(folder):
    return pickles.save(folder / "m.pt", {"w": pickles.tensor(VALUES)})


def save_view(folder):
    return pickles.save(folder / "m.pt", {"w": pickles.tensor(pickles.Stored(VALUES.ravel()), (8, 32))})


def save_npz(folder):
    np.savez(folder / "m.npz", w=VALUES)
    return folder / "m.npz"


def save_tensorflow(folder):
    return f"{save_v2(folder / 'm', {'w': VALUES})}.data-00000-of-00001"


def save_zipped(folder):
    with zipfile.ZipFile(folder / "m.zip", "w") as archive:
        archive.write(save(folder / "m.safetensors", {"w": VALUES, "b": VALUES[0] + 1}), "m.safetensors")
    return folder / "m.zip"


def damage_second_row(path):
    with open(path, "rb") as file:
        flip_bit(path, file.read().index(VALUES[1].tobytes()))


writers = pytest.mark.parametrize("write", [save_torch, save_view, save_npz, save_tensorflow, save_zipped])


@writers
def test_a_slice_is_refused_in_python_and_in_every_job(tmp_path, write):
    path = write(tmp_path)
    assert_same(ckptool.open(path)["w"][1], VALUES[1])
    damage_second_row(path)
    ckptool.ReaderCache.shared().clear()
    for read in (
        lambda: ckptool.open(path)["w"][1],
        lambda: ckptool.open(path)["w"][::-1, 0],
        lambda: ckptool.open(path)["w"].read(),
        lambda: ckptool.read(path, "w[1]", output=io.BytesIO(), format="raw"),
        lambda: ckptool.show(path, "w[:4]"),
    ):
        with pytest.raises(ckptool.CorruptError, match="checksum"):
            read()
    for report in (ckptool.scan(path, "w[1]"), ckptool.diff(path, path, "w[1]")):
        assert any("checksum" in (row.error or "") for row in report)
    assert b"checksum" in command("read", path, "w[1]", code=2).stderr


@writers
def test_a_loop_over_rows_checks_once(tmp_path, write, reads):
    checkpoint = ckptool.open(write(tmp_path))
    reads.clear()
    for row in range(8):
        assert_same(checkpoint["w"][row], VALUES[row])
    assert sum(reads) < 2 * VALUES.nbytes


def test_a_slice_of_a_large_tensor_reads_only_its_own_bytes(tmp_path, reads):
    values = np.arange(MAX_SMALL_BYTES // 4 + 64, dtype=np.float32).reshape(-1, 64)
    checkpoint = ckptool.open(pickles.save(tmp_path / "m.pt", {"w": pickles.tensor(values)}))
    reads.clear()
    assert_same(checkpoint["w"][7], values[7])
    assert sum(reads) < 1024
