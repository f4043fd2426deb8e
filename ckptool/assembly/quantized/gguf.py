"""Applies the scale that GGUF keeps beside an NVFP4 or FP8 weight, one for each matrix or expert."""

from __future__ import annotations

from ckptool.assembly.quantized.fp8 import scale_by_shape
from ckptool.assembly.quantized.scheme import FLOATS, Layer, Scheme, Weight
from ckptool.tensors.dtypes import FLOAT8


def _decode(layer: Layer) -> Weight:
    blocks = layer.require("weight", FLOATS)
    weight = scale_by_shape(blocks, layer.require("scale", FLOATS), "fp8")
    return weight if blocks.dtype in FLOAT8 else Weight(blocks.entry.dtype, weight.values)


SCHEME = Scheme(name="gguf", methods=("gguf",), codes=("weight",), parts=("scale",), decode=_decode)
