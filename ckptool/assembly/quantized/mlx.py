"""Decodes the quantized weights of MLX. Codes fill the 32-bit words of each row from the lowest bit up."""

from __future__ import annotations

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ckptool.assembly.catalog import Catalog
from ckptool.assembly.derived import Operand, as_derived
from ckptool.assembly.quantized.codes import scale_blocks, unpack_floats, unpack_integers
from ckptool.assembly.quantized.config import MLX_SETTINGS, read_config
from ckptool.assembly.quantized.scheme import FLOATS, Layer, Scheme, Weight
from ckptool.assembly.views import reinterpret, unstack
from ckptool.errors import UnsupportedError
from ckptool.patterns import compile_lazily
from ckptool.tables.table import Entry

_FLOAT_MODES = {
    "mxfp4": ("float4_e2m1fn", "float8_e8m0fnu", 32),
    "mxfp8": ("float8_e4m3fn", "float8_e8m0fnu", 32),
    "nvfp4": ("float4_e2m1fn", "float8_e4m3fn", 16),
}
"""Each of these modes fixes the dtype of the codes, the dtype of the scales and the group size."""
_DEFAULT_BITS = 4
_DEFAULT_GROUP_SIZE = 64

_STACKED_EXPERTS = compile_lazily(r"(.*)\.switch_mlp\.(gate_proj|up_proj|down_proj)\.weight")
_NAMED_PROJECTIONS = {"gate_proj": "gate_proj", "up_proj": "up_proj", "down_proj": "down_proj"}
_NUMBERED_PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_PROJECTIONS_OF_MODEL_TYPE = {
    **dict.fromkeys(("mixtral", "phimoe", "minimax_m2"), _NUMBERED_PROJECTIONS),
    **dict.fromkeys(
        ("qwen2_moe", "qwen3_moe", "olmoe", "glm4_moe", "deepseek", "deepseek_v2", "deepseek_v3"), _NAMED_PROJECTIONS
    ),
}
"""mlx-lm stacks the experts of these models. Each has the name that transformers gives to a projection of one."""
_UNCHANGED_MODEL_TYPES = """
    cohere cohere2 ernie4_5 exaone exaone4 gemma gemma2 gemma3_text glm glm4 gpt_bigcode granite helium hunyuan_v1_dense
    internlm2 internlm3 llama mimo minicpm minicpm3 ministral3 mistral nemotron olmo2 olmo3 openelm phi phi3 qwen qwen2
    qwen3 seed_oss smollm3 stablelm starcoder2
"""
"""mlx-lm keeps the names and the values of these models. Others it may rename, transpose, shift or cut down."""


class _MlxSettings(Struct):
    bits: int | None = None
    group_size: int | None = None
    mode: str | None = None


def _decode(layer: Layer) -> Weight:
    settings = _find_settings(layer)
    words = layer.require("weight", ("uint32",), axis_counts=range(2, 6))
    # The settings of one layer may leave out the mode. Only the affine mode has scales that are not bytes.
    has_float_scales = layer.require("scales", FLOATS | {"uint8"}).dtype in FLOATS
    mode = settings.mode or ("affine" if has_float_scales else layer.config.parse(_MlxSettings).mode)
    if "global_scale" in layer.parts:
        raise UnsupportedError(f'the MLX mode "{mode}" with a global scale is not supported')
    if mode in _FLOAT_MODES:
        code_dtype, scale_dtype, group_size = _FLOAT_MODES[mode]
        scales = reinterpret(layer.require("scales", ("uint8",)), scale_dtype)
        return Weight(mode, scale_blocks(unpack_floats(words, code_dtype), scales, (group_size,)))
    bits = _DEFAULT_BITS if settings.bits is None else settings.bits
    group_size = _DEFAULT_GROUP_SIZE if settings.group_size is None else settings.group_size
    if mode != "affine" or not 1 <= bits <= 8 or group_size < 1:
        raise UnsupportedError(f'the MLX mode "{mode}" with {bits} bits in groups of {group_size} is not supported')
    scales = layer.require("scales", FLOATS, axis_counts=(len(words.shape),))
    codes = unpack_integers(words, bits, count=scales.shape[-1] * group_size)
    values = scale_blocks(codes, scales, (group_size,), biases=layer.require("biases", FLOATS))
    return Weight(f"mlx_int{bits}", values)


def _find_settings(layer: Layer) -> _MlxSettings:
    """Return the settings that are listed under the name of the layer's module, or else those of the model."""
    module = layer.name.removesuffix(".weight")
    own = layer.config.settings.get(module)
    if not isinstance(own, dict):
        return layer.config.parse(_MlxSettings)
    try:
        return msgspec.convert(own, _MlxSettings)
    except msgspec.ValidationError as error:
        raise UnsupportedError(f"its mlx settings are not understood ({error})") from error


def unstack_experts(entries: dict[str, Entry], model_type: object) -> dict[str, Entry]:
    """Return the entries with a weight for each expert, as the model had before mlx-lm stacked them."""
    projections = _PROJECTIONS_OF_MODEL_TYPE.get(str(model_type))
    unstacked = {}
    for name, entry in entries.items():
        match = _STACKED_EXPERTS.fullmatch(name)
        if not (projections and match and entry.reads_as and len(entry.shape) == 3):
            unstacked[name] = entry
            continue
        for expert, view in enumerate(unstack(Operand(name, entry))):
            matrix = replace(view.entry, pieces=as_derived(view).entry.pieces)
            unstacked[f"{match[1]}.experts.{expert}.{projections[match[2]]}.weight"] = matrix
    return unstacked


def require_transformers_layout(catalog: Catalog) -> None:
    """Refuse a dequantized MLX model whose tensors transformers would miss or misread under its `config.json`."""
    model_type = read_config(catalog).model_type
    is_known_type = model_type in (None, *_UNCHANGED_MODEL_TYPES.split(), *_PROJECTIONS_OF_MODEL_TYPE)
    stack = next((name for name, entry in catalog.entries.items() if len(entry.shape) > 2), None)
    if stack or not is_known_type:
        what = f'"{stack}"' if stack else f'"{model_type}" models'
        cause = f"ckptool cannot turn MLX's layout of {what} into that of transformers, which the folder would need"
        hint = "Export to a .safetensors file to get the values under MLX's names."
        raise UnsupportedError(cause, path=catalog.path, hint=hint)


SCHEME = Scheme(
    name="mlx",
    methods=("mlx",),
    codes=("weight",),
    parts=("scales", "biases", "global_scale"),
    settings=MLX_SETTINGS,
    decode=_decode,
)
