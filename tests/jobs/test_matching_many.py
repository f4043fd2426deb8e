"""`diff` with `match=True` does work in proportion to the tensors that it is asked about."""

import ml_dtypes
import numpy as np
import pytest

import ckptool
from ckptool.jobs.diff.matching import by_value, samples
from ckptool.pipeline.engine import Engine
from tests.support import conversions
from tests.support.conversions import Conversion, make_model
from tests.support.files import save
from tests.support.jobs import in_steps

COUNT = 1500
DEEP_MODEL = make_model(layers=40)


def draw(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def save_both(folder, a, b):
    """Give the paths, and the name in B of each tensor of A."""
    names_a = [f"layers.{number}.weight" for number in range(len(a))]
    names_b = [f"t{number}" for number in np.random.default_rng(1).permutation(len(b))]
    path_a = save(folder / "a", dict(zip(names_a, a, strict=True)))
    path_b = save(folder / "b", dict(sorted(zip(names_b, b, strict=True))))
    return (path_a, path_b), dict(zip(names_a, names_b, strict=True))


def partners(rows):
    return {row.name: row.name_b for row in rows if row.dtype_a and row.dtype_b}


@pytest.fixture
def combinations(monkeypatch):
    """Give a list that gets the number of combinations of each exhaustive search."""
    counts = []
    measure = by_value._measure_best_layout

    def count(*arguments):
        distances = measure(*arguments)
        counts.append(distances.size)
        return distances

    monkeypatch.setattr(by_value, "_measure_best_layout", count)
    return counts


@pytest.fixture
def sampled(monkeypatch):
    """Give a list that gets the name of each tensor that is sampled."""
    names = []

    def read_samples(engine, key, tensors, wanted):
        names.extend(tensors)
        return samples.read_samples(engine, key, tensors, wanted)

    monkeypatch.setattr(by_value, "read_samples", read_samples)
    return names


VALUES = {
    "normal": draw(COUNT, 8, 12),
    "near one": 1 + draw(COUNT, 96) / 10,
    "copies of a few, trained a little": np.repeat(draw(COUNT // 30, 96, seed=2), 30, axis=0) + draw(COUNT, 96) / 20,
    "in both corners": draw(COUNT, 30, 30),
}


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_cast_tensors_are_paired_without_trying_every_combination(tmp_path, combinations, kind, dtype):
    paths, expected = save_both(tmp_path, VALUES[kind], [values.T.astype(dtype) for values in VALUES[kind]])
    assert partners(ckptool.diff(*paths, match=True)) == expected
    assert sum(combinations) < 20 * COUNT


@pytest.mark.parametrize("factors", [3, np.geomspace(0.1, 10, COUNT, dtype=np.float32).reshape(-1, 1, 1)])
def test_scaled_tensors_are_paired_without_trying_every_combination(tmp_path, combinations, factors):
    paths, expected = save_both(tmp_path, VALUES["normal"], factors * VALUES["normal"] + 1)
    assert partners(ckptool.diff(*paths, match=True)) == expected
    assert sum(combinations) < 20 * COUNT


def test_the_search_among_unrelated_tensors_gives_up(tmp_path, combinations):
    paths, _ = save_both(tmp_path, draw(COUNT, 96), draw(COUNT, 96, seed=5))
    assert not partners(ckptool.diff(*paths, match=True))
    assert sum(combinations) <= 3 * 128 * COUNT


def test_small_reordered_pairs_are_read_in_bundles_across_stops(tmp_path, monkeypatch):
    a = draw(512, 3, 4, 5)
    b = a.transpose(0, 3, 1, 2).copy()
    b[77, 4, 1, 2] += 0.01
    paths, expected = save_both(tmp_path, a, b)
    unit_counts = []
    fold = Engine.fold
    monkeypatch.setattr(Engine, "fold", lambda *given: unit_counts.append(len(given[-1])) or fold(*given))
    rows, _ = in_steps(lambda run: ckptool.diff(*paths, match=True, run=run), tmp_path / "state", 100_000)
    assert partners(rows) == expected
    assert [(row.name, row.where) for row in rows if row.changed] == [("layers.77.weight", (4, 1, 2))]
    assert max(unit_counts) == 512 / 128


def test_one_selected_tensor_is_sought_only_among_those_of_its_size(tmp_path, sampled):
    values = [*draw(COUNT, 40), *draw(3, 50)]
    paths, expected = save_both(tmp_path, values, values)
    name = f"layers.{COUNT}.weight"
    assert partners(ckptool.diff(*paths, name, match=True)) == {name: expected[name]}
    assert len(sampled) < 10


def test_a_selected_tensor_with_a_known_name_needs_only_its_neighbours(tmp_path, sampled):
    a = {f"layers.{number}.weight": values for number, values in enumerate(draw(COUNT, 6, 6))}
    b = {f"layers_{number}/kernel": values.T for number, values in enumerate(a.values())}
    [row] = ckptool.diff(a, b, "layers.700.weight", match=True)
    assert (row.name_b, row.layout, row.status) == ("layers_700/kernel", "transposed", "same")
    assert len(sampled) < 200


@pytest.mark.parametrize("scheme", [conversions.to_flax, conversions.to_keras, conversions.to_opaque])
def test_a_selected_tensor_has_the_row_that_it_has_among_all(scheme):
    right, odd, zeroed, swapped, lost = (f"model.layers.{n}.self_attn.o_proj.weight" for n in (3, 9, 15, 21, 27))
    far = "model.layers.39.self_attn.o_proj.weight"
    model = DEEP_MODEL
    faults = {odd: model[odd].T, zeroed: 0 * model[zeroed], swapped: model[far], far: model[swapped]}
    converted = Conversion(model | faults, scheme)
    del converted.tensors[converted.names[lost]]
    whole = {row.name: row for row in ckptool.diff(model, converted.tensors, match=True)}
    assert (whole[right].status, bool(whole[odd].odd_layout)) == ("same", True)
    for name in (right, odd, zeroed, swapped, lost):
        [row] = ckptool.diff(model, converted.tensors, name, match=True)
        found, expected = ((r.name_b, r.status, r.layout, bool(r.odd_layout)) for r in (row, whole[name]))
        assert found == expected


def test_gemmas_norms_get_the_names_that_the_others_leave():
    names = {"post_attention_layernorm": "post_attention_norm", "pre_feedforward_layernorm": "ffn_norm"}
    expected = {f"model.layers.0.{a}.weight": f"blk.0.{b}.weight" for a, b in names.items()}
    a, b = dict.fromkeys(expected, np.zeros(8)), dict.fromkeys(expected.values(), np.ones(8))
    assert partners(ckptool.diff(a, b, match=True)) == expected


def test_many_embedding_tables_are_not_tried_as_each_others_padding(tmp_path, monkeypatch):
    tables = [draw(rows, 8, seed=rows) for rows in range(10, 310)]
    a = save(tmp_path / "a", {f"embeddings.{number}.weight": table for number, table in enumerate(tables)})
    b = save(tmp_path / "b", {f"t{number}": table for number, table in enumerate([draw(3, 7), *tables[1:]])})
    asked = []
    monkeypatch.setattr(ckptool.Tensor, "shape", property(lambda tensor: asked.append(1) or tensor.entry.shape))
    expected = {f"embeddings.{number}.weight": f"t{number}" for number in range(1, len(tables))}
    assert partners(ckptool.diff(a, b, match=True)) == expected
    assert len(asked) < len(tables) ** 2 / 2
