"""Decodes GPTQ, as AutoGPTQ, GPTQModel and AutoRound write it.

`qweight` is [inputs, outputs] with the inputs packed, and `qzeros` is [groups, outputs] with the outputs packed.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from ckptool.assembly.derived import Operand, map_values, require_shape
from ckptool.assembly.quantized import awq
from ckptool.assembly.quantized.codes import (
    choose_group_size,
    scale_blocks,
    transpose_codes,
    unpack_integers,
    word_bits,
)
from ckptool.assembly.quantized.config import AUTO_ROUND_METHODS, INTEGER_SETTINGS
from ckptool.assembly.quantized.scheme import FLOATS, Layer, Scheme, Weight
from ckptool.assembly.views import transpose
from ckptool.errors import CorruptError, UnsupportedError
from ckptool.tensors.tiling import divide_rounding_up

if TYPE_CHECKING:
    from ckptool.tensors.dtypes import Array

_WORDS = ("int32", "int16", "int8")
_FORMAT_OF_AUTO_ROUND_PACKING = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


class _Override(Struct):
    bits: int | None = None
    group_size: int | None = None


class _GptqSettings(Struct):
    bits: int
    group_size: int = -1
    desc_act: bool | None = None
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool | None = None
    packing_format: str | None = None
    """AutoRound's own method gives the format here."""
    dynamic: dict[str, _Override | bool | None] | None = None
    extra_config: dict[str, _Override] | None = None
    meta: dict[str, Any] | None = None
    autoround_version: str | None = None

    @property
    def widths(self) -> set[int]:
        """The numbers of bits that a layer's codes may have."""
        return {self.bits, *(override.bits for override in self._overrides if override.bits)}

    @property
    def group_sizes(self) -> set[int]:
        """The sizes that a layer's groups may have."""
        return {self.group_size, *(override.group_size for override in self._overrides if override.group_size)}

    @property
    def _overrides(self) -> list[_Override]:
        """The settings of particular layers. A layer's shapes show which it has, so no name is matched."""
        overrides = [*(self.dynamic or {}).values(), *(self.extra_config or {}).values()]
        return [override for override in overrides if isinstance(override, _Override)]


def _decode(layer: Layer) -> Weight:
    settings = layer.config.parse(_GptqSettings)
    stored_format = _find_format(layer, settings)
    if stored_format == "awq":
        return awq.decode_gemm(layer, settings.group_sizes)
    if stored_format not in ("gptq", "gptq_v2"):
        raise UnsupportedError(f'the GPTQ layout "{stored_format}" is not supported')
    return _decode_packed(layer, settings, stores_zeros_less_one=stored_format == "gptq")


def _decode_packed(layer: Layer, settings: _GptqSettings, *, stores_zeros_less_one: bool) -> Weight:
    """Return a weight in GPTQ's own layout."""
    words = layer.require("qweight", _WORDS, axis_counts=(2,))
    zero_words = layer.require("qzeros", _WORDS, axis_counts=(2,))
    scales = layer.require("scales", FLOATS, axis_counts=(2,))
    group_count = scales.shape[0]
    outputs = words.shape[1]
    require_shape(scales, (group_count, outputs))
    bits = _choose_bits(zero_words, outputs, settings.widths)
    is_auto_round = bool(settings.autoround_version) or layer.config.method in AUTO_ROUND_METHODS
    # Libraries disagree on how the other widths are packed.
    if bits not in (2, 3, 4, 8) and not (is_auto_round and bits in (5, 6, 7)):
        raise UnsupportedError(f"GPTQ with {bits} bits is not supported")

    if settings.desc_act or "g_idx" in layer.parts:
        group_of_column = layer.require("g_idx", ("int32", "int64"), axis_counts=(1,))
        codes = unpack_integers(transpose_codes(words), bits, count=group_of_column.shape[0])
    else:
        group_of_column = None
        codes = unpack_integers(transpose_codes(words), bits)
    if stores_zeros_less_one:
        # GPTQModel and older AutoRound subtract from whole words, so a zero point of 0 borrows from its neighbour.
        borrows = is_auto_round or "gptqmodel" in str((settings.meta or {}).get("quantizer"))
        zero_points = _add_one_to_zero_points(zero_words, bits, outputs, borrows=borrows)
    else:
        zero_points = unpack_integers(zero_words, bits, count=outputs)
    group_size = choose_group_size(codes.shape[1], group_count, settings.group_sizes)
    values = scale_blocks(
        codes, transpose(scales), (group_size,), zero_points=transpose(zero_points), group_of_column=group_of_column
    )
    return Weight(f"gptq_int{bits}", layer.orient(values))


def _find_format(layer: Layer, settings: _GptqSettings) -> str:
    """Return `gptq` if zero points are stored less one, `gptq_v2` if they are not, or the name of another layout."""
    if settings.is_marlin_format or "B" in layer.parts:
        return "marlin"
    if layer.config.method in AUTO_ROUND_METHODS:
        packing = settings.packing_format or str(layer.config.settings.get("backend", "auto_round:auto_gptq"))
        return _FORMAT_OF_AUTO_ROUND_PACKING.get(packing, packing)
    if layer.config.method != "gptq":
        return str(layer.config.method)
    return (settings.checkpoint_format or settings.format or "gptq").lower()


def _choose_bits(zero_words: Operand, outputs: int, widths: set[int]) -> int:
    """Return the one of `widths` at which the zero points of `outputs` fill their words."""
    word_count = zero_words.shape[1]
    fitting = [bits for bits in widths if divide_rounding_up(outputs * bits, word_bits(zero_words)) == word_count]
    if len(fitting) != 1:
        stated = " or ".join(map(str, sorted(widths)))
        shape = list(zero_words.shape)
        raise CorruptError(f'"{zero_words.name}" of shape {shape} does not fit {outputs} outputs of {stated} bits')
    return fitting[0]


def _add_one_to_zero_points(words: Operand, bits: int, count: int, *, borrows: bool) -> Operand:
    """Return the zero points of the first format, which stores each less one."""
    if borrows and word_bits(words) % bits == 0:
        ones = sum(1 << shift for shift in range(0, word_bits(words), bits))
        return unpack_integers(map_values(partial(_add, ones), words, words.dtype), bits, count=count)
    stored = unpack_integers(words, bits, count=count)
    return map_values(partial(_add, 1, modulus=2**bits), stored, stored.dtype)


def _add(addend: int, values: Array, *, modulus: int | None = None) -> Array:
    """Return the sums, which wrap around at `modulus`, or else as the dtype does."""
    sums = values + addend
    if modulus:
        sums[sums == modulus] = 0
    return sums


SCHEME = Scheme(
    name="gptq",
    methods=("gptq", "marlin", "bitblas", *AUTO_ROUND_METHODS),
    codes=("qweight", "B"),
    parts=("qzeros", "scales", "g_idx", "s", "zeros", "workspace"),
    settings=INTEGER_SETTINGS,
    decode=_decode,
)
