"""Define the public functions that need both a job and a renderer.

A job knows nothing of `render/`, which lies above it, so it is handed its output format here. Each function imports
its own job, so that neither pays for the other's libraries.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, BinaryIO

from ckptool import notes
from ckptool.discovery.model_options import ModelOptions
from ckptool.pipeline.engine import Run
from ckptool.reader.selectors import Selectors
from ckptool.reader.targets import CheckpointLike, Target
from ckptool.storage.urls import name_output

if TYPE_CHECKING:
    from ckptool.jobs.report import Report
    from ckptool.jobs.show import Picture, PngDrawer
    from ckptool.jobs.trend.verdict import TrendRow, TrendStep


def read(
    checkpoint: CheckpointLike,
    select: str | Iterable[str],
    output: str | os.PathLike[str] | BinaryIO,
    *,
    format: str | None = None,
    force: bool = False,
    exclude: str | Iterable[str] = (),
    index: str | None = None,
    dtype: str | None = None,
    verify: bool = False,
    role: str | Iterable[str] = (),
    join: Mapping[str, int] | None = None,
    dequantize: bool | None = None,
    adapter: str | os.PathLike[str] | None = None,
    adapter_scale: float = 1.0,
    run: Run | None = None,
) -> None:
    """Write the selected values to `output`, a path or a binary stream. Only `force` lets it replace a file.

    `format` is text, json, csv, npy or raw. By default a path's suffix sets it, and a stream gets text.
    """
    from ckptool.jobs.read import write_values
    from ckptool.render.read import choose_value_format

    path = name_output(output) if isinstance(output, str | os.PathLike) else None
    write_values(
        Target(
            checkpoint, ModelOptions.of(join=join, dequantize=dequantize, adapter=adapter, adapter_scale=adapter_scale)
        ),
        Selectors.of(select, exclude, index, role),
        output,
        value_format=choose_value_format(format, path),
        dtype=dtype,
        verify=verify,
        force=force,
        run=run,
    )


def show(
    checkpoint: CheckpointLike,
    select: str,
    output: str | os.PathLike[str] | None = None,
    *,
    index: str | None = None,
    max_cells: tuple[int, int] = (256, 256),
    bins: int = 64,
    force: bool = False,
    join: Mapping[str, int] | None = None,
    dequantize: bool | None = None,
    adapter: str | os.PathLike[str] | None = None,
    adapter_scale: float = 1.0,
    run: Run | None = None,
) -> Picture:
    """Pool one selection into at most `max_cells` rows and columns, and draw it as a PNG if `output` is given.

    A cell keeps its most extreme value and notes any NaN, so that neither is lost among many values.
    """
    from ckptool.jobs.show import make_picture

    return make_picture(
        Target(
            checkpoint, ModelOptions.of(join=join, dequantize=dequantize, adapter=adapter, adapter_scale=adapter_scale)
        ),
        Selectors.of(select, exclude=(), index=index),
        output,
        max_cells=max_cells,
        bins=bins,
        force=force,
        run=run,
        load_png_drawer=_load_png_drawer,
    )


@notes.kept_in_result
def trend(
    runs: CheckpointLike | Iterable[CheckpointLike],
    select: str | Iterable[str] = (),
    *,
    exclude: str | Iterable[str] = (),
    role: str | Iterable[str] = (),
    base: CheckpointLike | None = None,
    output: str | os.PathLike[str] | None = None,
    force: bool = False,
    follow: bool = False,
    check: bool = False,
    on_step: Callable[[TrendStep], None] | None = None,
    join: Mapping[str, int] | None = None,
    dequantize: bool | None = None,
    adapter: str | os.PathLike[str] | None = None,
    adapter_scale: float = 1.0,
    run: Run | None = None,
) -> Report[TrendRow]:
    """Return a row for each step and tensor of a training run, and plot them as a PNG if `output` is given.

    Weights and buffers are taken unless `role` says otherwise. `on_step` is called with each step. With `follow`, the
    job goes on with each checkpoint that appears: until an exception, or with `check` until the first alert.
    `base` is the model that the run started from, and becomes its step 0.
    """
    from ckptool.jobs.trend.job import DEFAULT_ROLES, Plot, TrendJob

    plot = None
    if output is not None:
        from ckptool.render.png import draw_trend_png

        plot = Plot(name_output(output), draw_trend_png, force=force)
    options = ModelOptions.of(join=join, dequantize=dequantize, adapter=adapter, adapter_scale=adapter_scale)
    selectors = Selectors.of(select, exclude, role=role or DEFAULT_ROLES)
    job = TrendJob(runs, selectors, options, plot, on_step, base=base, check=check)
    return job.follow(run) if follow else job.read_all(run)


def _load_png_drawer() -> PngDrawer:
    """Import the function that draws PNGs. It needs matplotlib, which is optional and slow to import."""
    from ckptool.render.png import draw_png

    return draw_png
