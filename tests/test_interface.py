"""What programs may rely on. A later release may add to these lists, and never take from them."""

import inspect

import numpy as np
import pytest
import typer

import ckptool
from ckptool.cli.commands import Format, Sort
from ckptool.cli.program import make_app
from tests.support.files import save
from tests.support.jobs import command, json_lines

ERRORS = {
    **dict.fromkeys(["Ckptool", "Changed", "Cluster", "Corrupt", "Missing", "QueueClosed"], Exception),
    **dict.fromkeys(["State", "Stopped", "Storage", "Unsupported"], Exception),
    "NotFound": KeyError,
    "Selection": IndexError,
    "Usage": ValueError,
}

MODEL = "join dequantize adapter adapter_scale"
# What follows the star is given by keyword.
PARAMETERS = {
    "open": f"path open_function preferred_shard * {MODEL}",
    "open_function_for": "format",
    "ls": f"checkpoint select * exclude index depth fold sort top pieces role {MODEL}",
    "info": f"checkpoint * {MODEL}",
    "read": f"checkpoint select output * format exclude index dtype verify force run role {MODEL}",
    "scan": f"checkpoints select * exclude index check histogram rows verify sort top run role {MODEL}",
    "trend": f"runs select * exclude role base output force follow check on_step run {MODEL}",
    "verify": f"checkpoints select * exclude save against force run role {MODEL}",
    "diff": f"a b select * exclude index rename transpose match keys atol rtol depth fold sort top run role {MODEL}",
    "show": f"checkpoint select output * index max_cells bins force run {MODEL}",
    "export": f"checkpoint output select * exclude index rename dtype max_shard_size force dry_run run role {MODEL} "
    "model transpose metadata no_metadata average",
    "Run": "state * restart save_every max_bytes threads scheduler block_bytes progress",
    "Table": "format entries",
    "Entry": "dtype shape pieces",
    "Piece": "file start shape",
    "ReaderCache": "max_open_readers",
    "TypedQueue": "dtypes shapes * capacity max_bytes",
    "RecordReader": "queue * order threads verify block_bytes",
    "MemoryCache": "max_bytes",
}

MEMBERS = {
    "Checkpoint": "path format files metadata problems __getitem__ __iter__ __len__",
    "Tensor": "name dtype shape ndim size nbytes role read __getitem__ __array__",
    "ReaderCache": "open clear shared __len__",
    "TypedQueue": "put put_many get get_up_to close cancel memory_used __iter__",
    "RecordReader": "read read_up_to skip reset serialize_state restore_state records_produced work_units_completed "
    "work_queue __iter__",
    "MemoryCache": "append complete is_completed replay reset __len__ __getitem__ __iter__",
}

RESUMABLE = "--json --exclude --role --state --restart --save-every --max-bytes --threads"
FLAGS = {
    "ls": "--json --exclude --role --slice --depth --fold --sort --top --csv --pieces",
    "info": "--json",
    "read": f"{RESUMABLE} --slice --format --output -o --dtype --full --verify --force",
    "scan": f"{RESUMABLE} --select --slice --check --histogram --rows --verify --scheduler --csv --sort --top",
    "trend": f"{RESUMABLE} --select --base --check --follow --output -o --scheduler --csv --force",
    "verify": f"{RESUMABLE} --select --save --against --scheduler --csv --force",
    "diff": f"{RESUMABLE} --select --slice --rename --transpose --match --atol --rtol --scheduler --csv --sort --top "
    "--keys --depth --fold --all",
    "browse": "--threads",
    "show": "--slice --output -o --threads --force",
    "export": f"{RESUMABLE} --select --slice --rename --dtype --max-shard-size --dry-run --force "
    "--model --transpose --metadata --no-metadata --average",
}

STATISTICS = "checkpoint name dtype shape count min max mean std zeros nan inf first_nonfinite l2 abs_max role"
KEYS = {
    "ls a": "name dtype shape nbytes role",
    "ls a --slice 0 --pieces": "name dtype shape nbytes role index pieces file start stop",
    "ls a --depth 1": "name dtype shape nbytes role tensors elements",
    "info a": "format path files tensors elements nbytes metadata dtypes float64 optimizer exclude command pickle "
    "model parameters roles training notes misfits",
    "read a *[0]": "name dtype shape index values",
    "scan a": STATISTICS,
    "scan a --histogram --slice 0": f"{STATISTICS} index histogram edges counts",
    "scan a --rows": f"{STATISTICS} rows zero smallest largest",
    "trend a b --role optimizer": "checkpoint step name role l2 abs_max nan inf growth alert "
    "loss grad_norm learning_rate",
    "verify a": "checkpoint name status",
    "verify a --save manifest": "checkpoint name status dtype shape digest",
    "diff a b --atol 9": "name status dtype_a dtype_b shape_a shape_b count changed max_abs rel_l2 where "
    "cosine l2_a l2_b l2_diff role",
    "diff a a --match": "name status dtype_a dtype_b shape_a shape_b count changed max_abs rel_l2 "
    "cosine l2_a l2_b l2_diff role name_b layout",
    "export a out": "name source dtype shape nbytes file",
}


def test_the_public_names():
    assert set(ckptool.__all__) == {f"{name}Error" for name in ERRORS} | PARAMETERS.keys() | MEMBERS.keys()
    for name, builtin in ERRORS.items():
        assert {ckptool.CkptoolError, builtin} <= set(getattr(ckptool, f"{name}Error").__mro__)


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters(name):
    positional, _, keywords = (part.split() for part in PARAMETERS[name].partition("*"))
    signature = inspect.signature(getattr(ckptool, name))
    bound = signature.bind(*positional, **{keyword: keyword for keyword in keywords})
    assert bound.arguments == {parameter: parameter for parameter in positional + keywords}


@pytest.mark.parametrize("name", MEMBERS)
def test_members(name):
    assert set(MEMBERS[name].split()) <= set(dir(getattr(ckptool, name)))


def test_the_members_of_a_report():
    assert {"errors", "notes", "verdict", "exit_code", "to_pandas", "renames", "command"} <= set(dir(ckptool.Report()))


def test_flags():
    found = {
        name: {flag for option in each.params for flag in option.opts + option.secondary_opts if flag.startswith("-")}
        for name, each in typer.main.get_command(make_app()).commands.items()
    }
    assert found == {
        name: {*flags.split(), "--debug", "--join", "--dequantize", "--no-dequantize", "--adapter", "--adapter-scale"}
        for name, flags in FLAGS.items()
    }
    assert (list(Sort), list(Format)) == (["name", "size"], ["text", "json", "csv", "npy", "raw"])


def keys_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return set(value if isinstance(value, dict) else ()).union(*map(keys_in, inner))


@pytest.mark.parametrize("words", KEYS)
def test_json_keys(tmp_path, words):
    for name, value in (("a", 1.0), ("b", 2.0)):
        save(tmp_path / name, {"optimizer.w.exp_avg": np.full((2, 2), value)})
    assert keys_in(json_lines(command(*words.split(), "--json", cwd=tmp_path).stdout)) == set(KEYS[words].split())


def test_json_keys_of_token_tables(tmp_path):
    (tmp_path / "vocab.txt").write_text("a\nb\nc\n")
    table = np.diag([0.0, 1.0, 2.0])
    path = save(tmp_path / "model.safetensors", {"lm_head.kernel": table})
    keys = keys_in(json_lines(command("scan", path, "--rows", "--json").stdout))
    assert keys == {*KEYS["scan a --rows"].split(), "smallest_nonzero", "untrained", "tokens", "token_axis", "caveat"}
