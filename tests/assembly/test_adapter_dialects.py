"""The adapters of kohya, LyCORIS, diffusers, ComfyUI and mlx-lm, and the scale of any adapter."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

import ckptool
from ckptool.assembly.adapters.patterns import Pattern
from ckptool.storage.expressions import Expressions
from tests.support.adapters import DIALECT_CASES, AdapterCase, assert_close, load
from tests.support.files import save
from tests.support.jobs import spell_out

RANDOM = np.random.default_rng(0)


def random(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def lora(module, outputs, inputs, down="lora_down", up="lora_up"):
    """Return a module's tensors, and its update."""
    a, b = random(2, inputs), random(outputs, 2)
    return {f"{module}.{down}.weight": a, f"{module}.{up}.weight": b}, b @ a


@pytest.fixture
def merge(tmp_path):
    def open_merged(base, adapter, name="style.safetensors", **options):
        base_path = save(tmp_path / "base/model.safetensors", base)
        return ckptool.open(base_path, adapter=save(tmp_path / name, adapter), **options)

    return open_merged


@pytest.mark.parametrize("name", DIALECT_CASES)
def test_a_merge_is_that_of_the_adapters_own_library(name):
    AdapterCase(name).check()


@pytest.mark.parametrize("name", [name for name in DIALECT_CASES if name.endswith(("layers", "stacked"))])
def test_a_slice_has_the_bits_of_the_whole(name):
    case = AdapterCase(name)
    for tensor in map(case.open().get, case.changed):
        for index in (np.s_[1:], np.s_[2, 3:], np.s_[::-2, 1:4], np.s_[..., -1]):
            np.testing.assert_array_equal(tensor[index], tensor[()][index])


@pytest.mark.parametrize("scale", [0, -0.5])
@pytest.mark.parametrize(
    "name",
    [
        *("plain", "dora", "experts-qwen", "kohya--single", "loha-dora--layers", "lokr--layers"),
        *("mlx-dora--llama", "mlx-experts--mixtral-stacked"),
    ],
)
def test_the_scale_multiplies_the_update(name, scale):
    case = AdapterCase(name)
    base, scaled = load(case.base), case.open(adapter_scale=scale)
    for tensor, merged in case.changed.items():
        np.testing.assert_allclose(scaled[tensor][()], base[tensor] + scale * (merged - base[tensor]), atol=2e-6)
    case.check()  # The cache tells the two apart.


def test_a_state_pins_the_scale(tmp_path):
    case, state = AdapterCase("lokr--layers"), tmp_path / "state"
    with pytest.raises(ckptool.StoppedError):
        ckptool.scan(case.base, adapter=case.adapter, adapter_scale=2, run=ckptool.Run(state, max_bytes=1))
    with pytest.raises(ckptool.StateError, match="adapter_scale"):
        ckptool.scan(case.base, adapter=case.adapter, run=ckptool.Run(state=state))
    resumed = ckptool.scan(case.base, adapter=case.adapter, adapter_scale=2, run=ckptool.Run(state=state))
    assert spell_out(resumed) == spell_out(ckptool.scan(case.open(adapter_scale=2)))


def test_a_scale_needs_an_adapter_and_is_finite():
    case = AdapterCase("plain")
    with pytest.raises(ckptool.UsageError, match="needs `adapter=`"):
        ckptool.open(case.base, adapter_scale=2)
    with pytest.raises(ckptool.UsageError, match="finite"):
        case.open(adapter_scale=float("nan"))


@pytest.mark.parametrize("name", ["kohya--pipeline", "kohya--single", "loha--layers", "mlx--llama"])
def test_diff_tells_whether_b_holds_the_update(tmp_path, name):
    case = AdapterCase(name)
    merged = save(tmp_path / "merged.safetensors", case.merged)
    held = ckptool.diff(case.base, merged, adapter=case.adapter, atol=1e-5)
    assert "B holds the adapter's update" in str(held.verdict)
    assert "B does not hold" in str(ckptool.diff(case.base, case.base, adapter=case.adapter).verdict)


def test_an_exported_pipeline_has_the_merged_parts(tmp_path):
    case = AdapterCase("kohya--pipeline")
    ckptool.export(case.base, f"{tmp_path}/merged/", adapter=case.adapter)
    assert (tmp_path / "merged/unet/diffusion_pytorch_model.safetensors").exists()
    case.check(ckptool.open(tmp_path / "merged"))


@pytest.mark.parametrize(("part", "prefix"), [("unet", "lora_unet_"), ("text_encoder_2", "lora_te2_")])
def test_one_part_takes_its_own_tensors_and_no_others(tmp_path, part, prefix):
    case = AdapterCase("kohya-original--pipeline")
    with pytest.raises(ckptool.UsageError, match=r"the base lacks \d+ of its \d+ modules: \"lora_te"):
        ckptool.open(case.base / part, adapter=case.adapter)
    own = {name: values for name, values in load(case.adapter).items() if name.startswith(prefix)}
    for name, tensor in ckptool.open(case.base / part, adapter=save(tmp_path / "a.safetensors", own)).items():
        assert_close(tensor[()], case.merged[f"{part}.{name}"])


def test_an_adapter_keeps_its_scale_when_its_text_encoders_are_left_out(tmp_path):
    case = AdapterCase("diffusers-metadata--pipeline")
    ckptool.export(case.adapter, tmp_path / "unet.safetensors", exclude="text_encoder*")
    for name, tensor in ckptool.open(case.base / "unet", adapter=tmp_path / "unet.safetensors").items():
        assert_close(tensor[()], case.merged[f"unet.{name}"])


def test_a_tokenizer_beside_a_lone_file_is_not_the_adapters(tmp_path):
    case = AdapterCase("loha--layers", tmp_path)
    (case.adapter / "tokenizer.json").write_text("{}")
    ckptool.export(case.base, f"{tmp_path}/merged/", adapter=case.adapter)
    assert [path.name for path in (tmp_path / "merged").iterdir()] == ["model.safetensors"]


def test_a_model_is_no_adapter(merge):
    with pytest.raises(ckptool.UsageError, match="none of its tensors is named as those of a LoRA"):
        merge({"q.weight": random(3, 4)}, {"q.weight": random(3, 4)})


def test_whole_differences_are_added_without_alpha(merge):
    base = {"model.diffusion_model.q.weight": random(3, 4), "model.diffusion_model.q.bias": random(3)}
    base |= {"model.diffusion_model.norm.weight": random(4), "model.diffusion_model.table": random(1, 2, 3)}
    adapter, update = lora("diffusion_model.q", 3, 4)
    differences = {"q.diff_b": random(3), "norm.diff": random(4), "table.diff": random(1, 2, 3)}
    adapter |= {f"diffusion_model.{name}": values for name, values in differences.items()}
    merged = merge(base, adapter | {"diffusion_model.q.alpha": np.array(6)}, adapter_scale=0.5)
    for (name, values), change in zip(base.items(), [3 * update, *differences.values()], strict=True):
        assert_close(merged[name][()], values + change / 2)


def test_flux_is_fused_in_one_naming_and_split_in_the_other(merge):
    parts = {"attn.to_q": range(4), "attn.to_k": range(4, 8), "attn.to_v": range(8, 12), "proj_mlp": range(12, 28)}
    fused = {"single_blocks.0.linear1.weight": random(28, 4), "final_layer.adaLN_modulation.1.weight": random(8, 4)}

    def split(tensors):
        linear, modulation = tensors.values()
        blocks = {f"single_transformer_blocks.0.{name}.weight": linear[rows] for name, rows in parts.items()}
        return blocks | {"norm_out.linear.weight": np.roll(modulation, 4, axis=0)}

    def adapt(tensors, rename, **spelling):
        made = {name: lora(rename(name[:-7]), *values.shape, **spelling) for name, values in tensors.items()}
        adapter = {key: values for factors, _ in made.values() for key, values in factors.items()}
        return adapter, {name: values + made[name][1] for name, values in tensors.items()}

    adapter, expected = adapt(fused, lambda module: f"lora_unet_{module.replace('.', '_')}")
    for name, tensor in merge(split(fused), adapter).items():
        assert_close(tensor[()], split(expected)[name])
    adapter, expected = adapt(split(fused), "transformer.{}".format, down="lora_A", up="lora_B")
    merged = merge(fused, adapter, "other.safetensors")
    for name, values in split({name: merged[name][()] for name in fused}).items():
        assert_close(values, expected[name])


@pytest.mark.parametrize(
    ("module", "down", "up", "weight"),
    [
        ("unet.a.attn1.processor", "to_out_lora.down", "to_out_lora.up", "a.attn1.to_out.0.weight"),
        ("unet.a.attn1.to_k", "lora.down", "lora.up", "a.attn1.to_k.weight"),
        ("text_encoder.text_model.fc1", "lora_linear_layer.down", "lora_linear_layer.up", "fc1.weight"),
        ("diffusion_model.blocks.0.self_attn.o", "lora_A", "lora_B", "blocks.0.attn1.to_out.0.weight"),
        ("lora_te_text_model_fc1", "lora_down", "lora_up", "state_dict.cond_stage_model.transformer.fc1.weight"),
        ("lora_te3_encoder_block_0_q", "lora_down", "lora_up", "text_encoder_2.encoder.block.0.q.weight"),
    ],
)
def test_other_spellings(merge, module, down, up, weight):
    adapter, update = lora(module, 3, 4, down, up)
    assert_close(merge({weight: np.zeros((3, 4), np.float32)}, adapter)[weight][()], update)


def test_open_clips_projection_is_transposed(merge):
    name, weight = "conditioner.embedders.1.model.text_projection", random(4, 4)
    adapter, update = lora("lora_te2_text_projection", 4, 4)
    assert_close(merge({name: weight}, adapter)[name][()], weight + update.T)


def test_a_float8_base_without_scales_gives_float32(merge):
    weight = random(3, 4).astype(ml_dtypes.float8_e4m3fn)
    adapter, update = lora("lora_unet_q", 3, 4)
    assert_close(merge({"q.weight": weight}, adapter)["q.weight"][()], weight.astype(np.float32) + update)


def test_codes_are_refused():
    with pytest.raises(ckptool.UsageError, match="quantized codes"):
        AdapterCase("mlx--llama-quantized").open(dequantize=False)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (lora("lora_unet_k", 3, 4)[0], 'lacks 1 of its 2 modules: "lora_unet_k"'),
        (lora("lora_unet_q", 3, 5)[0], r"down \[2, 5\], up \[3, 2\], and the base's weight is \[3, 4\]"),
        (lora("diffusion_model.q", 3, 4)[0], "both mean the base's"),
        (lora("lora_unet_a_b_c", 3, 4)[0], "could mean either"),
        ({"lora_unet_q.lora_up.weight": random(3, 1)}, "do not fit each other"),
        ({"lora_unet_q.oft_blocks": random(3)}, 'cannot be merged: "lora_unet_q.oft_blocks"'),
        ({"lora_unet_q.diff_b": random(3)}, 'q.bias": .* missing from the base'),
        ({"lora_unet_q.alpha": random(2)}, "an alpha is one number"),
        ({"lora_unet_q.dora_scale": random(5, 1)}, "does not fit"),
        ({"lora_unet_q.lokr_w1": random(3, 2), "lora_unet_q.lokr_w2": random(1, 2)}, "no use for it"),
        ({"lora_unet_q.hada_w1_a": random(3, 2)}, '"hada_w1_b" factor .* is missing'),
    ],
)
def test_every_tensor_is_used_or_the_adapter_is_refused(merge, more, words):
    base = dict.fromkeys(["q.weight", "a.b_c.weight", "a_b.c.weight"], random(3, 4))
    with pytest.raises(ckptool.CkptoolError, match=words):
        merge(base, lora("lora_unet_q", 3, 4)[0] | more)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_only_an_adapters_dots_decide_between_names_that_flatten_alike(merge, prefix):
    base = {f"{prefix}a.b.weight": random(3, 4), f"{prefix}a_b.weight": random(3, 4)}
    with pytest.raises(ckptool.UsageError, match="could mean either"):
        merge(base, lora("lora_unet_a_b", 3, 4)[0])
    for module in ("a.b", "a_b"):
        adapter, update = lora(f"unet.{module}", 3, 4)
        name = f"{prefix}{module}.weight"
        np.testing.assert_allclose(
            merge(base, adapter, f"{module}.safetensors")[name][()], base[name] + update, atol=1e-5
        )


def test_a_denoiser_and_a_text_encoder_may_both_lack_a_prefix(merge):
    base = {"mid.q.weight": random(3, 4), "text_model.fc.weight": random(3, 4)}
    (unet, first), (text, second) = lora("lora_unet_mid_q", 3, 4), lora("lora_te_text_model_fc", 3, 4)
    merged = merge(base, unet | text)
    for name, update in zip(base, (first, second), strict=True):
        np.testing.assert_allclose(merged[name][()], base[name] + update, atol=1e-5)


@pytest.mark.parametrize("spelling", [("lora_unet_q", 3, 4), ("diffusion_model.q", 3, 4, "lora_A", "lora_B")])
def test_a_converted_adapter_may_keep_pefts_file_name(merge, spelling):
    base, (adapter, update) = {"q.weight": random(3, 4)}, lora(*spelling)
    merged = merge(base, adapter, "adapter_model.safetensors")
    np.testing.assert_allclose(merged["q.weight"][()], base["q.weight"] + update, atol=1e-5)


def test_a_stray_key_is_refused_with_the_family(merge):
    adapter = lora("lora_unet_double_blocks_7_img_attn_proj", 3072, 3072)[0] | {"stray": random(2)}
    with pytest.raises(ckptool.UnsupportedError, match=r'"stray". It seems to be for Flux'):
        merge({"q.weight": random(3, 4)}, adapter)


def test_a_naming_that_is_not_translated_is_named_as_the_cause(merge):
    with pytest.raises(ckptool.UsageError, match="only one of the two has diffusers' names"):
        merge({"transformer_blocks.0.attn.to_q.weight": random(3, 4)}, lora("lora_unet_joint_blocks_0_qkv", 9, 4)[0])


def test_a_misfit_names_the_families(merge):
    module = "output_blocks.0.1.transformer_blocks.0.attn2.to_k"
    adapter, _ = lora(f"lora_unet_{module.replace('.', '_')}", 1280, 2048)
    with pytest.raises(ckptool.UsageError, match="seems to be for Stable Diffusion XL"):
        merge({"q.weight": random(3, 4)}, adapter)


@pytest.mark.parametrize(
    "names",
    [
        ["base_model.model.transformer.q.lora_A.weight", "base_model.model.transformer.q.lora_B.weight"],
        ["base_model.model.q.lokr_w1", "base_model.model.q.lokr_w2"],
        ["q.lora_A.weight", "q.lora_B.weight"],
        ["q.lora_a", "q.lora_b"],
    ],
)
def test_a_scale_that_stood_in_a_lost_config_is_not_guessed(merge, names):
    with pytest.raises(ckptool.MissingError, match="the adapter's scale is not known"):
        merge({"q.weight": random(4, 4)}, dict.fromkeys(names, random(2, 2)))


def test_mlx_lms_full_fine_tune_replaces_tensors(tmp_path, merge):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"fine_tune_type": "full", "lora_parameters": {}}))
    trained = random(3, 4)
    assert_close(merge({"q.weight": random(3, 4)}, {"q.weight": trained})["q.weight"][()], trained)


def test_a_pattern_gives_the_first_key_that_pefts_expression_matches():
    keys = ["1.0.q", r"b\.1.q", "^a.1.q", ".*1.k", "(q|v)_x", "q", "b.11.k", "k$", r"^b\.100\.q", "a.1.q_x", "v_x"]
    keys += [
        r"^(x\.)?a\.11?\.[qk]",
        r"b\.10*\.\w+",
        r"a.*0\.?k",
        r"zz|1\.q",
        r"(?i:B)\.1\.q",
        r"10{2}\.k",
        r"z?\d\.q_x",
    ]
    names = [f"{a}.{b}.{c}" for a in ("a", "b", "x.a") for b in ("1", "11", "100", "1.0") for c in ("q", "k", "q_x")]
    for _ in range(20):
        chosen = [str(key) for key in RANDOM.permutation(keys)[:6]]
        pattern = Pattern({key: key for key in chosen}, None, Expressions("config"))
        for name in names:
            assert pattern.look_up(name) == next((key for key in chosen if re.match(rf"(.*\.)?({key})$", name)), None)


def test_an_expression_for_each_module_is_not_tried_on_every_module(monkeypatch):
    expressions, tried = Expressions("config"), []
    match = expressions.match
    monkeypatch.setattr(expressions, "match", lambda *args: tried.append(args) or match(*args))
    pattern = Pattern({rf"^model\.layers\.{layer}\.(q|v)_proj": layer for layer in range(100)}, None, expressions)
    assert [pattern.look_up(f"model.layers.{layer}.v_proj") for layer in range(100)] == list(range(100))
    assert len(tried) == 100
