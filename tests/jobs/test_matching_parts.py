"""Fused, split and stacked tensors against their parts."""

import numpy as np
import pytest

import ckptool
from tests.support.adapters import save_adapter
from tests.support.files import save
from tests.support.jobs import in_steps

LAYERS, EXPERTS, HIDDEN, INNER, GROUPS, HEAD, VOCABULARY = 3, 4, 48, 40, 2, 8, 100


def make_model(*, biases="random"):
    """Return a mixture of experts with grouped queries, one tensor for each projection."""
    random = np.random.default_rng(0)
    shapes = {"model.embed_tokens.weight": (VOCABULARY, HIDDEN)}
    model = {"model.norm.weight": np.ones(HIDDEN, "f4")}
    for layer in range(LAYERS):
        prefix = f"model.layers.{layer}"
        for letter, rows in (("q", HIDDEN), ("k", GROUPS * HEAD), ("v", GROUPS * HEAD), ("o", HIDDEN)):
            shapes[f"{prefix}.self_attn.{letter}_proj.weight"] = (rows, HIDDEN)
            if letter != "o":
                shapes[f"{prefix}.self_attn.{letter}_proj.bias"] = (rows,)
        for expert in range(EXPERTS):
            for word, shape in (("gate", (INNER, HIDDEN)), ("up", (INNER, HIDDEN)), ("down", (HIDDEN, INNER))):
                shapes[f"{prefix}.mlp.experts.{expert}.{word}_proj.weight"] = shape
        for norm in ("input_layernorm", "post_attention_layernorm"):
            model[f"{prefix}.{norm}.weight"] = np.ones(HIDDEN, "f4")
    for name, shape in shapes.items():
        model[name] = random.normal(size=shape).astype("f4") * (biases == "random" or len(shape) > 1)
    return model


def fuse(arrays, groups):
    grouped = [array.reshape(groups, -1, *array.shape[1:]) for array in arrays]
    return np.concatenate(grouped, axis=1).reshape(-1, *arrays[0].shape[1:])


def fuse_layers(model, *, groups=1, gate_groups=1, transposed=False):
    """Return the model with its QKV fused, and its experts fused and stacked."""
    fused = dict(model)
    for layer in range(LAYERS):
        prefix = f"model.layers.{layer}"
        for kind in ("weight", "bias"):
            qkv = fuse([fused.pop(f"{prefix}.self_attn.{letter}_proj.{kind}") for letter in "qkv"], groups)
            fused[f"{prefix}.self_attn.qkv_proj.{kind}"] = qkv
        experts = [
            [fused.pop(f"{prefix}.mlp.experts.{expert}.{word}_proj.weight") for word in ("gate", "up", "down")]
            for expert in range(EXPERTS)
        ]
        fused[f"{prefix}.mlp.experts.gate_up_proj"] = np.stack([fuse(three[:2], gate_groups) for three in experts])
        fused[f"{prefix}.mlp.experts.down_proj"] = np.stack([three[2] for three in experts])
    if transposed:
        fused |= {name: array.swapaxes(-1, -2) for name, array in fused.items() if array.ndim > 1 and "layers" in name}
    return fused


def to_megatron(model):
    """Return the model as Megatron's torch_dist has it: QKV by group, layers stacked, and a padded vocabulary."""
    fused = fuse_layers(model, groups=GROUPS)
    names = {
        "self_attn.qkv_proj.weight": "self_attention.linear_qkv.weight",
        "self_attn.qkv_proj.bias": "self_attention.linear_qkv.bias",
        "self_attn.o_proj.weight": "self_attention.linear_proj.weight",
        "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
        "post_attention_layernorm.weight": "pre_mlp_layernorm.weight",
        "mlp.experts.gate_up_proj": "mlp.experts.experts.linear_fc1.weight",
        "mlp.experts.down_proj": "mlp.experts.experts.linear_fc2.weight",
    }
    stacked = {
        f"decoder.layers.{new}": np.stack([fused[f"model.layers.{layer}.{old}"] for layer in range(LAYERS)])
        for old, new in names.items()
    }
    padding = np.random.default_rng(1).normal(size=(128 - VOCABULARY, HIDDEN)).astype("f4")
    stacked["embedding.word_embeddings.weight"] = np.concatenate([model["model.embed_tokens.weight"], padding])
    return stacked | {"decoder.final_layernorm.weight": model["model.norm.weight"]}


def hide_names(model):
    return {f"t{number}": model[name] for number, name in enumerate(sorted(model)) if "norm" not in name}


def swap(model, first, second):
    """Return the model with the tensors swapped whose names have these words."""
    return model | {
        name: model[name.replace(old, new)]
        for old, new in ((first, second), (second, first))
        for name in model
        if old in name
    }


FORMS = {
    "end to end": fuse_layers,
    "by group": lambda model: fuse_layers(model, groups=GROUPS),
    "interleaved and transposed": lambda model: fuse_layers(model, gate_groups=INNER, transposed=True),
    "cast": lambda model: {name: array.astype("f2") for name, array in fuse_layers(model).items()},
    "megatron": to_megatron,
}


@pytest.fixture(params=["in B", "in A"])
def compare(request, tmp_path):
    def compare(plain, fused, **options):
        np.savez(tmp_path / "plain.npz", **plain)
        if request.param == "in A":  # Pieces with a checksum are cut in another way than plain bytes.
            np.savez(fused_path := tmp_path / "fused.npz", **fused)
        else:
            fused_path = save(tmp_path / "fused.safetensors", {name: array.copy() for name, array in fused.items()})
        paths = [tmp_path / "plain.npz", fused_path]
        return ckptool.diff(*(paths if request.param == "in B" else paths[::-1]), match=True, **options)

    return compare


def list_faults(report):
    """Return the names, on both sides, of the rows that make a conversion wrong."""
    rows = [row for row in report if row.odd_layout or not (row.status == "same" or row.within_rounding is True)]
    return {name for row in rows if row.role == "weight" for name in (row.name, row.name_b)}


@pytest.mark.parametrize(("form", "biases"), [*((form, "random") for form in FORMS), ("megatron", "zero")])
def test_right_fusion_passes_and_covers_every_value(compare, form, biases):
    model = make_model(biases=biases)
    report = compare(model, FORMS[form](model))
    assert not list_faults(report)
    assert report.outcome.exit_code == 0
    assert sum(row.count for row in report if row.dtype_a and row.dtype_b) == sum(a.size for a in model.values())


@pytest.mark.parametrize("form", FORMS)
def test_parts_pair_under_unknown_names(compare, form):
    model = make_model()
    plain = {name: array for name, array in model.items() if "norm" not in name}
    report = compare(plain, hide_names(FORMS[form](model)))
    # Nothing says that the rows which B lacks of a nameless tensor were padding, so they are reported.
    faults = [row for row in report if row.name in list_faults(report) and row.status != "same"]
    assert [(row.status, row.index) for row in faults] in ([], [("only_a", "100:128")])
    assert not any(row.odd_layout for row in report)


@pytest.mark.parametrize("form", ["end to end", "interleaved and transposed", "megatron"])
def test_indexes_take_the_parts(compare, form):
    model = make_model()
    fused = FORMS[form](model)
    rows = [row for row in compare(model, fused) if row.layout == "part" and row.status == "same" and not row.part]
    assert len(rows) >= 3 * LAYERS * EXPERTS
    for row in rows:
        whole, part, index = (row.name, row.name_b, row.index) if row.index else (row.name_b, row.name, row.index_b)
        taken = eval(f"array[{index}]", {"array": fused[whole]})
        assert np.array_equal(taken.T if "transposed" in form else taken, model[part])


@pytest.mark.parametrize("form", ["end to end", "interleaved and transposed"])
def test_both_sides_may_be_fused_in_different_ways(compare, form):
    model = make_model()
    assert not list_faults(compare(FORMS[form](model), to_megatron(model)))
    assert list_faults(compare(FORMS[form](model), to_megatron(swap(model, "k_proj", "v_proj"))))


@pytest.mark.parametrize("form", ["interleaved and transposed", "megatron"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("1.self_attn.k_proj", "1.self_attn.v_proj"),
        ("k_proj", "v_proj"),
        ("gate_proj", "up_proj"),
        ("0.mlp.experts.0.", "0.mlp.experts.2."),
        ("experts.1.", "experts.2."),
        ("layers.0.", "layers.2."),
    ],
)
def test_swapped_parts_are_named(compare, form, first, second):
    model = make_model()
    report = compare(model, FORMS[form](swap(model, first, second)))
    named = [name for name in list_faults(report) if name in model]
    assert report.outcome.exit_code == 1
    assert any(first in name for name in named)
    assert any(second in name for name in named)
    assert all(first in name or second in name for name in named)


def test_part_unlike_its_kin_is_named_whatever_the_fused_name(compare):
    model = make_model()
    fused = fuse_layers(swap(model, "0.self_attn.k_proj", "0.self_attn.v_proj"))
    faults = list_faults(compare(model, {name.replace("qkv_proj", "mixer"): array for name, array in fused.items()}))
    assert {name for name in faults if name in model} == {
        f"model.layers.0.self_attn.{letter}_proj.{kind}" for letter in "kv" for kind in ("weight", "bias")
    }


@pytest.mark.parametrize("form", ["end to end", "megatron"])
@pytest.mark.parametrize("name", ["0.self_attn.q_proj", "2.self_attn.v_proj", "1.mlp.experts.1.up_proj"])
def test_part_that_matches_nothing_is_named(compare, form, name):
    model = make_model()
    name = f"model.layers.{name}.weight"
    noise = np.random.default_rng(2).normal(size=model[name].shape).astype("f4")
    report = compare(model, FORMS[form](model | {name: noise}))
    assert report.outcome.exit_code == 1
    assert list_faults(report) & model.keys() == {name}


def test_rest_of_a_fused_tensor_is_reported(compare):
    model = make_model()
    report = compare({name: array for name, array in model.items() if "v_proj" not in name}, fuse_layers(model))
    assert report.outcome.exit_code == 1
    assert {(row.name.split(".", 3)[3], row.index) for row in report if row.status != "same"} == {
        ("self_attn.qkv_proj.weight", "64:80"),
        ("self_attn.qkv_proj.bias", "64:80"),
    }


def test_vocabulary_that_was_cut_short_is_no_padding(tmp_path):
    rows = np.random.default_rng(0).normal(size=(128, 16)).astype("f4")
    np.savez(tmp_path / "a.npz", **{"embed_tokens.weight": rows})
    np.savez(tmp_path / "b.npz", **{"embed_tokens.weight": rows[:100]})
    assert [row.status for row in ckptool.diff(tmp_path / "a.npz", tmp_path / "b.npz", match=True)] == ["shape"]


def test_kernels_with_an_axis_for_heads_are_not_cut(compare):
    random = np.random.default_rng(0)
    query, out = random.normal(size=(4, 32, 4, 8)), random.normal(size=(4, 4, 8, 32))
    plain = {f"blocks.{layer}.q.weight": query[layer].reshape(32, 32).T for layer in range(4)}
    plain |= {f"blocks.{layer}.o.weight": out[layer].reshape(32, 32).T for layer in range(4)}
    assert not list_faults(compare(plain, {"scan/first/kernel": query, "scan/second/kernel": out}))
    unrolled = {f"first{layer}": query[layer] for layer in range(4)} | {f"last{n}": out[n] for n in range(4)}
    assert list_faults(compare(plain, unrolled | {"extra": np.arange(5.0)})) - {None} == {"extra"}


@pytest.mark.parametrize("join", [np.stack, np.concatenate])
@pytest.mark.parametrize(("name", "words"), [("attn.qkv", ["q", "k", "v"]), ("experts", ["e.0", "e.1", "e.2"])])
def test_order_counts_on_a_new_axis_as_on_an_old_one(compare, join, name, words):
    arrays = np.random.default_rng(0).normal(size=(3, 24, 32))
    plain = {f"{word}.weight": array for word, array in zip(words, arrays, strict=True)}
    assert not list_faults(compare(plain, {name: join(list(arrays))}))
    assert list_faults(compare(plain, {name: join(list(arrays[[0, 2, 1]]))})) == {name, *list(plain)[1:]}


def test_parts_resume_from_a_state(tmp_path):
    model = make_model()
    a, b = save(tmp_path / "a.safetensors", model), save(tmp_path / "b.safetensors", to_megatron(model))
    whole = ckptool.diff(a, b, match=True)
    resumed, runs = in_steps(lambda run: ckptool.diff(a, b, match=True, run=run), tmp_path / "state", 100_000)
    assert runs > 5
    assert resumed == whole


def test_part_without_an_index_is_described(compare):
    model = make_model()
    name = "model.layers.1.self_attn.k_proj.weight"
    [row] = [row for row in compare(model, to_megatron(model)) if name in (row.name, row.name_b)]
    side = "B" if row.name == name else "A"
    assert (row.index, row.index_b, row.part) == (None, None, f"rows 24:32 in each of 2 groups of {side}[1]")


@pytest.mark.parametrize(("times", "update"), [(1, "held"), (0, "missing")])
def test_update_of_a_fused_tensor_is_sought_in_its_parts(tmp_path, times, update):
    draw = np.random.default_rng(0).standard_normal
    weight, down, up = draw((96, 32), "f4"), draw((4, 32), "f4"), draw((96, 4), "f4") / 100
    base = save(tmp_path / "base/model.safetensors", {"attn.qkv.weight": weight})
    factors = {"attn.qkv.lora_A.weight": down, "attn.qkv.lora_B.weight": up}
    adapter = save_adapter(tmp_path / "lora", factors, r=4, lora_alpha=4, target_modules=["qkv"])
    parts = np.split((weight + times * up @ down).astype("f2"), 3)
    split = save(tmp_path / "b.safetensors", {f"attn.{x}.weight": part for x, part in zip("qkv", parts, strict=True)})
    assert [row.update for row in ckptool.diff(base, split, adapter=adapter, match=True)] == [update] * 3


@pytest.mark.parametrize(("prefix", "norm_count"), [("layers", 1), ("decoder.layers", 4)])
def test_a_stack_may_have_the_size_of_the_parts_of_another(compare, prefix, norm_count):
    random = np.random.default_rng(0)
    shapes = {f"{letter}_norm.weight": (HIDDEN,) for letter in "abcd"[:norm_count]}
    shapes |= {"up.bias": (LAYERS * HIDDEN,), "up.weight": (LAYERS * HIDDEN, HIDDEN)}
    stacks = {name: random.normal(size=(LAYERS, *shape)).astype("f4") for name, shape in shapes.items()}
    plain = {f"layers.{layer}.{name}": stack[layer] for name, stack in stacks.items() for layer in range(LAYERS)}
    assert compare(plain, {f"{prefix}.{name}": stack for name, stack in stacks.items()}).exit_code == 0


def test_the_counters_of_the_tflite_converter_are_no_order(compare):
    random = np.random.default_rng(0)
    gates = random.normal(size=(4, INNER, HIDDEN)).astype("f4")
    plain = {f"arith.constant{number or ''}": gate for number, gate in enumerate(gates[::-1])}
    plain |= {f"tfl.pseudo_qconst{number + 1}": gate**3 for number, gate in enumerate(gates[::-1])}
    fused = {"lstm.kernel": np.concatenate(gates), "lstm.recurrent_kernel": np.concatenate(gates**3)}
    assert compare(plain, fused).exit_code == 0
