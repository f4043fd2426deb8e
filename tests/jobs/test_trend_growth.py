"""The rule that tells a diverging weight from one that is learning."""

import math

import numpy as np
import pytest

from ckptool.jobs.trend.growth import GrowthRule, TensorNorm
from tests.support.cases import FIXTURES

SCHEDULES = [
    list(range(1, 13)),
    list(range(12)),
    list(range(5, 65, 5)),
    list(range(50_000, 56_000, 500)),
    [1, 2, 4, 8, 12, 16, 20, 32, 40, 50, 64, 70],
]
schedules = pytest.mark.parametrize("steps", SCHEDULES, ids=lambda steps: f"{steps[0]}-{steps[-1]}")


def find_onsets(steps, sizes_at):
    """The step at which each tensor with an alert began to grow."""
    rule = GrowthRule()
    onsets = {}
    for place, step in enumerate(steps):
        for name, length in rule.find_rises(step, sizes_at(place, step)).items():
            onsets.setdefault(name, steps[place + 1 - length])
    return onsets


def matrix(rms):
    return TensorNorm(64 * rms, 64 * 64, is_matrix=True, is_weight=True)


def vector(rms, is_weight=True):
    return TensorNorm(8 * rms, 64, is_matrix=False, is_weight=is_weight)


def calm_model(place):
    jitters = np.random.default_rng(place).normal(1, 0.001, 4)
    return {f"w{number}": matrix(0.02 * jitter * (1 + 0.001 * place)) for number, jitter in enumerate(jitters)}


@schedules
@pytest.mark.parametrize("onset", [1, 2, 3, 6])
@pytest.mark.parametrize("growth", [1.5, 2, 10, 1e6])
def test_exponential_growth_is_found_where_it_began(steps, onset, growth):
    def sizes_at(place, step):
        model = calm_model(place)
        return model | {"w0": matrix(model["w0"].l2 / 64 * growth ** max(0, place + 1 - onset))}

    assert find_onsets(steps, sizes_at) == {"w0": steps[onset]}


@pytest.mark.parametrize("onset", [1, 2, 3, 20])
@pytest.mark.parametrize("growth", [1.03, 1.15])
def test_slow_exponential_growth_is_found_where_it_began(onset, growth):
    def sizes_at(place, step):
        model = {name: matrix(0.02 * (1 + 1e-4 * place)) for name in ("w0", "w1", "w2")}
        return model | {"w0": matrix(model["w0"].l2 / 64 * growth ** max(0, place + 1 - onset))}

    steps = range(100, 6000, 100)
    assert find_onsets(steps, sizes_at) == {"w0": steps[onset]}


@schedules
@pytest.mark.parametrize("onset", [1, 2, 6, 11])
@pytest.mark.parametrize("jump", [6, 100])
def test_one_jump_is_found(steps, onset, jump):
    def sizes_at(place, step):
        model = calm_model(place)
        return model | {"w0": matrix(model["w0"].l2 / 64 * (jump if place >= onset else 1))}

    assert find_onsets(steps, sizes_at) == {"w0": steps[onset]}


@schedules
@pytest.mark.parametrize(("onset", "growth"), [(2, 3), (2, 100), (6, 1.5), (6, 100)])
def test_a_whole_model_that_explodes_is_found(steps, onset, growth):
    def sizes_at(place, step):
        return {
            name: matrix(size.l2 / 64 * growth ** max(0, place + 1 - onset)) for name, size in calm_model(place).items()
        }

    assert find_onsets(steps, sizes_at) == dict.fromkeys(calm_model(0), steps[onset])


@schedules
@pytest.mark.parametrize("make", [matrix, vector])
@pytest.mark.parametrize("growth", [3, 100])
def test_a_weight_that_started_at_zero_can_explode_too(steps, make, growth):
    def sizes_at(place, step):
        healthy_rms = 0.005 * (step / steps[-1]) ** 0.7
        return calm_model(place) | {"young": make(healthy_rms * growth ** max(0, place - 4))}

    assert find_onsets(steps, sizes_at) == {"young": steps[5]}


@schedules
@pytest.mark.parametrize("power", [0.5, 1, 2])
@pytest.mark.parametrize("final_rms", [1e-6, 0.01, 0.1])
@pytest.mark.parametrize("alone", [False, True])
def test_growth_from_zero_is_healthy(steps, power, final_rms, alone):
    def sizes_at(place, step):
        rms = final_rms * (step / steps[-1]) ** power
        young = {"bias": vector(rms), "lora_B": matrix(rms)}
        return young if alone else calm_model(place) | young

    assert find_onsets(steps, sizes_at) == {}


@schedules
@pytest.mark.parametrize(("name", "power"), [("head", 0.5), ("head", 1), ("q.lora_B.weight", 2)])
def test_a_matrix_may_have_outgrown_the_others_by_the_first_checkpoint(steps, name, power):
    def sizes_at(place, step):
        return calm_model(place) | {name: matrix(0.03 * (step / (steps[0] or 1)) ** power)}

    assert find_onsets(steps, sizes_at) == {}


@pytest.mark.parametrize("power", [0.5, 1, 2])
def test_an_adapter_may_be_added_late_in_a_run(power):
    def sizes_at(place, step):
        return calm_model(place) | {"lora_B": matrix(0.01 * ((place + 1) / 12) ** power)}

    assert find_onsets(range(50_000, 56_000, 500), sizes_at) == {}


def test_a_statistic_must_explode_to_count():
    steps = [10, 20, 30, 40, 50]
    for values, onsets in (([1, 30, 2, 90, 80], {}), ([1, 2, 2, 500, 1e6], {"running_var": 40})):
        found = find_onsets(steps, lambda place, step, values=values: {"running_var": vector(values[place], False)})
        assert found == onsets


@pytest.mark.parametrize("steps", [[None] * 6, [0] * 6, [10**18 + step for step in range(6)], [5, 9, 1, 5, 9, 1]])
def test_any_steps_and_norms_can_be_judged(steps):
    norms = [0, 5e-324, 1, 1e300, math.inf, math.inf]
    assert find_onsets(steps, lambda place, step: calm_model(place) | {"w": matrix(norms[place])}).keys() == {"w"}


def find_recorded_onsets(name, steps):
    """The onsets in a real run, of which `fixtures/writers/runs.py` has kept the norms."""
    with np.load(FIXTURES / "runs" / f"{name}.npz") as file:
        run = {key: values.tolist() for key, values in file.items()}

    def sizes_at(place, step):
        tensors = zip(
            run["names"], run["norms"][step], run["elements"], run["is_matrix"], run["is_weight"], strict=True
        )
        return {name: TensorNorm(l2, *others) for name, l2, *others in tensors if math.isfinite(l2)}

    return find_onsets(steps, sizes_at)


@pytest.mark.parametrize("name", ["gpt2", "llama", "lora", "restarts", "batch-norm-sgd", "batch-norm-adam"])
def test_real_healthy_runs_have_no_alert_however_they_are_saved(name):
    rng = np.random.default_rng(0)
    even = [range(first * every, 101, every) for every in (1, 2, 5, 10, 25) for first in (0, 1, 3)]
    uneven = [sorted(rng.choice(101, count, replace=False).tolist()) for count in (2, 3, 5, 8, 15) * 6]
    for steps in [*even, *uneven, [1, 2, 4, 8, 16, 32, 64]]:
        assert find_recorded_onsets(f"healthy-{name}", steps) == {}, steps


@pytest.mark.parametrize("every", [1, 2, 5, 7])
@pytest.mark.parametrize(
    ("name", "culprit"), [("layer", "1.mlp.c_fc.w"), ("lora", "1.mlp.up"), ("adam", ""), ("sgd", "")]
)
def test_real_diverging_runs_have_an_alert_at_the_first_save_after_the_fault(name, culprit, every):
    onsets = find_recorded_onsets(f"diverging-{name}", range(every, 41, every))
    first_save = math.ceil(15 / every) * every
    # One step of the fault is within what a LoRA matrix that is so young may do in five.
    assert min(onsets.values()) == (20 if (name, every) == ("lora", 5) else first_save)
    assert all(culprit in name for name in onsets)
