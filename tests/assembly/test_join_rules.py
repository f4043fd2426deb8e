"""`join=` joins the files of ranks that do not record their axes."""

from pathlib import Path

import numpy as np
import pytest

import ckptool
from tests.support.cases import Case, assert_same
from tests.support.files import save
from tests.support.jobs import command, in_steps
from tests.support.ranks import RULES, WHOLE, save_split
from tests.support.servers import FileServer

META = "m/consolidated.{:02}.pth"
MEGATRON = "m/iter_0000005/mp_rank_{:02}/model_optim_rng.pt"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_whole(checkpoint):
    assert set(checkpoint) == WHOLE.keys()
    for name, values in WHOLE.items():
        assert_same(checkpoint[name].read(), values)
        assert_same(checkpoint[name][::-2], values[::-2])


@pytest.mark.parametrize(
    ("layout", "typed"),
    [
        (META, "m"),
        (META, "m/consolidated.*.pth"),
        (MEGATRON, "m"),
        (MEGATRON, "m/*/mp_rank_*/*.pt"),
        (MEGATRON, "m/*/mp_rank_*"),
        ("m/mp_rank_{:02}_model_states.pt", "m"),
        ("m/rank{}.pt", "m"),
        ("m/model{}-mp12.pt", "m/*.pt"),
        ("m/model{}-mp12.pt", "m"),
        ("m/part_{}.pt", "m/*.pt"),
    ],
)
def test_ranks_are_joined_in_numeric_order_with_uneven_and_empty_parts(layout, typed):
    save_split(layout, count=12)
    assert_whole(ckptool.open(typed, join=RULES))
    assert [row.name for row in ckptool.scan(typed, join=RULES)] == sorted(WHOLE)


def test_the_first_rule_that_matches_counts_and_an_idle_rule_warns(caplog):
    save_split(META)
    assert_whole(ckptool.open("m", join={"wo.weight": 1, "w*": 0, "wq.*": 1, "typo": 0}))
    warnings = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert len(warnings) == 2
    assert "an earlier rule" in warnings[0]
    assert '"typo" of `join=` matches no tensor' in warnings[1]


def test_a_tensor_without_a_rule_reads_only_where_the_ranks_are_equal():
    save_split(META, changes={2: {"norm.weight": np.array([1, np.nan, 4], np.float32)}})
    checkpoint = ckptool.open("m", join={"wq.*": 0})
    with pytest.raises(ckptool.CorruptError, match=r"copies differ.*consolidated.02.*`join=`"):
        checkpoint["norm.weight"][:2]
    with pytest.raises(ckptool.CorruptError, match=r"ranks disagree.*`join=`"):
        checkpoint["wo.weight"][0]
    assert b"--join" in command("read", "m", "norm.weight", "--join", "wq.*=0", code=2).stderr


def test_an_axis_that_does_not_fit_is_an_error():
    save_split(META)
    with pytest.raises(ckptool.UsageError, match=r'"norm.weight".*axis 1, but its shape is \[3\]'):
        ckptool.open("m", join={"norm.*": 1})
    with pytest.raises(ckptool.CorruptError, match="ranks disagree"):
        ckptool.open("m", join={"wq.*": 1})["wq.weight"].read()


def test_without_rules_the_files_stay_apart():
    save_split(META)
    with pytest.raises(ckptool.UsageError, match="`join=`"):
        ckptool.open("m")
    assert len({row.checkpoint for row in ckptool.scan("m/consolidated.*.pth")}) == 3


def test_a_checkpoint_without_ranks_takes_no_rules():
    save_split(META)
    for path in (META.format(0), Case("safetensors-sharded").path, Case("tf1-sharded").path):
        with pytest.raises(ckptool.UsageError, match="needs the files of several ranks"):
            ckptool.open(path, join=RULES)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_missing_rank_costs_the_tensors_that_are_split(rank):
    save_split(META)
    Path(META.format(rank)).unlink()
    checkpoint = ckptool.open("m", join=RULES)
    assert_same(checkpoint["norm.weight"].read(), WHOLE["norm.weight"])
    with pytest.raises(ckptool.MissingError, match=f"consolidated.0{rank}.pth.*rank {rank} is missing"):
        checkpoint["wq.weight"]


def test_ranks_of_different_steps_are_refused():
    save_split(MEGATRON, count=2, changes={0: {"iteration": 5}, 1: {"iteration": 6}})
    with pytest.raises(ckptool.CorruptError, match="different steps"):
        ckptool.open("m", join=RULES)


@pytest.mark.parametrize("layout", ["mp_rank_{{:02}}_00{}/model.pt", "tp_rank_{{:02}}_pp_rank_0{}.pt"])
@pytest.mark.parametrize("typed", ["m", "m/*"])
def test_the_stages_of_a_pipeline_are_refused(layout, typed):
    for stage in range(2):
        save_split("m/" + layout.format(stage))
    with pytest.raises(ckptool.CkptoolError, match="pipeline-parallel"):
        ckptool.open(typed, join=RULES)


def test_the_layers_of_a_deepspeed_pipeline_are_no_ranks():
    for layer in range(2):
        save_split(f"m/layer_0{layer}-model_{{:02}}-model_states.pt")
    with pytest.raises(ckptool.CkptoolError, match="pipeline-parallel"):
        ckptool.open("m/layer_*-model_00-model_states.pt", join=RULES)
    assert_whole(ckptool.open("m/layer_01-*", join=RULES))


def test_each_step_of_a_pattern_is_joined_on_its_own():
    for step in (1, 2):
        save_split(f"m/iter_{step}/mp_rank_{{:02}}/model.pt")
    for typed in ("m/iter_*", "m/*/*/model.pt"):
        assert [row.count for row in ckptool.scan(typed, "wq.weight", join=RULES)] == [44, 44]
        with pytest.raises(ckptool.UsageError, match="several checkpoints"):
            ckptool.open(typed, join=RULES)


def test_diff_joins_the_side_that_has_ranks():
    save_split(META)
    save("whole.safetensors", WHOLE)
    for sides in (("m", "whole.safetensors"), ("whole.safetensors", "m")):
        assert [row.status for row in ckptool.diff(*sides, join=RULES)] == ["same"] * 3
    with pytest.raises(ckptool.UsageError, match="neither checkpoint"):
        ckptool.diff("whole.safetensors", "whole.safetensors", join=RULES)


def test_an_export_resumes(tmp_path):
    save_split(META)

    def export(run):
        return ckptool.export("m", "out.safetensors", join=RULES, run=run)

    assert in_steps(export, tmp_path / "state", block_bytes=64)[1] > 3
    assert_whole(ckptool.open("out.safetensors"))


@pytest.mark.parametrize(
    ("layout", "typed"),
    [
        (META, "m"),
        (META, "m/consolidated.*.pth"),
        (MEGATRON, "m/iter_0000005"),
        (MEGATRON, "m/iter_0000005/mp_rank_*/model_optim_rng.pt"),
    ],
)
def test_ranks_are_found_on_a_server_without_listings(tmp_path, layout, typed):
    save_split(layout, count=10)
    with FileServer(tmp_path) as server:
        assert_whole(ckptool.open(f"{server.url}/{typed}", join=RULES))


@pytest.mark.parametrize("recorded", [{"mp_world_size": 3}, {"args": {"tensor_model_parallel_size": 3}}])
def test_the_last_rank_is_missed_where_the_files_record_their_number(recorded):
    save_split(MEGATRON, changes=dict.fromkeys(range(3), recorded))
    assert_whole(ckptool.open("m", join=RULES))
    Path(MEGATRON.format(2)).unlink()
    Path(MEGATRON.format(2)).parent.rmdir()
    with pytest.raises(ckptool.MissingError, match=r"files of 2 ranks, but .* is 3"):
        ckptool.open("m", join=RULES)
