"""A read that fails once must not make a job skip a check, and so give another answer."""

import json
import shutil

import pytest
from safetensors.numpy import load_file

import ckptool
from tests.support.cases import FIXTURES
from tests.support.faults import Disk, FailingDisk
from tests.support.files import save
from tests.support.scenarios import scratch

LLAMA = FIXTURES / "adapters/bases/llama"
JOBS = {
    "verify": lambda root: ckptool.verify(root / "wider"),
    "verify of the file": lambda root: ckptool.verify(root / "wider/model.safetensors"),
    "diff": lambda root: ckptool.diff(root / "sound", root / "wider"),
    "diff --match": lambda root: ckptool.diff(root / "sound", root / "wider", match=True),
    "scan --rows": lambda root: ckptool.scan(root / "untrained", rows=True),
}


@pytest.fixture
def root():
    config = json.loads((LLAMA / "config.json").read_text())
    with scratch() as folder:
        for name in ("sound", "wider", "untrained"):
            shutil.copytree(LLAMA, folder / name)
        (folder / "wider/config.json").write_text(json.dumps(config | {"vocab_size": config["vocab_size"] + 1}))
        tensors = load_file(LLAMA / "model.safetensors")
        tensors["lm_head.weight"][3] = 0
        save(folder / "untrained/model.safetensors", tensors)
        (folder / "untrained/vocab.json").write_text(json.dumps({f"t{n}": n for n in range(config["vocab_size"])}))
        yield folder


def run(job, root, disk):
    ckptool.ReaderCache.shared().clear()
    with disk:
        report = JOBS[job](root)
    return list(report), report.verdict, report.exit_code


@pytest.mark.parametrize("job", JOBS)
def test_a_job_gives_its_answer_or_names_the_failed_read(root, job):
    expected = run(job, root, disk := Disk(root))
    assert any(path.endswith("config.json") for _, path in disk.calls)
    for number, call in enumerate(disk.calls):
        try:
            rows, verdict, exit_code = run(job, root, FailingDisk(root, number))
        except ckptool.StorageError:
            continue
        names_failure = exit_code != 0 and any("Input/output error" in (row.error or "") for row in rows)
        assert names_failure or (rows, verdict, exit_code) == expected, call


def test_info_finds_the_misfit_or_fails(root):
    ckptool.ReaderCache.shared().clear()
    with Disk(root) as disk:
        expected = ckptool.info(root / "wider")
    assert expected.misfits
    for number, call in enumerate(disk.calls):
        ckptool.ReaderCache.shared().clear()
        try:
            with FailingDisk(root, number):
                found = ckptool.info(root / "wider")
        except ckptool.StorageError:
            continue
        assert "Input/output error" in str(found.errors) or found == expected, call
