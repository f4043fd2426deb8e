"""Give the complex tensors of a continued scan the `l2` and `abs_max` that a state of version 1 cannot supply.

For real values, both follow from the figures that version 1 saved. Of complex values it saved only counts, so those
tensors are read again.
"""

from collections import defaultdict

from ckptool import notes
from ckptool.errors import CkptoolError, StorageError
from ckptool.jobs.scan.row import ScanRow
from ckptool.jobs.summary_folds import SummaryFold
from ckptool.pipeline import inputs
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.inputs import PinnedInput
from ckptool.pipeline.work_units import WorkUnit
from ckptool.reader.targets import Target
from ckptool.storage.registry import open_store
from ckptool.tensors.selection import parse_index


def fill_in_complex_figures(engine: Engine, targets: list[Target], rows: list[ScanRow]) -> None:
    """Complete the rows in place. If their checkpoint has since gone or changed, warn, and leave the figures None."""
    rows_of_checkpoint: dict[str, list[ScanRow]] = defaultdict(list)
    for row in rows:
        if _lacks_complex_figures(row):
            rows_of_checkpoint[row.checkpoint].append(row)
    for number, pinned in enumerate(engine.journal.load("inputs", list[PinnedInput]) or ()):
        if pinned.name in rows_of_checkpoint:
            _read_again(engine, f"complex/{number}", targets[pinned.argument], pinned, rows_of_checkpoint[pinned.name])


def _lacks_complex_figures(row: ScanRow) -> bool:
    if row.l2 is not None or row.error or not (row.dtype or "").startswith("complex"):
        return False
    if row.count is None or row.nan is None or row.inf is None:
        return False
    return row.count > row.nan + row.inf


def _read_again(engine: Engine, key: str, target: Target, pinned: PinnedInput, rows: list[ScanRow]) -> None:
    units = []
    try:
        checkpoint = inputs.reopen_pinned(engine.journal, open_store(pinned.name), target, pinned)
        for row in rows:
            tensor = checkpoint[str(row.name)]
            units.append(WorkUnit(tensor, tensor.name, tensor.select(parse_index(row.index or ""))))
    except StorageError:
        raise  # This failure may pass, and the next run can try again.
    except CkptoolError as error:
        _warn_of_absent_figures(pinned.name, error)
        return
    fold = SummaryFold()
    fold.counts_as_progress = False
    engine.start_checkpoint(0)
    for row, summary in zip(rows, engine.fold(key, fold, units), strict=True):
        if isinstance(summary, CkptoolError):
            _warn_of_absent_figures(pinned.name, summary)
        else:
            row.l2 = summary.l2_norm
            row.abs_max = summary.abs_max


def _warn_of_absent_figures(checkpoint_name: str, error: CkptoolError) -> None:
    notes.warn(
        f"{checkpoint_name}: complex tensors have no l2 or abs_max, since an earlier ckptool scanned them, and "
        f"now {error.cause}"
    )
