"""What is particular to ONNX. The models here are those that its writers allow but do not make, or damaged ones."""

import logging
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ckptool
from tests.support.cases import Case, assert_same, cut
from tests.support.files import save
from tests.support.tensorflow_files import field, varint

FLOAT, INT32, INT64 = 1, 6, 7
VALUES = np.arange(1, 7, dtype=np.float32)


def tensor(name, data_type, shape, payload):
    return b"".join(field(1, size) for size in shape) + field(2, data_type) + field(8, name.encode()) + payload


def raw(name, values):
    data_type = {"float32": FLOAT, "int64": INT64}[values.dtype.name]
    return tensor(name, data_type, values.shape, field(9, values.tobytes()))


def external(name, shape, **keys):
    pairs = b"".join(field(13, field(1, key.encode()) + field(2, str(value).encode())) for key, value in keys.items())
    return tensor(name, FLOAT, shape, pairs + field(14, 1))


def sparse(shape, values, indices):
    return field(15, field(1, raw("w", values)) + field(2, raw("", indices)) + field(3, b"".join(map(varint, shape))))


def write_model(path, *initializers, graph=b""):
    graph += b"".join(field(5, each) for each in initializers)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(field(1, 9) + field(7, graph) + field(8, field(2, 17)))
    return str(path)


@pytest.mark.parametrize("run_length", [None, 1, 7, 200_000], ids=["unpacked", "1", "7", "one run"])
def test_typed_values_read_however_they_are_cut_into_fields(tmp_path, run_length):
    count = 3000 if run_length in (None, 1) else 120_000
    integers = np.random.default_rng(0).integers(-(2**31), 2**31, count).astype(np.int32)
    floats = integers.astype(np.float32)

    def encode(number, wire_type, items):
        if run_length is None:
            return b"".join(varint(number << 3 | wire_type) + item + field(12, b"doc") for item in items)
        return b"".join(field(number, b"".join(items[at : at + run_length])) for at in range(0, count, run_length))

    path = write_model(
        tmp_path / "m.onnx",
        tensor("i", INT32, (count // 10, 10), encode(5, 0, [varint(value) for value in integers.tolist()])),
        tensor("f", FLOAT, (count // 10, 10), encode(4, 5, [value.tobytes() for value in floats])),
    )
    for name, values in (("i", integers), ("f", floats)):
        for index in (np.s_[...], np.s_[205:207], np.s_[-3:, ::-4]):
            assert_same(ckptool.open(path)[name][index], values.reshape(-1, 10)[index])


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (tensor("w", FLOAT, (7,), field(9, VALUES.tobytes())), "24 bytes of values where its shape needs 28"),
        (tensor("w", FLOAT, (6,), b""), "0 bytes of values"),
        (tensor("w", FLOAT, (1,), field(7, b"\1\1\1\1")), "0 bytes of values"),
        (tensor("w", INT64, (2,), field(7, b"\1\2\3")), "3 stored values where its shape needs 2"),
        (tensor("w", INT64, (2**40,), field(7, b"\1")), "1 bytes cannot be"),
        (tensor("w", FLOAT, (-1,), b""), "impossible shape"),
        (tensor("w", FLOAT, (1,) * 100, b""), "impossible shape"),
        (external("w", (6,)), "has no location"),
        (external("w", (6,), location="data", length=20), "20 bytes where its shape needs 24"),
        (external("w", (6,), location="data", offset=-4), 'offset of its external data is "-4"'),
        (external("w", (6,), location="data", offset=4), "cut short"),
        (external("w", (6,), location="folder"), "not a regular file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_contradicts_itself_costs_no_other(tmp_path, message, cause):
    (tmp_path / "data").write_bytes(VALUES.tobytes())
    (tmp_path / "folder").mkdir()
    checkpoint = ckptool.open(write_model(tmp_path / "m.onnx", message, raw("sound", VALUES)))
    with pytest.raises(ckptool.CorruptError, match=cause) as caught:
        checkpoint["w"][...]
    assert caught.value.tensor == "w"
    assert_same(checkpoint["sound"][...], VALUES)


@pytest.mark.parametrize("by_axis", [False, True])
def test_a_long_sparse_tensor_reads_as_dense_in_any_slice(tmp_path, by_axis):
    rng = np.random.default_rng(0)
    dense = np.where(rng.random((500, 300)) < 0.3, rng.random((500, 300), np.float32), np.float32(0))
    indices = np.argwhere(dense) if by_axis else np.flatnonzero(dense)
    opened = ckptool.open(write_model(tmp_path / "m.onnx", graph=sparse(dense.shape, dense[dense != 0], indices)))
    for index in (np.s_[...], np.s_[170:190], np.s_[::-7, 5], np.s_[499, 299:]):
        assert_same(opened["w"][index], dense[index])


@pytest.mark.parametrize(
    ("indices", "cause"),
    [([3, 1], "ascend"), ([1, 1], "ascend"), ([1, 6], "outside"), ([[0, 0], [0, 3]], "outside"), ([1], "do not fit")],
)
def test_bad_sparse_indices_are_refused(tmp_path, indices, cause):
    path = write_model(tmp_path / "m.onnx", graph=sparse((2, 3), VALUES[:2], np.array(indices)))
    with pytest.raises(ckptool.CorruptError, match=cause):
        ckptool.open(path)["w"][0, 0]


def test_subgraphs_may_nest_deeply(tmp_path):
    graph = field(5, raw("w", VALUES))
    for _ in range(3000):
        graph = field(1, field(4, b"If") + field(5, field(6, graph)))
    assert_same(ckptool.open(write_model(tmp_path / "m.onnx", graph=graph))["w"][...], VALUES)


def test_a_model_that_is_cut_short_gives_the_tensors_before_the_cut(tmp_path):
    path = write_model(tmp_path / "m.onnx", *(raw(name, VALUES) for name in "abc"))
    cut(path, -45)
    checkpoint = ckptool.open(path)
    assert_same(checkpoint["a"][...], VALUES)
    assert "cut short" in str(checkpoint.problems[0])
    for name in "bc":
        with pytest.raises(ckptool.CorruptError, match="cut short"):
            checkpoint[name][...]


def test_external_data_keeps_to_its_folder(tmp_path, monkeypatch):
    (outside := tmp_path / "data").write_bytes(VALUES.tobytes())
    locations = {"up": "../data", "absolute": outside, "link": "link", "linked folder": "parent/data"}
    path = write_model(tmp_path / "m/m.onnx", *(external(name, (6,), location=at) for name, at in locations.items()))
    (tmp_path / "m/link").symlink_to(outside)
    (tmp_path / "m/parent").symlink_to(tmp_path)
    for name in locations:
        with pytest.raises(ckptool.UnsupportedError, match="outside its folder"):
            ckptool.open(path)[name][...]
    monkeypatch.setenv("CKPTOOL_ALLOW_OUTSIDE", "1")
    assert_same(ckptool.open(shutil.copy(path, tmp_path / "m/trusted.onnx"))["up"][...], VALUES)


def test_external_data_is_found_in_the_hub_cache(tmp_path):
    case = Case("onnx-external")
    blobs = Path(shutil.copytree(case.folder, tmp_path / "blobs"))
    (snapshot := tmp_path / "snapshots/main/onnx").mkdir(parents=True)
    for number, file in enumerate(sorted(blobs.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(blobs / str(number)))
    assert_same(ckptool.open(snapshot.parent)["embed"][...], case.arrays["embed"])


@pytest.mark.parametrize("pointer", [None, b"version https://git-lfs.github.com/spec/v1\nsize 400\n"])
def test_external_data_that_was_not_downloaded_never_reads_as_values(tmp_path, pointer):
    tensors = [external("small", (1,), location="data"), external("large", (99,), location="data", offset=4)]
    if pointer:
        (tmp_path / "data").write_bytes(pointer)
    checkpoint = ckptool.open(write_model(tmp_path / "m.onnx", *tensors))
    assert {problem.path for problem in checkpoint.problems} == {str(tmp_path / "data")}
    with pytest.raises(ckptool.CkptoolError, match="Git LFS pointer" if pointer else "missing"):
        checkpoint["small"][...]


def test_other_protobuf_files_are_not_taken_for_models(tmp_path):
    saved_model = field(1, 1) + field(2, field(1, b"tags") + field(7, b"graph"))
    for data in (saved_model, raw("input", VALUES), field(1, 4) + field(2, b"description") + field(500, b"layers")):
        (tmp_path / "file.pb").write_bytes(data)
        with pytest.raises(ckptool.UnsupportedError, match="protobuf message"):
            ckptool.open(tmp_path / "file.pb")


def test_info_tells_what_goes_in_and_out_and_finds_the_config_above(tmp_path):
    shutil.copytree(Case("onnx-exported").folder, tmp_path / "onnx")
    (tmp_path / "config.json").write_text('{"architectures": ["Network"]}')
    info = ckptool.info(tmp_path)
    assert (info.model.architecture, info.parameters) == ("Network", 10 * 8 + 2 * 8 + 4 * 6 + 6)
    assert (info.metadata["producer_name"], info.metadata["opset_import"]) == ("pytorch", {"ai.onnx": 17})
    assert (info.metadata["inputs"], list(info.metadata["outputs"])) == ({"tokens": "int64 [batch]"}, ["logits"])
    assert info.metadata["operators"]["MatMul"] == 1


@pytest.mark.parametrize("other", ["model.safetensors", "best.safetensors", "run/step-5/model.safetensors"])
@pytest.mark.parametrize("export", ["model.onnx", "onnx/model.onnx", "run/step-9/model.onnx"])
def test_an_export_does_not_change_what_a_folder_opens(tmp_path, export, other):
    write_model(tmp_path / export, raw("exported", VALUES))
    assert list(ckptool.open(tmp_path)) == ["exported"]
    save(tmp_path / other, {"w": VALUES})
    (tmp_path / "not_pulled.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert list(ckptool.open(tmp_path)) == ["w"]


def test_an_export_that_is_passed_over_is_named(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    save(tmp_path / "model.safetensors", {"w": VALUES})
    write_model(tmp_path / "model.onnx", raw("exported", VALUES))
    write_model(tmp_path / "onnx/model.onnx", raw("exported", VALUES))
    ckptool.open(tmp_path)
    assert "and not model.onnx" in caplog.text
    assert list(ckptool.open(f"{tmp_path}/model.*")) == ["w"]
    assert "opens only when it is named" in caplog.text
    assert list(ckptool.open(f"{tmp_path}/*.onnx")) == ["exported"]


def test_trend_follows_exports_only_in_a_run_with_nothing_else(tmp_path):
    for step in (1, 2):
        write_model(tmp_path / f"step-{step}/model.onnx", raw("exported", VALUES))
    assert [(row.step, row.name) for row in ckptool.trend(tmp_path)] == [(1, "exported"), (2, "exported")]
    for step in (1, 2):
        save(tmp_path / f"step-{step}/model.safetensors", {"w": VALUES})
    assert [(row.step, row.name) for row in ckptool.trend(tmp_path)] == [(1, "w"), (2, "w")]


def test_listing_needs_neither_numpy_nor_protobuf():
    paths = [Case(f"onnx-{name}").path for name in ("raw", "typed", "graphs", "external", "quantized")]
    program = f"import ckptool, sys; [ckptool.ls(path) for path in {paths}]; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "ckptool.formats.onnx.listing" in modules
    assert not {"numpy", "google.protobuf"} & set(modules)


@pytest.mark.parametrize("count", [1, 1024, 1025, 5000])
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_coefficients_of_a_classical_model_are_a_tensor(tmp_path, count, is_packed):
    values = np.arange(count, dtype=np.float32)
    floats = field(7, values.tobytes()) if is_packed else b"".join(b"\x3d" + value.tobytes() for value in values)
    attributes = field(5, field(1, b"coefficients") + floats + field(20, 6)) + field(5, field(1, b"ids") + field(8, 1))
    node = field(2, b"y") + field(4, b"LinearRegressor") + attributes + field(7, b"ai.onnx.ml")
    checkpoint = ckptool.open(write_model(tmp_path / "m.onnx", graph=field(1, node)))
    assert list(checkpoint) == ["y/coefficients"]
    assert_same(checkpoint["y/coefficients"][count // 2 :], values[count // 2 :])
    assert_same(checkpoint["y/coefficients"][...], values)


def test_a_model_that_ends_with_its_graph_is_cut_short(tmp_path):
    cut(path := write_model(tmp_path / "m.onnx", raw("w", VALUES)), -4)
    assert "names no operator set" in str(ckptool.open(path).problems[0])
