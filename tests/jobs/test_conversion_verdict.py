"""`diff` with `match=True` exits with 0 for a right conversion, and with 1 and the tensor's name for a wrong one."""

import gguf
import ml_dtypes
import numpy as np
import pytest

import ckptool
from tests.support.files import save
from tests.support.jobs import command, in_steps
from tests.support.terminal import on_terminal

RNG = np.random.default_rng(0)
UP, DOWN, EMBEDDING = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight", "embed_tokens.weight"
GGUF_NAMES = {UP: "blk.0.ffn_up.weight", DOWN: "blk.0.ffn_down.weight", EMBEDDING: "token_embd.weight"}
TYPES = ["Q8_0", "Q5_1", "Q4_0", "MXFP4", "TQ2_0"]


def draw(*shape):
    return (RNG.standard_t(6, shape) * 0.05).astype(np.float32)


MODEL = {UP: draw(256, 256), DOWN: draw(256, 256), EMBEDDING: draw(8, 256)}


def write_gguf(path, tensors, kind="F32", architecture="qwen2", token_count=0):
    writer = gguf.GGUFWriter(path, architecture)
    if token_count:
        writer.add_token_list([str(number) for number in range(token_count)])
    for name, values in tensors.items():
        dtype = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(GGUF_NAMES.get(name, name), gguf.quantize(values, dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def faults(a, b, **options):
    """Return the names that make B wrong, having checked that the verdict and the exit code agree with them."""
    report = ckptool.diff(a, b, match=True, **options)
    wrong = [row.name for row in report if row.status != "same" and not (row.within_rounding is True or row.excused)]
    assert (report.exit_code, report.verdict.startswith("Same")) == (int(bool(wrong)), not wrong)
    assert not wrong or f'"{wrong[0]}"' in report.verdict
    return set(wrong)


@pytest.mark.parametrize("kind", [*TYPES, "F16", "BF16"])
def test_a_right_gguf_passes_in_both_directions(tmp_path, kind):
    model = MODEL | {UP: MODEL[UP] * np.logspace(-9, 0, 256, dtype=np.float32)[:, None]}
    converted = write_gguf(tmp_path / "b.gguf", model | {"rope_freqs.weight": draw(8)}, kind)
    assert faults(model, converted) == faults(converted, model) == set()


def with_row(values, row):
    return np.concatenate([values[:100], row[None], values[101:]])


MISTAKES = {
    "swapped": lambda values: MODEL[DOWN],
    "zeroed": np.zeros_like,
    "doubled": lambda values: values * 2,
    "one row zeroed": lambda values: with_row(values, np.zeros_like(values[0])),
    "one row of garbage": lambda values: with_row(values, draw(256) * 20),
}


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("kind", [*TYPES, "F16"])
def test_a_mistake_shows_through_the_noise(tmp_path, kind, mistake):
    converted = write_gguf(tmp_path / "b.gguf", MODEL | {UP: MISTAKES[mistake](MODEL[UP])}, kind)
    assert faults(MODEL, converted) == {UP}


def test_a_scaling_below_the_noise_is_no_rounding(tmp_path):
    assert faults(MODEL, write_gguf(tmp_path / "b.gguf", MODEL | {UP: MODEL[UP] * 1.07}, "Q4_0")) == {UP}


def test_stretches_are_judged_across_stops(tmp_path):
    a = save(tmp_path / "a.safetensors", MODEL)
    b = write_gguf(tmp_path / "b.gguf", MODEL | {UP: MISTAKES["one row zeroed"](MODEL[UP])}, "Q4_0")
    rows, _ = in_steps(lambda run: ckptool.diff(a, b, match=True, run=run), tmp_path / "state", block_bytes=200_000)
    assert {row.name: row.within_rounding for row in rows} == {UP: False, DOWN: True, EMBEDDING: True}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("scale", [1, 1e-4, 1e-9, 1e-39])
def test_a_cast_passes_down_to_underflow(dtype, scale):
    values = MODEL[UP] * np.float32(scale)
    assert faults({"w": values}, {"w": values.astype(dtype)}) == set()


def test_one_step_of_training_does_not_pass_for_a_cast():
    base = MODEL[UP].astype(ml_dtypes.bfloat16)
    tuned = base.copy()
    tuned.view(np.uint16)[3, 3] += 1
    assert faults({"w": tuned}, {"w": base.astype(np.float32)}) == {"w"}


def test_an_outlier_does_not_hide_the_other_values_of_a_cast():
    a, b = draw(2, 4096) / 5
    a[0] = b[0] = 100.24
    assert faults({"w": a}, {"w": b.astype(ml_dtypes.bfloat16)}) == {"w"}


@pytest.mark.parametrize("is_reversed", [False, True])
def test_a_head_needs_no_partner_only_if_it_is_a_copy(is_reversed):
    untied = with_row(MODEL[UP], draw(256))
    for head, expected in [(MODEL[UP], set()), (MODEL[UP].copy(), set()), (untied, {"lm_head.weight"})]:
        sides = [{EMBEDDING: MODEL[UP], "lm_head.weight": head}, {EMBEDDING: MODEL[UP]}]
        assert faults(*(sides[::-1] if is_reversed else sides)) == expected


def test_a_norm_that_merely_equals_another_needs_a_partner():
    model = {f"layers.{number}.norm.weight": np.ones(8, np.float32) for number in range(3)}
    assert faults(model, dict(list(model.items())[:2])) == {"layers.2.norm.weight"}


def test_only_buffers_that_training_has_set_need_a_partner():
    extras = {"position_ids": np.arange(9), "bn.num_batches_tracked": np.array(3), "bn.running_mean": draw(9)}
    assert faults(MODEL | extras, MODEL) == {"bn.running_mean"}


def test_a_pooler_may_be_left_out_of_an_export_without_a_classifier(tmp_path):
    pooler, classifier = {"pooler.dense.weight": draw(4, 32)}, {"classifier.weight": draw(2, 32)}
    assert faults(MODEL | pooler, write_gguf(tmp_path / "b.gguf", MODEL)) == set()
    assert faults(MODEL | pooler, MODEL) == set(pooler)
    assert faults(MODEL | pooler | classifier, write_gguf(tmp_path / "c.gguf", MODEL | classifier)) == set(pooler)


@pytest.mark.parametrize(("architecture", "shift"), [("gemma", 1), ("qwen2", 0)])
@pytest.mark.parametrize("added", [0, 1])
def test_norms_have_one_added_exactly_where_llama_cpp_expects_it(tmp_path, architecture, shift, added):
    norm = draw(256)
    converted = write_gguf(tmp_path / "b.gguf", MODEL | {"output_norm.weight": norm + added}, "F16", architecture)
    expected = set() if added == shift else {"model.norm.weight"}
    assert faults(MODEL | {"model.norm.weight": norm}, converted) == expected


@pytest.mark.parametrize(
    ("token_count", "factor", "expected"), [(6, 1, set()), (8, 1, {EMBEDDING}), (6, 2, {EMBEDDING})]
)
def test_an_embedding_may_be_cut_to_the_vocabulary(tmp_path, token_count, factor, expected):
    tensors = MODEL | {EMBEDDING: MODEL[EMBEDDING][:6] * factor}
    assert faults(MODEL, write_gguf(tmp_path / "b.gguf", tensors, "Q8_0", token_count=token_count)) == expected


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_folded_batch_norm_is_checked(is_whole):
    kernel, (scale, shift, mean, variance) = draw(8, 3, 3, 3), 1 + 3 * np.abs(draw(4, 8))
    norm = {"bn.weight": scale, "bn.bias": shift, "bn.running_mean": mean, "bn.running_var": variance}
    factors = scale / np.sqrt(variance + np.float32(1e-5))
    folded = {"Conv_1": kernel * factors[:, None, None, None], "Conv_2": shift - mean * factors * is_whole}
    wrong = faults(MODEL | {"conv.weight": kernel} | norm, MODEL | folded)
    assert not wrong if is_whole else "bn.running_mean" in wrong


def test_a_state_space_model_has_its_decay_stored_as_such(tmp_path):
    name, logarithms = "backbone.layers.0.mixer.A_log", draw(64, 32)
    for stored, expected in [(-np.exp(logarithms), set()), (logarithms, {name})]:
        converted = write_gguf(tmp_path / "b.gguf", MODEL | {"blk.0.ssm_a": stored}, architecture="mamba")
        assert faults(MODEL | {name: logarithms}, converted) == expected


def test_the_verdict_counts_what_was_not_selected():
    assert "Not selected: 2 tensors" in ckptool.diff(MODEL, MODEL, UP, match=True).verdict


def test_the_command_hides_what_needs_no_partner_and_counts_it(tmp_path):
    a = save(tmp_path / "a.safetensors", MODEL | {"a.position_ids": np.arange(9), "b.position_ids": np.arange(7)})
    b = write_gguf(tmp_path / "b.gguf", MODEL, "Q4_0")
    last_line = command("diff", a, b, "--match").stderr.decode().splitlines()[-1]
    assert last_line == ckptool.diff(a, b, match=True).verdict
    assert "not compared: 2 buffers" in last_line
    assert "position_ids" not in on_terminal("diff", a, b, "--match")
