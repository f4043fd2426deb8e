"""The stopped jobs and the manifest that `fixtures/stored/` keeps of each format version.

`python -m tests.support.samples` writes those of the present version. Those of a released one never change.
"""

import os
import sqlite3
from contextlib import chdir, suppress
from pathlib import Path

import ml_dtypes
import numpy as np

import ckptool
from ckptool.pipeline.state_file import StateFile
from ckptool.version import STATE_VERSION
from tests.support.cases import FIXTURES
from tests.support.files import save

STORED = FIXTURES / "stored"
ROOT = "/sample"
"""Stands in the states for the folder in which they were written."""
BLOCK_BYTES = 512

A = {"bias": np.float32([1, np.nan, -3]), "w": np.arange(1024, dtype=np.float32).reshape(32, 32) / 8}
B = {"bias": A["bias"], "w": A["w"] + np.eye(32, dtype=np.float32)}
SMALL = {f"t{number:03}": np.int8([number % 100, -7]) for number in range(260)}
CODES = {"a.weight": (A["w"] - 64).astype(ml_dtypes.float8_e4m3fn), "a.weight_scale": np.float32(0.25)}
WORDS = np.array([b"word %d" % number for number in range(64)])
MATRICES = np.sin(np.arange(140.0 * 6) ** 2).astype(np.float32).reshape(140, 2, 3)
ORIGINAL = {f"layers.{number}.weight": values for number, values in enumerate(MATRICES)}
_WRONG = ORIGINAL | {
    name: ORIGINAL[name] + np.float32([0, 0, 0.001]) for name in ("layers.3.weight", "layers.135.weight")
}
TRANSPOSED = {name: values.T for name, values in _WRONG.items()}
_WEIGHTS = np.sin(np.arange(48.0 * 16) ** 2.5).astype(np.float32).reshape(48, 16)
SPLIT = {f"a.{letter}_proj.weight": values for letter, values in zip("qkv", np.split(_WEIGHTS, 3), strict=True)}
FUSED = {"a.qkv_proj.weight": _WEIGHTS}

JOBS = {
    "scan": lambda run: ckptool.scan(["b.safetensors", "a.npz"], ["bias", "w"], run=run),
    "bundles": lambda run: ckptool.scan("small.safetensors", run=run),
    "histogram": lambda run: ckptool.scan("a.npz", "w", histogram=True, run=run),
    "verify": lambda run: ckptool.verify("a.npz", save="saved.jsonl", run=run),
    "diff": lambda run: ckptool.diff("a.npz", "b.safetensors", run=run),
    "match": lambda run: ckptool.diff("split.safetensors", "fused.safetensors", match=True, run=run),
    "transpose": lambda run: ckptool.diff(
        "split.safetensors", "fused.safetensors", "layers.*", transpose="layers.*", run=run
    ),
    "read": lambda run: ckptool.read("a.npz", ["bias", "w[::-1]"], "out.raw", run=run),
    "quantized": lambda run, **options: ckptool.scan("fp8.safetensors", run=run, **options),
    "export": lambda run: ckptool.export("a.npz", "out", ["bias", "w"], dtype="float16", max_shard_size=99, run=run),
}
_STOP_BYTES = {"scan": 6000, "bundles": 1, "quantized": 1, "histogram": 2000, "verify": 6000, "match": 10_000}


def set_times(folder):
    """A state pins the times of its inputs, which Git does not keep."""
    for path in [folder / "a.npz", *folder.glob("*.safetensors")]:
        os.utime(path, ns=(10**18, 10**18))


def move_state(path, old_folder, new_folder):
    file = StateFile(str(path))
    old, new = old_folder.as_posix().encode(), new_folder.as_posix().encode()
    file.commit({key: value.replace(old, new) for key, value in file.values.items()})
    file.close()


def _write(folder):
    np.savez("a.npz", **A, words=WORDS)
    save("b.safetensors", B)
    save("small.safetensors", SMALL)
    save("fp8.safetensors", CODES)
    save("split.safetensors", SPLIT | ORIGINAL)
    save("fused.safetensors", FUSED | TRANSPOSED)
    set_times(folder)
    ckptool.verify("a.npz", save="manifest.jsonl")
    for name, job in JOBS.items():
        with suppress(ckptool.StoppedError):
            job(ckptool.Run("state", max_bytes=_STOP_BYTES.get(name, 2000), block_bytes=BLOCK_BYTES))
        os.rename("state", f"{name}.state")
        move_state(f"{name}.state", folder, Path(ROOT))
        with sqlite3.connect(f"{name}.state") as database:
            database.execute("VACUUM")  # its free pages still name this folder


if __name__ == "__main__":
    (target := STORED / f"version-{STATE_VERSION}").mkdir(parents=True)
    with chdir(target):
        _write(target)
