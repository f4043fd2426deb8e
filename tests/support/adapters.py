"""The adapters that PEFT and other libraries wrote, with the tensors that their own merges gave."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import safe_open

import ckptool
from tests.support.cases import FIXTURES, assert_same
from tests.support.files import save

ADAPTERS = FIXTURES / "adapters"
ADAPTER_CASES = sorted(path.name for path in (ADAPTERS / "cases").iterdir())
DIALECTS = FIXTURES / "dialects"
DIALECT_CASES = sorted(path.stem for path in (DIALECTS / "merged").iterdir())


def load(path):
    return {name: tensor[()] for name, tensor in ckptool.open(path).items()}


class AdapterCase:
    """An adapter and its base. With `folder`, they are copies there that a test may change."""

    def __init__(self, name, folder=None):
        """`name` is one of `ADAPTER_CASES`, or of `DIALECT_CASES`, which name their base too."""
        case, _, base = name.partition("--")
        root = DIALECTS if base else ADAPTERS
        merged_path = root / f"merged/{name}.safetensors"
        with safe_open(merged_path, "numpy") as file:
            self.base = root / "bases" / (base or file.metadata()["base"])
        self.adapter = root / "cases" / case
        self.changed = load(merged_path)
        self.merged = load(self.base) | self.changed
        if folder:
            self.base = Path(shutil.copytree(self.base, folder / "base"))
            self.adapter = Path(shutil.copytree(self.adapter, folder / "adapter"))

    def open(self, **options):
        return ckptool.open(self.base, adapter=self.adapter, **options)

    def configure(self, **settings):
        update_json(self.adapter / "adapter_config.json", settings)

    def edit_base(self, edit):
        save(self.base / "model.safetensors", edit(load(self.base)))

    def edit_adapter(self, edit):
        save(self.adapter / "adapter_model.safetensors", edit(load(self.adapter)))

    def check(self, checkpoint=None, rename=str):
        """Assert that a checkpoint has the library's merged tensors, and the base's own bits in all the others."""
        checkpoint = self.open() if checkpoint is None else checkpoint
        assert set(checkpoint) == {rename(name) for name in self.merged}
        for name, expected in self.merged.items():
            compare = assert_close if name in self.changed else assert_same
            compare(checkpoint[rename(name)][()], expected)


class DamagedAdapter:
    """An adapter whose files the damage tests harm. It has those attributes of a `Case` that they use."""

    format = "adapter"

    def __init__(self, name, folder=None):
        case = AdapterCase(name)
        case.check()
        self.name = name
        self.path = case.base
        self.folder = folder or case.adapter
        self.model_options = {"adapter": self.folder}
        self.arrays = {name: tensor[()] for name, tensor in case.open().items()}

    def copy_to(self, parent):
        return DamagedAdapter(self.name, Path(shutil.copytree(self.folder, Path(parent) / self.name)))


def update_json(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_close(got, expected):
    """The sums may differ in their order, which costs a few roundings of float32 or one of a narrower dtype."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    wide = expected.astype(np.float64)
    rounding = float(ml_dtypes.finfo(expected.dtype).eps)
    np.testing.assert_allclose(got.astype(np.float64), wide, rtol=rounding, atol=1e-6 * np.abs(wide).max())


def save_adapter(folder, tensors, **settings):
    """Write an adapter that a test makes up, and return its folder."""
    save(folder / "adapter_model.safetensors", {f"base_model.model.{name}": values for name, values in tensors.items()})
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | settings))
    return folder
