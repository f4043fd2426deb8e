"""A diffusers pipeline opens as one checkpoint."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

import ckptool
from tests.support.cases import FIXTURES, Case, assert_same
from tests.support.files import save
from tests.support.servers import FileServer

VALUES = np.arange(4, dtype=np.float32)
MODEL = "diffusion_pytorch_model"


@pytest.fixture
def case(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    return Case("diffusers-pipeline").copy_to(tmp_path)


def write_index(folder, *names, **others):
    parts = {name: ["diffusers", "Model"] for name in names}
    Path(folder, "model_index.json").write_text(json.dumps(parts | others))


@pytest.mark.parametrize(
    "names",
    [
        [f"{MODEL}.safetensors", f"{MODEL}.bin", f"{MODEL}.fp16.safetensors", f"{MODEL}.non_ema.safetensors"],
        [f"{MODEL}.bin", f"{MODEL}.fp16.safetensors"],
        ["model.fp16.safetensors", "pytorch_model.fp16.bin", "model.bf16.safetensors", "model.ema.safetensors"],
        [f"{MODEL}.fp16-00001-of-00001.safetensors", f"{MODEL}.non_ema.safetensors"],
        [f"{MODEL}-00001-of-00001.fp16.safetensors", f"{MODEL}.non_ema.safetensors"],
        ["custom.safetensors"],
    ],
    ids=lambda names: names[0],
)
def test_the_copy_that_diffusers_would_load_is_taken(tmp_path, names):
    write_index(tmp_path, "unet")
    (tmp_path / "unet").mkdir()
    for number, name in enumerate(names):
        save(tmp_path / "unet" / name, {"w": VALUES + number})
    assert_same(ckptool.open(tmp_path)["unet.w"][...], VALUES)


def test_a_variant_is_named_and_stands_in_for_shards_that_were_not_downloaded(case, caplog):
    for shard in case.folder.glob(f"unet/{MODEL}-0*"):
        shard.unlink()
    checkpoint = ckptool.open(case.path)
    assert_same(checkpoint["unet.conv_in.weight"][...], case.arrays["unet.conv_in.weight"].astype(np.float16))
    assert "a diffusers pipeline of unet (fp16), vqvae (fp16)" in caplog.text
    assert checkpoint.problems == []


@pytest.mark.parametrize("pattern", ["*", f"{MODEL}*"], ids=["everything", "the weights"])
def test_a_missing_part_is_named_and_costs_only_itself(case, pattern):
    for path in case.folder.glob(f"vqvae/{pattern}"):
        path.unlink()
    checkpoint = ckptool.open(case.path)
    [problem] = checkpoint.problems
    assert isinstance(problem, ckptool.MissingError) and 'part "vqvae"' in str(problem)
    assert_same(checkpoint["unet.conv_in.weight"][...], case.arrays["unet.conv_in.weight"])
    assert [row.status for row in ckptool.verify(case.path) if row.error] == ["missing"]
    assert ckptool.info(case.path).parameters is None


def test_the_tensors_of_a_lost_shard_have_their_parts_name(case):
    next(case.folder.glob(f"unet/{MODEL}-00001-*")).unlink()
    checkpoint = ckptool.open(case.path)
    assert checkpoint.lost and {*checkpoint, *checkpoint.lost} == case.arrays.keys()


def test_parts_without_weights_are_not_missing(tmp_path):
    absent = {"safety_checker": [None, None], "tokenizer": ["transformers", "T5"], "force_zeros": True}
    write_index(tmp_path, "unet", "../outside", **absent)
    (tmp_path / "unet").mkdir()
    save(tmp_path / "unet/model.safetensors", {"w": VALUES})
    assert ckptool.open(tmp_path).problems == []


def test_a_tokenizer_with_weights_and_a_link_to_another_part_are_parts(tmp_path):
    write_index(tmp_path, "audio_tokenizer", "twin")
    (tmp_path / "audio_tokenizer").mkdir()
    (tmp_path / "audio_tokenizer/config.json").write_text("{}")
    save(tmp_path / "audio_tokenizer/model.safetensors", {"w": VALUES})
    (tmp_path / "twin").symlink_to("audio_tokenizer")
    checkpoint = ckptool.open(tmp_path)
    assert (list(checkpoint), checkpoint.problems) == (["audio_tokenizer.w", "twin.w"], [])


def test_a_part_that_was_not_pulled_says_so(case):
    next(case.folder.glob("vqvae/*.bin")).write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    [problem] = ckptool.open(case.path).problems
    assert "Git LFS pointer" in str(problem)


def test_info_is_about_the_whole_pipeline(case):
    info = ckptool.info(case.path)
    assert info.model.architecture == "LDMPipeline"
    assert info.parameters == sum(values.size for values in case.arrays.values())
    assert info.metadata["unet.total_size"] == sum(v.nbytes for name, v in case.arrays.items() if "unet." in name)


def test_a_model_file_beside_the_parts_wins_only_if_it_is_alone(case, caplog):
    save(case.folder / "v1-5.safetensors", {"layer.weight": VALUES})
    assert list(ckptool.open(case.path)) == ["layer.weight"]
    assert "and not model_index.json" in caplog.text
    assert ckptool.open(case.folder / "model_index.json").keys() == case.arrays.keys()
    save(case.folder / "inpainting.safetensors", {"layer.weight": VALUES})
    assert ckptool.open(case.path).keys() == case.arrays.keys()


def test_a_run_of_pipelines_has_steps(case, tmp_path):
    for step in (90, 100):
        shutil.copytree(case.folder, tmp_path / "run" / f"checkpoint-{step}")
    assert ckptool.open(tmp_path / "run").path.endswith("checkpoint-100")
    assert {row.step for row in ckptool.trend(tmp_path / "run", "unet.conv_in.bias")} == {90, 100}
    with pytest.raises(ckptool.UsageError, match="several checkpoints"):
        ckptool.open(f"{tmp_path}/run/*")


def test_each_part_is_dequantized_by_its_own_settings(tmp_path):
    write_index(tmp_path, "encoder", "transformer")
    (tmp_path / "encoder").mkdir()
    save(tmp_path / "encoder/model.safetensors", {"w": VALUES})
    shutil.copytree(FIXTURES / "quantized/gptq-overrides", tmp_path / "transformer")
    checkpoint = ckptool.open(tmp_path, dequantize=True)
    alone = ckptool.open(tmp_path / "transformer", dequantize=True)
    assert set(checkpoint) == {"encoder.w", *(f"transformer.{name}" for name in alone)}
    for name in alone:
        assert_same(checkpoint[f"transformer.{name}"][...], alone[name][...])
    assert ckptool.info(tmp_path).model.quantization == "gptq"


def test_a_server_that_lists_no_folders_gives_every_part(case):
    with FileServer(case.folder.parent) as server:
        for name in (case.name, f"{case.name}/", f"{case.name}/model_index.json"):
            checkpoint = ckptool.open(f"{server.url}/{name}")
            assert checkpoint.keys() == case.arrays.keys()
            assert_same(checkpoint["vqvae.quant_conv.weight"][...], case.arrays["vqvae.quant_conv.weight"])


def test_a_damaged_index_is_named(case):
    (case.folder / "model_index.json").write_text("[1")
    with pytest.raises(ckptool.CorruptError, match=r"model_index\.json"):
        ckptool.open(case.path)
