"""The manual is true: its examples give what it shows, and it leaves out no part of the interface."""

import doctest
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
from safetensors.numpy import load_file

import ckptool
from ckptool.cli.program import make_app
from tests.support import conversions, pickles, runs
from tests.support.cases import FIXTURES
from tests.support.files import save
from tests.support.terminal import shell_on_terminal

ROOT = FIXTURES.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ |```).*\n)*)", re.MULTILINE)
RECIPE = re.compile(r"^ckptool (?:.*\\\n)*.*", re.MULTILINE)
STAND_INS = {
    "base": "adapters/bases/llama",
    "lora": "adapters/cases/plain",
    "model-gptq": "quantized/gptq-auto-round",
    "zero-run": "checkpoints/ranks-zero3",
    "global_step_40/actor": "checkpoints/ranks-fsdp-tp",
}
"""The fixture behind each name that the `sh` examples use for a reader's own checkpoint."""
LLAMA_2_AXES = {
    "tok_embeddings.weight": 1,
    **{f"layers.0.attention.{name}.weight": axis for name, axis in {"wq": 0, "wk": 0, "wv": 0, "wo": 1}.items()},
    **{f"layers.0.feed_forward.{name}.weight": axis for name, axis in {"w1": 0, "w2": 1, "w3": 0}.items()},
    "output.weight": 0,
}


def pages_with(mark):
    return pytest.mark.parametrize("page", [page for page in PAGES if mark in page.read_text()], ids=lambda p: p.stem)


def find_recipes(page):
    """The `ckptool` commands in the page's `sh` blocks."""
    return [line for block in re.findall(r"(?s)```sh\n(.*?)```", page.read_text()) for line in RECIPE.findall(block)]


def save_llama_2(folder):
    """Save two ranks as Meta cuts them, and return the whole model."""
    rng = np.random.default_rng(0)
    whole = {name: rng.standard_normal((4, 6), np.float32) for name in LLAMA_2_AXES}
    copies = {name: rng.standard_normal(6, np.float32) for name in ("layers.0.ffn_norm.weight", "norm.weight")}
    folder.mkdir()
    for rank in range(2):
        parts = {name: np.split(whole[name], 2, axis)[rank] for name, axis in LLAMA_2_AXES.items()}
        state = {name: pickles.tensor(values) for name, values in (parts | copies).items()}
        pickles.save(folder / f"consolidated.{rank:02}.pth", state)
    return whole | copies


def save_stand_ins(folder):
    for name, fixture in STAND_INS.items():
        shutil.copytree(FIXTURES / fixture, folder / name)
    with np.load(FIXTURES / "quantized/gptq-auto-round.npz") as floats:
        save(folder / "model-float/model.safetensors", dict(floats))

    model = conversions.make_model()
    for name in ("model", "copy"):
        save(folder / name / "model.safetensors", model)
    np.savez(folder / "converted.npz", **convert(model, conversions.to_flax))
    conversions.write_gguf(folder / "model-q8_0.gguf", convert(model, conversions.to_llama_cpp), "Q8_0")

    for step in (5, 10):
        runs.save_step(folder / "run", step)
        state = {"state": {0: {"exp_avg": pickles.tensor(np.ones(4, np.float32))}}, "param_groups": [{"params": [0]}]}
        pickles.save(folder / f"run/checkpoint-{step}/optimizer.pt", state)
    runs.save_diverging_run(folder / "diverging-run")
    runs.save_lightning(folder / "last.ckpt", 10)
    save_llama_2(folder / "llama-2-13b")


def convert(model, conversion):
    return dict(conversion(number, name, values)[:2] for number, (name, values) in enumerate(model.items()))


@pytest.fixture(autouse=True)
def command_on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture
def among_fixtures(page, tmp_path, monkeypatch):
    fixtures = shutil.copytree(FIXTURES, tmp_path / "fixtures")
    monkeypatch.chdir(fixtures if page == ROOT / "README.md" else fixtures / "checkpoints")


@pages_with("```console")
def test_commands_print_what_is_shown(page, among_fixtures):
    examples = EXAMPLE.findall(page.read_text())
    assert examples
    for line, shown in examples:
        assert shell_on_terminal(line)[1] == shown, line


@pytest.mark.parametrize("page", [page for page in PAGES if find_recipes(page)], ids=lambda page: page.stem)
def test_recipes_run_as_printed(page, tmp_path):
    if page == ROOT / "README.md":
        shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    else:
        save_stand_ins(tmp_path)
    commands = typer.main.get_command(make_app()).commands
    for line in find_recipes(page):
        if "://" in line:  # Never run, since the host is not ours.
            flags = {flag for option in commands[line.split()[1]].params for flag in option.opts}
            assert set(re.findall(r" (--?[a-z-]+)", line)) <= flags, line
        else:
            stated = re.search(r"#.*exits with (\d+)", line)
            code, shown = shell_on_terminal(line, cwd=tmp_path)
            assert code == (int(stated[1]) if stated else 0), f"{line}\n{shown}"
            assert "warning:" not in shown, line


def test_the_recipe_for_llama_2_gives_the_whole_model(tmp_path):
    whole = save_llama_2(tmp_path / "llama-2-13b")
    [line] = [line for line in find_recipes(ROOT / "docs/ranks.md") if "llama-2-13b" in line]
    shell_on_terminal(line, cwd=tmp_path)
    np.testing.assert_equal(load_file(tmp_path / "llama.safetensors"), whole)


@pages_with("```pycon")
def test_python_gives_what_is_shown(page, among_fixtures):
    failed, tried = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert tried
    assert not failed


@pages_with("](")
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        assert not anchor or anchor in [title.lower().replace(" ", "-") for title in re.findall("(?m)^#+ (.*)", text)]


def test_every_command_and_flag_is_documented():
    text, group = (ROOT / "docs/commands.md").read_text(), typer.main.get_command(make_app())
    assert all(f"\n## {name}\n" in text for name in group.commands)
    flags = {flag for each in (group, *group.commands.values()) for option in each.params for flag in option.opts}
    assert {flag for flag in flags if flag.startswith("-")} <= set(re.findall(r"[` ](--?[a-z-]+)", text))


def test_every_public_name_is_documented():
    assert set(ckptool.__all__) <= set(re.findall(r"`(\w+)", (ROOT / "docs/python.md").read_text()))


@pytest.mark.parametrize("page", ["architecture", "contributing"])
def test_the_source_files_that_a_page_names_exist(page):
    paths = re.findall(r"`([a-z_/]+(?:\.py|/))`", (ROOT / f"docs/{page}.md").read_text())
    folders = [ROOT, ROOT / "ckptool", ROOT / "ckptool/pipeline"]
    absent = {path for path in paths if not any((folder / path).exists() for folder in folders)}
    assert absent <= {"run/", "fixtures/writers/yours_cases.py"}
