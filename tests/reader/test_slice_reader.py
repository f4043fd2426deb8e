import os
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings

import ckptool
from tests.support.cases import Case, assert_same, flip_bit
from tests.support.files import save
from tests.support.jobs import read_bytes
from tests.support.strategies import selected, sharded_tensors, stored
from tests.support.tensorflow_files import save_v1, save_v2

MATRIX = np.arange(48, dtype=np.float32).reshape(8, 6)


def rows(start, stop):
    return (slice(start, stop), slice(0, 6))


def v1_shards(folder, *contents):
    for number, (arrays, boxes) in enumerate(contents):
        save_v1(folder / f"m-{number:05}-of-{len(contents):05}", arrays, boxes)
    return str(folder / f"m-?????-of-{len(contents):05}")


def counting(format):
    def open_function(path):
        open_function.opened.append(os.path.basename(path))
        return ckptool.open_function_for(format)(path)

    open_function.opened = []
    return open_function


@settings(max_examples=400)
@given(sharded_tensors())
def test_any_selection_of_any_sharding_agrees_with_numpy(example):
    values, boxes, index, storage = example
    with stored(values, boxes, storage) as (path, _):
        assert_same(ckptool.open(path)["w"][index], selected(values, index))


@pytest.mark.parametrize("index", [8, (0, -7), (0, 0, 0), (..., ...), slice(None, None, 0), [1, 2], True, 1.5, "a"])
def test_what_is_no_basic_index_of_the_tensor_is_refused(tmp_path, index):
    with pytest.raises(ckptool.SelectionError, match='tensor "w"'):
        ckptool.open(save(tmp_path / "m", {"w": MATRIX}))["w"][index]


def test_it_is_a_read_only_mapping_in_natural_order(tmp_path):
    checkpoint = ckptool.open(save(tmp_path / "m", {"l.10": MATRIX, "l.2": MATRIX, "a": MATRIX}))
    assert list(checkpoint) == ["a", "l.2", "l.10"]
    assert ("a" in checkpoint, "b" in checkpoint, checkpoint.get("b")) == (True, False, None)
    assert (len(checkpoint["a"]), checkpoint["a"].dtype, checkpoint["a"].nbytes) == (8, np.dtype("float32"), 192)
    with pytest.raises(KeyError, match=r'Closest: "l\.10"'):
        checkpoint["l.100"]
    with pytest.raises(TypeError):
        checkpoint["a"] = MATRIX


def test_a_preferred_shard_is_opened_first_and_the_rest_only_when_needed(tmp_path):
    pattern = v1_shards(tmp_path, *(({"w": MATRIX}, {"w": [box]}) for box in (rows(0, 2), rows(2, 5), rows(5, 8))))
    opener = counting("tf1")
    tensor = ckptool.open(pattern, open_function=opener, preferred_shard=2)["w"]
    assert_same(tensor[5:], MATRIX[5:])
    assert opener.opened == ["m-00002-of-00003"]
    assert_same(tensor[4:], MATRIX[4:])
    assert opener.opened == ["m-00002-of-00003", "m-00000-of-00003", "m-00001-of-00003"]


@pytest.mark.parametrize("preferred", [None, -1, 0, 1, 2, 99])
def test_the_preferred_shard_is_only_a_hint(preferred):
    case = Case("tf1-sharded")
    checkpoint = ckptool.open(case.path, preferred_shard=preferred)
    for name, values in case.arrays.items():
        assert_same(checkpoint[name][...], values)
    assert ckptool.open(case.path, preferred_shard=1) is checkpoint


@pytest.mark.parametrize("second", [rows(3, 8), rows(0, 4)])
def test_overlapping_pieces_are_refused(tmp_path, second):
    first = ({"w": MATRIX, "fine": MATRIX}, {"w": [rows(0, 4)]})
    checkpoint = ckptool.open(v1_shards(tmp_path, first, ({"w": MATRIX}, {"w": [second]})))
    with pytest.raises(ckptool.CorruptError, match="overlap"):
        checkpoint["w"][0]
    assert_same(checkpoint["fine"][...], MATRIX)


@pytest.mark.parametrize("other", [MATRIX.astype(np.float64), np.zeros((9, 6), np.float32)])
def test_shards_that_disagree_on_dtype_or_shape_are_refused(tmp_path, other):
    pattern = v1_shards(tmp_path, ({"w": MATRIX}, {"w": [rows(0, 4)]}), ({"w": other}, {"w": [rows(4, 8)]}))
    with pytest.raises(ckptool.CorruptError, match="disagree"):
        ckptool.open(pattern)["w"][0]


def test_only_a_selection_that_touches_a_gap_is_refused(tmp_path):
    checkpoint = ckptool.open(save_v2(tmp_path / "m", {"w": MATRIX}, {"w": [rows(0, 3), rows(4, 8)]}))
    assert_same(checkpoint["w"][::2], MATRIX[::2])
    with pytest.raises(ckptool.MissingError, match="gap"):
        checkpoint["w"][1::2]
    assert [problem.tensor for problem in checkpoint.problems] == ["w"]


def test_ten_thousand_pieces_are_joined(tmp_path):
    values = np.arange(10_000, dtype=np.int32).reshape(100, 100)
    boxes = [(slice(i, i + 1), slice(j, j + 1)) for i in range(100) for j in range(100)]
    assert_same(ckptool.open(save_v2(tmp_path / "m", {"w": values}, {"w": boxes}))["w"][::-1], values[::-1])


@pytest.mark.parametrize(
    ("name", "lost"), [("tf1-sharded", "model.ckpt-00001-of-00003"), ("tf2-sharded", "model.data-00001-of-00003")]
)
def test_a_missing_shard_costs_only_the_tensors_in_it(tmp_path, name, lost):
    case = Case(name).copy_to(tmp_path)
    gone = {name for name, t in ckptool.open(case.path).items() if any(p.file.endswith(lost) for p in t.entry.pieces)}
    (case.folder / lost).unlink()
    checkpoint = ckptool.open(case.path)
    assert 0 < len(gone) < len(case.arrays)
    for tensor in gone:
        with pytest.raises(ckptool.MissingError, match=lost):
            checkpoint[tensor][...]
    for tensor in case.arrays.keys() - gone:
        assert_same(checkpoint[tensor][...], case.arrays[tensor])


def test_a_checksum_is_checked_by_a_whole_read_or_on_request(tmp_path, as_if_large):
    prefix = save_v2(tmp_path / "m", {"w": MATRIX}, {"w": [rows(0, 4), rows(4, 8)]})
    flip_bit(f"{prefix}.data-00000-of-00001", 0)
    tensor = ckptool.open(prefix)["w"]
    assert_same(tensor[1:], MATRIX[1:])
    assert_same(tensor.read(5, verify=True), MATRIX[5])
    for read in (lambda: tensor[:4], lambda: tensor[::-1, ::-1], lambda: tensor.read(1, verify=True)):
        with pytest.raises(ckptool.CorruptError, match="checksum"):
            read()


@pytest.mark.parametrize("index", ["", "::-1", "..., ::-1"])
def test_checking_a_checksum_across_blocks_reads_nothing_twice(tmp_path, reads, index):
    values = np.arange(4096, dtype=np.float32).reshape(256, 16)
    columns = [(slice(0, 256), slice(0, 5)), (slice(0, 256), slice(5, 16))]
    checkpoint = ckptool.open(save_v2(tmp_path / "m", {"w": values}, {"w": columns}))
    reads.clear()
    read_bytes(checkpoint, f"w[{index}]", run=ckptool.Run(block_bytes=1000))
    assert sum(reads) == values.nbytes


def test_scattered_selections_take_neither_a_read_for_each_value_nor_the_whole_tensor(tmp_path, reads):
    values = np.random.default_rng(0).random((64, 3, 8192), np.float32)
    tensor = ckptool.open(save(tmp_path / "m", {"w": values}))["w"]
    for index, max_reads, max_bytes in [(np.s_[:, 1, 5:9], 64, 1024), (np.s_[..., ::2], 8, values.nbytes)]:
        reads.clear()
        assert_same(tensor[index], values[index])
        assert len(reads) <= max_reads
        assert sum(reads) <= max_bytes
        assert max(reads) <= 2**21


def test_shards_that_are_slow_to_open_are_opened_together(tmp_path):
    for number in range(1, 5):
        save(tmp_path / f"m-{number}-of-4", {f"w{number}": np.ones(1)})
    last_three = threading.Barrier(3, timeout=30)

    def open_slowly(path):
        time.sleep(0.3) if path.endswith("1-of-4") else last_three.wait()
        return ckptool.open_function_for("safetensors")(path)

    assert list(ckptool.open(tmp_path / "m-*", open_slowly)) == ["w1", "w2", "w3", "w4"]


def test_a_user_can_add_a_format(tmp_path):
    class Lines(ckptool.Piece):
        def read(self, region):
            return np.loadtxt(self.file, ndmin=2)[np.ix_(*region)]

    def open_text(path):
        start = (int(path[-5]), 0)
        return ckptool.Table("text", {"w": ckptool.Entry("float64", (8, 6), [Lines(path, start, (4, 6))])})

    for first in (0, 4):
        np.savetxt(tmp_path / f"rows{first}.txt", MATRIX[first : first + 4])
    checkpoint = ckptool.open(tmp_path / "rows*.txt", open_function=open_text)
    assert_same(checkpoint["w"][::-3, 1], MATRIX[::-3, 1].astype(np.float64))
    assert ckptool.scan(checkpoint)[0].max == 47
