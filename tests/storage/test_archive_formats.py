"""Every format, and every way to show a model, works inside an archive as it does in a folder."""

import gzip
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import ckptool
from tests.support.adapters import AdapterCase
from tests.support.archives import KINDS, pack, read_files
from tests.support.cases import CASES, Case, assert_same
from tests.support.jobs import in_steps
from tests.support.quantized import QuantizedCase
from tests.support.runs import save_diverging_run
from tests.support.servers import FileServer

every_kind = pytest.mark.parametrize("kind", KINDS)


def figures(rows):
    return [(row.name, row.count, repr(row.mean), row.error) for row in rows]


@every_kind
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_a_packed_fixture_gives_the_values_of_its_source(tmp_path, case, kind):
    archive = pack(tmp_path / f"packed.{kind}", read_files(case.folder))
    for path in case.facts["paths"]:
        checkpoint = ckptool.open(f"{archive}/{path}", dequantize=False)
        assert {name: (tensor.dtype, tensor.shape) for name, tensor in checkpoint.items()} == case.listing
    assert (checkpoint.format, checkpoint.problems, checkpoint.files) == (case.format, [], [archive])
    for name, values in case.arrays.items():
        assert_same(checkpoint[name][...], values)
    statuses = {row.status for row in ckptool.verify(checkpoint) if row.name in case.arrays}
    assert statuses <= {"ok", "unchecked"}


@every_kind
def test_dequantizing_finds_the_config_in_the_archive(tmp_path, kind):
    case = QuantizedCase("awq-gemm")
    checkpoint = ckptool.open(pack(tmp_path / f"m.{kind}", read_files(case.folder, "model/")), dequantize=True)
    for name, values in case.arrays.items():
        case.assert_close(checkpoint[name][...], values)


@every_kind
def test_an_exported_folder_gets_the_config_from_the_archive(tmp_path, kind):
    case = Case("safetensors-sharded")
    files = read_files(case.folder, "model/") | {"model/config.json": b'{"model_type": "llama"}'}
    ckptool.export(pack(tmp_path / f"m.{kind}", files), f"{tmp_path}/out/")
    assert "llama" in (tmp_path / "out/config.json").read_text()
    for name, values in case.arrays.items():
        assert_same(ckptool.open(tmp_path / "out")[name][...], values)


def test_a_gzipped_file_finds_the_config_beside_it(tmp_path):
    case = QuantizedCase("awq-gemm").copy_to(tmp_path)
    weights = case.folder / "model.safetensors"
    Path(f"{weights}.gz").write_bytes(gzip.compress(weights.read_bytes()))
    weights.unlink()
    checkpoint = ckptool.open(case.folder, dequantize=True)
    for name, values in case.arrays.items():
        case.assert_close(checkpoint[name][...], values)


def test_an_adapter_may_be_zipped(tmp_path):
    case = AdapterCase("tokens")
    case.check(ckptool.open(case.base, adapter=pack(tmp_path / "lora.zip", read_files(case.adapter, "lora/"))))


@every_kind
def test_trend_follows_a_packed_run(tmp_path, kind):
    run = save_diverging_run(tmp_path / "run")
    expected = [(row.step, row.name, repr(row.l2), row.alert) for row in ckptool.trend(run)]
    archive = pack(tmp_path / f"run.{kind}", read_files(run, "run/"))
    for step in run.iterdir():
        pack(tmp_path / f"{step.name}.{kind}", read_files(step))
    for name in (archive, f"{archive}/run", f"{archive}/run/checkpoint-*", f"{tmp_path}/checkpoint-*.{kind}"):
        assert [(row.step, row.name, repr(row.l2), row.alert) for row in ckptool.trend(name)] == expected


@every_kind
@pytest.mark.parametrize("name", ["m.{}", "download"])
def test_a_job_on_a_url_resumes(tmp_path, kind, name):
    case = Case("safetensors-sharded")
    os.rename(pack(tmp_path / f"packed.{kind}", read_files(case.folder, "model/")), tmp_path / name.format(kind))
    with FileServer(tmp_path) as server:
        url = f"{server.url}/{name.format(kind)}"
        assert set(ckptool.open(url if name == "download" else f"{url}/model")) == set(case.listing)
        rows, runs = in_steps(lambda run: ckptool.scan(url, run=run), tmp_path / "state", block_bytes=2**16)
    assert runs > 1
    assert figures(rows) == figures(ckptool.scan(case.path, run=ckptool.Run(block_bytes=2**16)))


def test_a_state_is_refused_once_the_archive_has_changed(tmp_path):
    files = read_files(Case("safetensors-sharded").folder)
    archive = pack(tmp_path / "m.tar", files)
    with pytest.raises(ckptool.StoppedError):
        ckptool.scan(archive, run=ckptool.Run(tmp_path / "state", max_bytes=1))
    pack(archive, files | {"notes.txt": bytes(20_000)})
    with pytest.raises(ckptool.StateError, match="has changed"):
        ckptool.scan(archive, run=ckptool.Run(tmp_path / "state"))


def test_an_unzipped_script_lists_what_the_zipped_one_does(tmp_path):
    case = Case("torch-script")
    shutil.unpack_archive(case.path, tmp_path, "zip")
    checkpoint = ckptool.open(tmp_path)
    assert checkpoint.keys() == case.listing.keys()
    for name, values in case.arrays.items():
        assert_same(checkpoint[name][...], values)


def test_a_lost_storage_of_an_unzipped_file_costs_only_its_tensor(tmp_path):
    case = Case("torch-unzipped").copy_to(tmp_path)
    (case.folder / "best/data/0").unlink()
    assert [(row.name, row.status) for row in ckptool.verify(case.path) if row.error] == [("layer.weight", "missing")]
    np.testing.assert_array_equal(ckptool.open(case.path)["layer.bias"][...], case.arrays["layer.bias"])
