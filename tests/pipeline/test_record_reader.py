import json
import threading

import numpy as np
import pytest

import ckptool
from ckptool import RecordReader
from ckptool.errors import InternalError
from ckptool.pipeline.prefetch import BlockRead, TaskReader
from tests.support.cases import assert_same, flip_bit
from tests.support.files import save
from tests.support.tensorflow_files import save_v2

A = np.arange(40, dtype=np.float32).reshape(10, 4)
B = np.arange(3, dtype=np.int32)


@pytest.fixture
def units(tmp_path):
    checkpoint = ckptool.open(save_v2(tmp_path / "m", {"a": A, "b": B}))
    return [(checkpoint, "a", ...), (checkpoint, "b", np.s_[::-1])]


def reader_of(units, **options):
    queue = RecordReader.work_queue()
    queue.put_many(units)
    queue.close()
    return RecordReader(queue, **{"block_bytes": 64} | options)


@pytest.mark.parametrize("threads", [1, 3])
def test_records_are_keyed_blocks_in_order(units, threads):
    with reader_of(units, threads=threads) as reader:
        records = list(reader)
        assert (reader.records_produced, reader.work_units_completed, reader.read()) == (4, 2, None)
    assert [record.key for record in records] == ["0:0", "0:16", "0:32", "1:0"]
    assert_same(np.concatenate([record.value for record in records[:3]]), A)
    assert_same(records[3].value, B[::-1])


def test_a_batch_does_not_span_work_units(units):
    reader = reader_of(units)
    assert [len(reader.read_up_to(2)) for _ in range(4)] == [2, 1, 1, 0]


def test_it_does_not_wait_on_an_open_queue_while_it_has_records(units):
    queue = RecordReader.work_queue()
    reader = RecordReader(queue, threads=2, block_bytes=64)
    for unit, count in zip(units, (3, 1), strict=True):
        queue.put(unit)
        assert len(reader.read_up_to(9)) == count


@pytest.mark.parametrize("consumed", range(5))
def test_state_counts_what_was_consumed_and_restores_inside_a_work_unit(units, consumed):
    expected = list(reader_of(units))
    first = reader_of(units, threads=4)
    for _ in range(consumed):
        first.read()
    second = reader_of(units[first.work_units_completed :])
    second.restore_state(first.serialize_state())
    assert second.records_produced == consumed
    assert [(r.key, r.value.tolist()) for r in second] == [(r.key, r.value.tolist()) for r in expected[consumed:]]


@pytest.mark.parametrize(
    "change",
    [
        {"records_produced": -1},
        {"work_units_completed": -1},
        {"offset": -16},
        {"records_produced": 0},
        {"block": 0},
        {"work": None},
        {"block": "one"},
    ],
)
def test_bad_counts_are_refused_and_leave_the_reader_reset(units, change):
    reader = reader_of(units)
    reader.read()
    state = json.loads(reader.serialize_state())
    state["position"] |= change
    with pytest.raises(ckptool.StateError):
        reader.restore_state(json.dumps(state).encode())
    assert reader.serialize_state() == reader_of([]).serialize_state()


def test_a_state_is_refused_by_another_block_size_or_work_unit(units):
    first = reader_of(units)
    first.read()
    with pytest.raises(ckptool.StateError, match="block size"):
        reader_of(units, block_bytes=32).restore_state(first.serialize_state())
    other = reader_of([(units[0][0], "a", np.s_[1:])])
    other.restore_state(first.serialize_state())
    with pytest.raises(ckptool.StateError, match="does not continue"):
        other.read()


def test_reset_forgets_the_counts_and_the_work_in_hand(units):
    queue = RecordReader.work_queue()
    reader = RecordReader(queue, block_bytes=64)
    queue.put(units[0])
    reader.read()
    reader.reset()
    queue.put(units[1])
    assert (reader.records_produced, reader.read().key, reader.work_units_completed) == (0, "0:0", 1)


def test_a_failure_comes_after_the_records_before_it_and_can_be_skipped(tmp_path):
    prefix = save_v2(tmp_path / "m", {"a": A, "b": B})
    flip_bit(f"{prefix}.data-00000-of-00001", 0)
    checkpoint = ckptool.open(prefix)
    reader = reader_of([(checkpoint, name, ...) for name in ("a", "absent", "b")])
    assert len(reader.read_up_to(9)) == 2
    for error in (ckptool.CorruptError, ckptool.NotFoundError):
        for _ in range(2):
            with pytest.raises(error):
                reader.read()
        reader.skip()
    assert reader.read().key == "2:0"


def test_a_producers_error_reaches_the_reader(units):
    queue = RecordReader.work_queue()
    queue.put(units[1])
    queue.close(ZeroDivisionError())
    reader = RecordReader(queue)
    assert reader.read().name == "b"
    with pytest.raises(ZeroDivisionError):
        reader.read()


@pytest.mark.parametrize(
    "spoil", [lambda read: BlockRead(0), lambda read: BlockRead(0, read.unit, read.record, ValueError())]
)
def test_a_read_with_nothing_or_with_too_much_is_an_internal_error(units, monkeypatch, spoil):
    monkeypatch.setattr(TaskReader, "read", lambda self, task: list(map(spoil, task)))
    with pytest.raises(InternalError):
        reader_of(units).read()


def test_storage_order_follows_the_pieces(tmp_path):
    columns = [(slice(0, 10), slice(2, 4)), (slice(0, 10), slice(0, 2))]
    checkpoint = ckptool.open(save_v2(tmp_path / "m", {"a": A}, {"a": columns}))
    records = list(reader_of([(checkpoint, "a", ...)], order="storage", block_bytes=80))
    assert [record.region for record in records] == [(range(10), range(2, 4)), (range(10), range(2))]


def test_many_small_tensors_share_a_task_and_cross_no_thread(tmp_path):
    checkpoint = ckptool.open(save(tmp_path / "m", {str(number): B for number in range(2000)}))
    calls = []

    def transform(records):
        calls.append(threading.current_thread())
        return [record.value.sum() for record in records]

    reader = reader_of(
        [(checkpoint, name, ...) for name in checkpoint], threads=4, block_bytes=2**20, transform=transform
    )
    assert [record.value for record in reader] == [3] * 2000
    assert calls == [threading.current_thread()] * 2


@pytest.mark.parametrize("job", [ckptool.scan, ckptool.verify, lambda checkpoint: ckptool.diff(checkpoint, checkpoint)])
def test_small_neighbours_share_large_reads(tmp_path, reads, job):
    """There are two reads for the bundles, and one for the tensors that fill no bundle."""
    checkpoint = ckptool.open(save_v2(tmp_path / "m", {f"w{number:04}": A for number in range(2000)}))
    reads.clear()
    if job is ckptool.verify:  # It opens the checkpoint anew.
        ckptool.ReaderCache().open_source(checkpoint.source)
    opening = reads.copy()
    reads.clear()
    assert not any(row.error for row in job(checkpoint))
    assert (len(reads) - len(opening), sum(reads) - sum(opening)) == (3, 2000 * A.nbytes)


def test_the_small_end_of_a_large_tensor_does_not_bring_the_rest_again(tmp_path, reads):
    arrays = {"a": np.ones(1025, np.float32), "b": B, "c": B}
    checkpoint = ckptool.open(save(tmp_path / "m", arrays))
    reads.clear()
    ckptool.scan(checkpoint, run=ckptool.Run(block_bytes=4096))
    assert sum(reads) == sum(values.nbytes for values in arrays.values())


@pytest.mark.parametrize("order", ["c", "storage"])
def test_small_pieces_share_large_reads(tmp_path, reads, order):
    values = np.arange(4000, dtype=np.int32).reshape(500, 8)
    rows = [(slice(row, row + 1), slice(0, 8)) for row in range(500)]
    checkpoint = ckptool.open(save_v2(tmp_path / "m", {"w": values}, {"w": rows}))
    reads.clear()
    records = list(reader_of([(checkpoint, "w", ...)], order=order, block_bytes=8000))
    assert_same(np.concatenate([record.value for record in records]), values)
    assert (len(reads) <= 4, sum(reads)) == (True, values.nbytes)
