"""Finishes work that an earlier version began with other bundles, or saved with fewer figures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, Protocol

from ckptool import notes
from ckptool.errors import CkptoolError, StoppedError, StorageError
from ckptool.pipeline.fold_state import Progress, has_saved_progress
from ckptool.pipeline.journal import Journal
from ckptool.pipeline.migrations import FIRST_VERSION_WITH_VALUES
from ckptool.pipeline.records import Fold, WorkUnit
from ckptool.reader.bundles import MAX_MEMBER_VALUES, MEMBERS, Bundle, can_be_member
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.tensor import Tensor
from ckptool.tensors.selection import parse_index

if TYPE_CHECKING:
    from ckptool.kernels.comparison import Difference
    from ckptool.kernels.statistics import Summary


class _Engine(Protocol):
    """What this module needs of the engine, which itself imports this package."""

    journal: Journal
    progress: Progress

    def start_checkpoint(self, nbytes: int) -> None: ...

    def fold(self, key: str, fold: Fold[Any, Any], units: Sequence[WorkUnit]) -> list[Any]: ...


def find_old_cached_blocks(journal: Journal) -> int | None:
    """Return how many blocks make a group of `scan --histogram`, if the job began before version 4.

    A state names each group by its first tensor, so the job must go on with the same groups.
    """
    return 16 if journal.first_version < FIRST_VERSION_WITH_VALUES else None


def find_old_bundles(
    journal: Journal, key: str, sides: Sequence[Sequence[Tensor | None]], max_bytes: int
) -> tuple[str, list[tuple[list[int], Bundle]]] | None:
    """Return the key of the bundles' fold and the bundles, if the work under `key` began before version 3.

    A state counts the work units that are left over, so work that it has begun must go on with the same bundles.
    `scan` had bundles of one dtype, and other jobs had none.
    """
    if has_saved_progress(journal, f"{key}.bundles"):
        return f"{key}.bundles", plan_bundles_of_one_dtype(sides[0], max_bytes)
    if has_saved_progress(journal, key) and not has_saved_progress(journal, f"{key}.bundled"):
        return f"{key}.bundled", []
    return None


def plan_bundles_of_one_dtype(tensors: Sequence[Tensor | None], max_bytes: int) -> list[tuple[list[int], Bundle]]:
    """Return the bundles of versions 1 and 2. Another dtype ends one, and so does any tensor that is no member."""
    members = {
        position: tensor
        for position, tensor in enumerate(tensors)
        if tensor is not None and tensor.size <= MAX_MEMBER_VALUES and can_be_member(tensor)
    }
    dtypes = {position: tensor.value_dtype for position, tensor in members.items()}
    bundles = []
    for dtype, group in groupby(range(len(tensors)), key=dtypes.get):
        neighbours = list(group) if dtype else []
        for stop in range(MEMBERS, len(neighbours) + 1, MEMBERS):
            positions = neighbours[stop - MEMBERS : stop]
            bundle = Bundle([[members[position] for position in positions]])
            if bundle.nbytes <= max_bytes:
                bundles.append((positions, bundle))
    return bundles


def fill_in_norms(
    engine: _Engine,
    key: str,
    fold: Fold[Any, Difference],
    units: Sequence[WorkUnit],
    results: list[Difference | CkptoolError],
    estimate_bytes: Callable[[int], int],
) -> None:
    """Compare once more the units of a `diff` that version 1 had begun, since it saved no norms."""
    incomplete = [work for work, result in enumerate(results) if not (isinstance(result, CkptoolError) or result.norms)]
    if incomplete:
        engine.progress.total_bytes += sum(map(estimate_bytes, incomplete))
        repeated = engine.fold(f"{key}_again", fold, [units[work] for work in incomplete])
        for work, result in zip(incomplete, repeated, strict=True):
            results[work] = result


def fill_in_complex_figures(
    engine: _Engine, scan_rows: Sequence[Any], fold: Fold[Any, Summary], reopen: Callable[[int], Checkpoint]
) -> None:
    """Read again the complex tensors of a `scan` that version 1 began, since it saved only their counts.

    `reopen` opens the job's checkpoint of that number. If one has since gone or changed, its figures stay None.
    """
    if engine.journal.first_version >= FIRST_VERSION_WITH_VALUES:  # A later version may have continued the job since.
        return
    fold.counts_as_progress = False
    for number, pinned in enumerate(engine.journal.load("inputs", list[dict[str, Any]]) or ()):
        rows = [row for row in scan_rows if row.checkpoint == pinned["name"] and _lacks_complex_figures(row)]
        if not rows:
            continue
        try:
            units = _make_work_units(reopen(number), rows)
        except StorageError:
            raise  # This failure may pass, and the next run can try again.
        except CkptoolError as error:
            _warn_of_absent_figures(pinned["name"], error)
            continue
        engine.start_checkpoint(0)
        for row, summary in zip(rows, engine.fold(f"complex/{number}", fold, units), strict=True):
            if isinstance(summary, CkptoolError):
                _warn_of_absent_figures(pinned["name"], summary)
            else:
                row.l2 = summary.l2_norm
                row.abs_max = summary.abs_max


def fill_in_untrained(
    engine: _Engine,
    scan_rows: Sequence[Any],
    search: Callable[[str, Checkpoint, list[Any]], None],
    reopen: Callable[[int], Checkpoint],
) -> None:
    """Search the token tables of the checkpoints that `scan(rows=True)` finished before version 4, which did not."""
    if engine.journal.first_version >= FIRST_VERSION_WITH_VALUES:
        return
    for number, pinned in enumerate(engine.journal.load("inputs", list[dict[str, Any]]) or ()):
        rows = [row for row in scan_rows if row.checkpoint == pinned["name"] and row.rows]
        if rows and all(row.rows.untrained is None for row in rows):
            try:
                engine.start_checkpoint(0)
                search(f"tokens/{number}/", reopen(number), rows)
            except (StorageError, StoppedError):
                raise  # The next run can go on.
            except CkptoolError as error:
                notes.warn(f"{pinned['name']}: not searched for untrained tokens, since now {error.cause}")


def _lacks_complex_figures(row: Any) -> bool:
    if row.l2 is not None or row.error or not (row.dtype or "").startswith("complex"):
        return False
    return bool(row.count > row.nan + row.inf)


def _make_work_units(checkpoint: Checkpoint, scan_rows: Sequence[Any]) -> list[WorkUnit]:
    units = []
    for row in scan_rows:
        tensor = checkpoint[row.name]
        units.append(WorkUnit(tensor, tensor.name, tensor.select(parse_index(row.index or ""))))
    return units


def _warn_of_absent_figures(checkpoint_name: str, error: CkptoolError) -> None:
    notes.warn(
        f"{checkpoint_name}: complex tensors have no l2 or abs_max, since an earlier ckptool scanned them, and "
        f"now {error.cause}"
    )
