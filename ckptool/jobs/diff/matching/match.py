"""What matching finds. A plain `diff` imports only this and `parts.py` of the package."""

from typing import NamedTuple

from ckptool.errors import CkptoolError
from ckptool.jobs.diff.matching.parts import Part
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
    parts_a: dict[str, Part]
    """The parts of the tensors that were cut, by the aliases under which the other fields know them."""
    parts_b: dict[str, Part]
