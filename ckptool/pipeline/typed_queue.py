"""Hands items from a producer's thread to a consumer, through a bounded queue of tuples with declared types."""

from __future__ import annotations

import contextvars
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

from ckptool.errors import QueueClosedError, UsageError
from ckptool.storage.system import MAX_WAIT_SECONDS, call_in_forked_children
from ckptool.tensors.dtypes import DTYPES, array_dtype

T = TypeVar("T")

ShapeRule: TypeAlias = Sequence[int | None] | None
"""The shape that an array must have. None stands for any shape, or inside a shape for any size."""
_Measure: TypeAlias = Callable[[Any], int]
"""A function that returns the bytes of a component, or raises `UsageError` for one of the wrong type."""

Item: TypeAlias = tuple[Any, ...]

_queues: weakref.WeakSet[TypedQueue] = weakref.WeakSet()


class TypedQueue:
    """A queue that hands tuples from producers to consumers, on any threads.

    Each of `dtypes` is a Python class, or the dtype of an array whose shape `shapes` may fix.
    In a shape, None stands for any size. The queue holds at most `capacity` items and `max_bytes` bytes;
    an item larger than that is admitted once the queue is empty, since it could otherwise never pass.
    """

    def __init__(
        self,
        dtypes: Sequence[Any],
        shapes: Sequence[ShapeRule] | None = None,
        *,
        capacity: int = 1024,
        max_bytes: int = 64 * 1024 * 1024,
    ) -> None:
        if not dtypes or isinstance(dtypes, str):
            raise UsageError("a queue needs a list of at least one component dtype")
        if shapes is not None and len(shapes) != len(dtypes):
            raise UsageError(f"{len(dtypes)} component dtypes, but {len(shapes)} shapes")
        if capacity < 1 or max_bytes < 1:
            raise UsageError("a queue's capacity and max_bytes must be at least 1")
        if shapes is None:
            shapes = [None] * len(dtypes)
        self._measures = [_make_measure(dtype, shapes[position], position) for position, dtype in enumerate(dtypes)]
        self._capacity = capacity
        self._max_bytes = max_bytes
        self._items: deque[tuple[Item, int]] = deque()
        self._memory_used = 0
        self._closed = False
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        _queues.add(self)

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Item]:
        """Yield items until the queue is closed and drained."""
        while True:
            try:
                yield self.get()
            except QueueClosedError:
                return

    @property
    def memory_used(self) -> int:
        """The bytes of the arrays and strings that are queued, plus `sys.getsizeof` of other components."""
        return self._memory_used

    def put(self, item: Item) -> None:
        """Wait for room, and add `item`. Raises `QueueClosedError` if the queue closes first."""
        self.put_many([item])

    def put_many(self, items: Iterable[Item]) -> None:
        """Add each item as `put` does, with one hand-off. If any item is of the wrong type, none is added."""
        measured = [(item, self._measure(item)) for item in items]
        with self._changed:
            for item, nbytes in measured:
                while not self._closed and self._is_full_for(nbytes):
                    self._changed.notify_all()
                    self._changed.wait(MAX_WAIT_SECONDS)
                if self._closed:
                    raise QueueClosedError("the queue is closed")
                self._items.append((item, nbytes))
                self._memory_used += nbytes
            self._changed.notify_all()

    def get(self) -> Item:
        """Wait for the next item. Once closed and drained, raises the producer's error or `QueueClosedError`."""
        return self.get_up_to(1)[0]

    def get_up_to(self, count: int, *, wait: bool = True) -> list[Item]:
        """Return up to `count` of the items that are there. It waits and raises as `get` does, unless `wait` is off."""
        with self._changed:
            while wait and not self._items:
                if self._error:
                    raise self._error
                if self._closed:
                    raise QueueClosedError("the queue is closed")
                self._changed.wait(MAX_WAIT_SECONDS)
            taken = [self._items.popleft() for _ in range(min(count, len(self._items)))]
            self._memory_used -= sum(size for _, size in taken)
            self._changed.notify_all()
        return [item for item, _ in taken]

    def close(self, error: BaseException | None = None) -> None:
        """Take no more items. Consumers get those that are queued, and then `error` if there is one."""
        with self._changed:
            if not self._closed:
                self._closed = True
                self._error = error
            self._changed.notify_all()

    def cancel(self) -> None:
        """Close, drop what is queued, and wake every producer and consumer that waits."""
        with self._changed:
            self._items.clear()
            self._memory_used = 0
            self.close()

    def _reset_after_fork(self) -> None:
        """Make the queue usable in a forked child, which has the items but none of the threads that moved them."""
        self._changed = threading.Condition()
        self._memory_used = sum(size for _, size in self._items)

    def _is_full_for(self, size: int) -> bool:
        is_over_a_limit = len(self._items) >= self._capacity or self._memory_used + size > self._max_bytes
        return is_over_a_limit and bool(self._items)

    def _measure(self, item: Item) -> int:
        if not isinstance(item, tuple) or len(item) != len(self._measures):
            raise UsageError(f"an item must be a tuple of {len(self._measures)} components")
        return sum([measure(value) for measure, value in zip(self._measures, item, strict=True)])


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


def _make_measure(dtype: Any, shape: ShapeRule, position: int) -> _Measure:
    """Return the measure for the component at `position`, which is declared as a Python class or an array's dtype."""
    is_python_class = isinstance(dtype, type) and dtype.__module__.partition(".")[0] not in ("numpy", "ml_dtypes")
    if not is_python_class:
        return _make_array_measure(dtype, shape, position)
    if shape is not None:
        raise UsageError(f"component {position} is no array, so it cannot have a shape")
    return _make_object_measure(dtype, position)


def _make_object_measure(expected: type, position: int) -> _Measure:
    def measure(value: Any) -> int:
        if not isinstance(value, expected):
            raise UsageError(f"component {position} must be {expected.__name__}, not {type(value).__name__}")
        if isinstance(value, str):
            return len(value.encode(errors="surrogatepass"))
        return len(value) if isinstance(value, bytes | bytearray) else sys.getsizeof(value)

    return measure


def _make_array_measure(dtype_like: Any, shape: ShapeRule, position: int) -> _Measure:
    import numpy as np

    try:
        dtype = array_dtype(dtype_like) if dtype_like in DTYPES else np.dtype(dtype_like)
    except TypeError as error:
        raise UsageError(f"component {position} has no valid dtype: {dtype_like!r}") from error
    if shape is not None and not all(size is None or (isinstance(size, int) and size >= 0) for size in shape):
        raise UsageError(f"component {position} has no valid shape: {shape!r}")

    def measure(value: Any) -> int:
        if not isinstance(value, np.ndarray | np.generic) or value.dtype != dtype:
            found = getattr(value, "dtype", type(value).__name__)
            raise UsageError(f"component {position} must be an array of {dtype}, not {found}")
        if shape is not None and not _has_shape(value.shape, shape):
            raise UsageError(f"component {position} must have shape {tuple(shape)}, not {value.shape}")
        return count_array_bytes(value)

    return measure


def count_array_bytes(values: Any) -> int:
    """Return the bytes of an array, with those of the strings that it points to."""
    string_bytes = sum(len(string) for string in values.flat) if values.dtype == object else 0
    return int(values.nbytes) + string_bytes


def _has_shape(shape: Sequence[int], rule: Sequence[int | None]) -> bool:
    if len(shape) != len(rule):
        return False
    return all(wanted is None or wanted == size for size, wanted in zip(shape, rule, strict=True))


def _reset_queues_in_child() -> None:
    for queue in _queues:
        queue._reset_after_fork()


call_in_forked_children(_reset_queues_in_child)
