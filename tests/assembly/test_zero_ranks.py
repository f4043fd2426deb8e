"""What is particular to DeepSpeed's ZeRO. The contract of the formats checks its values against `zero_to_fp32.py`."""

import shutil

import numpy as np
import pytest

import ckptool
from tests.support import pickles
from tests.support.cases import Case, assert_same, cut, flip_bit
from tests.support.files import save
from tests.support.servers import FileServer

OPTIMIZER = "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"
MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
STAGES = ["ranks-zero1", "ranks-zero2", "ranks-zero3"]


@pytest.fixture
def stage_3(tmp_path):
    return Case("ranks-zero3").copy_to(tmp_path)


def save_stage_2(folder, values, **model_items):
    """Save one parameter on two ranks, as DeepSpeed lays it out."""
    folder.mkdir(exist_ok=True)
    model = {"module": {}, "param_shapes": [{"w": values.shape}], "dp_world_size": 2} | model_items
    pickles.save(folder / "mp_rank_00_model_states.pt", model)
    for rank, part in enumerate(np.split(values.reshape(-1), 2)):
        state = {"zero_stage": 2, "partition_count": [2], "single_partition_of_fp32_groups": [pickles.tensor(part)]}
        pickles.save(folder / OPTIMIZER.format(rank), {"optimizer_state_dict": state})
    return folder


@pytest.mark.parametrize("name", STAGES)
def test_only_tied_weights_share_their_storage(name):
    rows = ckptool.ls(Case(name).path)
    assert {row.name: row.shares_with for row in rows if row.shares_with} == {"head.weight": "embed.weight"}


def test_listing_reads_no_values_and_a_slice_only_its_own(tmp_path, reads, as_if_large):
    values = np.arange(2**20, dtype=np.float32).reshape(-1, 64)
    checkpoint = ckptool.open(save_stage_2(tmp_path, values))
    assert len(ckptool.ls(checkpoint, pieces=True)[0].pieces) == 2
    assert sum(reads) < values.nbytes / 8
    reads.clear()
    assert_same(checkpoint["w"][8190:8194], values[8190:8194])
    assert sum(reads) < 4 * 64 * 4 + 1000  # The rest is the members' own headers.


@pytest.mark.parametrize(
    ("name", "rank"),
    [("ranks-zero1", 0), ("ranks-zero1", 2), ("ranks-zero2", 0), ("ranks-zero2", 1), ("ranks-zero3", 2)],
)
def test_a_missing_rank_is_named_and_costs_only_its_values(tmp_path, name, rank):
    case = Case(name).copy_to(tmp_path)
    [file] = case.folder.glob(f"global_step2/*rank_{rank}_*optim_states.pt")
    touched = {row.name for row in ckptool.ls(case.path, pieces=True) if str(file) in {p.file for p in row.pieces}}
    file.unlink()
    checkpoint = ckptool.open(case.path)
    assert touched and case.arrays.keys() - touched
    for tensor, values in case.arrays.items():
        if tensor in touched:
            with pytest.raises(ckptool.MissingError, match=f"{file.name}.*rank {rank} is missing"):
                checkpoint[tensor].read()
        else:
            assert_same(checkpoint[tensor].read(), values)


def test_without_the_first_model_file_the_tied_names_and_frozen_weights_are_lost(stage_3):
    (stage_3.folder / "global_step2" / MODEL.format(0)).unlink()
    failed = {row.name for row in ckptool.verify(stage_3.path) if row.status == "missing" and row.name}
    assert failed == {"head.weight", "frozen.weight", "frozen.bias"}
    assert_same(ckptool.open(stage_3.path)["up.weight"].read(), stage_3.arrays["up.weight"])


def test_a_rank_that_is_cut_short_is_named(stage_3):
    cut(stage_3.folder / "global_step2" / OPTIMIZER.format(1), 300)
    with pytest.raises(ckptool.CorruptError, match=OPTIMIZER.format(1)):
        ckptool.open(stage_3.path)["up.weight"].read()


@pytest.mark.parametrize("file", [OPTIMIZER.format(1), MODEL.format(2)])
def test_ranks_of_different_steps_are_refused(stage_3, file):
    shutil.copy(stage_3.folder / "global_step1" / file, stage_3.folder / "global_step2")
    with pytest.raises(ckptool.CorruptError, match=f"different steps.*{file}"):
        ckptool.open(stage_3.path)


def test_a_rank_of_another_world_size_is_refused(tmp_path):
    case = Case("ranks-zero2").copy_to(tmp_path)
    shutil.copy(Case("ranks-zero3").folder / "global_step2" / OPTIMIZER.format(2), case.folder / "global_step2")
    with pytest.raises(ckptool.CorruptError, match=r"different world sizes: 2 in .* and 3 in"):
        ckptool.open(case.path)


def test_flat_buffers_of_another_model_are_refused(tmp_path):
    save_stage_2(tmp_path, np.zeros(16, np.float32), param_shapes=[{"w": (3, 3)}])
    with pytest.raises(ckptool.CorruptError, match=r"have 16 values where .* need 9"):
        ckptool.open(tmp_path)


def test_a_flipped_bit_in_a_flat_buffer_fails_verify_and_export(stage_3, tmp_path):
    file = stage_3.folder / "global_step2" / OPTIMIZER.format(1)
    flip_bit(file, file.read_bytes().index(stage_3.arrays["up.weight"][4].tobytes()))
    assert "up.weight" in {row.name for row in ckptool.verify(stage_3.path) if row.status == "corrupt"}
    with pytest.raises(ckptool.CorruptError, match="checksum"):
        ckptool.export(stage_3.path, tmp_path / "out.safetensors")
    assert not (tmp_path / "out.safetensors").exists()


def test_buffers_that_differ_between_ranks_get_a_note_and_pass_verify():
    case = Case("ranks-zero3")
    assert 'keeps its own "running_mean"' in " ".join(ckptool.open(case.path).notes)
    assert {row.status for row in ckptool.verify(case.path)} == {"ok"}


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ({"mp_world_size": 2}, "tensor parallelism"),
        ({"checkpoint_parallel_dimensions": {"pp_degree": 2}}, "pipeline parallelism"),
        ({"num_experts": [4]}, "expert parallelism"),
        ({"ds_config": {"zero_optimization": {"mics_shard_size": 2}}}, "MiCS"),
        ({"ds_config": {"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}}, "NVMe"),
    ],
)
def test_a_layout_that_the_files_record_and_that_is_not_joined_is_refused(tmp_path, items, words):
    with pytest.raises(ckptool.UnsupportedError, match=words):
        ckptool.open(save_stage_2(tmp_path, np.zeros(4, np.float32), **items))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("zero_pp_rank_0_mp_rank_01_optim_states.pt", "tensor-parallel"),
        ("layer_01-model_states.pt", "pipeline-parallel"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert-parallel"),
    ],
)
def test_a_layout_that_the_names_show_is_refused(tmp_path, name, words):
    pickles.save(save_stage_2(tmp_path, np.zeros(4, np.float32)) / name, {"w": pickles.tensor([1])})
    with pytest.raises(ckptool.UsageError, match=words):
        ckptool.open(tmp_path)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["mp_rank_01_model_states.pt", "bf16_zero_pp_rank_0_mp_rank_01_optim_states.pt"], "tensor-parallel"),
        (["layer_00-model_states.pt", "layer_01-model_states.pt"], "pipeline-parallel"),
    ],
)
def test_rules_do_not_lift_a_refusal(tmp_path, names, words):
    save_stage_2(tmp_path, np.zeros(4, np.float32))
    for name in names:
        pickles.save(tmp_path / name, {"w": pickles.tensor([1])})
    with pytest.raises(ckptool.UsageError, match=words):
        ckptool.open(tmp_path, join={"w": 0})


def test_a_save_without_its_frozen_weights_says_so(tmp_path):
    save_stage_2(tmp_path, np.zeros(4, np.float32), frozen_param_shapes=None)
    assert "exclude_frozen_parameters" in " ".join(ckptool.open(tmp_path).notes)
    for name in STAGES:
        assert not any("frozen" in note for note in ckptool.open(Case(name).path).notes)


def test_a_universal_checkpoint_is_refused(stage_3):
    for file in stage_3.folder.glob("global_step2/*optim_states.pt"):
        file.unlink()
    (stage_3.folder / "global_step2/zero").mkdir()
    with pytest.raises(ckptool.UnsupportedError, match="universal checkpoint"):
        ckptool.open(stage_3.path)


def test_tied_names_that_are_not_recorded_get_the_master_weights(tmp_path):
    values = np.arange(4, dtype=np.float32)
    rounded = pickles.Stored(values + 0.5)
    save_stage_2(tmp_path, values, module={"w": pickles.tensor(rounded), "tied": pickles.tensor(rounded)})
    assert_same(ckptool.open(tmp_path)["tied"].read(), values)


def test_a_trainers_folder_opens_the_ranks_unless_a_whole_model_is_beside_them(stage_3, tmp_path):
    folder = stage_3.folder.rename(tmp_path / "checkpoint-2")
    for name in ("rng_state_0.pth", "rng_state_1.pth", "scheduler.pt", "training_args.bin"):
        pickles.save(folder / name, {"state": pickles.tensor([1])})
    assert set(ckptool.open(tmp_path)) == set(ckptool.open(folder)) == stage_3.arrays.keys()
    save(folder / "model.safetensors", {"whole": np.zeros(1)})
    assert list(ckptool.open(tmp_path)) == list(ckptool.open(folder)) == ["whole"]


def test_the_side_files_of_a_trainer_are_found_above_the_ranks(stage_3):
    (stage_3.folder / "config.json").write_text('{"architectures": ["Toy"]}')
    (stage_3.folder / "trainer_state.json").write_text('{"global_step": 2, "epoch": 0.5}')
    info = ckptool.info(stage_3.path)
    assert (info.model.architecture, info.training.step, info.training.epoch) == ("Toy", 2, 0.5)


def test_a_lightning_folder_opens(stage_3, tmp_path):
    (folder := tmp_path / "run/epoch=0-step=2.ckpt").mkdir(parents=True)
    (stage_3.folder / "global_step2").rename(folder / "checkpoint")
    (folder / "latest").write_text("checkpoint")
    assert set(ckptool.open(folder.parent)) == set(ckptool.open(folder)) == stage_3.arrays.keys()


def test_a_model_file_without_optimizer_files_opens_as_stored(tmp_path):
    case = Case("ranks-zero2").copy_to(tmp_path)
    for file in case.folder.glob("global_step2/*optim_states.pt"):
        file.unlink()
    assert ckptool.open(case.path)["module.up.weight"].dtype == "bfloat16"


def test_stage_0_with_rank_files_opens_its_model_file(tmp_path):
    save_stage_2(tmp_path, np.zeros(4, np.float32), param_shapes=None, module={"w": pickles.tensor([1])})
    assert list(ckptool.open(tmp_path)) == ["module.w"]


def test_the_optimizer_state_is_reached_through_the_rank_files():
    folder = Case("ranks-zero3").folder / "global_step2"
    alone = ckptool.open(folder / OPTIMIZER.format(1))
    assert any(name.endswith("exp_avg") for name in alone)
    assert "Name its folder" in alone.notes[0]
    assert not any("Name its folder" in note for note in ckptool.open(folder).notes)
    assert len({row.checkpoint for row in ckptool.scan(folder / "*_optim_states.pt")}) == 3


def test_a_pattern_of_steps_gives_a_report_for_each():
    rows = ckptool.scan(Case("ranks-zero3").folder / "global_step*", "gain")
    assert [row.checkpoint.rpartition("/")[2] for row in rows] == ["global_step1", "global_step2"]


@pytest.mark.parametrize("name", STAGES)
def test_ulysses_puts_its_own_rank_in_the_names(tmp_path, name):
    case = Case(name).copy_to(tmp_path)
    for file in case.folder.glob("global_step2/*zero_pp_rank_[13]_*"):
        file.rename(file.with_name(file.name.replace("mp_rank_00", "mp_rank_01")))
    with FileServer(case.folder) as server:
        for path in (case.folder, server.url):
            assert_same(ckptool.open(path)["up.weight"].read(), case.arrays["up.weight"])
    next(case.folder.glob("global_step2/*zero_pp_rank_1_*optim*")).unlink()
    assert "rank 1 is missing" in str(ckptool.open(case.folder).problems[0])


def test_a_parameter_that_deepspeed_left_out_is_lost_and_not_dropped(tmp_path):
    module = {"w": pickles.tensor(np.zeros(0, np.float32)), "frozen": pickles.tensor(np.zeros(0, np.float32))}
    values = np.arange(4, dtype=np.float32)
    pickles.save(tmp_path / MODEL.format(0), {"module": module, "param_shapes": [{"w": (4,)}], "dp_world_size": 1})
    state = {"zero_stage": 3, "partition_count": 1, "fp32_flat_groups": [pickles.tensor(values)]}
    pickles.save(tmp_path / OPTIMIZER.format(0), {"optimizer_state_dict": state})
    assert_same(ckptool.open(tmp_path)["w"].read(), values)
    with pytest.raises(ckptool.MissingError, match="saved no values"):
        ckptool.export(tmp_path, tmp_path / "out.safetensors")
