"""Errors stay objects in a report and across a resume, also from a state of version 1, which kept only messages."""

import json
import os
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import ckptool
from ckptool.jobs.verify import manifest
from ckptool.pipeline.state_file import StateFile
from ckptool.version import STATE_VERSION
from tests.support.jobs import in_steps
from tests.support.samples import STORED

JOBS = {
    "scan": lambda paths, run: ckptool.scan(paths, run=run),
    "verify": lambda paths, run: ckptool.verify(paths, run=run),
    "diff": lambda paths, run: ckptool.diff(*paths, run=run),
}


@pytest.fixture
def paths(tmp_path):
    """Two archives, each with a flipped bit in the first of its tensors."""
    paths = [tmp_path / "first.npz", tmp_path / "second.npz"]
    for path in paths:
        np.savez(path, a=np.full(300, 7, np.uint8), b=np.ones(300), c=np.ones(300))
        path.write_bytes(path.read_bytes().replace(b"\7" * 300, b"\6" + b"\7" * 299))
    return paths


def describe(report):
    return [(type(error), error.path, error.tensor, str(error)) for error in report.errors]


@pytest.mark.parametrize("job", JOBS)
def test_a_resumed_report_has_the_same_errors(paths, tmp_path, job):
    unbroken = JOBS[job](paths, None)
    assert describe(unbroken)[0][:3] == (ckptool.CorruptError, os.path.realpath(paths[0]), "a")
    assert [str(error) for error in unbroken.errors] == [row.error for row in unbroken if row.error]
    assert all(type(row.error) is str for row in unbroken if row.error)
    resumed, runs = in_steps(lambda run: JOBS[job](paths, run), tmp_path / "state", block_bytes=1024)
    assert runs > 2
    assert describe(resumed) == describe(unbroken)


def rewrite_as_version_1(state, job):
    with closing(StateFile(str(state))) as file:
        values = {key: json.loads(value) for key, value in file.values.items()}
        error_keys = [key for key in values if "errors/" in key]
        for key in error_keys:
            if not key.startswith("row_errors"):
                [saved] = values[key]
                message = str(ckptool.CkptoolError(**{k: v for k, v in saved.items() if k != "kind"}))
                results = values[key.replace("/errors/", "/results/")]
                results[results.index(None)] = {"status": "corrupt", "message": message} if job == "verify" else message
        kept = {key: json.dumps(value).encode() for key, value in values.items() if key not in error_keys}
        file.commit(kept, error_keys, version=1)
    return error_keys


@pytest.mark.parametrize("job", JOBS)
def test_the_messages_of_version_1_become_errors(paths, tmp_path, job):
    state = tmp_path / "state"
    with pytest.raises(ckptool.StoppedError):
        JOBS[job](paths, ckptool.Run(state, max_bytes=6000, block_bytes=1024))
    assert len(rewrite_as_version_1(state, job)) == (1 if job == "diff" else 2)
    with pytest.raises(ckptool.StoppedError):
        JOBS[job](paths, ckptool.Run(state, max_bytes=1, block_bytes=1024))
    with closing(sqlite3.connect(state)) as database:
        assert database.execute("PRAGMA user_version").fetchall() == [(STATE_VERSION,)]
    resumed, unbroken = (JOBS[job](paths, ckptool.Run(path, block_bytes=1024)) for path in (state, None))
    assert resumed == unbroken
    assert [str(error) for error in resumed.errors] == [str(error) for error in unbroken.errors]


def test_a_manifest_has_the_fingerprint_that_version_1_saved_of_it():
    entries = manifest.read_manifest(str(STORED / "version-1/manifest.jsonl"))
    assert manifest.compute_fingerprint(entries) == "e277ee2d9bcfbf4f"
