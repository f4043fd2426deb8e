"""Runs calls side by side when they spend their time waiting for the network or a disk."""

from collections.abc import Callable, Iterable
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MAX_REQUESTS = 16
"""A job, or the opening of a checkpoint, keeps this many requests in flight."""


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
