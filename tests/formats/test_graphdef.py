"""What is particular to frozen graphs: telling them from other messages, roles, and graphs that are not frozen."""

from pathlib import Path

import numpy as np
import pytest

import ckptool
from tests.support.cases import Case, assert_same, cut
from tests.support.tensorflow_files import field

VALUES = np.arange(6, dtype=np.float32)


def node(name, operator, **attributes):
    entries = b"".join(field(5, field(1, key.encode()) + field(2, value)) for key, value in attributes.items())
    return field(1, field(1, name.encode()) + field(2, operator.encode()) + entries)


def constant(name, shape, values):
    dims = b"".join(field(2, field(1, size)) for size in shape)
    return node(name, "Const", dtype=field(6, 1), value=field(8, field(1, 1) + field(2, dims) + values))


def write(tmp_path, data, name="model.pb"):
    (tmp_path / name).write_bytes(data)
    return tmp_path / name


def test_it_is_known_under_any_name_and_after_nodes_without_attributes(tmp_path):
    path = write(tmp_path, node("start", "NoOp") + constant("w", (6,), field(4, VALUES.tobytes())), "download")
    assert_same(ckptool.open(path)["w"][...], VALUES)


@pytest.mark.parametrize(
    "data",
    [
        field(1, field(1, b"x") + field(2, b"y") + field(4, b"Cast") + field(5, field(1, b"to") + field(3, 1))),
        field(1, field(1, b"gate") + field(2, b"GateCalculator") + field(3, b"input") + field(5, b"ALLOW:allow")),
        field(1, field(1, b"piece") + b"\x15\0\0\0\0") * 3,
        field(1, 1) + field(2, field(2, constant("w", (), b""))),
    ],
    ids=["ONNX graph", "MediaPipe graph", "SentencePiece", "SavedModel"],
)
def test_other_messages_are_not_taken_for_graphs(tmp_path, data):
    with pytest.raises(ckptool.UnsupportedError, match="protobuf message other than"):
        ckptool.open(write(tmp_path, data))


def test_the_parameters_are_those_that_keras_trains():
    checkpoint = ckptool.open(Case("tflite-keras").folder / "others/keras.weights.h5")
    trained = [tensor.size for name, tensor in checkpoint.items() if not name.endswith(("vars/2", "vars/3"))]
    assert ckptool.info(Case("graphdef-keras").path).parameters == sum(trained)


def test_a_graph_with_variables_is_not_frozen(tmp_path):
    data = constant("b/Initializer/zeros", (6,), b"") + node("b", "VariableV2")
    with pytest.raises(ckptool.UnsupportedError, match="not frozen"):
        ckptool.open(write(tmp_path, data))


def test_a_list_may_be_neither_too_long_nor_stand_for_too_much(tmp_path):
    data = constant("long", (5,), field(5, VALUES.tobytes())) + constant("huge", (2**40,), field(5, bytes(4)))
    checkpoint = ckptool.open(write(tmp_path, data))
    with pytest.raises(ckptool.CorruptError, match="6 stored values"):
        checkpoint["long"][...]
    with pytest.raises(ckptool.UnsupportedError, match="not stored"):
        checkpoint["huge"][:1]


def test_a_cut_keeps_the_constants_before_it(tmp_path):
    case = Case("graphdef-lists").copy_to(tmp_path)
    cut(case.path, Path(case.path).stat().st_size // 2)
    assert_same(ckptool.open(case.path)["float16"][...], case.arrays["float16"])
    assert "cut short" in str(ckptool.open(case.path).problems[0])
