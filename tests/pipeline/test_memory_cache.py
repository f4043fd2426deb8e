from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ckptool
from ckptool import MemoryCache, RecordReader, UsageError
from tests.support.files import save

VALUES = np.arange(64, dtype=np.float32)


@pytest.fixture
def source(tmp_path):
    checkpoint = ckptool.open(save(tmp_path / "m", {"w": VALUES}))

    def records():
        records.passes += 1
        queue = RecordReader.work_queue()
        queue.put((checkpoint, "w", ...))
        queue.close()
        return RecordReader(queue, block_bytes=64)

    records.passes = 0
    return records


def joined(records):
    return np.concatenate([record.value for record in records]).tolist()


def test_contents_are_served_only_once_complete_and_until_reset(source):
    cache = MemoryCache()
    for record in source():
        cache.append(record)
    assert (cache.is_completed, len(cache)) == (False, 0)
    for serve in (lambda: cache[0], lambda: iter(cache)):
        with pytest.raises(UsageError, match="not completed"):
            serve()
    cache.complete()
    assert (cache.is_completed, len(cache), cache[-1].key) == (True, 4, "0:48")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(joined, [cache] * 8)) == [VALUES.tolist()] * 8
    with pytest.raises(ValueError, match="read-only"):
        cache[0].value[0] = 1
    with pytest.raises(UsageError, match="is completed"):
        cache.append(cache[0])
    cache.reset()
    assert (cache.is_completed, len(cache)) == (False, 0)


def test_it_has_one_writer(source):
    cache, (first, second, *_) = MemoryCache(), source()
    cache.append(first)
    with ThreadPoolExecutor(1) as pool:
        assert "another writer" in str(pool.submit(cache.append, second).exception())


@pytest.mark.parametrize(("budget", "passes"), [(256, 1), (255, 3)])
def test_over_its_budget_readers_go_back_to_the_source(source, budget, passes):
    cache = MemoryCache(budget)
    assert [joined(cache.replay(source)) for _ in range(3)] == [VALUES.tolist()] * 3
    assert source.passes == passes


def test_a_pass_that_is_given_up_is_not_taken_for_the_whole(source):
    cache = MemoryCache()
    abandoned = cache.replay(source)
    next(abandoned)
    assert joined(cache.replay(source)) == VALUES.tolist()
    abandoned.close()
    assert not cache.is_completed
    assert joined(cache.replay(source)) == joined(cache) == VALUES.tolist()


@pytest.mark.parametrize(("block_bytes", "passes"), [(8192, 1), (256, 2)])
def test_a_histogram_reads_again_only_what_the_cache_cannot_hold(tmp_path, reads, block_bytes, passes):
    values = np.random.default_rng(0).standard_normal(5000)
    checkpoint = ckptool.open(save(tmp_path / "m", {"w": values}))
    reads.clear()
    [row] = ckptool.scan(checkpoint, histogram=True, run=ckptool.Run(block_bytes=block_bytes))
    assert sum(reads) == passes * values.nbytes
    counts, edges = np.histogram(values, 20)
    assert (row.histogram.counts, row.histogram.edges) == (counts.tolist(), edges.tolist())
