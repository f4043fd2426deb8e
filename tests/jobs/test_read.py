import os

import numpy as np
import pytest

import ckptool
from tests.support.cases import Case, assert_same, flip_bit
from tests.support.files import save
from tests.support.jobs import json_lines, read_bytes
from tests.support.tensorflow_files import save_v2

MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)


def names_read(path, *arguments, **options):
    return [row["name"] for row in json_lines(read_bytes(path, *arguments, format="json", **options))]


def test_selectors_are_names_then_indexed_names_then_globs(tmp_path):
    names = ["w", "w[0]", "w*", "l.10/b", "l.2/b", "l.2/k[x]"]
    path = save(tmp_path / "m", {name: MATRIX + number for number, name in enumerate(names)})
    assert read_bytes(path, ["w[0]", "w[1]", "w[0][1]", "w*"]) == b"".join(
        part.tobytes() for part in (MATRIX + 1, MATRIX[1], MATRIX[1] + 1, MATRIX + 2)
    )
    assert names_read(path, ["w", "l*b[0]", "?", "*[x]"]) == ["w", "l.2/b", "l.10/b", "w", "l.2/k[x]"]
    assert names_read(path, "*", exclude=["w*", "*.10/?"]) == ["l.2/b", "l.2/k[x]"]
    for selector, error, words in [
        ("l.2/c", ckptool.NotFoundError, 'Closest: "l.2/b"'),
        ("x*", ckptool.NotFoundError, "no tensor matches"),
        ("w[1;2]", ckptool.SelectionError, "not a basic index"),
        ("w[3]", ckptool.SelectionError, "out of range"),
    ]:
        with pytest.raises(error, match=words):
            read_bytes(path, selector)


def test_a_glob_that_may_have_matched_lost_tensors_is_refused(tmp_path):
    indexed, bare = Case("safetensors-sharded").copy_to(tmp_path), Case("tf1-sharded").copy_to(tmp_path)
    (indexed.folder / "model-00001-of-00003.safetensors").unlink()
    (bare.folder / "model.ckpt-00001-of-00003").unlink()
    assert len(names_read(indexed.path, "layers.*")) == len(names_read(indexed.path, "*", exclude="embed")) == 4
    assert names_read(bare.path, "only0") == ["only0"]
    for path, glob in ((indexed.path, "*"), (bare.path, "only*")):
        with pytest.raises(ckptool.MissingError, match="00001-of-00003"):
            read_bytes(path, glob)


def test_casting_leaves_integers_alone(tmp_path):
    floats, integers = np.array([1, 1e4, np.inf], np.float32), np.array([100_000])
    output = read_bytes(save(tmp_path / "m", {"f": floats, "i": integers}), "*", dtype="float16")
    assert output == np.array([1, 1e4, np.inf], np.float16).tobytes() + integers.tobytes()
    with pytest.raises(ckptool.UsageError, match="cannot cast"):
        read_bytes(tmp_path / "m", "f", dtype="int8")


def test_an_output_never_replaces_an_input_or_the_state(tmp_path):
    prefix = save_v2(tmp_path / "m", {"w": MATRIX})
    os.symlink(f"{prefix}.index", tmp_path / "soft")
    os.link(f"{prefix}.index", tmp_path / "hard")
    for name in ("m.data-00000-of-00001", "soft", "hard", "state"):
        with pytest.raises(ckptool.UsageError, match="the output is"):
            ckptool.read(prefix, "w", tmp_path / name, format="raw", run=ckptool.Run(tmp_path / "state"))
    assert_same(ckptool.open(prefix)["w"][...], MATRIX)


def test_a_failed_file_never_gets_its_name(tmp_path):
    prefix = save_v2(tmp_path / "m", {"w": MATRIX})
    flip_bit(f"{prefix}.data-00000-of-00001", 0)
    (tmp_path / "w.raw").write_bytes(b"earlier")
    with pytest.raises(ckptool.CorruptError):
        ckptool.read(prefix, "w", tmp_path / "w.raw", force=True, run=ckptool.Run(block_bytes=16))
    assert [path.read_bytes() for path in tmp_path.glob("w*")] == [b"earlier"]


def test_a_named_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    descriptor = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    ckptool.read(save(tmp_path / "m", {"w": MATRIX}), "w", tmp_path / "pipe", format="raw")
    assert os.read(descriptor, 100) == MATRIX.tobytes()
    os.close(descriptor)
