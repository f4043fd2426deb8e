"""The rows of `trend`, and the steps that they are grouped in."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct

from ckptool.errors import CkptoolError
from ckptool.tensors.roles import Role

Alert: TypeAlias = Literal["growth", "nonfinite"]


class TrendRow(Struct, omit_defaults=True, gc=False):
    """One tensor at one step. The figures are None for values that could not be read or decoded."""

    checkpoint: str
    step: int | None
    """This is None if neither the checkpoint nor its name gives a step."""
    name: str | None
    """This is None for an error that concerns no one tensor."""
    role: Role | None
    l2: float | None
    """This figure and the next are of the finite values."""
    abs_max: int | float | None
    nan: int | None
    inf: int | None
    growth: float | None
    """`l2` over that of the step before. It is None at a tensor's first step, and after a norm of zero."""
    alert: Alert | None
    index: str | None = None
    """If an index is given, all the figures are of that selection."""
    error: str | None = None


class TrendStep(NamedTuple):
    """The rows of one checkpoint."""

    checkpoint: str
    step: int | None
    series: str
    """This text is equal for all the steps of one run."""
    rows: list[TrendRow]
    errors: list[CkptoolError]
    """The error of each row that failed."""
    undecoded: int
    """How many of the other rows are of tensors that cannot be decoded."""

    @property
    def has_alert(self) -> bool:
        return any(row.alert for row in self.rows)
