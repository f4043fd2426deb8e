import gguf
import ml_dtypes
import numpy as np
import pytest

import ckptool
from tests.support.adapters import ADAPTER_CASES, AdapterCase, save_adapter
from tests.support.files import save
from tests.support.jobs import in_steps

MODULES = [f"model.layers.{layer}.mlp.{kind}_proj" for layer in range(4) for kind in ("up", "down")]


class Tuned:
    """A base and a LoRA whose update is `size` times as large as the weights."""

    def __init__(self, folder, size, dtype=np.float32):
        draw = np.random.default_rng(0).standard_normal
        self.folder = folder
        self.weights, self.updates, factors = {}, {}, {}
        for module in MODULES:
            a, b = draw((4, 256), np.float32), draw((128, 4), np.float32) * (size / 2)
            self.weights[f"{module}.weight"] = draw((128, 256)).astype(dtype)
            self.updates[f"{module}.weight"] = b @ a
            factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        self.base = save(folder / "base/model.safetensors", self.weights)
        self.adapter = save_adapter(
            folder / "lora", factors, r=4, lora_alpha=4, target_modules=["up_proj", "down_proj"]
        )

    def merge(self, times):
        return {name: w.astype(np.float32) + times(name) * self.updates[name] for name, w in self.weights.items()}

    def quantize(self, times, name="b.gguf", kind=gguf.GGMLQuantizationType.Q4_0):
        writer = gguf.GGUFWriter(self.folder / name, "test")
        for tensor, values in self.merge(times).items():
            writer.add_tensor(tensor, gguf.quantize(values, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return self.folder / name

    def diff(self, b, **options):
        return ckptool.diff(self.base, b, adapter=self.adapter, **({"match": True} | options))


@pytest.mark.parametrize("size", [0.003, 0.03])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_merge_shows_through_quantization(tmp_path, size, dtype):
    tuned = Tuned(tmp_path, size, dtype)
    merged, unmerged = tuned.diff(tuned.quantize(lambda name: 1)), tuned.diff(tuned.quantize(lambda name: 0, "0.gguf"))
    assert (merged.exit_code, unmerged.exit_code) == (0, 1)
    assert "B holds the adapter's update" in merged.verdict
    assert "B does not hold the adapter's update" in unmerged.verdict
    assert "held" not in {row.update for row in unmerged}


@pytest.mark.parametrize("times", [0.5, 2, -1])
def test_a_wrong_scale_is_measured(tmp_path, times):
    tuned = Tuned(tmp_path, 0.03)
    report = tuned.diff(tuned.quantize(lambda name: times))
    assert report.exit_code == 1
    assert "times the adapter's update" in report.verdict
    assert [row.update_share for row in report] == pytest.approx([times] * len(MODULES), abs=0.06)


@pytest.mark.parametrize("size", [0.006, 0.03])
@pytest.mark.parametrize(("skipped", "named"), [("up_", "layers.{0..3}.mlp.up_proj"), (".2.", "layers.2.mlp.up_proj")])
def test_skipped_modules_and_layers_are_named(tmp_path, size, skipped, named):
    tuned = Tuned(tmp_path, size)
    report = tuned.diff(tuned.quantize(lambda name: skipped not in name))
    assert report.exit_code == 1
    assert named in report.verdict
    assert [row.lacks_update for row in report] == [skipped in row.name for row in report]


@pytest.mark.parametrize(
    ("size", "dtype", "words"), [(1e-5, np.float32, "too small to tell"), (1e-12, ml_dtypes.bfloat16, "rounded away")]
)
@pytest.mark.parametrize("times", [0, 1])
def test_nothing_is_claimed_of_too_small_an_update(tmp_path, size, dtype, words, times):
    tuned = Tuned(tmp_path, size, dtype)
    report = tuned.diff(tuned.quantize(lambda name: times))
    assert (report.exit_code, {row.update for row in report}) == (0, {"unclear"})
    assert words in report.verdict


def test_a_quantized_base_has_its_update_checked(tmp_path):
    tuned = Tuned(tmp_path, 0.03)
    tuned.base = tuned.quantize(lambda name: 0, "base.gguf", gguf.GGMLQuantizationType.Q8_0)
    assert tuned.diff(tuned.quantize(lambda name: 1)).exit_code == 0
    assert {row.update for row in tuned.diff(tuned.base)} == {"missing"}


def test_a_tolerance_does_not_hide_a_missing_update(tmp_path):
    tuned = Tuned(tmp_path, 0.003)
    assert tuned.diff(tuned.base, match=False, atol=1).exit_code == 1
    assert tuned.diff(tuned.merge(lambda name: 1), match=False, atol=1).exit_code == 0


def test_the_update_is_found_in_another_layout_and_in_a_slice(tmp_path):
    tuned = Tuned(tmp_path, 0.03)
    transposed = {name: values.T.copy() for name, values in tuned.merge(lambda name: 2).items()}
    report = tuned.diff(transposed, match=False, transpose="*", index="::-3, 5:")
    assert [row.update_share for row in report] == pytest.approx([2] * len(MODULES), abs=1e-3)


def test_the_check_resumes(tmp_path):
    tuned = Tuned(tmp_path, 0.03)
    b = tuned.quantize(lambda name: 1)
    report, runs = in_steps(lambda run: tuned.diff(b, match=False, run=run), tmp_path / "state", block_bytes=2**16)
    assert runs > 2 * len(MODULES)
    assert report == tuned.diff(b, match=False, run=ckptool.Run(block_bytes=2**16))


@pytest.mark.parametrize("name", ADAPTER_CASES)
def test_what_peft_has_merged_holds_the_update_and_its_base_does_not(name):
    case = AdapterCase(name)
    assert not any(row.lacks_update for row in ckptool.diff(case.base, case.merged, adapter=case.adapter))
    assert ". B holds" not in ckptool.diff(case.base, case.base, adapter=case.adapter).verdict


def test_a_group_shows_that_a_member_lacks_the_update(tmp_path):
    tuned = Tuned(tmp_path, 0.03)
    report = tuned.diff(tuned.quantize(lambda name: ".2.mlp.up" not in name), fold=True)
    assert [row.name for row in report if row.lacks_update] == ["model.layers.{0..3}.mlp.up_proj.weight"]
