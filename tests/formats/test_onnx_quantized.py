"""What ONNX Runtime's quantizers write reads as the values that it computes, under the float model's names."""

import random
import shutil

import numpy as np
import pytest

import ckptool
from tests.formats.test_contract import random_index
from tests.formats.test_onnx import tensor, write_model
from tests.support.files import save
from tests.support.quantized_onnx import ONNX_CASES, OnnxCase
from tests.support.tensorflow_files import field

every_case = pytest.mark.parametrize("case", ONNX_CASES, ids=repr)
DATA_TYPES = {"float32": 1, "uint8": 2, "int8": 3, "int32": 6}
CODES = np.int8([[1, -2], [30, 127]])
SCALES = np.float32([0.5, 4])


def node(operator, inputs, output, **attributes):
    body = b"".join(field(1, name.encode()) for name in inputs.split(" ")) + field(2, output.encode())
    for name, value in attributes.items():
        body += field(5, field(1, name.encode()) + (field(6, value) if isinstance(value, bytes) else field(3, value)))
    return field(1, body + field(4, operator.encode()))


def graph(arrays, *nodes):
    tensors = (
        tensor(name, DATA_TYPES[values.dtype.name], values.shape, field(9, values.tobytes()))
        for name, values in arrays.items()
    )
    return b"".join(nodes) + b"".join(field(5, each) for each in tensors)


def write(path, arrays, *nodes):
    return write_model(path, graph=graph(arrays, *nodes))


def read_all(path):
    return {name: tensor[...].tolist() for name, tensor in ckptool.open(path).items()}


def integer_matmul(codes, scales, inputs="x"):
    return (
        node("MatMulInteger", f"{inputs} {codes}", "sums"),
        node("Cast", "sums", "floats"),
        node("Mul", scales, "product"),
        node("Mul", "floats product", "y"),
    )


@every_case
def test_values_and_slices_are_those_of_the_runtime(case):
    checkpoint = ckptool.open(case.path)
    rng = random.Random(0)
    assert {name for name, tensor in checkpoint.items() if tensor.dtype != "int64"} == case.arrays.keys()
    assert checkpoint.problems == checkpoint.notes == []
    for name, values in case.arrays.items():
        for index in [(), *(random_index(values.shape, rng) for _ in range(5))]:
            case.assert_close(checkpoint[name].read(index), values[(*index, ...)])


@every_case
def test_the_parameters_are_those_of_the_float_model(case):
    count = sum(values.size for values in case.arrays.values())
    for dequantize in (None, False):
        info = ckptool.info(case.path, dequantize=dequantize)
        assert (info.parameters, info.model.quantization) == (count, "onnx")


@every_case
def test_a_right_quantization_passes_against_onnx_and_safetensors(case, tmp_path):
    save(tmp_path / "model.safetensors", case.read_source())
    for source in (case.source, tmp_path):
        assert ckptool.diff(source, case.path, match=True).exit_code == 0
        assert ckptool.diff(case.path, source, match=True).exit_code == 0


def change_one_value(values):
    values.flat[np.abs(values).argmin()] += np.abs(values).max() / 20
    return values


@pytest.mark.parametrize("change", [change_one_value, np.zeros_like, np.flip, lambda values: values * np.float32(1.04)])
@pytest.mark.parametrize("weight", ["conv.weight", "conv.bias", "linear.weight", "head.bias"])
@pytest.mark.parametrize("way", ["qdq", "qdq-int16", "operators-channels"])
def test_a_wrong_quantization_fails(tmp_path, way, weight, change):
    case = OnnxCase(f"vision-{way}")
    source = case.read_source()
    save(tmp_path / "model.safetensors", source | {weight: change(source[weight].copy()).copy()})
    report = ckptool.diff(tmp_path, case.path, match=True)
    assert report.exit_code == 1
    assert [row.name for row in report if not row.within_rounding] == [weight]


def test_an_outlier_that_sets_the_step_is_no_fault_of_the_other_rows(tmp_path):
    values = np.random.default_rng(0).standard_normal((16, 256), np.float32)
    values[0, 0] = 127
    parts = {"w_quantized": values.round().astype(np.int8), "s": np.float32(1)}
    quantized = write(tmp_path / "q.onnx", parts, node("DequantizeLinear", "w_quantized s", "y"))
    assert ckptool.diff(write(tmp_path / "f.onnx", {"w": values}), quantized, match=True).exit_code == 0


@pytest.mark.parametrize("seed", range(12))
def test_a_quantized_kernel_with_a_folded_batch_norm_passes(tmp_path, seed):
    rng = np.random.default_rng(seed)
    kernel = rng.standard_normal((16, 4, 3, 3), np.float32)
    scale, shift, mean, variance = rng.uniform([[0.1], [-3], [-0.3], [0.02]], [[2], [3], [0.3], [1]], (4, 16))
    norm = {"weight": scale, "bias": shift, "running_mean": mean, "running_var": variance}
    save(tmp_path / "a.safetensors", {"conv.weight": kernel} | {f"bn.{k}": v.astype("f") for k, v in norm.items()})
    factors = scale / np.sqrt(variance + 1e-5)
    folded = kernel * factors.reshape(-1, 1, 1, 1)
    steps = {"s": np.float32(np.abs(folded).max() / 127), "t": np.float32(1e-5)}
    codes = {
        "w_quantized": np.int8((folded / steps["s"]).round()),
        "b_quantized": np.int32(((shift - mean * factors) / steps["t"]).round()),
    }
    nodes = node("DequantizeLinear", "w_quantized s", "y"), node("DequantizeLinear", "b_quantized t", "z")
    path = write(tmp_path / "b.onnx", codes | steps, *nodes)
    assert ckptool.diff(tmp_path / "a.safetensors", path, match=True).exit_code == 0


def test_a_step_so_large_that_nothing_is_left_fails(tmp_path):
    parts = {"w_quantized": np.zeros((2, 2), np.int8), "s": np.float32(1000)}
    quantized = write(tmp_path / "q.onnx", parts, node("DequantizeLinear", "w_quantized s", "y"))
    assert ckptool.diff(write(tmp_path / "f.onnx", {"w": CODES.astype("f")}), quantized, match=True).exit_code == 1


@pytest.mark.parametrize(("attributes", "scales"), [({}, SCALES), ({"axis": 0}, SCALES[:, None])])
def test_the_graph_and_not_a_name_gives_the_scale_and_its_axis(tmp_path, attributes, scales):
    parts = {"w_quantized": CODES, "w_scale": np.float32(9), "other": SCALES, "zero": np.int8(1)}
    nodes = node("Identity", "other", "copy"), node("DequantizeLinear", "w_quantized copy zero", "y", **attributes)
    assert read_all(write(tmp_path / "m.onnx", parts, *nodes)) == {"w": ((CODES - 1) * scales).tolist(), "w_scale": 9}


def test_codes_that_two_scales_share_are_two_weights(tmp_path):
    nodes = [node("DequantizeLinear", f"w {scale}", f"y{number}") for number, scale in enumerate("aba")]
    path = write(tmp_path / "m.onnx", {"w": CODES, "a": SCALES[0], "b": SCALES[1]}, *nodes)
    assert read_all(path) == {"w": (CODES / 2).tolist(), "w#2": (CODES * 4.0).tolist()}


@pytest.mark.parametrize("scales", ["x_scale s", "s x_scale"])
def test_a_constant_scale_of_the_activation_is_not_taken_for_that_of_the_weight(tmp_path, scales):
    parts = {"w_quantized": CODES, "s": SCALES[0], "x_scale": SCALES[1]}
    nodes = node("QuantizeLinear", "input x_scale", "x"), *integer_matmul("w_quantized", scales)
    assert read_all(write(tmp_path / "m.onnx", parts, *nodes)) == {"w": (CODES / 2).tolist()}


def test_branches_that_use_the_same_names_keep_their_own_scales(tmp_path):
    then, other = (graph({"w_quantized": CODES, "s": scale}, *integer_matmul("w_quantized", "a s")) for scale in SCALES)
    path = write(tmp_path / "m.onnx", {}, node("If", "flag", "y", then_branch=then, else_branch=other))
    assert read_all(path) == {"w": (CODES / 2).tolist(), "w#2": (CODES * 4.0).tolist()}


def test_a_weight_that_is_also_kept_as_floats_keeps_both_and_counts_once(tmp_path):
    values = CODES * SCALES
    parts = {"w": values, "w_quantized": CODES, "s": SCALES}
    path = write(tmp_path / "m.onnx", parts, *integer_matmul("w_quantized", "a s"))
    assert read_all(path) == {"w": values.tolist(), "w_quantized": values.tolist()}
    assert ckptool.info(path).parameters == 4


@pytest.mark.parametrize(
    ("name", "codes"), [("w_quantized", CODES), ("w_Transposed_quantized", CODES.T), ("w1", CODES)]
)
@pytest.mark.parametrize("exit_code", [0, 1])
def test_a_second_copy_of_a_weight_passes_only_if_it_is_one(tmp_path, name, codes, exit_code):
    source = {"w": CODES * np.float32(0.49999)}
    parts = source | {name: codes, "s": SCALES[exit_code]}
    path = write(tmp_path / "m.onnx", parts, *integer_matmul(name, "a s"))
    assert ckptool.diff(write(tmp_path / "f.onnx", source), path, match=True).exit_code == exit_code


@pytest.mark.parametrize("is_transposed", [0, 1])
def test_a_gemm_that_an_older_quantizer_transposed_under_its_own_name_is_lined_up(tmp_path, is_transposed):
    values = CODES * SCALES
    gemm = node("Gemm", "x w", "y", transB=is_transposed)
    source = write(tmp_path / "f.onnx", {"w": values.T if is_transposed else values}, gemm)
    path = write(tmp_path / "q.onnx", {"w_quantized": CODES, "s": SCALES}, *integer_matmul("w_quantized", "a s"))
    for sides in ((source, path), (path, source)):
        assert [row.max_abs for row in ckptool.diff(*sides)] == [0]
        assert ckptool.diff(*sides, match=True).exit_code == 0


@pytest.mark.parametrize(
    "nodes",
    [
        [node("MatMulBnb4", "x w_Bnb4 s", "y")],
        [node("MatMulInteger", "x w_Bnb4", "y")],
        [node("DequantizeLinear", "w_Bnb4 computed", "y")],
        [node("DequantizeLinear", "w_Bnb4 s computed", "y")],
        [node("DequantizeLinear", "w_Bnb4 s", "y", axis=2)],
        [node("Transpose", "w_Bnb4", "t"), node("DequantizeLinear", "t s", "y")],
        [node("MatMulNBits", "x w_Bnb4 s  order", "y", N=2, K=4, block_size=4)],
        [node("Identity", "a", "b"), node("Identity", "b", "a"), node("DequantizeLinear", "w_Bnb4 a", "y")],
    ],
)
def test_codes_whose_meaning_the_graph_does_not_give_are_refused_and_not_counted(tmp_path, nodes):
    path = write(tmp_path / "m.onnx", {"w_Bnb4": CODES.view(np.uint8), "s": SCALES, "mask": np.uint8([[1, 0]])}, *nodes)
    with pytest.raises(ckptool.UnsupportedError, match="codes") as refusal:
        ckptool.open(path)["w_Bnb4"][...]
    assert "dequantize=False" in refusal.value.hint
    assert ckptool.open(path)["mask"][...].tolist() == [[1, 0]]
    assert ckptool.open(path, dequantize=False)["w_Bnb4"][...].tobytes() == CODES.tobytes()
    info = ckptool.info(path)
    assert info.parameters is None
    assert "not counted" in info.notes[0] and "dequantize" not in info.notes[0]


def test_too_many_scales_are_damage(tmp_path):
    path = write(tmp_path / "m.onnx", {"w": CODES, "s": np.ones(3, "f")}, node("DequantizeLinear", "w s", "y"))
    with pytest.raises(ckptool.CorruptError, match='"scale of w" does not fit'):
        ckptool.open(path)["w"][...]


def test_missing_external_data_is_named(tmp_path):
    shutil.copy(OnnxCase("vision-external").folder / "model.onnx", tmp_path)
    with pytest.raises(ckptool.MissingError, match=r"model\.onnx_data"):
        ckptool.open(tmp_path / "model.onnx")["conv.weight"][...]


@pytest.mark.parametrize("destination", ["out.safetensors", "out/"])
def test_an_export_has_the_values(tmp_path, destination):
    case = OnnxCase("text-dynamic-channels")
    ckptool.export(case.path, f"{tmp_path}/{destination}")
    exported = ckptool.open(tmp_path / destination)
    assert exported.keys() == case.arrays.keys()
    for name, values in case.arrays.items():
        case.assert_close(exported[name][...], values)


def test_the_bias_of_a_layer_that_runs_twice_counts_once(tmp_path):
    codes = np.array([3, 5, 7], np.int32)
    parts = {"fc.bias_quantized": codes, "fc.bias0_quantized": codes * 8, "s": SCALES[1], "t": SCALES[0]}
    nodes = node("DequantizeLinear", "fc.bias_quantized s", "y"), node("DequantizeLinear", "fc.bias0_quantized t", "z")
    assert ckptool.info(write(tmp_path / "m.onnx", parts, *nodes)).parameters == codes.size
