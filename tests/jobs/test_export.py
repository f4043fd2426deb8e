import errno
import json
import os
import resource
import shlex
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file

import ckptool
from ckptool.jobs.export import old_plans
from ckptool.pipeline.journal import FIRST_VERSION_KEY, Journal
from tests.support.cases import CASES, Case, assert_same, flip_bit
from tests.support.files import save
from tests.support.jobs import command, in_steps, json_lines

RUN = Case("tf2-run")
SHARDED = {"max_shard_size": 1000}


def contents(path):
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return {file.name if path.is_dir() else "": file.read_bytes() for file in files}


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_the_real_library_reads_what_every_fixture_exports(case, tmp_path):
    expected = {name: values for name, values in case.numbers.items() if values.dtype != np.complex128}
    names = [name for name in case.arrays if name in expected or name not in case.numbers]
    ckptool.export(case.path, tmp_path / "out", names, dequantize=False, run=ckptool.Run(block_bytes=1001))
    loaded = dict(safetensors.deserialize((tmp_path / "out").read_bytes()))
    assert loaded.keys() == expected.keys()
    for name, values in expected.items():
        data = values.tobytes()
        is_sub_byte_float = values.dtype.name.startswith(("float4_", "float6_"))
        if loaded[name]["dtype"] == "F4":
            data = bytes(low | high << 4 for low, high in zip(data[::2], data[1::2], strict=True))
        elif values.dtype.name in ("int4", "uint4", "int2", "uint2"):
            data = values.astype(np.int8).tobytes()
        elif values.dtype.name in ("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz") or is_sub_byte_float:
            data = values.astype(np.float32).tobytes()
        assert (tuple(loaded[name]["shape"]), bytes(loaded[name]["data"])) == (values.shape, data)
    assert {row.status for row in ckptool.diff(case.path, tmp_path / "out", dequantize=False) if row.dtype_b} == {
        "same"
    }


def test_one_command_selects_renames_and_casts(tmp_path):
    out = tmp_path / "model.safetensors"
    flags = ["--exclude", "*/bias", "--rename", "^layers/=h.", "--rename", r"/(\w)\w+=.\1", "--dtype", "bfloat16"]
    command("export", RUN.path, out, "--select", "layers/1*", "--select", "global_step", *flags)
    loaded = load_file(out)
    assert loaded.keys() == {"h.1.k", "h.10.k", "global_step"}
    assert_same(loaded["h.10.k"], RUN.arrays["layers/10/kernel"].astype(ml_dtypes.bfloat16))
    assert_same(loaded["global_step"], RUN.arrays["global_step"])
    with safetensors.safe_open(out, "np") as file:
        assert file.metadata() == {"format": "pt"}


def test_a_folder_has_shards_within_their_size_and_an_index(tmp_path):
    ckptool.export(RUN.path, tmp_path / "out", "*", **SHARDED)
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    shards = {file.name: load_file(file) for file in (tmp_path / "out").glob("*.safetensors")}
    assert sorted(shards) == [f"model-{n:05}-of-00005.safetensors" for n in range(1, 6)]
    assert index["weight_map"] == {name: file for file, tensors in shards.items() for name in tensors}
    assert index["metadata"] == {"total_size": sum(values.nbytes for values in RUN.arrays.values())}
    assert all(len(tensors) == 1 or sum(t.nbytes for t in tensors.values()) <= 1000 for tensors in shards.values())
    for name, values in RUN.arrays.items():
        assert_same(shards[index["weight_map"][name]][name], values)


def test_complex128_is_refused_unless_the_format_holds_it(tmp_path):
    tensors = {"w": np.array([1 + 2j]), "b": np.ones(2)}
    with pytest.raises(ckptool.UsageError, match="cannot hold complex128"):
        ckptool.export(tensors, tmp_path / "out")
    assert os.listdir(tmp_path) == []
    ckptool.export(tensors, tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as loaded:
        assert_same(loaded["w"], tensors["w"])


@pytest.mark.parametrize("suffix", [".gguf", ".pt", ".h5", ".onnx", ".bin", ".PTH", ".ckpt", ".npy"])
def test_a_name_that_promises_another_format_is_refused(tmp_path, suffix):
    with pytest.raises(ckptool.UsageError, match="would write safetensors"):
        ckptool.export({"w": np.ones(2)}, tmp_path / f"out{suffix}")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(("name", "exists"), [("out/.", False), ("out/.", True), ("out/", True), ("out", True)])
def test_an_empty_folder_needs_no_force_and_no_slash(tmp_path, name, exists):
    if exists:
        (tmp_path / "out").mkdir()
    ckptool.export({"w": np.ones(2)}, f"{tmp_path}/{name}")
    assert os.listdir(tmp_path / "out") == ["model.safetensors"]


def test_an_empty_folder_may_hold_the_state(tmp_path):
    (out := tmp_path / "out").mkdir()
    assert in_steps(lambda run: ckptool.export(RUN.path, out, run=run), out / "state", block_bytes=100_000)[1] > 2
    assert os.listdir(out) == ["model.safetensors"]


@pytest.mark.parametrize("options", [{"select": "w[0]"}, {"index": "0", "transpose": "w"}, {"select": "w"}])
def test_damage_gets_through_no_slice(tmp_path, options):
    np.savez(tmp_path / "in.npz", w=np.ones((512, 512)), other=np.ones(3))
    flip_bit(tmp_path / "in.npz", 9000)
    with pytest.raises(ckptool.CorruptError):
        ckptool.export(tmp_path / "in.npz", tmp_path / "out", run=ckptool.Run(block_bytes=1000), **options)
    assert os.listdir(tmp_path) == ["in.npz"]


def test_what_holds_no_numbers_is_left_out_by_name(tmp_path, caplog):
    caplog.set_level("INFO", "ckptool")
    rows = ckptool.export(Case("tf2-objects").path, tmp_path / "out")
    assert [row.dtype for row in rows] == ["float32", "int32"]
    assert all(name in caplog.text for name in ("_CHECKPOINTABLE_OBJECT_GRAPH", "ITERATOR_STATE"))


def test_a_dry_run_shows_names_and_sizes_and_writes_nothing(tmp_path):
    job = ["export", RUN.path, tmp_path / "out", "--select", "embed", "--dtype", "f16", "--dry-run"]
    assert command(*job).stdout == b"embed\tfloat16\t[1024,64]\t131072\tout\tembed\n"
    assert json_lines(command(*job, "--json").stdout)[0]["nbytes"] == 131072
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("options", [{}, SHARDED], ids=["file", "folder"])
def test_it_is_the_same_bytes_however_often_it_stops(tmp_path, options):
    ckptool.export(RUN.path, tmp_path / "whole", "*", **options)

    def job(run):
        assert not (tmp_path / "out").exists()
        ckptool.export(RUN.path, tmp_path / "out", "*", run=run, **options)

    assert in_steps(job, tmp_path / "state", block_bytes=100_000)[1] == 12
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert sorted(os.listdir(tmp_path)) == ["out", "whole"]


@pytest.mark.parametrize("options", [{}, SHARDED], ids=["file", "folder"])
def test_a_full_disk_leaves_nothing_under_the_name_and_the_job_resumes(tmp_path, options):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    job = ["export", RUN.path, tmp_path / "out", *(["--max-shard-size", 1000] if options else [])]
    assert os.strerror(errno.EFBIG) in command(*job, code=2, preexec_fn=limit).stderr.decode()
    assert os.listdir(tmp_path) == []
    command(*job, "--state", tmp_path / "state", code=2, preexec_fn=limit)
    assert not (tmp_path / "out").exists()
    command(*job, "--state", tmp_path / "state")
    ckptool.export(RUN.path, tmp_path / "whole", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_force_replaces_the_weights_of_a_folder_and_keeps_the_rest(tmp_path):
    out = tmp_path / "out"
    ckptool.export(RUN.path, out, **SHARDED)
    (out / "config.json").write_text("{}")
    (out / "model.safetensors").write_text("would outrank the index")
    with pytest.raises(ckptool.UsageError, match="`force=True`"):
        ckptool.export(RUN.path, out, "embed", **SHARDED)
    ckptool.export(RUN.path, out, "embed", force=True, **SHARDED)
    assert sorted(os.listdir(out)) == [
        "config.json",
        "model-00001-of-00001.safetensors",
        "model.safetensors.index.json",
    ]
    assert os.listdir(tmp_path) == ["out"]


def test_a_failed_export_keeps_what_it_would_have_replaced(tmp_path):
    case = RUN.copy_to(tmp_path)
    flip_bit(f"{case.path}.data-00000-of-00001", 9)
    (tmp_path / "out").write_text("earlier")
    with pytest.raises(ckptool.CorruptError):
        ckptool.export(case.path, tmp_path / "out", force=True)
    assert [path.read_text() for path in tmp_path.glob("out*")] == ["earlier"]


@pytest.mark.parametrize(
    ("out", "options", "words"),
    [
        ("m.safetensors", {"force": True}, "one of the inputs"),
        (".", {"force": True, **SHARDED}, "one of the inputs"),
        (".", {}, "is a folder"),
        ("out", {"rename": "[ab]=c"}, "collide"),
        ("out", {"rename": "a=__metadata__"}, "cannot hold this name"),
        ("out", {"select": "z*"}, "no tensor matches"),
        ("out", {"dtype": "float8_e3m4"}, "cannot hold"),
        ("absent/out", {}, "cannot write"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(tmp_path, out, options, words):
    path = save(tmp_path / "m.safetensors", {"a": np.ones(2), "b": np.ones(2)})
    before = contents(tmp_path)
    with pytest.raises(ckptool.CkptoolError, match=words):
        ckptool.export(path, tmp_path / out, run=ckptool.Run(tmp_path / "state"), **options)
    assert contents(tmp_path) == before


def test_info_gives_the_command_that_drops_the_optimizer(tmp_path):
    case = Case("hdf5-keras2")
    state = ckptool.info(case.path).optimizer
    kept = {name for name in case.arrays if name.startswith("model_weights/")}
    assert state.nbytes == sum(values.nbytes for name, values in case.arrays.items() if name not in kept) > 0
    command(*shlex.split(state.command)[1:], cwd=tmp_path)
    assert load_file(tmp_path / "weights.safetensors").keys() == {name.partition("/")[2] for name in kept}
    assert ckptool.info(RUN.path).optimizer is None


@pytest.mark.parametrize(
    ("name", "is_state"),
    [
        ("optimizer_states.0.state.3.exp_avg", True),
        ("train.opt_state.0.mu.kernel", True),
        ("gen_optimizer.state.0.step", True),
        ("net/w/.OPTIMIZER_SLOT/opt/m/.ATTRIBUTES/VARIABLE_VALUE", True),
        ("dense/kernel/Adam_1", True),
        ("beta1_power", True),
        ("opt.decoder.layers.0.weight", False),
        ("optimized_conv.weight", False),
    ],
)
def test_optimizer_state_is_known_by_its_usual_names(name, is_state):
    state = ckptool.info({name: np.ones(2)}).optimizer
    assert (state.exclude if state else None) == ([name] if is_state else None)


def read_metadata(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {"words": "a cat", "rank": "8"}),
        (["--metadata", "words=a=b", "--metadata", "note="], {"words": "a=b", "rank": "8", "note": ""}),
        (["--no-metadata"], {}),
        (["--no-metadata", "--metadata", "format=np"], {"format": "np"}),
    ],
)
def test_metadata_is_kept_and_can_be_set(tmp_path, flags, expected):
    path = save(tmp_path / "in.safetensors", {"a": np.ones(2), "b": np.ones(2)}, {"words": "a cat", "rank": 8})
    command("export", path, tmp_path / "out", "--max-shard-size", 1, *flags)
    shards = (tmp_path / "out").glob("*.safetensors")
    assert [read_metadata(shard) for shard in shards] == [{"format": "pt"} | expected] * 2


def test_metadata_must_be_text_with_a_key(tmp_path):
    assert b"KEY=VALUE" in command("export", RUN.path, tmp_path / "out", "--metadata", "words", code=2).stderr
    with pytest.raises(ckptool.UsageError, match="only text"):
        ckptool.export(RUN.path, tmp_path / "out", metadata={"rank": 8})


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_every_fixture_is_transposed(case, tmp_path):
    has_matrices = any(values.ndim > 1 for values in case.numbers.values())
    options = {"transpose": "*" if has_matrices else (), "dequantize": False}
    ckptool.export(case.path, tmp_path / "out.npz", list(case.arrays), run=ckptool.Run(block_bytes=999), **options)
    with np.load(tmp_path / "out.npz") as loaded:
        for name, values in case.numbers.items():
            expected = values.swapaxes(-1, -2) if values.ndim > 1 else values
            np.testing.assert_array_equal(loaded[name], expected.astype(loaded[name].dtype), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.float4_e2m1fn])
def test_transposing_goes_by_the_new_name_and_comes_before_the_index(tmp_path, dtype):
    values = np.random.default_rng(0).standard_normal((3, 8, 20)).astype(dtype)
    options = {"rename": "kernel=weight", "transpose": "weight", "index": "1:, 19:2:-3"}
    ckptool.export({"kernel": values}, tmp_path / "out", run=ckptool.Run(block_bytes=5), **options)
    assert_same(ckptool.open(tmp_path / "out")["weight"][...], values.swapaxes(1, 2)[1:, 19:2:-3])


def test_transposing_checks_checksums(tmp_path):
    np.savez(tmp_path / "in.npz", w=np.ones((64, 64)))
    flip_bit(tmp_path / "in.npz", 9000)
    with pytest.raises(ckptool.CorruptError):
        ckptool.export(tmp_path / "in.npz", tmp_path / "out", transpose="w", run=ckptool.Run(block_bytes=500))


@pytest.mark.parametrize(("name", "options"), [("out.safetensors", {}), ("out.npz", {}), ("out", SHARDED)])
def test_a_job_that_version_1_began_ends_with_the_bytes_of_that_version(tmp_path, name, options):
    """That version kept no metadata, copied no config, and wrote safetensors whatever the name."""
    tensors = {"w": np.arange(999, dtype=np.float32)}
    path = save(tmp_path / "in/model.safetensors", tensors, {"words": "a cat"})
    (tmp_path / "in/config.json").write_text("{}")
    ckptool.export(tensors, tmp_path / "expected", **options)
    adapt_to_state = old_plans.adapt_request

    def begin_as_version_1(engine, request):
        engine.journal.store(FIRST_VERSION_KEY, 1)
        with mock.patch.object(engine, "is_resumed", True), mock.patch.object(Journal, "first_version", 1):
            adapt_to_state(engine, request)

    options = options | {"dequantize": False}
    with (
        mock.patch.object(old_plans, "adapt_request", begin_as_version_1),
        pytest.raises(ckptool.StoppedError),
    ):
        ckptool.export(path, tmp_path / name, run=ckptool.Run(tmp_path / "s", max_bytes=1, block_bytes=500), **options)
    ckptool.export(path, tmp_path / name, run=ckptool.Run(tmp_path / "s", block_bytes=500), **options)
    assert contents(tmp_path / name) == contents(tmp_path / "expected")


def test_hashes_of_the_files_own_bytes_go_under_any_usual_key(tmp_path):
    own = dict.fromkeys(["state_dict_sha256", "safetensors_sha256", "checksums", "sha256sum", "model_file_md5"], "x")
    others = {"base_model_sha256": "x", "git_hash": "x"}
    path = save(tmp_path / "in.safetensors", {"w": np.ones(2)}, own | others)
    ckptool.export(path, tmp_path / "out.safetensors", dtype="half")
    assert read_metadata(tmp_path / "out.safetensors") == {"format": "pt", **others}


@pytest.mark.parametrize("name", ["out.pte", "out.nemo", "out.engine", "out.tgz"])
def test_the_suffix_of_a_format_that_is_not_read_is_refused_too(tmp_path, name):
    with pytest.raises(ckptool.UsageError, match="would write safetensors"):
        ckptool.export({"w": np.ones(2)}, tmp_path / name)


def test_a_matrix_of_floats_is_no_random_state(tmp_path):
    tensors = {"random_state": np.ones((4, 4), np.float32), "fc.weight": np.ones(2), "rng_state": np.ones(8, np.uint8)}
    rows = ckptool.export(tensors, tmp_path / "out.safetensors", model=True)
    assert {row.name for row in rows} == {"random_state", "fc.weight"}
