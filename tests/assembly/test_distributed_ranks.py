"""What is particular to DTensors and ShardedTensors. The contract of the formats checks their values."""

import shutil

import pytest

import ckptool
from tests.support.cases import Case, assert_same
from tests.support.ranks import replace_in_archive

MODEL = "model_world_size_4_rank_{}.pt"


@pytest.fixture
def hsdp(tmp_path):
    return Case("ranks-hsdp").copy_to(tmp_path)


@pytest.mark.parametrize("name", ["ranks-hsdp", "ranks-fsdp-tp"])
def test_tied_weights_share_their_storage_and_buffers_keep_their_role(name):
    rows = ckptool.ls(Case(name).path)
    assert {row.name: row.shares_with for row in rows if row.shares_with} == {"head.weight": "embed.weight"}
    assert ckptool.open(Case(name).path)["running_mean"].role == "buffer"


def test_a_rank_named_directly_opens_alone_with_a_note(hsdp):
    for name in (MODEL.format(1), "model_*_rank_1.pt"):
        alone = ckptool.open(hsdp.folder / name)
        assert_same(alone["embed.weight._local_tensor"].read(), hsdp.arrays["embed.weight"][6:])
        assert "one rank of 4" in alone.notes[0]


def test_the_config_is_found_where_verl_puts_it_and_not_in_the_folder_above(hsdp):
    (hsdp.folder.parent / "config.json").write_text('{"architectures": ["Other"]}')
    (hsdp.folder / "huggingface").mkdir()
    (hsdp.folder / "huggingface/config.json").write_text('{"architectures": ["Toy"]}')
    assert ckptool.info(hsdp.path).model.architecture == "Toy"


def test_a_replica_stands_in_for_a_missing_rank(hsdp, tmp_path):
    (hsdp.folder / MODEL.format(1)).unlink()
    assert "rank 1 is missing" in str(ckptool.open(hsdp.path).problems[0])
    ckptool.export(hsdp.path, tmp_path / "out.safetensors")
    for name, tensor in ckptool.open(tmp_path / "out.safetensors").items():
        assert_same(tensor.read(), hsdp.arrays[name])
    assert [row.status for row in ckptool.verify(hsdp.path) if row.error] == ["missing"]


@pytest.mark.parametrize("ranks", [(1, 3), (1, 2, 3)])
def test_missing_ranks_cost_only_their_shards(hsdp, ranks):
    for rank in ranks:
        (hsdp.folder / MODEL.format(rank)).unlink()
    checkpoint = ckptool.open(hsdp.path)
    assert_same(checkpoint["gain"].read(), hsdp.arrays["gain"])
    assert_same(checkpoint["embed.weight"][:6], hsdp.arrays["embed.weight"][:6])
    with pytest.raises(ckptool.MissingError, match=r"rank 1, .*rank 3"):
        checkpoint["embed.weight"][6]


def test_verify_reports_a_replica_that_differs_but_not_a_running_statistic(hsdp):
    assert {row.status for row in ckptool.verify(hsdp.path)} == {"ok"}
    row = hsdp.arrays["up.weight"][7]
    replace_in_archive(hsdp.folder / MODEL.format(3), row.tobytes(), (row + 1).tobytes())
    [failed] = [row for row in ckptool.verify(hsdp.path, run=ckptool.Run(block_bytes=40)) if row.error]
    assert (failed.name, failed.status) == ("up.weight", "corrupt")
    assert "differ" in failed.error and MODEL.format(3) in failed.error
    checkpoint = ckptool.open(hsdp.path)
    with pytest.raises(ckptool.CorruptError, match="copies differ"):
        checkpoint["up.weight"][7]
    assert_same(checkpoint["down.weight"].read(), hsdp.arrays["down.weight"])
    assert_same(checkpoint["running_mean"].read(), hsdp.arrays["running_mean"])


def test_verify_reports_a_plain_tensor_that_differs(tmp_path):
    case = Case("ranks-sharded-tensor").copy_to(tmp_path)
    bias = case.arrays["bias"]
    replace_in_archive(case.folder / "model_2.pth", bias.tobytes(), (-bias).tobytes())
    assert [row.name for row in ckptool.verify(case.path) if row.status == "corrupt"] == ["bias"]


def test_a_partial_placement_is_refused_by_name():
    with pytest.raises(ckptool.UnsupportedError, match="placement Partial"):
        ckptool.open(Case("ranks-placements").path)["model.partial"].read()


def test_ranks_of_different_steps_are_refused(tmp_path):
    case = Case("ranks-placements").copy_to(tmp_path)
    data = (case.folder / "rank_2.pt").read_bytes()
    saved_step = data[data.index(b"\x04\0\0\0step") :].partition(b"K\x05")[0]
    replace_in_archive(case.folder / "rank_2.pt", saved_step + b"K\x05", saved_step + b"K\x06")
    with pytest.raises(ckptool.CorruptError, match=r"different steps: 5 in .* and 6 in .*rank_2"):
        ckptool.open(case.path)


def test_ranks_of_different_world_sizes_or_meshes_are_refused(hsdp):
    shutil.copy(Case("ranks-fsdp-tp").folder / MODEL.format(2), hsdp.folder)
    with pytest.raises(ckptool.CorruptError, match="different world sizes or meshes"):
        ckptool.open(hsdp.path)
    shutil.copy(Case("ranks-sharded-tensor").folder / "model_2.pth", hsdp.folder / MODEL.format(2))
    with pytest.raises(ckptool.CorruptError, match=r"different world sizes: 4 in .* and 3 in"):
        ckptool.open(hsdp.path)


def test_two_world_sizes_in_one_folder_are_no_steps(hsdp):
    for rank in range(3):
        source = Case("ranks-sharded-tensor").folder / f"model_{rank}.pth"
        shutil.copy(source, hsdp.folder / f"model_world_size_3_rank_{rank}.pt")
    with pytest.raises(ckptool.UsageError, match=r"several checkpoints.*world_size_3.*world_size_4"):
        ckptool.open(hsdp.path)


@pytest.mark.parametrize(
    ("layout", "typed"),
    [("rank_{}/model.pt", ""), ("step_9_rank_{}.pt", ""), ("part-0000{}-of-00004.pt", ""), ("x{}y7.pt", "x*.pt")],
)
def test_ranks_are_found_under_other_names(tmp_path, layout, typed):
    case = Case("ranks-fsdp-tp")
    for rank in range(4):
        (tmp_path / layout.format(rank)).parent.mkdir(exist_ok=True)
        shutil.copy(case.folder / MODEL.format(rank), tmp_path / layout.format(rank))
    assert_same(ckptool.open(tmp_path / typed)["up.weight"].read(), case.arrays["up.weight"])


def test_of_the_steps_in_one_folder_the_latest_is_joined(tmp_path):
    for rank in range(4):
        shutil.copy(Case("ranks-hsdp").folder / MODEL.format(rank), tmp_path / f"step_9_rank_{rank}.pt")
        shutil.copy(Case("ranks-placements").folder / f"rank_{rank}.pt", tmp_path / f"step_10_rank_{rank}.pt")
    assert "model.grid" in ckptool.open(tmp_path)
    assert len({row.checkpoint for row in ckptool.scan(tmp_path / "*.pt")}) == 2


def test_numbered_steps_of_one_rank_stay_steps(tmp_path):
    for step in range(3):
        shutil.copy(Case("ranks-hsdp").folder / MODEL.format(0), tmp_path / f"model_{step}.pt")
    assert ckptool.open(tmp_path).files == [str(tmp_path / "model_2.pt")]
