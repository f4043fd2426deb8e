"""Applies the scale that GGUF keeps beside an NVFP4 weight, one for each matrix. The format decodes the blocks."""

from __future__ import annotations

from ckptool.assembly.quantized.fp8 import scale_by_shape
from ckptool.assembly.quantized.scheme import FLOATS, Layer, Scheme, Weight


def _decode(layer: Layer) -> Weight:
    blocks = layer.require("weight", FLOATS)
    return Weight(blocks.entry.dtype, scale_by_shape(blocks, layer.require("scale", FLOATS), "gguf").values)


SCHEME = Scheme(name="gguf", methods=("gguf",), codes=("weight",), parts=("scale",), decode=_decode)
