"""A seeded sample of the runs in `tests/torture`, and the damage that needs care of its own."""

import gc
import random
import signal
import struct
import threading
import weakref
from pathlib import Path

import h5py
import numpy as np
import pytest

import ckptool
from ckptool.formats.hdf5.container import CheckedStream
from tests.support import tensorflow_files
from tests.support.cases import Case, assert_same, cut
from tests.support.servers import FileServer
from tests.torture import damage, fuzz
from tests.torture.damage import Harm, Target
from tests.torture.damage_trials import attempt, run_trials


def harm_at(fixture, file, marker, distance, bit):
    return Harm(file, (Case(fixture).folder / file).read_bytes().rindex(marker) + distance, bit)


@pytest.mark.parametrize("target", damage.TARGETS, ids=lambda target: target.fixture)
def test_a_sample_of_cuts_and_flips_gives_our_own_errors_or_right_values(tmp_path, target):
    trials = damage.Trials(target, random.Random(0).sample(damage.plan_harms(target, 0), 30), tmp_path)
    trials.prepare()
    assert {trials.run(number) for number in range(30)} <= {"reported", "same", "changed"}


@pytest.mark.parametrize("job", [ckptool.scan, ckptool.verify, lambda path: ckptool.export(path, f"{path}.out")])
@pytest.mark.parametrize("fixture", ["tf2-sharded", "safetensors-sharded"])
def test_a_job_that_met_damage_leaves_nothing_in_memory(tmp_path, fixture, job):
    case = Case(fixture).copy_to(tmp_path)
    cut(max(case.folder.iterdir(), key=lambda path: path.stat().st_size), -100)
    attempt(job, case.path)
    checkpoint = weakref.ref(ckptool.open(case.path))
    assert checkpoint().problems
    ckptool.ReaderCache.shared().clear()
    for thread in threading.enumerate():
        if thread.name.startswith("ckptool-feed"):
            thread.join()
    gc.collect()
    assert checkpoint() is None


@pytest.mark.parametrize("name", fuzz.PARSERS)
def test_a_sample_of_fuzzed_inputs_is_read_or_refused(tmp_path, name):
    trials = fuzz.Trials(name, tmp_path)
    trials.prepare()
    assert {"read"} < {trials.run(number) for number in range(200)}


class Faulty:
    def prepare(self):
        pass

    def run(self, number):
        if number == 1:
            signal.raise_signal(signal.SIGPROF)
        return "read" if number != 2 else bytearray(2**40)


def test_the_long_runs_notice_a_hang_and_a_huge_allocation():
    tally = run_trials(Faulty(), range(4), fuzz.MAX_MEMORY_BYTES)
    assert [(number, finding.split()[0]) for number, finding in tally.findings] == [(1, "hang"), (2, "MemoryError")]
    assert tally.outcomes["read"] == 2


@pytest.mark.parametrize(
    ("fixture", "file", "marker", "distance", "bit"),
    [
        ("npz-tiny", "weights.npz", b"step.npy", 0, 0),  # another name
        ("npz-tiny", "weights.npz", b"step.npy", 7, 0),  # no array's name
        ("torch-big-endian", "model.pt", b"byteorder", 0, 0),
        ("tf1-dtypes", "model.ckpt", b"\n\5empty\x12\6", 3, 0),  # the name of a tensor without values
    ],
)
def test_a_damaged_name_does_not_pass(tmp_path, fixture, file, marker, distance, bit):
    trials = damage.Trials(Target(fixture, sealed="*"), [harm_at(fixture, file, marker, distance, bit)], tmp_path)
    trials.prepare()
    assert trials.run(0) == "reported"


def test_a_zip_entry_that_takes_the_name_of_another_does_not_hide(tmp_path):
    np.savez(path := tmp_path / "m.npz", c=1, b=2)
    path.write_bytes(Harm("", path.read_bytes().rindex(b"c.npy"), 0).apply(path.read_bytes()))
    with pytest.raises(ckptool.CorruptError, match="not where the directory says"):
        ckptool.open(path)


@pytest.mark.parametrize("length_offset", [30, 32], ids=["extra", "comment"])
def test_a_zip_entry_does_not_swallow_those_after_it(tmp_path, length_offset):
    np.savez(path := tmp_path / "m.npz", a=1, b=2)
    data = bytearray(path.read_bytes())
    struct.pack_into("<H", data, data.index(b"PK\1\2") + length_offset, 256)
    path.write_bytes(data)
    assert list(ckptool.open(path)) == ["a", "b"]
    assert "its zip directory is damaged" in str(ckptool.open(path).problems[0])


def test_a_damaged_dtype_in_a_v1_listing_does_not_narrow_the_values(tmp_path):
    path = Path(tensorflow_files.save_v1(tmp_path / "m.ckpt", {"w": np.array([1000], np.int16)}))
    path.write_bytes(path.read_bytes().replace(b"\x18\x05", b"\x18\x04", 1))
    assert ckptool.open(path)["w"].dtype == "uint8"
    with pytest.raises(ckptool.CorruptError, match="listing"):
        ckptool.open(path)["w"][...]


def test_damage_that_would_stop_the_hdf5_library_is_reported():
    """In a child process, since a failure here is a crash or a hang."""
    tiny, links = ("hdf5-tiny", "weights.h5"), ("hdf5-tiny-links", "weights.h5")
    harms = [
        harm_at(*tiny, b"GCOL", 24, 6),  # an object's size, after which comes what reads as empty free space
        harm_at(*tiny, b"backend", 43, 7),  # the length of an attribute's string
        harm_at(*tiny, struct.pack("<IQ", 5, 2048), 3, 7),  # that of a dataset's
        harm_at(*tiny, b"backend", 9, 1),  # its type, to neither string nor sequence
    ]
    tally = damage.run_harms(Target(*tiny), harms)
    tally += damage.run_harms(Target(*links), [harm_at(*links, b"GCOL", 40, 5)])  # the number of mappings
    fill = bytes.fromhex("0500080001000000020302010000000008001000000000000403")  # and then a virtual layout
    places = [(0, 0), (4, 1), (8, 4), (12, 0)]  # its type, flags, version and size
    tally += damage.run_harms(Target(*links), [harm_at(*links, fill, *place) for place in places])
    assert (tally.findings, tally.outcomes) == ([], {"reported": 8, "same": 1})


@pytest.mark.parametrize("chunks", [None, (2,)])
def test_an_hdf5_string_is_not_allocated_on_the_word_of_its_length(tmp_path, chunks):
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        file.create_dataset("text", (5,), h5py.string_dtype(), chunks=chunks)[2] = "x" * 77
    assert ckptool.open(path)["text"][1:].tolist() == [b"", b"x" * 77, b"", b""]
    data = path.read_bytes()
    path.write_bytes(Harm("", data.index(struct.pack("<IQ", 77, data.index(b"GCOL"))) + 3, 0).apply(data))
    with pytest.raises(ckptool.CorruptError, match=f"a string of {2**24 + 77} bytes"):
        ckptool.open(path)["text"][1:]


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_sound_headers_of_every_kind_pass_the_checks(tmp_path, libver):
    """With a user block, continuation blocks, dense attributes and mappings of many lengths."""
    values, notes = np.arange(6), {f"note{number}": "x" * 700 * number for number in range(12)}
    with h5py.File(tmp_path / "m.h5", "w", libver=libver, userblock_size=1024, track_order=libver == "latest") as file:
        for length in range(1, 14):
            layout = h5py.VirtualLayout(values.shape, values.dtype)
            layout[:] = h5py.VirtualSource(file.create_dataset("s" * length, data=values))
            virtual = file.create_virtual_dataset("v" * length, layout, fillvalue=length % 2 or None)
            virtual.attrs.update(list(notes.items())[:length])
        file.attrs.update(notes | {"names": ["a", "bc"], "none": h5py.Empty(h5py.string_dtype())})
    checkpoint = ckptool.open(tmp_path / "m.h5")
    assert checkpoint.metadata.items() >= notes.items() and checkpoint.metadata["names"] == ["a", "bc"]
    assert len(checkpoint) == 26
    for tensor in checkpoint.values():
        assert_same(tensor[...], values)


def test_a_virtual_dataset_without_an_end_is_refused(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        source = h5py.VirtualSource(file.create_dataset("rows", data=np.arange(4), maxshape=(None,)))
    layout = h5py.VirtualLayout((4,), int, maxshape=(None,))
    layout[: h5py.h5s.UNLIMITED] = source[: h5py.h5s.UNLIMITED]
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.create_virtual_dataset("w", layout)
    with pytest.raises(ckptool.UnsupportedError, match="grows with its sources"):
        ckptool.open(tmp_path / "m.h5")["w"]


def test_no_garbage_is_collected_while_h5py_waits_for_a_server(monkeypatch):
    """It would be on the thread that makes the request, which would then wait for h5py's lock."""
    case, collecting, read = Case("hdf5-tiny"), [], CheckedStream.readinto
    monkeypatch.setattr(CheckedStream, "readinto", lambda *args: collecting.append(gc.isenabled()) or read(*args))
    with FileServer(case.folder) as server:
        assert_same(ckptool.open(f"{server.url}/weights.h5")["gzip"][...], case.arrays["gzip"])
    assert collecting and not any(collecting) and gc.isenabled()
