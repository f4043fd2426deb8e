"""What `info` says of adapters, and of the families of diffusion models, whose shapes are diffusers' own."""

import json
import lzma
import re
import subprocess
import sys

import gguf
import numpy as np
import pytest

import ckptool
from ckptool.assembly.families import find_family
from tests.support.adapters import ADAPTERS
from tests.support.cases import FIXTURES
from tests.support.files import save
from tests.support.servers import FileServer
from tests.support.terminal import on_terminal

MODELS = json.loads(lzma.decompress((FIXTURES / "families.json.xz").read_bytes()))
FAMILIES = {
    "sd1": "Stable Diffusion 1",
    "sd2": "Stable Diffusion 2",
    "sdxl": "Stable Diffusion XL",
    "sd3": "Stable Diffusion 3",
    "sd3.5-large": "Stable Diffusion 3",
    "flux": "Flux",
    "wan-1.3b": "Wan",
    "wan-14b": "Wan",
}
DIALECTS = {
    "kohya": lambda rows, columns: {"lora_down.weight": (4, columns), "lora_up.weight": (rows, 4), "alpha": ()},
    "diffusers": lambda rows, columns: {"lora_A.weight": (4, columns), "lora_B.weight": (rows, 4)},
    "loha": lambda rows, columns: {
        "hada_w1_a": (rows, 4),
        "hada_w1_b": (4, columns),
        "hada_w2_a": (rows, 4),
        "hada_w2_b": (4, columns),
    },
    "lokr": lambda rows, columns: {"lokr_w1": (2, 8), "lokr_w2_a": (rows // 2, 4), "lokr_w2_b": (4, columns // 8)},
}


def adapter_shapes(shapes, dialect):
    """The shapes of an adapter on every linear layer."""
    adapter = {}
    for name, shape in shapes.items():
        if name.endswith(".weight") and len(shape) == 2:
            module = name.removesuffix(".weight")
            module = f"transformer.{module}" if dialect == "diffusers" else f"lora_unet_{module.replace('.', '_')}"
            adapter |= {f"{module}.{part}": size for part, size in DIALECTS[dialect](*shape).items()}
    return adapter


def lora(module, rank, alpha):
    down, up = np.ones((rank, 8), np.float32), np.ones((8, rank), np.float32)
    return {f"{module}.lora_down.weight": down, f"{module}.lora_up.weight": up, f"{module}.alpha": np.float16(alpha)}


@pytest.mark.parametrize("model", MODELS)
def test_a_model_and_its_adapters_are_named_rightly_or_not_at_all(model):
    shapes = {name: tuple(shape) for name, shape in MODELS[model].items()}
    assert find_family(shapes) == FAMILIES.get(model)
    for dialect in DIALECTS:
        assert find_family(adapter_shapes(shapes, dialect)) == FAMILIES.get(model)


@pytest.mark.parametrize(
    ("module", "blocks", "shape", "family"),
    [
        ("output_blocks.{}.1.transformer_blocks.0.attn2.to_k", 6, (1280, 768), "Stable Diffusion 1"),
        ("input_blocks.{}.1.transformer_blocks.0.attn2.to_k", 9, (1280, 768), None),  # Attention in every block
        ("joint_blocks.{}.x_block.attn.qkv", 24, (4608, 1536), "Stable Diffusion 3"),
        ("double_blocks.{}.img_attn.qkv", 19, (9216, 3072), "Flux"),
        ("double_blocks.{}.img_attn_qkv", 20, (9216, 3072), None),  # HunyuanVideo
        ("blocks.{}.self_attn.q", 30, (1536, 1536), "Wan"),
        ("layers.{}.self_attn.q_proj", 40, (5120, 5120), None),  # Llama 2
    ],
)
def test_the_original_namings(module, blocks, shape, family):
    shapes = {f"{module.format(number)}.weight": shape for number in range(blocks)}
    assert find_family({f"model.diffusion_model.{name}": size for name, size in shapes.items()}) == family
    assert find_family(adapter_shapes(shapes, "kohya")) == family


@pytest.mark.parametrize("model", FAMILIES)
@pytest.mark.parametrize("blocks", ["0", "[0-2]", "[17]"])
def test_a_few_blocks_have_the_family(model, blocks):
    pattern = rf"(down_blocks\.1.*transformer_|single_transformer_|transformer_|)blocks\.{blocks}\."
    pattern = r"down_blocks\.1" if model in ("sd1", "sd2") else pattern
    shapes = {name: tuple(shape) for name, shape in MODELS[model].items() if re.match(pattern, name)}
    assert find_family(shapes) == find_family(adapter_shapes(shapes, "kohya")) == FAMILIES[model]


FLUX_QKV = {"double_blocks.0.img_attn.qkv.weight": (9216, 3072)}
SD1_KEYS = {"input_blocks.2.1.transformer_blocks.0.attn2.to_k.weight": (320, 768)}


@pytest.mark.parametrize(
    ("shapes", "family"),
    [
        (SD1_KEYS, "Stable Diffusion 1"),
        (dict.fromkeys(SD1_KEYS, (320, 1024)), "Stable Diffusion 2"),
        ({"conditioner.embedders.1.model.transformer.resblocks.9.mlp.c_proj.bias": (1280,)}, "Stable Diffusion XL"),
        ({"joint_blocks.0.context_block.adaLN_modulation.1.bias": (9216,)}, "Stable Diffusion 3"),
        ({"joint_blocks.37.x_block.mlp.fc1.weight": (9728, 2432)}, "Stable Diffusion 3"),
        ({"double_blocks.0.img_attn.norm.key_norm.scale": (128,), "final_layer.linear.weight": (64, 3072)}, "Flux"),
        ({"head.modulation": (1, 2, 5120)}, "Wan"),
        ({"blocks.3.self_attn.q.diff": (1536, 1536)}, "Wan"),
        ({"output_blocks.11.0.skip_connection.weight": (320, 640, 1, 1)}, None),  # Stable Diffusion 1 or 2
        (SD1_KEYS | {"zero_convs.0.0.weight": (320, 320, 1, 1)}, None),  # A ControlNet
        (FLUX_QKV | {"single_blocks.0.linear1.weight": (27648, 3072)}, None),  # Flux 2 klein
        (FLUX_QKV | {"double_blocks.19.img_attn.qkv.weight": (9216, 3072)}, None),
        (FLUX_QKV | SD1_KEYS, None),
    ],
)
def test_one_marker_is_enough_unless_it_is_contradicted(shapes, family):
    assert find_family(shapes) == family
    assert find_family({f"model.diffusion_model.{name}": shape for name, shape in shapes.items()}) == family


def test_a_whole_model_of_another_depth_has_no_family():
    kept = {name: tuple(shape) for name, shape in MODELS["flux"].items() if not re.search(r"blocks\.\d\d", name)}
    assert find_family(kept) is None


def test_a_quantized_gguf_has_the_family_of_its_values(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "sd1")
    codes = gguf.quantize(np.ones((1280, 768), np.float32), gguf.GGMLQuantizationType.Q4_0)
    name = "output_blocks.3.1.transformer_blocks.0.attn2.to_k.weight"
    writer.add_tensor(name, codes, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert ckptool.info(tmp_path / "model.gguf").model.family == "Stable Diffusion 1"
    assert "family      Stable Diffusion 1\n" in on_terminal("info", tmp_path / "model.gguf")


@pytest.mark.parametrize(("dialect", "kind"), [(name, name if "lo" in name else "lora") for name in DIALECTS])
def test_each_dialect_has_its_kind_rank_and_family(dialect, kind):
    shapes = {name: shape for name, shape in MODELS["sdxl"].items() if re.match(r"up_blocks\.0.*blocks\.0\.", name)}
    model = ckptool.info({name: np.ones(shape) for name, shape in adapter_shapes(shapes, dialect).items()}).model
    assert (model.family, model.adapter.kind, model.adapter.rank) == ("Stable Diffusion XL", kind, 4)
    assert model.adapter.alpha == (1 if dialect == "kohya" else None)


def test_the_tensors_give_ranges_whatever_the_settings_say(tmp_path):
    path = save(
        tmp_path / "a.safetensors", lora("lora_unet_a", 2, 0.5) | lora("lora_unet_b", 4, 8), {"ss_network_alpha": "8"}
    )
    (tmp_path / "adapter_config.json").write_text('{"r": 64, "lora_alpha": 64}')
    assert ckptool.info(path).model.adapter == ckptool.Adapter(kind="lora", rank_range=(2, 4), alpha_range=(0.5, 8))
    assert "adapter     LoRA, rank 2 to 4, alpha 0.5 to 8\n" in on_terminal("info", path)


def test_many_remote_alphas_are_not_fetched(tmp_path):
    arrays = {name: values for number in range(40) for name, values in lora(f"m{number}", 2, 1).items()}
    save(tmp_path / "a.safetensors", arrays, {"ss_network_alpha": "1.0"})
    with FileServer(tmp_path) as server:
        assert ckptool.info(f"{server.url}/a.safetensors").model.adapter.alpha == 1
        assert len(server.requests) < 20


def test_diffusers_keeps_an_alpha_for_each_part(tmp_path):
    arrays = {"unet.to_q.lora_A.weight": np.ones((4, 8)), "unet.to_q.lora_B.weight": np.ones((8, 4))}
    settings = {"unet.lora_alpha": 6, "unet.alpha_pattern": {"to_k": 9}, "text_encoder.lora_alpha": 2}
    path = save(tmp_path / "a.safetensors", arrays, {"lora_adapter_metadata": json.dumps(settings)})
    assert ckptool.info(path).model.adapter.alpha_range == (2, 9)


def test_mlx_has_transposed_factors_and_a_scale(tmp_path):
    save(tmp_path / "adapters.safetensors", {"h.q_proj.lora_a": np.ones((8, 2)), "h.q_proj.lora_b": np.ones((2, 8))})
    config = {"model": "base", "fine_tune_type": "lora", "lora_parameters": {"rank": 2, "scale": 20.0}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert ckptool.info(tmp_path).model.adapter == ckptool.Adapter("base", 2, 40, ["q_proj"], "lora")


def test_a_pipe_has_the_kind_and_the_trigger_words(tmp_path):
    path = save(tmp_path / "a.safetensors", lora("m", 2, 1), {"modelspec.trigger_phrase": "ohwx"})
    result = subprocess.run([sys.executable, "-m", "ckptool", "info", path], capture_output=True, text=True, check=True)
    assert result.stdout.endswith("adapter_kind\tlora\ntrigger\tohwx\n")


def test_the_kinds_of_peft():
    assert ckptool.info(ADAPTERS / "cases/plain").model.adapter.kind == "lora"
    assert ckptool.info(ADAPTERS / "cases/dora").model.adapter.kind == "dora"


def test_a_model_with_an_alpha_or_a_diff_is_no_adapter():
    assert ckptool.info({"a.weight": np.ones(2), "a.alpha": np.ones(()), "b.diff": np.ones(2)}).model is None
    assert ckptool.info({"a.diff": np.ones(2), "a.diff_b": np.ones(2)}).model.adapter.kind == "diff"


FOLDERS = '{"10_sks dog": {"n_repeats": 10, "img_count": 8}}'


@pytest.mark.parametrize(
    ("metadata", "words", "tags"),
    [
        ({"modelspec.trigger_phrase": "ohwx, oil paint"}, ["ohwx", "oil paint"], None),
        ({"ss_dataset_dirs": FOLDERS}, None, ["sks dog"]),
        (
            {"ss_dataset_dirs": FOLDERS, "ss_tag_frequency": '{"10_sks dog": {"a": 3, "b": 4, "c": 8}}'},
            None,
            ["c", "b"],
        ),
        ({"ss_tag_frequency": '{"1_x": {"x": 1}, "r": {"dog": 99}}', "ss_reg_dataset_dirs": '{"r": {}}'}, None, ["x"]),
        ({"ss_tag_frequency": '{"images": {"a dog sits": 1, "a dog runs": 1}}'}, None, None),
        ({"ss_tag_frequency": '{"a": [1], "b": {"c": "many"}}', "ss_dataset_dirs": "{"}, None, None),
    ],
)
def test_tags_are_not_passed_off_as_trigger_words(tmp_path, metadata, words, tags):
    path = save(tmp_path / "a.safetensors", lora("m", 2, 1), metadata)
    adapter = ckptool.info(path).model.adapter
    assert (adapter.trigger_words, adapter.common_tags) == (words, tags)
    assert ("trigger     not recorded" in on_terminal("info", path)) == bool(tags)


@pytest.mark.parametrize(
    ("name", "side_files", "exported"),
    [
        ("adapters", ["adapter_config.json"], "adapters"),
        ("0000100_adapters", ["adapter_config.json"], "adapters"),
        ("pytorch_lora_weights", [], "pytorch_lora_weights"),
    ],
)
def test_an_exported_adapter_is_one_that_its_library_finds(tmp_path, name, side_files, exported):
    path = save(tmp_path / f"in/{name}.safetensors", {"q.lora_a": np.ones((8, 2)), "q.lora_b": np.ones((2, 8))})
    for side_file in side_files:
        (tmp_path / "in" / side_file).write_text('{"lora_parameters": {"scale": 20.0}}')
    report = ckptool.export(path, f"{tmp_path}/out/")
    assert {file.name for file in (tmp_path / "out").iterdir()} == {f"{exported}.safetensors", *side_files}
    assert ckptool.info(tmp_path / "out").model == ckptool.info(path).model
    assert not any("transformers" in note for note in report.notes)
