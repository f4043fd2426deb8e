"""The commands where people really run them: odd paths, a bare locale, a narrow terminal."""

import os
import re
import shutil

import numpy as np
import pytest

import ckptool
from tests.support.cases import CASES, Case, assert_same
from tests.support.files import save
from tests.support.jobs import command, json_lines
from tests.support.terminal import on_terminal

ODD_NAME = "my modèle [v2] (100%) #1?"
ONE_OF_EACH_LAYOUT = [case for case in CASES if len(list(case.folder.rglob("*"))) > 1 or "dtypes" in case.name]
RUN = Case("tf2-run")


@pytest.mark.parametrize("case", ONE_OF_EACH_LAYOUT, ids=repr)
def test_a_folder_with_spaces_accents_and_brackets_reads_the_same(tmp_path, case):
    copy = Case(case.name, shutil.copytree(case.folder, tmp_path / ODD_NAME))
    checkpoint = ckptool.open(copy.path, dequantize=False)
    assert (checkpoint.keys(), checkpoint.problems) == (case.listing.keys(), [])
    for name, values in case.arrays.items():
        assert_same(checkpoint[name][...], values)


def test_a_bare_locale_changes_no_byte(tmp_path):
    folder, name = tmp_path / ODD_NAME, "poids/é.重み"
    path = save(folder / f"{ODD_NAME}.safetensors", {name: np.arange(3.0)}, {"clé": "値"})
    bare = {"LANG": "C", "LC_ALL": "C"}
    state = ["--state", folder / "état ?.state"]
    for job in (
        ["ls", folder],
        ["info", path],
        ["read", path, name, *state],
        ["scan", path, "--json", *state],
        ["verify", path, "--save", folder / "é.jsonl", "--force"],
        ["diff", path, folder, "--select", "*é*"],
        ["export", path, tmp_path / "é", "--force", "--json", "--rename", "é=è"],
        ["show", path, name],
    ):
        assert command(*job, env=os.environ | bare).stdout == command(*job).stdout != b""
    assert json_lines(command("ls", tmp_path / "é", "--json").stdout)[0]["name"] == "poids/è.重み"


@pytest.mark.parametrize(
    "job",
    [
        ["ls", "model.ckpt-200"],
        ["ls", "model.ckpt-200", "--fold"],
        ["info", "model.ckpt-200"],
        ["read", "model.ckpt-200", "embed"],
        ["scan", "model.ckpt-?00", "--histogram"],
        ["diff", "model.ckpt-100", "model.ckpt-200"],
        ["show", "model.ckpt-200", "embed"],
        ["export", "model.ckpt-200", "out", "--dry-run"],
    ],
    ids=" ".join,
)
def test_tables_fit_40_columns_and_no_color_means_none(job):
    shown = on_terminal(*job, columns=40, cwd=RUN.folder, code=int(job[0] == "diff"))
    assert "\x1b" not in shown
    # Sentences may wrap. A row of a table, known by its wide gaps, may not.
    assert [line for line in shown.splitlines() if len(line) > 40 and re.search(r"\S  +\S|[▒░]", line)] == []
