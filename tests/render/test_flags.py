"""The library names keywords, and the command line shows them as flags."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest

import ckptool
from ckptool.render.messages import replace_keywords_with_flags
from tests.support.files import save
from tests.support.jobs import command, json_lines


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Add `force=True` to replace it.", "Add --force to replace it."),
        ("`max_bytes=` needs `state=FILE`", "--max-bytes needs --state FILE"),
        ('Use `format="json"`, or `index=`.', "Use --format json, or --slice."),
        ('tensor "`force=True`": Run `pip install x`', 'tensor "`force=True`": Run `pip install x`'),
    ],
)
def test_keywords_become_flags(message, shown):
    assert replace_keywords_with_flags(message) == shown


def test_a_row_names_the_keyword_in_python_and_the_flag_on_the_command_line(tmp_path):
    save(tmp_path / "a", {"w": np.zeros(1)})
    [row] = ckptool.scan(tmp_path / "a", exclude="*")
    assert row.error.endswith("`exclude=` leaves no tensor")
    done = command("scan", "a", "--exclude", "*", "--json", cwd=tmp_path, code=2)
    assert json_lines(done.stdout)[0]["error"] == "a: --exclude leaves no tensor"
    assert done.stderr.startswith(b"error: a: --exclude leaves no tensor\n")


def test_no_message_of_the_library_names_a_flag():
    package = Path(ckptool.__file__).parent
    for path in package.rglob("*.py"):
        if path.relative_to(package).parts[0] in ("cli", "render", "browse"):
            continue
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                prose = re.sub(r"`[^`]*`", "", node.value)  # A whole command in backticks may have flags.
                assert not re.search(r" --[a-z]|^--[a-z-]+ ", prose), f"{path}: {node.value}"
