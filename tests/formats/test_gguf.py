"""What is particular to GGUF. The `gguf` package is the judge of values."""

import contextlib
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import ckptool
from ckptool.formats.gguf import decoding, header, listing
from ckptool.formats.gguf.header import TENSOR_TYPES
from tests.support.cases import Case, assert_same, cut
from tests.support.jobs import command, read_bytes

VALUES = np.random.default_rng(0).standard_normal((16, 1024)).astype(np.float32)
SPLIT = Case("gguf-split")
TYPES_IN_PACKAGE = {number: kind for number, kind in TENSOR_TYPES.items() if number < 42}
QUANTIZED = [Type(number) for number, kind in TYPES_IN_PACKAGE.items() if kind.block_values > 1 and kind.decodable]
QUANTIZED.remove(Type.Q1_0)  # The package cannot decode it.


def write(path, values, kind=None, tokens=(), **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_token_list(tokens)
    writer.add_tensor("w", values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def craft(path, tensors=(), keys=(), data=b"", version=3):
    """Tensors are (name, stored dimensions, type, offset); keys are (name, the bytes of type and value)."""
    size = "I" if version == 1 else "Q"

    def text(name):
        return struct.pack(f"<{size}", len(name)) + name.encode()

    head = b"GGUF" + struct.pack(f"<I2{size}", version, len(tensors), len(keys))
    head += b"".join(text(name) + value for name, value in keys)
    for name, sizes, kind, offset in tensors:
        head += text(name) + struct.pack(f"<I{len(sizes)}{size}IQ", len(sizes), *sizes, kind, offset)
    path.write_bytes(head + bytes(-len(head) % 32) + data)
    return path


def the_problem(path):
    [problem] = ckptool.open(path).problems
    return str(problem)


def test_sizes_of_types_are_those_of_the_package():
    for number, kind in TYPES_IN_PACKAGE.items():
        assert gguf.GGML_QUANT_SIZES[Type(number)] == (kind.block_values, kind.block_bytes)


@pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)
def test_any_blocks_decode_bit_for_bit_as_in_the_package(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(decoding, "_STEP_VALUES", 70_000)
    blocks = np.random.default_rng(1).integers(0, 256, (900, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    for row, special in enumerate([0, 0x8000, 0x7C00, 0xFC00, 1]):  # zeros, infinities and a subnormal, as every scale
        blocks[row] = np.resize(np.array([special], "<u2").view(np.uint8), blocks.shape[1])
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(blocks.reshape(300, -1), kind)
    assert_same(ckptool.open(write(tmp_path / "m.gguf", blocks.reshape(300, -1), kind))["w"][...], expected)


@pytest.mark.parametrize("tile_values", [100, 5000, 2**20])
@pytest.mark.parametrize(
    ("index", "blocks"),
    [(np.s_[3, 40:50], 1), (np.s_[:, 30:34], 32), (np.s_[::8, 5::300], 8), (np.s_[1:3], 64), (np.s_[0, ::-32], 32)],
)
def test_a_slice_decodes_only_its_blocks(tmp_path, monkeypatch, tile_values, index, blocks):
    packed, counts, decode = gguf.quantize(VALUES, Type.Q8_0), [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda data, kind: counts.append(len(data)) or decode(data, kind))
    monkeypatch.setattr(listing, "_TILE_VALUES", tile_values)
    tensor = ckptool.open(write(tmp_path / "m.gguf", packed, Type.Q8_0))["w"]
    assert_same(tensor[index], gguf.dequantize(packed, Type.Q8_0)[index])
    assert sum(counts) == blocks or tile_values < VALUES.size


@pytest.mark.parametrize("case", ["gguf-types", "gguf-big-endian", "gguf-split"])
def test_metadata_of_every_type_is_given(case):
    expected = {f"test.u{bits}": 2**bits - 2 for bits in (8, 16, 32, 64)}
    expected |= {f"test.i{bits}": 1 - 2 ** (bits - 1) for bits in (8, 16, 32, 64)}
    expected |= {"test.f32": 0.5, "test.f64": 0.1, "test.bool": True, "test.nested": [[1, 2], [3]]}
    expected |= {"tokenizer.ggml.tokens": ["<s>", "层", b"\xff\xfe"], "tokenizer.ggml.scores": [0.0, -1.5, -2.0]}
    metadata = ckptool.info(Case(case).path).metadata
    assert {key: metadata[key] for key in expected} == expected


def test_listing_does_not_decode_the_tokenizer(tmp_path, monkeypatch):
    tokens = [f"token{number}" * (number % 7 + 1) for number in range(5000)] + ["x" * 300_000]
    path = write(tmp_path / "m.gguf", VALUES, tokens=tokens)
    with monkeypatch.context() as patched:
        patched.delattr(header, "_decode_if_utf8")
        assert_same(ckptool.open(path)["w"][...], VALUES)
    assert ckptool.info(path).metadata["tokenizer.ggml.tokens"] == tokens


def test_listing_imports_neither_numpy_nor_the_package():
    code = "import ckptool, sys; ckptool.ls(sys.argv[1]); assert not {'numpy', 'gguf'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, Case("gguf-types").path], check=True)


def test_big_endian_integers_read(tmp_path):
    values = np.arange(-6, 6).reshape(3, 4)
    assert_same(ckptool.open(write(tmp_path / "m.gguf", values, endianess=gguf.GGUFEndian.BIG))["w"][...], values)


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0, Type.Q5_0], ids=lambda kind: kind.name)
def test_blocks_that_the_big_endian_writer_left_unswapped_are_refused(tmp_path, kind):
    path = write(tmp_path / "m.gguf", gguf.quantize(VALUES, kind), kind, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ckptool.UnsupportedError, match="big-endian"):
        ckptool.open(path)["w"][0]


@pytest.mark.parametrize("version", [1, 2])
def test_older_versions_read(tmp_path, version):
    path = craft(tmp_path / "m.gguf", [("w", (1024, 16), 0, 0)], data=VALUES.tobytes(), version=version)
    assert_same(ckptool.open(path)["w"][...], VALUES)


def test_a_newer_version_is_refused(tmp_path):
    with pytest.raises(ckptool.UnsupportedError, match="version 4"):
        ckptool.open(craft(tmp_path / "m.gguf", version=4))


def test_a_vocabulary_has_no_tensors(tmp_path):
    path = craft(tmp_path / "m.gguf")
    cut(path, 24)
    assert (len(ckptool.open(path)), ckptool.open(path).problems) == (0, [])


def test_an_unknown_type_lists_and_only_its_values_are_refused(tmp_path):
    path = craft(tmp_path / "m.gguf", [("new", (64, 2), 99, 0), ("w", (4,), 0, 64)], data=bytes(64) + VALUES.tobytes())
    checkpoint = ckptool.open(path)
    assert (checkpoint["new"].dtype, checkpoint["new"].shape, checkpoint["new"].nbytes) == (
        "ggml_type_99",
        (2, 64),
        None,
    )
    assert checkpoint.problems == []
    assert [row.error for row in ckptool.scan(path)] == [None, None]
    assert_same(checkpoint["w"][...], VALUES[0, :4])
    with pytest.raises(ckptool.UnsupportedError, match="type 99"):
        checkpoint["new"][0]


@pytest.mark.parametrize(
    ("tensors", "keys", "cause"),
    [
        ([("w", (1,), 0, 0)] * 2, [], "twice"),
        ([("w", (1,) * 65, 0, 0)], [], "65 axes"),
        ([("w", (2**40, 2**40), 0, 0)], [], "impossible shape"),
        ([], [("k", struct.pack("<I", 13))], "unknown type 13"),
        ([], [("k", struct.pack("<IIQ", 9, 8, 2**60))], "it would take"),
        ([], [("k", struct.pack("<IQ", 8, 5000))], "cut short"),
        ([], [("k", struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000)], "nest"),
        ([], [("general.alignment", struct.pack("<II", 4, 0))], "power of two"),
        ([], [("general.alignment", struct.pack("<If", 6, 32))], "not an integer"),
    ],
)
def test_a_bad_header_is_refused(tmp_path, tensors, keys, cause):
    with pytest.raises(ckptool.CorruptError, match=cause):
        ckptool.open(craft(tmp_path / "m.gguf", tensors, keys))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([("bad", (33,), 8, 32)], "not whole q8_0 blocks"),
        ([("bad", (1,), 0, 33)], "alignment"),
        ([("bad", (16,), 0, 32), ("other", (8,), 0, 64)], "overlap"),
        ([("bad", (2**20, 2**30), 8, 32)], "cut short"),
    ],
)
def test_a_bad_tensor_costs_only_itself(tmp_path, bad, cause):
    checkpoint = ckptool.open(craft(tmp_path / "m.gguf", [("w", (8,), 0, 0), *bad], data=VALUES[0].tobytes()))
    assert_same(checkpoint["w"][...], VALUES[0, :8])
    with pytest.raises(ckptool.CorruptError, match=cause):
        checkpoint["bad"][::-2]


def test_a_missing_part_is_named_and_the_others_read(tmp_path):
    case = SPLIT.copy_to(tmp_path)
    Path(case.paths[1]).unlink()
    assert "model-00002-of-00003.gguf: the file is missing" in the_problem(case.paths[2])
    assert_same(ckptool.open(case.path)["embed"][...], case.arrays["embed"])


@pytest.mark.parametrize("name", ["model.gguf", "model-00001-of-00001.gguf"])
def test_a_renamed_part_says_that_parts_are_missing(tmp_path, name):
    path = shutil.copy(SPLIT.paths[1], tmp_path / name)
    assert "part 2 of a GGUF model split into 3" in the_problem(path)
    with pytest.raises(ckptool.MissingError, match="parts are missing"):
        read_bytes(path, "*")


@pytest.mark.parametrize("first", [0, 1])
def test_parts_joined_with_cat_are_recognised(tmp_path, first):
    (tmp_path / "m.gguf").write_bytes(b"".join(Path(part).read_bytes() for part in SPLIT.paths[first:3]))
    message = command("ls", tmp_path / "m.gguf", code=2).stderr.decode()
    assert "joined with `cat`" in message
    assert "llama-gguf-split --merge" in message


def test_whole_files_joined_are_told_from_parts(tmp_path):
    path = write(tmp_path / "m.gguf", VALUES)
    path.write_bytes(path.read_bytes() * 2)
    assert "several GGUF files were joined" in the_problem(path)


def cut_into(folder, names):
    data = write(folder / "whole", VALUES).read_bytes()
    (folder / "whole").unlink()
    size = len(data) // len(names) + 1
    for number, name in enumerate(names):
        (folder / name).write_bytes(data[number * size :][:size])


@pytest.mark.parametrize(
    "names",
    [
        "m.gguf.part1of2 m.gguf.part2of2",
        "m.gguf-split-a m.gguf-split-b m.gguf-split-c",
        "m.gguf.aa m.gguf.ab",
        "m.gguf.part-aa m.gguf.part-ab",
        "m.gguf.00 m.gguf.01 m.gguf.02",
        "m.part1.gguf m.part2.gguf",
        " ".join(f"m.gguf.part{number}" for number in range(1, 12)),
    ],
)
def test_byte_ranges_fail_with_the_advice_to_join_them(tmp_path, monkeypatch, names):
    monkeypatch.chdir(tmp_path)
    cut_into(tmp_path, names.split())
    for name in names.split():
        with pytest.raises(ckptool.CkptoolError, match="join them"):
            ckptool.open(name)["w"][...]
    if not names.endswith(".gguf"):  # Otherwise they pass for several checkpoints, of which one must be named.
        assert "join them" in the_problem(".")


def test_a_neighbour_of_a_whole_file_is_no_byte_range(tmp_path):
    write(tmp_path / "step1", VALUES)
    (tmp_path / "step2").write_bytes(b"something else")
    assert ckptool.open(tmp_path / "step1").problems == []
    with pytest.raises(ckptool.UnsupportedError, match="unknown format"):
        ckptool.open(tmp_path / "step2")


def test_a_cut_or_flip_at_any_offset_gives_a_read_or_our_error(tmp_path):
    path = write(tmp_path / "m.gguf", gguf.quantize(VALUES[:2, :32], Type.Q8_0), Type.Q8_0, ["a", "bc"])
    whole = path.read_bytes()
    for at in range(len(whole)):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :]):
            path.write_bytes(data)
            with contextlib.suppress(ckptool.CkptoolError):
                checkpoint = ckptool.ReaderCache().open(path)
                ckptool.info(checkpoint)
                for tensor in checkpoint.values():
                    tensor[...]


def make_q2_0(block_values, shape=(6, 384)):
    """Return the bytes and the values of a tensor, packed one value at a time by the definition of Q2_0."""
    random = np.random.default_rng(2)
    integers = random.integers(-1, 3, shape).reshape(-1, block_values)
    scales = random.standard_normal(len(integers)).astype("<f2")
    data = bytearray()
    for scale, block in zip(scales, integers.tolist(), strict=True):
        codes = bytearray(block_values // 4)
        for position, integer in enumerate(block):
            codes[position // 4] |= (integer + 1) << (2 * (position % 4))
        data += scale.tobytes() + codes
    values = integers.astype(np.float32) * scales.astype(np.float32)[:, None]
    return bytes(data), values.reshape(shape)


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(("block_values", "dtype"), [(64, "q2_0"), (128, "q2_0_g128")])
def test_q2_0_reads_with_the_blocks_of_llama_cpp_and_of_the_prism_fork(tmp_path, block_values, dtype, is_last):
    data, values = make_q2_0(block_values)
    nbytes = len(data)
    tensors = [("q", (384, 6), 42, 0)]
    if not is_last:
        data += bytes(-len(data) % 32)
        tensors.append(("w", (8,), 0, len(data)))
        data += VALUES[0, :8].tobytes()
    checkpoint = ckptool.open(craft(tmp_path / "m.gguf", tensors, data=data))
    assert (checkpoint["q"].dtype, checkpoint["q"].nbytes, checkpoint.problems) == (dtype, nbytes, [])
    assert_same(checkpoint["q"][...], values)
    assert_same(checkpoint["q"][1::2, 61:300:7], values[1::2, 61:300:7])


@pytest.mark.parametrize("room_bytes", [320, 1024])
def test_another_type_under_the_number_of_q2_0_is_unknown_and_costs_no_neighbour(tmp_path, room_bytes):
    tensors = [("q", (384, 6), 42, 0), ("w", (8,), 0, room_bytes)]
    checkpoint = ckptool.open(craft(tmp_path / "m.gguf", tensors, data=bytes(room_bytes) + VALUES[0, :8].tobytes()))
    assert_same(checkpoint["w"][...], VALUES[0, :8])
    with pytest.raises(ckptool.UnsupportedError, match="type 42"):
        checkpoint["q"][0]


def test_q1_0_has_a_sign_bit_for_each_value(tmp_path):
    signs = np.random.default_rng(0).choice([-1, 1], (3, 128))
    scales = np.array([[0.5], [3], [0.125]], "<f2")
    bits = [sum(1 << place for place, sign in enumerate(row) if sign > 0) for row in signs]
    data = b"".join(scale.tobytes() + row.to_bytes(16, "little") for scale, row in zip(scales, bits, strict=True))
    checkpoint = ckptool.open(craft(tmp_path / "m.gguf", [("q", (128, 3), 41, 0)], data=data))
    assert_same(checkpoint["q"][...], (signs * scales).astype(np.float32))


def test_a_q2_0_tensor_that_is_cut_short_is_reported(tmp_path):
    data, _ = make_q2_0(64)
    assert "cut short" in the_problem(craft(tmp_path / "m.gguf", [("q", (384, 6), 42, 0)], data=data[:300]))
