"""Suggests the option that would pair the tensors which a plain `diff` has left unpaired."""

from collections import Counter
from collections.abc import Iterator
from math import prod

from ckptool.jobs.diff.row import DiffRow
from ckptool.jobs.renaming import suggest_rename
from ckptool.text import quote_for_shell

_MIN_UNPAIRED_SHARE = 1 / 3


def suggest_pairing(rows: list[DiffRow]) -> Iterator[str]:
    """Yield a note on `match` if much is left to pair, and on `rename` if the names differ by no more than a prefix."""
    if _could_match_much(rows):
        yield "many tensors do not line up; to pair those of a converted model, add `match=True`"
    only_in_a = [str(row.name) for row in rows if row.status == "only_a"]
    only_in_b = [str(row.name) for row in rows if row.status == "only_b"]
    paired_count = len(rows) - len(only_in_a) - len(only_in_b)
    if rule := suggest_rename(only_in_a, only_in_b, paired_count):
        yield f"the names differ by a prefix; to line them up, add `rename=` {quote_for_shell(rule)}"


def _could_match_much(rows: list[DiffRow]) -> bool:
    """Return whether many of the tensors or values that both sides could share have not been compared."""
    left_over = [row for row in rows if row.status in ("only_a", "only_b", "shape")]
    sizes_a = Counter(prod(row.shape_a) for row in left_over if row.shape_a is not None)
    sizes_b = Counter(prod(row.shape_b) for row in left_over if row.shape_b is not None)
    open_sizes = list((sizes_a & sizes_b).elements())
    if not open_sizes:
        return False
    compared_sizes = [row.count for row in rows if isinstance(row.count, int)]
    all_sizes = open_sizes + compared_sizes
    has_many_tensors = len(open_sizes) >= _MIN_UNPAIRED_SHARE * len(all_sizes)
    return has_many_tensors or (len(open_sizes) > 1 and sum(open_sizes) >= _MIN_UNPAIRED_SHARE * sum(all_sizes))
