"""The cache that evicts by bytes, the read window and the merging of ranges."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptool.storage.caching import BufferedSource, ByteCache
from ckptool.storage.sources import MemorySource
from ckptool.storage.store import MergedRange, merge_ranges

DATA = bytes(range(251)) * 4


class CountedSource(MemorySource):
    def __init__(self):
        super().__init__("data", DATA)
        self.reads = []

    def _fill(self, offset, buffer):
        self.reads.append((offset, len(buffer)))
        super()._fill(offset, buffer)


def make_cache(keys):
    cache = ByteCache(10 * len(keys))
    for key in keys:
        cache.put(key, key.upper(), 10)
    return cache


def list_kept(cache):
    return "".join(cache.get(key) or "" for key in "abcd")


def test_the_value_used_longest_ago_goes_first():
    cache = make_cache("abc")
    cache.get("a")
    cache.put("d", "D", 10)
    assert list_kept(cache) == "ACD"


def test_a_value_over_the_budget_stays_alone():
    cache = make_cache("abc")
    assert cache.get_or_make("d", 1000, lambda: "D") == "D"
    assert cache.get_or_make("d", 1000, pytest.fail) == "D"
    assert list_kept(cache) == "D"


def test_room_is_made_before_the_value_and_a_failure_is_not_kept():
    cache = make_cache("abc")
    with pytest.raises(ZeroDivisionError):
        cache.get_or_make("d", 20, lambda: 1 / 0)
    assert list_kept(cache) == "C"


@pytest.mark.parametrize(("max_bytes", "kept"), [(0, "AB"), (30, "ABD"), (40, "ABCD")])
def test_shrinking_spares_what_is_needed(max_bytes, kept):
    cache = make_cache("abcd")
    cache.shrink(max_bytes, needed="abx")
    assert list_kept(cache) == kept


def test_windows_double_while_reads_go_straight_on():
    source = CountedSource()
    buffered = BufferedSource(source, ByteCache(1000), min_window_bytes=16, max_window_bytes=64)
    assert b"".join(buffered.read(offset, 4) for offset in range(0, 160, 4)) == DATA[:160]
    assert source.reads == [(0, 16), (16, 32), (48, 64), (112, 64)]


def test_a_footer_that_is_read_backwards_takes_one_read():
    source = CountedSource()
    buffered = BufferedSource(source, ByteCache(1000), min_window_bytes=16)
    assert [buffered.read(len(DATA) - back, 4) for back in (4, 12)] == [DATA[-4:], DATA[-12:-8]]
    assert len(source.reads) == 1


@given(st.integers(1, 200), st.lists(st.tuples(st.integers(0, len(DATA)), st.integers(0, 100))))
def test_any_reads_give_the_bytes_of_their_own_source_whatever_is_evicted(max_bytes, reads):
    cache = ByteCache(max_bytes)
    pairs = [(BufferedSource(MemorySource("data", data), cache, 16, 64), data) for data in (DATA, DATA[::-1])]
    for offset, size in reads:
        for buffered, data in pairs:
            assert buffered.read_available(offset, size) == data[offset : offset + size]


def test_ranges_are_merged_over_small_gaps_and_up_to_a_size():
    ranges = [(40, 50), (0, 20), (5, 10), (24, 30)]
    assert merge_ranges(ranges, 4) == [MergedRange(0, 30, [1, 2, 3]), MergedRange(40, 50, [0])]
    assert merge_ranges(ranges, 10, 26) == [MergedRange(0, 20, [1, 2]), MergedRange(24, 50, [3, 0])]
