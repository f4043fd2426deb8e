"""Lists the quantization schemes. A new one is a module that defines `SCHEME`, and a line here."""

from ckptool.assembly.quantized import (
    auto_round,
    awq,
    bitsandbytes,
    comfyui,
    compressed_tensors,
    fp8,
    gguf,
    gptq,
    mlx,
    modelopt,
    mxfp4,
    torchao,
    undecoded,
)

SCHEMES = (
    fp8.SCHEME,
    mxfp4.SCHEME,
    modelopt.SCHEME,
    compressed_tensors.SCHEME,
    gptq.SCHEME,
    auto_round.SCHEME,
    awq.SCHEME,
    bitsandbytes.SCHEME,
    mlx.SCHEME,
    gguf.SCHEME,
    comfyui.SCHEME,
    torchao.SCHEME,
    undecoded.QUANTO,
    undecoded.HQQ,
)


def is_unknown_method(method: str | None) -> bool:
    """Return whether the settings name a `quant_method` that no scheme decodes."""
    return method is not None and not any(method in scheme.methods for scheme in SCHEMES)
