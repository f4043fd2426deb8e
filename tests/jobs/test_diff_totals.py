"""What moved and what did not: the totals of `diff` by module and layer."""

import numpy as np
import pytest

import ckptool
from ckptool.jobs.grouping import fold_names
from tests.support.files import save
from tests.support.jobs import command, json_lines
from tests.support.terminal import on_terminal


def make_pair(frozen_layers=2):
    rng = np.random.default_rng(0)
    shapes = {"attn.weight": (8, 8), "mlp.weight": (16, 8), "mlp.bias": (16,)}
    b = {f"layers.{n}.{name}": rng.normal(0, n + 1, shape) for n in range(4) for name, shape in shapes.items()}
    b["layers.3.mlp.bias"][:] = 0
    a = {name: b[name] + rng.normal(size=b[name].shape) * (int(name[7]) >= frozen_layers) for name in b}
    return a, b


def assert_totals(row, a, b, names):
    values_a, values_b = (np.concatenate([side[name] for name in names], axis=None) for side in (a, b))
    gap = values_a - values_b
    norm_a, norm_b, distance = map(np.linalg.norm, (values_a, values_b, gap))
    assert (row.tensors, row.count, row.changed) == (len(names), gap.size, np.count_nonzero(gap))
    assert (row.max_abs, row.l2_a, row.l2_b, row.l2_diff, row.rel_l2, row.cosine) == pytest.approx(
        (abs(gap).max(), norm_a, norm_b, distance, distance / norm_b, values_a @ values_b / norm_a / norm_b), rel=1e-5
    )


@pytest.mark.parametrize("options", [{"depth": 1}, {"depth": 2}, {"fold": True}, {"depth": 3, "fold": True}])
def test_the_groups_are_those_of_ls_with_the_figures_of_their_concatenated_values(options):
    a, b = make_pair()
    report = ckptool.diff(a, b, **options)
    assert [row.name for row in report] == [row.name for row in ckptool.ls(b, **options)]
    assert report.verdict == "Different: 6 changed, 6 same"
    for row in report:
        assert_totals(row, a, b, [each.name for each in ckptool.ls(b, row.name.replace("{0..3}", "*") + "*")])


def test_a_group_names_its_members_that_stayed_the_same():
    [row] = ckptool.diff(*make_pair(), depth=2, fold=True)
    assert (row.tensors, row.changed_tensors, row.unchanged) == (12, 6, ["layers.0", "layers.1"])


def test_what_was_not_compared_is_counted_apart_and_a_nan_is_not_lost():
    a, b = make_pair()
    a["layers.0.attn.weight"][0, 0] = np.nan
    a["layers.0.extra"] = a["layers.1.extra"] = np.ones(3)
    rows = {row.status: row for row in ckptool.diff(a, b, depth=1)}
    assert (rows["only_a"].tensors, rows["changed"].tensors) == (2, 12)
    assert (rows["changed"].rel_l2, rows["changed"].cosine) == (np.inf, None)
    assert [row.tensors for row in ckptool.diff(a, b, depth=1, keys=True, sort="tensors")] == [12, 2]


def test_an_expert_of_a_stack_that_stayed_the_same_is_named():
    b = np.random.default_rng(0).normal(size=(4, 3, 5))
    a = b + 1
    a[2] = b[2]
    a[0, :2] = b[0, :2]
    [row] = ckptool.diff({"mlp.experts.down_proj": a}, {"mlp.experts.down_proj": b})
    assert row.unchanged == ["mlp.experts.down_proj[2]"]


def test_folded_names_stand_for_no_other_tensors():
    assert fold_names(["0.e.2", "0.e.3", "1.e.5"]) == ["0.e.{2..3}", "1.e.5"]
    assert fold_names(["0.e.2", "1.e.2"]) == ["{0..1}.e.2"]


@pytest.fixture
def paths(tmp_path):
    return [save(tmp_path / name, tensors) for name, tensors in zip("ab", make_pair(), strict=True)]


def test_all_names_what_was_frozen(paths):
    assert "same: " not in on_terminal("diff", *paths, "--fold", code=1)
    assert "same: layers.{0..1}.attn.weight" in on_terminal("diff", *paths, "--fold", "--all", code=1)
    lines = on_terminal("diff", *paths, "--depth", 2, "--all", code=1).splitlines()
    assert [line.split() for line in lines[1:3]] == [["layers.0", "3", "same"], ["layers.1", "3", "same"]]


def test_a_pipe_gets_the_counts_of_a_group_after_the_usual_columns(paths):
    plain = command("diff", *paths, code=1).stdout.decode().splitlines()[0].split("\t")
    [line] = command("diff", *paths, "--depth", 1, code=1).stdout.decode().splitlines()
    assert line.split("\t")[len(plain) :] == ["12", "6"]
    [row] = json_lines(command("diff", *paths, "--depth", 1, "--json", code=1).stdout)
    assert (row["name"], row["tensors"], row["changed_tensors"]) == ("layers", 12, 6)


@pytest.mark.parametrize(
    "options", ["--sort rel_l2", "--sort max_abs", "--sort changed --fold", "--sort l2_b --depth 2"]
)
def test_the_summary_names_the_top_row(paths, options):
    _, top, *_, most, _ = on_terminal("diff", *paths, *options.split(), code=1, columns=160).splitlines()
    assert most.split(": ")[1] == top.split()[0]


def test_a_buffer_that_needs_no_partner_does_not_hide_a_missing_weight_of_its_module():
    _, b = make_pair()
    a = b | {"layers.0.inv_freq": np.arange(3.0), "layers.0.gate.weight": np.arange(5.0)}
    rows = ckptool.diff(a, b, match=True, depth=1)
    assert {(row.excused, row.tensors) for row in rows if row.status == "only_a"} == {("buffer", 1), (None, 1)}
