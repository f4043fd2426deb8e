"""Every job sees dequantized weights."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import ckptool
from tests.support.cases import Case, assert_same
from tests.support.files import save
from tests.support.jobs import command, in_steps, json_lines
from tests.support.quantized import QUANTIZED_CASES, QuantizedCase, save_model
from tests.support.servers import FileServer

GPTQ = QuantizedCase("gptq-overrides")


def read_all(path, **options):
    return {name: tensor[...] for name, tensor in ckptool.open(path, **options).items()}


@pytest.mark.parametrize("case", QUANTIZED_CASES, ids=repr)
def test_export_scan_and_verify_see_the_weights(case, tmp_path):
    output = tmp_path / "out.safetensors"
    ckptool.export(case.path, output, run=ckptool.Run(block_bytes=700))
    exported = read_all(output)
    assert exported.keys() == case.arrays.keys()
    for name, values in exported.items():
        case.assert_close(values, case.arrays[name])
    for row in ckptool.scan(case.path):
        values = exported[row.name]
        assert (row.min, row.max, row.count, row.error) == (values.min(), values.max(), values.size, None)
    assert not any(row.error for row in ckptool.verify(case.path, dequantize=True))


def test_an_export_to_shards_resumes_and_casts(tmp_path):
    def export(run):
        ckptool.export(GPTQ.path, tmp_path / "out", dtype="bf16", max_shard_size=9000, run=run)

    assert in_steps(export, tmp_path / "state", block_bytes=5000)[1] > 4
    exported = read_all(tmp_path / "out")
    for name, values in read_all(GPTQ.path).items():
        assert_same(exported[name], values.astype(ml_dtypes.bfloat16))


def test_a_state_is_refused_once_the_settings_have_changed(tmp_path):
    case = GPTQ.copy_to(tmp_path)
    with pytest.raises(ckptool.StoppedError):
        ckptool.scan(case.path, run=ckptool.Run(tmp_path / "state", max_bytes=1, block_bytes=500))
    settings = case.folder / "quantize_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"checkpoint_format": "gptq_v2"}))
    with pytest.raises(ckptool.StateError, match=r"quantize_config\.json has changed"):
        ckptool.scan(case.path, run=ckptool.Run(tmp_path / "state", block_bytes=500))


def test_diff_gives_the_error_of_each_layer(tmp_path):
    originals = {name: values + np.float32(0.01) for name, values in GPTQ.arrays.items()}
    done = command("diff", save(tmp_path / "a.safetensors", originals), GPTQ.path, "--json", code=1)
    rows = json_lines(done.stdout)
    assert [(row["name"], row["status"]) for row in rows] == [(name, "changed") for name in sorted(originals)]
    for row in rows:
        weight = GPTQ.arrays[row["name"]]
        assert row["rel_l2"] == pytest.approx(0.01 * weight.size**0.5 / np.linalg.norm(weight), rel=1e-3)
    assert b"warning" not in done.stderr


@pytest.mark.parametrize("fixture", ["gptq-overrides", "bitsandbytes-layers", "compressed-ragged"])
def test_a_url_gives_the_same_weights(fixture):
    case = QuantizedCase(fixture)
    with FileServer(case.folder) as server:
        remote = ckptool.scan(f"{server.url}/model.safetensors")
    local = ckptool.scan(case.path)
    assert [(row.name, row.mean, row.error) for row in remote] == [(row.name, row.mean, None) for row in local]


class _ServerOfOneFile(FileServer):
    def respond(self, request):
        if "versionId" in request.query and ".json" in request.path:
            return request.answer(400)
        return request.send_file(self.folder / "model.safetensors")


@pytest.mark.parametrize("query", ["versionId=17", "file=a"])
def test_a_url_whose_query_chooses_the_file_has_no_settings_beside_it(query):
    case = QuantizedCase("bitsandbytes-layers")
    with _ServerOfOneFile(case.folder) as server:
        found = read_all(f"{server.url}/model.safetensors?{query}")
    assert found.keys() == case.arrays.keys()
    for name, values in found.items():
        case.assert_close(values, case.arrays[name])


@pytest.mark.parametrize("query", ["versionId=17", "file=a"])
def test_no_job_looks_for_side_files_beside_a_url_whose_query_chooses_the_file(tmp_path, query):
    save(tmp_path / "model.safetensors", {"w.weight": np.ones((2, 2), np.float32)})
    with _ServerOfOneFile(tmp_path) as server:
        url = f"{server.url}/model.safetensors?{query}"
        assert ckptool.info(url).notes == []
        ckptool.export(url, f"{tmp_path}/out/")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["model.safetensors"]


def test_a_signed_url_has_its_side_files(tmp_path):
    save(tmp_path / "model.safetensors", {"w.weight": np.ones((2, 2), np.float32)})
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with FileServer(tmp_path) as server:
        assert ckptool.info(f"{server.url}/model.safetensors?key=1").model.architecture == "llama"


def test_a_plain_model_imports_no_scheme_and_leaves_its_config_unread(tmp_path):
    save_model(tmp_path, {"quant_conv.weight": np.ones((2, 2)), "norm.scale": np.ones(2)}, {"quant_method": "fp8"})
    code = f"""
import sys, ckptool
assert len(ckptool.open({str(tmp_path)!r}).files) == 1
assert "ckptool.assembly.quantized.config" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_listing_does_without_numpy():
    listings = "".join(f"assert ckptool.ls({case.path!r}); " for case in QUANTIZED_CASES)
    subprocess.run(
        [sys.executable, "-c", f"import sys, ckptool; {listings}sys.exit('numpy' in sys.modules)"], check=True
    )


@pytest.mark.parametrize("dequantize", [False, True])
def test_info_names_the_scheme(tmp_path, dequantize):
    assert ckptool.info(GPTQ.path, dequantize=dequantize).model.quantization == "gptq"
    assert ckptool.info(Case("safetensors-dtypes").path, dequantize=dequantize).model is None
    case = QuantizedCase("bitsandbytes-layers").copy_to(tmp_path)
    (case.folder / "config.json").unlink()
    assert ckptool.info(case.path, dequantize=dequantize).model.quantization == "bitsandbytes"


@pytest.mark.parametrize("fixture", ["awq-gemm", "gptq-auto-round"])
def test_info_does_not_guess_between_schemes_that_look_alike(tmp_path, fixture):
    assert ckptool.info(save_model(tmp_path, QuantizedCase(fixture).read_stored())).model.quantization == "unknown"


@pytest.mark.parametrize(
    ("fixture", "name"),
    [("awq-gemm", "proj.weight"), ("compressed-ragged", "packed.weight"), ("mxfp4-experts", "experts.down_proj")],
)
def test_asking_the_stored_view_for_a_weight_names_its_codes(fixture, name):
    done = command("read", QuantizedCase(fixture).path, name, "--no-dequantize", code=2)
    assert b"It is stored quantized" in done.stderr


@pytest.mark.parametrize("section", [None, "text_config", "llm_config"])
def test_settings_are_found_as_editors_and_multimodal_models_save_them(tmp_path, section):
    case = QuantizedCase("awq-gemm").copy_to(tmp_path)
    config = {"quantization_config": case.read_settings()}
    text = json.dumps({section: config} if section else config, indent=2)
    (case.folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    case.assert_close(read_all(case.path)["proj.weight"], case.arrays["proj.weight"])
