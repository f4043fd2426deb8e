import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ckptool
from ckptool.storage.local import MAX_OPEN_FILES
from tests.support.cases import assert_same
from tests.support.files import save

OPEN = ckptool.open_function_for("safetensors")
VALUES = np.arange(6, dtype=np.float32)
WAIT = 20


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "a.safetensors", {"w": VALUES})


def open_descriptors():
    gc.collect()
    return len(os.listdir("/dev/fd"))


class Gate:
    """An open function that waits to be let through."""

    def __init__(self, failures=0):
        self.entered, self.released = threading.Event(), threading.Event()
        self.calls, self.failures = 0, failures

    def open(self, path):
        self.calls += 1
        self.entered.set()
        assert self.released.wait(WAIT)
        if self.calls <= self.failures:
            raise RuntimeError("no luck")
        return OPEN(path)


def test_the_same_files_give_the_same_object_however_they_are_named(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = ckptool.open(path)
    for name in ("a.safetensors", ".", "*.safetensors", f"../{tmp_path.name}//a.safetensors"):
        assert ckptool.open(name) is first
    assert ckptool.open(path, open_function=OPEN) is first
    assert ckptool.ReaderCache.shared().open(path) is first
    assert ckptool.ReaderCache().open(path) is not first


def test_racing_threads_share_one_open_while_other_keys_go_on(path, tmp_path):
    gate = Gate()
    with ThreadPoolExecutor(16) as pool:
        racers = [pool.submit(ckptool.open, path, gate.open) for _ in range(16)]
        assert gate.entered.wait(WAIT)
        assert list(ckptool.open(save(tmp_path / "b", {"v": VALUES}))) == ["v"]
        gate.released.set()
        assert len({id(racer.result(WAIT)) for racer in racers}) == 1
    assert gate.calls == 1


def test_a_failed_open_is_not_stored_and_wakes_the_waiters(path):
    gate = Gate(failures=1)
    with ThreadPoolExecutor(4) as pool:
        first = pool.submit(ckptool.open, path, gate.open)
        assert gate.entered.wait(WAIT)
        waiters = [pool.submit(ckptool.open, path, gate.open) for _ in range(3)]
        gate.released.set()
        assert isinstance(first.exception(WAIT), RuntimeError)
        assert len({id(waiter.result(WAIT)) for waiter in waiters}) == 1
    assert gate.calls == 2


def test_two_open_functions_are_two_entries_and_a_bound_method_is_one(path):
    one, other = Gate(), Gate()
    one.released.set()
    other.released.set()
    assert ckptool.open(path, one.open) is ckptool.open(path, one.open)
    assert ckptool.open(path, one.open) is not ckptool.open(path, other.open)


def test_closures_neither_grow_the_cache_nor_get_confused_once_collected(path):
    cache, made = ckptool.ReaderCache(max_open_readers=2), []

    def renaming(name):
        return lambda file: ckptool.Table("mine", {name: OPEN(file).entries["w"]})

    for number in range(200):
        function = renaming(str(number))
        made.append(weakref.ref(function))
        assert list(cache.open(path, function)) == [str(number)]
    del function
    gc.collect()
    assert len(cache) == 2
    assert sum(reference() is not None for reference in made) == 2


def test_eviction_never_breaks_or_replaces_a_reader_in_use(path, tmp_path):
    cache = ckptool.ReaderCache(max_open_readers=1)
    held = cache.open(path)
    cache.open(save(tmp_path / "b", {"v": VALUES}))
    assert_same(held["w"][...], VALUES)
    assert cache.open(path) is held


@pytest.mark.parametrize("change", ["rewrite", "replace", "extend"])
def test_changed_files_are_opened_afresh_and_the_old_reader_raises(path, change):
    old = ckptool.open(path)
    modified = os.stat(path).st_mtime_ns
    if change == "replace":
        os.replace(save(f"{path}.new", {"w": VALUES + 1}), path)
    else:
        save(path, {"w": VALUES + 1} | ({"more": VALUES} if change == "extend" else {}))
    os.utime(path, ns=(0, modified + (change == "rewrite") * 10**9))
    with pytest.raises(ckptool.ChangedError, match="changed"):
        old["w"][...]
    assert_same(ckptool.open(path)["w"][...], VALUES + 1)


def test_a_reader_of_a_deleted_file_raises(path):
    old = ckptool.open(path)
    os.unlink(path)
    with pytest.raises(ckptool.ChangedError, match="deleted"):
        old["w"][...]


def test_descriptors_are_bounded_and_go_with_their_reader(tmp_path):
    before, count = open_descriptors(), 3 * MAX_OPEN_FILES
    for number in range(count):
        save(tmp_path / f"m-{number + 1:05}-of-{count:05}.safetensors", {f"w{number}": VALUES + number})
    checkpoint = ckptool.ReaderCache().open(tmp_path)
    for number in range(count):
        assert_same(checkpoint[f"w{number}"][...], VALUES + number)
    assert open_descriptors() <= before + MAX_OPEN_FILES
    del checkpoint
    assert open_descriptors() <= before


def test_a_forked_child_does_not_wait_for_its_parents_open(path):
    gate = Gate()
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(ckptool.open, path, gate.open)
        assert gate.entered.wait(WAIT)
        if (child := os.fork()) == 0:
            threading.Timer(WAIT, os._exit, [2]).start()
            gate.released = threading.Event()
            gate.released.set()
            os._exit(0 if ckptool.open(path, gate.open)["w"][5] == 5 else 1)
        status = os.waitpid(child, 0)[1]
        gate.released.set()
        opening.result(WAIT)
    assert status == 0


def test_the_path_of_a_cached_checkpoint_stays_right_in_another_folder(tmp_path, monkeypatch):
    save(tmp_path / "run/m.safetensors", {"w": VALUES})
    monkeypatch.chdir(tmp_path / "run")
    checkpoint = ckptool.open("m.safetensors")
    assert checkpoint.path == "m.safetensors"
    monkeypatch.chdir(tmp_path)
    assert ckptool.open("run/m.safetensors") is checkpoint
    assert checkpoint.path == ckptool.info(checkpoint).path == "run/m.safetensors"
    assert [row.checkpoint for row in ckptool.scan(checkpoint)] == ["run/m.safetensors"]


def test_the_path_of_a_cached_checkpoint_stays_right_when_a_link_moves_on(tmp_path):
    for step in "12":
        save(tmp_path / step / "m.safetensors", {"w": VALUES})
    (tmp_path / "latest").symlink_to("1")
    checkpoint = ckptool.open(tmp_path / "latest/m.safetensors")
    (tmp_path / "latest").unlink()
    (tmp_path / "latest").symlink_to("2")
    assert ckptool.open(tmp_path / "1/m.safetensors") is checkpoint
    assert os.path.samefile(checkpoint.path, tmp_path / "1/m.safetensors")


def test_errors_can_be_printed_after_the_working_folder_is_deleted(path, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    checkpoint = ckptool.open("../a.safetensors")
    (tmp_path / "gone").rmdir()
    with pytest.raises(ckptool.NotFoundError) as caught:
        checkpoint["absent"]
    assert str(caught.value).startswith(f'{os.path.realpath(path)}: no tensor matches "absent"')
    assert_same(ckptool.open(path)["w"][:], VALUES)
    for job in (lambda: ckptool.open("../a.safetensors"), lambda: ckptool.export(path, "out.safetensors")):
        with pytest.raises(ckptool.NotFoundError, match="working folder that has been deleted"):
            job()
