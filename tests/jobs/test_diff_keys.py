"""`diff` with `keys=True` says why names and shapes differ, and its command gives the tensors that B asks for."""

import re
import shlex
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
from safetensors.numpy import load_file

import ckptool
from ckptool.jobs.diff import rule_search
from tests.support.files import save
from tests.support.jobs import command
from tests.support.terminal import on_terminal, unwrap

LAYER = {
    "attn.q.weight": (4, 4),
    "attn.k.weight": (4, 4),
    "mlp.gate.weight": (6, 4),
    "mlp.up.weight": (6, 4),
    "mlp.down.weight": (4, 6),
    "norm.weight": (4,),
    "norm.bias": (4,),
}


def make(shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def make_model(layers=6):
    blocks = {f"model.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in LAYER.items()}
    return make({"model.embed_tokens.weight": (9, 4), **blocks, "lm_head.weight": (9, 4)})


MODEL = make_model()


def renamed(pattern, replacement, tensors=MODEL):
    return {re.sub(pattern, replacement, name): values for name, values in tensors.items()}


def transposed(ending, tensors=MODEL):
    return {name: values.T.copy() if name.endswith(ending) else values for name, values in tensors.items()}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mend(tmp_path, a, b, **options):
    """What the proposed command writes."""
    report = ckptool.diff(save(tmp_path / "a.safetensors", a), b, keys=True, **options)
    assert report.exit_code == 1
    _, _, source, output, *words = shlex.split(report.command)
    keywords = {}
    for flag, value in zip(words[::2], words[1::2], strict=True):
        keywords.setdefault(flag.removeprefix("--"), []).append(value)
    ckptool.export(source, output, force=True, **keywords)
    return load_file(output)


def causes(a, b):
    return "\n".join(ckptool.diff(a, b, keys=True).notes)


CHANGES = {
    "prefix": lambda t: renamed("^", "module.", t),
    "prefix twice": lambda t: renamed("^", "model.model.", t),
    "prefix of some": lambda t: renamed(r"^model\.", "", t),
    "inner wrapper": lambda t: renamed(r"(\d)\.", r"\1._orig_mod.", t),
    "unknown inner wrapper": lambda t: renamed(r"\.mlp\.", ".mlp.inner.", t),
    "blocks": lambda t: renamed(r"layers\.", "h.", t),
    "module": lambda t: renamed(r"\.attn\.", ".attention.", t),
    "layer": lambda t: renamed(r"\.down\.", ".w2.", t),
    "head": lambda t: renamed("lm_head", "output", t),
    "transposed": lambda t: transposed("up.weight", t),
}


@pytest.mark.parametrize("name", CHANGES)
def test_each_cause_is_mended_on_either_side(tmp_path, name):
    changed = CHANGES[name](MODEL)
    np.testing.assert_equal(mend(tmp_path, changed, MODEL), MODEL)
    np.testing.assert_equal(mend(tmp_path, MODEL, changed), changed)


def test_causes_are_mended_together(tmp_path):
    a = renamed(r"norm\.weight", "norm.gamma", renamed(r"norm\.bias", "norm.beta"))
    for name in ("transposed", "head", "module", "blocks", "inner wrapper", "prefix of some", "prefix"):
        a = CHANGES[name](a)
    a |= {"module.position_ids": np.arange(5), "module.bn.num_batches_tracked": np.array(3)}
    a |= {"optimizer.state.0.exp_avg": np.ones(4, np.float32)}
    np.testing.assert_equal(mend(tmp_path, a, MODEL), MODEL)


def test_rules_for_very_many_tensors_cover_those_that_only_late_layers_have(tmp_path):
    shapes = {f"layers.{layer}.experts.{number}.weight": (2,) for layer in range(12) for number in range(500)}
    b = make(shapes | {"layers.11.extra.weight": (3,)})
    a = renamed("^", "module.", renamed("experts", "moe", renamed("extra", "more", b)))
    np.testing.assert_equal(mend(tmp_path, a, b), b)


@pytest.mark.parametrize("odd", ["a=b", "it's", "x+(y", "back\\1", "$(id)", "`top=1`", "tab\there", '"q"', "名"])
def test_names_stay_text(tmp_path, odd):
    changed = {f"{odd}.{name}": values for name, values in MODEL.items()}
    np.testing.assert_equal(mend(tmp_path, changed | {f"{odd}.position_ids": np.arange(3)}, MODEL), MODEL)
    np.testing.assert_equal(mend(tmp_path, MODEL, changed), changed)


def test_the_command_keeps_the_users_options(tmp_path):
    other = {name: values + 1 for name, values in MODEL.items()}
    both = renamed("^", "teacher.") | renamed("^", "student.", other)
    assert ckptool.diff(both, MODEL, keys=True).renames == []
    np.testing.assert_equal(mend(tmp_path, both, MODEL, select="student.*"), other)
    np.testing.assert_equal(mend(tmp_path, both, MODEL, exclude="student.*"), MODEL)

    wrapped = renamed("^", "module.")
    first = {name: values for name, values in MODEL.items() if ".0." in name}
    np.testing.assert_equal(mend(tmp_path, wrapped, MODEL, select="model.layers.0.*"), first)
    with_buffer = {"module.running_mean": np.ones(3)} | wrapped
    np.testing.assert_equal(mend(tmp_path, with_buffer, MODEL, role="weight"), MODEL)
    a = renamed("gate", "w1", renamed("up", "w3", transposed("q.weight", wrapped)))
    np.testing.assert_equal(mend(tmp_path, a, MODEL, rename="w1=gate", transpose="module.*.q.weight"), MODEL)


def test_an_average_beside_the_model_is_left_out(tmp_path):
    average = {f"ema.{name}": values + 1 for name, values in MODEL.items()}
    np.testing.assert_equal(mend(tmp_path, renamed("^", "state_dict.") | average, MODEL), MODEL)


def test_square_weights_are_transposed_only_where_that_is_known(tmp_path):
    gpt2 = make({"h.0.attn.c_attn.weight": (4, 12), "h.0.attn.c_proj.weight": (4, 4)})
    np.testing.assert_equal(mend(tmp_path, transposed("weight", gpt2), gpt2), gpt2)
    assert "square weights" in causes(transposed("up.weight"), MODEL)


def test_the_layers_of_a_sequence_are_renumbered_only_in_their_order(tmp_path):
    def sequence(numbers, shapes):
        return make({f"net.{number}.weight": shape for number, shape in zip(numbers, shapes, strict=True)})

    shapes = [(3, 2), (4, 3), (5, 4)]
    b = sequence([0, 2, 4], shapes)
    np.testing.assert_equal(mend(tmp_path, sequence([0, 1, 2], shapes), b), b)
    alike = [(3, 3)] * 3
    assert ckptool.diff(sequence([0, 1, 2], alike), sequence([0, 2, 4], alike), keys=True).renames == []


def test_where_shapes_cannot_tell_it_points_to_match():
    report = ckptool.diff(renamed("gate", "w1", renamed("up", "w3")), MODEL, keys=True)
    assert report.renames == []
    assert "`match=True`" in report.notes[-1]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({"module.x.weight": (2, 3)}, {"x.weight": (4, 5)}),
        ({"fc.weight": (2, 3), "fc.bias": (2,)}, {"head.weight": (2, 3), "head.bias": (5,)}),
        ({"ln.weight": (2,)}, {"bn.weight": (2,), "bn.running_mean": (2,)}),
        ({"cls.dense.weight": (4, 4), "cls.norm.weight": (4,)}, {"pooler.dense.weight": (4, 4)}),
        ({"h.0.a.weight": (2,), "h.0.b.weight": (3,)}, {"h.1.a.weight": (2,), "h.1.b.weight": (3,)}),
        ({"module.x.weight": (2,), "module.y": (3,), "y": (4,)}, {"x.weight": (2,)}),
    ],
)
def test_no_rule_is_proposed_on_weak_evidence_or_if_names_would_collide(a, b):
    assert ckptool.diff(make(a), make(b), keys=True).renames == []


def test_no_rule_is_proposed_for_another_model_that_shares_a_shape():
    blocks = {f"encoder.block.{layer}.{name}.weight": (7, 7) for layer in range(4) for name in "abc"}
    assert (
        ckptool.diff(
            MODEL, make(blocks | {"encoder.embed_tokens.weight": (9, 4), "shared.weight": (9, 4)}), keys=True
        ).renames
        == []
    )


def test_weights_without_a_place_are_never_dropped(tmp_path):
    np.testing.assert_equal(mend(tmp_path, renamed("^", "module."), make_model(layers=2)), MODEL)
    assert "no rename" in causes(MODEL, make_model(layers=2))


def test_it_says_what_no_rename_can_mend(tmp_path):
    headless = {name: values for name, values in MODEL.items() if name != "lm_head.weight"}
    tied = headless | {"lm_head.weight": MODEL["model.embed_tokens.weight"]}
    assert '"lm_head.weight" is tied to "model.embed_tokens.weight"' in causes(headless, tied)
    assert "may be tied" in causes(headless, save(tmp_path / "b", MODEL))
    assert "tied" not in causes(headless, MODEL)

    larger = MODEL | make({"model.embed_tokens.weight": (11, 4), "lm_head.weight": (11, 4)})
    report = ckptool.diff(renamed("^", "module."), larger, keys=True)
    assert report.renames == [r"^module\.="]
    assert "resized, with 9 rows in A and 11 in B" in report.notes[1]
    assert "counters" in causes(MODEL, MODEL | {"bn.num_batches_tracked": np.array(0)})
    assert "makes itself" in causes(MODEL, MODEL | {"model.position_ids": np.arange(3)})


def test_values_and_dtypes_make_no_difference_and_none_is_read(tmp_path, reads):
    a = ckptool.open(save(tmp_path / "a", MODEL))
    reads.clear()
    report = ckptool.diff(a, {name: np.zeros(values.shape, np.float16) for name, values in MODEL.items()}, keys=True)
    assert ({row.status for row in report}, report.exit_code, report.renames, reads) == ({"same"}, 0, [], [])


def test_a_cut_file_is_no_pass(tmp_path):
    save(tmp_path / "a", MODEL)
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes()[:-9])
    assert ckptool.diff("a", MODEL, keys=True).exit_code == 2


@pytest.mark.parametrize("options", [{"match": True}, {"atol": 1}])
def test_options_about_values_are_refused(options):
    with pytest.raises(ckptool.UsageError, match="reads no values"):
        ckptool.diff(MODEL, MODEL, keys=True, **options)


def test_a_pipe_gets_the_rules_and_a_terminal_the_command(tmp_path):
    save(tmp_path / "a", renamed("^", "module."))
    save(tmp_path / "b", MODEL)
    *_, rule, verdict = command("diff", "a", "b", "--keys", code=1).stderr.decode().splitlines()
    assert (rule, verdict) == (r"--rename '^module\.='", "Different: 44 only in A, 44 only in B")
    shown = unwrap(on_terminal("diff", "a", "b", "--keys", code=1, columns=80))
    assert re.search(r"model\.layers\.\{0\.\.5\}\.attn\.q\.weight +missing +6 +\[4, 4\]", shown)
    assert r"ckptool export a mended.safetensors --rename '^module\.='" in shown


def test_it_does_without_numpy(tmp_path):
    save(tmp_path / "a", renamed("^", "module."))
    save(tmp_path / "b", MODEL)
    line = [sys.executable, "-X", "importtime", "-m", "ckptool", "diff", "a", "b", "--keys"]
    stderr = subprocess.run(line, capture_output=True, text=True, check=False).stderr
    assert "--rename" in stderr
    assert "numpy" not in stderr


def test_thousands_of_unlike_names_take_few_passes(tmp_path, monkeypatch):
    words = ["".join(letters) for letters in product("abcdefghijklm", repeat=3)]
    a = save(tmp_path / "a", make({f"a{word}.{word}.weight": (2,) for word in words}))
    b = save(tmp_path / "b", make({f"b{word}.{word}.weight": (2,) for word in words[1:]}))
    passes, count_kinds = [], rule_search._count_kinds
    monkeypatch.setattr(rule_search, "_count_kinds", lambda *args: passes.append(1) or count_kinds(*args))
    assert ckptool.diff(a, b, keys=True).exit_code == 1
    assert 0 < len(passes) < 100
