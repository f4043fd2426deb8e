"""What a short command imports, since that is most of its time."""

import re
import subprocess
import sys

import numpy as np
import pytest

import ckptool
from ckptool.patterns import compile_lazily

_LIST_MODULES_AT_EXIT = """
import os, sys
from ckptool.cli.main import main
assert "typer" not in sys.modules
before = set(sys.modules)
os._exit = lambda code: print(code, *(set(sys.modules) - before), file=sys.stderr)
main()
"""
_LIBRARIES_OF_LS = {"ckptool", "fastcrc", "msgspec", "typer", "annotated_doc", "shellingham", "typing_extensions"}
_PACKAGES_OF_LS = """assembly cli conventions discovery errors exit_codes formats jobs limits notes patterns reader
render storage tables tensors text"""
_JOBS_OF_LS = {"grouping", "ls", "report", "warnings"}


@pytest.mark.parametrize("name", ["model.safetensors", ""])
def test_ls_imports_only_what_a_listing_needs(tmp_path, name):
    np.savez(tmp_path / "source.npz", w=np.zeros(2, np.float32))
    folder = tmp_path / "model"
    folder.mkdir()
    ckptool.export(tmp_path / "source.npz", folder / "model.safetensors")
    command = [sys.executable, "-c", _LIST_MODULES_AT_EXIT, "ls", folder / name]
    code, *modules = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()[-1].split()
    assert code == "0"
    paths = [module.split(".") for module in modules]
    libraries = {path[0] for path in paths if not path[0].startswith("_")}
    assert libraries - sys.stdlib_module_names <= _LIBRARIES_OF_LS
    assert not libraries & {"asyncio", "concurrent", "csv", "dataclasses", "sqlite3", "tarfile", "tempfile", "zipfile"}
    assert {path[1] for path in paths if path[0] == "ckptool"} <= set(_PACKAGES_OF_LS.split())
    assert {path[2] for path in paths if path[:2] == ["ckptool", "jobs"]} == _JOBS_OF_LS


def test_a_lazy_pattern_is_compiled_on_first_use_with_its_flags():
    broken = compile_lazily("(")
    with pytest.raises(re.error):
        broken.match("")
    assert compile_lazily("a+", re.IGNORECASE).sub("-", "bAac") == "b-c"


@pytest.mark.parametrize("arguments", [["verify"], ["read", "w[:1]", "--format", "csv"]])
def test_a_job_that_computes_nothing_on_float32_imports_no_kernel_library(tmp_path, arguments):
    np.savez(tmp_path / "model.npz", w=np.zeros(2, np.float32))
    command = [sys.executable, "-c", _LIST_MODULES_AT_EXIT, arguments[0], tmp_path / "model.npz", *arguments[1:]]
    code, *modules = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()[-1].split()
    assert code == "0"
    assert not {"ml_dtypes", "numkong"} & set(modules)
