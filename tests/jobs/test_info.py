"""What `info` says of the model and of its training, from the checkpoint and the files beside it."""

import json
import shlex
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

import ckptool
from tests.support import pickles
from tests.support.adapters import ADAPTERS
from tests.support.cases import FIXTURES
from tests.support.files import save
from tests.support.jobs import command, json_lines
from tests.support.terminal import on_terminal

CHECKPOINTS = FIXTURES / "checkpoints"
LIGHTNING = CHECKPOINTS / "torch-lightning/model.ckpt"
CONFIG = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2}
TRAINER_STATE = {
    "global_step": 20,
    "epoch": 0.5,
    "log_history": [
        {"step": 10, "loss": 3.0, "learning_rate": 0.002},
        {"step": 20, "loss": 2.5, "learning_rate": 0.001},
        {"step": 20, "eval_loss": 2.75},
    ],
}


def save_folder(folder, names=("model.layers.0.w", "model.layers.1.w"), file="model.safetensors", **documents):
    """Write a tensor for each name, and a JSON file for each keyword."""
    for name, content in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2))
    return save(folder / file, dict.fromkeys(names, np.ones((2, 3), np.float32)))


def test_a_trainers_folder(tmp_path):
    save_folder(tmp_path, config=CONFIG, trainer_state=TRAINER_STATE)
    [info] = json_lines(command("info", tmp_path, "--json").stdout)
    unknown = dict.fromkeys(["quantization", "adapter", "family"])
    assert info["model"] == {"architecture": "LlamaForCausalLM", "layers": 2, **unknown}
    assert info["training"] == {"step": 20, "epoch": 0.5, "loss": 2.5, "learning_rate": 0.001}
    assert info["roles"] == {"weight": {"tensors": 2, "elements": 12, "nbytes": 48}}
    assert (info["parameters"], info["pickle"]) == (12, None)
    lines = command("info", tmp_path).stdout.decode().splitlines()
    assert {"parameters\t12", "architecture\tLlamaForCausalLM", "step\t20", "loss\t2.5"} <= set(lines)
    assert on_terminal("info", tmp_path / "model.safetensors").splitlines()[:4] == [
        "model       LlamaForCausalLM, 2 layers",
        "parameters  12",
        "size        48 B in 2 tensors, all float32",
        "training    step 20, epoch 0.5, loss 2.5, learning rate 0.001",
    ]


def test_what_is_not_known_is_null(tmp_path):
    info = ckptool.info(save_folder(tmp_path))
    assert (info.model, info.training, info.pickle) == (None, None, None)


@pytest.mark.parametrize("folder", ["../model", "link"])
def test_files_outside_the_working_folder_are_named_as_the_path_is(tmp_path, monkeypatch, folder):
    for name in ("model", "here"):
        (tmp_path / name).mkdir()
    save(tmp_path / "model/model.safetensors", {"w": np.ones(2)})
    (tmp_path / "here/link").symlink_to(tmp_path / "model")
    monkeypatch.chdir(tmp_path / "here")
    info = ckptool.info(folder)
    assert info.files == [info.path] == [f"{folder}/model.safetensors"]


def test_a_loss_of_an_earlier_step_says_so(tmp_path):
    info = ckptool.info(save_folder(tmp_path, trainer_state=TRAINER_STATE | {"global_step": 25}))
    assert (info.training.step, info.training.loss) == (25, 2.5)
    assert "at step 20" in info.notes[0]


def test_a_loss_that_is_nan_is_not_passed_over(tmp_path):
    history = [*TRAINER_STATE["log_history"], {"step": 20, "loss": float("nan")}]
    save_folder(tmp_path, trainer_state=TRAINER_STATE | {"log_history": history})
    assert json_lines(command("info", tmp_path, "--json").stdout)[0]["training"]["loss"] == "NaN"


def test_the_state_of_another_step_is_not_used(tmp_path):
    save_folder(tmp_path, trainer_state=TRAINER_STATE)
    path = pickles.save(tmp_path / "old.pt", {"w": pickles.tensor([1, 2]), "step": 10})
    assert ckptool.info(path).training == ckptool.Training(step=10)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_as_windows_saves_them(tmp_path, encoding, caplog):
    path = save_folder(tmp_path, config=CONFIG, trainer_state=TRAINER_STATE)
    expected = ckptool.info(path)
    for file in tmp_path.glob("*.json"):
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert ckptool.info(path) == expected
    assert not caplog.text


@pytest.mark.parametrize("text", ["", '{"r": 1', "[]", "\0\0\0", '{"r": 1,}'])
@pytest.mark.parametrize("name", ["config.json", "adapter_config.json", "trainer_state.json"])
def test_a_broken_file_is_a_warning_that_names_it(tmp_path, name, text, caplog):
    path = save_folder(tmp_path, ["q.lora_A.weight"])
    (tmp_path / name).write_text(text)
    assert ckptool.info(path).parameters == 6
    [message] = caplog.messages
    assert f"{name} is ignored" in message


def test_a_value_of_the_wrong_type_costs_only_itself(tmp_path, caplog):
    info = ckptool.info(save_folder(tmp_path, config=CONFIG | {"num_hidden_layers": "many"}))
    assert info.model == ckptool.Model("LlamaForCausalLM")
    [message] = caplog.messages
    assert "config.json" in message
    assert "num_hidden_layers" in message


def test_an_adapter_that_peft_wrote(tmp_path):
    folder = shutil.copytree(ADAPTERS / "cases/plain", tmp_path / "adapter")
    settings = json.loads((folder / "adapter_config.json").read_text())
    for info in (ckptool.info(folder), ckptool.info(ADAPTERS / "bases/llama", adapter=folder)):
        adapter = info.model.adapter
        assert (adapter.base, adapter.rank) == (settings["base_model_name_or_path"], settings["r"])
        assert (adapter.alpha, set(adapter.targets)) == (settings["lora_alpha"], set(settings["target_modules"]))
    assert ckptool.info(save_folder(folder)).model is None


def test_many_targets_are_shown_by_their_kinds(tmp_path):
    targets = [f"layers.{number}.{kind}" for number in range(20) for kind in ("v_proj", "q_proj")]
    path = save_folder(tmp_path, file="adapter_model.safetensors", adapter_config={"r": 8, "target_modules": targets})
    assert "adapter     rank 8, on 40 targets: q_proj, v_proj\n" in on_terminal("info", path)


def test_a_lora_without_settings_shows_its_rank_and_targets(tmp_path):
    arrays = {"h.0.q_proj.lora_A.weight": np.ones((4, 8)), "h.0.q_proj.lora_B.weight": np.ones((8, 4))}
    info = ckptool.info(save(tmp_path / "style.safetensors", arrays, {"ss_network_alpha": "2.0"}))
    assert info.model.adapter == ckptool.Adapter(rank=4, alpha=2, targets=["q_proj"], kind="lora")


@pytest.mark.parametrize(
    ("name", "architecture", "layers"),
    [("hdf5-keras2", "Sequential", 2), ("hdf5-keras3-archive", "Sequential", 2), ("gguf-types", "llama", None)],
)
def test_a_file_that_holds_its_own_settings(name, architecture, layers):
    model = ckptool.info(CHECKPOINTS / name).model
    assert (model.architecture, model.layers) == (architecture, layers)


def test_the_command_that_drops_the_optimizer_has_the_flags_of_info(tmp_path):
    for rank in range(2):
        tensors = {"w": np.full((1, 2), rank, np.float32), "optimizer.state.0.exp_avg": np.ones(2, np.float32)}
        save(tmp_path / f"model.rank{rank}.safetensors", tensors)
    [info] = json_lines(command("info", ".", "--join", "w=0", "--json", cwd=tmp_path).stdout)
    command(*shlex.split(info["optimizer"]["command"])[1:], cwd=tmp_path)
    written = load_file(tmp_path / "weights.safetensors")
    assert {name: values.tolist() for name, values in written.items()} == {"w": [[0, 0], [1, 1]]}


def test_a_training_checkpoint_is_pointed_to_the_export_of_its_model():
    assert "weights.safetensors --model" in on_terminal("info", LIGHTNING)


def test_a_wrapped_file_name_does_not_look_like_two_files(monkeypatch):
    monkeypatch.chdir(CHECKPOINTS)
    lines = on_terminal("info", "diffusers-pipeline", columns=80).partition("\nfiles")[2].splitlines()
    later_lines = lines[1 : lines.index("")]
    first_lines = [line for line in later_lines if not line.startswith(" " * 14)]
    assert len(later_lines) > len(first_lines) == len(ckptool.info("diffusers-pipeline").files) - 1


def test_a_lightning_checkpoint_shows_its_settings_and_not_its_loops():
    training = ckptool.info(LIGHTNING).training
    assert (training.step, training.epoch, training.learning_rate) == (24, 2, pytest.approx(0.01 * 0.1**3))
    shown = on_terminal("info", LIGHTNING, columns=80)
    assert "learning rate 1e-05" in "".join(shown.splitlines()[:6])
    assert "settings    width=4, learning_rate=0.01" in shown.splitlines()[:6]
    assert "loops." not in shown
    assert b"metadata\tloops." in command("info", LIGHTNING).stdout


def test_the_loss_that_lightning_monitors(tmp_path):
    callback = {"monitor": "val_loss", "best_model_score": 0.25, "current_score": pickles.tensor(0.5)}
    content = {"pytorch-lightning_version": "2.6", "state_dict": {}, "callbacks": {"ModelCheckpoint{}": callback}}
    info = ckptool.info(pickles.save(tmp_path / "m.ckpt", content))
    assert info.training.loss == 0.5
    assert "val_loss" in info.notes[0]


def test_a_dangerous_pickle_is_among_the_first_lines(tmp_path):
    path = pickles.save(tmp_path / "m.pt", {"w": pickles.tensor([1]), "x": pickles.Call("os.system", "true")})
    assert "DANGEROUS to load: it names os.system" in on_terminal("info", path).split("\n\n")[0]


def test_text_from_settings_stays_text(tmp_path):
    shown = on_terminal("info", save_folder(tmp_path, config={"architectures": ["\x1b[2J[bold]Net"]}))
    assert "\x1b" not in shown
    assert "[bold]Net" in shown


def test_a_finished_run_of_ultralytics_has_no_epoch(tmp_path):
    content = {"epoch": -1, "best_fitness": None, "model": {"w": pickles.tensor(0.5)}}
    assert ckptool.info(pickles.save(tmp_path / "best.pt", content)).training is None


@pytest.mark.parametrize(("file_type", "name"), [(gguf.LlamaFileType.MOSTLY_Q4_K_M, "q4_k_m"), (999, "q5_0")])
def test_a_gguf_is_called_by_its_file_type_if_that_is_known(tmp_path, file_type, name):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_file_type(file_type)
    kind = gguf.GGMLQuantizationType.Q5_0
    writer.add_tensor("w", gguf.quants.quantize(np.ones((2, 32), np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert ckptool.info(tmp_path / "m.gguf").model.quantization == name
