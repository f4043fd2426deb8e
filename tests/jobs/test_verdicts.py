"""The last line and the exit code of a command are its report's verdict, which claims only what was examined."""

import json
import logging
import os

import h5py
import numpy as np
import pytest

import ckptool
from tests.support.files import save
from tests.support.jobs import command
from tests.support.terminal import on_terminal, unwrap

ONES = np.ones((2, 3), np.float32)
UNKNOWN_FILTER = 32123


def save_undecodable(path, values):
    """Beside a sound tensor, one behind a filter that no library here has."""
    with h5py.File(path, "w") as file:
        file["plain"] = ONES
        options = {"chunks": values.shape, "compression": UNKNOWN_FILTER, "allow_unknown_filter": True}
        hidden = file.create_dataset("hidden", values.shape, values.dtype, **options)
        hidden.id.write_direct_chunk((0, 0), values.tobytes())


@pytest.fixture(autouse=True)
def checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("good.safetensors", {"w": ONES})
    save("nan.safetensors", {"w": ONES * np.nan})
    save("none.safetensors", {})
    save("placeholders.safetensors", {"w": np.zeros(0, np.float32)})
    save("cut.safetensors", {"w": ONES})
    os.truncate("cut.safetensors", os.path.getsize("cut.safetensors") - 1)
    save_undecodable("hidden.h5", ONES * np.nan)
    np.savez("crc.npz", w=ONES)


CASES = [
    ("scan", ["good.safetensors"], True, 0, "1 tensor, 6 elements: no NaN or infinity"),
    ("scan", ["nan.safetensors"], False, 0, 'NaN or infinity in 1, first in "w"'),
    ("scan", ["nan.safetensors"], True, 1, 'NaN or infinity in 1, first in "w"'),
    ("scan", ["hidden.h5"], False, 0, "no NaN or infinity in those; 1 more cannot be decoded"),
    ("scan", ["hidden.h5"], True, 2, "no NaN or infinity in those; 1 error"),
    ("scan", ["none.safetensors"], True, 2, "no value was examined"),
    ("scan", ["placeholders.safetensors"], True, 2, "no value was examined"),
    ("scan", ["cut.safetensors"], False, 2, "no value was examined; 1 error"),
    ("trend", ["good.safetensors"], True, 0, "One step alone cannot show growth"),
    ("trend", ["nan.safetensors"], False, 0, "First NaN"),
    ("trend", ["nan.safetensors"], True, 1, "First NaN"),
    ("trend", ["hidden.h5"], True, 2, "1 of 1 step could not be examined in full"),
    ("trend", ["none.safetensors"], True, 2, "No value was examined"),
    ("verify", ["crc.npz"], False, 0, "Intact. 1 tensor: 1 ok"),
    ("verify", ["good.safetensors"], False, 0, "no checksum covers the values"),
    ("verify", ["cut.safetensors"], False, 1, "Damaged. 1 tensor: 1 corrupt"),
    ("verify", ["hidden.h5"], False, 2, "Undecided. 2 tensors: 1 unchecked, 1 not examined"),
    ("verify", ["none.safetensors"], False, 2, "Undecided. 0 tensors"),
    ("diff", ["good.safetensors", "crc.npz"], False, 0, "Same: 1 tensor equal"),
    ("diff", ["good.safetensors", "nan.safetensors"], False, 1, "Different: 1 changed"),
    ("diff", ["good.safetensors", "none.safetensors"], False, 1, "Different: 1 only in A"),
    ("diff", ["hidden.h5", "hidden.h5"], False, 2, "Undecided: 1 not compared, 1 same"),
    ("diff", ["none.safetensors", "none.safetensors"], False, 2, "Undecided: there is no value to compare"),
    ("diff", ["placeholders.safetensors"] * 2, False, 2, "Undecided: there is no value to compare"),
    ("ls", ["cut.safetensors"], False, 2, "the checkpoint is damaged"),
]


@pytest.mark.parametrize(("job", "paths", "check", "code", "words"), CASES)
def test_a_report_and_its_command_agree(job, paths, check, code, words):
    report = getattr(ckptool, job)(*paths, **{"check": True} if check else {})
    assert report.exit_code == code
    assert words in report.verdict
    arguments = [job, *paths, *["--check"] * check]
    assert command(*arguments, code=code).stderr.decode().splitlines()[-1] == report.verdict
    assert unwrap(on_terminal(*arguments, code=code)).splitlines()[-1] == report.verdict


def test_a_check_passes_once_the_undecodable_is_left_out():
    assert ckptool.scan("hidden.h5", check=True, exclude="hidden").exit_code == 0


def test_a_followed_check_ends_at_what_it_cannot_examine():
    os.mkdir("run")
    save_undecodable("run/step-1.h5", ONES)
    save_undecodable("run/step-2.h5", ONES)
    assert ckptool.trend("run", follow=True, check=True).exit_code == 2


@pytest.mark.parametrize("has_digest", [False, True])
@pytest.mark.parametrize("is_decodable", [False, True])
def test_a_manifest_vouches_only_for_what_it_compared(has_digest, is_decodable):
    with h5py.File("open.h5", "w") as file:
        file["plain"] = file["hidden"] = ONES
    ckptool.verify("open.h5", save="saved")
    with open("saved") as file:
        lines = [json.loads(line) for line in file]
    with open("manifest", "w") as file:
        for line in lines:
            print(
                json.dumps(line if has_digest or line.get("name") != "hidden" else line | {"digest": None}), file=file
            )
    report = ckptool.verify("open.h5" if is_decodable else "hidden.h5", against="manifest")
    is_compared = has_digest and is_decodable
    assert [row.status for row in report] == ["ok" if is_compared else "error", "ok"]
    assert report.exit_code == (0 if is_compared else 2)


@pytest.mark.parametrize("path", ["hidden.h5", "none.safetensors"])
def test_no_manifest_is_written_of_what_was_not_examined(path):
    assert ckptool.verify(path, save="manifest").exit_code == 2
    assert not os.path.exists("manifest")


def test_the_verdict_is_of_all_the_rows():
    report = ckptool.scan(["good.safetensors", "nan.safetensors"], check=True, top=1)
    assert (len(report), report.exit_code, report[:0].exit_code) == (1, 1, 1)


@pytest.mark.parametrize("job", ["ls", "info", "scan", "verify"])
def test_a_result_holds_the_notes_that_its_command_prints(job, caplog):
    caplog.set_level(logging.ERROR, "ckptool")
    for step in (1, 2):
        os.makedirs(f"run/checkpoint-{step}")
        save(f"run/checkpoint-{step}/model.safetensors", {"w": ONES})
    notes = getattr(ckptool, job)("run").notes
    printed = [line for line in command(job, "run").stderr.decode().splitlines() if line.startswith("note: ")]
    assert [f"note: {note}" for note in notes] == printed
    assert ["checkpoint-2" in note for note in notes] == ([] if job == "verify" else [True])  # It chooses no step.


WRITERS = {
    "read": lambda path, **options: ckptool.read("good.safetensors", "w", path, format="raw", **options),
    "verify": lambda path, **options: ckptool.verify("good.safetensors", save=path, **options),
    "show": lambda path, **options: ckptool.show("good.safetensors", "w", path, **options),
    "trend": lambda path, **options: ckptool.trend("good.safetensors", output=path, **options),
}


@pytest.mark.parametrize("job", WRITERS)
def test_only_force_replaces_a_file(job, tmp_path):
    path = tmp_path / ("out.png" if job in ("show", "trend") else "out")
    WRITERS[job](path)
    written = path.read_bytes()
    path.write_bytes(written + b"\n")
    with pytest.raises(ckptool.UsageError, match="force"):
        WRITERS[job](path)
    assert path.read_bytes() == written + b"\n"
    WRITERS[job](path, force=True)
    assert path.read_bytes() == written


def test_a_config_names_the_model_in_its_folder():
    os.mkdir("model")
    save("model/model.safetensors", {"w": ONES})
    with open("model/config.json", "w") as file:
        file.write("{}")
    assert list(ckptool.open("model/config.json")) == ["w"]


@pytest.mark.parametrize(("unfinished", "is_latest"), [("checkpoint-30", True), ("checkpoint-15", False)])
def test_trend_says_if_the_latest_step_was_unfinished(tmp_path, unfinished, is_latest):
    run = tmp_path / "run"
    for step in (10, 20):
        save(run / f"checkpoint-{step}/model.safetensors", {"w": ONES})
    (run / unfinished).mkdir()
    report = ckptool.trend(run, check=True)
    assert report.verdict.startswith("No alert in 2 steps")
    assert report.verdict.endswith(f"unfinished, and was not examined: {run / unfinished}") == is_latest
    assert report.exit_code == 0
    assert command("trend", run, "--check").stderr.decode().splitlines()[-1] == report.verdict
