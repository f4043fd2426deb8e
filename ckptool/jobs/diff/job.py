"""The public function `diff`, which opens both sides for `values.py` or `keys.py`."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from ckptool import notes
from ckptool.discovery.model_options import ModelOptions
from ckptool.errors import UsageError
from ckptool.jobs.diff.keys import compare_keys
from ckptool.jobs.diff.pairing import PairedNames
from ckptool.jobs.diff.row import DiffRow
from ckptool.jobs.diff.totals import total_report
from ckptool.jobs.grouping import Grouping
from ckptool.jobs.renaming import Renames
from ckptool.jobs.report import Report, RowOrder
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selectors
from ckptool.reader.targets import CheckpointLike, Target

if TYPE_CHECKING:
    from ckptool.pipeline.engine import Run


@notes.kept_in_result
def diff(
    a: CheckpointLike,
    b: CheckpointLike,
    select: str | Iterable[str] = (),
    *,
    exclude: str | Iterable[str] = (),
    index: str | None = None,
    rename: str | Iterable[str] = (),
    transpose: str | Iterable[str] = (),
    match: bool = False,
    keys: bool = False,
    atol: float = 0.0,
    rtol: float = 0.0,
    role: str | Iterable[str] = (),
    join: Mapping[str, int] | None = None,
    dequantize: bool | None = None,
    adapter: str | os.PathLike[str] | None = None,
    adapter_scale: float = 1.0,
    depth: int | None = None,
    fold: bool = False,
    sort: str | None = None,
    top: int | None = None,
    run: Run | None = None,
) -> Report[DiffRow]:
    """Return a row for each tensor of either. `rename` applies to A's names, and `select` to the names after that.

    `transpose` has globs for those names too, and swaps the last two axes of these tensors of A.
    `match` pairs the tensors that names do not, and undoes the layout in which a conversion has put their values.
    NaN equals NaN, and a value is unchanged when `|a - b| <= atol + rtol * |b|`. `adapter` applies to A alone.
    `keys` compares only names and shapes, and says in the report's `notes` and `renames` why they differ.
    `depth` and `fold` give a row for each group of tensors, as in `ls`.
    """
    order = RowOrder(DiffRow, sort=sort, top=top)
    grouping = Grouping(depth, fold)
    selectors = Selectors.of(select, exclude, index, role)
    options_a = ModelOptions.of(join=join, dequantize=dequantize, adapter=adapter, adapter_scale=adapter_scale)
    target_a = Target(a, options_a.for_one_side())
    target_b = Target(b, ModelOptions.of(join=join, dequantize=dequantize).for_one_side())
    renames = Renames(rename)
    transposes = [transpose] if isinstance(transpose, str) else list(transpose)
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise UsageError("`atol=` and `rtol=` must be finite and at least 0")

    def pair(a: Checkpoint, b: Checkpoint) -> PairedNames:
        if join and not (a.source.join or b.source.join):
            raise UsageError("`join=` needs the files of several ranks, but neither checkpoint has them")
        return PairedNames(a, b, renames, transposes)

    if keys:
        if match or atol or rtol:
            raise UsageError("`keys=True` reads no values, so it cannot go with `match=True`, `atol=` or `rtol=`")
        return order.apply(total_report(compare_keys(pair(target_a.open(), target_b.open()), selectors), grouping))

    # These bring in NumPy, which `keys` does without.
    from ckptool.jobs.diff.values import compare_values
    from ckptool.pipeline.engine import start_job
    from ckptool.pipeline.inputs import open_pinned

    job = {
        "command": "diff",
        "checkpoints": [target_a, target_b],
        "selection": selectors,
        "rename": renames.rules,
        "atol": float(atol),
        "rtol": float(rtol),
        "transpose": transposes,
        "match": bool(match),
    }
    with start_job(run, job, may_use_cluster=True) as engine:
        names = pair(open_pinned(engine.journal, "a", target_a), open_pinned(engine.journal, "b", target_b))
        report = compare_values(engine, names, selectors, atol=atol, rtol=rtol, match=match)
        return order.apply(total_report(report, grouping))
