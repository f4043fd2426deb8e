"""The fixtures that the real frameworks wrote, with the values that they must give."""

import base64
import json
import shutil
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np

from ckptool.storage.system import cached_property

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name, name))


class Case:
    def __init__(self, name, folder=None):
        self.name = name
        self.folder = folder or FIXTURES / "checkpoints" / name
        self.facts = json.loads((FIXTURES / "expected" / f"{name}.json").read_text())
        self.format = self.facts["format"]
        self.paths = [(self.folder / path).as_posix() for path in self.facts["paths"]]
        self.path = self.paths[0]
        self.model_options = {}
        self.listing = {name: (t["dtype"], tuple(t["shape"])) for name, t in self.facts["tensors"].items()}

    def __repr__(self):
        return self.name

    @cached_property
    def arrays(self):
        """Without the tensors whose values are refused."""
        arrays = {}
        for name, tensor in self.facts["tensors"].items():
            if "raw" in tensor:
                flat = np.frombuffer(zlib.decompress(base64.b64decode(tensor["raw"])), numpy_dtype(tensor["reads_as"]))
                arrays[name] = flat.reshape(tensor["shape"])
            elif "strings" in tensor:
                arrays[name] = np.array(list(map(bytes.fromhex, tensor["strings"])), object).reshape(tensor["shape"])
        return arrays

    @property
    def numbers(self):
        return {name: values for name, values in self.arrays.items() if values.dtype != object}

    def copy_to(self, parent):
        """A copy that a test may damage."""
        return Case(self.name, Path(shutil.copytree(self.folder, Path(parent) / self.name)))


CASES = [Case(path.stem) for path in sorted((FIXTURES / "expected").glob("*.json"))]


def assert_same(got, expected):
    """Bit for bit."""
    expected = np.asarray(expected, object if isinstance(expected, bytes) else None)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tolist() == expected.tolist() if got.dtype == object else got.tobytes() == expected.tobytes()


def flip_bit(path, offset):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 0x10
    Path(path).write_bytes(data)


def cut(path, size):
    """Keep `size` bytes, or if that is negative, drop so many."""
    Path(path).write_bytes(Path(path).read_bytes()[:size])
