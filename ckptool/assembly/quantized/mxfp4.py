"""Decodes the MXFP4 experts of gpt-oss. Each block of 16 bytes holds 32 E2M1 floats, which share an E8M0 scale."""

from __future__ import annotations

from ckptool.assembly.derived import require_shape
from ckptool.assembly.quantized.codes import decode_exponents, scale_blocks, transpose_codes, unpack_floats, unpack_rows
from ckptool.assembly.quantized.scheme import Layer, Scheme, Weight
from ckptool.assembly.views import reinterpret, reshape, transpose

_BLOCK_BYTES = 16
_BLOCK_VALUES = 32


def _decode(layer: Layer) -> Weight:
    is_original = "weight.blocks" in layer.parts  # OpenAI's own files put a dot where transformers has an underscore.
    prefix = "weight." if is_original else "weight_"
    blocks = layer.require(f"{prefix}blocks", ("uint8",), axis_counts=(3, 4))
    require_shape(blocks, (*blocks.shape[:-1], _BLOCK_BYTES))
    stored_scales = layer.require(f"{prefix}scales", ("uint8", "float8_e8m0fnu"))
    scales = decode_exponents(require_shape(stored_scales, blocks.shape[:-1]))
    words = reshape(blocks, (*blocks.shape[:-2], blocks.shape[-2] * _BLOCK_BYTES))
    if is_original or len(words.shape) == 2:
        return Weight("mxfp4", scale_blocks(unpack_floats(words, "float4_e2m1fn"), scales, (_BLOCK_VALUES,)))

    # The unquantized model of transformers has [experts, inputs, outputs]. Bytes are cheaper to transpose than floats.
    codes = reinterpret(unpack_rows(transpose_codes(words), order=(0, 1)), "float4_e2m1fn")
    return Weight("mxfp4", scale_blocks(codes, transpose(scales), (_BLOCK_VALUES, 1)))


SCHEME = Scheme(
    name="mxfp4",
    methods=("mxfp4",),
    self_describing_dtypes=("uint8",),
    codes=("weight_blocks", "weight.blocks"),
    parts=("weight_scales", "weight.scales"),
    decode=_decode,
)
