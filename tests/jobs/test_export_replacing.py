"""An export over something older leaves nothing that contradicts it, and loses nothing else."""

import os
import stat
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import ckptool
from tests.jobs.test_export_folder import WEIGHTS, read_config, save_pipeline, save_sentence_model, write_files
from tests.support.cases import assert_same
from tests.support.faults import REACHES_SQLITE
from tests.support.files import save
from tests.support.jobs import command
from tests.support.power_cuts import CutDisk, restore
from tests.support.scenarios import contents, scratch

CONFIG = {"model_type": "llama", "vocab_size": 3}
STALE = [
    "adapter_config.json",
    "adapter_model.bin",
    "pytorch_model.bin",
    "pytorch_model-00001-of-00002.bin",
    "pytorch_model.bin.index.json",
    "model.fp16.safetensors",
    "model.safetensors.index.fp16.json",
    "tf_model.h5",
    "flax_model.msgpack",
    "onnx/model_quantized.onnx",
    "generation_config.json",
    "quantize_config.json",
    "added_tokens.json",
    "tokenizer.model",
    "additional_chat_templates/old.jinja",
]
OTHERS = ["README.md", "model.json", "model.safetensors.bak", "mine.safetensors", "checkpoint-5/config.json", ".git/a"]
OUTPUTS = pytest.mark.parametrize(("name", "weights"), [("out", "out"), ("out/", "out/model.safetensors")])


@pytest.fixture
def source(tmp_path):
    save(tmp_path / "in/model.safetensors", WEIGHTS)
    return write_files(tmp_path / "in", {"config.json": CONFIG, "tokenizer.json": "new"})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def files_in(folder):
    return {name: data for name, data in contents(folder).items() if data is not None}


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_what_contradicts_goes_and_the_rest_stays(source, out):
    write_files(out, dict.fromkeys([*STALE, *OTHERS, "config.json", "tokenizer.json"], "old"))
    ckptool.export(source, out, force=True)
    expected = files_in(source) | dict.fromkeys(OTHERS, b"old")
    assert files_in(out) | {"model.safetensors": None} == expected | {"model.safetensors": None}


@pytest.mark.parametrize("save_old", [save_pipeline, save_sentence_model])
def test_the_parts_of_an_older_model_go(source, out, save_old):
    ckptool.export(source, save_old(out), force=True)
    assert contents(out).keys() == contents(source).keys()


def test_a_static_embedding_replaces_an_older_sentence_model_whole(source, out):
    (source / "config.json").unlink()
    write_files(source, {"modules.json": [{"path": ""}]})
    with pytest.raises(ckptool.UsageError, match="sentence-transformers from shards"):
        ckptool.export(source, out, max_shard_size=1)
    ckptool.export(source, save_sentence_model(out), force=True, max_shard_size=10**9)
    assert contents(out).keys() == contents(source).keys()


@pytest.mark.parametrize(("vocab_size", "stays"), [(3, True), (4, False)])
def test_a_tokenizer_that_the_source_lacks_stays_unless_it_is_another_models(source, out, vocab_size, stays):
    (source / "tokenizer.json").unlink()
    write_files(out, {"config.json": CONFIG | {"vocab_size": vocab_size}, "vocab.txt": "mine"})
    ckptool.export(source, out, force=True)
    assert (out / "vocab.txt").exists() == stays


def test_bare_weights_keep_the_folders_config_and_make_it_fit(out):
    old = CONFIG | {"dtype": "float16", "quantization_config": {"quant_method": "fp8"}}
    write_files(out, {"config.json": old, "vocab.txt": "mine", "adapter_config.json": {}})
    save(out / "model.safetensors", {f"wrongly.{name}": values for name, values in WEIGHTS.items()})
    ckptool.export(WEIGHTS, out, force=True)
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors", "vocab.txt"]
    assert read_config(out) == CONFIG | {"dtype": "float32"}


def test_bare_weights_get_the_name_that_the_folders_config_calls_for(out):
    ckptool.export(WEIGHTS, write_files(out, {"config.json": {"_diffusers_version": "0.30"}}), force=True)
    assert sorted(os.listdir(out)) == ["config.json", "diffusion_pytorch_model.safetensors"]


@pytest.mark.parametrize("old", [{"h.0.w": np.ones(7)}, {"h.0.w": np.ones(5), "h.1.w": np.ones(5)}])
def test_bare_weights_of_another_size_do_not_keep_it(out, old):
    write_files(out, {"config.json": CONFIG, "vocab.txt": "old"})
    save(out / "model.safetensors", old)
    ckptool.export({"h.0.w": np.ones(5)}, out, force=True)
    assert os.listdir(out) == ["model.safetensors"]


@pytest.mark.parametrize("side_files", [{"adapter_config.json": {"r": 2}}, {}])
def test_an_adapter_replaces_only_the_adapter_in_its_bases_folder(source, tmp_path, side_files):
    base = files_in(write_files(source, {"quantize_config.json": {}, "onnx/model.onnx": "base"}))
    write_files(source, {"adapter_config.json": "old", "adapter_model.bin": "old"})
    save(tmp_path / "lora/adapter_model.safetensors", {"w.lora_A.weight": np.ones((2, 2))})
    ckptool.export(write_files(tmp_path / "lora", side_files), source, force=True)
    after = files_in(source)
    assert after.keys() == {*base, *side_files, "adapter_model.safetensors"}
    assert {name: after[name] for name in base} == base


def test_an_input_within_the_output_is_never_removed(tmp_path):
    before = contents(pipeline := save_pipeline(tmp_path / "pipeline"))
    for path in (pipeline, pipeline / "unet"):
        with pytest.raises(ckptool.UsageError, match="one of the inputs"):
            ckptool.export(path, pipeline, force=True)
    assert contents(pipeline) == before


def test_a_run_takes_its_own_export_beside_its_tokenizer(tmp_path):
    save(tmp_path / "checkpoint-5/model.safetensors", WEIGHTS)
    write_files(tmp_path, {"checkpoint-5/config.json": CONFIG, "vocab.txt": "a"})
    before = (tmp_path / "vocab.txt").stat()
    ckptool.export(tmp_path, tmp_path, force=True)
    assert (tmp_path / "vocab.txt").stat().st_ino == before.st_ino
    assert read_config(tmp_path) == CONFIG


@OUTPUTS
def test_a_link_is_replaced_and_not_what_it_leads_to(source, tmp_path, name, weights):
    (blob := tmp_path / "blob").write_text("shared")
    (tmp_path / weights).parent.mkdir(exist_ok=True)
    (tmp_path / weights).symlink_to(blob)
    ckptool.export(source, f"{tmp_path}/{name}", force=True)
    assert blob.read_text() == "shared"
    assert_same(load_file(tmp_path / weights)["a"], WEIGHTS["a"])


def test_a_link_to_another_pipelines_part_is_replaced(tmp_path, out):
    before = contents(base := save_pipeline(tmp_path / "base"))
    out.mkdir()
    (out / "unet").symlink_to(base / "unet")
    ckptool.export(base, out, dtype="f16", force=True)
    assert contents(base) == before
    assert contents(out).keys() == before.keys()


@OUTPUTS
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_the_mode_stays_and_nobody_can_look_meanwhile(source, tmp_path, name, weights, mode):
    os.chmod(save(tmp_path / weights, WEIGHTS), mode)
    modes = set()
    run = ckptool.Run(progress=lambda *_: modes.update(map(mode_of, tmp_path.rglob("*.partial"))))
    ckptool.export(source, f"{tmp_path}/{name}", force=True, run=run)
    assert {each & 0o077 for each in modes} == {0}
    assert mode_of(tmp_path / weights) == mode


def test_private_weights_stay_private_under_new_names(source, out):
    os.chmod(save(out / "model.safetensors", WEIGHTS), 0o600)
    ckptool.export(source, out, max_shard_size=1, force=True)
    assert [mode_of(path) for path in out.glob("*.safetensors")] == [0o600, 0o600]


@OUTPUTS
@pytest.mark.parametrize("force", [False, True])
def test_a_second_export_to_the_same_place_is_refused_while_the_first_runs(source, tmp_path, name, weights, force):
    def export_again(done_bytes, total_bytes):
        with pytest.raises(ckptool.UsageError, match="another job"):
            ckptool.export({"other": np.ones(2)}, f"{tmp_path}/{name}", force=force)

    if force:
        save(tmp_path / weights, {"old": np.ones(2)})
    ckptool.export(source, f"{tmp_path}/{name}", force=force, run=ckptool.Run(progress=export_again))
    assert load_file(tmp_path / weights).keys() == WEIGHTS.keys()
    assert not list(tmp_path.rglob("*.partial*"))


@OUTPUTS
def test_an_output_that_appears_meanwhile_stays(source, tmp_path, name, weights):
    run = ckptool.Run(progress=lambda *_: write_files(tmp_path, {weights: "precious"}))
    with pytest.raises(ckptool.UsageError, match="exists already"):
        ckptool.export(source, f"{tmp_path}/{name}", run=run)
    assert (tmp_path / weights).read_text() == "precious"
    assert not list(tmp_path.rglob("*.partial*"))


@pytest.mark.skipif(not os.path.exists("/dev/stdout"), reason="this system has no such device")
def test_devices_need_no_force(source, out):
    command("export", source, "/dev/null")
    out.write_bytes(b"before")
    with out.open("ab") as file:
        subprocess.run([sys.executable, "-m", "ckptool", "export", source, "/dev/stdout"], stdout=file, check=True)
    assert out.read_bytes() == b"before" + command("export", source, "/dev/stdout").stdout


@pytest.mark.skipif(not REACHES_SQLITE, reason="this Python hides SQLite's functions")
@pytest.mark.parametrize("old", ["empty", "sentence model"])
def test_a_folder_with_parts_is_finished_after_any_power_cut(old):
    with scratch() as root:
        pipeline, work = save_pipeline(root / "in"), root / "work"
        (out := work / "out").mkdir(parents=True)
        if old != "empty":
            save_sentence_model(out)
        before = files_in(out)

        def export():
            ckptool.export(pipeline, out, force=old != "empty", run=ckptool.Run(work / "state", threads=1))

        with CutDisk(work) as disk:
            export()
        after = contents(out)
        assert after.keys() == contents(pipeline).keys()
        for image in list(disk.images)[:: 1 + len(disk.images) // 150]:
            restore(work, image)
            named = {name: data for name, data in files_in(out).items() if ".partial" not in name}
            assert named.items() <= before.items() or named.items() <= after.items()
            if (work / "state").exists() or contents(out) != after:
                export()
            assert contents(out) == after
