"""Runs a producer on a thread beside its consumer, with a typed queue between them."""

import contextvars
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ckptool.pipeline.typed_queue import TypedQueue

T = TypeVar("T")


@contextmanager
def produce_in_background(items: Iterable[T], item_type: type[T], *, capacity: int) -> Iterator[Iterator[T]]:
    """Give an iterator over `items`, which another thread computes at most `capacity` + 1 items ahead.

    `items` may be endless. If it raises, the consumer gets the items before that and then the error. Leaving the
    block, as on Ctrl-C, does not wait for the producer, which may be waiting for a server: it ends at its next item.
    """
    queue = TypedQueue([item_type], capacity=capacity)
    context = contextvars.copy_context()  # So that its notes reach the job's report.
    threading.Thread(target=context.run, args=(_fill_queue, queue, items), name="ckptool-producer", daemon=True).start()
    try:
        yield (item for (item,) in queue)
    finally:
        queue.cancel()


def _fill_queue(queue: TypedQueue, items: Iterable[object]) -> None:
    try:
        for item in items:
            queue.put((item,))
    except BaseException as error:
        # If the consumer has left, this is the `QueueClosedError` of `put`, and closing again does nothing.
        queue.close(error)
    else:
        queue.close()
