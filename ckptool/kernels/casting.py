"""Converts values between dtypes: casts floats, rounding to nearest even, and packs values of 4 bits.

Casts to and from floats of one byte go through lookup tables, several times as fast as converting each value.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import numpy as np
from msgspec import Struct

from ckptool.errors import UsageError
from ckptool.tensors.dtypes import DTYPES, Array, array_dtype, raw_bytes

_INDICES_PER_LOOKUP = 64 * 1024
"""NumPy widens the indices of a lookup to 8 bytes. This many of them still fit in the processor's cache."""

_REFUSED_TARGETS = ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e8m0fnu")
"""The dtypes that have no sign or no NaN, so a cast to one of them would hide what it lost."""
_TARGETS = [name for name, dtype in DTYPES.items() if dtype.kind == "float" and name not in _REFUSED_TARGETS]
_FULL_NAMES = {
    "bf16": "bfloat16",
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "f8_e4m3": "float8_e4m3fn",  # The name in safetensors.
    "fp8_e4m3": "float8_e4m3fn",  # The name in vLLM.
}
_NUMKONG_TARGETS: dict[str, Literal["bf16", "f16"]] = {"bfloat16": "bf16", "float16": "f16"}
_NUMKONG_SOURCES = ("float16", "float6_e2m3fn", "float8_e4m3fn", "float8_e5m2")


class KindChanges(Struct, frozen=True, gc=False):
    """The counts of the values whose kind a cast has changed: finite, infinite or NaN."""

    overflowed: int = 0
    """The finite values that became infinite or NaN."""
    infinities_made_nan: int = 0
    nonfinite_made_finite: int = 0


def parse_target_dtype(name: str) -> str:
    """Return the full name of the dtype that the user asked to cast to, or raise `UsageError` if there is none.

    The spellings of torch, NumPy and safetensors serve too, such as `torch.half` and `F8_E5M2`.
    """
    short_name = name.strip().lower().rpartition(".")[2]
    target = _FULL_NAMES.get(short_name) or re.sub(r"^fp?(?=\d)", "float", short_name)
    if target not in _TARGETS:
        raise UsageError(f'cannot cast to "{name}"', hint=f"Choose from {', '.join(reversed(_TARGETS))}.")
    return target


@cache
def find_largest(dtype: np.dtype[Any]) -> float:
    """Return the largest finite value of a dtype of floats."""
    import ml_dtypes

    return float(ml_dtypes.finfo(dtype).max)


def are_finite(values: Array) -> bool:
    """Return whether no float is NaN or infinite."""
    if values.itemsize != 2 or not values.size:
        return bool(np.isfinite(values).all())
    return _are_below(values, np.inf)


def cast_floats(values: Array, target: str) -> tuple[Array, KindChanges | None]:
    """Return floating-point values in the dtype `target`, and any changes of kind among them."""
    dtype = array_dtype(target)
    if values.dtype == dtype:
        return values, None
    with np.errstate(all="ignore"):
        may_change_kind = _may_change_kind(values, dtype)
        if values.itemsize == 1:
            result = cast_byte_floats(values, target)
        elif dtype.itemsize == 1:
            result = _cast_to_byte_floats(values, target)
        elif dtype.itemsize == 2:
            result = _cast_to_16_bits(values, target, are_in_range=not may_change_kind)
        elif values.dtype == np.float16 and target == "float32" and are_finite(values):
            result = copy_as_float32(values)
        else:
            result = values.astype(dtype)
        if not may_change_kind:
            return result, None
        return result, _count_kind_changes(values, result)


def copy_as_float32(values: Array) -> Array:
    """Return `values` as a new float32 array in C order. A NaN may change its bits."""
    # With two more bits of mantissa these are E2M3, for which numkong has vector code.
    if values.dtype.type.__name__ == "float4_e2m1fn":
        values = np.asarray(values.view(np.uint8) * np.uint8(4)).view(array_dtype("float6_e2m3fn"))
    if values.size and values.dtype.isnative and values.dtype.type.__name__ in _NUMKONG_SOURCES:
        import numkong

        result = np.empty(values.shape, np.float32)
        numkong.astype(np.require(values, requirements=["C", "A"]).reshape(-1), "float32", out=result.reshape(-1))
        return result
    if values.itemsize == 1 and DTYPES[values.dtype.name].kind == "float":
        return cast_byte_floats(values, "float32")
    with np.errstate(all="ignore"):
        return values.astype(np.float32, order="C")


def as_float32(values: Array) -> Array:
    """Return `values` as float32, with no copy if they are that already."""
    return values if values.dtype == np.float32 else copy_as_float32(values)


def copy_as_floats(values: Array, dtype: type[np.floating[Any]]) -> Array:
    """Return a copy in float32 or float64, which the caller may change."""
    return copy_as_float32(values) if dtype is np.float32 else values.astype(dtype)


def cast_byte_floats(values: Array, target: str) -> Array:
    """Return floats of one byte each as a new array of the dtype `target`."""
    codes = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    if len(codes) % 2 or len(codes) < _INDICES_PER_LOOKUP:
        result = look_up(_cast_every_value(values.dtype.name, target), codes)
    else:
        result = look_up(_cast_every_pair(values.dtype.name, target), codes.view(np.uint16))
    return result.view(array_dtype(target)).reshape(values.shape)


def look_up(table: Array, indices: Array) -> Array:
    """Return the row of `table` for each of the flat `indices`, all of which must lie within it."""
    rows = np.empty((len(indices), *table.shape[1:]), table.dtype)
    for start in range(0, len(indices), _INDICES_PER_LOOKUP):
        chunk = slice(start, start + _INDICES_PER_LOOKUP)
        # The default mode checks the indices, and for that makes a copy of the output.
        table.take(indices[chunk], axis=0, out=rows[chunk], mode="wrap")
    return rows


def pack_nibbles(parts: Sequence[Array]) -> memoryview:
    """Pack the 4-bit values of `parts` two to a byte, the first in the low bits. Their number must be even."""
    one_per_byte = b"".join(raw_bytes(part) for part in parts)
    nibbles = np.frombuffer(one_per_byte, np.uint8) & 0x0F
    return raw_bytes(nibbles[::2] | (nibbles[1::2] << 4))


def _cast_to_byte_floats(values: Array, target: str) -> Array:
    """Cast through a table of all 16-bit values. Wider ones are first rounded to odd, as bfloat16."""
    flat = (_shorten_float64(values) if values.itemsize == 8 else values).reshape(-1)
    table = _cast_every_value(flat.dtype.name if flat.itemsize == 2 else "bfloat16", target)
    if flat.itemsize == 2:
        indices = flat.view(np.uint16)
    else:
        indices = _round_to_odd(flat, dropped_bits=16)
        indices >>= 16
    return look_up(table, indices).view(array_dtype(target)).reshape(values.shape)


def _cast_to_16_bits(values: Array, target: str, *, are_in_range: bool) -> Array:
    if values.itemsize == 8:
        values = _shorten_float64(values)
    elif values.itemsize == 2:
        values = copy_as_float32(values)
    if not are_in_range or not values.size:
        return values.astype(array_dtype(target))
    import numkong

    # numkong rounds as NumPy and ml_dtypes do, and faster. It differs in the bits of a NaN, which these lack.
    narrowed = numkong.astype(np.require(values, requirements=["C", "A"]).reshape(-1), _NUMKONG_TARGETS[target])
    return np.frombuffer(narrowed, array_dtype(target)).reshape(values.shape)


def _may_change_kind(values: Array, dtype: np.dtype[Any]) -> bool:
    """Return whether a value may be too large for `dtype`, or not finite. This is far cheaper than counting."""
    largest = find_largest(dtype)
    holds_all = find_largest(values.dtype) <= largest
    if values.size == 0 or (holds_all and dtype.itemsize > 2):
        return False
    if values.itemsize == 1:  # For these, the extremes cost more than counting.
        return not (holds_all and (_has_infinity(dtype) or not _has_infinity(values.dtype)))
    if values.itemsize == 2:
        # The limit may round up, so it is itself left out.
        return not _are_below(values, np.inf if holds_all else largest)
    return not -largest <= float(values.min()) <= float(values.max()) <= largest  # A NaN fails this test too.


def _are_below(values: Array, limit: float) -> bool:
    """Return whether all 16-bit floats are nearer to 0 than `limit`. NumPy is slow on them, so bits are compared."""
    positive, negative = np.array([limit, -limit], values.dtype).view(np.uint16).tolist()
    return bool(values.view(np.int16).max() < positive and values.view(np.uint16).max() < negative)


@cache
def _has_infinity(dtype: np.dtype[Any]) -> bool:
    return bool(np.isinf(np.array(np.inf, np.float32).astype(dtype)))


def _count_kind_changes(original: Array, result: Array) -> KindChanges | None:
    was_finite = np.isfinite(original)
    is_finite = np.isfinite(result)
    if np.count_nonzero(was_finite) == np.count_nonzero(is_finite) == original.size:
        return None
    # No target turns a NaN into an infinity, since every one of them has a NaN.
    return KindChanges(
        overflowed=int(np.count_nonzero(was_finite & ~is_finite)),
        infinities_made_nan=int(np.count_nonzero(np.isinf(original) & np.isnan(result))),
        nonfinite_made_finite=int(np.count_nonzero(~was_finite & is_finite)),
    )


def _round_to_odd(values: Array, dropped_bits: int) -> Array:
    """Return the bits of flat floats with the lowest cleared, and the next one set if that has lost anything.

    This keeps an inexact value off every tie of a dtype with at least two bits fewer, so rounding it further gives what
    a single rounding would.
    """
    bits = values.view(f"u{values.itemsize}")
    dropped = bits.dtype.type(2**dropped_bits - 1)
    rounded: Array = bits & dropped
    rounded += dropped  # This carries into the next bit unless all were zero.
    rounded |= bits
    rounded &= ~dropped
    return rounded


def _shorten_float64(values: Array) -> Array:
    """Return float32 values that round to any narrower dtype as the float64 `values` do.

    They keep 13 bits of mantissa, which float32 holds even among the subnormals of bfloat16.
    """
    return _round_to_odd(values.reshape(-1), 52 - 13).view(np.float64).astype(np.float32).reshape(values.shape)


@cache
def _cast_every_value(dtype: str, target: str) -> Array:
    """Return the bits that each value of `dtype`, which has one or two bytes, has as `target`."""
    source = array_dtype(dtype)
    every_value = np.arange(256**source.itemsize, dtype=f"u{source.itemsize}").view(source)
    with np.errstate(all="ignore"):
        table = every_value.astype(np.float32).astype(array_dtype(target))
    return table.view(f"u{table.itemsize}")


@cache
def _cast_every_pair(dtype: str, target: str) -> Array:
    """Return a table that decodes two neighbouring bytes with one lookup."""
    every_pair = np.arange(65536, dtype=np.uint16).view(np.uint8).reshape(-1, 2)
    return _cast_every_value(dtype, target)[every_pair]
