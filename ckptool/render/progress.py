"""Draws a job's progress as a bar on stderr."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_DELAY_SECONDS = 0.2
_UPDATE_SECONDS = 0.05


class ProgressBar:
    """A bar that appears only once a job has taken a moment, so that a quick job does not pay for importing rich."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._display: Progress | None = None
        self._next_update_time = time.monotonic() + _DELAY_SECONDS

    def update(self, done_bytes: int, total_bytes: int) -> None:
        """Show how far the job has come, unless the last update was only a moment ago."""
        if time.monotonic() < self._next_update_time:
            return
        self._next_update_time = time.monotonic() + _UPDATE_SECONDS
        if self._display is None:
            self._display = self._start_display(done_bytes, total_bytes)
        self._display.update(self._display.task_ids[0], completed=done_bytes, total=total_bytes)

    def close(self) -> None:
        """Erase the bar, if it has appeared."""
        if self._display:
            self._display.stop()
        self._display = None

    def _start_display(self, done_bytes: int, total_bytes: int) -> Progress:
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        display = progress.Progress(
            progress.TextColumn(self._title),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            disable=not console.is_interactive,  # A terminal that cannot erase the bar gets none.
            transient=True,
            redirect_stdout=False,
        )
        # A resumed job starts at the bytes that earlier runs did, so that they do not count towards the rate.
        display.add_task(self._title, total=total_bytes, completed=done_bytes)
        display.start()
        return display
