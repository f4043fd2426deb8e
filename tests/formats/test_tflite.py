"""What is particular to TFLite: quantized values, shared and distant buffers, and the check against Keras."""

import shutil
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest

import ckptool
from tests.support.cases import Case, assert_same, cut
from tests.support.servers import FileServer

KERAS = Case("tflite-keras")
WEIGHTS = KERAS.folder / "others/keras.weights.h5"
CONVERSIONS = [KERAS.path, KERAS.folder / "others/int8.tflite", Case("graphdef-keras").path]


def patch(case, tmp_path, old, new):
    data = Path(case.path).read_bytes()
    assert data.count(old) == 1
    (tmp_path / "model.tflite").write_bytes(data.replace(old, new))
    return tmp_path / "model.tflite"


@pytest.mark.parametrize("case", [Case("tflite-int8"), Case("tflite-dtypes")], ids=repr)
def test_codes_read_as_their_values(case):
    checkpoint = ckptool.open(case.path)
    names = [name.removesuffix(".scale") for name in case.arrays if name.endswith(".scale")]
    assert len(names) >= 3
    for name in names:
        codes, scales, zero_points = (case.arrays[name + suffix] for suffix in ("", ".scale", ".zero_point"))
        shape = [size if size == len(scales) else 1 for size in codes.shape]
        values = (codes.astype(np.int64) - zero_points.reshape(shape)).astype(np.float32) * scales.reshape(shape)
        assert_same(checkpoint[name][...], values)
        assert_same(checkpoint[name][..., 1::2], values[..., 1::2])
        assert (checkpoint[name].role, f"{name}.scale" in checkpoint) == ("weight", False)


def test_blocks_have_their_scales_in_a_tensor():
    case = Case("tflite-dtypes")
    checkpoint = ckptool.open(case.path)
    scales = case.arrays["block_scales"].astype(np.float32).repeat(32, axis=1)
    assert_same(checkpoint["codes/blocks"][...], case.arrays["codes/blocks"].astype(np.float32) * scales)
    assert "block_scales" not in checkpoint


def test_scales_that_do_not_fit_cost_only_their_tensor(tmp_path):
    scales = struct.pack("<3f", 0.5, 0.125, 3)
    checkpoint = ckptool.open(patch(Case("tflite-dtypes"), tmp_path, b"\3\0\0\0" + scales, b"\2\0\0\0" + scales))
    with pytest.raises(ckptool.CorruptError, match="2 scales do not fit axis 0"):
        checkpoint["codes/int16"][...]
    assert checkpoint["codes/uint8"][...].shape == (3, 5)


def test_a_shared_buffer_is_one_weight_only_under_the_same_scales():
    rows = {row.name: row.shares_with for row in ckptool.ls(Case("tflite-dtypes").path) if row.shares_with}
    assert rows == {"twice#2": "twice", "codes/uint8_same": "codes/uint8"}


def test_a_buffer_beyond_4_gb_is_found(tmp_path):
    case, far = Case("tflite-large"), 2**32 + 64
    values = case.arrays["large"]
    offset = Path(case.path).read_bytes().index(values.tobytes())
    path = patch(case, tmp_path, struct.pack("<Q", offset), struct.pack("<Q", far))
    with pytest.raises(ckptool.CorruptError, match="cut short"):
        ckptool.open(path)["large"][...]
    with path.open("r+b") as file:
        file.seek(far)
        file.write(values[::-1].tobytes())
    assert_same(ckptool.open(path)["large"][...], values[::-1])


def test_a_cut_after_the_flatbuffer_keeps_the_names(tmp_path):
    case = Case("tflite-large").copy_to(tmp_path)
    cut(case.path, -100_000)
    assert set(ckptool.open(case.path)) == set(case.arrays)
    assert ckptool.verify(case.path).exit_code


def test_a_url_is_listed_in_a_few_requests():
    with FileServer(KERAS.folder) as server:
        assert {row.name for row in ckptool.ls(f"{server.url}/model.tflite")} == set(KERAS.arrays)
        assert server.take_counts()[0] <= 4


def test_info_gives_the_inputs_and_leaves_shapes_out_of_the_parameters():
    info = ckptool.info(KERAS.path)
    assert list(info.metadata["inputs"].values()) == ["float32 [1, 8, 8, 3]"]
    assert info.parameters == sum(values.size for values in KERAS.arrays.values() if values.dtype == np.float32)
    assert ckptool.info(CONVERSIONS[1]).parameters == info.parameters


@pytest.mark.parametrize("converted", CONVERSIONS, ids=["float32", "int8", "frozen"])
def test_a_conversion_matches_its_keras_model_and_no_other(converted, tmp_path):
    assert ckptool.diff(WEIGHTS, converted, match=True).exit_code == 0
    changes = [(name, 0 if name.endswith("vars/2") else 1.2) for name in ckptool.open(WEIGHTS)]
    for number, (name, factor) in enumerate(changes):
        changed = shutil.copy(WEIGHTS, tmp_path / f"{number}.weights.h5")
        with h5py.File(changed, "r+") as file:
            file[name][...] *= factor
        assert ckptool.diff(changed, converted, match=True).exit_code == 1, (name, factor)


def test_two_conversions_match_however_the_converter_numbered_them(tmp_path):
    stem = next(name for name in KERAS.arrays if f"{name}1" in KERAS.arrays).encode()
    data = bytearray(Path(KERAS.path).read_bytes())
    first, second = (data.index(struct.pack("<I", len(name)) + name + b"\0") for name in (stem, stem + b"1"))
    # Each of the two tensors is given the other's name, through the distance that leads to it.
    places = range(0, len(data) - 4, 4)
    targets = {at: at + struct.unpack_from("<I", data, at)[0] for at in places}
    [one], [other] = ([at for at in places if targets[at] == name and at != name] for name in (first, second))
    for at, name in ((one, stem + b"1"), (other, stem)):
        data += bytes(-len(data) % 4)
        struct.pack_into("<I", data, at, len(data) - at)
        data += struct.pack("<I", len(name)) + name + b"\0"
    (tmp_path / "model.tflite").write_bytes(data)
    assert ckptool.diff(KERAS.path, tmp_path / "model.tflite").exit_code == 1
    for other_conversion in (tmp_path / "model.tflite", CONVERSIONS[1]):
        assert ckptool.diff(KERAS.path, other_conversion, match=True).exit_code == 0


def test_a_folder_stands_for_its_checkpoint_and_not_for_the_exports(tmp_path):
    for path in (WEIGHTS, *CONVERSIONS):
        shutil.copy(path, tmp_path)
    assert ckptool.open(tmp_path).format == "hdf5"
