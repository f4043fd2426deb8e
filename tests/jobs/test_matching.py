"""`diff` with `match=True` finds each tensor in a conversion, and shows what the conversion got wrong."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import ckptool
from ckptool.jobs.diff.matching import by_number
from tests.support import conversions
from tests.support.conversions import Conversion, make_model, write_gguf
from tests.support.files import save
from tests.support.jobs import command, in_steps, json_lines
from tests.support.quantized import QuantizedCase
from tests.support.servers import FileServer
from tests.support.terminal import on_terminal

MODEL = make_model()
NAMED_SCHEMES = [conversions.to_flax, conversions.to_own_names, conversions.to_onnx, conversions.to_llama_cpp]
ORDERLY_SCHEMES = [*NAMED_SCHEMES, conversions.to_keras]
SCHEMES = [*ORDERLY_SCHEMES, conversions.to_opaque]
SQUARE = "model.layers.2.self_attn.o_proj.weight"
RNG = np.random.default_rng(1)
DAMAGES = {
    "zeroed": np.zeros_like,
    "scaled": lambda values: values * 8,
    "negated": np.negative,
    "nan": lambda values: np.full_like(values, np.nan),
    "replaced": lambda values: RNG.normal(0, 0.05, values.shape).astype(np.float32),
    "noisy": lambda values: values + RNG.normal(0, 0.02, values.shape).astype(np.float32),
}


@pytest.fixture
def match(tmp_path):
    """Give a function that matches two sets of tensors, and returns the rows by name."""
    numbers = itertools.count()

    def match_saved(a, b, **options):
        paths = [save(tmp_path / f"{next(numbers)}.safetensors", x) if isinstance(x, dict) else x for x in (a, b)]
        return {row.name: row for row in ckptool.diff(*paths, match=True, **options)}

    return match_saved


def partners(rows):
    return {name: row.name_b for name, row in rows.items() if row.dtype_a and row.dtype_b}


def with_status(rows, status):
    return {name for name, row in rows.items() if row.status == status}


def odd_ones(rows):
    return {name for name, row in rows.items() if row.odd_layout}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_right_conversion_is_the_same_in_both_directions(match, scheme):
    converted = Conversion(MODEL, scheme)
    rows = match(MODEL, converted.tensors)
    assert partners(rows) == converted.names
    assert {name: row.layout for name, row in rows.items()} == converted.layouts
    assert (with_status(rows, "same"), odd_ones(rows)) == (MODEL.keys(), set())
    rows = match(converted.tensors, MODEL)
    assert {name_b: name for name, name_b in partners(rows).items()} == converted.names
    assert (with_status(rows, "same"), odd_ones(rows)) == (converted.tensors.keys(), set())


@pytest.mark.parametrize("scheme", NAMED_SCHEMES)
def test_equal_norms_and_biases_go_by_their_names(match, scheme):
    model = make_model(trained=False)
    converted = Conversion(model, scheme)
    assert partners(match(model, converted.tensors)) == converted.names


@pytest.mark.parametrize("scheme", [conversions.to_keras, conversions.to_opaque])
def test_equal_tensors_that_names_do_not_tell_apart_stay_unpaired(match, scheme, caplog):
    caplog.set_level("INFO", logger="ckptool")
    model = make_model(trained=False)
    converted = Conversion(model, scheme)
    found = partners(match(model, converted.tensors))
    assert found.items() <= converted.names.items()
    assert {name for name, values in model.items() if values.ndim == 2} <= found.keys()
    assert "model.layers.1.input_layernorm.weight" not in found
    assert "do not say which is which" in caplog.text


@pytest.mark.parametrize("harm", ["none", "one value", "zeroed", "lost"])
def test_untrained_vectors_need_no_partner_if_both_sides_have_the_same(harm):
    model = make_model(trained=False)
    converted = Conversion(model, conversions.to_opaque)
    name = converted.names["model.layers.1.input_layernorm.weight"]
    tensors = dict(converted.tensors)
    norm = tensors.pop(name).copy()
    norm[: {"one value": 1, "zeroed": len(norm)}.get(harm, 0)] = 0
    report = ckptool.diff(model, tensors if harm == "lost" else tensors | {name: norm}, match=True)
    assert report.exit_code == (harm != "none")


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("scheme", [conversions.to_own_names, conversions.to_keras, conversions.to_opaque])
def test_unrelated_models_are_not_paired(match, scheme, trained):
    other = Conversion(make_model(seed=1, trained=trained), scheme)
    same_names = MODEL.keys() & other.tensors.keys()
    found = partners(match(make_model(trained=trained), other.tensors))
    assert found.keys() - same_names <= {"model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"}
    assert scheme is conversions.to_own_names or not found.keys() - {"model.embed_tokens.weight"}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_damaged_tensor_shows_as_its_pair(match, scheme, damage):
    victims = {SQUARE, "model.layers.0.self_attn.k_proj.weight", "model.layers.3.input_layernorm.weight"}
    converted = Conversion(MODEL, scheme)
    for name in victims:
        converted.tensors[converted.names[name]] = DAMAGES[damage](converted.tensors[converted.names[name]])
    rows = match(MODEL, converted.tensors)
    assert partners(rows) == converted.names
    assert (with_status(rows, "changed"), odd_ones(rows)) == (victims, set())
    assert {name: row.layout for name, row in rows.items()} == converted.layouts
    assert not any(rows[name].within_rounding for name in victims)


@pytest.mark.parametrize("other", ["model.layers.1.mlp.gate_proj.weight", "model.layers.2.mlp.up_proj.weight"])
@pytest.mark.parametrize("scheme", ORDERLY_SCHEMES)
def test_swapped_tensors_show_as_changed(match, scheme, other):
    one = "model.layers.1.mlp.up_proj.weight"
    converted = Conversion(MODEL | {one: MODEL[other], other: MODEL[one]}, scheme)
    rows = match(MODEL, converted.tensors)
    assert (partners(rows), with_status(rows, "changed")) == (converted.names, {one, other})


def test_tensors_that_only_share_a_shape_stay_unpaired(match):
    converted = Conversion(MODEL, conversions.to_own_names)
    extra_a, extra_b = RNG.standard_normal((2, conversions.WIDTH, conversions.WIDTH), np.float32)
    rows = match(MODEL | {"pooler.weight": extra_a}, converted.tensors | {"critic/kernel": extra_b})
    assert partners(rows) == converted.names
    assert (rows["pooler.weight"].name_b, rows["critic/kernel"].name_b) == (None, "critic/kernel")


@pytest.mark.parametrize("quantization", ["Q8_0", "Q4_0"])
@pytest.mark.parametrize("scheme", [conversions.to_llama_cpp, conversions.to_opaque])
def test_quantization_is_told_from_damage(match, tmp_path, scheme, quantization):
    model = {name: values for name, values in MODEL.items() if name != "lm_head.weight"}
    converted = Conversion(model | {SQUARE: model[SQUARE] * np.float32(1.1)}, scheme)
    rows = match(model, write_gguf(tmp_path / "b.gguf", converted.tensors, quantization))
    assert partners(rows) == converted.names
    assert {name: row.layout for name, row in rows.items()} == converted.layouts
    assert {name for name, row in rows.items() if row.within_rounding is False} == {SQUARE}


def test_one_wrong_value_is_no_rounding(match):
    cast = {name: values.astype(ml_dtypes.bfloat16) for name, values in MODEL.items()}
    cast[SQUARE][30, 30] += 0.004
    rows = match(MODEL, cast)
    assert {name for name, row in rows.items() if row.within_rounding is not True} == {SQUARE}


@pytest.mark.parametrize("scheme", [conversions.to_flax, conversions.to_keras, conversions.to_onnx, SCHEMES[-1]])
@pytest.mark.parametrize("forgotten", ["layers.2.self_attn.o_proj.weight", ("q_proj.weight", "o_proj.weight")])
def test_square_kernels_that_were_not_transposed_are_odd(match, scheme, forgotten):
    victims = {name for name in MODEL if name.endswith(forgotten)}
    converted = Conversion(MODEL | {name: MODEL[name].T for name in victims}, scheme)
    rows = match(MODEL, converted.tensors)
    assert odd_ones(rows) == victims
    assert all(rows[name].layout == "same" and "not transposed" in rows[name].odd_layout for name in victims)


def test_a_reshape_in_place_of_a_transposition_is_odd(match):
    rows = match({"w": MODEL["lm_head.weight"]}, {"kernel": MODEL["lm_head.weight"].reshape(64, 100)})
    assert (rows["w"].layout, odd_ones(rows)) == ("reshaped", {"w"})


@pytest.mark.parametrize("head_size", [2, 8])
def test_keys_that_are_not_reordered_as_the_queries_are_odd(match, head_size):
    converted = Conversion(MODEL, conversions.to_llama_cpp)
    keys = {name for name in MODEL if "k_proj.weight" in name}
    converted.tensors |= {converted.names[name]: conversions.interleave_halves(MODEL[name], head_size) for name in keys}
    assert odd_ones(match(MODEL, converted.tensors)) == keys


@pytest.mark.parametrize(
    ("shape", "convert", "layout"),
    [
        ((24, 24, 3, 3), lambda x: x.transpose(2, 3, 1, 0), "permuted"),
        ((40, 1, 5, 5), lambda x: x.transpose(2, 3, 0, 1), "permuted"),
        ((40, 30, 1, 1), lambda x: x[:, :, 0, 0].T, "reshaped"),
        ((3, 70, 90), lambda x: x.swapaxes(1, 2), "transposed"),
        ((70, 6, 15), lambda x: x.reshape(70, 90).T, "reshaped"),
        ((4, 3, 500), lambda x: x.transpose(1, 2, 0).reshape(1500, 1, 4), "reshaped"),
        ((60, 100), lambda x: x.reshape(40, 150), "reshaped"),
        ((1, 700), lambda x: x.T, "transposed"),
        ((2, 3), lambda x: x.T, "transposed"),
    ],
)
def test_each_layout_is_undone_across_stops(tmp_path, shape, convert, layout):
    a, decoy = RNG.standard_normal((2, *shape), np.float32)
    b = convert(a).copy()
    where = tuple(length // 2 for length in b.shape)
    b[where] += 0.001
    paths = save(tmp_path / "a", {"w": a, "v": decoy}), save(tmp_path / "b", {"x": convert(decoy), "y": b})
    (v, w), _ = in_steps(lambda run: ckptool.diff(*paths, match=True, run=run), tmp_path / "state", block_bytes=2000)
    assert (v.name_b, v.status) == ("x", "same")
    assert (w.name_b, w.layout, w.changed, w.where) == ("y", layout, 1, where)
    assert (w.shape_a, w.shape_b) == (shape, b.shape)


def test_the_layout_of_tensors_whose_corners_are_zero_is_found(match):
    pruned = np.pad(RNG.standard_normal((3, 60, 60), np.float32), [(0, 0), (40, 40), (40, 40)])
    a = {f"layers.{number}.weight": values for number, values in enumerate(pruned)}
    rows = match(a, {f"layers_{number}/kernel": values.T for number, values in enumerate(pruned)})
    assert [(row.status, row.layout) for row in rows.values()] == [("same", "transposed")] * 3


def test_huge_values_do_not_hide_a_partner(match):
    converted = Conversion(MODEL, conversions.to_opaque)
    victims = {name for name in MODEL if "o_proj.weight" in name}
    for name in victims:
        converted.tensors[converted.names[name]][0, 0] = 1e6
    rows = match(MODEL, converted.tensors)
    assert (partners(rows), with_status(rows, "changed")) == (converted.names, victims)


def test_equal_norms_follow_the_layer_numbers_of_the_sure_pairs(match):
    a, b = {}, {}
    for layer, values in enumerate(RNG.standard_normal((3, 30, 30), np.float32)):
        a |= {f"encoder.{layer}.fc.weight": values, f"encoder.{layer}.norm.weight": np.ones(30)}
        b |= {f"matrix_{layer}": values.T, f"gain_{layer}": np.ones(30)}
    assert partners(match(a, b)) == dict(zip(a, b, strict=True))


def test_many_tensors_of_one_shape_are_paired(match):
    values = RNG.standard_normal((400, 40), np.float32)
    values[7] = values[300]
    names_b = [f"t{number}" for number in RNG.permutation(400)]
    for dtype in (np.float32, np.float16):
        a = {f"w{number}": row for number, row in enumerate(values)}
        expected = {name: name_b for name, name_b in zip(a, names_b, strict=True) if name not in ("w7", "w300")}
        assert partners(match(a, dict(zip(names_b, values.astype(dtype), strict=True)))) == expected


def test_a_small_part_of_each_large_tensor_is_read_to_match_it(tmp_path, monkeypatch):
    a = {f"w{number}": RNG.standard_normal((500, 500), np.float32) for number in range(4)}
    paths = save(tmp_path / "a", a), save(tmp_path / "b", {f"t{name}": values.T for name, values in a.items()})
    counts = []
    read_block = ckptool.Tensor.read_block

    def count_values(self, selection, region, verify, **hints):
        counts.append(np.prod([len(axis) for axis in region]))
        return read_block(self, selection, region, verify, **hints)

    monkeypatch.setattr(ckptool.Tensor, "read_block", count_values)
    assert {row.status for row in ckptool.diff(*paths, match=True)} == {"same"}
    assert sum(counts) < 1.01 * 8 * 500 * 500


def test_a_transposed_tensor_is_downloaded_about_once(match, tmp_path):
    values = RNG.standard_normal((2000, 2000), np.float32)
    save(tmp_path / "b.safetensors", {"kernel": values.T})
    with FileServer(tmp_path) as server:
        rows = match({"w": values}, f"{server.url}/b.safetensors", run=ckptool.Run(block_bytes=100_000))
        assert (rows["w"].status, rows["w"].layout) == ("same", "transposed")
        assert values.nbytes <= sum(server.sent) < 1.5 * values.nbytes


def test_rules_for_layer_numbers_are_not_tried_on_every_layer_for_each_opaque_name(match, monkeypatch):
    count = 300
    tensors = [RNG.normal(size=64).astype(np.float32) for _ in range(count)]
    a = {f"layers.{number}.weight": values for number, values in enumerate(tensors)}
    # Each two names of B form a series of their own, through which some rule goes.
    words = ["".join(letters) for letters in itertools.product("cdfg", repeat=4)]
    b = {f"{words[number // 2]}{number % 2}": values for number, values in enumerate(tensors)}
    applications = []
    apply = by_number._Rule.apply
    monkeypatch.setattr(by_number._Rule, "apply", lambda *arguments: applications.append(1) or apply(*arguments))
    rows = match(a, b)
    assert [rows[name].name_b for name in a] == list(b)
    assert len(applications) < 20 * count


def test_selectors_renames_and_slices_apply_to_the_names_of_a(match):
    converted = Conversion(MODEL, conversions.to_opaque)
    rows = match(MODEL, converted.tensors, rename="lm_head=head", select="head.*", index=":3")
    assert [(row.name_b, row.status, row.shape_b) for row in rows.values()] == [
        (converted.names["lm_head.weight"], "same", (3, conversions.VOCABULARY))
    ]


def test_known_names_of_another_size_have_another_shape(match):
    converted = Conversion(MODEL | {"lm_head.weight": MODEL["lm_head.weight"][:90]}, conversions.to_flax)
    row = match(MODEL, converted.tensors)["lm_head.weight"]
    assert (row.status, row.name_b, row.layout) == ("shape", "params/lm_head/kernel", None)


def test_a_llama_whose_queries_were_not_reordered_fails(tmp_path):
    converted = Conversion(MODEL, conversions.to_llama_cpp)
    assert ckptool.diff(MODEL, write_gguf(tmp_path / "right.gguf", converted.tensors), match=True).exit_code == 0
    wrong = write_gguf(tmp_path / "wrong.gguf", {converted.names[name]: MODEL[name] for name in MODEL})
    report = ckptool.diff(MODEL, wrong, match=True)
    assert {row.name for row in report if row.odd_layout} == {name for name in MODEL if "q_proj.weight" in name}
    assert report.exit_code == 1


def test_the_zero_bias_of_a_new_head_is_not_taken_for_that_of_the_old(match):
    rows = match(MODEL | {"pooler.bias": np.arange(9.0)}, MODEL | {"classifier.bias": np.zeros(9)})
    assert partners(rows).keys() == MODEL.keys()


def test_mappings_are_matched():
    converted = Conversion(MODEL, conversions.to_keras)
    assert {row.name: row.name_b for row in ckptool.diff(MODEL, converted.tensors, match=True)} == converted.names


def test_dequantized_weights_are_matched(match):
    case = QuantizedCase("gptq-overrides")
    opaque = {f"t{number}": values.T for number, values in enumerate(case.arrays.values()) if values.ndim == 2}
    rows = match(opaque, case.path, dequantize=True)
    assert partners(rows) == {f"t{number}": name for number, name in enumerate(case.arrays) if f"t{number}" in opaque}


def test_a_tensor_that_cannot_be_read_is_an_error_and_not_merely_unpaired(match, tmp_path):
    values = RNG.standard_normal((3, 30, 30), np.float32)
    path = tmp_path / "cut.safetensors"
    save(path, {"x": values[0], "y": values[1]})
    path.write_bytes(path.read_bytes()[:-8])
    assert with_status(match(dict(zip("uvw", values, strict=True)), path), "error") == {"y"}


def test_the_command_suggests_matching_and_ends_with_the_odd_one(tmp_path):
    a = save(tmp_path / "a", MODEL)
    right = save(tmp_path / "right", Conversion(MODEL, conversions.to_flax).tensors)
    wrong = save(tmp_path / "wrong", Conversion(MODEL | {SQUARE: MODEL[SQUARE].T}, conversions.to_flax).tensors)
    assert b"add --match" in command("diff", a, right, code=1).stderr
    assert on_terminal("diff", a, right, "--match").endswith(
        f"Same: {len(MODEL)} tensors equal in every value. Settings were not compared\n"
    )
    assert on_terminal("diff", a, wrong, "--match", code=1).splitlines()[-2:] == [
        f"Odd layout: {SQUARE}: not transposed, unlike 3 similar tensors",
        f'Different: 1 in an odd layout ("{SQUARE}"). Settings were not compared',
    ]
    done = command("diff", a, wrong, "--match", "--json", code=1)
    assert [row["name"] for row in json_lines(done.stdout) if "odd_layout" in row] == [SQUARE]
    [note] = ckptool.diff(a, wrong, match=True).notes
    assert note == f'"{SQUARE}" has an odd layout in B: not transposed, unlike 3 similar tensors'
    assert f"warning: {note}" in done.stderr.decode()
