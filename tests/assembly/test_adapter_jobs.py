"""Every job on a merged model: locally, resumed, from a URL and on a cluster."""

import os

import numpy as np
import pytest
from distributed import LocalCluster

import ckptool
from tests.support.adapters import AdapterCase, load, save_adapter
from tests.support.cases import flip_bit
from tests.support.files import save
from tests.support.jobs import command, in_steps, json_lines, read_bytes, spell_out
from tests.support.servers import FileServer

QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def case(tmp_path):
    return AdapterCase("dora", tmp_path)


def test_the_jobs_see_what_an_export_holds(case, tmp_path):
    ckptool.export(case.open(), out := tmp_path / "merged.safetensors")
    case.check(ckptool.open(out))
    for job, keys in ((ckptool.ls, "name dtype shape nbytes"), (ckptool.scan, "name min max mean std")):
        merged, exported = ([[getattr(row, key) for key in keys.split()] for row in job(a)] for a in (case.open(), out))
        assert merged == exported
    assert read_bytes(case.open(), f"{QUERY}[1::3, 2:]") == read_bytes(out, f"{QUERY}[1::3, 2:]")
    assert ckptool.show(case.open(), QUERY).cells.tolist() == ckptool.show(out, QUERY).cells.tolist()
    ckptool.verify(out, save=tmp_path / "manifest")
    assert not [row for row in ckptool.verify(case.open(), against=tmp_path / "manifest") if row.error]
    assert {row.name for row in ckptool.diff(case.open(), case.base) if row.status != "same"} == case.changed.keys()


def test_the_flag_applies_to_the_first_side_of_a_diff(case):
    done = command("diff", case.base, case.base, "--adapter", case.adapter, "--json", code=1)
    assert {row["name"] for row in json_lines(done.stdout) if row["status"] != "same"} == case.changed.keys()
    assert b"this DoRA adapter (rank 2, alpha 3) is merged into 6 tensors" in done.stderr


def test_an_empty_path_does_not_mean_the_adapter_in_the_current_folder(case, monkeypatch):
    monkeypatch.chdir(case.adapter)
    with pytest.raises(ckptool.UsageError, match="the path of the adapter is empty"):
        ckptool.open(case.base, adapter="")


def test_a_listing_reads_no_values_and_a_row_reads_one_row(tmp_path, reads):
    base = save(tmp_path / "model.safetensors", {"w.weight": np.ones((4096, 256), np.float32)})
    factors = {"w.lora_A.weight": np.ones((8, 256), np.float32), "w.lora_B.weight": np.ones((4096, 8), np.float32)}
    factors["w.lora_magnitude_vector"] = np.full(4096, 32, np.float32)
    merged = ckptool.open(base, adapter=save_adapter(tmp_path / "adapter", factors, use_dora=True))
    ckptool.ls(merged)
    assert sum(reads) < 100_000
    reads.clear()
    assert merged["w.weight"][1000, :3].tolist() == [2, 2, 2]
    assert sum(reads) < 12_000


@pytest.mark.parametrize("name", ["conv1d-dora", "experts-transposed"])
def test_an_export_has_the_same_bytes_however_it_is_run(tmp_path, name):
    case = AdapterCase(name)
    select = list(case.changed)
    ckptool.export(case.open(), tmp_path / "whole", select)
    ckptool.export(case.open(), tmp_path / "threads", select, run=ckptool.Run(threads=3, block_bytes=20))

    def export(run):
        return ckptool.export(case.open(), tmp_path / "resumed", select, run=run)

    assert in_steps(export, tmp_path / "state", block_bytes=200)[1] > len(select)
    assert len({(tmp_path / name).read_bytes() for name in ("whole", "threads", "resumed")}) == 1


@pytest.mark.parametrize(
    "file", ["adapter/adapter_model.safetensors", "adapter/adapter_config.json", "base/config.json"]
)
def test_a_changed_file_refuses_a_resume(case, tmp_path, file):
    with pytest.raises(ckptool.StoppedError):
        ckptool.export(case.open(), tmp_path / "out", run=ckptool.Run(tmp_path / "state", max_bytes=1))
    with open(tmp_path / file, "ab") as changed:
        changed.write(b" ")
    with pytest.raises(ckptool.StateError, match=f"{os.path.basename(file)} has changed"):
        ckptool.export(case.open(), tmp_path / "out", run=ckptool.Run(tmp_path / "state"))


@pytest.mark.parametrize("has_adapter", [True, False])
def test_another_adapter_or_none_refuses_a_resume(case, tmp_path, has_adapter):
    with pytest.raises(ckptool.StoppedError):
        ckptool.export(case.open(), tmp_path / "out", run=ckptool.Run(tmp_path / "state", max_bytes=1))
    other = ckptool.open(case.base, adapter=AdapterCase("plain").adapter if has_adapter else None)
    with pytest.raises(ckptool.StateError):
        ckptool.export(other, tmp_path / "out", run=ckptool.Run(tmp_path / "state"))


def test_a_changed_config_is_read_afresh(case):
    before = case.open()[QUERY][()]
    case.configure(lora_alpha=100)
    assert not np.array_equal(case.open()[QUERY][()], before)
    assert np.array_equal(ckptool.open(case.base)[QUERY][()], load(AdapterCase("dora").base)[QUERY])


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "adapter_config.json"])
def test_an_output_never_replaces_a_file_of_the_adapter(case, file):
    with pytest.raises(ckptool.UsageError, match="input"):
        ckptool.export(case.open(), case.adapter / file, force=True)
    with pytest.raises(ckptool.UsageError, match="input"):
        ckptool.read(case.open(), QUERY, case.adapter / file, format="raw")
    with pytest.raises(ckptool.UsageError, match="input"):
        ckptool.export(case.open(), case.adapter, max_shard_size=10**6, force=True)


@pytest.mark.parametrize("remote", ["base", "adapter", "base adapter"])
def test_either_side_may_be_a_url(case, tmp_path, remote):
    with FileServer(tmp_path) as server:
        base, adapter = (f"{server.url}/{side}" if side in remote else tmp_path / side for side in ("base", "adapter"))

        def export(run):
            return ckptool.export(ckptool.open(base, adapter=adapter), tmp_path / "out.safetensors", run=run)

        assert in_steps(export, tmp_path / "state", max_bytes=2000)[1] > 1
    case.check(ckptool.open(tmp_path / "out.safetensors"))


@pytest.mark.filterwarnings("default")
def test_a_cluster_gives_the_local_report():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=1, threads_per_worker=2, **options) as cluster:
        for name in ("conv1d-dora", "tied-tokens"):
            runs = [ckptool.Run(block_bytes=256, scheduler=address) for address in (cluster.scheduler_address, None)]
            remote, local = (spell_out(ckptool.scan(AdapterCase(name).open(), run=run)) for run in runs)
            assert remote == local


def test_a_flipped_bit_in_a_pickled_adapter_is_noticed(tmp_path):
    case = AdapterCase("pickled", tmp_path)
    file = case.adapter / "adapter_model.bin"
    factor = load(file)["base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"]
    flip_bit(file, file.read_bytes().index(factor.tobytes()))
    rows = ckptool.verify(case.open(), run=ckptool.Run(block_bytes=32))
    assert [row.name for row in rows if row.error] == [QUERY]
    assert "ok" not in {row.status for row in rows}  # The base has no checksums.


def test_a_flipped_bit_in_a_base_with_checksums_stops_an_export(tmp_path):
    weight = np.arange(64 * 8, dtype=np.float32).reshape(64, 8)
    np.savez(base := tmp_path / "model.npz", **{"w.weight": weight})
    flip_bit(base, base.read_bytes().index(weight[40].tobytes()))
    factors = {"w.lora_A.weight": np.ones((8, 8), np.float32), "w.lora_B.weight": np.ones((64, 8), np.float32)}
    merged = ckptool.open(base, adapter=save_adapter(tmp_path / "adapter", factors))
    with pytest.raises(ckptool.CorruptError, match=r"checksum|CRC"):
        ckptool.export(merged, tmp_path / "out", run=ckptool.Run(block_bytes=256))
