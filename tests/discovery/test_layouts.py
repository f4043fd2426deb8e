"""Folders as trainers leave them, and what each one opens.

The layouts of Hugging Face's Trainer, PEFT, Accelerate, Lightning, Keras and Orbax follow runs of those libraries.
Those of fairseq, timm and Ultralytics follow their source.
"""

import json
import logging
import os
import pickle
import re
import shutil
import zipfile
import zlib
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pytest

import ckptool
from ckptool.discovery import siblings
from ckptool.discovery.contents import read_recorded_step
from ckptool.discovery.finder import SourceFinder
from ckptool.discovery.run_steps import list_run_steps
from ckptool.discovery.walk import Reach, select_leaders, walk
from ckptool.storage.local import LOCAL
from tests.support.cases import Case
from tests.support.files import save


class Layout(NamedTuple):
    """A folder, and what is expected of it.

    `files` is a list of entries with spaces between them. An entry is a path, which may be followed by `@STEP` for the
    step that the file records, by `:TENSOR` for the name of its one tensor, or by `>TEXT` for a text file. `A->B` is a
    link, and a path that ends in `/` is an Orbax checkpoint.
    """

    files: str
    opens: str | None
    """The checkpoint that every command takes, or None if the folder is refused."""
    says: str = ""
    """Text that the note or the error holds."""
    steps: str | None = None
    """The steps that `trend` reports, where `-` is one without a number and `|` begins another series."""
    error: type = ckptool.UsageError


def build(files):
    """Write the entries of a layout into the folder `run`."""
    for entry in files.split():
        entry, _, link_target = entry.partition("->")
        entry, _, text = entry.partition(">")
        entry, _, tensor = entry.partition(":")
        name, _, step = entry.partition("@")
        path = Path("run", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if link_target:
            path.symlink_to(link_target)
        elif text:
            path.write_text(text)
        elif name.endswith("/"):
            shutil.copytree(Case("orbax-plain").path, path)
        else:
            write_checkpoint(path, tensor or "layer.weight", step)


def write_checkpoint(path, tensor, step):
    """Write a checkpoint of one tensor, in the format that the name suggests. Its values tell it from any other."""
    values = np.full(2, 1 + zlib.crc32(str(path).encode()) % 10**6 / 10**7, np.float32)
    if path.suffix == ".npy":
        np.save(path, values)
    elif path.suffix == ".npz":
        np.savez(path, **{tensor: values})
    elif path.suffix in (".h5", ".keras", ".bkp"):
        with h5py.File(path, "w") as file:
            file[tensor] = values
    elif path.suffix in (".safetensors", ""):
        save(path, {tensor: values}, {"step": step} if step else None)
    else:
        contents = {tensor: values, "global_step": int(step)} if step else {tensor: values}
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps(contents, protocol=4))


def within(folders, files):
    return " ".join(f"{folder}/{name}" for folder in folders.split() for name in files.split())


def index(name, *shards):
    weight_map = {f"w{number}": shard for number, shard in enumerate(shards)}
    text = json.dumps({"weight_map": weight_map}, separators=(",", ":"))
    return " ".join([f"{name}>{text}", *(f"{shard}:{tensor}" for tensor, shard in weight_map.items())])


TRAINER_STATE = "optimizer.pt rng_state.pth scheduler.pt training_args.bin trainer_state.json>{}"
ACCELERATE_STATE = "optimizer.bin scheduler.bin random_states_0.pkl"
STEPS = "checkpoint-500 checkpoint-1000"
HF_STEPS = within(STEPS, f"model.safetensors {TRAINER_STATE}")
HF_LATEST = "checkpoint-1000/model.safetensors"
HF_INDEX = index("model.safetensors.index.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
DIFFUSERS_MODEL = "diffusion_pytorch_model.safetensors"
TRACKER = "latest_checkpointed_iteration.txt"
MEGATRON_RANK = "mp_rank_00/model_optim_rng.pt"
HUB_CACHE = (
    "blobs/1a blobs/2b snapshots/aaa/model.safetensors->../../blobs/1a snapshots/fff/model.safetensors->../../blobs/2b"
)

# fmt: off
LAYOUTS = {
    "trainer": Layout(HF_STEPS, HF_LATEST, "the latest of 2 steps", "500 1000"),
    "trainer with final": Layout(
        f"{HF_STEPS} final/model.safetensors runs/Jan01/events.out>log",
        "final/model.safetensors", "which is named as the last", "500 1000 -"),
    "trainer with last, best and final": Layout(
        f"{HF_STEPS} " + within("last best checkpoint-final", "model.safetensors"),
        "checkpoint-final/model.safetensors", "and not best/, last/", "500 1000 - -"),
    "trainer with an empty final": Layout(f"{HF_STEPS} final/config.json>{{}}", HF_LATEST, steps="500 1000"),
    "trainer with a final evaluation": Layout(f"{HF_STEPS} final_eval/logits.npy", HF_LATEST, steps="500 1000"),
    "trainer with its model on top": Layout(f"{HF_STEPS} model.safetensors", "model.safetensors", steps="500 1000 -"),
    "trainer with a link as latest": Layout(
        f"{HF_STEPS} latest->checkpoint-1000", HF_LATEST, "which the link latest names", "500 1000"),
    "trainer rolled back by a link": Layout(
        f"{HF_STEPS} latest->checkpoint-500", "checkpoint-500/model.safetensors", steps="500"),
    "trainer with a named final": Layout(
        f"{HF_STEPS} llama-final/model.safetensors", "llama-final/model.safetensors", steps="500 1000 -"),
    "trainer with a final and a merged one": Layout(
        f"{HF_STEPS} " + within("final final_merged", "model.safetensors"), "final/model.safetensors"),
    "trainer with final embeddings": Layout(f"{HF_STEPS} final_embeddings/words.npy", HF_LATEST),
    "trainer with a numbered final": Layout(
        f"{HF_STEPS} final-1200/model.safetensors", "final-1200/model.safetensors", steps="500 1000 1200"),
    "trainer resumed after a numbered final": Layout(
        f"{HF_STEPS} checkpoint-700-final/model.safetensors", None, "run/checkpoint-1000"),
    "trainer with numbered data": Layout(
        f"{HF_STEPS} data/0.npy data/1.npy cache/img_0.pt:x cache/img_1.pt:x", HF_LATEST, steps="500 1000"),
    "a model above its folder of steps": Layout(
        "model.pt " + within("saved/step_1 saved/step_2", "model.pt"), "model.pt", steps="1 2 -"),
    "trainer with a value head": Layout(
        within(STEPS, "model.safetensors value_head.safetensors config.json>{}"), HF_LATEST, steps="500 1000"),
    "a final beside the folder of steps": Layout(
        within("checkpoints/step_1 checkpoints/step_2 final", "model.pt"), "final/model.pt", steps="1 2 -"),
    "final in the place of the step": Layout(
        within("step_1 step_2 step_final", "model.pt"), "step_final/model.pt", steps="1 2 -"),
    "latest in the place of the epoch": Layout("epoch_1.pt epoch_2.pt epoch_latest.pt", "epoch_latest.pt"),
    "nemo": Layout(
        within("gpt--val_loss=1.2-step=100 gpt--val_loss=1.1-step=200 gpt--val_loss=1.1-step=200-last", "weights/"),
        "gpt--val_loss=1.1-step=200-last/weights", steps="100 200"),
    "steps with units": Layout(
        "step_500.pt step_1k.pt step_1.5k.pt step_1M.pt", "step_1M.pt", steps="500 1000 1500 1000000"),
    "folders with units": Layout(
        within("checkpoint-500 checkpoint-1k", "model.pt"), "checkpoint-1k/model.pt", steps="500 1000"),
    "sizes with units": Layout("ckpt_125m.pt ckpt_350m.pt", None, "run/ckpt_125m.pt"),
    "keras with a loss and a final model": Layout(
        "model.01-0.50.h5 model.02-0.40.h5 final_model.h5", "final_model.h5", steps="1 2 -"),
    "a number as latest": Layout("latest>5 step_5/model.pt step_9/model.pt", "step_5/model.pt", steps="5"),
    "a path as latest": Layout("latest>./all/step_5/ all/step_5/model.pt all/step_9/model.pt", "all/step_5/model.pt"),
    "mmengine after a move": Layout(
        "last_checkpoint>/old/run/epoch_2.pth epoch_1.pth epoch_2.pth best_coco_mAP_epoch_1.pth", "epoch_2.pth"),
    "a repository with variants": Layout(
        "config.json>{} model.safetensors model.fp16.safetensors consolidated.safetensors",
        "model.safetensors", "and not consolidated.safetensors", "-"),
    "a repository with two frameworks": Layout("config.json>{} pytorch_model.bin tf_model.h5", "pytorch_model.bin"),
    "an adapter beside its base": Layout(
        "config.json>{} adapter_config.json>{} model.safetensors adapter_model.safetensors", None, "run/adapter_model"),
    "sentence-transformers": Layout(
        "modules.json>[] model.safetensors " + within("2_Dense 3_Dense", "model.safetensors"),
        "model.safetensors", steps="-"),
    "trainer with a broken link as latest": Layout(
        f"{HF_STEPS} latest->checkpoint-1500", None, '"checkpoint-1500", which is missing', error=ckptool.MissingError),
    "a final file": Layout("epoch_1.pt epoch_2.pt final.pt", "final.pt", steps="1 2 -"),
    "a final folder beside files": Layout("step_1.pt step_2.pt final/model.pt", "final/model.pt", steps="1 2 -"),
    "a final folder beside another model": Layout("final/model.pt teacher/model.pt", None, "run/teacher/model.pt"),
    "trainer with a link to its step": Layout(f"{HF_STEPS} best->checkpoint-1000", HF_LATEST, ""),
    "trainer with losses": Layout(f"{HF_STEPS} losses.npy", HF_LATEST, ""),
    "trainer with other arrays": Layout(
        f"{HF_STEPS} umap.npz:x probe.pt:x", HF_LATEST, ""),
    "trainer with numbered arrays": Layout(f"{HF_STEPS} attn_100.npy attn_2000.npy", HF_LATEST),
    "trainer with class weights": Layout(f"{HF_STEPS} class_weights.npy", HF_LATEST),
    "trainer with only its arguments on top": Layout(f"{HF_STEPS} training_args.bin", HF_LATEST),
    "trainer with an exported model": Layout(f"{HF_STEPS} gpt.pt", "gpt.pt", ""),
    "trainer in the middle of a save": Layout(
        f"{HF_STEPS} checkpoint-1500/rng_state.pth", HF_LATEST, "unfinished: run/checkpoint-1500", "500 1000"),
    "trainer with predictions for each step": Layout(f"{HF_STEPS} eval_step_2000/predictions.npy", HF_LATEST),
    "trainer with fsdp": Layout(
        within(STEPS, "pytorch_model_fsdp_0/ optimizer_0/ rng_state_0.pth scheduler.pt"),
        "checkpoint-1000/pytorch_model_fsdp_0"),
    "trainer with deepspeed": Layout(
        "model.safetensors latest>global_step5 global_step5/mp_rank_00_model_states.pt",
        "model.safetensors", ""),
    "peft": Layout(
        "adapter_model.safetensors training_args.bin " + within(STEPS, f"adapter_model.safetensors {TRAINER_STATE}"),
        "adapter_model.safetensors", ""),
    "accelerate": Layout(
        within("checkpoints/checkpoint_0 checkpoints/checkpoint_1",
               f"model.safetensors custom_checkpoint_0.pkl {ACCELERATE_STATE}"),
        "checkpoints/checkpoint_1/model.safetensors", "the latest of 2 steps"),
    "accelerate with two models": Layout(
        f"model.safetensors model_1.safetensors {ACCELERATE_STATE}", None, "run/model_1.safetensors"),
    "index beside other weights": Layout(
        f"{HF_INDEX} consolidated.safetensors original/consolidated.00.pth",
        "model.safetensors.index.json", ""),
    "index beside another index": Layout(
        f"{HF_INDEX} " + index("pytorch_model.bin.index.json", "pytorch_model-00001-of-00001.bin"),
        "model.safetensors.index.json", "the safetensors copy"),
    "hub cache": Layout(
        f"{HUB_CACHE} refs/main>aaa", "snapshots/aaa/model.safetensors", "which refs/main names"),
    "hub cache without main": Layout(f"{HUB_CACHE} refs/v1>aaa", None, "run/snapshots/fff/model.safetensors"),
    "hub cache whose main has no weights": Layout(
        "blobs/1a snapshots/aaa/model.safetensors->../../blobs/1a snapshots/fff/config.json>{} refs/main>fff",
        None, 'names "fff", which holds no finished model', error=ckptool.MissingError),
    "a file beside an index": Layout(f"{HF_INDEX} model.safetensors", "model.safetensors", "and not model.safe", "-"),
    "a file that its index lists": Layout(
        index("model.safetensors.index.json", "model.safetensors", "mtp.safetensors"), "model.safetensors.index.json"),
    "a file beside an index of diffusers": Layout(
        f"{DIFFUSERS_MODEL} " + index(f"{DIFFUSERS_MODEL}.index.json", "a.safetensors", "b.safetensors"),
        f"{DIFFUSERS_MODEL}.index.json"),
    "deepspeed whose latest is gone": Layout(
        "latest>global_step6 " + within("global_step2 global_step4", "mp_rank_00_model_states.pt"),
        None, '"global_step6", which is missing', error=ckptool.MissingError),
    "deepspeed deleted beside the model": Layout(
        "model.safetensors latest>global_step5", "model.safetensors", steps="-"),
    "megatron in the middle of a save": Layout(
        f"{TRACKER}>200 " + within("iter_0000100 iter_0000200 iter_0000300", MEGATRON_RANK),
        f"iter_0000200/{MEGATRON_RANK}", f"which {TRACKER} names", "100 200"),
    "deepspeed whose latest names itself": Layout(
        "latest>latest global_step2/model.pt", None, "no finished model", error=ckptool.MissingError),
    "deepspeed whose latest leads outside": Layout(
        "latest>../other ../other/model.pt global_step2/model.pt", None, "is missing", error=ckptool.MissingError),
    "deepspeed whose latest leads in a circle": Layout(
        "latest>step1 step1->.", None, 'run/latest: it names "step1"', error=ckptool.MissingError),
    "megatron's release": Layout(f"{TRACKER}>release release/{MEGATRON_RANK}", f"release/{MEGATRON_RANK}"),
    "megatron whose step is empty": Layout(
        f"{TRACKER}>200 iter_0000100/{MEGATRON_RANK} iter_0000200/{MEGATRON_RANK}.tmp",
        None, "holds no finished model", error=ckptool.MissingError),
    "verl": Layout(
        f"{TRACKER}>2 " + within("global_step_2 global_step_4", "actor/model.pt"), "global_step_2/actor/model.pt",
        steps="2"),
    "stable-baselines3": Layout(
        "_stable_baselines3_version>2.9 policy.pth policy.optimizer.pth pytorch_variables.pth", "policy.pth", "", "-"),
    "deepspeed rolled back": Layout(
        "latest>global_step2 " + within("global_step2 global_step4", "mp_rank_00_model_states.pt"),
        "global_step2/mp_rank_00_model_states.pt", "which the file latest names", "2"),
    "lightning logs": Layout(
        "version_0/checkpoints/epoch=1-step=8.ckpt@8 version_1/checkpoints/epoch=0-step=4.ckpt@4",
        "version_1/checkpoints/epoch=0-step=4.ckpt", "the latest of 2 versions"),
    "lightning's working folder": Layout(
        "losses.npy " + within("lightning_logs/version_0 lightning_logs/version_1", "checkpoints/epoch=0-step=4.ckpt"),
        "lightning_logs/version_1/checkpoints/epoch=0-step=4.ckpt", "the latest of 2 versions"),
    "lightning with a named logger": Layout(
        "logs/mnist/version_0/checkpoints/last.ckpt", "logs/mnist/version_0/checkpoints/last.ckpt"),
    "lightning with two loggers": Layout(
        within("logs/mnist logs/cifar", "version_0/checkpoints/last.ckpt"), None, "run/logs/cifar/version_0"),
    "lightning's logs beside a model": Layout(
        "out/model.pt lightning_logs/version_0/checkpoints/last.ckpt", "out/model.pt", ""),
    "lightning with last": Layout(
        "epoch=3-step=400.ckpt@400 last.ckpt@500", "last.ckpt", "the highest step (500)", "400 500"),
    "lightning with a copy as last": Layout("epoch=3-step=400.ckpt@400 last.ckpt@400", "last.ckpt"),
    "lightning with a stale last": Layout("epoch=3-step=400.ckpt@400 last.ckpt@300", "epoch=3-step=400.ckpt"),
    "lightning with a link as last": Layout(
        "epoch=2-step=300.ckpt@300 epoch=3-step=400.ckpt@400 last.ckpt->epoch=3-step=400.ckpt",
        "epoch=3-step=400.ckpt", "the latest of 2 steps"),
    "lightning with a broken link as last": Layout(
        "epoch=2-step=300.ckpt@300 last.ckpt->epoch=3-step=400.ckpt", "epoch=2-step=300.ckpt"),
    "lightning resumed": Layout(
        "epoch=3-step=400.ckpt@400 last.ckpt@400 last-v1.ckpt@900 last-v2.ckpt@700", "last-v1.ckpt"),
    "lightning run twice": Layout(
        "epoch=3-step=400.ckpt@400 epoch=3-step=400-v1.ckpt@400", "epoch=3-step=400-v1.ckpt"),
    "lightning with a loss": Layout(
        "val_loss=0.12-epoch=9.ckpt val_loss=0.50-epoch=2.ckpt", "val_loss=0.12-epoch=9.ckpt", "the latest of 2 steps"),
    "lightning with only a loss": Layout("val_loss=0.12.ckpt@900 val_loss=0.50.ckpt@200", "val_loss=0.12.ckpt"),
    "lightning with a name, a loss and last": Layout(
        "mnist-epoch=02-val_loss=0.32.ckpt@300 mnist-epoch=04-val_loss=-0.10.ckpt@500 last.ckpt@600", "last.ckpt"),
    "keras with a loss": Layout(
        "weights.09-0.89.keras weights.10-0.20.keras", "weights.10-0.20.keras", "the latest of 2 steps"),
    "keras epochs": Layout("model_00000.weights.h5 model_00001.weights.h5", "model_00001.weights.h5"),
    "keras shards without their index": Layout(
        "model_00000.weights.h5:a model_00001.weights.h5:b", "model_?????.weights.h5", "2 shards", "-"),
    "keras backup": Layout(
        "latest.weights.h5 latest.weights.h5.bkp training_metadata.json>{}",
        "latest.weights.h5", ""),
    "keras best beside epochs": Layout("best.keras cp-0001.keras cp-0002.keras", None, "run/best.keras"),
    "orbax": Layout("ckpt_5/ ckpt_10/ metrics.npz", "ckpt_10", "the latest of 2 steps"),
    "orbax in the middle of a save": Layout("5/ 10/ 15.orbax-checkpoint-tmp-0/", "10", "skipping what is unfinished"),
    "fairseq": Layout(
        "checkpoint1.pt@100 checkpoint2.pt@200 checkpoint_3_250.pt@250 checkpoint_best.pt@100 checkpoint_last.pt@250 "
        "checkpoint.best_loss_4.20.pt@100", "checkpoint_last.pt", "the highest step (250)", "100 200 250"),
    "fairseq within an epoch": Layout("checkpoint_3_900.pt@900 checkpoint_3_1000.pt@1000", "checkpoint_3_1000.pt"),
    "timm": Layout(
        "checkpoint-3.pth.tar checkpoint-7.pth.tar last.pth.tar model_best.pth.tar recovery-8-100.pth.tar",
        "last.pth.tar", "which is named as the last"),
    "timm's runs": Layout(
        within("20240101-120000-resnet50-224 20240102-090000-resnet50-224", "last.pth.tar"),
        "20240102-090000-resnet50-224/last.pth.tar", "the highest-numbered of 2"),
    "ultralytics": Layout(
        "weights/best.pt weights/last.pt weights/epoch10.pt results.csv>epoch",
        "weights/last.pt", ""),
    "ultralytics' runs": Layout(
        within("train/weights train2/weights", "best.pt last.pt"), None, "run/train2/weights/last.pt"),
    "diffusers pipeline whose index names no parts": Layout(
        f"model_index.json>{{}} text_encoder/model.safetensors unet/{DIFFUSERS_MODEL} vae/{DIFFUSERS_MODEL} "
        "vae/diffusion_pytorch_model.fp16.safetensors", None, "run/text_encoder/model.safetensors"),
    "diffusers training": Layout(
        within(STEPS, f"unet/{DIFFUSERS_MODEL} {ACCELERATE_STATE}"), f"checkpoint-1000/unet/{DIFFUSERS_MODEL}"),
    "diffusers training with an average": Layout(
        within(STEPS, f"unet/{DIFFUSERS_MODEL} unet_ema/{DIFFUSERS_MODEL} {ACCELERATE_STATE}"),
        None, "run/checkpoint-1000/unet_ema/"),
    "diffusers lora": Layout(
        "pytorch_lora_weights.safetensors " + within(STEPS, f"pytorch_lora_weights.safetensors {ACCELERATE_STATE}"),
        "pytorch_lora_weights.safetensors", ""),
    "steps counted in each epoch": Layout("epoch_1_step_900.pt epoch_2_step_100.pt", "epoch_2_step_100.pt"),
    "steps before epochs": Layout("step900_ep1/w.pt step100_ep2/w.pt step50_ep2/w.pt", "step100_ep2/w.pt"),
    "labels after numbers": Layout("1_epochs_900_steps.pt 2_epochs_100_steps.pt", "2_epochs_100_steps.pt"),
    "stages": Layout("stage1_iter900.pt stage2_iter100.pt", "stage2_iter100.pt"),
    "fractions of epochs": Layout("epoch_0.5.pt epoch_1.pt epoch_1.5.pt", "epoch_1.5.pt", steps="- 1 -"),
    "steps recorded afresh in each epoch": Layout("epoch_1.pt@900 epoch_2.pt@100", "epoch_2.pt", steps="1 2"),
    "numbered files with the same tensors": Layout(
        "model-00000.safetensors model-00001.safetensors", "model-00001.safetensors", "the latest of 2 steps"),
    "numbered files of a model that was wrapped": Layout("model_1.pt:w model_2.pt:module.w", "model_2.pt"),
    "numbered arrays": Layout("weights_1.npy weights_2.npy", "weights_2.npy"),
    "a step that safetensors records": Layout("best.safetensors@90 final.safetensors@100", "final.safetensors"),
    "models with optimizers": Layout("model_100.pt model_200.pt optimizer_100.pt optimizer_200.pt", "model_200.pt"),
    "losses beside a final model": Layout("losses.npy final/model.safetensors", "final/model.safetensors"),
    "arrays beside data": Layout("embeddings.npy data/a.npy data/b.npy", "embeddings.npy", ""),
    "nothing but logged arrays": Layout("step_1/losses.npy step_2/losses.npy", "step_2/losses.npy"),
    "two networks": Layout("G_100.pth@100 G_200.pth@200 D_100.pth@100", None, "run/D_100.pth"),
    "two models that record steps": Layout("base.ckpt@100 inpainting.ckpt@200", None, "run/base.ckpt"),
    "the best of each fold": Layout("fold_1_best.pt@100 fold_2_best.pt@200", None, "run/fold_1_best.pt"),
    "parts of several steps": Layout("step1_0.pt:a step1_1.pt:b step2_0.pt:a step2_1.pt:b", None, "run/step2_0.pt"),
    "scores": Layout("model_acc_91.pt model_acc_95.pt", None, "run/model_acc_91.pt"),
    "learning rates": Layout("net_1e-4.pt net_1e-5.pt", None, "run/net_1e-4.pt"),
    "quantizations": Layout("llama-Q4_0.safetensors llama-Q4_1.safetensors", None, "run/llama-Q4_0.safetensors"),
}
# fmt: on


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "ckptool")


OPENING = {name: layout for name, layout in LAYOUTS.items() if layout.opens}
MODELS = {name: layout for name, layout in OPENING.items() if name != "nothing but logged arrays"}
REFUSED = {name: layout for name, layout in LAYOUTS.items() if not layout.opens}


def read_all(name):
    checkpoint = ckptool.open(name)
    return {tensor: checkpoint[tensor].read().tobytes() for tensor in checkpoint}


@pytest.mark.parametrize("layout", OPENING.values(), ids=OPENING)
def test_every_command_takes_the_same_checkpoint(layout, caplog):
    build(layout.files)
    path = f"run/{layout.opens}"
    assert os.path.relpath(ckptool.open("run").path) == path
    [note] = caplog.messages
    assert layout.says in note
    of_modules = [f"{name}.layer.weight" for name in ("2_Dense", "3_Dense") if name in layout.files]
    assert [row for row in ckptool.ls("run") if row.name not in of_modules] == ckptool.ls(path)
    assert {(row.checkpoint, row.error) for row in ckptool.scan("run")} == {(path, None)}
    assert {(row.checkpoint, row.error) for row in ckptool.verify("run", save="manifest")} == {(path, None)}
    ckptool.export("run", "folder.safetensors", exclude=of_modules)
    ckptool.export(path, "named.safetensors")
    assert read_all("folder.safetensors") == read_all("named.safetensors")


@pytest.mark.parametrize("layout", MODELS.values(), ids=MODELS)
def test_trend_ends_with_that_checkpoint(layout):
    build(layout.files)
    steps = []
    ckptool.trend("run", on_step=steps.append)
    all_series = [list(group) for _, group in groupby(steps, lambda step: step.series)]
    if layout.steps is not None:
        words = [" ".join("-" if step.step is None else str(step.step) for step in series) for series in all_series]
        assert " | ".join(words) == layout.steps
    opened = ckptool.open("run")
    recorded_step = read_recorded_step(LOCAL, opened.source)
    # A step may be there twice: through a link, or as a copy that is called the last.
    assert any(
        os.path.realpath(series[-1].checkpoint) == os.path.realpath(opened.path)
        or ("last" in opened.path and recorded_step and series[-1].step == recorded_step)
        for series in all_series
    )


@pytest.mark.parametrize("layout", REFUSED.values(), ids=REFUSED)
def test_every_command_lists_the_choices_or_names_the_broken_pointer(layout):
    build(layout.files)
    commands = [ckptool.open, ckptool.ls, lambda name: ckptool.export(name, "out.safetensors")]
    if layout.error is ckptool.MissingError:
        commands.append(ckptool.trend)  # Where several runs are the riddle, it follows each.
    for command in commands:
        with pytest.raises(layout.error, match=re.escape(layout.says)):
            command("run")
    for command in (ckptool.scan, lambda name: ckptool.verify(name, save="manifest")):
        try:
            [error] = command("run").errors
        except ckptool.CkptoolError as raised:
            error = raised
        assert layout.says in str(error)


@pytest.mark.parametrize("layout", OPENING.values(), ids=OPENING)
def test_a_walk_for_everything_finds_each_file_and_the_same_model(layout):
    build(layout.files)
    [saves] = walk(SourceFinder(LOCAL), ["run"], Reach.EVERYTHING)
    assert f"run/{layout.opens}" in [save.source.name for save in select_leaders(saves)]
    found = {os.path.realpath(shard) for save in saves for shard in save.source.shards}
    files = [path for path in Path("run").rglob("*") if path.suffix in (".pt", ".safetensors") and path.exists()]
    assert {os.path.realpath(path) for path in files} <= found


@pytest.mark.parametrize(
    "name", ["checkpoint-{}/optimizer.pt", "tmp-checkpoint-{}/model.safetensors", "checkpoint-{}.tmp/model.safetensors"]
)
def test_only_an_unfinished_save_after_the_last_step_is_the_latest(name):
    build(f"{HF_STEPS} {name.format(700)} {name.format(1500)}")
    listing = list_run_steps(LOCAL, ["run"])
    assert len(listing.unfinished) == 2
    assert listing.unfinished_latest == [os.path.dirname(f"run/{name.format(1500)}")]


def test_opening_a_run_lists_no_earlier_step(monkeypatch):
    build(within(" ".join(f"checkpoint-{step}" for step in range(50)), "model.safetensors"))
    listed = set()
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.add(os.path.basename(path)) or listdir(path))
    ckptool.open("run")
    assert {name for name in listed if name.startswith("checkpoint-")} == {"checkpoint-49"}


def test_a_nan_in_the_final_model_fails_a_check_of_the_run():
    build(HF_STEPS)
    save("run/final/model.safetensors", {"layer.weight": np.full(2, np.nan, np.float32)})
    assert ckptool.trend("run", check=True).exit_code == 1


def test_a_nan_in_either_model_of_a_step_fails_a_check_of_the_run():
    build(within("step_1 step_2", "actor/model.safetensors critic/model.safetensors"))
    save("run/step_2/critic/model.safetensors", {"layer.weight": np.full(2, np.nan, np.float32)})
    assert ckptool.trend("run", check=True).exit_code == 1


def test_a_run_is_followed_in_an_archive_that_keeps_its_whole_path():
    build(within("home/me/out", f"{HF_STEPS} final/model.safetensors"))
    shutil.make_archive("packed", "tar", "run")
    steps = []
    ckptool.trend("packed.tar", on_step=steps.append)
    assert [step.step for step in steps] == [500, 1000, None]
    assert steps[-1].checkpoint == "packed.tar/home/me/out/final/model.safetensors"


def test_pictures_in_a_folder_for_each_class_are_not_looked_into(reads):
    build("out/model.pt " + " ".join(f"images/n{number % 50}/{number}.JPEG>data" for number in range(200)))
    assert ckptool.open("run").path.endswith("model.pt")
    assert len(reads) < 20


@pytest.mark.parametrize("extension", ["jpg", "pcd"])
def test_a_heap_of_other_files_is_not_looked_into(extension, reads):
    build("model.pt " + " ".join(f"{number}.{extension}>data" for number in range(500)))
    assert ckptool.open("run").path.endswith("model.pt")
    assert len(reads) < 20


def test_megatrons_zarr_save_is_its_arrays_and_a_lost_chunk_is_no_zeros():
    array = {"shape": [4], "chunks": [2], "dtype": "<f4", "fill_value": None, "order": "C", "zarr_format": 2}
    array = json.dumps(array | {"compressor": None, "filters": None}, separators=(",", ":"))
    build(within("iter_0000100", f'common.pt metadata.json>{{"sharded_backend":"zarr"}} w/.zarray>{array}'))
    values = np.arange(4, dtype="<f4")
    for number, chunk in enumerate(values.reshape(2, 2)):
        chunk.tofile(f"run/iter_0000100/w/{number}")
    assert read_all("run") == {"w": values.tobytes()}
    os.remove("run/iter_0000100/w/1")
    assert ckptool.verify("run").exit_code == 1


@pytest.mark.parametrize("template", ["model-{:05}.safetensors", "part{}.pt", "weights_{}.npz"])
@pytest.mark.parametrize("first", [0, 1])
def test_numbered_files_with_different_tensors_are_shards(template, first):
    build(" ".join(f"{template.format(first + number)}:w{number}" for number in range(11)))
    checkpoint = ckptool.open("run")
    assert list(checkpoint) == list(ckptool.open(checkpoint.path)) == [f"w{number}" for number in range(11)]


def test_a_gap_among_numbered_shards_is_a_missing_shard():
    build("model-00000.safetensors:a model-00001.safetensors:b model-00003.safetensors:d")
    [problem] = ckptool.open("run").problems
    assert isinstance(problem, ckptool.MissingError)
    assert problem.path.endswith("model-00002.safetensors")


def test_numbered_files_that_only_partly_differ_are_refused():
    build("model_0.pt:a model_1.pt:a model_2.pt:b")
    with pytest.raises(ckptool.UsageError, match="several checkpoints"):
        ckptool.open("run")


def test_the_snapshots_folder_follows_main_too():
    build(f"{HUB_CACHE} refs/main>aaa")
    assert ckptool.open("run/snapshots/").path.endswith("aaa/model.safetensors")


def test_one_note_says_what_was_chosen_and_names_no_earlier_step(caplog):
    build(within("final " + " ".join(f"checkpoint-{step}00" for step in range(1, 41)), "model.safetensors"))
    ckptool.open("run")
    [note] = caplog.messages
    assert note == "opening run/final/model.safetensors, which is named as the last"


def test_steps_that_a_state_file_passes_over_are_named(caplog):
    shutil.copytree(Case("tf2-run").folder, "run")
    Path("run/checkpoint").write_text('model_checkpoint_path: "model.ckpt-100"')
    ckptool.open("run")
    assert "and not model.ckpt-90, model.ckpt-200" in caplog.text


@pytest.mark.parametrize("case", ["orbax-plain", "dcp-grid", "dcp-safetensors"])
def test_weights_in_a_folder_that_is_itself_a_checkpoint_are_named(case, caplog):
    shutil.copytree(Case(case).path, "run")
    build("exported.pt")
    ckptool.open("run")
    assert "and not exported.pt" in caplog.text


def test_only_the_last_of_many_steps_is_opened_to_compare_it_with_last(monkeypatch):
    build("last.ckpt@300 " + " ".join(f"epoch={epoch}-step={epoch}0.ckpt@{epoch}0" for epoch in range(30)))
    opened = []
    read = siblings.read_recorded_step
    monkeypatch.setattr(siblings, "read_recorded_step", lambda *args: opened.append(args[1].name) or read(*args))
    assert ckptool.open("run").path.endswith("last.ckpt")
    assert sorted(opened) == ["run/epoch=29-step=290.ckpt", "run/last.ckpt"]
