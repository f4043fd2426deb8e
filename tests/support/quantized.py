"""The quantized fixtures that the real libraries wrote, with the weights that those libraries compute from them."""

import json
import shutil
from pathlib import Path

import numpy as np

import ckptool
from tests.support.cases import FIXTURES
from tests.support.files import save

_ROUNDED_TO_BFLOAT16 = ("compressed-floats",)
_ROUNDED_TO_FLOAT16 = ("gptq", "awq")


class QuantizedCase:
    format = "safetensors"

    def __init__(self, name, folder=None):
        self.name = name
        self.folder = folder or FIXTURES / "quantized" / name
        self.path = str(self.folder)
        self.model_options = {"dequantize": True}
        with np.load(FIXTURES / "quantized" / f"{name}.npz") as archive:
            self.arrays = dict(archive)

    def __repr__(self):
        return self.name

    def copy_to(self, parent):
        """Return a copy that a test may damage."""
        return type(self)(self.name, Path(shutil.copytree(self.folder, Path(parent) / self.name)))

    def assert_close(self, got, expected):
        """Compare values, allowing for the dtype in which the library computes them."""
        tolerance = 1e-6
        if self.name.startswith(_ROUNDED_TO_BFLOAT16):
            tolerance = 2**-7
        elif self.name.startswith(_ROUNDED_TO_FLOAT16):
            tolerance = 2**-10
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=1e-8, strict=True)

    def read_stored(self):
        return {name: tensor[...] for name, tensor in ckptool.open(self.path, dequantize=False).items()}

    def read_settings(self):
        return json.loads((self.folder / "config.json").read_text())["quantization_config"]


class DamagedQuantizedCase(QuantizedCase):
    """A fixture for the damage trials, which compare bits. It expects the intact values, once they pass as right."""

    def __init__(self, name, folder=None):
        super().__init__(name, folder)
        for weight, tensor in ckptool.open(self.path).items():
            self.assert_close(tensor[...], self.arrays[weight])
            self.arrays[weight] = tensor[...]


QUANTIZED_CASES = [QuantizedCase(path.stem) for path in sorted((FIXTURES / "quantized").glob("*.npz"))]
CASES_OF_PLAIN_TENSORS = [case for case in QUANTIZED_CASES if not case.name.startswith("torchao")]
"""Those whose tensors can be saved again, without a pickle or metadata that describes them."""


def save_model(folder, tensors, settings=None, **config):
    """Write a folder with `tensors`, and with a config.json if there are settings."""
    save(folder / "model.safetensors", tensors)
    if settings is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": settings, **config}))
    return folder
