"""What is particular to archives: names, passes over a stream, checksums, damage and limits."""

import gzip
import io
import json
import logging
import pickle
import tarfile
import tempfile
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import ckptool
from ckptool import limits
from ckptool.storage import inflated
from tests.support import pickles
from tests.support.archives import KINDS, pack
from tests.support.cases import assert_same, cut, flip_bit
from tests.support.files import save
from tests.support.jobs import command, in_steps
from tests.support.servers import FileServer

every_kind = pytest.mark.parametrize("kind", KINDS)
VALUES = np.arange(6, dtype=np.float32)
MIB = 2**20


def model(**arrays):
    """The bytes of a safetensors file."""
    with tempfile.TemporaryDirectory() as folder:
        return Path(save(f"{folder}/m", arrays or {"w": VALUES})).read_bytes()


@pytest.fixture(scope="module")
def large_files(tmp_path_factory):
    """A model of 24 MiB in two formats, with small tensors between the large ones."""
    rng = np.random.default_rng(0)
    arrays = {}
    for layer in range(24):
        arrays[f"layers.{layer}.weight"] = rng.integers(0, 50, (512, 512)).astype(np.float32)
        arrays[f"layers.{layer}.bias"] = rng.standard_normal(64).astype(np.float32)
    tensors = {name: pickles.tensor(values) for name, values in arrays.items()}
    torch_path = pickles.save(tmp_path_factory.mktemp("large") / "m.pt", tensors)
    return {"model.safetensors": model(**arrays), "model.pt": Path(torch_path).read_bytes()}


# Names


@every_kind
def test_one_of_several_checkpoints_is_named_as_in_a_folder(tmp_path, kind):
    files = {"teacher.safetensors": model(a=VALUES), "student.safetensors": model(b=VALUES)}
    archive = pack(tmp_path / f"m.{kind}", files)
    with pytest.raises(ckptool.UsageError, match=f"several checkpoints.*{archive}/student.safetensors"):
        ckptool.open(archive)
    assert list(ckptool.open(f"{archive}/student.safetensors")) == ["b"]
    assert len(ckptool.scan(f"{archive}/*.safetensors")) == 2
    with pytest.raises(ckptool.NotFoundError, match=f"Did you mean {archive}/teacher.safetensors"):
        ckptool.open(f"{archive}/teachr.safetensors")


def test_a_relative_name_still_reads_after_a_change_of_folder(tmp_path, monkeypatch):
    pack(tmp_path / "m.tar", {"model.safetensors": model()})
    monkeypatch.chdir(tmp_path)
    checkpoint = ckptool.open("m.tar/")
    assert checkpoint.path == "m.tar/model.safetensors"
    monkeypatch.chdir("/")
    assert_same(checkpoint["w"][...], VALUES)


@every_kind
def test_a_stray_archive_beside_weights_is_not_opened(tmp_path, kind, reads, large_files):
    pack(tmp_path / f"backup.{kind}", {"model.pt": large_files["model.pt"]})
    save(tmp_path / "model.safetensors", {"w": VALUES})
    assert list(ckptool.open(tmp_path)) == ["w"]
    assert [row.name for row in ckptool.scan(f"{tmp_path}/*")] == ["w"]
    assert sum(reads) < 50_000


def test_an_archive_comes_after_a_pickled_model_and_before_a_pickled_tokenizer(tmp_path):
    pack(tmp_path / "asr.nemo", {"model.pkl": pickle.dumps({"packed": VALUES})})
    (tmp_path / "tokenizer.pkl").write_bytes(pickle.dumps({"a": 1}))
    assert list(ckptool.open(tmp_path)) == ["packed"]
    (tmp_path / "model.pkl").write_bytes(pickle.dumps({"loose": VALUES}))
    assert list(ckptool.open(tmp_path)) == ["loose"]


def test_a_folder_of_archives_gives_the_latest_step_or_asks(tmp_path):
    for step in (9, 10):
        pack(tmp_path / f"step-{step}.tar", {"model.safetensors": model(**{f"w{step}": VALUES})})
    assert list(ckptool.open(tmp_path)) == ["w10"]
    pack(tmp_path / "other.zip", {"model.safetensors": model()})
    with pytest.raises(ckptool.UsageError, match=r"several archives: other\.zip, step-9\.tar"):
        ckptool.open(tmp_path)


def test_a_file_in_the_archive_does_not_decide_the_format_of_the_whole(tmp_path):
    np.save(array := io.BytesIO(), VALUES)
    assert list(
        ckptool.open(pack(tmp_path / "m.zip", {"model.safetensors": model(), "mean.npy": array.getvalue()}))
    ) == ["w"]
    assert ckptool.open(pack(tmp_path / "arrays.zip", {"mean.npy": array.getvalue()})).format == "npz"
    with h5py.File(content := io.BytesIO(), "w") as file:
        file["w"] = VALUES
    with pytest.raises(ckptool.UsageError, match="several checkpoints"):
        ckptool.open(pack(tmp_path / "m.tar", {"cat.h5": content.getvalue(), "dog.h5": content.getvalue()}))


def test_gzipped_shards_open_together_by_a_pattern(tmp_path, caplog):
    for number, name in enumerate("ab", 1):
        (tmp_path / f"m-0000{number}-of-00002.safetensors.gz").write_bytes(gzip.compress(model(**{name: VALUES})))
    with caplog.at_level(logging.INFO):
        assert list(ckptool.open(tmp_path / "m-00001-of-00002.safetensors.gz")) == ["a"]
    assert list(ckptool.open(caplog.messages[-1].rpartition(" name ")[2])) == ["a", "b"]
    with pytest.raises(ckptool.UsageError, match="several archives"):
        ckptool.open(tmp_path)


def test_names_from_windows_and_macos_are_read_as_meant(tmp_path):
    archive = Path(pack(tmp_path / "m.zip", {"run\\mXXdel.safetensors": model()}))
    archive.write_bytes(archive.read_bytes().replace(b"XX", "ö".encode()))
    assert list(ckptool.open(f"{archive}/run/mödel.safetensors")) == ["w"]


def test_a_name_that_no_file_can_have_is_left_out(tmp_path):
    archive = Path(pack(tmp_path / "m.zip", {"aXb.safetensors": model(a=VALUES), "c.safetensors": model()}))
    archive.write_bytes(archive.read_bytes().replace(b"aXb", b"a\0b"))
    assert list(ckptool.open(archive)) == ["w"]


def test_an_archive_without_a_checkpoint_says_so(tmp_path):
    with pytest.raises(ckptool.NotFoundError, match=r"m\.zip: this archive holds no checkpoint"):
        ckptool.open(pack(tmp_path / "m.zip", {"notes.txt": b"nothing here"}))


def test_other_compression_is_refused_by_name(tmp_path):
    with pytest.raises(ckptool.UnsupportedError, match="something other than deflate"):
        ckptool.open(pack(tmp_path / "m.zip", {"pytorch_model.bin": model()}, zipfile.ZIP_BZIP2))


def test_an_output_never_replaces_the_archive(tmp_path):
    archive = pack(tmp_path / "m.tar", {"model.safetensors": model()})
    assert b"one of the inputs" in command("read", archive, "w", "--format", "raw", "-o", archive, code=2).stderr
    assert_same(ckptool.open(archive)["w"][...], VALUES)


# Links and ..


@every_kind
@pytest.mark.parametrize("target", ["../outside.safetensors", "{}/outside.safetensors", "model.safetensors"])
def test_a_link_does_not_lead_out_of_the_archive(tmp_path, kind, target):
    save(tmp_path / "outside.safetensors", {"w": VALUES})
    files = {"model.safetensors": target.format(tmp_path), "../escaped.safetensors": model(), "loop": "."}
    with pytest.raises(ckptool.CkptoolError, match=r"missing|no checkpoint"):
        ckptool.open(pack(tmp_path / f"m.{kind}", files))


@every_kind
@pytest.mark.parametrize("name", ["../outside.safetensors", "{}/outside.safetensors", "up/outside.safetensors"])
def test_an_index_does_not_lead_out_of_the_archive(tmp_path, kind, name):
    save(tmp_path / "outside.safetensors", {"w": VALUES})
    index = json.dumps({"weight_map": {"w": name.format(tmp_path)}}).encode()
    with pytest.raises(ckptool.CkptoolError, match=r"outside its folder|missing"):
        ckptool.open(pack(tmp_path / f"m.{kind}", {"model.safetensors.index.json": index, "up": ".."}))


@every_kind
def test_links_inside_are_followed(tmp_path, kind):
    files = {"blobs/0a": model(), "snapshots/1/model.safetensors": "../../blobs/0a", "current": "snapshots/1"}
    assert_same(ckptool.open(pack(tmp_path / f"m.{kind}", files) + "/current")["w"][...], VALUES)


def test_a_hard_link_is_its_file(tmp_path):
    with tarfile.open(archive := pack(tmp_path / "m.tar", {"first": model()}), "a") as tar:
        link = tarfile.TarInfo("second")
        link.type, link.linkname = tarfile.LNKTYPE, "first"
        tar.addfile(link)
    assert_same(ckptool.open(f"{archive}/second")["w"][...], VALUES)


# Passes and memory


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
@pytest.mark.parametrize(("kind", "listing_passes"), [("tar", 0), ("zip", 0), ("tar.gz", 1)])
def test_values_and_checksums_take_one_pass(tmp_path, reads, large_files, name, kind, listing_passes):
    archive = pack(tmp_path / f"m.{kind}", {"config.json": b"{}", name: large_files[name]})
    if (kind, name) == ("zip", "model.pt"):
        listing_passes = 1  # The directory of a torch file is at its end.
    size = Path(archive).stat().st_size
    for job, passes in ((ckptool.ls, 0), (ckptool.info, 0), (ckptool.scan, 1), (ckptool.verify, 1)):
        ckptool.ReaderCache.shared().clear()
        reads.clear()
        job(archive)
        assert sum(reads) < (listing_passes + passes + 0.15) * size, job.__name__


def test_the_optimizer_beside_a_zipped_model_is_not_inflated(tmp_path, reads, large_files):
    archive = pack(tmp_path / "m.zip", {"model.safetensors": model(), "optimizer.pt": large_files["model.pt"]})
    assert list(ckptool.open(archive)) == ["w"]
    assert sum(reads) < 100_000


def test_a_stream_from_a_url_takes_few_requests(tmp_path, large_files):
    archive = pack(tmp_path / "m.tar.gz", {"model.pt": large_files["model.pt"]})
    with FileServer(tmp_path) as server:
        assert len(ckptool.scan(f"{server.url}/m.tar.gz")) == 48
    assert len(server.requests) < 40
    assert sum(server.sent) < 2.5 * Path(archive).stat().st_size


def test_a_long_stream_takes_bounded_memory_and_no_disk(tmp_path, monkeypatch, large_files):
    monkeypatch.setattr(inflated, "_MAX_SHARED_SEEK_POINTS", 4)
    monkeypatch.setattr(inflated, "SPILL_SLACK_BYTES", -(2**40))
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    archive = pack(tmp_path / "m.tar.gz", {"model.pt": large_files["model.pt"]})
    (tmp_path / "m.pt").write_bytes(large_files["model.pt"])
    expected = ckptool.open(tmp_path / "m.pt")
    tracemalloc.start()
    checkpoint = ckptool.open(archive)
    for layer in (20, 3, 11):
        assert_same(checkpoint[f"layers.{layer}.bias"][...], expected[f"layers.{layer}.bias"][...])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * MIB


def test_streams_one_after_another_are_one_file(tmp_path):
    data = model()
    (tmp_path / "m.gz").write_bytes(gzip.compress(data[:30]) + gzip.compress(data[30:]) + bytes(100))
    assert [row.status for row in ckptool.verify(tmp_path / "m.gz")] == ["ok"]
    assert_same(ckptool.open(tmp_path / "m.gz")["w"][...], VALUES)


# Checksums and damage


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_jobs_that_read_the_whole_check_the_zip_crc(tmp_path, compression):
    noise = np.random.default_rng(0).integers(0, 256, 200_000, np.uint8)  # Deflate stores this as it is.
    archive = pack(tmp_path / "m.zip", {"model.safetensors": model(w=noise, b=VALUES)}, compression)
    assert {row.status for row in ckptool.verify(archive)} == {"ok"}
    flip_bit(archive, 100_000)
    ckptool.ReaderCache.shared().clear()
    assert "checksum" in str(ckptool.scan(archive).errors[0])
    report, runs = in_steps(lambda run: ckptool.verify(archive, run=run), tmp_path / "state", block_bytes=50_000)
    assert runs > 1 and "checksum" in str(report.errors[0]) and "ok" not in {row.status for row in report}
    with pytest.raises(ckptool.CorruptError, match="checksum"):
        ckptool.export(archive, tmp_path / "out.safetensors")
    assert not (tmp_path / "out.safetensors").exists()


def test_a_document_is_checked_when_it_is_read(tmp_path):
    index = json.dumps({"metadata": {"note": "a" * 600}, "weight_map": {"w": "a.safetensors"}}).encode()
    archive = pack(tmp_path / "m.zip", {"m.index.json": index, "a.safetensors": model()}, zipfile.ZIP_STORED)
    flip_bit(archive, 200)
    with pytest.raises(ckptool.CorruptError, match=r"m\.index\.json: .*checksum"):
        ckptool.open(f"{archive}/m.index.json")


def test_a_gzip_file_that_fails_its_crc_is_refused(tmp_path):
    archive = pack(tmp_path / "m.tar.gz", {"model.safetensors": model()})
    flip_bit(archive, -6)
    with pytest.raises(ckptool.CorruptError, match=r"m\.tar\.gz: .*checksum"):
        ckptool.open(archive)


@every_kind
@pytest.mark.parametrize("share", [0.002, 0.3, 0.7, 0.97])
def test_a_cut_archive_is_called_so(tmp_path, kind, share):
    noise = np.random.default_rng(0).bytes(150_000)
    files = {"notes.txt": noise[:999], "model.safetensors": model(w=np.frombuffer(noise, np.uint8)), "vocab": noise}
    archive = pack(tmp_path / f"m.{kind}", files)
    cut(archive, int(share * Path(archive).stat().st_size))
    report = ckptool.verify(archive)
    assert report.errors and all("cut short" in str(error) for error in report.errors)
    if share > 0.5:
        assert ckptool.open(archive)["w"][...].tobytes() == noise


def test_a_gzip_file_without_its_crc_is_not_vouched_for(tmp_path):
    (tmp_path / "m.gz").write_bytes(gzip.compress(model())[:-8])
    assert [row.status for row in ckptool.verify(tmp_path / "m.gz")] == ["unchecked", "corrupt"]


def test_a_cut_zip_is_not_taken_for_the_torch_file_in_it(tmp_path):
    inner = Path(pickles.save(tmp_path / "m.pt", {"w": pickles.tensor(VALUES)})).read_bytes()
    archive = pack(tmp_path / "m.zip", {"model.pt": inner, "vocab": bytes(5000)}, zipfile.ZIP_STORED)
    cut(archive, -3000)
    assert "cut short" in str(ckptool.open(archive).problems[0])


def test_a_damaged_tar_header_is_not_taken_for_the_end(tmp_path):
    archive = pack(tmp_path / "m.tar", {"step-1.safetensors": model(), "step-2.safetensors": model()})
    flip_bit(archive, 1030)
    assert "the tar header at byte 1024 is damaged" in str(ckptool.open(archive).problems[0])


# Limits


def test_archives_nest_only_so_deep(tmp_path):
    name, content = "model.safetensors", model()
    for depth, kind in enumerate(["tar", "tar.gz", "zip", "zip"], 1):
        path = Path(pack(tmp_path / f"level{depth}.{kind}", {name: content}))
        name, content = path.name, path.read_bytes()
    assert_same(ckptool.open(tmp_path / "level3.zip")["w"][...], VALUES)
    with pytest.raises(ckptool.UnsupportedError, match="4 levels of archives"):
        ckptool.open(tmp_path / "level4.zip")


@pytest.mark.parametrize("kind", ["tar.gz", "zip"])
def test_a_bomb_is_refused_before_it_is_inflated(tmp_path, monkeypatch, reads, kind):
    monkeypatch.setattr(limits, "ARCHIVE_ALLOWANCE_BYTES", MIB)
    monkeypatch.setattr(limits, "MAX_ARCHIVE_RATIO", 20)
    archive = pack(tmp_path / f"m.{kind}", {"model.safetensors": model(w=np.zeros(64 * MIB, np.uint8))})
    with pytest.raises(ckptool.UnsupportedError, match="expands to over 20 times"):
        ckptool.open(archive)
    assert sum(reads) < Path(archive).stat().st_size / 2


@every_kind
def test_too_many_members_and_too_deep_names_are_refused(tmp_path, monkeypatch, kind):
    with pytest.raises(ckptool.UnsupportedError, match="levels of folders"):
        ckptool.open(pack(tmp_path / f"deep.{kind}", {"a/" * 300 + "m.safetensors": model()}))
    monkeypatch.setattr(limits, "MAX_ARCHIVE_MEMBERS", 10)
    with pytest.raises(ckptool.UnsupportedError, match="11 members or more"):
        ckptool.open(pack(tmp_path / f"many.{kind}", {f"{number}.txt": b"" for number in range(20)}))


def test_a_tar_header_is_not_read_on_the_word_of_its_length(tmp_path):
    entry = tarfile.TarInfo("././@LongLink")
    entry.type, entry.size = tarfile.GNUTYPE_LONGNAME, 2**32
    (tmp_path / "m.tar").write_bytes(entry.tobuf(tarfile.GNU_FORMAT) + bytes(2000))
    with pytest.raises(ckptool.UnsupportedError, match="bytes in a header"):
        ckptool.open(tmp_path / "m.tar")


def test_compression_around_a_file_does_not_lift_its_limits(tmp_path, monkeypatch):
    pickled = Path(pickles.write_archive(tmp_path / "m.pt", b"N0" * 10_000_000 + b"N.")).read_bytes()
    (tmp_path / "m.pt.gz").write_bytes(gzip.compress(pickled))
    with pytest.raises(ckptool.UnsupportedError, match="its pickle takes over"):
        ckptool.open(tmp_path / "m.pt.gz")
    monkeypatch.setattr(limits, "MAX_DOCUMENT_BYTES", MIB)
    header = b"{" + b" " * (8 * MIB) + b"}"
    (tmp_path / "m.gz").write_bytes(gzip.compress(len(header).to_bytes(8, "little") + header))
    with pytest.raises(ckptool.UnsupportedError, match="compressed header"):
        ckptool.open(tmp_path / "m.gz")


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("kind", ["tar.gz", "zip"])
def test_small_tensors_in_no_order_are_not_each_inflated_from_afar(tmp_path, monkeypatch, kind, has_room):
    random = np.random.default_rng(0)
    tensors = {f"w{number}": random.standard_normal(4096, np.float32) for number in random.permutation(200)}
    header = {
        name: {"dtype": "F32", "shape": [4096], "data_offsets": [place * 16384, (place + 1) * 16384]}
        for place, name in enumerate(tensors)
    }
    text = json.dumps(header).encode()
    data = len(text).to_bytes(8, "little") + text + b"".join(values.tobytes() for values in tensors.values())
    archive = pack(tmp_path / f"m.{kind}", {"model.safetensors": data})
    counts = []
    advance = inflated.Cursor.advance
    monkeypatch.setattr(inflated.Cursor, "advance", lambda *args: counts.append(len(part := advance(*args))) or part)
    if not has_room:
        monkeypatch.setattr(inflated, "measure_free_bytes", lambda: len(data))
        monkeypatch.setattr(tempfile, "TemporaryFile", None)
    ckptool.export(archive, tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as exported:
        for name, values in tensors.items():
            assert_same(exported[name], values)
    assert sum(counts) < 10 * len(data) or not has_room
