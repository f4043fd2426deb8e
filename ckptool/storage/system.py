"""Hides how systems differ in signals, cores and memory, and provides locks and threads that are safe with `fork`."""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
"""The signals that ask the process to stop."""
if sys.platform == "win32":
    STOP_SIGNALS.append(signal.SIGBREAK)  # Ctrl-Break is the only signal that one program can aim at another.
elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under `nohup` the process is meant to outlive its terminal.
    STOP_SIGNALS.append(signal.SIGHUP)

MAX_WAIT_SECONDS = 0.2 if sys.platform == "win32" else None
"""The timeout for a wait that may be long. On Windows, Ctrl-C takes effect only once a wait has ended."""

MAX_REQUESTS = 16
"""A job, or the opening of a checkpoint, keeps this many requests in flight."""


def call_in_forked_children(function: Callable[[], None]) -> None:
    """Have `function` called first in each child that `fork` makes, where the system has `fork`."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def signal_own_process(number: int) -> None:
    """Have the main thread handle a signal, as if it came from outside."""
    if sys.platform == "win32":  # There `os.kill` ends the process at once.
        signal.raise_signal(number)
    else:
        os.kill(os.getpid(), number)


def count_usable_cores() -> int:
    """Return how many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def keep_freed_memory() -> None:
    """Have glibc keep a freed block of a few MiB for reuse, since faulting in a new one costs more than reading it.

    Freeing one larger allocation, never touched, raises its thresholds: see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(30 * 1024 * 1024)


class ProcessLock:
    """A lock that is separate in each process, since `fork` copies a held lock but not the thread that holds it."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.Lock] = {}

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.Lock()).acquire()

    def __exit__(self, *exception: object) -> None:
        self._locks[os.getpid()].release()


class cached_property(functools.cached_property[T]):  # noqa: TID251
    """The standard `cached_property` without its lock, as it is from Python 3.12 on.

    In 3.11 all instances share one lock, which a forked child may find held for good.
    """

    def __init__(self, func: Callable[[Any], T]) -> None:
        super().__init__(func)
        self.lock = nullcontext()


def map_concurrently(function: Callable[[T], R], items: Iterable[T], threads: int = MAX_REQUESTS) -> list[R]:
    """Return `function` of each item, in order. Each call of this has threads of its own, so calls may nest."""
    items = list(items)
    if len(items) < 2:
        return [function(item) for item in items]
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(threads, "ckptool-request")
    try:
        context = copy_context()  # So that their notes reach the job's report.
        return list(pool.map(lambda item: context.copy().run(function, item), items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
