"""Sparse torch tensors, beyond what the contract suite asks of their fixture."""

import tracemalloc

import numpy as np
import pytest

import ckptool
from ckptool.formats.torch import sparse
from tests.support.cases import Case, assert_same, flip_bit
from tests.support.pickles import Call, save, tensor


def save_sparse(path, layout, *indices, values, shape):
    parts = [np.array(each, np.int64) for each in indices]
    layout = Call("torch.serialization._get_layout", f"torch.sparse_{layout}")
    return save(path, {"w": Call("torch._utils._rebuild_sparse_tensor", layout, (*parts, tensor(values), shape))}, 4)


@pytest.mark.parametrize("chunk_values", [1, 2, 5])
def test_chunks_of_any_size_give_the_dense_values(monkeypatch, tmp_path, chunk_values):
    monkeypatch.setattr(sparse, "CHUNK_VALUES", chunk_values)
    case = Case("torch-sparse").copy_to(tmp_path)
    checkpoint = ckptool.open(case.path)
    for name, values in case.arrays.items():
        for index in [(), np.s_[1:, ::-2], np.s_[::3, 1:3], np.s_[..., -1], ()] if values.ndim else [()]:
            assert_same(checkpoint[name].read(index), values[index])


@pytest.mark.parametrize(
    ("layout", "indices", "cause"),
    [
        ("coo", [[[0, 2], [0, 0]]], "index 2 on an axis of size 2"),
        ("coo", [[[0, 1], [-1, 0]]], "index -1 on an axis of size 3"),
        ("coo", [[[0], [0]]], "do not fit"),
        ("csr", [[0, 1, 2], [0, 3]], "index 3 on an axis of size 3"),
        ("csc", [[0, 1, 2, 2], [0, 2]], "index 2 on an axis of size 2"),
        ("csr", [[1, 1, 2], [0, 1]], "do not rise"),
        ("csr", [[0, 3, 2], [0, 1]], "do not rise"),
        ("csr", [[0, 1, 1], [0, 1]], "do not rise"),
        ("csr", [[0, 2], [0, 1]], "do not fit"),
    ],
)
def test_wrong_indices_are_damage(tmp_path, layout, indices, cause):
    path = save_sparse(tmp_path / "m.pt", layout, *indices, values=[1, 2], shape=(2, 3))
    with pytest.raises(ckptool.CorruptError, match=cause):
        ckptool.open(path)["w"][...]
    assert ckptool.verify(path)[0].status == "corrupt"


def test_a_flipped_bit_in_the_values_is_noticed(tmp_path):
    case = Case("torch-sparse").copy_to(tmp_path)
    dense = case.arrays["coo"]
    assert ckptool.verify(case.path, "coo")[0].status == "ok"
    flip_bit(case.path, (case.folder / "model.pt").read_bytes().index(dense[dense != 0].tobytes()))
    rows = ckptool.scan(case.path, "coo", run=ckptool.Run(block_bytes=64))
    assert "checksum" in rows[0].error
    assert "checksum" in ckptool.verify(case.path, "coo")[0].error


def test_a_huge_tensor_is_read_in_slices_only(tmp_path):
    path = save_sparse(tmp_path / "m.pt", "coo", [[5, 10**7], [2, 10**7 - 1]], values=[1, 2], shape=(10**8, 10**7))
    assert ckptool.open(path)["w"][10**7, -2:].tolist() == [0, 2]
    with pytest.raises(ckptool.UnsupportedError, match="as a dense tensor"):
        ckptool.open(path)["w"][...]


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_memory_and_later_reads_do_not_grow_with_the_stored_values(tmp_path, reads, layout):
    rows = np.arange(3_000_000)
    indices = [[rows, rows % 4]] if layout == "coo" else [np.arange(len(rows) + 1), rows % 4]
    path = save_sparse(tmp_path / "m.pt", layout, *indices, values=rows, shape=(len(rows), 4))
    weights = ckptool.open(path)["w"]
    tracemalloc.start()
    try:
        assert weights[-1].tolist() == [0, 0, 0, rows[-1]]
        assert tracemalloc.get_traced_memory()[1] < rows.nbytes / 2
    finally:
        tracemalloc.stop()
    reads.clear()
    assert weights[1001].tolist() == [0, 1001, 0, 0]
    assert sum(reads) < rows.nbytes / 8


def test_an_export_is_dense(tmp_path):
    case = Case("torch-sparse")
    ckptool.export(case.path, tmp_path / "out.safetensors")
    for name, exported in ckptool.open(tmp_path / "out.safetensors").items():
        assert_same(exported[...], case.arrays[name])


@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.parametrize(("last_column", "status"), [(10**12 - 1, "unchecked"), (10**12, "corrupt")])
def test_verify_costs_what_is_stored_and_checks_every_index(monkeypatch, tmp_path, layout, last_column, status):
    monkeypatch.setattr(sparse, "CHUNK_VALUES", 2)
    columns = [0, 5, 7, 9, last_column]
    indices = [[range(5), columns]] if layout == "coo" else [range(6), columns]
    path = save_sparse(tmp_path / "m.pt", layout, *indices, values=columns, shape=(5, 10**12))
    assert ckptool.verify(path)[0].status == status
