"""What is particular to Flax's msgpack files."""

import pickle
import random
from datetime import UTC, datetime

import numpy as np
import pytest
from msgspec.msgpack import Ext, encode

import ckptool
from ckptool.formats.detection import Probe
from ckptool.formats.flax import FORMAT
from ckptool.storage.registry import open_file
from tests.support.cases import Case, assert_same, cut
from tests.support.jobs import command

ONES = np.ones(3, np.float32)


def array(values, shape=None, dtype=None):
    return Ext(1, encode([shape or values.shape, dtype or values.dtype.name, values.tobytes()]))


def write(path, tree):
    path.write_bytes(tree if isinstance(tree, bytes) else encode(tree))
    return str(path)


def test_numbers_and_strings_are_metadata():
    expected = {"step": 12, "name": "größe", "rate": 0.5, "half": 1.5, "root": 1 + 2j, "none": None}
    assert ckptool.info(Case("flax-dtypes").path).metadata == expected


def test_names_that_collide_are_numbered_with_a_note():
    assert '"a.b#2"' in ckptool.open(Case("flax-collisions").path).notes[0]


def test_a_lone_array_takes_its_files_stem(tmp_path):
    assert_same(ckptool.open(write(tmp_path / "mean.bin", array(ONES)))["mean"][...], ONES)


def test_a_cut_file_lists_what_it_can_and_says_what_is_expected(tmp_path):
    case = Case("flax-chunked").copy_to(tmp_path)
    cut(case.path, 150_000)
    done = command("ls", case.path, code=2)
    assert b"params.embed" in done.stdout
    assert b"it has 150000 bytes" in done.stderr
    checkpoint = ckptool.open(case.path)
    assert_same(checkpoint["params.bias"][...], case.arrays["params.bias"])
    assert_same(checkpoint["params.embed"][:500], case.arrays["params.embed"][:500])
    for name in ("params.embed", "params.scale"):
        with pytest.raises(ckptool.CorruptError, match="cut short"):
            checkpoint[name][...]


def test_a_size_that_does_not_fit_or_an_unknown_dtype_costs_only_its_tensor(tmp_path):
    tree = {"short": array(ONES, shape=[2**40]), "text": array(ONES, dtype="str32"), "good": array(ONES)}
    checkpoint = ckptool.open(write(tmp_path / "x", tree))
    with pytest.raises(ckptool.CorruptError, match="12 bytes"):
        checkpoint["short"][...]
    with pytest.raises(ckptool.UnsupportedError, match="str32"):
        checkpoint["text"][...]
    assert_same(checkpoint["good"][...], ONES)


@pytest.mark.parametrize(
    ("rest", "cause"),
    [(b"\x91" * 10_000, "deep"), (b"\xdd\xff\xff\xff\xff", "cut short"), (b"\x01\x02\x03", "2 bytes follow")],
)
def test_damage_after_an_array_leaves_it_readable(rest, cause, tmp_path):
    checkpoint = ckptool.open(write(tmp_path / "x", b"\x92" + encode(array(ONES)) + rest))
    assert cause in str(checkpoint.problems[0])
    assert_same(checkpoint["0"][...], ONES)


def test_bystanders_are_not_taken_for_flax(tmp_path):
    rng = random.Random(0)
    others = [pickle.dumps({"a": 1}), b"\x89PNG\r\n\x1a\n" + bytes(99), b"\x93NUMPY\x01\x00", "ܐ text".encode()]
    others += [encode({"vocabulary": ["a", "b"]}), b"\xdd\x7f\xff\xff\xff" + bytes(1_000_000)]
    others += [bytes([first]) + rng.randbytes(2000) for first in range(256)]
    for data in others:
        assert not FORMAT.sniff(Probe(open_file(write(tmp_path / "other", data))))


def test_a_file_named_as_msgpack_needs_no_array(tmp_path):
    assert ckptool.info(write(tmp_path / "x.msgpack", {"step": 3})).metadata == {"step": 3}


def test_every_cut_and_flip_gives_our_error_or_a_clean_read(tmp_path):
    chunks = {"__msgpack_chunked_array__": True, "shape": {"0": 6}, "chunks": {"0": array(ONES), "1": array(ONES)}}
    others = [Ext(2, encode([1.0, 2.0])), Ext(3, encode([[], "int8", b"\1"])), Ext(4, encode([1])), "text"]
    data = encode({"w": array(ONES), "big": chunks, "others": others})
    cuts = [data[:size] for size in range(len(data))]
    flips = [data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :] for at in range(len(data)) for bit in (1, 16, 128)]
    for number, damaged in enumerate(cuts + flips):
        try:
            checkpoint = ckptool.open(write(tmp_path / f"{number}.msgpack", damaged))
            assert checkpoint.problems or number >= len(cuts)
            ckptool.info(checkpoint)
            for tensor in checkpoint.values():
                tensor[...]
        except ckptool.CkptoolError:
            pass


def test_a_leaf_in_an_unknown_extension_is_listed_and_costs_no_other(tmp_path):
    tree = {"odd": Ext(9, b"abc"), "saved": datetime(2026, 1, 1, tzinfo=UTC), "w": array(ONES)}
    checkpoint = ckptool.open(write(tmp_path / "m.msgpack", tree))
    assert (set(checkpoint), checkpoint.problems) == ({"odd", "w"}, [])
    assert_same(checkpoint["w"][...], ONES)
    with pytest.raises(ckptool.UnsupportedError, match="extension 9"):
        checkpoint["odd"][...]


@pytest.mark.parametrize(
    "data",
    [
        encode({"w": {b"nd": True, b"type": "<f4", b"shape": [3], b"data": ONES.tobytes()}}),
        encode({"step": 1}) + encode({"step": 2}),
        encode({"w": Ext(1, b"another meaning")}),
        encode({(1, 2): 3}),
    ],
    ids=["msgpack-numpy", "stream", "extension", "tuple as a key"],
)
def test_the_msgpack_of_another_library_is_not_called_damaged(tmp_path, data):
    with pytest.raises(ckptool.UnsupportedError, match="msgpack that Flax did not write"):
        ckptool.open(write(tmp_path / "m.msgpack", data))


def test_a_file_that_is_cut_before_its_first_array_is_damaged(tmp_path):
    checkpoint = ckptool.open(write(tmp_path / "m.msgpack", encode({"params": {"w": array(ONES)}})[:9]))
    assert isinstance(checkpoint.problems[0], ckptool.CorruptError)
