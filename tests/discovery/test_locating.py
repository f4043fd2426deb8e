"""From what the user typed to the files of a checkpoint."""

import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ckptool
from ckptool.discovery.locate import locate, locate_each
from ckptool.storage.local import LOCAL
from tests.support.cases import Case
from tests.support.files import save


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "ckptool")


def make(*names):
    """Checkpoints with one tensor each, named as the file is."""
    for name in names:
        save(name, {name: np.zeros(2, np.float32)})


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode())


def make_set(folder, count, stem="model", suffix="safetensors", index=True):
    names = [f"{stem}-{n:05}-of-{count:05}.{suffix}" for n in range(1, count + 1)]
    for number, name in enumerate(names):
        save(f"{folder}/{name}", {f"w{number}": np.zeros(2, np.float32)})
    if index:
        homes = {f"w{number}": name for number, name in enumerate(names)}
        write(f"{folder}/{stem}.{suffix}.index.json", json.dumps({"weight_map": homes}))
    return [f"{folder}/{name}" for name in names]


def copy(case, folder="run"):
    return shutil.copytree(Case(case).folder, folder)


def names_of(pattern):
    return [source.name for source in locate_each(LOCAL, pattern)]


def refusal(name, kind=ckptool.UsageError):
    with pytest.raises(kind) as caught:
        ckptool.open(name)
    return str(caught.value)


@pytest.mark.parametrize("name", ["w[1].safetensors", "w*.safetensors", "w?.safetensors", "12:30.safetensors"])
def test_a_path_that_exists_is_literal(name):
    make(name, "w1.safetensors")
    assert list(ckptool.open(name)) == [name]


def test_a_folder_with_glob_characters_is_literal_under_a_prefix_or_pattern():
    copy("tf2-run", "lr[1]*")
    copy("tf2-run", "lr1")
    assert locate(LOCAL, "lr[1]*/model.ckpt-90").name == "lr[1]*/model.ckpt-90"
    assert locate(LOCAL, "lr[1]*").name == "lr[1]*/model.ckpt-200"
    assert names_of("lr[1]*/model.ckpt-?00") == ["lr[1]*/model.ckpt-100", "lr[1]*/model.ckpt-200"]


def test_content_decides_the_format():
    make("model.h5")
    assert ckptool.open("model.h5").format == "safetensors"


def test_a_misspelt_name_gets_the_closest():
    make("model.safetensors")
    assert "Did you mean model.safetensors?" in refusal("model.safetensor", ckptool.NotFoundError)


@pytest.mark.parametrize("suffix", ["", ".index", ".data-00000-of-00001", ".meta"])
def test_any_file_of_a_tensorflow_checkpoint_names_the_whole(suffix):
    copy("tf2-run")
    write("run/model.ckpt-90.meta", "a graph")
    assert locate(LOCAL, f"run/model.ckpt-90{suffix}") == locate(LOCAL, "run/model.ckpt-90")


def test_a_v1_shard_names_the_whole():
    copy("tf1-sharded")
    assert len(locate(LOCAL, "run/model.ckpt-00001-of-00003").shards) == 3


def test_a_shard_named_directly_opens_alone_with_a_note(caplog):
    assert list(ckptool.open(make_set("m", 3)[1])) == ["w1"]
    assert "m/model.safetensors.index.json" in caplog.text


def test_shards_in_the_hub_cache_are_found_beside_their_links():
    make_set("snapshots/abc", 3)
    os.mkdir("blobs")
    for number, path in enumerate(sorted(Path("snapshots/abc").iterdir())):
        path.rename(f"blobs/{number}")
        path.symlink_to(f"../../blobs/{number}")
    for name in ("snapshots", "snapshots/abc", "snapshots/abc/model.safetensors.index.json", "snapshots/abc/*"):
        assert list(ckptool.open(name)) == ["w0", "w1", "w2"]


@pytest.mark.parametrize("name", ["m", "m/model.safetensors"])
def test_a_link_without_its_blob_is_a_missing_file(name):
    os.mkdir("m")
    os.symlink("../blobs/0", "m/model.safetensors")
    assert "missing" in refusal(name, ckptool.MissingError)


def test_an_index_wins_over_other_files(caplog):
    make_set("m", 2)
    make("m/consolidated.safetensors", "m/optimizer.pt")
    assert locate(LOCAL, "m").name == "m/model.safetensors.index.json"
    assert "opening m/model.safetensors.index.json" in caplog.text


def test_an_index_without_any_shard_does_not_win():
    for shard in make_set("m", 2, "pytorch_model", "bin"):
        os.remove(shard)
    make("m/model.safetensors")
    assert locate(LOCAL, "m").name == "m/model.safetensors"


@pytest.mark.parametrize("other", ["tf_model.h5", "model.weights.h5", "flax_model.msgpack"])
def test_safetensors_wins_over_the_same_model_in_another_format(other):
    make("m/model.safetensors")
    shutil.copy(Case("flax-dtypes" if "flax" in other else "hdf5-keras2").path, f"m/{other}")
    assert locate(LOCAL, "m").name == "m/model.safetensors"


def test_safetensors_wins_over_an_index_of_the_same_model():
    copy("hdf5-keras3-sharded", "m")
    make("m/model.safetensors")
    assert locate(LOCAL, "m").name == "m/model.safetensors"
    os.rename("m/model.safetensors", "m/other.safetensors")
    assert locate(LOCAL, "m").name == "m/model.weights.json"


def test_the_trainers_files_and_bystanders_are_passed_over():
    make("m/model.safetensors", "m/optimizer.pt", "m/rng_state_0.pth", "m/checkpoint-5/model.safetensors")
    write("m/config.json", "{}")
    os.mkfifo("m/pipe")
    assert locate(LOCAL, "m").name == "m/model.safetensors"


@pytest.mark.parametrize(
    "state",
    [
        'model_checkpoint_path: "model.ckpt-100"\n',
        '\ufeffmodel_checkpoint_path: "model.ckpt-100"\r\nall_model_checkpoint_paths: "model.ckpt-200"\r\n',
        'model_checkpoint_path: "C:\\\\runs\\\\model.ckpt-100"\n',
        'model_checkpoint_path: "../original/model.ckpt-100"\n',
    ],
)
@pytest.mark.parametrize("name", ["run", "run/checkpoint"])
def test_the_state_files_entry_is_looked_up_beside_it(state, name, caplog):
    copy("tf2-run")
    copy("tf2-run", "original")
    write("run/checkpoint", state)
    assert locate(LOCAL, name).name == "run/model.ckpt-100"
    assert "opening run/model.ckpt-100" in caplog.text


@pytest.mark.parametrize("name", ["run", "run/checkpoint"])
def test_a_state_file_that_names_a_missing_step_is_an_error(name):
    copy("tf2-run")
    write("run/checkpoint", 'model_checkpoint_path: "model.ckpt-300"\n')
    assert '"model.ckpt-300", which is missing' in refusal(name, ckptool.MissingError)
    make("run/model.safetensors")
    assert locate(LOCAL, "run").name == "run/model.safetensors"


def test_a_state_file_that_names_itself_is_refused():
    write("run/checkpoint", 'model_checkpoint_path: "checkpoint"\n')
    assert "which is no checkpoint" in refusal("run", ckptool.CorruptError)


@pytest.mark.parametrize(
    "template",
    [
        "model-{}.safetensors",
        "{}.pt",
        "epoch=3-step={}.ckpt",
        "rank0_step{}.pt",
        "checkpoint-{}/model.safetensors",
        "{}/default/model.safetensors",
        "global_step{}/mp_rank_00_model_states.pt",
    ],
)
def test_the_highest_step_opens_and_never_the_newest(template, caplog):
    for time, step in enumerate([1000, 200, 90]):
        make(path := f"run/{template.format(step)}")
        os.utime(path, (time, time))
    assert locate(LOCAL, "run").name == f"run/{template.format(1000)}"
    assert caplog.text.count("opening") == 1
    assert "the latest of 3 steps" in caplog.text


def test_step_folders_outrank_other_folders():
    make("run/step_9/w.pt", "run/step_10/w.pt", "run/best/w.pt", "run/eval_v2/w.pt")
    assert locate(LOCAL, "run").name == "run/step_10/w.pt"


def test_a_step_folder_without_a_checkpoint_is_passed_over(caplog):
    make("run/step_9/w.pt", "run/step_10/w.pt.tmp")
    assert locate(LOCAL, "run").name == "run/step_9/w.pt"
    assert "skipping what is unfinished: run/step_10" in caplog.text


def test_steps_may_be_files_and_folders_in_one_run():
    make("run/checkpoint_90")
    shutil.copytree(Case("orbax-plain").path, "run/checkpoint_200")
    assert locate(LOCAL, "run").name == "run/checkpoint_200"


@pytest.mark.parametrize(
    "names",
    [
        ["encoder.pt", "decoder.pt"],
        ["llama-7b.pt", "llama-13b.pt"],
        ["llama-3.1.pt", "llama-3.2.pt"],
        ["fold_1.pt", "fold_2.pt"],
        ["run_1/w.pt", "run_2/w.pt"],
        ["text_encoder_2/w.pt", "text_encoder_3/w.pt", "vae/w.pt"],
    ],
)
def test_unrelated_checkpoints_are_listed_in_an_error(names):
    make(*(f"m/{name}" for name in names))
    message = refusal("m")
    assert "several checkpoints" in message
    assert names[-1] in message
    assert names[-2] in message


@pytest.mark.parametrize(
    ("what", "names"),
    [
        ("DeepSpeed's", ["mp_rank_00_model_states.pt", "mp_rank_01_model_states.pt"]),
        ("DeepSpeed ZeRO", ["mp_rank_00_model_states.pt", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"]),
        ("DeepSpeed ZeRO", [f"zero_pp_rank_{n}_mp_rank_00_model_states.pt" for n in (0, 1)]),
        ("Megatron", ["mp_rank_00/model_optim_rng.pt", "mp_rank_01/model_optim_rng.pt"]),
        ("Megatron", ["mp_rank_00_000/model_optim_rng.pt", "mp_rank_00_001/model_optim_rng.pt"]),
        ("model-parallel", ["consolidated.00.pth", "consolidated.01.pth"]),
        ("per-rank", ["rank0.pt", "rank1.pt"]),
        ("per-rank", ["step_5_rank_0.pt", "step_5_rank_1.pt"]),
    ],
)
def test_per_rank_files_are_said_to_be_that_and_never_joined(what, names):
    make(*(f"run/iter_{step}/{name}" for name in names for step in (1, 2)))
    for folder in ("run", "run/iter_2"):
        message = refusal(folder)
        assert what in message
        assert "never joined by guessing" in message
        assert f"run/iter_2/{names[1]}" in message
    assert len(ckptool.open(f"run/iter_2/{names[0]}")) == 1


@pytest.mark.parametrize("name", ["consolidated.00.pth", "mp_rank_00/model_optim_rng.pt"])
def test_a_lone_rank_opens(name):
    make(f"m/{name}")
    assert locate(LOCAL, "m").name == f"m/{name}"


@pytest.mark.parametrize(
    "name",
    ["w.safetensors.tmp", "w.incomplete", "checkpoint_tmp", "5.orbax-checkpoint-tmp-3/w", "ckpt_temp/w", "5/w.part"],
)
def test_an_unfinished_save_that_is_all_there_is_is_said_to_be_one(name):
    make(f"run/{name}")
    for typed in ("run", "run/*"):
        assert "unfinished save" in refusal(typed, ckptool.CorruptError)
    make("run/model.safetensors")
    assert names_of("run") == names_of("run/*") == ["run/model.safetensors"]


def test_an_empty_folder_holds_no_checkpoint():
    write("m/notes.txt", "none yet")
    assert "holds no checkpoint" in refusal("m", ckptool.NotFoundError)
    assert "m/notes.txt" in refusal("m/*", ckptool.NotFoundError)


def test_matches_are_grouped_by_index_or_number_and_bystanders_skipped(caplog):
    make_set("m", 3, "a")
    make_set("m", 2, "b", index=False)
    make("m/c.pt")
    write("m/config.json", "{}")
    write("m/train-00000-of-00002.parquet", "PAR1")
    assert [(source.name, len(source.shards)) for source in locate_each(LOCAL, "m/*")] == [
        ("m/a.safetensors.index.json", 3),
        ("m/b-?????-of-00002.safetensors", 2),
        ("m/c.pt", 1),
    ]
    assert "no checkpoint: m/config.json, m/train-00000-of-00002.parquet" in caplog.text


@pytest.mark.parametrize("state", ['model_checkpoint_path: "model.ckpt-90"', "model_checkpoint_path: {"])
def test_each_step_is_taken_once_whatever_the_state_file_says(state):
    copy("tf2-run")
    write("run/checkpoint", state)
    assert names_of("run/*") == [f"run/model.ckpt-{step}" for step in (90, 100, 200)]


def test_damaged_matches_are_kept_to_fail_on_their_own():
    make("m/a.safetensors")
    for name in ("b.safetensors", "c.safetensors.index.json", "d.safetensors.index.json"):
        write(f"m/{name}", "")
    assert [row.error is None for row in ckptool.scan("m/*")] == [True, False, False, False]


def test_a_matched_folder_of_ranks_is_scanned_rank_by_rank_but_not_merged():
    make("run/1/rank0.pt", "run/1/rank1.pt", "run/2/w.pt")
    assert names_of("run/*") == ["run/1/rank0.pt", "run/1/rank1.pt", "run/2/w.pt"]
    assert "never joined" in refusal("run/*")


def test_other_commands_merge_the_groups_unless_two_hold_the_same_values():
    make("a.pt", "b.pt")
    assert list(ckptool.open("*.pt")) == ["a.pt", "b.pt"]
    shutil.copy("a.pt", "c.pt")
    assert "several checkpoints" in refusal("*.pt")


@pytest.mark.parametrize("index", [True, False])
def test_two_thousand_shards_take_linear_work(index, monkeypatch, reads):
    make_set("m", 2000, index=index)
    calls = []
    for name in ("stat", "listdir"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, real=real, name=name, **k: calls.append(name) or real(*a, **k))
    for typed in ("m", "m/*"):
        assert len(locate(LOCAL, typed).shards) == 2000
    assert calls.count("listdir") < 10
    assert calls.count("stat") < 40 * 2000
    assert len(reads) < 20


@pytest.mark.parametrize("name", ["model.safetensors", ""])
def test_listing_a_safetensors_model_imports_no_other_parser_and_no_rules_for_runs(tmp_path, name):
    save(tmp_path / "model.safetensors", {"w": np.zeros(2, np.float32)})
    (tmp_path / "config.json").write_text("{}")
    program = "import ckptool, sys; ckptool.ls(sys.argv[1]); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / name], text=True)
    modules = {module.rpartition(".")[2] for module in output.split() if module.startswith("ckptool.")}
    assert not modules & {"v1_listing", "v2_listing", "sstable", "byte_ranges", "tree", "rank_sets", "siblings"}
    assert ("walk" in modules) == (name == "")
