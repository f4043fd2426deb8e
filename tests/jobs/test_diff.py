import os
import shlex
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptool
from ckptool.kernels import comparison
from ckptool.tensors.selection import parse_index
from tests.support.cases import CASES, Case, flip_bit
from tests.support.files import save
from tests.support.jobs import command, in_steps, json_lines
from tests.support.strategies import sharded_tensors, stored
from tests.support.tensorflow_files import save_v2
from tests.support.terminal import on_terminal

NORMAL = np.random.default_rng(0).standard_normal((300, 1000))
W = NORMAL[:3, :4].astype(np.float32)


def diff_of(tmp_path, a, b, **options):
    [row] = ckptool.diff(save(tmp_path / "a", {"w": a}), save(tmp_path / "b", {"w": b}), **options)
    return row


def assert_as_in_float64(row, a, b, atol=0.0, rtol=0.0):
    a, b = (np.asarray(x).astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (a, b))
    gaps = np.abs(a - b)
    changed = np.count_nonzero(gaps > atol + rtol * np.abs(b))
    assert (row.status, row.changed, row.max_abs) == ("changed" if changed else "same", changed, gaps.max(initial=0))
    norm_a, norm_b = np.linalg.norm(a.ravel()), np.linalg.norm(b.ravel())
    assert (row.l2_a, row.l2_b) == pytest.approx((norm_a, norm_b), rel=1e-5, abs=0)
    cosine = pytest.approx(np.vdot(a, b).real / norm_a / norm_b, abs=1e-5) if norm_a and norm_b else None
    assert row.cosine == cosine
    if gaps.any():
        assert row.where == np.unravel_index(gaps.argmax(), gaps.shape)
        scale = np.abs(b).max()
        assert row.rel_l2 == (
            pytest.approx(np.linalg.norm(gaps / scale) / np.linalg.norm(b / scale), 1e-5) if scale else np.inf
        )


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_every_fixture_equals_its_source_arrays(case, tmp_path):
    names = [n for n, v in case.numbers.items() if v.dtype.name in ("float32", "bfloat16", "int64") and n.isprintable()]
    copy = save(tmp_path / "copy", {name: case.arrays[name] for name in names})
    rows = ckptool.diff(case.path, copy, dequantize=False, run=ckptool.Run(block_bytes=10_000))
    found = {row.name: row.status for row in rows}
    assert found == dict.fromkeys(case.listing, "only_a") | dict.fromkeys(names, "same")


@settings(max_examples=80)
@given(sharded_tensors(["float32", "float16", "int64", "complex64"]), st.sampled_from([0, 0.03, 1]), st.booleans())
def test_any_sharding_and_any_stop_agree_with_float64(example, share, widen):
    values, boxes, _, storage = example
    rng = np.random.default_rng(values.size)
    other = np.asarray(values + (rng.random(values.shape) < share) * rng.integers(1, 9, values.shape)).astype(
        values.dtype
    )
    other = other.astype(np.float64) if widen and values.dtype.kind != "c" else other
    with stored(values, boxes, storage) as (path, folder):
        copy, size = save(folder / "other", {"w": other}), max(40, other.nbytes // 5)
        [row], _ = in_steps(lambda run: ckptool.diff(path, copy, run=run), folder / "state", block_bytes=size)
        assert [row] == ckptool.diff(path, copy, run=ckptool.Run(block_bytes=size, threads=1))
    assert_as_in_float64(row, values, other)


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
@pytest.mark.parametrize("tolerances", [{}, {"rtol": 0.002}, {"atol": 0.003}, {"rtol": 0.004}])
def test_float32_against_its_bfloat16_cast(tmp_path, scale, tolerances):
    a = (NORMAL * scale).astype(np.float32)
    b = a.astype(ml_dtypes.bfloat16)
    assert_as_in_float64(diff_of(tmp_path, a, b, **tolerances), a, b, **tolerances)


def test_the_relative_l2_counts_the_blocks_that_are_equal(tmp_path):
    a, b = NORMAL.copy(), NORMAL
    a[200, 7] += 1
    assert_as_in_float64(diff_of(tmp_path, a, b, run=ckptool.Run(block_bytes=100_000)), a, b)


def test_equal_blocks_are_not_compared_value_by_value(tmp_path, monkeypatch):
    monkeypatch.delattr(comparison, "_compare_all")
    assert diff_of(tmp_path, NORMAL, NORMAL).status == "same"


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.int64([2**62 + 1]), np.int64([2**62])),
        (np.int64([2**53 + 1]), np.float64([2**53])),
        (np.int64([2**62]), np.float32([2**62])),
        (np.int64([-1]), np.uint64([2**64 - 1])),
        (np.int64([2**63 - 1]), np.uint64([2**63 - 1])),
        (np.int64([-(2**63)]), np.int64([2**63 - 1])),
        (np.int64([-1]), np.float64([-1 + 2**-53])),
        (np.int32([2**24 + 1]), np.float32([2**24])),
        (np.float32([3e38]), np.float32([-3e38])),
        (np.float32([1e-45]), np.float16([0])),
        (np.float32([-0.0]), np.float32([0.0])),
        (np.array([True]), np.uint8([1])),
    ],
)
def test_values_are_compared_exactly_whatever_their_dtypes(tmp_path, a, b):
    gap = abs(Fraction(a.item()) - Fraction(b.item()))
    row = diff_of(tmp_path, a, b)
    assert (row.changed, row.max_abs) == (int(gap > 0), float(gap))


def test_nan_equals_nan_and_nothing_else(tmp_path):
    a = np.float32([np.nan, np.inf, 1, -np.nan])
    assert diff_of(tmp_path, a, a[[3, 1, 2, 0]].astype(np.float16)).status == "same"
    row = diff_of(tmp_path / "x", a, np.float32([np.nan, -np.inf, np.inf, 5]), rtol=10)
    assert (row.changed, row.max_abs, row.rel_l2, row.where) == (3, np.inf, np.inf, (1,))


def test_strings_are_compared_and_what_cannot_be_is_no_pass(tmp_path):
    a, b = (
        save_v2(tmp_path / name, {"s": np.array([b"x", last], object)}) for name, last in (("a", b"y"), ("b", b"y\0"))
    )
    [row] = ckptool.diff(a, b)
    assert (row.status, row.changed, row.where, row.max_abs) == ("changed", 1, (1,), None)
    objects = Case("tf2-objects").path
    assert [row.dtype_a for row in ckptool.diff(objects, objects) if row.status == "error"] == ["variant"]


def test_shapes_and_names_are_differences(tmp_path):
    a = save(tmp_path / "a", {"same": W, "shape": W, "x": W, "nan": W})
    b = save(tmp_path / "b", {"same": W.astype(np.float64), "shape": W.reshape(4, 3), "y": W, "nan": W * np.nan})
    rows = json_lines(command("diff", a, b, "--json", code=1).stdout)
    assert [(row["name"], row["status"], row["dtype_b"], row.get("max_abs")) for row in rows] == [
        ("nan", "changed", "float32", "Infinity"),
        ("same", "same", "float64", 0),
        ("shape", "shape", "float32", None),
        ("x", "only_a", None, None),
        ("y", "only_b", "float32", None),
    ]
    assert command("diff", a, b, "--select", "same[1:]").stdout.startswith(b"same[1:]\tsame\t")
    assert [row.status for row in ckptool.diff(save(tmp_path / "c", {"c": W}), save(tmp_path / "d", {"d": W}))] == [
        "only_a",
        "only_b",
    ]


def test_damage_on_either_side_is_an_error_for_its_tensors_alone(tmp_path):
    whole, damaged = Case("tf2-run"), Case("tf2-run").copy_to(tmp_path)
    flip_bit(f"{damaged.path}.data-00000-of-00001", 9)
    for sides in ((whole.path, damaged.path), (damaged.path, whole.path)):
        rows = ckptool.diff(*sides, run=ckptool.Run(block_bytes=10_000))
        assert [(row.name, row.status) for row in rows if row.status != "same"] == [("embed", "error")]
    command("diff", whole.path, damaged.path, code=2)
    whole, damaged = Case("tf1-sharded"), Case("tf1-sharded").copy_to(tmp_path)
    os.unlink(damaged.folder / "model.ckpt-00001-of-00003")
    found = {row.name: row.status for row in ckptool.diff(whole.path, damaged.path)}
    assert (found["only0"], found["only1"], found[None]) == ("same", "error", "error")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rename": "[ab]=c"}, "collide"),
        ({"rename": "(=x"}, "bad regular expression"),
        ({"rename": r"a=\2"}, "bad regular expression"),
        ({"rename": "a"}, "REGEX=REPLACEMENT"),
        ({"rename": "a="}, "no name"),
        ({"select": "z*"}, "no tensor matches"),
        ({"exclude": "*"}, "leaves no tensor"),
        ({"atol": -1}, "at least 0"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(tmp_path, reads, options, words):
    checkpoint = ckptool.open(save(tmp_path / "m", {"a": W, "b": W}))
    reads.clear()
    with pytest.raises(ckptool.CkptoolError, match=words):
        ckptool.diff(checkpoint, checkpoint, **options)
    assert reads == []


@pytest.mark.parametrize(("old", "new"), [("module.", ""), ("", "_orig_mod."), ("state_dict.module.", "model.")])
def test_the_rename_that_is_suggested_lines_the_names_up(tmp_path, old, new):
    a, b = (
        save(tmp_path / n, {f"{prefix}layer.{i}": W + i for i in range(3)}) for n, prefix in (("a", old), ("b", new))
    )
    advice = command("diff", a, b, code=1).stderr.decode().splitlines()[-2]
    command("diff", a, b, *shlex.split(advice[advice.index("--rename") :]))


def test_no_rename_is_suggested_for_other_layers():
    report = ckptool.diff({"encoder.w": W}, {"decoder.w": W, "head.w": W + 1})
    assert (report.renames, [note for note in report.notes if "rename" in note]) == ([], [])


def test_a_terminal_hides_equal_tensors_draws_bars_and_ends_with_a_verdict(tmp_path):
    a = save(tmp_path / "a", {"equal": W, "little": W * np.float32(1 + 1e-6), "much": W * 2})
    b = save(tmp_path / "b", dict.fromkeys(["equal", "little", "much"], W))
    _, little, much, overall, worst, verdict = on_terminal("diff", a, b, code=1, columns=120).splitlines()
    assert (little.count("█"), much.count("█"), verdict) == (2, 8, "Different: 2 changed, 1 same")
    assert overall.startswith(f"Overall: distance {np.linalg.norm(W):.4g}, rel L2 0.58 ")
    assert worst == "Changed most: much: A is 2 times as large, cosine 1.0000"
    assert on_terminal("diff", a, a) == "Same: 3 tensors equal in every value\n"


def test_two_lone_arrays_are_paired_whatever_their_names(tmp_path):
    np.save(tmp_path / "before.npy", W)
    np.save(tmp_path / "after.npy", W + 1)
    assert [(row.name, row.changed) for row in ckptool.diff(tmp_path / "before.npy", tmp_path / "after.npy")] == [
        ("after", 12)
    ]


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_the_norms_of_equal_tensors_count_the_finite_values(tmp_path, dtype):
    values = NORMAL.astype(dtype)
    assert_as_in_float64(diff_of(tmp_path, values, values), values, values)
    values[5, 5:7] = [np.nan, np.inf]
    row = diff_of(tmp_path / "x", values, values)
    norm = np.linalg.norm(np.nan_to_num(values.astype(np.float64), posinf=0))
    assert (row.l2_a, row.l2_b, row.cosine) == pytest.approx((norm, norm, 1))


def test_a_tensor_that_grew_says_so_on_either_side(tmp_path):
    a = save(tmp_path / "a", {"grown": W * np.float32(2.6e6), "negated": -W})
    b = save(tmp_path / "b", {"grown": W, "negated": W})
    assert [(round(row.rel_l2, 3), round(row.cosine, 5)) for row in ckptool.diff(b, a)] == [(1, 1), (2, -1)]
    assert "most: grown: A is 2,600,000 times as large" in on_terminal("diff", a, b, code=1).splitlines()[-2]
    output = on_terminal("diff", b, a, code=1)
    assert "B is 2,600,000 times as large" in output
    assert "most: negated: rel L2 2" in output.splitlines()[-2]


@pytest.mark.parametrize("index", [None, "1, 7:900:3, ::-2", "..., 4", ":, :0"])
@pytest.mark.parametrize("block_bytes", [20_000, 4_000_000])
def test_transposed_tensors_are_compared_in_tiles_and_across_stops(tmp_path, index, block_bytes):
    a = NORMAL.reshape(2, 150, 1000).astype(np.float32).round()
    b = a.swapaxes(1, 2).copy()
    b[1, 100, 149] += 1
    b[1, 103, 1] += 1  # An earlier tile holds this one, but it comes later in B.
    np.savez(tmp_path / "a.npz", old=a, bias=W[0])
    path_b = save(tmp_path / "b", {"w": b, "bias": W[0]})
    options = {"index": index, "rename": "old=w", "transpose": "*"}
    [row], _ = in_steps(
        lambda run: ckptool.diff(tmp_path / "a.npz", path_b, "w", **options, run=run),
        tmp_path / "state",
        block_bytes=block_bytes,
    )
    taken = parse_index(index or "...")
    assert_as_in_float64(row, a.swapaxes(1, 2)[taken], b[taken])


def test_a_large_matrix_is_transposed_and_an_unused_glob_is_pointed_out(tmp_path, caplog):
    values = np.resize(NORMAL, (700, 601)).astype(ml_dtypes.bfloat16)
    assert diff_of(tmp_path, values, values.T.copy(), transpose=["w", "x*"]).status == "same"
    assert '"x*" matches no tensor' in caplog.text


def test_a_step_counter_does_not_drown_out_the_weights(tmp_path):
    a = save(tmp_path / "a", {"global_step": np.int64(100), "w": W, "v": W})
    b = save(tmp_path / "b", {"global_step": np.int64(90_000), "w": W + 1, "v": W})
    shown = on_terminal("diff", a, b, "--sort", "max_abs", "--top", 1, code=1, columns=120)
    *_, omitted, overall, top, worst, _ = shown.splitlines()
    assert top.startswith("Changed most: global_step: ")
    assert omitted == "... and 1 more"
    assert overall.startswith(f"All weights: distance {W.size**0.5:.4g},")
    assert worst.startswith("Weight that changed most: w: ")
