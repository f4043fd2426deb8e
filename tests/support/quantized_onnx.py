"""The quantized models that ONNX Runtime wrote, with the weights that it computes from them."""

import ckptool
from tests.support.cases import FIXTURES
from tests.support.quantized import DamagedQuantizedCase, QuantizedCase

_FOLDER = FIXTURES / "quantized" / "onnx"


class OnnxCase(QuantizedCase):
    format = "onnx"

    def __init__(self, name, folder=None):
        name = name.removeprefix("onnx/")
        super().__init__(f"onnx/{name}", folder)
        self.source = str(_FOLDER / f"{name.partition('-')[0]}.onnx")

    def read_source(self):
        """Return the weights of the float model."""
        return {name: tensor[...] for name, tensor in ckptool.open(self.source).items()}


class DamagedOnnxCase(OnnxCase, DamagedQuantizedCase):
    """One for the damage trials. Where a cut hides a subgraph, the scales that it uses are shown as they are stored."""

    def __init__(self, name, folder=None):
        super().__init__(name, folder)
        self.stored_parts = self.read_stored()


ONNX_CASES = [OnnxCase(path.stem) for path in sorted(_FOLDER.glob("*.npz"))]
