"""Copies of a weight that differ between ranks are an error in every layout and every job."""

import io
import struct
import zlib

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckptool
from tests.support import pickles
from tests.support.cases import Case, assert_same
from tests.support.files import save
from tests.support.jobs import command, in_steps
from tests.support.ranks import RULES, WHOLE, replace_in_archive, save_split


def replace_in_chunk(path, old, new):
    """Replace the whole content of a member of the archives in a DCP data file, and mend its CRC."""
    data = path.read_bytes()
    assert old in data
    old_crc, new_crc = (struct.pack("<I", zlib.crc32(content)) for content in (old, new))
    path.write_bytes(data.replace(old, new).replace(old_crc, new_crc))


def assert_refused(path, name, folder, **options):
    for job in (
        lambda: ckptool.open(path, **options)[name][-1],
        lambda: ckptool.read(path, name, output=io.BytesIO(), format="raw", **options),
        lambda: ckptool.export(path, folder / "out.safetensors", **options),
    ):
        with pytest.raises(ckptool.CorruptError, match="differ"):
            job()
    assert not (folder / "out.safetensors").exists()
    for report in (ckptool.scan(path, **options), ckptool.verify(path, **options), ckptool.diff(path, path, **options)):
        assert "copies differ" in next(row.error for row in report if row.name == name)


def test_a_replicated_dtensor(tmp_path):
    case = Case("ranks-hsdp").copy_to(tmp_path)
    row = case.arrays["up.weight"][0]
    replace_in_archive(case.folder / "model_world_size_4_rank_2.pt", row.tobytes(), (row + 1).tobytes())
    assert_refused(case.path, "up.weight", tmp_path)
    assert b"copies differ" in command("ls", case.path, code=2).stderr


def test_a_plain_tensor_beside_sharded_ones(tmp_path):
    case = Case("ranks-sharded-tensor").copy_to(tmp_path)
    bias = case.arrays["bias"]
    replace_in_archive(case.folder / "model_2.pth", bias.tobytes(), (-bias).tobytes())
    assert_refused(case.path, "bias", tmp_path)


@pytest.mark.parametrize(("name", "rows"), [("head.bias", slice(None)), ("up.weight", slice(2, 4))])
def test_dcp_with_metadata_for_each_rank(tmp_path, name, rows):
    case = Case("dcp-replicas").copy_to(tmp_path)
    values = case.arrays[name][rows]
    replace_in_chunk(case.folder / "__3_0.distcp", values.tobytes(), (values + 1).tobytes())
    assert_refused(case.path, name, tmp_path)
    for other in case.arrays.keys() - {name}:
        assert_same(ckptool.open(case.path)[other].read(), case.arrays[other])


def test_dcp_in_safetensors_files(tmp_path):
    (tmp_path / "m").mkdir()
    for rank in (1, 2):
        metadata = {"DCP_SHARDING_INFO": '{"w": {"saved_offsets": [0]}, "running_var": {"saved_offsets": [0]}}'}
        arrays = {"w": np.array([0.0, rank]), "running_var": np.array([rank])}
        save_file(arrays, tmp_path / f"m/shard-0000{rank}-model-00001-of-00001.safetensors", metadata)
    assert_refused(tmp_path / "m", "w", tmp_path)
    assert ckptool.open(tmp_path / "m")["running_var"][0] == 1


def test_where_every_replicated_parameter_differs_the_shards_are_not_joined_either(tmp_path):
    case = Case("dcp-replicas").copy_to(tmp_path)
    for values in (case.arrays["head.bias"], case.arrays["head.weight"], case.arrays["up.weight"][2:]):
        replace_in_chunk(case.folder / "__3_0.distcp", values.tobytes(), (values + 1).tobytes())
    with pytest.raises(ckptool.CorruptError, match="different steps"):
        ckptool.open(case.path)["up.weight"][0]


def test_dcp_ranks_that_record_different_steps(tmp_path):
    case = Case("dcp-replicas").copy_to(tmp_path)
    replace_in_chunk(case.folder / "__1_0.distcp", b"\x80\x02K\x05.", b"\x80\x02K\x06.")
    with pytest.raises(ckptool.CorruptError, match=r'different steps: "step" is 5 in .* and 6 in'):
        ckptool.open(case.path)


def test_what_zero_3_does_not_partition(tmp_path):
    (tmp_path / "m").mkdir()
    for rank in range(2):
        model = {"module": {"own": pickles.tensor([rank])}, "param_shapes": [{"w": (2,)}], "dp_world_size": 2}
        pickles.save(tmp_path / f"m/zero_pp_rank_{rank}_mp_rank_00_model_states.pt", model)
        state = {"zero_stage": 3, "partition_count": 2, "fp32_flat_groups": [pickles.tensor([1.0])]}
        pickles.save(tmp_path / f"m/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", {"optimizer_state_dict": state})
    assert_refused(tmp_path / "m", "own", tmp_path)


def test_copies_without_checksums_are_compared_block_by_block_across_runs(tmp_path):
    (tmp_path / "m").mkdir()
    values = np.arange(4096, dtype=np.float32).reshape(64, 64)
    for rank in range(3):
        values[-1, -1] = rank // 2
        save(tmp_path / f"m/rank{rank}.safetensors", {"w": values, "cut": np.ones(1)})
    assert_refused(tmp_path / "m", "w", tmp_path, join={"cut": 0})
    report, runs = in_steps(
        lambda run: ckptool.scan(tmp_path / "m", "w", join={"cut": 0}, run=run), tmp_path / "state", block_bytes=1024
    )
    assert runs > 3
    assert "copies differ" in report[0].error


def test_copies_with_equal_checksums_are_read_once(tmp_path, reads):
    values = np.arange(2**16, dtype=np.float32)
    save_split(tmp_path / "rank{}.pt", changes={rank: {"large": values} for rank in range(3)})
    tensor = ckptool.open(tmp_path, join=RULES)["large"]
    reads.clear()
    assert_same(tensor.read(), values)
    assert sum(reads) < 1.1 * values.nbytes


def test_under_join_each_rank_may_keep_its_own_state_but_not_a_split_buffer(tmp_path):
    changes = {}
    for rank in range(3):
        own = {"rng_state": np.full(4 + rank, rank, np.float32), "norm.running_mean": np.full(3, rank, np.float32)}
        changes[rank] = own | {"wq.weight_mask": np.full(2, rank)}
    save_split(tmp_path / "m/rank{}.pt", changes=changes)
    options = {"join": {"wq.weight": 0, "wo.weight": 1}}
    ckptool.export(tmp_path / "m", tmp_path / "out.safetensors", exclude="*mask", **options)
    exported = ckptool.open(tmp_path / "out.safetensors")
    assert exported.keys() == {*WHOLE, "rng_state", "norm.running_mean"}
    for name, tensor in exported.items():
        assert_same(tensor.read(), (WHOLE | changes[0])[name])
    with pytest.raises(ckptool.CorruptError, match="copies differ"):
        ckptool.open(tmp_path / "m", **options)["wq.weight_mask"].read()
