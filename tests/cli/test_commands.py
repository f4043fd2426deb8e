import os
import re
import subprocess
import sys

import numpy as np
import pytest

import ckptool
from ckptool.cli.program import make_app
from tests.support.cases import Case, cut, flip_bit
from tests.support.files import save
from tests.support.jobs import command, json_lines

RUN = Case("tf2-run")
SHARDED = Case("safetensors-sharded")
COMMANDS = [each.callback.__name__ for each in make_app().registered_commands]


def test_version():
    assert command("--version").stdout.decode() == f"ckptool {ckptool.__version__}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example(name):
    assert re.search(rf"Example:\s+ckptool {name} ", command(name, "--help").stdout.decode())


def test_ls_in_a_pipe_is_plain_lines_and_says_what_it_chose():
    done = command("ls", RUN.folder, "*/kernel", "--exclude", "*/0/*")
    assert done.stdout.decode().splitlines() == [f"layers/{n}/kernel\tfloat32\t[8,16]\t512" for n in (1, 2, 10)]
    assert b"model.ckpt-200" in done.stderr


def test_ls_groups_and_sorts():
    assert [(r.name, r.tensors, r.nbytes) for r in ckptool.ls(RUN.path, depth=1, sort="size")] == [
        ("embed", 1, 262144),
        ("layers", 8, 2304),
        ("global_step", 1, 8),
    ]
    assert [(r.name, r.shape, r.tensors) for r in ckptool.ls(RUN.path, "layers*", fold=True)] == [
        ("layers/{0..2,10}/bias", (16,), 4),
        ("layers/{0..2,10}/kernel", (8, 16), 4),
    ]


def test_ls_pieces_say_which_file_holds_which_part():
    case = Case("tf1-sharded")
    [row] = json_lines(command("ls", ".", "floats[80:]", "--pieces", "--json", cwd=case.folder).stdout)
    assert (row["shape"], row["nbytes"]) == ([20, 9], 720)
    assert row["pieces"] == [
        {"file": "model.ckpt-00002-of-00003", "start": [30, 6], "stop": [100, 9]},
        {"file": "model.ckpt-00001-of-00003", "start": [70, 0], "stop": [100, 6]},
    ]


@pytest.mark.parametrize("case", [RUN, SHARDED, Case("tf1-dtypes")], ids=repr)
def test_ls_imports_nothing_heavy(case):
    def imports_of(*arguments):
        done = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True)
        return {line.split("|")[-1].strip() for line in done.stderr.decode().splitlines()}

    # An installation's own start-up files may import anything.
    imported = imports_of("-m", "ckptool", "ls", case.folder) - imports_of("-c", "pass")
    assert "typer" in imported
    assert not imported & {"textual", "ckptool.render.tables", "ckptool.render.csv_rows", "ckptool.render.progress"}
    assert not imported & {"numpy", "rich", "h5py", "sqlite3", "pydantic", "zipfile", "tensorstore", "gguf", "fsspec"}


def test_info_gives_one_object():
    [info] = json_lines(command("info", RUN.path, "--json").stdout)
    assert (info["format"], info["path"], info["metadata"]["step"]) == ("tf2", RUN.path, 200)
    assert (len(info["files"]), info["nbytes"]) == (2, sum(values.nbytes for values in RUN.arrays.values()))
    assert b"metadata\tstep\t200\n" in command("info", RUN.path).stdout


def test_scan_check_finds_and_an_error_outranks_a_finding():
    command("scan", RUN.path)
    command("scan", RUN.folder / "model.ckpt-100", "--check")
    assert b"layers/2/kernel" in command("scan", RUN.path, "--check", code=1).stderr
    rows = json_lines(command("scan", RUN.path, "absent", "--check", "--json", code=2).stdout)
    keys = "checkpoint name dtype shape count min max mean std zeros nan inf first_nonfinite l2 abs_max"
    assert (" ".join(rows[0]), " ".join(rows[-1]), rows[-1]["name"]) == (f"{keys} role", f"{keys} error", None)


def test_max_bytes_exits_75_with_no_report(tmp_path):
    job = ["scan", RUN.path, "--json", "--state", tmp_path / "state"]
    assert command(*job, "--max-bytes", "0.1MiB", code=75).stdout == b""
    assert command(*job, "--max-bytes", "1GB").stdout == command(*job[:3]).stdout
    assert b"needs --state" in command(*job[:3], "--max-bytes", 1, code=2).stderr
    assert b"not a size" in command(*job, "--max-bytes", "lots", code=2).stderr


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>404</html>", "web page"),
        (b"\x1f\x8b" + bytes(30), "damaged compressed data"),
        (b"just some words in a file", "unknown format"),
    ],
)
def test_each_impostor_has_its_own_message_alone_or_as_a_shard(tmp_path, content, words):
    case = SHARDED.copy_to(tmp_path)
    shard = case.folder / "model-00001-of-00003.safetensors"
    shard.write_bytes(content)
    message = command("ls", shard, code=2).stderr.decode()
    assert message.count("\n") == 1
    assert re.match(f"error: {shard.as_posix()}: .*{words}", message)
    [problem] = ckptool.open(case.path).problems
    assert re.match(f"{shard.as_posix()}: .*{words}", str(problem))


def test_a_short_shard_lists_says_how_short_and_spares_the_rest(tmp_path):
    case = SHARDED.copy_to(tmp_path)
    shard = case.folder / "model-00001-of-00003.safetensors"
    size = shard.stat().st_size
    cut(shard, 1000)
    done = command("ls", case.path, code=2)
    assert len(done.stdout.splitlines()) == 5
    assert f"it has 1000 bytes, and at least {size}" in done.stderr.decode()
    assert command("read", case.path, "embed", code=2).stdout == b""
    assert (
        command("read", case.path, "layers.0.weight", "--format", "raw").stdout
        == case.arrays["layers.0.weight"].tobytes()
    )


def test_only_debug_shows_a_traceback(tmp_path):
    case = RUN.copy_to(tmp_path)
    flip_bit(f"{case.path}.data-00000-of-00001", 9)
    job = ["read", case.path, "embed", "--format", "raw"]
    assert b'tensor "embed": the data does not match its stored checksum' in command(*job, code=2).stderr
    done = subprocess.run([sys.executable, "-m", "ckptool", *job, "--debug"], capture_output=True)
    assert (done.returncode, b"Traceback" in done.stderr) == (2, True)


def test_a_full_disk_is_an_error():
    with open("/dev/full", "wb") as full:
        for job in (["ls", RUN.path], ["read", RUN.path, "embed"]):
            done = subprocess.run([sys.executable, "-m", "ckptool", *job], stdout=full, stderr=subprocess.PIPE)
            assert (done.returncode, b"No space left" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    "words", ["ls m la", "read m w la", "show m la", "scan m --select la", "diff m m --exclude la"]
)
def test_the_shell_completes_tensor_names_that_are_inert(tmp_path, words):
    save(tmp_path / "m", dict.fromkeys(["layer.10", "layer.2", "other", "la$(x)", "la x"], np.zeros(1)))
    shell = {
        "_CKPTOOL_COMPLETE": "complete_bash",
        "COMP_WORDS": f"ckptool {words}",
        "COMP_CWORD": str(len(words.split())),
    }
    done = command(cwd=tmp_path, env=os.environ | shell)
    assert (done.stdout, done.stderr) == (b"layer.2\nlayer.10\n", b"")
