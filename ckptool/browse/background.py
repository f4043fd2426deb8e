"""Runs whatever reads a checkpoint on a thread of its own, so that no key press waits for it."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from textual.message_pump import MessagePump

from ckptool.render.messages import describe_error

ResultT = TypeVar("ResultT")

_SECONDS_BETWEEN_REPORTS = 0.1


class CancelledError(Exception):
    """The user has moved on. `Task.report_progress` raises this inside the job, which ends it between two blocks."""


class Task:
    """One piece of work under way, as the work itself sees it."""

    def __init__(self, on_progress: Callable[[int], None]) -> None:
        self.cancelled = threading.Event()
        self._on_progress = on_progress
        self._next_report_time = time.monotonic() + _SECONDS_BETWEEN_REPORTS

    def raise_if_cancelled(self) -> None:
        """Raise `CancelledError` if the result is no longer wanted."""
        if self.cancelled.is_set():
            raise CancelledError

    def report_progress(self, done: int, total: int) -> None:
        """Serve as the `progress` of a `Run`: end the job if it is cancelled, and now and then tell the screen."""
        self.raise_if_cancelled()
        if time.monotonic() >= self._next_report_time:
            self._next_report_time = time.monotonic() + _SECONDS_BETWEEN_REPORTS
            self._on_progress(min(99, 100 * done // max(1, total)))


class Background:
    """Keeps at most one task for each purpose. A new task cancels the one before it, whose result is never shown.

    The threads are daemons. Textual's own workers would hold up the exit until a slow server had answered.
    """

    def __init__(self, app: MessagePump) -> None:
        self._app = app
        self._task_of_purpose: dict[str, Task] = {}
        self.idle = asyncio.Event()
        """Set while no result is awaited."""
        self.idle.set()

    def start(
        self,
        purpose: str,
        work: Callable[[Task], ResultT],
        *,
        on_result: Callable[[ResultT], None],
        on_error: Callable[[str], None],
        on_progress: Callable[[int], None] = lambda percent: None,
        delay_seconds: float = 0.0,
    ) -> None:
        """Run `work` on a thread, and the callbacks on the screen's. One cancelled during its delay never begins."""

        def send(callback: Callable[[Any], None], value: object, *, is_last: bool) -> None:
            with suppress(RuntimeError):  # The app has ended, and its event loop is closed.
                self._app.call_later(self._deliver, purpose, task, partial(callback, value), is_last)

        def run() -> None:
            if task.cancelled.wait(delay_seconds):
                return
            try:
                result = work(task)
            except Exception as error:
                send(on_error, describe_error(error), is_last=True)
            else:
                send(on_result, result, is_last=True)

        self.cancel(purpose)
        task = Task(partial(send, on_progress, is_last=False))
        self._task_of_purpose[purpose] = task
        self.idle.clear()
        threading.Thread(target=run, name="ckptool-browse", daemon=True).start()

    def is_running(self, purpose: str) -> bool:
        """Return whether the result of a task is awaited for this purpose."""
        return purpose in self._task_of_purpose

    def cancel(self, purpose: str) -> None:
        """Cancel the task for this purpose, if there is one."""
        if task := self._task_of_purpose.pop(purpose, None):
            task.cancelled.set()
        if not self._task_of_purpose:
            self.idle.set()

    def cancel_all(self) -> None:
        """Cancel every task."""
        for purpose in list(self._task_of_purpose):
            self.cancel(purpose)

    def _deliver(self, purpose: str, task: Task, callback: Callable[[], None], is_last: bool) -> None:
        if task.cancelled.is_set():
            return
        if is_last:
            self.cancel(purpose)
        callback()
