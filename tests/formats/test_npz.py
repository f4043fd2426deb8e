"""What is particular to `.npy` and `.npz`."""

import io
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import ckptool
from ckptool.storage import inflated
from tests.support.cases import Case, assert_same, cut, flip_bit
from tests.support.jobs import read_bytes

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)
NOISE = np.random.default_rng(0).standard_normal((512, 512)).astype(np.float32)
either_way = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])


def npy(header, data=b""):
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode() + data


def described(descr="'<f4'", shape="(3, 4)", order="False"):
    return f"{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}, }}\n"


def open_bytes(path, data):
    path.write_bytes(data)
    return ckptool.open(path)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_of_the_header_reads(tmp_path, version):
    data = io.BytesIO()
    np.lib.format.write_array(data, VALUES, version)
    assert_same(open_bytes(tmp_path / "w", data.getvalue())["w"][...], VALUES)


def test_python_2_longs_in_a_shape_read(tmp_path):
    assert_same(open_bytes(tmp_path / "w.npy", npy(described(shape="(3L, 4L)"), VALUES.tobytes()))["w"][...], VALUES)


@pytest.mark.parametrize(
    "header",
    [
        described(shape="(-1, 4)"),
        described(shape="(1.5,)"),
        described(shape=str((2**40,) * 3)),
        described(shape=str((1,) * 65)),
        described(order="'no'"),
        described(descr="5"),
        described(descr="[5]"),
        described(descr="print('ran')"),
        "[" * 5000,
        "-" * 50_000 + "1",
        "{}",
    ],
    ids=range(11),
)
def test_a_bad_header_is_refused(tmp_path, header):
    with pytest.raises(ckptool.CorruptError, match=r"header|shape"):
        open_bytes(tmp_path / "w.npy", npy(header))


def test_a_newer_version_is_refused(tmp_path):
    with pytest.raises(ckptool.UnsupportedError, match=r"version 4\.0"):
        open_bytes(tmp_path / "w.npy", npy(described()).replace(b"Y\x01", b"Y\x04"))


def test_a_cut_array_gives_its_sizes_and_its_first_rows(tmp_path):
    data = npy(described(), VALUES.tobytes())
    checkpoint = open_bytes(tmp_path / "w.npy", data[:-4])
    assert f"has {len(data) - 4} bytes, and at least {len(data)}" in str(checkpoint.problems[0])
    assert_same(checkpoint["w"][:2], VALUES[:2])
    with pytest.raises(ckptool.CorruptError):
        checkpoint["w"][...]


def test_arrays_saved_one_after_another_are_all_listed(tmp_path):
    with open(tmp_path / "w.npy", "wb") as file:
        np.save(file, VALUES)
        np.save(file, VALUES.T)
    checkpoint = ckptool.open(tmp_path / "w.npy")
    assert list(checkpoint) == ["w", "w#2"]
    assert_same(checkpoint["w#2"][...], VALUES.T)
    assert "2 arrays" in checkpoint.notes[0]


def test_an_object_array_is_never_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    np.savez(tmp_path / "a.npz", x=np.array([Marker()]), y=np.array([(1, Marker())], [("n", "i4"), ("o", "O")]))
    assert ckptool.info(tmp_path / "a.npz").pickle.dangerous == [f"{os.name}.mkdir"]
    with pytest.raises(ckptool.UnsupportedError, match="pickle"):
        ckptool.open(tmp_path / "a.npz")["y"][...]
    assert not (tmp_path / "marker").exists()


@either_way
def test_a_member_of_objects_gives_its_arrays_and_its_values(tmp_path, save):
    ragged = np.array([VALUES, NOISE[0]], object)
    save(tmp_path / "a.npz", w=VALUES, config={"lr": 0.5}, params={"dense": {"w": NOISE}}, layers=ragged, none=None)
    checkpoint = ckptool.open(tmp_path / "a.npz")
    expected = {"w": VALUES, "params.dense.w": NOISE, "layers.0": VALUES, "layers.1": NOISE[0]}
    assert (set(checkpoint), checkpoint.problems, checkpoint.metadata["config.lr"]) == (set(expected), [], 0.5)
    for name, values in expected.items():
        assert_same(checkpoint[name][...], values)
    assert {row.status for row in ckptool.verify(checkpoint)} == {"ok"}


@pytest.mark.parametrize("values", [NOISE, VALUES], ids=["large", "small"])
def test_the_crc_covers_an_array_in_a_dict(tmp_path, values):
    np.savez(path := tmp_path / "a.npz", params={"w": values})
    flip_bit(path, path.read_bytes().index(values.tobytes()) + 9)
    assert "checksum" in str(ckptool.verify(path).errors[0])


def test_floats_that_are_stored_as_objects_stay_a_tensor(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.array([1.0, np.nan], object), labels=np.array(["cat", "dog"], object))
    checkpoint = ckptool.open(tmp_path / "a.npz")
    assert (list(checkpoint), checkpoint.metadata["labels"]) == (["w"], ["cat", "dog"])
    with pytest.raises(ckptool.UnsupportedError, match="Python objects"):
        checkpoint["w"][...]


def test_a_member_is_an_array_by_its_content_too(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for name in ("a.npy", "b"):
            archive.writestr(name, npy(described(), VALUES.tobytes()))
    assert_same(ckptool.open(tmp_path / "a.npz")["b"][...], np.load(tmp_path / "a.npz")["b"])


def test_rows_that_the_header_does_not_count_are_damage(tmp_path):
    checkpoint = open_bytes(tmp_path / "w.npy", npy(described(shape="(2, 4)"), VALUES.tobytes()))
    assert "ends 16 bytes before the file does" in str(checkpoint.problems[0])


def test_refused_dtypes_have_their_sizes():
    checkpoint = ckptool.open(Case("npz-dtypes").path)
    assert [checkpoint[name].nbytes for name in ("records", "dates")] == [36, 16]


@pytest.mark.parametrize(("descr", "dtype"), [("'|V2'", "void16"), ("'<f16'", "float128"), ("'<U0'", "string")])
def test_items_of_unknown_meaning_are_not_guessed(tmp_path, descr, dtype):
    tensor = open_bytes(tmp_path / "w.npy", npy(described(descr, "(1,)"), bytes(16)))["w"]
    assert tensor.dtype == dtype
    with pytest.raises(ckptool.UnsupportedError):
        tensor[...]


def test_text_that_is_no_unicode_is_refused(tmp_path):
    with pytest.raises(ckptool.CorruptError, match="string"):
        open_bytes(tmp_path / "w.npy", npy(described("'<U1'", "(1,)"), b"\xff" * 4))["w"][...]


def test_an_empty_archive_has_no_tensors(tmp_path):
    np.savez(tmp_path / "a.npz")
    assert len(ckptool.open(tmp_path / "a.npz")) == 0


def test_bad_and_foreign_members_cost_only_themselves(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("good.npy", npy(described(), VALUES.tobytes()))
        archive.writestr("short.npy", npy(described(), bytes(5)))
        archive.writestr("junk.npy", b"no array at all")
        archive.writestr("config.json", b"{}")
    checkpoint = ckptool.open(tmp_path / "a.npz")
    assert_same(checkpoint["good"][...], VALUES)
    assert {problem.tensor for problem in checkpoint.problems} == {"short", "junk"}
    assert checkpoint.metadata == {"compressed": False, "other_members": ["config.json"]}


@either_way
def test_a_cut_archive_keeps_its_whole_members(tmp_path, save):
    save(tmp_path / "a.npz", first=VALUES, second=NOISE, third=VALUES)
    cut(tmp_path / "a.npz", 500_000)
    checkpoint = ckptool.open(tmp_path / "a.npz")
    assert list(checkpoint) == ["first", "second"]
    assert_same(checkpoint["first"][...], VALUES)
    for read in (lambda: checkpoint["second"][...], lambda: read_bytes(tmp_path / "a.npz", "*")):
        with pytest.raises(ckptool.CorruptError, match="cut short: it has 500000 bytes"):
            read()


@either_way
@pytest.mark.parametrize("values", [NOISE, NOISE.T, NOISE[:100].astype("U12")], ids=["c", "fortran", "strings"])
def test_scan_reads_a_member_once_and_checks_its_crc(tmp_path, reads, save, values):
    path = tmp_path / "a.npz"
    save(path, w=values)
    assert ckptool.scan(path, run=ckptool.Run(threads=2, block_bytes=50_000))[0].error is None
    assert sum(reads) < path.stat().st_size + 20_000
    flip_bit(path, path.read_bytes().rindex(b"PK\x01\x02") + 16)  # the CRC in the directory
    ckptool.ReaderCache.shared().clear()
    assert "checksum" in ckptool.scan(path, run=ckptool.Run(block_bytes=50_000))[0].error


@pytest.mark.parametrize(("values", "passes"), [(NOISE, 1), (NOISE.T, 4)], ids=["c", "fortran"])
def test_read_inflates_a_member_a_bounded_number_of_times(tmp_path, monkeypatch, reads, values, passes):
    monkeypatch.setattr(inflated, "SPILL_SLACK_BYTES", 0)
    np.savez_compressed(tmp_path / "a.npz", w=values)
    assert read_bytes(tmp_path / "a.npz", "w", run=ckptool.Run(threads=2, block_bytes=50_000)) == values.tobytes()
    assert sum(reads) < passes * (tmp_path / "a.npz").stat().st_size + 20_000


@either_way
def test_a_flip_at_any_offset_gives_right_values_or_our_error(tmp_path, save):
    path = tmp_path / "a.npz"
    save(path, w=VALUES)
    whole = path.read_bytes()
    for at in range(len(whole)):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :]):
            path.write_bytes(data)
            try:
                values = ckptool.ReaderCache().open(path)["w"][...]
            except ckptool.CkptoolError:
                continue
            assert_same(values, VALUES)


def test_listing_does_not_import_numpy():
    code = "import ckptool, sys; ckptool.ls(sys.argv[1]); assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, Case("npz-dtypes").path], check=True)


def test_members_that_cannot_be_decoded_cost_only_themselves(tmp_path):
    path, good = tmp_path / "m.npz", npy(described(), VALUES.tobytes())
    with pytest.warns(UserWarning, match="format 2.0"):
        np.savez(path, wide=np.zeros(1, [(f"field_number_{number}", "i1") for number in range(15_000)]))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("bzip2.npy", good, zipfile.ZIP_BZIP2)
        archive.writestr("newer.npy", good[:6] + b"\x09" + good[7:])
        archive.writestr("good.npy", good)
    checkpoint = ckptool.open(path)
    assert (sorted(checkpoint), checkpoint.problems) == (["bzip2", "good", "newer", "wide"], [])
    assert_same(checkpoint["good"][...], VALUES)
    for name in ("bzip2", "newer", "wide"):
        with pytest.raises(ckptool.UnsupportedError):
            checkpoint[name][...]
    assert {row.status for row in ckptool.verify(path)} == {"ok", "error"}


@pytest.mark.parametrize(("marker", "distance"), [(b"\x93NUMPY", 6), (b"PK\x01\x02", 10)], ids=["version", "method"])
def test_damage_that_makes_a_member_seem_unsupported_is_corruption(tmp_path, marker, distance):
    np.savez(path := tmp_path / "m.npz", w=VALUES)
    data = bytearray(path.read_bytes())
    data[data.index(marker) + distance] ^= 0x40
    path.write_bytes(data)
    assert "corrupt" in {row.status for row in ckptool.verify(path)}
