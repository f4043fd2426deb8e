"""What `diff` must read of two tensors. `comparing.py` reads it, and needs NumPy, which this does not."""

from __future__ import annotations

from msgspec import Struct

from ckptool.pipeline.records import WorkUnit
from ckptool.reader.tensor import Tensor
from ckptool.reader.views import Paired, ReorderedPair, ReshapedPair
from ckptool.tensors.layouts import Layout
from ckptool.tensors.selection import Selection, region_shape, select_all


class Comparison(Struct):
    """Two tensors whose values must be compared, the layout to undo first, and the part of B that takes part."""

    a: Tensor
    b: Tensor
    layout: Layout
    selection_b: Selection

    @property
    def selection_a(self) -> Selection:
        """The part of A that holds the same values as the part of B."""
        if self.layout.kind == "same":
            return self.selection_b
        if not self.layout.keeps_axes(self.b.shape):
            return select_all(self.a.shape)
        region = self.layout.restore_order(self.selection_b.region)
        return Selection(region, region_shape(region))

    @property
    def is_whole(self) -> bool:
        """Whether both tensors take part whole."""
        shape = self.b.entry.shape
        has_all_of_a = self.a.entry.shape == shape if self.layout.kind == "same" else self.a.size == self.b.size
        return has_all_of_a and self.selection_b.region == select_all(shape).region

    def estimate_bytes(self) -> int:
        """Return about how many bytes the values of both sides take once they are read."""
        count = self.selection_b.size
        return self.a.estimate_bytes(count) + self.b.estimate_bytes(count)

    def make_work_unit(self) -> WorkUnit:
        """Return the unit that reads both sides in step. The C order of its selection is that of B's."""
        partner = (self.a.name,)
        if self.layout.factors and self.selection_b.size:
            keeps_axes = self.layout.keeps_axes(self.b.shape)
            selection = self.selection_b if keeps_axes else select_all(self.layout.reordered_factors)
            return WorkUnit(ReorderedPair(self.a, self.b, self.layout), self.b.name, selection, partner)
        if self.layout.kind != "same":
            return WorkUnit(ReshapedPair(self.a, self.b), self.b.name, select_all((self.selection_b.size,)), partner)
        return WorkUnit(Paired(self.a, self.b), self.b.name, self.selection_b, partner)
