"""Keeps the PNG file of `trend` up to date. The drawing itself is a function from `render/`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence

from ckptool.errors import UsageError
from ckptool.jobs.trend.rows import TrendStep
from ckptool.pipeline.journal import Journal
from ckptool.pipeline.output import open_output, refuse_existing_output
from ckptool.pipeline.run import Run
from ckptool.storage import pathnames
from ckptool.storage.outputs.overwriting import refuse_overwriting

_IDLE_FACTOR = 10
"""Redrawing a live run's plot takes at most one part in this many of the time, so that no step is missed for it."""


class Plot:
    """A PNG file, and the function that gives its bytes for some steps."""

    def __init__(self, path: str, draw: Callable[[Sequence[TrendStep]], bytes], *, force: bool) -> None:
        self.path = path
        self._may_replace = force
        """Whether a file at the path may be replaced: the user said so, or it is this job's own plot."""
        self._draw = draw
        self._drawn_steps = 0
        self._next_draw_time = 0.0

    @property
    def is_due(self) -> bool:
        """Whether enough time has passed to redraw the plot of a live run."""
        return time.monotonic() >= self._next_draw_time

    def require_writable(self, run: Run | None) -> None:
        """Refuse a file that cannot be written, before any step is read."""
        if not self.path.lower().endswith(".png"):
            raise UsageError("trend writes PNG files", path=self.path, hint="End the name with .png.")
        refuse_overwriting(self.path, state=run.state if run else None)
        if not os.path.isdir(os.path.dirname(self.path) or "."):
            raise UsageError("its folder does not exist", path=self.path)

    def claim(self, journal: Journal) -> None:
        """Refuse to replace a file, unless an earlier run of this job has drawn there."""
        is_own = journal.load("plot", str) == pathnames.absolute(self.path)
        self._may_replace = self._may_replace or is_own
        refuse_existing_output(self.path, Journal(None), force=self._may_replace)
        journal.store("plot", pathnames.absolute(self.path))

    def update(self, steps: Sequence[TrendStep]) -> None:
        """Write the file, unless it has all these steps already."""
        if len(steps) <= self._drawn_steps:
            return
        self._drawn_steps = len(steps)
        started = time.monotonic()
        with open_output(self.path, Journal(None), force=self._may_replace) as output:
            output.write(0, self._draw(steps))
        self._may_replace = True
        self._next_draw_time = started + _IDLE_FACTOR * (time.monotonic() - started)
