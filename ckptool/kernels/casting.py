"""Converts values between dtypes: casts floats, rounding to nearest even, and packs values of 4 bits.

Floats of one byte go through lookup tables, which is several times as fast as converting them one by one.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import ml_dtypes
import numkong
import numpy as np
from msgspec import Struct

from ckptool.errors import UsageError
from ckptool.tensors.dtypes import DTYPES, Array, array_dtype, raw_bytes, widen_to_numpy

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
_MIN_VALUES_FOR_EXTREMES = 4096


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


def are_finite(values: Array) -> bool:
    """Return whether no float is NaN or infinite. NumPy is slow on 16-bit ones, so their bits are compared."""
    if values.itemsize != 2 or not values.size:
        return bool(np.isfinite(values).all())
    infinities = np.array([np.inf, -np.inf], values.dtype)
    positive, negative = infinities.view(np.uint16).tolist()
    return bool(values.view(np.int16).max() < positive and values.view(np.uint16).max() < negative)


def cast_floats(values: Array, target: str) -> tuple[Array, KindChanges | None]:
    """Return floating-point values in the dtype `target`, and any changes of kind among them."""
    dtype = array_dtype(target)
    if values.dtype == dtype:
        return values, None
    if values.itemsize > 1:
        values = widen_to_numpy(values)
    with np.errstate(all="ignore"):
        may_change_kind = _may_change_kind(values, dtype)
        if values.itemsize == 1:
            result = cast_byte_floats(values, target)
        elif values.dtype == np.float32 and target in _NUMKONG_TARGETS and not may_change_kind:
            # numkong rounds as NumPy and ml_dtypes do, and faster. It differs in the bits of a NaN, which these lack.
            narrowed = numkong.astype(np.require(values, requirements=["C", "A"]), _NUMKONG_TARGETS[target])
            result = np.frombuffer(narrowed, dtype).reshape(values.shape)
        else:
            would_round_twice = values.dtype == np.float64 and dtype.itemsize < 4
            result = (_round_to_odd(values) if would_round_twice else values).astype(dtype)
        if not may_change_kind:
            return result, None
        return result, _count_kind_changes(values, result)


def cast_byte_floats(values: Array, target: str) -> Array:
    """Return floats of one byte each as a new array of the dtype `target`."""
    codes = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    if len(codes) % 2 or len(codes) < _INDICES_PER_LOOKUP:
        result = look_up(_cast_every_byte(values.dtype.name, target), codes)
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


def _may_change_kind(values: Array, dtype: np.dtype[Any]) -> bool:
    """Return whether a value may be too large for `dtype`, or infinite. This is far cheaper than counting."""
    largest = float(ml_dtypes.finfo(dtype).max)
    keeps_infinities = _has_infinity(dtype) or not _has_infinity(values.dtype)
    if values.size == 0 or (keeps_infinities and float(ml_dtypes.finfo(values.dtype).max) <= largest):
        return False
    if (
        values.itemsize < 4 or values.size < _MIN_VALUES_FOR_EXTREMES
    ):  # For these, the extremes cost more than counting.
        return True
    return not -largest <= float(values.min()) <= float(values.max()) <= largest  # A NaN fails this test too.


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


def _round_to_odd(values: Array) -> Array:
    """Round float64 values to float32, such that rounding them further gives what a single rounding would.

    ml_dtypes converts through float32, where a value just off a tie can land on the tie. So an inexact value is rounded
    towards zero and has its last bit set, which keeps it off every tie of a narrower dtype.
    """
    exact = values.reshape(-1)
    rounded = exact.astype(np.float32)
    is_inexact = np.isfinite(rounded) & (rounded != exact)
    was_rounded_away_from_zero = is_inexact & (np.abs(rounded) > np.abs(exact))
    bits = rounded.view(np.uint32)
    bits -= was_rounded_away_from_zero
    bits |= is_inexact
    return rounded.reshape(values.shape)


@cache
def _cast_every_byte(dtype: str, target: str) -> Array:
    """Return the bits that each of the 256 values of `dtype` has as `target`."""
    every_value = np.arange(256, dtype=np.uint8).view(array_dtype(dtype))
    with np.errstate(all="ignore"):
        table = every_value.astype(np.float32).astype(array_dtype(target))
    return table.view(f"u{table.itemsize}")


@cache
def _cast_every_pair(dtype: str, target: str) -> Array:
    """Return a table that decodes two neighbouring bytes with one lookup."""
    every_pair = np.arange(65536, dtype=np.uint16).view(np.uint8).reshape(-1, 2)
    return _cast_every_byte(dtype, target)[every_pair]
