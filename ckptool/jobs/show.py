"""`show` pools a selection of any size into a small grid, and counts its histogram."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from msgspec import Struct

from ckptool.errors import UsageError
from ckptool.jobs.folds import Histogram, HistogramFold, SummaryFold
from ckptool.jobs.notebook_display import Displayable
from ckptool.jobs.report import abridge_result
from ckptool.jobs.selections import estimate_bytes, make_work_unit, select_readable, start_shared_checks
from ckptool.kernels.histograms import compute_bin_edges
from ckptool.kernels.pooling import CellGrid
from ckptool.kernels.statistics import Summary
from ckptool.pipeline.engine import Engine, Run
from ckptool.pipeline.memory_cache import MemoryCache
from ckptool.pipeline.output import open_output, refuse_existing_output
from ckptool.pipeline.records import Record, WorkUnit
from ckptool.reader.checkpoint import Checkpoint
from ckptool.reader.selectors import Selected, Selectors
from ckptool.reader.targets import Target
from ckptool.reader.tensor import Tensor
from ckptool.reader.views import Subtracted
from ckptool.storage.outputs.stream import refuse_overwriting
from ckptool.storage.urls import name_output
from ckptool.tensors.dtypes import Array
from ckptool.tensors.selection import Shape


class Picture(Struct, Displayable):
    """The selection as a matrix: its last axis gives the columns, and the others together the rows."""

    name: str
    index: str | None
    dtype: str
    shape: Shape
    matrix_shape: tuple[int, int]
    cell_shape: tuple[int, int]
    """How many rows and columns of the matrix one cell pools."""
    cells: Array
    """For each cell, its finite value that lies farthest from `mean`, or NaN if it has none."""
    nan_cells: Array
    """A mask of the cells that hold a NaN."""
    inf_cells: Array
    """A mask of the cells that hold an infinity."""
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nan: int
    inf: int
    histogram: Histogram | None
    zeros: int = 0

    __repr__ = abridge_result


PngDrawer: TypeAlias = Callable[[Picture], bytes]
"""A function that returns a picture as the bytes of a PNG file."""


def make_picture(
    target: Target,
    selectors: Selectors,
    output: str | os.PathLike[str] | None,
    *,
    max_cells: tuple[int, int],
    bins: int,
    force: bool,
    run: Run | None,
    load_png_drawer: Callable[[], PngDrawer],
) -> Picture:
    """Do the work of `ckptool.show`, which describes the arguments.

    `load_png_drawer` is called only if there is an `output`. It is slow and may fail, so it is called after the
    selection has been checked and before any value is read.
    """
    path = None if output is None else name_output(output)
    if run is None:
        run = Run()
    if min(*max_cells, bins) < 1 or run.state or run.scheduler:
        raise UsageError("show needs at least one cell and one bin, and takes no state or scheduler")
    opened = target.open(selectors.wanted_names)
    opened.tell_notes()
    selected = _select_drawable(opened, selectors)
    if path is not None:
        draw_png = load_png_drawer()
        if not path.lower().endswith(".png"):
            raise UsageError("show writes PNG files", path=path, hint="End the name with .png.")
        refuse_overwriting(path, inputs=opened.iter_protected_files())

    engine = Engine(run)
    if path is not None:
        refuse_existing_output(path, engine.journal, force=force)
    checks = start_shared_checks(engine, "checksums", opened, [selected])
    picture = _pool_into_picture(
        engine,
        make_work_unit(selected),
        nbytes=estimate_bytes([selected]),
        dtype=selected.tensor.dtype,
        index=selected.index,
        max_cells=max_cells,
        bins=bins,
    )
    checks.finish_or_raise()
    if path is not None:
        with open_output(path, engine.journal, force=force) as sink:
            sink.write(0, draw_png(picture))
    return picture


def make_difference_picture(a: Tensor, b: Tensor, *, max_cells: tuple[int, int], bins: int, run: Run) -> Picture:
    """Return the picture of B - A, for two tensors of one shape whose values can be drawn."""
    difference = Subtracted(a, b)
    unit = WorkUnit(difference, b.name, b.select())
    nbytes = difference.estimate_bytes(b.size)
    return _pool_into_picture(
        Engine(run), unit, nbytes=nbytes, dtype="float64", index=None, max_cells=max_cells, bins=bins
    )


def has_ordered_values(tensor: Tensor) -> bool:
    """Return whether a tensor holds real numbers, which can be drawn and have a largest."""
    return tensor.value_dtype not in (None, "string", "complex64", "complex128")


def _select_drawable(checkpoint: Checkpoint, selectors: Selectors) -> Selected:
    """Return the one selection to draw, or raise if there are several or its values cannot be drawn."""
    selections = select_readable(checkpoint, selectors)
    if len(selections) != 1:
        names = ", ".join(f'"{selected.tensor.name}"' for selected in selections[:3])
        raise UsageError(f"show takes one tensor, but {len(selections)} match: {names}, ...", path=checkpoint.path)
    [selected] = selections
    tensor = selected.tensor
    if not selected.selection.size:
        raise UsageError("it has no values", path=checkpoint.path, tensor=tensor.name)
    if not has_ordered_values(tensor):
        cause = f"values of dtype {tensor.dtype} have no order to draw"
        raise UsageError(cause, path=checkpoint.path, tensor=tensor.name)
    return selected


def _pool_into_picture(
    engine: Engine, unit: WorkUnit, *, nbytes: int, dtype: str, index: str | None, max_cells: tuple[int, int], bins: int
) -> Picture:
    """Return the picture of a work unit that reads about `nbytes`."""
    grid = CellGrid(unit.selection, max_cells)
    summary, histogram = _pool_and_count(engine, unit, nbytes, grid, bins)
    return Picture(
        name=unit.name,
        index=index,
        dtype=dtype,
        shape=unit.selection.shape,
        matrix_shape=grid.matrix_shape,
        cell_shape=grid.cell_shape,
        cells=grid.pick_farthest_values(0.0 if summary.mean is None else summary.mean),
        nan_cells=grid.nan_cells,
        inf_cells=grid.inf_cells,
        min=summary.min,
        max=summary.max,
        mean=summary.mean,
        std=summary.std,
        nan=summary.nan,
        inf=summary.inf,
        histogram=histogram,
        zeros=summary.zeros,
    )


def _pool_and_count(
    engine: Engine, unit: WorkUnit, nbytes: int, grid: CellGrid, bins: int
) -> tuple[Summary, Histogram | None]:
    """Fill `grid` and find the range in a first pass. Count the histogram in a second, from memory if it fits."""
    cache = MemoryCache()
    fits_the_cache = nbytes <= cache.max_bytes
    engine.progress.total_bytes = nbytes if fits_the_cache else 2 * nbytes
    units = [unit]
    [summary] = engine.fold_or_raise("pool", _PoolFold(grid, cache if fits_the_cache else None), units)
    if summary.min is None or summary.max is None:
        return summary, None
    if fits_the_cache:
        cache.complete()
    edges = compute_bin_edges(summary.min, summary.max, bins)
    fold = HistogramFold([edges])
    if cache.is_completed:
        [counts] = fold.replay(cache, [0], engine.threads.pool)
    else:
        [counts] = engine.fold_or_raise("histogram", fold, units)
    return summary, Histogram(edges, counts)


class _PoolFold(SummaryFold):
    """Summarises one selection, and pools each of its blocks into `grid`."""

    def __init__(self, grid: CellGrid, cache: MemoryCache | None) -> None:
        super().__init__(cache=cache)
        self._grid = grid

    def transform(self, records: list[Record]) -> Sequence[Any]:
        summaries = super().transform(records)
        pooled_blocks = [self._grid.pool_block(record.value, record.region) for record in records]
        return list(zip(summaries, pooled_blocks, strict=True))

    def merge(self, partial: Summary | None, record: Record) -> Summary:
        record.value, pooled_block = record.value
        self._grid.merge_block(pooled_block)
        return super().merge(partial, record)
