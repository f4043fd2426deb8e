"""What every format must do, on the fixtures that its real writer made."""

import io
import json
import math
import os
import random
from pathlib import Path

import numpy as np
import pytest

import ckptool
from ckptool.formats.registry import iter_formats
from ckptool.text import to_json
from tests.support.cases import CASES, assert_same, cut, flip_bit
from tests.support.jobs import in_steps, read_bytes

every_case = pytest.mark.parametrize("case", CASES, ids=repr)
LARGE = [case for case in CASES if case.facts["large"]]
large_cases = pytest.mark.parametrize("case", LARGE, ids=repr)


def random_index(shape, rng):
    def item(size):
        if size and rng.random() < 0.25:
            return rng.randrange(-size, size)
        bounds = [rng.choice([None, rng.randint(-size - 1, size + 1)]) for _ in range(2)]
        return slice(*bounds, rng.choice([None, 1, 2, 5, -1, -3]))

    return tuple(item(size) for size in shape[: rng.randint(0, len(shape))])


def largest_file(case):
    files = [Path(file) for file in ckptool.open(case.path).files if Path(file).is_file()]
    return max(files, key=lambda file: file.stat().st_size)


def test_every_format_has_a_case_on_which_reads_are_counted():
    assert {case.format for case in LARGE} == {format.name for format in iter_formats()}


@every_case
def test_every_name_for_it_lists_the_same_tensors(case):
    for path in case.paths:
        checkpoint = ckptool.open(path, dequantize=False)
        assert checkpoint.format == case.format
        assert {name: (tensor.dtype, tensor.shape) for name, tensor in checkpoint.items()} == case.listing
        assert checkpoint.problems == []


@every_case
def test_values_and_slices_are_those_of_the_source(case):
    checkpoint, rng = ckptool.open(case.path, dequantize=False), random.Random(0)
    for name, values in case.arrays.items():
        assert_same(np.asarray(checkpoint[name]), values)
        for index in (random_index(values.shape, rng) for _ in range(8)):
            assert_same(checkpoint[name].read(index, verify=rng.random() < 0.3), values[(*index, ...)])


@every_case
def test_values_that_cannot_be_decoded_are_refused_by_name(case):
    for name in case.listing.keys() - case.arrays.keys():
        with pytest.raises(ckptool.UnsupportedError) as caught:
            ckptool.open(case.path)[name][...]
        assert caught.value.tensor == name


@every_case
def test_info_is_strict_json_with_the_right_totals(case):
    info = json.loads(to_json(ckptool.info(case.path, dequantize=False)))
    assert info["tensors"] == len(case.listing)
    assert info["elements"] == sum(math.prod(shape) for _, shape in case.listing.values())
    assert all(map(os.path.exists, info["files"]))


@every_case
def test_blocks_of_any_size_join_to_the_source(case):
    for block_bytes in (4096, 100 if not case.facts["large"] else 10_000):
        run = ckptool.Run(threads=2, block_bytes=block_bytes)
        expected = b"".join(values.tobytes() for values in case.numbers.values())
        assert read_bytes(case.path, list(case.numbers), dequantize=False, run=run) == expected


@every_case
def test_scan_agrees_with_numpy(case):
    run = ckptool.Run(block_bytes=10_000 if case.facts["large"] else 100)
    rows = {row.name: row for row in ckptool.scan(case.path, dequantize=False, run=run)}
    assert rows.keys() == case.listing.keys()
    assert [row.error for row in rows.values()] == [None] * len(rows)
    for name, values in case.numbers.items():
        with np.errstate(all="ignore"):
            wide = values.astype(np.clongdouble if values.dtype.kind == "c" else np.float64)
        finite = wide[np.isfinite(wide)]
        assert (rows[name].count, rows[name].zeros) == (values.size, np.count_nonzero(wide == 0))
        assert rows[name].nan + rows[name].inf == values.size - finite.size
        if finite.size and values.dtype.kind != "c":
            assert (float(rows[name].min), float(rows[name].max)) == (finite.min(), finite.max())
            scale = np.abs(finite).max() or 1.0
            mean, std = (finite / scale).mean() * scale, (finite / scale).std() * scale
            assert (rows[name].mean, rows[name].std) == pytest.approx((mean, std), abs=1e-5 * std, rel=1e-12)


@large_cases
def test_read_and_scan_resume_inside_a_tensor(case, tmp_path):
    name, output, state = case.facts["large"], io.BytesIO(), tmp_path / "state"
    size = case.arrays[name].nbytes // 5

    def read(run):
        ckptool.read(case.path, name, output, format="raw", run=run)

    assert in_steps(read, state, block_bytes=size)[1] > 1
    assert output.getvalue() == case.arrays[name].tobytes()
    rows, runs = in_steps(lambda run: ckptool.scan(case.path, name, run=run), state, block_bytes=size)
    assert runs > 1
    assert rows == ckptool.scan(case.path, name, run=ckptool.Run(block_bytes=size))


@large_cases
def test_listing_and_a_small_slice_read_few_bytes(case, reads, as_if_large):
    name = case.facts["large"]
    tensor = ckptool.open(case.path)[name]
    ckptool.ls(case.path)
    assert sum(reads) < tensor.nbytes / 4
    reads.clear()
    assert_same(tensor[100:104], case.arrays[name][100:104])
    assert sum(reads) < tensor.nbytes / 8


@large_cases
def test_a_file_cut_in_half_is_refused(case, tmp_path):
    case = case.copy_to(tmp_path)
    file = largest_file(case)
    cut(file, file.stat().st_size // 2)
    with pytest.raises((ckptool.CorruptError, ckptool.MissingError)):
        ckptool.open(case.path)[case.facts["large"]][...]


@pytest.mark.parametrize("case", [case for case in LARGE if case.facts["checksummed"]], ids=repr)
def test_a_flipped_bit_fails_its_tensor_across_blocks_and_runs(case, tmp_path):
    case, name = case.copy_to(tmp_path), case.facts["large"]
    file = largest_file(case)
    flip_bit(file, file.stat().st_size // 2)
    size = case.arrays[name].nbytes // 5
    with pytest.raises(ckptool.CorruptError) as caught:
        in_steps(lambda run: read_bytes(case.path, name, run=run), tmp_path / "state", block_bytes=size)
    assert caught.value.tensor == name
    assert [row.name for row in ckptool.scan(case.path, run=ckptool.Run(block_bytes=size)) if row.error] == [name]
