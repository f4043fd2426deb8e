"""Write what the listing says of a node of the tree. This needs no reading, so it is shown at once."""

from collections import Counter
from collections.abc import Iterator

from ckptool.browse.lines import pack, wrap
from ckptool.browse.name_tree import Node
from ckptool.browse.open_checkpoints import OpenCheckpoints
from ckptool.figures import format_count, format_percent, format_shape, format_short_count, format_size
from ckptool.jobs.ls import LsRow, count_elements
from ckptool.reader.tensor import Tensor
from ckptool.text import escape

_MAX_KINDS = 12


def iter_listing_lines(checkpoints: OpenCheckpoints, node: Node, width: int) -> Iterator[str]:
    """Yield the name of a tensor or a group, and then its dtypes, shapes and size."""
    yield from wrap(escape(node.full_name), width, "bold")
    if node.tensor:
        yield from _iter_tensor_lines(checkpoints, node.tensor, width)
    else:
        yield from _iter_group_lines(checkpoints, node, width)


def _iter_tensor_lines(checkpoints: OpenCheckpoints, row: LsRow, width: int) -> Iterator[str]:
    facts_of_side = {}
    for side, tensor in checkpoints.look_up(row.name):
        if isinstance(tensor, Tensor):
            size = format_size(tensor.nbytes)
            facts_of_side[side.label] = [escape(tensor.dtype), format_shape(tensor.shape), size, tensor.role]
    if "A" in facts_of_side and facts_of_side["A"] == facts_of_side.get("B"):
        facts_of_side = {"": facts_of_side["A"]}
    for label, facts in facts_of_side.items():
        yield from pack([f"{label}:", *facts] if label else facts, width)
    if row.shares_with:
        yield from wrap(f"shares storage with {escape(row.shares_with)}", width, "dim")


def _iter_group_lines(checkpoints: OpenCheckpoints, node: Node, width: int) -> Iterator[str]:
    listed = [row for row in node.rows if row.shape is not None]
    totals = [
        format_count(len(node.rows), "tensor"),
        f"{format_short_count(count_elements(listed))} elements",
        f"{format_size(node.nbytes)} ({format_percent(node.nbytes, checkpoints.nbytes)})",
    ]
    yield from pack(totals, width)
    yield ""
    kinds = Counter((row.dtype, row.shape, row.role) for row in listed)
    for (dtype, shape, role), count in kinds.most_common(_MAX_KINDS):
        facts = [f"{count:,} x {escape(dtype or '')}", format_shape(shape)]
        yield from pack(facts if role == "weight" else [*facts, str(role)], width)
    if len(kinds) > _MAX_KINDS:
        yield from wrap(f"and {format_count(len(kinds) - _MAX_KINDS, 'other kind')}", width, "dim")
    if len(listed) < len(node.rows):
        yield from wrap(f"{len(node.rows) - len(listed):,} lost to damage", width, "error")
