"""These functions hide how operating systems differ in their processes, processors and memory allocator."""

import os
import signal
import sys
from collections.abc import Callable
from functools import cache

STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
"""These signals ask the process to stop."""
if sys.platform == "win32":
    STOP_SIGNALS.append(signal.SIGBREAK)  # Ctrl-Break is the only signal that one program can aim at another.
elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under `nohup` the process is meant to outlive its terminal.
    STOP_SIGNALS.append(signal.SIGHUP)

MAX_WAIT_SECONDS = 0.2 if sys.platform == "win32" else None
"""This is the timeout for a wait that may be long. On Windows, Ctrl-C takes effect only once a wait has ended."""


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
