"""What matching finds. A plain `diff` imports this alone of the package."""

from typing import NamedTuple

from ckptool.errors import CkptoolError
from ckptool.tensors.layouts import Layout


class Match(NamedTuple):
    """The partner in B of a tensor of A, and how their values lie."""

    name_b: str
    layout: Layout | None
    """None if the two differ in size."""
    odd_layout: str | None
    """How the layout departs from that of similar pairs, if it does."""


class Matching(NamedTuple):
    """The matches of two checkpoints, and the tensors of each that have none and could not be read."""

    matches: dict[str, Match]
    """The matches by their names in A."""
    errors_a: dict[str, CkptoolError]
    errors_b: dict[str, CkptoolError]
