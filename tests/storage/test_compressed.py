"""Every codec around a tar, a lone file and a pickle: several streams, damage, limits and the temporary copy."""

import bz2
import errno
import gzip
import lzma
import pickle
import struct
import sys
import tempfile
import tracemalloc
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ckptool
from ckptool import limits
from tests.support.archives import pack
from tests.support.cases import assert_same, cut, flip_bit
from tests.support.files import save
from tests.support.jobs import in_steps
from tests.support.servers import FileServer

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MIB = 2**20
NOISE = np.random.default_rng(0).standard_normal((100, 60)).astype(np.float32)
CODECS = {
    "gz": partial(gzip.compress, compresslevel=1),
    "bz2": partial(bz2.compress, compresslevel=1),
    "xz": partial(lzma.compress, preset=0),
    "zst": partial(zstd.compress, options={zstd.CompressionParameter.checksum_flag: 1}),
}
every_codec = pytest.mark.parametrize("codec", CODECS)
every_content = pytest.mark.parametrize("content", ["tar", "safetensors", "pkl"])


def make(folder, content, **arrays):
    """The bytes of a checkpoint before it is compressed."""
    arrays = arrays or {"w": NOISE}
    if content == "pkl":
        return pickle.dumps(arrays)
    data = Path(save(folder / "plain", arrays)).read_bytes()
    return Path(pack(folder / "plain", {"model/model.safetensors": data})).read_bytes() if content == "tar" else data


def write(path, data):
    path.write_bytes(data)
    return path


def in_streams(compress, data, size):
    return b"".join(compress(data[start : start + size]) for start in range(0, len(data), size))


@every_codec
@every_content
def test_all_streams_are_read(tmp_path, codec, content):
    compress = CODECS[codec]
    data = make(tmp_path, content)
    packed = compress(b"") + compress(data[:2]) + bytes(8) + in_streams(compress, data[2:], 7000) + bytes(1000)
    checkpoint = ckptool.open(write(tmp_path / f"m.{content}.{codec}", packed))
    assert checkpoint.problems == []
    assert_same(checkpoint["w"][...], NOISE)


@pytest.mark.parametrize("compress", [*CODECS.values(), zlib.compress], ids=[*CODECS, "zlib"])
def test_a_pickle_in_a_later_stream_is_not_lost(tmp_path, compress):
    path = write(tmp_path / "m.pkl", b"".join(compress(pickle.dumps({"w": NOISE + n})) for n in range(2)))
    assert_same(ckptool.open(path)["1.w"][...], NOISE + 1)


@pytest.mark.parametrize("stream_bytes", [100, 10_000])
def test_damage_that_hides_the_end_of_a_gzip_stream_is_not_taken_for_a_cut(tmp_path, stream_bytes):
    rng = np.random.default_rng(0)
    arrays = {f"t{number}": rng.integers(0, stop, 100, np.uint8) for number, stop in enumerate((4, 16, 16))}
    packed = in_streams(gzip.compress, Path(save(tmp_path / "m.safetensors", arrays)).read_bytes(), stream_bytes)
    hidden = 0
    for bit in range(8 * 8, 8 * 40):
        flipped = (int.from_bytes(packed) ^ 1 << bit).to_bytes(len(packed))
        path = write(tmp_path / f"{bit}.safetensors.gz", flipped)
        try:
            values = {name: tensor[...] for name, tensor in ckptool.open(path).items()}
        except ckptool.CorruptError as error:
            hidden += "has no end" in str(error)
        else:
            for name, array in arrays.items():
                assert_same(values[name], array)
    assert hidden


def test_the_skippable_frames_of_pzstd_are_passed_over(tmp_path):
    def compress(data):
        frame = CODECS["zst"](data)
        return struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame

    path = write(tmp_path / "m.tar.zst", in_streams(compress, make(tmp_path, "tar"), 7000))
    assert_same(ckptool.open(path)["w"][...], NOISE)
    assert [row.status for row in ckptool.verify(path)] == ["ok"]


@pytest.mark.parametrize(
    "compress",
    [zstd.compress, partial(lzma.compress, check=lzma.CHECK_NONE), partial(lzma.compress, format=lzma.FORMAT_ALONE)],
    ids=["zstd", "xz", "lzma"],
)
def test_a_stream_without_a_checksum_is_not_vouched_for(tmp_path, compress):
    path = write(tmp_path / "download", compress(make(tmp_path, "tar")))
    assert [row.status for row in ckptool.verify(path)] == ["unchecked"]


@every_codec
@every_content
@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (partial(cut, size=-1), "cut short"),
        (partial(cut, size=9000), "cut short"),
        (lambda path: write(path, path.read_bytes() + b"garbage"), "ends 7 bytes before the file does"),
        (lambda path: flip_bit(path, 9000), "damaged|checksum"),
    ],
    ids=["last byte", "half", "garbage", "flip"],
)
def test_damage_is_an_error(tmp_path, codec, content, harm, cause):
    harm(path := write(tmp_path / f"m.{content}.{codec}", CODECS[codec](make(tmp_path, content))))
    with pytest.raises(ckptool.CorruptError, match=cause):
        raise ckptool.open(path).problems[0]


@every_codec
@every_content
def test_a_job_on_a_url_resumes(tmp_path, codec, content):
    write(tmp_path / f"m.{content}.{codec}", CODECS[codec](make(tmp_path, content)))
    with FileServer(tmp_path) as server:
        url = f"{server.url}/m.{content}.{codec}"
        [row], runs = in_steps(lambda run: ckptool.scan(url, run=run), tmp_path / "state", block_bytes=8000)
    assert runs > 1
    assert (row.count, row.min, row.max) == (NOISE.size, NOISE.min(), NOISE.max())


@pytest.mark.parametrize("codec", ["bz2", "xz", "zst"])
def test_memory_does_not_grow_with_the_content(tmp_path, codec):
    small = write(tmp_path / "small", CODECS[codec](make(tmp_path, "tar")))
    data = make(tmp_path, "tar", a=np.zeros(64 * MIB, np.uint8), w=NOISE)
    path = write(tmp_path / "large", CODECS[codec](data))
    ckptool.open(small)["w"][...]  # This imports the modules.
    tracemalloc.start()
    try:
        assert_same(ckptool.open(path)["w"][...], NOISE)
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


def test_a_file_that_changes_is_noticed_though_a_copy_is_read(tmp_path):
    checkpoint = ckptool.open(path := write(tmp_path / "m.tar.xz", CODECS["xz"](make(tmp_path, "tar"))))
    cut(path, -1)
    with pytest.raises(ckptool.ChangedError):
        checkpoint["w"][...]


def test_a_full_disk_names_tmpdir(tmp_path, monkeypatch):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", fail)
    with pytest.raises(ckptool.StorageError, match=r"No space left.*TMPDIR"):
        ckptool.open(write(tmp_path / "m.tar.xz", CODECS["xz"](make(tmp_path, "tar"))))


@every_codec
@every_content
def test_zeros_are_refused_only_past_the_limit_for_the_whole_file(tmp_path, monkeypatch, codec, content):
    monkeypatch.setattr(limits, "ARCHIVE_ALLOWANCE_BYTES", MIB)
    monkeypatch.setattr(limits, "MAX_ARCHIVE_RATIO", 20)
    zeros = np.zeros(4 * MIB, np.uint8)
    with pytest.raises(ckptool.UnsupportedError, match="expands to over 20 times"):
        ckptool.open(write(tmp_path / "bomb", CODECS[codec](make(tmp_path, content, a=zeros))))
    noise = np.random.default_rng(0).integers(0, 256, MIB // 4, np.uint8)
    path = write(tmp_path / "model", CODECS[codec](make(tmp_path, content, a=zeros, w=noise)))
    assert_same(ckptool.open(path)["w"][...], noise)


@every_codec
def test_a_flood_of_empty_streams_is_refused_early(tmp_path, codec):
    path = write(tmp_path / f"m.{codec}", CODECS[codec](b"") * 200_000)
    with pytest.raises(ckptool.UnsupportedError, match="10001 tiny compressed streams"):
        ckptool.open(path)


def test_many_streams_of_an_ordinary_size_are_read(tmp_path):
    values = np.zeros(24 * MIB, np.uint8)
    path = write(tmp_path / "m.gz", in_streams(CODECS["gz"], make(tmp_path, "safetensors", w=values), 2048))
    assert_same(ckptool.open(path)["w"][-9:], values[-9:])


def test_a_window_that_would_fill_the_memory_is_refused(tmp_path):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 30})
    path = write(tmp_path / "m.zst", compressor.compress(make(tmp_path, "tar")) + compressor.flush())
    with pytest.raises(ckptool.UnsupportedError, match="bytes of memory"):
        ckptool.open(path)
