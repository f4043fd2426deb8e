"""`scan --rows` names the rows that stand out, as a plain loop over the source array does."""

import csv
import io
import json
import math
import tracemalloc
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

import ckptool
from tests.support.files import save
from tests.support.jobs import command, in_steps, json_lines
from tests.support.quantized import QUANTIZED_CASES
from tests.support.strategies import index_text, selected, sharded_tensors, stored
from tests.support.terminal import on_terminal


def expand(ranges):
    ranges = ranges or []
    assert all(earlier[1] < later[0] for earlier, later in pairwise(ranges))
    return [index for start, stop in ranges for index in range(start, stop)]


def assert_agrees(found, values):
    if values.ndim == 0 or values.size == 0:
        assert found is None
        return
    matrix = values.reshape(len(values), -1).astype(np.complex128)
    assert expand(found.zero) == np.flatnonzero((matrix == 0).all(axis=1)).tolist()
    assert expand(found.nonfinite) == np.flatnonzero(~np.isfinite(matrix).all(axis=1)).tolist()
    finite_rows = [row[np.isfinite(row)] for row in matrix]
    norms = {index: math.hypot(*row.real, *row.imag) for index, row in enumerate(finite_rows) if row.size}
    for ranked, expected in ((found.smallest, sorted(norms.values())), (found.largest, sorted(norms.values())[::-1])):
        assert [l2 for _, l2 in ranked] == pytest.approx(expected[:5], rel=1e-12, abs=0)
        assert [norms[index] for index in dict(ranked)] == pytest.approx(expected[:5], rel=1e-12, abs=0)


def make_embedding(dtype=np.float32):
    values = np.random.default_rng(0).standard_normal((60, 24))
    values[[0, 30]] = -0.0
    values[50:] = 0
    return values.astype(dtype)


@settings(max_examples=150)
@given(sharded_tensors(["float32", "float16"]))
def test_any_selection_of_any_sharding_agrees_with_numpy(example):
    values, boxes, index, storage = example
    values = np.where(values % 11 == 5, np.nan, np.where(values % 17 < 9, 0, values)).astype(values.dtype)
    with stored(values, boxes, storage) as (path, _):
        [row] = ckptool.scan(path, f"w[{index_text(index)}]", rows=True, run=ckptool.Run(block_bytes=24))
    assert_agrees(row.rows, selected(values, index))


@pytest.mark.parametrize("block_bytes", [40, 1000, 2**22])
def test_every_kind_of_number_at_the_ends_of_its_range(tmp_path, block_bytes):
    dtypes = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float16, np.float32, np.float64, np.complex64]
    tensors = {np.dtype(dtype).name: make_embedding(dtype) for dtype in dtypes}
    for values in tensors.values():
        limits = ml_dtypes.finfo(values.dtype)
        values[51, 23] = limits.smallest_subnormal
        values[3, 0] = limits.max
        values[7] = np.nan
        values[53, 1] = np.nan
    tensors |= {"int8": np.int8([[-128, 0], [0, 0]]), "int64": np.int64([-(2**63), 0, 3]), "bool": np.eye(7, 3) > 0}
    for row in ckptool.scan(save(tmp_path / "m", tensors), rows=True, run=ckptool.Run(block_bytes=block_bytes)):
        assert_agrees(row.rows, tensors[row.name])


def test_long_rows_and_ties(tmp_path):
    values = np.ones((7, 140_000), np.float16)
    values[2] = 0
    [row] = ckptool.scan(save(tmp_path / "m", {"w": values}), rows=True)
    assert_agrees(row.rows, values)
    assert [index for index, _ in row.rows.smallest] == [2, 0, 1, 3, 4]
    assert [index for index, _ in row.rows.largest] == [0, 1, 3, 4, 5]


def test_dequantized_weights_have_the_rows_of_their_values():
    for case in QUANTIZED_CASES[:4]:
        checkpoint = ckptool.open(case.path, dequantize=True)
        for row in ckptool.scan(case.path, rows=True, dequantize=True, run=ckptool.Run(block_bytes=4000)):
            assert_agrees(row.rows, checkpoint[row.name].read())


@pytest.mark.parametrize("histogram", [False, True])
def test_a_job_that_stops_inside_rows_gives_the_same_report(tmp_path, histogram):
    path = save(tmp_path / "m", {"w": make_embedding()[46:53], "huge": np.full((2, 9), 1e308), "step": np.int64(3)})

    def job(run):
        return ckptool.scan(path, rows=True, histogram=histogram, run=run)

    resumed, runs = in_steps(job, tmp_path / "state", block_bytes=56)
    assert runs > 10
    assert resumed == job(ckptool.Run(block_bytes=56))
    with pytest.raises(ckptool.StoppedError):
        job(ckptool.Run(tmp_path / "state", max_bytes=1))
    with pytest.raises(ckptool.StateError, match="rows"):
        ckptool.scan(path, histogram=histogram, run=ckptool.Run(tmp_path / "state"))


def test_memory_does_not_grow_with_the_rows_of_a_transposed_tensor(tmp_path):
    np.save(tmp_path / "w.npy", np.ones((2, 1_000_000), np.float32).T)
    ckptool.scan(tmp_path / "w.npy", index="0", rows=True)
    tracemalloc.start()
    ckptool.scan(tmp_path / "w.npy", rows=True, run=ckptool.Run(block_bytes=65536, threads=1))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 3_000_000


@pytest.mark.parametrize("block_bytes", [50, 200, 2**22])
def test_tokens_that_were_set_to_the_mean_are_found(tmp_path, block_bytes):
    values = make_embedding()
    values[43:50] = values.mean(axis=0) + 1e-7 * values[43:50]
    path = save(tmp_path / "m", {"added": values, "normalized": np.ones((9, 3)), "plain": make_embedding()})
    report = ckptool.scan(path, rows=True, run=ckptool.Run(block_bytes=block_bytes))
    assert [row.rows.equal_tail for row in report] == [(43, 50), None, None]


def test_each_output_of_the_command(tmp_path):
    tensors = {f"layers.{layer}.weight": np.ones((99, 2)) for layer in range(5)} | {"huge": np.full((1, 9), 1e308)}
    path = save(tmp_path / "m", tensors | {"model.embed_tokens.weight": make_embedding()})
    verdict = "Likely never trained: 12 tokens (0, 30, 50-59)."
    assert verdict in on_terminal("scan", path, "--rows", "--top", "1", columns=80).splitlines()
    piped = command("scan", path, "--rows")
    assert piped.stdout == command("scan", path).stdout
    [note] = ckptool.scan(path, rows=True).notes
    assert note == f'"model.embed_tokens.weight": {verdict}'
    assert piped.stderr.decode().count(f"note: {note}\n") == 1
    objects = json_lines(command("scan", path, "--rows", "--json").stdout)
    assert objects[0]["rows"]["largest"] == [[0, "Infinity"]]
    assert objects[-1]["rows"]["zero"] == [[0, 1], [30, 31], [50, 60]]
    lines = csv.DictReader(io.StringIO(command("scan", path, "--rows", "--csv").stdout.decode()))
    assert [json.loads(line["rows"]) for line in lines] == [each["rows"] for each in objects]
