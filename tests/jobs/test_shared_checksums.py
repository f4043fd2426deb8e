"""A checksum that covers many tensors is seen by every job that reads them all, and no verdict outlives its run."""

import os
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file

import ckptool
from tests.support.cases import Case
from tests.support.jobs import in_steps, read_bytes
from tests.support.keras_files import WEIGHTS, flip_silently, save_keras
from tests.support.terminal import on_terminal, unwrap

MISMATCH = "does not match its stored checksum"


@pytest.fixture
def keras(tmp_path):
    return save_keras(tmp_path / "m.keras")


@pytest.fixture
def damaged(keras):
    flip_silently(keras, WEIGHTS["c"].tobytes())
    return keras


@pytest.mark.parametrize("is_open", [False, True])
def test_a_second_verify_sees_new_damage(keras, is_open):
    target = ckptool.open(keras) if is_open else keras
    assert {row.status for row in ckptool.verify(target)} == {"ok"}
    read_bytes(target, "a", verify=True)
    flip_silently(keras, WEIGHTS["c"].tobytes())
    assert [row.status for row in ckptool.verify(target)] == ["unchecked"] * 5 + ["corrupt"]
    with pytest.raises(ckptool.CorruptError, match=MISMATCH):
        read_bytes(target, "a", verify=True)


@pytest.mark.parametrize(
    "name", ["tf1-sharded", "tf1-dtypes", "tf2-sharded", "hdf5-tiny-checksummed", "npz-deflated", "torch-views"]
)
def test_a_verify_after_silent_damage_is_that_of_a_new_process(tmp_path, name):
    case = Case(name).copy_to(tmp_path)
    held = ckptool.open(case.path)
    assert not ckptool.verify(held).errors
    ckptool.scan(held, verify=True)
    findings = 0
    for path in held.files:
        with open(path, "rb") as file:
            content = file.read()
        for part in range(1, 6):
            before = os.stat(path)
            changed = bytearray(content)
            changed[len(content) * part // 6] ^= 1
            for data in (changed, content):
                with open(path, "r+b") as file:
                    file.write(data)
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
                is_damaged = bool(ckptool.verify(held).errors)
                if data is content:
                    assert not is_damaged
                else:
                    copy = case.copy_to(tmp_path / f"copy-{os.path.basename(path)}-{part}")
                    assert is_damaged == bool(ckptool.verify(copy.path).errors)
                    findings += is_damaged
    assert findings


def test_a_slice_that_is_verified_twice_is_checked_twice(tmp_path):
    np.savez(tmp_path / "a.npz", **WEIGHTS)
    tensor = ckptool.open(tmp_path / "a.npz")["c"]
    assert tensor.read(0, verify=True) == WEIGHTS["c"][0]
    flip_silently(tmp_path / "a.npz", WEIGHTS["c"].tobytes())
    with pytest.raises(ckptool.CorruptError, match=MISMATCH):
        tensor.read(0, verify=True)


def test_the_varints_of_a_v1_file_are_checked_at_every_read(tmp_path):
    case = Case("tf1-dtypes").copy_to(tmp_path)
    checkpoint = ckptool.open(case.path)
    tensor = max((t for t in checkpoint.values() if t.dtype == "int64"), key=lambda tensor: tensor.size)
    read_bytes(checkpoint, tensor.name)
    varints = tensor.entry.pieces[0].values.data
    flip_silently(checkpoint.files[0], varints.read(0, varints.size))
    with pytest.raises(ckptool.CorruptError, match=MISMATCH):
        read_bytes(checkpoint, tensor.name)


def test_every_job_that_reads_the_whole_file_sees_the_damage(damaged, tmp_path):
    sound = save_keras(tmp_path / "sound.keras")
    for report in (ckptool.scan(damaged), ckptool.diff(damaged, sound), ckptool.diff(sound, damaged)):
        [error] = report.errors
        assert (type(error), error.path, report[-1].name) == (ckptool.CorruptError, os.path.realpath(damaged), None)
    with pytest.raises(ckptool.CorruptError, match=MISMATCH):
        ckptool.read(damaged, "*", tmp_path / "out.raw")
    for options in ({}, {"max_shard_size": 200_000}, {"select": ["b", "c"]}):
        with pytest.raises(ckptool.CorruptError, match=MISMATCH):
            ckptool.export(damaged, tmp_path / "out", **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.keras", "sound.keras"]


def test_a_preview_and_a_picture_see_the_damage(tmp_path):
    values = np.arange(64, dtype=np.float32)
    flip_silently(path := save_keras(tmp_path / "m.keras", {"w": values}), values.tobytes())
    assert MISMATCH in unwrap(on_terminal("read", path, "*", code=2))
    assert MISMATCH in unwrap(on_terminal("read", path, "w[0]", "--verify", code=2))
    with pytest.raises(ckptool.CorruptError, match=MISMATCH):
        ckptool.show(path, "w")


def test_a_small_part_is_read_alone_but_its_export_is_checked(damaged, tmp_path, reads, as_if_large):
    assert read_bytes(damaged, "a") == WEIGHTS["a"].tobytes()
    assert sum(reads) < 2 * WEIGHTS["a"].nbytes
    for select in ("a", "a[0]"):
        with pytest.raises(ckptool.CorruptError, match=MISMATCH):
            ckptool.export(damaged, tmp_path / "out", select)


def test_damage_that_no_tensor_depends_on_does_not_stop_an_export(keras, tmp_path):
    flip_silently(keras, b"sequential")
    assert ckptool.verify(keras)[-1].status == "corrupt"
    ckptool.export(keras, tmp_path / "out")
    assert np.array_equal(load_file(tmp_path / "out")["e"], WEIGHTS["e"])


@pytest.mark.parametrize("job", [ckptool.scan, ckptool.verify, lambda path: ckptool.export(path, f"{path}.out")])
def test_the_values_are_read_once(tmp_path, reads, job):
    keras = save_keras(tmp_path / "large.keras", {name: np.tile(values, 10) for name, values in WEIGHTS.items()})
    job(keras)
    assert keras.stat().st_size <= sum(reads) < 1.05 * keras.stat().st_size


@pytest.mark.parametrize("block_bytes", [32_768, 8192])  # The CRCs of the smaller blocks are not collected.
@pytest.mark.parametrize("is_damaged", [False, True])
def test_the_check_resumes(keras, tmp_path, block_bytes, is_damaged):
    if is_damaged:
        flip_silently(keras, WEIGHTS["a"].tobytes())
    options = {"max_bytes": 100_000, "block_bytes": block_bytes, "threads": 2}
    report, runs = in_steps(lambda run: ckptool.verify(keras, run=run), tmp_path / "state", **options)
    assert [row.status for row in report] == (["unchecked"] * 5 + ["corrupt"] if is_damaged else ["ok"] * 5)
    assert runs >= 15 if block_bytes == 8192 else 6 <= runs <= 9


def test_a_storage_that_is_only_viewed_in_parts_is_checked_by_an_export(tmp_path):
    values = np.arange(8192, dtype=np.float32)

    def view(name, offset):
        storage = b"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nI8192\ntQ"
        return b"V%s\nctorch._utils\n_rebuild_tensor_v2\n(%sI%d\n(I4096\nt(I1\ntI00\n}tR" % (name, storage, offset)

    with zipfile.ZipFile(path := tmp_path / "flat.pt", "w") as archive:
        archive.writestr("flat/data.pkl", b"\x80\x02}(" + view(b"a", 0) + view(b"b", 4096) + b"u.")
        archive.writestr("flat/data/0", values.tobytes())
    ckptool.export(path, tmp_path / "out")
    assert np.array_equal(load_file(tmp_path / "out")["b"], values[4096:])
    flip_silently(path, values.tobytes())
    with pytest.raises(ckptool.CorruptError, match=MISMATCH):
        ckptool.export(path, tmp_path / "out", force=True)
    assert MISMATCH in ckptool.scan(path)[-1].error


def test_an_orbax_item_that_has_been_repaired_is_no_longer_called_damaged(tmp_path):
    case = Case("orbax-manager").copy_to(tmp_path)
    manifest = case.folder / "run/200/params/manifest.ocdbt"
    intact = manifest.read_bytes()
    manifest.write_bytes(intact[:4])
    held = ckptool.open(case.path)
    assert held.problems
    manifest.write_bytes(intact)
    assert not ckptool.open(case.path).problems
