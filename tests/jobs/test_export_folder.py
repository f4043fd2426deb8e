"""An exported folder has what transformers needs, and nothing of the user's is lost to it."""

import json
import logging
import os
import shutil
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file

import ckptool
from ckptool.conventions import is_embedding
from ckptool.jobs.export import folder as folder_planning
from tests.support.adapters import AdapterCase
from tests.support.cases import Case, assert_same
from tests.support.files import save
from tests.support.jobs import command, in_steps
from tests.support.quantized import QuantizedCase
from tests.support.scenarios import contents
from tests.support.servers import FileServer

WEIGHTS = {"a": np.arange(300, dtype=np.float32), "b": np.ones(300, np.float32)}
CONFIG = {"model_type": "llama", "torch_dtype": "float32", "text_config": {"dtype": "float32"}}
SIDE_FILES = ["generation_config.json", "merges.txt", "preprocessor_config.json", "tokenizer.json"]
TRAINER_FILES = ["trainer_state.json", "training_args.bin", "scheduler.pt", "zero_to_fp32.py", "latest"]


@pytest.fixture(autouse=True)
def notes(caplog):
    caplog.set_level(logging.INFO, "ckptool")


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "run/checkpoint-5"
    save(folder / "model.safetensors", WEIGHTS)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    for name in SIDE_FILES + TRAINER_FILES:
        (folder / name).write_text(json.dumps({"name": name}))
    return folder / "model.safetensors"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def save_pipeline(folder):
    save(folder / "unet/diffusion_pytorch_model.safetensors", WEIGHTS)
    save(folder / "text_encoder/model.safetensors", WEIGHTS)
    parts = {"unet": "UNet", "text_encoder": "Text", "scheduler": "Scheduler", "tokenizer": "Tokenizer"}
    files = {
        "model_index.json": {part: ["library", name] for part, name in parts.items()},
        "unet/config.json": {"_diffusers_version": "0.30"},
        "text_encoder/config.json": {"model_type": "clip", "dtype": "float32"},
        "scheduler/scheduler_config.json": {},
        "tokenizer/vocab.json": {},
    }
    return write_files(folder, files)


def save_sentence_model(folder, first=""):
    save(folder / first / "model.safetensors", WEIGHTS)
    save(folder / "2_Router/query_0_Dense/model.safetensors", {"linear.weight": np.ones((2, 2))})
    write_files(folder / first, {"config.json": CONFIG, "sentence_bert_config.json": {}, "vocab.txt": "a"})
    files = {
        "modules.json": [{"path": path} for path in (first, "1_Pooling", "2_Router", "3_Normalize")],
        "config_sentence_transformers.json": {},
        "1_Pooling/config.json": {"pooling_mode": "cls"},
        "2_Router/router_config.json": {"types": {"query_0_Dense": "sentence_transformers.models.Dense"}},
    }
    return write_files(folder, files)


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def test_a_folder_gets_the_models_files_and_not_the_trainers(source, out):
    command("export", source, f"{out}/")
    assert sorted(os.listdir(out)) == sorted(["config.json", "model.safetensors", *SIDE_FILES])
    for name in ["config.json", *SIDE_FILES]:
        assert (out / name).read_bytes() == (source.parent / name).read_bytes()
    assert_same(load_file(out / "model.safetensors")["a"], WEIGHTS["a"])


def test_a_dry_run_names_the_files_and_writes_nothing(source, out, caplog):
    assert {row.file for row in ckptool.export(source, f"{out}/", dry_run=True)} == {"model.safetensors"}
    assert "tokenizer.json" in caplog.text
    assert not out.exists()


def test_a_large_model_is_sharded_and_force_leaves_no_shard_behind(source, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(folder_planning, "DEFAULT_MAX_SHARD_BYTES", 2000)
        ckptool.export(source, f"{out}/")
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    assert sorted(path.name for path in out.glob("model*")) == [*shards, "model.safetensors.index.json"]
    ckptool.export(source, f"{out}/", force=True)
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]


@pytest.mark.parametrize(("dtype", "in_config"), [("bf16", "bfloat16"), ("float8_e4m3fn", "float32")])
def test_the_configs_dtype_follows_the_weights(source, out, dtype, in_config):
    (source.parent / "config.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(CONFIG).encode() + b"\r\n")
    ckptool.export(source, f"{out}/", dtype=dtype)
    expected = CONFIG | {"torch_dtype": in_config, "text_config": {"dtype": in_config}}
    assert json.loads((out / "config.json").read_bytes()) == expected


def test_a_damaged_config_is_refused(source, out):
    (source.parent / "config.json").write_text("{")
    with pytest.raises(ckptool.CorruptError, match=r"config\.json"):
        ckptool.export(source, f"{out}/")
    assert not out.exists()


def test_the_config_names_no_file_of_the_source(source, out):
    (source.parent / "config.json").write_text(json.dumps(CONFIG | {"transformers_weights": "other.safetensors"}))
    ckptool.export(source, f"{out}/")
    assert read_config(out) == CONFIG


def test_a_second_export_has_nothing_to_warn_of(source, out, caplog):
    for _ in range(2):
        ckptool.export(source, f"{out}/", dtype="float16", force=True)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_state_is_refused_once_a_side_file_has_changed(source, out, tmp_path):
    with pytest.raises(ckptool.StoppedError):
        ckptool.export(source, f"{out}/", run=ckptool.Run(tmp_path / "state", max_bytes=1, block_bytes=500))
    (source.parent / "tokenizer.json").write_text("another")
    with pytest.raises(ckptool.StateError, match=r"tokenizer\.json has changed"):
        ckptool.export(source, f"{out}/", run=ckptool.Run(tmp_path / "state", block_bytes=500))


def test_the_sources_folder_and_a_file_are_refused_as_the_output(source):
    before = contents(source.parent)
    for path in (source.parent, source, source.parent / "config.json"):
        with pytest.raises(ckptool.UsageError, match=r"one of the inputs|exists as a file"):
            ckptool.export(source, f"{path}/", force=True)
    assert contents(source.parent) == before


def test_the_tokenizer_may_lie_above_the_step_but_a_scripts_config_is_not_taken(tmp_path, out):
    save(tmp_path / "run/checkpoint-5/model.safetensors", WEIGHTS)
    (tmp_path / "run/config.json").write_text('{"learning_rate": 0.1}')
    (tmp_path / "run/vocab.txt").write_text("a")
    ckptool.export(tmp_path / "run", f"{out}/")
    assert sorted(os.listdir(out)) == ["model.safetensors", "vocab.txt"]


@pytest.mark.parametrize(("case", "subfolder"), [("ranks-zero3", "global_step2"), ("dcp-grid", "pytorch_model_fsdp_0")])
def test_a_distributed_save_has_its_files_in_the_folder_above(tmp_path, out, case, subfolder):
    path = shutil.copytree(ckptool.open(Case(case).path).path, tmp_path / "checkpoint-2" / subfolder)
    (path.parent / "config.json").write_text(json.dumps(CONFIG))
    ckptool.export(path, f"{out}/")
    assert read_config(out) == CONFIG


def test_custom_code_comes_along_with_what_it_imports(source, out):
    auto_map = {"AutoModel": "modeling_x.X", "AutoConfig": "../../elsewhere.Y"}
    (source.parent / "config.json").write_text(json.dumps({"auto_map": auto_map}))
    (source.parent / "modeling_x.py").write_text("from .layers import L\nfrom .absent import A\n")
    (source.parent / "layers.py").write_text("from .modeling_x import X\n")
    ckptool.export(source, f"{out}/")
    assert sorted(path.name for path in out.glob("*.py")) == ["layers.py", "modeling_x.py"]


def test_arrays_in_memory_take_nothing_from_the_working_folder(source, out, monkeypatch):
    monkeypatch.chdir(source.parent)
    ckptool.export(WEIGHTS, f"{out}/")
    assert os.listdir(out) == ["model.safetensors"]


@pytest.mark.parametrize("name", ["gptq-auto-round", "modelopt-layers", "bitsandbytes-layers"])
def test_only_quantized_weights_keep_their_settings(tmp_path, name):
    case = QuantizedCase(name)
    ckptool.export(case.path, f"{tmp_path}/stored/")
    ckptool.export(case.path, f"{tmp_path}/plain/", dequantize=True)
    for weight, values in case.arrays.items():
        case.assert_close(ckptool.open(tmp_path / "stored", dequantize=True)[weight][...], values)
    for path in (tmp_path / "plain").glob("*.json"):
        assert path.name == "config.json"
        assert not {"quantization_config", "quantization"} & read_config(path.parent).keys()


@pytest.mark.parametrize("name", ["plain", "untied-head", "untied-resized", "tied-resized", "score", "bert-tagger"])
def test_the_config_fits_what_peft_has_merged(tmp_path, out, name):
    case = AdapterCase(name)
    ckptool.export(case.base, f"{out}/", adapter=case.adapter)
    case.check(ckptool.open(out))
    config = read_config(out)
    [embedding] = [values for key, values in case.merged.items() if is_embedding(key)]
    assert config["vocab_size"] == len(embedding)
    if "lm_head.weight" in case.merged:
        assert config["tie_word_embeddings"] == np.array_equal(case.merged["lm_head.weight"], embedding)
    for key in {"score.weight", "classifier.weight"} & case.merged.keys():
        assert len(config.get("id2label", "01")) == len(case.merged[key])
    assert not (out / "adapter_config.json").exists()


def test_an_adapters_tokenizer_is_taken_whole(tmp_path, out):
    case = AdapterCase("resized", tmp_path)
    (case.base / "vocab.json").write_text("old")
    (case.base / "tokenizer.json").write_text("old")
    (case.adapter / "tokenizer.json").write_text("new")
    ckptool.export(case.base, f"{out}/", adapter=case.adapter)
    assert (out / "tokenizer.json").read_text() == "new"
    assert not (out / "vocab.json").exists()


def test_an_adapter_alone_is_written_as_peft_names_it(out):
    case = AdapterCase("pickled")
    ckptool.export(case.adapter, f"{out}/", model=True)
    assert sorted(os.listdir(out)) == ["adapter_config.json", "adapter_model.safetensors"]
    case.check(ckptool.open(case.base, adapter=out))


def test_side_files_come_from_a_server_too(source, out, tmp_path):
    with FileServer(source.parent) as server:
        ckptool.export(f"{server.url}/model.safetensors", f"{out}/", dtype="float16")
    ckptool.export(source, f"{tmp_path}/local/", dtype="float16")
    assert contents(out) == contents(tmp_path / "local")


def link(source, name, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text('{"text": "of the target"}')
    (source.parent / name).unlink(missing_ok=True)
    (source.parent / name).symlink_to(target)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("vocab.txt", "base/vocab.txt"),
        ("config.json", "blobs/0a1b"),
        ("config.json", ".dvc/cache/files/md5/0a/1b"),
        ("config.json", f"shared-cache/0a/{'1b' * 15}"),
        ("config.json", ".git/annex/objects/Xx/Yy/SHA256E-s9--0a.json/SHA256E-s9--0a.json"),
        ("config.json", "nix/store/zq1w-config.json"),
        ("config.json", "execroot/_main/bazel-out/k8/bin/model/config.json"),
    ],
)
def test_a_link_into_a_store_is_copied_as_a_file(source, out, tmp_path, name, target):
    link(source, name, tmp_path / target)
    ckptool.export(source, f"{out}/")
    assert (out / name).read_text() == '{"text": "of the target"}'
    assert not (out / name).is_symlink()


@pytest.mark.parametrize(
    ("name", "target"),
    [("vocab.txt", "home/private"), ("config.json", "home/config.json"), ("config.json", ".dvc/config.local")],
)
def test_a_link_brings_no_private_file_along(source, out, tmp_path, name, target):
    link(source, name, tmp_path / target)
    with pytest.raises(ckptool.UnsupportedError, match="may be private"):
        ckptool.export(source, f"{out}/")
    assert not out.exists()


def test_a_link_whose_content_was_not_fetched_is_refused(source, out, tmp_path):
    (source.parent / "vocab.txt").symlink_to(tmp_path / "absent")
    with pytest.raises(ckptool.MissingError, match=r"vocab\.txt"):
        ckptool.export(source, f"{out}/")


def test_a_module_that_is_a_link_brings_no_private_folder_along(source, out, tmp_path):
    write_files(tmp_path, {"home/key": "private"})
    write_files(source.parent, {"modules.json": [{"path": "1_Pooling"}, {"path": "../../home"}]})
    ckptool.export(source, f"{out}/")
    assert not list(out.rglob("key"))
    (source.parent / "1_Pooling").symlink_to(tmp_path / "home")
    with pytest.raises(ckptool.UnsupportedError, match="may be private"):
        ckptool.export(source, f"{out}/", force=True)


def test_a_side_file_that_is_damaged_in_its_archive_is_refused(source, out, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "model.zip", "w") as archive:
        archive.write(source, "model.safetensors")
        archive.writestr("vocab.txt", "apple\n" * 9)
    path.write_bytes(path.read_bytes().replace(b"apple", b"ample", 1))
    with pytest.raises(ckptool.CorruptError):
        ckptool.export(path, f"{out}/")


def test_templates_and_every_tokenizers_files_come_along(source, out):
    files = {
        "additional_chat_templates/tool_use.jinja": "t",
        "qformer_tokenizer/vocab.txt": "q",
        "vocab-src.json": {},
        "dict.txt": "d",
        "tokenizer.model.v3": "m",
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["tokenization_x.X", None]}},
        "tokenization_x.py": 'VOCAB_FILES_NAMES = {"vocab_file": "ice_text.model"}',
        "ice_text.model": "i",
    }
    write_files(source.parent, files)
    ckptool.export(source, f"{out}/")
    assert {name: contents(out).get(name) for name in files} == {name: contents(source.parent)[name] for name in files}


@pytest.mark.parametrize("first", ["", "0_Transformer"])
@pytest.mark.parametrize("place", ["disk", "zip", "server"])
def test_the_modules_of_sentence_transformers_keep_their_places(tmp_path, out, first, place):
    folder = save_sentence_model(tmp_path / "model", first)
    if first:  # Beside the weights of a second module, those of the first would have to be named.
        shutil.rmtree(folder / "2_Router/query_0_Dense")
        write_files(folder, {"2_Router/router_config.json": {"types": {}}})
    if place == "server" and not first:
        with FileServer(folder) as server:
            ckptool.export(f"{server.url}/model.safetensors", f"{out}/")
    else:
        ckptool.export(shutil.make_archive(folder, "zip", folder) if place == "zip" else folder, f"{out}/")
    weights = os.path.join(first, "model.safetensors")
    assert contents(out) | {weights: None} == contents(folder) | {weights: None}
    assert_same(load_file(out / weights)["a"], WEIGHTS["a"])


@pytest.mark.parametrize("module", ["3_Dense", "2_Router/query_0_Dense"])
@pytest.mark.parametrize("place", ["disk", "zip", "shards"])
def test_the_weights_of_later_modules_are_the_models_own(tmp_path, module, place):
    name = f"{module.replace('/', '.')}.linear.weight"
    values = {"a": np.array([[1.0, 2.0]]), "b": np.array([[1.0, np.nan]])}
    paths = []
    for side, weight in values.items():
        folder = save_sentence_model(tmp_path / side)
        save(folder / module / "model.safetensors", {"linear.weight": weight})
        if place == "shards":
            (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
            index = {"weight_map": dict.fromkeys(WEIGHTS, "model-00001-of-00001.safetensors")}
            write_files(folder, {"model.safetensors.index.json": index})
        paths.append(shutil.make_archive(folder, "zip", folder) if place == "zip" else folder)
    a, b = paths
    report = ckptool.diff(a, b)
    assert ([row.name for row in report if row.status != "same"], report.exit_code) == ([name], 1)
    assert ckptool.diff(a, a).exit_code == 0
    assert [ckptool.scan(path, check=True).exit_code for path in paths] == [0, 1]
    ckptool.export(a, tmp_path / "out.safetensors")
    assert_same(load_file(tmp_path / "out.safetensors")[name], values["a"])
    ckptool.verify(a, save=tmp_path / "manifest")
    assert [ckptool.verify(path, against=tmp_path / "manifest").exit_code for path in paths] == [0, 1]


def test_a_manifest_of_the_first_module_alone_still_holds(tmp_path):
    folder = save_sentence_model(tmp_path / "model")
    ckptool.verify(folder / "model.safetensors", save=tmp_path / "manifest")
    report = ckptool.verify(folder, against=tmp_path / "manifest")
    assert ([row.name for row in report], report.exit_code) == (list(WEIGHTS), 0)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model_index.json", "unet/config.json"])
def test_no_output_replaces_a_side_file_of_its_input(tmp_path, source, name):
    folder = source.parent if name in ("config.json", "tokenizer.json") else save_pipeline(tmp_path / "pipeline")
    before = contents(folder)
    jobs = [
        lambda path: ckptool.read(folder, "*a", output=path, format="json", force=True),
        lambda path: ckptool.verify(folder, save=path, force=True),
        lambda path: ckptool.export(folder, path, force=True),
    ]
    for job in jobs:
        with pytest.raises(ckptool.UsageError, match="one of the inputs"):
            job(folder / name)
    assert contents(folder) == before
    for job in jobs:
        job(folder / "other")


@pytest.mark.parametrize(
    ("stored", "written", "config"),
    [
        ("open_clip_pytorch_model", "open_clip_model", "open_clip_config.json"),
        ("consolidated", "consolidated", "params.json"),
    ],
)
def test_open_clip_and_mistral_get_their_own_config(tmp_path, source, out, monkeypatch, stored, written, config):
    monkeypatch.setattr(folder_planning, "DEFAULT_MAX_SHARD_BYTES", 1)  # Neither library loads shards.
    folder = write_files(source.parent, {config: {"dim": 300}})
    own = shutil.copy(source, folder / f"{stored}.safetensors")
    ckptool.export(own, f"{out}/")
    assert sorted(os.listdir(out)) == sorted([config, f"{written}.safetensors", *SIDE_FILES])
    assert (out / config).read_bytes() == (folder / config).read_bytes()
    assert_same(load_file(out / f"{written}.safetensors")["a"], WEIGHTS["a"])
    ckptool.export(own, f"{tmp_path}/renamed/", rename="^a$=c")
    ckptool.export(source, f"{tmp_path}/converted/")
    for other in ("renamed", "converted"):
        assert contents(tmp_path / other).keys() & {config, "config.json"} == {"config.json"}


def test_word_embeddings_keep_their_settings(source, out):
    files = {"wordembedding_config.json": "{}", "whitespacetokenizer_config.json": "{}"}
    ckptool.export(write_files(source.parent, files), f"{out}/")
    assert files.keys() <= contents(out).keys()


def test_the_modules_that_were_trained_with_an_adapter_replace_those_of_its_base(tmp_path, out):
    case = AdapterCase("plain", tmp_path)
    for folder in (case.base, case.adapter):
        files = {"modules.json": [{"path": ""}, {"path": "1_Dense"}], "sentence_bert_config.json": {"of": folder.name}}
        write_files(folder, files)
        save(folder / "1_Dense/model.safetensors", {"linear.weight": np.full((2, 2), len(folder.name), np.float32)})
    ckptool.export(case.base, f"{out}/", adapter=case.adapter)
    for name in ("1_Dense/model.safetensors", "sentence_bert_config.json"):
        assert (out / name).read_bytes() == (case.adapter / name).read_bytes()
    trained = load_file(case.adapter / "1_Dense/model.safetensors")["linear.weight"]
    assert_same(ckptool.open(case.base, adapter=case.adapter)["1_Dense.linear.weight"][...], trained)


def test_steps_whose_modules_differ_are_not_averaged_in_part(tmp_path, out):
    for step in (1, 2):
        last = save_sentence_model(tmp_path / f"run/checkpoint-{step}")
    ckptool.export(tmp_path / "run", f"{tmp_path}/frozen/", average=2)
    save(last / "2_Router/query_0_Dense/model.safetensors", {"linear.weight": np.zeros((2, 2))})
    with pytest.raises(ckptool.UsageError, match="differ in 2_Router/query_0_Dense"):
        ckptool.export(tmp_path / "run", f"{out}/", average=2)
    assert not out.exists()
    ckptool.export(tmp_path / "run", tmp_path / "mean.safetensors", average=2)
    assert_same(load_file(tmp_path / "mean.safetensors")["2_Router.query_0_Dense.linear.weight"], np.full((2, 2), 0.5))


@pytest.mark.parametrize("first", ["", "0_Transformer"])
@pytest.mark.parametrize("loses_folder", [False, True])
def test_a_module_without_its_weights_fails_verify_and_is_not_exported(tmp_path, out, first, loses_folder):
    model = save_sentence_model(tmp_path / "model", first)
    assert ckptool.verify(model).exit_code == 0
    (model / "2_Router/query_0_Dense/model.safetensors").unlink()
    if loses_folder:
        (model / "2_Router/query_0_Dense").rmdir()
    [missing] = [row for row in ckptool.verify(model) if row.status == "missing"]
    assert "2_Router/query_0_Dense" in missing.error
    with pytest.raises(ckptool.MissingError, match="query_0_Dense: the model lists this module"):
        ckptool.export(model, f"{out}/")
    assert not out.exists()


def test_an_adapter_is_never_sharded(out):
    case = AdapterCase("plain")
    with pytest.raises(ckptool.UsageError, match="adapter from shards"):
        ckptool.export(case.adapter, out, max_shard_size=1)
    ckptool.export(case.adapter, out, max_shard_size=10**9)
    assert sorted(os.listdir(out)) == ["adapter_config.json", "adapter_model.safetensors"]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_side_files_come_from_an_archive_too(source, out, tmp_path, kind):
    for name in TRAINER_FILES:
        (source.parent / name).unlink()
    ckptool.export(shutil.make_archive(tmp_path / "model", kind, source.parent.parent), f"{out}/", dtype="float16")
    ckptool.export(source, f"{tmp_path}/local/", dtype="float16")
    assert contents(out) == contents(tmp_path / "local")


def test_a_pipeline_is_written_as_a_pipeline(tmp_path, out):
    pipeline = save_pipeline(tmp_path / "pipeline")
    in_steps(lambda run: ckptool.export(pipeline, f"{out}/", dtype="f16", run=run), tmp_path / "s", block_bytes=1000)
    assert contents(out).keys() == contents(pipeline).keys()
    assert read_config(out / "text_encoder")["dtype"] == "float16"
    for path in ("unet/diffusion_pytorch_model.safetensors", "text_encoder/model.safetensors"):
        assert_same(load_file(out / path)["a"], WEIGHTS["a"].astype(np.float16))


def test_the_shards_of_a_part_keep_its_stem_and_a_part_that_is_left_out_is_switched_off(tmp_path, out):
    ckptool.export(save_pipeline(tmp_path / "pipeline"), out, "unet.*", max_shard_size=1)
    index = json.loads((out / "unet/diffusion_pytorch_model.safetensors.index.json").read_text())
    assert_same(load_file(out / "unet" / index["weight_map"]["b"])["b"], WEIGHTS["b"])
    assert json.loads((out / "model_index.json").read_text())["text_encoder"] == [None, None]
    assert not (out / "text_encoder").exists()


def test_one_part_without_its_prefix_is_a_model_of_its_own(tmp_path, out):
    ckptool.export(save_pipeline(tmp_path / "pipeline"), f"{out}/", "unet.*", rename=r"^unet\.=")
    assert sorted(os.listdir(out)) == ["config.json", "diffusion_pytorch_model.safetensors"]
    assert read_config(out) == {"_diffusers_version": "0.30"}


def test_code_that_is_imported_from_its_package_comes_along(tmp_path, out):
    save(tmp_path / "in/model.safetensors", WEIGHTS)
    code = "from . import a, b as unused  # unused\nfrom . import (\n    c,\n    d,\n)\n"
    files = {"config.json": {"auto_map": {"AutoModel": "x.X"}}, "x.py": code}
    write_files(tmp_path / "in", files | {f"{name}.py": "" for name in ("a", "b", "c", "d", "unused")})
    ckptool.export(tmp_path / "in", f"{out}/")
    assert sorted(path.stem for path in out.glob("*.py")) == ["a", "b", "c", "d", "x"]
