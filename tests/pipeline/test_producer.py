"""A producer that runs beside its consumer, and the scan of many checkpoints that it feeds."""

import itertools
import threading

import numpy as np
import pytest

import ckptool
from ckptool.jobs.folds import SummaryFold
from ckptool.pipeline.typed_queue import produce_in_background
from ckptool.reader.targets import Target
from tests.support.files import save


def test_an_error_of_the_producer_comes_after_its_items():
    def produce():
        yield from (1, 2)
        raise ValueError("no third")

    with produce_in_background(produce(), int, capacity=1) as items:
        assert [next(items), next(items)] == [1, 2]
        with pytest.raises(ValueError, match="no third"):
            next(items)


def test_an_endless_producer_stays_bounded_and_ends_when_the_consumer_is_interrupted():
    produced, is_full, threads = [], threading.Event(), []

    def produce():
        threads.append(threading.current_thread())
        for number in itertools.count():
            produced.append(number)
            if number == 3:
                is_full.set()
            yield number

    def consume():
        with produce_in_background(produce(), int, capacity=2) as items:
            assert next(items) == 0
            assert is_full.wait(60)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        consume()
    threads[0].join(60)
    assert not threads[0].is_alive()
    assert produced == [0, 1, 2, 3]


@pytest.fixture
def steps(tmp_path):
    return [save(tmp_path / f"step-{step}.safetensors", {"w": np.full(4, step)}) for step in (1, 2)]


def wait_in_first_fold_until_second_is_open(monkeypatch, steps, then=lambda: None):
    is_open, open_source, transform = threading.Event(), Target.open_source, SummaryFold.transform
    pending = [then]

    def opening(target, store, source, *rest):
        checkpoint = open_source(target, store, source, *rest)
        if source.name == str(steps[1]):
            is_open.set()
        return checkpoint

    def waiting(self, records):
        assert is_open.wait(60)
        if pending:
            pending.pop()()
        return transform(self, records)

    monkeypatch.setattr(Target, "open_source", opening)
    monkeypatch.setattr(SummaryFold, "transform", waiting)


def test_a_scan_opens_the_next_checkpoint_while_it_reads_one(steps, monkeypatch):
    wait_in_first_fold_until_second_is_open(monkeypatch, steps)
    assert [row.max for row in ckptool.scan(steps)] == [1, 2]


def test_a_checkpoint_that_is_rewritten_while_it_is_queued_is_opened_again(steps, monkeypatch):
    wait_in_first_fold_until_second_is_open(monkeypatch, steps, lambda: save(steps[1], {"w": np.full(9, 7)}))
    assert [(row.max, row.count) for row in ckptool.scan(steps)] == [(1, 4), (7, 9)]
