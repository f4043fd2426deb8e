"""An exported folder loads as the model that it passes for, or is not written. No rank passes for the model."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import ckptool
from tests.jobs.test_fit import get_model
from tests.support import pickles
from tests.support.adapters import ADAPTERS, AdapterCase, load
from tests.support.cases import FIXTURES, assert_same
from tests.support.files import save
from tests.support.jobs import command, in_steps
from tests.support.ranks import RULES, WHOLE, save_split
from tests.support.scenarios import contents, save_shards
from tests.support.servers import FileServer

LLAMA_FOLDER = ADAPTERS / "bases/llama"
LLAMA = load_file(LLAMA_FOLDER / "model.safetensors")
NET = {"fc.weight": np.arange(6, dtype=np.float32).reshape(2, 3), "fc.bias": np.ones(2, np.float32)}
OPTIMIZER = {"optimizer.state.0.exp_avg": np.zeros(3, np.float32)}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def under(prefix, tensors):
    return {prefix + name: values for name, values in tensors.items()}


def save_beside_config(tmp_path, tensors, folder=LLAMA_FOLDER):
    path = tmp_path / "in/last.safetensors"
    save(path, tensors)
    shutil.copy(folder / "config.json", path.parent)
    return path


def assert_holds(folder, expected):
    loaded = load_file(folder / "model.safetensors")
    assert loaded.keys() == expected.keys()
    for name, values in expected.items():
        assert_same(loaded[name], values)


@pytest.mark.parametrize("prefix", ["model.", "state_dict.llm.", "module._orig_mod.", "llm.", "base_model.model."])
@pytest.mark.parametrize("model", [False, True])
def test_a_folder_gets_the_model_under_the_names_of_its_config(tmp_path, out, prefix, model):
    path = save_beside_config(tmp_path, under(prefix, LLAMA) | OPTIMIZER)
    rows = ckptool.export(path, f"{out}/", model=model)
    assert_holds(out, LLAMA)
    assert {row.name: row.source for row in rows} == {name: prefix + name for name in LLAMA}


@pytest.mark.parametrize("exclude", [(), "optimizer.*", "model.extra", "extra"])
def test_a_training_checkpoint_gives_its_model_to_a_folder_without_a_config(out, exclude):
    extra = {"extra": np.ones(2)} if "extra" in exclude else {}
    ckptool.export(under("model.", NET | extra) | OPTIMIZER, f"{out}/", exclude=exclude)
    assert_holds(out, NET)


def test_an_attribute_that_holds_a_model_of_transformers_goes_without_a_config(out):
    ckptool.export(under("state_dict.llm.", LLAMA) | OPTIMIZER, f"{out}/")
    assert_holds(out, LLAMA)


def test_lightnings_attribute_goes_whatever_the_model_in_it_is(tmp_path, out):
    clip = under("text_model.encoder.layers.0.self_attn.q_proj.", {"weight": NET["fc.weight"]})
    state = {f"model.{name}": pickles.tensor(values) for name, values in clip.items()}
    ckptool.export(
        pickles.save(tmp_path / "last.ckpt", {"state_dict": state, "pytorch-lightning_version": "2.6"}), f"{out}/"
    )
    assert_holds(out, clip)


def test_the_model_is_found_among_modules_unless_there_are_two(tmp_path, out):
    vision = under("vision.blocks.0.", NET)
    path = save_beside_config(tmp_path, under("llm.", LLAMA) | under("ref_model.", LLAMA) | vision)
    with pytest.raises(ckptool.UsageError, match=r'several models, under "llm\.", "ref_model\."'):
        ckptool.export(path, f"{out}/")
    ckptool.export(path, f"{out}/", exclude="ref_model.*")
    assert_holds(out, LLAMA | vision)


@pytest.mark.parametrize(("embedding", "layers"), [("tok_embeddings", "layers"), ("token_embd", "blk")])
def test_the_names_of_another_library_do_not_fit(tmp_path, out, embedding, layers):
    tensors = {f"{embedding}.weight": LLAMA["model.embed_tokens.weight"]}
    tensors |= under(f"{layers}.0.", NET) | under(f"{layers}.1.", NET)
    with pytest.raises(ckptool.UsageError, match="not as in transformers"):
        ckptool.export(save_beside_config(tmp_path, tensors), f"{out}/")


def test_a_selection_goes_by_the_stored_names(out):
    tensors = under("model.", NET) | under("ema.", NET) | OPTIMIZER
    assert {row.source for row in ckptool.export(tensors, f"{out}/", "ema.*", rename=r"^ema\.=")} == set(
        under("ema.", NET)
    )
    assert {row.name for row in ckptool.export(tensors, f"{out}/", "*", force=True)} == tensors.keys()


def test_a_plain_model_keeps_all_its_tensors_and_names(out):
    tensors = under("model.", NET) | under("ema.", NET)
    ckptool.export(tensors, f"{out}/")
    assert_holds(out, tensors)


def test_the_users_own_names_are_not_changed(tmp_path, out):
    with pytest.raises(ckptool.UsageError, match=re.escape(r"Add `rename='^llm\.='`")):
        ckptool.export(LLAMA_FOLDER, f"{out}/", rename="^=llm.")


@pytest.mark.parametrize(
    "options",
    [
        ["--exclude", "model.layers.1.*"],
        ["--exclude", "model.layers.*"],
        ["--exclude", "*.q_proj.*"],
        ["--exclude", "*norm.weight"],
        ["--exclude", "*.embed_tokens.*"],
        ["--select", "model.norm.weight"],
        ["--select", "*[:2]"],
    ],
    ids=" ".join,
)
def test_a_subset_goes_into_a_file_and_not_into_a_folder(tmp_path, out, options):
    assert "A single file" in command("export", LLAMA_FOLDER, f"{out}/", *options, code=2).stderr.decode()
    assert not list(tmp_path.iterdir())
    command("export", LLAMA_FOLDER, tmp_path / "part.safetensors", *options)


@pytest.mark.parametrize(
    ("architecture", "glob"),
    [
        ("MixtralForCausalLM", "*.experts.*"),
        ("MambaForCausalLM", "*.A_log"),
        ("BertModel", "*.bias"),
        ("BertModel", "*.position_embeddings.*"),
        ("T5ForConditionalGeneration", "decoder.*"),
        ("WhisperForConditionalGeneration", "*.encoder_attn.*"),
        ("LlavaForConditionalGeneration", "vision_tower.*"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "llm."])
def test_a_folder_loses_no_weight_of_any_architecture(tmp_path, out, architecture, glob, prefix):
    model = get_model(architecture)
    path = save(tmp_path / "in/last.safetensors", under(prefix, dict.fromkeys(model["shapes"], np.ones((1, 1, 1)))))
    (tmp_path / "in/config.json").write_text(json.dumps(model["config"]))
    with pytest.raises(ckptool.UsageError, match="the selection leaves it out"):
        ckptool.export(path, f"{out}/", exclude=prefix + glob)
    assert {row.name for row in ckptool.export(path, f"{out}/")} == model["shapes"].keys()


def test_what_the_config_does_not_promise_may_be_left_out(tmp_path, out):
    extra = under("teacher.", LLAMA) | {"model.layers.0.adapter.up.weight": np.ones((2, 2))}
    ckptool.export(save_beside_config(tmp_path, LLAMA | extra), f"{out}/", exclude=["teacher.*", "*.adapter.*"])
    assert_holds(out, LLAMA)


def test_the_config_that_force_keeps_counts(tmp_path, out):
    out.mkdir()
    shutil.copy(LLAMA_FOLDER / "config.json", out)
    before = contents(out)
    with pytest.raises(ckptool.UsageError, match="would not fit"):
        ckptool.export(LLAMA, f"{out}/", exclude="model.layers.1.*", force=True)
    assert contents(out) == before

    path = save(tmp_path / "in/last.safetensors", under("llm.", LLAMA))
    in_steps(lambda run: ckptool.export(path, f"{out}/", force=True, run=run), tmp_path / "state", block_bytes=20_000)
    assert_holds(out, LLAMA)


def test_each_part_of_a_pipeline_must_fit_its_own_config(tmp_path, out):
    pipeline = tmp_path / "pipeline"
    save(pipeline / "text_encoder/model.safetensors", under("module.", LLAMA))
    shutil.copy(LLAMA_FOLDER / "config.json", pipeline / "text_encoder")
    save(pipeline / "unet/diffusion_pytorch_model.safetensors", under("blocks.0.ff.", NET) | under("blocks.1.ff.", NET))
    (pipeline / "unet/config.json").write_text('{"_class_name": "UNet", "_diffusers_version": "0.30"}')
    (pipeline / "model_index.json").write_text(json.dumps({"text_encoder": ["a", "A"], "unet": ["b", "B"]}))
    for part, glob in {"text_encoder": "*.layers.1.*", "unet": "*.blocks.1.*"}.items():
        with pytest.raises(ckptool.UsageError, match=f"config of {part}"):
            ckptool.export(pipeline, f"{out}/", exclude=glob)
    ckptool.export(pipeline, f"{out}/")
    assert_holds(out / "text_encoder", LLAMA)


def test_copied_codes_are_judged_as_their_weights(tmp_path, out):
    folder = FIXTURES / "quantized/gptq-auto-round"
    stored = load_file(folder / "model.safetensors")
    codes = {name.removeprefix("int4."): values for name, values in stored.items() if name.startswith("int4.")}
    tensors = under("model.layers.0.mlp.up_proj.", codes)
    save(tmp_path / "in/model.safetensors", tensors)
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "llama", "num_hidden_layers": 1}
    (tmp_path / "in/config.json").write_text(json.dumps(config | {"intermediate_size": 8}))
    with pytest.raises(ckptool.UsageError, match=r"up_proj\.weight.* its shape is \[32, 64\]"):
        ckptool.export(tmp_path / "in", f"{out}/")
    (tmp_path / "in/config.json").write_text(json.dumps(config | {"intermediate_size": 32}))
    ckptool.export(tmp_path / "in", f"{out}/")
    assert_holds(out, tensors)


def wrap_as_peft(case, adapter_names=("default",)):
    """Return what `state_dict()` gives for the PEFT model of an adapter and its base."""
    adapter = {name.removeprefix("base_model.model."): values for name, values in load(case.adapter).items()}
    targets = {name.partition(".lora_")[0] for name in adapter}
    tensors = {}
    for name, values in load(case.base).items():
        module, _, last = name.rpartition(".")
        tensors[f"{module}.base_layer.{last}" if module in targets else name] = values
    for adapter_name in adapter_names:
        tensors |= {re.sub(r"\.lora_\w+", rf"\g<0>.{adapter_name}", name): adapter[name] for name in adapter}
    return under("base_model.model.", tensors)


@pytest.mark.parametrize("prefix", ["", "llm.", "state_dict.llm."])
@pytest.mark.parametrize("name", ["plain", "dora"])
def test_a_peft_models_own_adapter_is_merged(tmp_path, out, name, prefix):
    case = AdapterCase(name)
    path = save_beside_config(tmp_path, under(prefix, wrap_as_peft(case)) | OPTIMIZER, case.base)
    with pytest.raises(ckptool.UsageError, match=r"put its adapter_config\.json"):
        ckptool.export(path, f"{out}/")
    shutil.copy(case.adapter / "adapter_config.json", path.parent)
    in_steps(lambda run: ckptool.export(path, f"{out}/", run=run), tmp_path / "state", block_bytes=20_000)
    case.check(ckptool.open(out))
    assert not (out / "adapter_config.json").exists()


def test_a_peft_models_adapter_is_dropped_only_on_request(tmp_path, out):
    case = AdapterCase("plain")
    path = save_beside_config(tmp_path, wrap_as_peft(case, ["default", "other"]), case.base)
    shutil.copy(case.adapter / "adapter_config.json", path.parent)
    with pytest.raises(ckptool.UnsupportedError, match="several adapters: default, other"):
        ckptool.export(path, f"{out}/")
    with pytest.raises(ckptool.UsageError, match="not merged"):
        ckptool.export(path, f"{out}/", exclude="*.other.*")
    ckptool.export(path, f"{out}/", exclude="*.lora_*")
    assert_holds(out, load(case.base))


def test_a_state_is_refused_once_the_scale_has_changed(tmp_path, out):
    case = AdapterCase("plain", tmp_path)
    path = save(case.adapter / "last.safetensors", wrap_as_peft(case))
    with pytest.raises(ckptool.StoppedError):
        ckptool.export(path, f"{out}/", run=ckptool.Run(tmp_path / "state", max_bytes=1, block_bytes=500))
    case.configure(lora_alpha=1234)
    with pytest.raises(ckptool.StateError, match=r"adapter_config\.json has changed"):
        ckptool.export(path, f"{out}/", run=ckptool.Run(tmp_path / "state", block_bytes=500))


@pytest.mark.parametrize("is_alone", [False, True])
def test_one_shard_is_no_folder(tmp_path, out, is_alone):
    shard = save_shards(tmp_path / "in", NET) / "model-00001-of-00002.safetensors"
    if is_alone:
        shard = shutil.copy(shard, tmp_path)
    with pytest.raises(ckptool.UsageError, match=r"one of 2 shards.* A single file"):
        ckptool.export(shard, f"{out}/")
    assert len(ckptool.export(shard, out)) == 1


@pytest.mark.parametrize(
    "pattern",
    [
        "consolidated.{:02}.pth",
        "mp_rank_{:02}/model_optim_rng.pt",
        "mp_rank_00_{:03}/model_optim_rng.pt",
        "mp_rank_{:02}_model_states.pt",
        "model{}-mp3.pt",
        "step100_rank{}.pt",
        "tp_{}/model.pt",
        "pp{}.pt",
    ],
)
@pytest.mark.parametrize("rank", [0, 2])
def test_one_rank_is_exported_only_by_selecting_its_tensors(tmp_path, out, pattern, rank):
    save_split(tmp_path / "in" / pattern)
    path = tmp_path / "in" / pattern.format(rank)
    for output, options in [
        (out, {}),
        (out, {"select": "w*"}),
        (out, {"select": "*", "model": True}),
        (f"{out}/", {"select": "*"}),
    ]:
        with pytest.raises(ckptool.UsageError, match="one rank's share"):
            ckptool.export(path, output, **options)
    assert not out.exists()
    ckptool.export(path, out, "*")
    assert_same(load_file(out)["wq.weight"], np.array_split(WHOLE["wq.weight"], 3)[rank])


def test_ranks_are_joined_only_all_together(tmp_path, out):
    save_split(tmp_path / "in/consolidated.{:02}.pth")
    with pytest.raises(ckptool.UsageError, match="some ranks' shares"):
        ckptool.export(tmp_path / "in/consolidated.0[01].pth", out, join=RULES)
    with FileServer(tmp_path / "in") as server, pytest.raises(ckptool.UsageError, match="`join=`"):
        ckptool.export(f"{server.url}/consolidated.00.pth", out)
    ckptool.export(tmp_path / "in", f"{out}/", join=RULES)
    assert_holds(out, WHOLE)


@pytest.mark.parametrize("pattern", ["ranks-fsdp-tp/model_*rank_0.pt", "ranks-zero3/**/*rank_0_*optim_states.pt"])
def test_a_file_that_says_that_it_is_a_rank_is_refused_under_any_name(tmp_path, out, pattern):
    path = shutil.copy(min((FIXTURES / "checkpoints").glob(pattern)), tmp_path / "model.pt")
    with pytest.raises(ckptool.UsageError, match="Name the folder of all"):
        ckptool.export(path, out)


@pytest.mark.parametrize(
    "names",
    [
        ["consolidated.00.safetensors"],
        ["mp_rank_00/model.safetensors"],
        ["model0-mp1.safetensors"],
        ["lora_rank8.safetensors", "lora_rank16.safetensors", "lora_rank0.safetensors"],
        ["run_tp1/model.safetensors", "run_tp2/model.safetensors"],
        ["rank0_step1.safetensors", "rank0_step0.safetensors"],
    ],
    ids=lambda names: names[0],
)
def test_a_whole_model_may_be_named_like_a_rank(tmp_path, out, names):
    paths = [save(tmp_path / "in" / name, {"fc.weight": NET["fc.weight"] + n}) for n, name in enumerate(names)]
    ckptool.export(paths[0], f"{out}/")
    assert_holds(out, {"fc.weight": NET["fc.weight"]})


def test_each_rank_may_have_saved_the_whole_model(tmp_path, out):
    for rank in range(2):
        pickles.save(tmp_path / f"rank{rank}.pt", {name: pickles.tensor(values) for name, values in NET.items()})
    ckptool.export(tmp_path / "rank1.pt", f"{out}/")
    assert_holds(out, NET)
