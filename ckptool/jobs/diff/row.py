"""The row that `diff` gives for each tensor, and the verdict on them all."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import Literal, TypeAlias

from msgspec import UNSET, Struct, UnsetType

from ckptool.errors import CkptoolError
from ckptool.jobs.report import FailedRow, Verdict, abridge_result
from ckptool.tensors.layouts import LayoutKind
from ckptool.tensors.names import Role
from ckptool.tensors.selection import Shape
from ckptool.text import format_count

WORDS_FOR_STATUS = {
    "changed": "changed",
    "shape": "of another shape",
    "only_a": "only in A",
    "only_b": "only in B",
    "setting": "changed in the settings",
    "error": "not compared",
    "same": "same",
}

UpdateStatus: TypeAlias = Literal["held", "missing", "scaled", "unclear"]
SettingValue: TypeAlias = int | float | str | list[int | float]

_MIN_UNPAIRED_SHARE = 1 / 3


class DiffRow(Struct, omit_defaults=True, gc=False):
    """How one tensor or setting differs between A and B. The figures are set only if its values were compared."""

    name: str | None
    """The name in A after renaming or, if only B has it, in B. It is None for damage that concerns no one tensor."""
    status: Literal["same", "changed", "shape", "only_a", "only_b", "setting", "error"]
    dtype_a: str | None
    dtype_b: str | None
    shape_a: Shape | None
    shape_b: Shape | None
    index: str | None = None
    count: int | UnsetType = UNSET
    changed: int | UnsetType = UNSET
    """How many values differ by more than the tolerances."""
    max_abs: float | UnsetType | None = UNSET
    """The largest difference. It is None for strings."""
    rel_l2: float | UnsetType | None = UNSET
    """The norm of A - B over that of B."""
    where: Shape | None = None
    """The index in B of the first largest difference."""
    error: str | None = None
    cosine: float | UnsetType | None = UNSET
    """The cosine of the angle between A and B. It is None if either is all zero, or they are infinitely apart."""
    l2_a: float | UnsetType | None = UNSET
    """The norm of A's finite values."""
    l2_b: float | UnsetType | None = UNSET
    """The norm of B's finite values."""
    l2_diff: float | UnsetType | None = UNSET
    """The norm of A - B."""
    role: Role | UnsetType | None = UNSET
    """The role in B or, if only A has the tensor, in A."""
    name_b: str | UnsetType | None = UNSET
    """The name in B. This field and the next four are set only with `match=True`."""
    layout: LayoutKind | Literal["part"] | UnsetType | None = UNSET
    """How the values of A lie in B. It is None where there is no pair, or the two differ in size."""
    odd_layout: str | None = None
    """How the layout departs from that of similar tensors, if it does."""
    within_rounding: bool | UnsetType = UNSET
    """Whether a changed tensor differs by no more than the cast or the quantization between its dtypes explains."""
    excused: (
        Literal["buffer", "training", "padding", "tied", "pooler", "head", "lookup", "folded", "untrained"] | None
    ) = None
    """Why a tensor that only one side has needs no partner, if it needs none."""
    update: UpdateStatus | UnsetType = UNSET
    """For a tensor that A's adapter changes, whether B holds that update."""
    update_share: float | UnsetType | None = UNSET
    """How many times B holds it: 1 if it was merged, and 0 if not. It is None if the update is zero."""
    value_a: SettingValue | UnsetType = UNSET
    """A setting's value in A."""
    value_b: SettingValue | UnsetType = UNSET
    index_b: str | None = None
    """Which part of B's tensor the row is about, as `index` says of A's."""
    part: str | None = None
    """Which part the row is about, in words, where no index can take it."""
    tensors: int | None = None
    """The number of tensors in a group. A dtype, shape or role that they do not share is None."""
    changed_tensors: int | None = None
    """How many of a group's tensors have changed, if their values were compared."""
    unchanged: list[str] | None = None
    """What stayed the same in a row that changed: the members of a group, and the experts of a stack."""

    __repr__ = abridge_result

    @property
    def lacks_update(self) -> bool:
        """Whether B clearly does not hold the adapter's update once."""
        return self.update in ("missing", "scaled")


RowOrFailure: TypeAlias = DiffRow | FailedRow[DiffRow]


def make_row_without_tensor(error: CkptoolError) -> FailedRow[DiffRow]:
    """Return the row for damage that concerns no one tensor."""
    return FailedRow(DiffRow(None, "error", dtype_a=None, dtype_b=None, shape_a=None, shape_b=None), error)


def divide_by_norm(distance: float, norm: float) -> float:
    """Return `distance / norm`, which is 0 for no distance and otherwise infinite where it has no finite value."""
    if not distance:
        return distance
    return distance / norm if norm and distance < math.inf else math.inf


def judge_diff(rows: Sequence[DiffRow], remarks: Sequence[str], *, has_tolerance: bool) -> Verdict:
    """Return Same, Different or, if only what was not compared stands between, Undecided. `remarks` end it."""
    # A tolerance may be wider than an adapter's update.
    statuses: Counter[str] = Counter("changed" if row.lacks_update else row.status for row in rows)
    is_different = statuses["same"] + statuses["error"] < len(rows)
    if not (is_different or statuses["error"]):
        if not any(row.count for row in rows):
            return Verdict.of("Undecided: there is no value to compare", has_gap=True)
        how = "within the tolerances" if has_tolerance else "in every value"
        return Verdict.of(". ".join([f"Same: {format_count(len(rows), 'tensor')} equal {how}", *remarks]))
    counts = {words: statuses[status] for status, words in WORDS_FOR_STATUS.items()}
    text = f"{'Different' if is_different else 'Undecided'}: {list_counts(counts)}"
    return Verdict.of(". ".join([text, *remarks]), has_error=bool(statuses["error"]), has_finding=is_different)


def judge_keys(rows: Sequence[DiffRow]) -> Verdict:
    """Return the verdict on rows whose values were not compared."""
    statuses: Counter[str] = Counter(row.status for row in rows)
    if not rows:
        return Verdict.of("Undecided: there is no tensor to compare", has_gap=True)
    if statuses["same"] == len(rows):
        return Verdict.of(f"Same: {format_count(len(rows), 'tensor')} equal in name and shape; no value was read")
    is_different = statuses["same"] + statuses["error"] < len(rows)
    counts = {words: statuses[status] for status, words in WORDS_FOR_STATUS.items()}
    text = f"{'Different' if is_different else 'Undecided'}: {list_counts(counts)}"
    return Verdict.of(text, has_error=bool(statuses["error"]), has_finding=is_different)


def list_counts(count_of_words: dict[str, int]) -> str:
    """Return such a list as "2 changed, 1 only in A", without what counts zero."""
    return ", ".join(f"{count:,} {words}" for words, count in count_of_words.items() if count)


def could_match_much(rows: list[DiffRow]) -> bool:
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
