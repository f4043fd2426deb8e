"""`export --average`: which steps it takes, the values of their mean, and what it refuses."""

import gzip
import json
import os
import shutil
import zipfile

import ml_dtypes
import numpy as np
import pytest

import ckptool
from tests.support import pickles
from tests.support.files import save
from tests.support.jobs import command, in_steps
from tests.support.quantized import save_model
from tests.support.servers import CloudStorage, cloud_storage_settings

BF16 = ml_dtypes.bfloat16
SMALL_BLOCKS = {"block_bytes": 4096}


def make(step, dtype=np.float32):
    rng = np.random.default_rng(step)
    return {
        "a.weight": rng.standard_normal((40, 50)).astype(dtype),
        "a.bias": rng.standard_normal(40).astype(dtype),
        "scale": np.array(step, dtype),
        "empty": np.zeros((0, 3), dtype),
        "frozen": np.random.default_rng(0).standard_normal(999).astype(dtype),
        "bn.num_batches_tracked": np.array(step, np.int64),
    }


def save_run(folder, steps=(100, 200, 300, 1000), dtype=np.float32, **changes):
    for step in steps:
        save(folder / f"checkpoint-{step}" / "model.safetensors", make(step, dtype) | changes)
    return folder


def make_floats(step):
    return {name: values for name, values in make(step).items() if values.dtype.kind == "f"}


def save_torch(path, arrays, **others):
    path.parent.mkdir(parents=True, exist_ok=True)
    pickles.save(path, {"state_dict": {name: pickles.tensor(values) for name, values in arrays.items()}, **others})


def load(path):
    return {name: tensor.read() for name, tensor in ckptool.open(path).items()}


def assert_mean(path, steps, dtype=None):
    got = load(path)
    assert got.keys() == steps[-1].keys()
    for name, latest in steps[-1].items():
        expected = latest
        if latest.dtype.kind not in "ib":
            wide = np.complex128 if latest.dtype.kind == "c" else np.float64
            if latest.dtype == np.float32 and dtype != "float64" and len(steps) <= 16:
                wide = np.float32
            expected = np.mean([step[name].astype(wide) for step in steps], axis=0).astype(dtype or latest.dtype)
        if name == "frozen":
            expected = latest.astype(expected.dtype)
        assert (got[name].dtype, got[name].shape) == (expected.dtype, expected.shape), name
        assert got[name].tobytes() == expected.tobytes(), name


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.safetensors"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def assert_refused(run, out, /, match, average="all", error=ckptool.UsageError, **options):
    before = set(out.parent.iterdir())
    with pytest.raises(error, match=match):
        ckptool.export(run, out, average=average, **options)
    assert set(out.parent.iterdir()) == before


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, BF16, ml_dtypes.float8_e5m2, np.complex64])
def test_floats_are_the_mean_and_the_rest_is_the_latest(run, out, dtype):
    report = ckptool.export(save_run(run, dtype=dtype), out, average=3, run=ckptool.Run(**SMALL_BLOCKS))
    assert_mean(out, [make(step, dtype) for step in (200, 300, 1000)])
    assert report.verdict.endswith(": the mean of steps 200, 300 and 1000")


@pytest.mark.parametrize(("stored", "written"), [(BF16, "float32"), (np.float32, "float16"), (np.float16, "float64")])
def test_the_mean_is_rounded_once(run, out, stored, written):
    ckptool.export(save_run(run, dtype=stored), out, average="all", dtype=written)
    assert_mean(out, [make(step, stored) for step in (100, 200, 300, 1000)], written)


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float32, np.float64])
def test_huge_values_and_the_infinities_of_a_mask_stay(run, out, dtype):
    largest = ml_dtypes.finfo(dtype).max
    mask = np.array([largest, -largest, -np.inf, 1], dtype)
    ckptool.export(save_run(run, mask=mask), out, average="all")
    assert load(out)["mask"].tobytes() == mask.tobytes()


def test_the_command_takes_a_pattern(run, out):
    done = command("export", save_run(run) / "checkpoint-[12]00", out, "--average", "all")
    assert b"steps 100 and 200" in done.stdout + done.stderr
    assert_mean(out, [make(100), make(200)])
    assert b"in quotes" in command("export", *run.iterdir(), out, "--average", "all", code=2).stderr


def test_other_options_apply_to_each_step(run, out):
    ckptool.export(save_run(run), out, "a.weight", rename="^a=b", transpose="b.*", index="3:", average=2)
    assert_mean(out, [{"b.weight": make(step)["a.weight"].T[3:]} for step in (300, 1000)])


def test_a_folder_gets_the_model_and_the_latest_side_files(run, tmp_path):
    for step in (1, 2, 3):
        prefix = "module." if step == 2 else ""
        history = pickles.tensor(np.full(step, np.nan, np.float32))
        arrays = {prefix + name: values for name, values in make_floats(step).items()}
        save_torch(run / f"step-{step}" / "model.pt", arrays, optimizer={"state": {0: {"exp_avg": history}}})
        (run / f"step-{step}" / "tokenizer_config.json").write_text(json.dumps({"step": step}))
    ckptool.export(run, f"{tmp_path}/out/", average=3)
    assert_mean(tmp_path / "out", [make_floats(step) for step in (1, 2, 3)])
    assert json.loads((tmp_path / "out" / "tokenizer_config.json").read_text()) == {"step": 3}


def test_tied_weights_stay_equal(run, out):
    run.mkdir()
    for step in (1, 2, 3):
        tied = pickles.tensor(make(step)["a.weight"])
        pickles.save(run / f"step-{step}.pt", {"wte.weight": tied, "lm_head.weight": tied})
    ckptool.export(run, out, average=3)
    assert_mean(out, [dict.fromkeys(["wte.weight", "lm_head.weight"], make(step)["a.weight"]) for step in (1, 2, 3)])


def test_ranks_are_joined(run, out):
    for step in (1, 3):
        (run / f"step-{step}").mkdir(parents=True)
        for rank, share in enumerate(np.hsplit(make(step)["a.weight"], 2)):
            pickles.save(
                run / f"step-{step}" / f"consolidated.0{rank}.pth", {"wo.weight": pickles.tensor(share.copy())}
            )
    ckptool.export(run, out, average=2, join={"wo.*": 1})
    assert_mean(out, [{"wo.weight": make(step)["a.weight"]} for step in (1, 3)])


def test_quantized_weights_are_averaged_as_values(run, tmp_path):
    values = []
    for step in (1, 2):
        codes = make(step)["a.weight"].astype(ml_dtypes.float8_e4m3fn)
        tensors = {"a.weight": codes, "a.weight_scale": np.array(step, np.float32)}
        save_model(run / f"step-{step}", tensors, {"quant_method": "fp8"})
        values.append({"a.weight": codes.astype(np.float32) * step})
    assert_refused(run, tmp_path / "codes.safetensors", "codes and scales", dequantize=False)
    ckptool.export(run, f"{tmp_path}/out/", average=2)
    assert_mean(tmp_path / "out", values)
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()


def test_many_compressed_and_transposed_steps(run, out):
    run.mkdir()
    steps = [{"w": np.asfortranarray(make(step)["a.weight"])} for step in range(12)]
    for step, arrays in enumerate(steps):
        np.savez_compressed(run / f"step-{step}.npz", **arrays)
    report = ckptool.export(run, out, average="all", run=ckptool.Run(**SMALL_BLOCKS))
    assert_mean(out, steps)
    assert report.verdict.endswith("the mean of the 12 steps from 0 to 11")


def test_steps_at_a_url(run, out):
    with CloudStorage(save_run(run).parent) as bucket:
        command("export", "gs://bucket/run", out, "--average", 2, env=os.environ | cloud_storage_settings(bucket.url))
    assert_mean(out, [make(300), make(1000)])


@pytest.mark.parametrize("place", ["final", "."])
@pytest.mark.parametrize(("copied", "dtype"), [(1000, np.float32), (1000, BF16), (100, np.float32)])
def test_a_copy_at_the_end_counts_once(run, out, place, copied, dtype):
    arrays = {name: each.astype(dtype) if each.dtype.kind == "f" else each for name, each in make(copied).items()}
    save(save_run(run) / place / "model.safetensors", arrays)
    assert ckptool.export(run, out, average=2).verdict.endswith("steps 300 and 1000")
    assert_mean(out, [make(300), make(1000)])


def test_an_end_that_differs_in_one_value_counts(run, out):
    steps = [{"table": np.zeros((100, 100), np.float32)} for _ in range(3)]
    for number, (name, arrays) in enumerate(zip(["step-1", "step-2", "final"], steps, strict=True)):
        arrays["table"][3, 3] = number
        save(run / name / "model.safetensors", arrays)
    assert ckptool.export(run, out, average=2).verdict.endswith("steps 2 and final")
    assert_mean(out, steps[1:])


@pytest.mark.parametrize("name", ["mean.safetensors", "mean/"])
def test_an_earlier_mean_in_the_run_is_no_step(run, name):
    save_run(run)
    for _ in range(2):
        ckptool.export(run, f"{run}/{name}", average=2, force=True)
        assert_mean(run / name, [make(300), make(1000)])


def test_a_resumed_job_keeps_its_steps(run, out, tmp_path):
    for step in (1, 2, 3):
        save_torch(run / f"step-{step}.pt", make_floats(step))

    def job(options):
        try:
            return ckptool.export(run, out, average=2, model=True, run=options)
        finally:
            save_torch(run / "step-4.pt", make_floats(4))

    report, runs = in_steps(job, tmp_path / "state", **SMALL_BLOCKS)
    assert runs > 5
    assert report.verdict.endswith("steps 2 and 3")
    assert_mean(out, [make_floats(2), make_floats(3)])


def test_a_step_that_changed_after_the_stop_is_refused(run, out, tmp_path):
    with pytest.raises(ckptool.StoppedError):
        ckptool.export(save_run(run), out, average=3, run=ckptool.Run(tmp_path / "state", max_bytes=1))
    assert_refused(run, out, "another job", 2, ckptool.StateError, run=ckptool.Run(tmp_path / "state"))
    save(run / "checkpoint-200" / "model.safetensors", make(7))
    assert_refused(run, out, "checkpoint-200.* has changed", 3, ckptool.StateError, run=ckptool.Run(tmp_path / "state"))


@pytest.mark.parametrize("block_bytes", [4096, 2**22])
def test_the_checksums_of_earlier_steps_are_checked(run, out, block_bytes):
    for step in (1, 2, 3):
        save_torch(run / f"step-{step}.pt", make_floats(step))
    damaged = run / "step-2.pt"
    data = bytearray(damaged.read_bytes())
    data[data.index(make(2)["a.weight"].tobytes()) + 4000] ^= 1
    damaged.write_bytes(data)
    assert zipfile.ZipFile(damaged).testzip()
    assert_refused(run, out, "step-2", error=ckptool.CorruptError, run=ckptool.Run(block_bytes=block_bytes))


@pytest.mark.parametrize("step", [100, 300])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"a.bias": np.zeros(41, np.float32)}, r"shape is \[41\]"),
        ({"a.bias": np.zeros(40, np.int8)}, "it is int8"),
        ({"extra": np.zeros(1, np.int8)}, "this step has it"),
        ({"a.bias": np.full(40, np.nan, np.float32)}, "NaN"),
        ({"a.bias": np.full(40, np.inf, np.float32)}, "infinite"),
    ],
)
def test_a_step_that_does_not_fit_is_named(run, out, step, changes, cause):
    save_run(save_run(run), [step], **changes)
    assert_refused(run, out, f"checkpoint-{step}/.*{cause}")
    ckptool.export(run, out, "a.weight", average="all")


def test_a_bad_step_is_refused_only_if_it_would_count(run, out):
    file = save_run(run) / "checkpoint-200" / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    assert_refused(run, out, "checkpoint-200", 3, ckptool.CkptoolError)
    file.rename(file.with_name("optimizer.safetensors"))
    assert_refused(run, out, "checkpoint-200.* unfinished", 3)
    ckptool.export(run, out, average=2)


def test_too_few_checkpoints_and_several_series_are_refused(run, out):
    assert_refused(save_run(run / "a"), out, "has 4 checkpoints", 5)
    assert_refused(run / "a" / "checkpoint-100", out, "has 1 checkpoint")
    assert_refused(make(1), out, "name of a run")
    for count in (0, -1, 1.5, True, "last"):
        assert_refused(run, out, "takes a number", count)
    shutil.copytree(run / "a", run / "b")
    assert_refused(run, out, "2 series")


def test_no_step_is_overwritten(run):
    step = save_run(run) / "checkpoint-300"
    for output in (step, step / "model.safetensors"):
        assert_refused(run, output, "input", force=True)
    assert_mean(step, [make(300)])


@pytest.mark.parametrize("name", ["base_model.model.q.lora_A.weight", "lora_unet_q.lora_down.weight"])
def test_the_factors_of_an_adapter_are_averaged_only_within_a_run(run, out, name):
    steps = [{name: make(step)["a.weight"]} for step in (1, 2)]
    for step, soup, arrays in zip((1, 2), "ab", steps, strict=True):
        save(run / f"step-{step}" / "adapter_model.safetensors", arrays)
        save(run.parent / "soup" / f"{soup}.safetensors", arrays)
    assert_refused(run.parent / "soup/*", out, "factor of an adapter")
    assert "approximates the mean update" in ckptool.export(run, out, average=2).verdict
    assert_mean(out, steps)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.safetensors", "alpha beta gamma"),
        ("*.safetensors", "seed1 seed2 seed10"),
        ("*.safetensors", "data math wiki"),
        ("*.safetensors", "best final model"),
        ("*.safetensors", "other model_9 model_10"),
        ("*.safetensors", "best step_9 step_10"),
        ("*.safetensors", "ft_1_5 ft_2_5 ft_3_4"),
        ("*/best.safetensors", "a/best b/best c/best"),
        ("*/step-*", "a/step-5/model b/step-5/model b/step-6/model"),
    ],
)
def test_all_takes_every_match_of_a_pattern(run, out, pattern, names):
    for step, name in enumerate(names.split(), 1):
        save(run / f"{name}.safetensors", make(step))
    ckptool.export(run / pattern, out, average="all")
    assert_mean(out, [make(1), make(2), make(3)])


def test_a_pattern_over_a_run_takes_no_copy_and_no_optimizer(run, out):
    save(save_run(run, (1, 2, 3)) / "best" / "model.safetensors", make(2))
    save(run / "optimizer.safetensors", {"exp_avg": np.ones(3)})
    (run / "last").symlink_to("checkpoint-3")
    assert ckptool.export(run / "*", out, average="all").verdict.endswith("steps 1, 2 and 3")


@pytest.mark.parametrize("name", ["model.safetensors.gz", "latents.safetensors"])
def test_a_pattern_names_any_file_of_each_step(run, out, name):
    for step in (8, 9, 10):
        save(run / f"step-{step}" / "model.safetensors", make(step))
        data = (run / f"step-{step}" / "model.safetensors").read_bytes()
        (run / f"step-{step}" / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert ckptool.export(run / "step-*" / name, out, average=2).verdict.endswith("steps 9 and 10")
    assert_mean(out, [make(9), make(10)])
    assert {row.step for row in ckptool.trend(run / "step-*" / name)} == {8, 9, 10}


def test_a_long_series_of_float32_is_summed_in_float64(run, out):
    ckptool.export(save_run(run, range(1, 18)), out, average="all")
    assert_mean(out, [make(step) for step in range(1, 18)])


@pytest.mark.parametrize("name", ["mean.safetensors", "mean/"])
@pytest.mark.parametrize("pattern", ["", "*"])
def test_a_job_resumes_with_its_output_in_the_run(run, tmp_path, name, pattern):
    save_run(run, (1, 2, 3))

    def job(options):
        return ckptool.export(run / pattern, f"{run}/{name}", average="all", run=options)

    assert in_steps(job, tmp_path / "state", **SMALL_BLOCKS)[1] > 2
    assert_mean(run / name, [make(1), make(2), make(3)])


def test_a_step_that_was_deleted_after_the_stop_is_refused(run, out, tmp_path):
    with pytest.raises(ckptool.StoppedError):
        ckptool.export(save_run(run), out, average=3, run=ckptool.Run(tmp_path / "state", max_bytes=1))
    shutil.rmtree(run / "checkpoint-200")
    assert_refused(run, out, "checkpoint-200", 3, ckptool.CkptoolError, run=ckptool.Run(tmp_path / "state"))


def test_steps_may_differ_in_dtype(run, out):
    steps = [make(1, BF16), make(2, np.float16), make(3)]
    for number, arrays in enumerate(steps):
        del arrays["frozen"]
        save(run / f"step_{number}.safetensors", arrays | {"flag": np.array([number == 2])})
    ckptool.export(run, out, average=3)
    assert_mean(out, [arrays | {"flag": np.array([True])} for arrays in steps])
