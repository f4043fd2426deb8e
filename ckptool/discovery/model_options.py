"""Defines the options that turn stored tensors into the model's tensors: `join`, `dequantize` and `adapter`."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from numbers import Real

from msgspec import Struct
from msgspec.structs import replace

from ckptool.discovery.locate import locate
from ckptool.discovery.source import JoinRule, Source
from ckptool.errors import UsageError
from ckptool.storage.registry import open_store, resolve_name


class ModelOptions(Struct, frozen=True, omit_defaults=True):
    """How the user asked to see a checkpoint."""

    join: tuple[JoinRule, ...] = ()
    dequantize: bool | None = None
    """None if the user has not chosen, as in `Source`."""
    adapter: str | None = None
    """The absolute path or the URL of the adapter."""
    adapter_scale: float | None = None
    """None for 1, which is the scale of every state that records none."""
    joins_only_ranks: bool = False
    """Whether a checkpoint without ranks ignores `join`, as one side of a `diff` may. Otherwise that is an error."""

    @classmethod
    def of(
        cls,
        *,
        join: Mapping[str, int] | None = None,
        dequantize: bool | None = None,
        adapter: str | os.PathLike[str] | None = None,
        adapter_scale: float = 1.0,
    ) -> ModelOptions:
        """Return the options for a caller's keywords."""
        rules = []
        for glob, axis in (join or {}).items():
            if not isinstance(glob, str) or type(axis) is not int:
                raise UsageError(f"`join=` maps globs to the numbers of axes, and not {glob!r} to {axis!r}")
            rules.append(JoinRule(glob, axis))
        if adapter is not None:
            store, name = resolve_name(adapter)
            if not name:  # An unset shell variable must not mean whatever adapter lies in the current folder.
                raise UsageError("the path of the adapter is empty")
            adapter = store.absolute(name)
        if not isinstance(adapter_scale, Real) or not math.isfinite(adapter_scale):
            raise UsageError(f"`adapter_scale=` takes a finite number, and not {adapter_scale!r}")
        if adapter is None and adapter_scale != 1:
            raise UsageError("`adapter_scale=` needs `adapter=` beside it")
        return cls(tuple(rules), None if dequantize is None else bool(dequantize), adapter, _as_saved(adapter_scale))

    @classmethod
    def of_source(cls, source: Source) -> ModelOptions:
        """Return the options that have been applied to `source`."""
        return cls(
            source.join,
            source.dequantize,
            source.adapter.name if source.adapter else None,
            _as_saved(source.adapter_scale),
        )

    def __bool__(self) -> bool:
        return self != ModelOptions()

    def apply_to(self, source: Source) -> Source:
        """Return `source` in the view of `dequantize`, with the other options added. This finds the adapter's files."""
        if self.adapter and source.adapter:
            raise UsageError("it was opened with an adapter, and takes no second one", path=source.name)
        adapter = locate(open_store(self.adapter), self.adapter) if self.adapter else source.adapter
        if adapter and adapter.modules:  # They were trained together with it, and replace the base's.
            source = replace(source, modules=adapter.modules)
            adapter = replace(adapter, modules=())
        join = source.join
        if source.has_ranks or source.merged or not self.joins_only_ranks:
            join += self.join
        scale = source.adapter_scale
        if self.adapter and self.adapter_scale is not None:
            scale = self.adapter_scale
        return replace(source, join=join, dequantize=self.dequantize, adapter=adapter, adapter_scale=scale)

    def for_one_side(self) -> ModelOptions:
        """Return these options for one of two checkpoints, of which only one need have ranks to join."""
        return replace(self, joins_only_ranks=bool(self.join))


def _as_saved(scale: float) -> float | None:
    return None if scale == 1 else float(scale)
