"""Measures how much of an update some values hold, by projecting their change from a base onto it."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple, replace

from ckptool.tensors.dtypes import Array, widen_to_numpy

_VALUES_PER_STEP = 16 * 1024
"""So many values are taken at a time, so that their float64 copies stay in the processor's cache."""
_BFLOAT16_HALF_STEP = 2.0**-8


class Projection(Struct, frozen=True, gc=False):
    """Sums over a base `w`, an update `u` and an observed change `d`. Each field names the product that it sums."""

    count: int = 0
    uu: float = 0.0
    ud: float = 0.0
    dd: float = 0.0
    ww: float = 0.0
    wu: float = 0.0
    uuuu: float = 0.0
    uuud: float = 0.0
    uudd: float = 0.0
    fragile: float = 0.0
    """The part of `uu` that lies within the rounding of the base to bfloat16."""

    @property
    def share(self) -> float:
        """The multiple of the update that is nearest to the change. What that leaves over is the noise."""
        return self.ud / self.uu

    @property
    def standard_error(self) -> float:
        """That of `share`, by the noise where the update is large or by the noise overall, whichever is more."""
        local = self.uudd - 2 * self.share * self.uuud + self.share * self.share * self.uuuu
        return math.sqrt(max(local, self._noise * self.uu / max(1, self.count - 1))) / self.uu

    @property
    def max_bias(self) -> float:
        """How far `share` may be off since a quantizer shrinks the base, by up to its squared relative error."""
        return self._noise / self.ww * abs(self.wu) / self.uu if self.ww else 0.0

    def normalize(self) -> Projection:
        """Return the sums for values of unit size. Noise grows with a tensor's values, so tensors are pooled thus."""
        scale = self.count / (self.ww + self.uu)
        squares = {name: getattr(self, name) * scale for name in ("uu", "ud", "dd", "ww", "wu", "fragile")}
        fourths = {name: getattr(self, name) * scale * scale for name in ("uuuu", "uuud", "uudd")}
        return replace(self, **squares, **fourths)

    @property
    def _noise(self) -> float:
        return max(0.0, self.dd - self.share * self.ud)


def add_projections(projections: Iterable[Projection]) -> Projection:
    """Return the sums over all the values, given those over each set of them."""
    return Projection(*map(sum, zip(*map(astuple, projections), strict=True)))


def join_base_and_merged(base: Array, merged: Array) -> Array:
    """Return one array with the fields `base` and `merged`, so that both go through any change of layout together."""
    dtype = np.float64 if merged.itemsize == 8 else np.float32
    joined = np.empty(merged.shape, [("base", dtype), ("merged", dtype)])
    joined["base"] = widen_to_numpy(base).reshape(merged.shape)
    joined["merged"] = widen_to_numpy(merged)
    return joined


def project_block(joined: Array, observed: Array) -> Projection:
    """Return the sums for a block of `join_base_and_merged` and one of the same size, both in C order."""
    joined, observed = joined.reshape(-1), observed.reshape(-1)
    steps = []
    with np.errstate(all="ignore"):
        for start in range(0, joined.size, _VALUES_PER_STEP):
            step = slice(start, start + _VALUES_PER_STEP)
            w = joined["base"][step].astype(np.float64)
            u = joined["merged"][step] - w
            d = widen_to_numpy(observed[step]) - w
            uu, ud = u * u, u * d
            fragile = np.minimum(uu, np.square(w * _BFLOAT16_HALF_STEP))
            products = [(d, d), (w, w), (w, u), (uu, uu), (uu, ud), (ud, ud)]
            sums = [uu.sum(), ud.sum(), *(np.einsum("i,i", x, y) for x, y in products), fragile.sum()]
            steps.append(Projection(w.size, *map(float, sums)))
    return add_projections(steps)
