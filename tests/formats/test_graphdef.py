"""What is particular to frozen graphs: telling them from other messages, roles, and graphs that are not frozen."""

from pathlib import Path

import numpy as np
import pytest

import ckptool
from tests.support.cases import Case, assert_same, cut
from tests.support.tensorflow_files import field

VALUES = np.arange(6, dtype=np.float32)


def node(name, operator, *inputs, **attributes):
    entries = b"".join(field(5, field(1, key.encode()) + field(2, value)) for key, value in attributes.items())
    sources = b"".join(field(3, source.encode()) for source in inputs)
    return field(1, field(1, name.encode()) + field(2, operator.encode()) + sources + entries)


def constant(name, shape, values, dtype=1):
    dims = b"".join(field(2, field(1, size)) for size in shape)
    return node(name, "Const", dtype=field(6, dtype), value=field(8, field(1, dtype) + field(2, dims) + values))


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


def test_a_cut_between_two_nodes_is_seen_by_what_is_left(tmp_path):
    x, w = node("x", "Placeholder"), constant("w", (6,), field(4, VALUES.tobytes()))
    v, y = constant("v", (6,), b""), node("y", "Mul", "x:0", "w", "^v")
    for whole in (x + w + v + y, y + x + w + v, x + w + field(4, b"")):
        assert not ckptool.open(write(tmp_path, whole, f"{hash(whole)}.pb")).problems
    assert 'lacks the node "v"' in str(ckptool.open(write(tmp_path, y + x + w, "a.pb")).problems[0])
    assert 'ends with "w"' in str(ckptool.open(write(tmp_path, x + w, "b.pb")).problems[0])


def quantized(last_node, dtype=12):
    codes = constant("codes", (3,), field(4, bytes([0, 100, 255])), dtype)
    low, high = (constant(name, (), field(4, np.float32(value).tobytes())) for name, value in (("lo", -1), ("hi", 3)))
    return codes + low + high + last_node


@pytest.mark.parametrize(
    ("dtype", "mode", "values"),  # The values are those of TensorFlow's `Dequantize`.
    [
        (12, b"MIN_COMBINED", [-1.0, 0.5686276, 3.0]),
        (12, b"MIN_FIRST", [-1.0039216, 0.56470597, 2.9960785]),
        (12, b"SCALED", [0.0, 1.1764706, 3.0]),
        (11, b"MIN_COMBINED", [1.0078433, 2.5764709, 0.992157]),
        (11, b"MIN_FIRST", [1.0039216, 2.5725493, 0.98823535]),
        (11, b"SCALED", [0.0, 2.3622048, -0.023622047]),
    ],
)
def test_codes_read_as_their_values(tmp_path, dtype, mode, values):
    path = write(tmp_path, quantized(node("w", "Dequantize", "codes", "lo", "hi", mode=field(2, mode)), dtype))
    assert list(ckptool.open(path)) == ["w"]
    np.testing.assert_allclose(ckptool.open(path)["w"][...], values, atol=1e-6)
    assert ckptool.open(path, dequantize=False)["codes"][1] == 100


def test_codes_of_an_unknown_operator_are_refused(tmp_path):
    path = write(tmp_path, quantized(node("y", "QuantizedMul", "codes", "codes", "lo", "hi", "lo", "hi")))
    with pytest.raises(ckptool.UnsupportedError, match="by QuantizedMul"):
        ckptool.open(path)["codes"][...]


def test_the_first_state_of_a_recurrent_layer_is_no_parameter(tmp_path):
    data = constant("gru/kernel", (6,), field(4, VALUES.tobytes())) + constant("gru/zeros_1", (1, 4), b"")
    assert ckptool.info(write(tmp_path, data)).parameters == VALUES.size
