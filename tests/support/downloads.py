"""Downloads from the hub, laid out as huggingface_hub leaves them."""

import hashlib
import json
import os
import time
from pathlib import Path

import numpy as np

from tests.support.files import save

COMMIT = "c0ffee" + "0" * 34
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"


def weights(number, fill=1):
    return {f"{name}{number}": np.full(5000, fill, np.float32) for name in "ab"}


def git_hash(data, algorithm="sha1"):
    return hashlib.new(algorithm, b"blob %d\0" % len(data) + data).hexdigest()


def download(tmp_path, layout, *, without=(), tree=True, git="sha1", extra=None):
    """Return the folder of a model that was downloaded a minute ago."""
    origin = tmp_path / "origin"
    files = {name: Path(save(origin / name, weights(number))).read_bytes() for number, name in enumerate(SHARDS)}
    weight_map = {tensor: name for number, name in enumerate(SHARDS) for tensor in weights(number)}
    files |= {
        INDEX: json.dumps({"weight_map": weight_map}).encode(),
        "config.json": b'{"model_type": "toy", "length": 4096}',
        "tokenizer.json": b'{"vocab": ["a", "b"]}',
        "tokenizer_config.json": b"{}",
        "README.md": b"A model.\n",
        "rust_model.ot": bytes(range(256)),
    } | (extra or {})
    repository = tmp_path / "models--owner--model"
    root = repository / "snapshots" / COMMIT if layout == "cache" else tmp_path / "model"
    records = repository if layout == "cache" else root / ".cache/huggingface"
    then = time.time() - 60

    def write(path, data):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        os.utime(path, (then, then))

    listing = {}
    for name, data in files.items():
        is_large = name.endswith((".safetensors", ".ot"))
        etag = hashlib.sha256(data).hexdigest() if is_large else git_hash(data, git)
        listing[name] = {"size": len(data), "blob_id": etag}
        if is_large:
            listing[name] |= {"blob_id": git_hash(b"pointer", git), "lfs_sha256": etag, "lfs_size": len(data)}
        if name in without:
            continue
        if layout == "cache":
            blob = repository / "blobs" / etag
            write(blob, data)
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).symlink_to(os.path.relpath(blob, (root / name).parent))
            os.utime(root / name, (then, then), follow_symlinks=False)
        else:
            write(root / name, data)
            write(records / "download" / f"{name}.metadata", f"{COMMIT}\n{etag}\n{then}\n".encode())
    if tree:
        write(records / "trees" / f"{COMMIT}.json", json.dumps({"format_version": 1, "files": listing}).encode())
    return root


def damage(path, start=None, keep_time=True):
    """Zero the second half of a file, or all from `start` on."""
    status, data = path.stat(), path.read_bytes()
    path.write_bytes(data[: len(data) // 2 if start is None else start].ljust(len(data), b"\0"))
    if keep_time:
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
