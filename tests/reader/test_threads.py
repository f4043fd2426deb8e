"""64 threads at once on the reader cache and the typed queue."""

import gc
import os
import random
import signal
import sys
import threading
from concurrent.futures import Future

import numpy as np
import pytest

import ckptool
from ckptool.reader import checkpoint as checkpoint_module
from ckptool.storage import local
from tests.support.files import save

THREADS = 64
FILES = 12
WAIT = 60
OPEN = ckptool.open_function_for("safetensors")


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture
def paths(tmp_path, monkeypatch):
    """More than the pool has descriptors for. Each holds its own number."""
    monkeypatch.setattr(local, "MAX_OPEN_FILES", 3)
    local._pool.clear()
    return [save(tmp_path / f"{number}/m.safetensors", {"w": np.full(9, number)}) for number in range(FILES)]


def open_descriptors():
    gc.collect()
    return len(os.listdir("/dev/fd"))


def start_all(work, count=THREADS):
    """A future of `work(number)` for each thread. They are daemons, so that a deadlock fails only its test."""
    barrier, futures = threading.Barrier(count), [Future() for _ in range(count)]

    def run(number):
        try:
            barrier.wait(WAIT)
            futures[number].set_result(work(number))
        except BaseException as error:
            futures[number].set_exception(error)

    for number in range(count):
        threading.Thread(target=run, args=[number], daemon=True).start()
    return futures


def results(futures):
    return [future.result(WAIT) for future in futures]


def passes_in_a_fork(check):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(WAIT)
            check()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


class Flaky:
    """An open function of which every third call fails, once it has a descriptor."""

    def __init__(self):
        self.calls = []

    def open(self, path):
        table = OPEN(path)
        self.calls.append(path)
        if len(self.calls) % 3 == 0:
            raise ckptool.StorageError("no luck", path=path)
        return table


def use(cache, paths, open_function, rng):
    """Whether the open succeeded."""
    number = rng.randrange(FILES)
    try:
        checkpoint = cache.open(paths[number], open_function)
    except ckptool.StorageError as error:
        assert error.cause == "no luck"
        return False
    assert checkpoint["w"][...].tolist() == [number] * 9
    assert cache.open(paths[number], open_function) is checkpoint
    return True


def test_eviction_and_failing_opens_leak_nothing(paths):
    before, cache, flaky = open_descriptors(), ckptool.ReaderCache(max_open_readers=1), Flaky()

    def work(number):
        rng = random.Random(number)
        return [use(cache, paths, flaky.open, rng) for _ in range(12)]

    outcomes = [outcome for some in results(start_all(work)) for outcome in some]
    assert set(outcomes) == {True, False}
    assert len(cache) == 1
    assert open_descriptors() <= before + local.MAX_OPEN_FILES
    cache.clear()
    assert open_descriptors() <= before


@pytest.mark.parametrize("failures", [0, 5, THREADS])
def test_each_failed_open_costs_one_thread_and_the_rest_share_one(paths, failures):
    cache, calls = ckptool.ReaderCache(), []

    def open_function(path):
        calls.append(path)
        if len(calls) <= failures:
            raise ZeroDivisionError
        return OPEN(path)

    futures = start_all(lambda number: cache.open(paths[0], open_function))
    opened = [future.result() for future in futures if not future.exception(WAIT)]
    assert len(opened) == THREADS - failures
    assert len(set(opened)) == len(calls) - failures == min(1, len(opened))


def test_readers_of_a_file_that_keeps_being_replaced_see_one_version_each(paths):
    cache, stop = ckptool.ReaderCache(), threading.Event()
    before = open_descriptors()

    def work(number):
        if number == 0:
            try:
                for version in range(20):
                    os.replace(save(f"{paths[0]}.new", {f"v{version}": np.full(9, version)}), paths[0])
            finally:
                stop.set()
        while True:
            is_last = stop.is_set()
            try:
                [(name, tensor)] = cache.open(paths[0]).items()
                assert tensor[...].tolist() == [int(name[1:] or 0)] * 9
            except ckptool.ChangedError:
                assert not is_last
            if is_last:
                return name

    assert set(results(start_all(work))) == {"v19"}
    cache.clear()
    assert open_descriptors() <= before


def test_a_child_forked_among_busy_threads_can_use_the_cache(paths):
    cache, flaky, stop = ckptool.ReaderCache(max_open_readers=2), Flaky(), threading.Event()
    before, turns = open_descriptors(), threading.Semaphore(0)

    def work(number):
        rng = random.Random(number)
        while turns.acquire(timeout=WAIT) and not stop.is_set():
            use(cache, paths, flaky.open, rng)

    def in_child():
        rng = random.Random(0)
        assert sum(use(cache, paths, flaky.open, rng) for _ in range(2 * FILES)) >= FILES

    futures = start_all(work)
    try:
        for _ in range(8):
            turns.release(THREADS)
            use(cache, paths, flaky.open, random.Random(0))
            assert passes_in_a_fork(in_child)
    finally:
        stop.set()
        turns.release(THREADS)
    results(futures)
    cache.clear()
    assert open_descriptors() <= before


def test_a_child_forked_while_a_thread_lists_a_checkpoint_can_list_any(paths, monkeypatch):
    inside, leave, parent, order = threading.Event(), threading.Event(), os.getpid(), checkpoint_module.natural_order

    def slow_order(names):
        if os.getpid() == parent:
            inside.set()
            leave.wait(2 * WAIT)
        return order(names)

    def in_child():
        assert list(ckptool.open(paths[0])) == list(ckptool.open(paths[1])) == ["w"]

    monkeypatch.setattr(checkpoint_module, "natural_order", slow_order)
    futures = start_all(lambda number: list(ckptool.open(paths[0])), count=1)
    try:
        assert inside.wait(WAIT)
        assert passes_in_a_fork(in_child)
    finally:
        leave.set()
    assert results(futures) == [["w"]]


@pytest.mark.parametrize("bound", [{"capacity": 1}, {"max_bytes": 30}, {"capacity": 50}])
def test_every_item_passes_once_and_in_its_producers_order(bound):
    queue, count = ckptool.TypedQueue([int, int, bytes], **bound), 20

    def work(number):
        if number % 2:
            return list(queue)
        for first in range(0, count, 4):
            queue.put_many((number, at, bytes(at)) for at in range(first, first + 4))
        return []

    futures = start_all(work)
    results(futures[::2])
    queue.close()
    taken = results(futures[1::2])
    assert sorted(item for items in taken for item in items) == [
        (number, at, bytes(at)) for number in range(0, THREADS, 2) for at in range(count)
    ]
    assert all(sorted(items, key=lambda item: item[0]) == sorted(items) for items in taken)
    assert len(queue) == queue.memory_used == 0


@pytest.mark.parametrize("ending", ["cancel", "error"])
def test_an_ending_reaches_every_busy_thread(ending):
    queue, is_flowing = ckptool.TypedQueue([int], capacity=2), threading.Event()

    def work(number):
        while True:
            if number % 2:
                queue.get()
                is_flowing.set()
            else:
                queue.put((number,))

    futures = start_all(work)
    assert is_flowing.wait(WAIT)
    queue.cancel() if ending == "cancel" else queue.close(ZeroDivisionError())
    for_consumers = ckptool.QueueClosedError if ending == "cancel" else ZeroDivisionError
    assert [type(future.exception(WAIT)) for future in futures] == [ckptool.QueueClosedError, for_consumers] * 32
    assert len(queue) == queue.memory_used == 0


def test_a_child_forked_while_a_thread_is_inside_the_queue_can_use_it():
    queue, is_inside, is_forked = ckptool.TypedQueue([bytes]), threading.Event(), threading.Event()
    queue.put((b"before",))

    def work(number):
        if number:
            assert is_inside.wait(WAIT)
            return queue.put((b"",))
        with queue._changed:
            is_inside.set()
            return is_forked.wait(WAIT)

    def in_child():
        queue.put((b"after",))
        assert queue.memory_used == 11
        queue.close()
        assert list(queue) == [(b"before",), (b"after",)]

    futures = start_all(work)
    assert is_inside.wait(WAIT)
    try:
        assert passes_in_a_fork(in_child)
    finally:
        is_forked.set()
    results(futures)
    assert len(queue) == THREADS
