"""What the commands show on a terminal."""

import io
import re

import numpy as np

from tests.support.cases import Case
from tests.support.files import save
from tests.support.jobs import command, json_lines
from tests.support.terminal import on_terminal

RUN = Case("tf2-run")


def test_a_terminal_gets_tables_with_totals():
    assert on_terminal("ls", RUN.path, "embed", "global_step").splitlines() == [
        "name         dtype    shape           size",
        "embed        float32  [1024, 64]  262.1 kB",
        "global_step  int64    []               8 B",
        "2 tensors, 65.5k elements, 262.2 kB",
    ]
    report = on_terminal("scan", RUN.path, "--histogram")
    assert "1 NaN, first at [3, 5]" in report
    assert "█" in report
    assert "\x1b[" in on_terminal("info", RUN.path, colour=True)


def test_a_terminal_gets_an_abridged_view_that_says_so_and_no_binary():
    shown = on_terminal("read", RUN.path, "embed[::-1]")
    assert re.search(r"\[\[ *1023\.0 .*\.\.\..* 0\.75\]\]\nAbridged", shown, re.DOTALL)
    assert "Abridged" not in on_terminal("read", RUN.path, "embed[:4]")
    whole = on_terminal("read", RUN.path, "embed", "--full")
    assert np.array_equal(np.loadtxt(io.StringIO(whole)), RUN.arrays["embed"])
    assert "binary" in on_terminal("read", RUN.path, "embed", "--format", "raw", code=2)


def test_names_and_metadata_stay_text(tmp_path):
    name = "[red]a\x1b[2J\n\t\x9b\u202e"
    path = save(tmp_path / "m", {name: np.zeros(2)}, {name: name})
    for job in (["ls", path], ["info", path], ["scan", path], ["read", path, "*", "*"]):
        for text in (command(*job).stdout.decode(), on_terminal(*job)):
            assert r"[red]a\x1b[2J\n\t\x9b\u202e" in text
            assert not re.search("[\x1b\x9b\u202e]", text)
    assert json_lines(command("ls", path, "--json").stdout)[0]["name"] == name
    assert b"\x1b" not in command("read", path, "[red]", code=2).stderr


def test_a_scan_of_many_steps_ends_with_a_line_for_each():
    *report, _ = on_terminal("scan", "model.ckpt-*", cwd=RUN.folder, columns=120).splitlines()
    assert [line.split()[0] for line in report[-3:]] == [f"model.ckpt-{step}" for step in (90, 100, 200)]
    assert [line.partition("<- ")[2] for line in report[-3:]] == ["", "", "first NaN: layers/2/kernel [3, 5]"]
    assert re.search(r"layers/0/bias .* all zeros", "\n".join(report))


def test_no_command_overflows_80_columns_with_long_names(tmp_path):
    prefix = "base_model.model."
    names = [f"{prefix}model.decoder.layers.{layer}.encoder_attn.q_proj.lora_magnitude_vector" for layer in range(3)]
    save(tmp_path / "m", {name: np.ones((200, 300)) for name in names})
    for code, *job in (
        (0, "ls", "m", "--pieces"),
        (0, "scan", "m", "--rows", "--histogram", "--sort", "l2"),
        (0, "verify", "m"),
        (0, "read", "m", names[0]),
        (0, "show", "m", names[0]),
        (2, "read", "m", names[0] + "s"),
        (0, "export", "m", "out", "--rename", f"{prefix}=", "--dry-run"),
    ):
        shown = on_terminal(*job, code=code, columns=80, cwd=tmp_path)
        assert max(map(len, shown.splitlines())) <= 80, shown
    assert shown.count(prefix) == 1
    assert command("read", tmp_path / "m", names[0] + "s", code=2).stderr.count(b"\n") == 1
