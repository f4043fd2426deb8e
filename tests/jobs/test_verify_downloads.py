"""Tests of `verify` on downloads from the hub."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import ckptool
from ckptool.jobs.verify.downloads import HubRecord
from ckptool.storage.files import File
from ckptool.storage.local import LOCAL
from tests.support.downloads import COMMIT, INDEX, SHARDS, damage, download, weights
from tests.support.files import save
from tests.support.jobs import in_steps

LAYOUTS = ["cache", "local_dir"]


def statuses(report):
    return {row.name: row.status for row in report if row.name}


def file_faults(report):
    faults = zip([row for row in report if row.error], report.errors, strict=True)
    return sorted((os.path.basename(error.path), row.status) for row, error in faults if row.name is None)


ALL_OK = dict.fromkeys(["a0", "a1", "b0", "b1"], "ok")
SECOND_CORRUPT = ALL_OK | {"a1": "corrupt", "b1": "corrupt"}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("tree", "git"), [(True, "sha1"), (False, "sha1"), (False, "sha256")])
def test_a_whole_download_is_intact_and_wrong_bytes_are_corrupt(tmp_path, layout, tree, git):
    root = download(tmp_path, layout, tree=tree, git=git)
    report = ckptool.verify(root)
    assert (statuses(report), file_faults(report), report.exit_code) == (ALL_OK, [], 0)
    assert "the hub's hash holds for 8 files" in report.notes
    for name in (SHARDS[1], "tokenizer.json", "rust_model.ot"):
        damage(root / name)
    report = ckptool.verify([root, root / INDEX])
    assert (statuses(report), report.exit_code) == (SECOND_CORRUPT, 1)
    assert file_faults(report) == [("rust_model.ot", "corrupt"), ("tokenizer.json", "corrupt")]


def test_the_values_are_read_once(tmp_path, reads):
    root = download(
        tmp_path, "cache", extra={"a.safetensors": Path(save(tmp_path / "a", {"w": np.ones(10**6)})).read_bytes()}
    )
    assert statuses(ckptool.verify(root / "a.safetensors")) == {"w": "ok"}
    assert 8e6 < sum(reads) < 9e6


def test_only_the_first_link_of_the_cache_names_a_hash(tmp_path):
    root = download(tmp_path, "cache", tree=False)
    blob = (root / SHARDS[0]).resolve()
    shared = tmp_path / "blobs" / "ab" / ("ab" * 32)
    shared.parent.mkdir(parents=True)
    blob.rename(shared)
    blob.symlink_to(shared)
    assert statuses(ckptool.verify(root)) == ALL_OK
    (tmp_path / "mine.safetensors").symlink_to(root / SHARDS[0])
    assert set(statuses(ckptool.verify(tmp_path / "mine.safetensors")).values()) == {"ok"}
    assert set(statuses(ckptool.verify(shared)).values()) == {"unchecked"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_is_corrupt_whenever_it_was_zeroed(tmp_path, layout):
    root = download(tmp_path, layout)
    damage(root / SHARDS[1], keep_time=False)
    damage(root / "tokenizer.json", keep_time=False)
    report = ckptool.verify(root.parent.parent if layout == "cache" else root)
    assert (statuses(report), file_faults(report)) == (SECOND_CORRUPT, [("tokenizer.json", "corrupt")])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", [SHARDS[0], INDEX, "config.json"])
def test_a_file_of_zeros_is_one_fault(tmp_path, layout, name):
    root = download(tmp_path, layout)
    damage(root / name, start=0)
    report = ckptool.verify(root)
    assert report.exit_code == 1
    assert len({(os.path.basename(error.path), error.cause) for error in report.errors}) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tree", [True, False])
def test_an_edited_file_is_neither_corrupt_nor_ok(tmp_path, layout, tree):
    root = download(tmp_path, layout, tree=tree)
    (root / "config.json").write_text('{"model_type": "toy", "length": 8192}')
    os.replace(save(tmp_path / "tuned", weights(1, fill=2)), root / SHARDS[1])
    report = ckptool.verify(root)
    assert (statuses(report), report.exit_code) == (ALL_OK | {"a1": "unchecked", "b1": "unchecked"}, 0)
    assert any("changed since the download" in note and "config.json" in note for note in report.notes)


def test_an_emptied_text_file_is_no_edit(tmp_path):
    (tmp_path / "vocab.txt").touch()
    record = HubRecord("0" * 40, size=100, is_newer=True)
    assert not record.shows_edit(File(LOCAL, str(tmp_path / "vocab.txt")), is_sound=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_download_with_another_config_is_not_called_intact(tmp_path, layout):
    root = download(tmp_path, layout)
    (root / "config.json").write_text('{"model_type": "toy", "length": 8192}')
    assert "other files have changed since the download" in ckptool.verify(root).verdict


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_without_times_or_links_is_still_checked(tmp_path, layout):
    root = download(tmp_path / "first", layout)
    damage(root / SHARDS[1])
    (root / "config.json").write_text('{"model_type": "toy", "length": 8192}')
    shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copyfile)
    report = ckptool.verify(tmp_path / "copy" / root.relative_to(tmp_path / "first"))
    assert (statuses(report), file_faults(report)) == (SECOND_CORRUPT, [])


MODULES = {"modules.json": b"[]", "1_Pooling/config.json": b'{"mean": true}', "onnx/config.json": b'{"a": 1}'}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("without", "lacking"),
    [
        (["rust_model.ot", "README.md", "onnx/config.json"], []),
        (["README.md", "tokenizer.json", "tokenizer_config.json"], []),
        (["config.json"], ["config.json"]),
        (["1_Pooling/config.json"], ["config.json"]),
        (["README.md", "tokenizer.json"], ["tokenizer.json"]),
        (["tokenizer.json", "tokenizer_config.json"], ["tokenizer.json", "tokenizer_config.json"]),
        ([INDEX, "rust_model.ot"], [INDEX]),
    ],
)
def test_only_absent_files_that_the_model_needs_are_missing(tmp_path, layout, without, lacking):
    report = ckptool.verify(download(tmp_path, layout, without=without, extra=MODULES))
    assert (statuses(report), file_faults(report)) == (ALL_OK, [(name, "missing") for name in lacking])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_that_is_gone_is_missing_without_a_listing(tmp_path, layout):
    root = download(tmp_path, layout, tree=False)
    (root / "tokenizer.json").resolve().unlink()
    assert file_faults(ckptool.verify(root)) == [("tokenizer.json", "missing")]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_download_that_ended_before_the_weights_is_damaged(tmp_path, layout):
    root = download(tmp_path, layout, without=[*SHARDS, INDEX, "rust_model.ot"])
    report = ckptool.verify(root.parent.parent if layout == "cache" else root)
    assert (file_faults(report), report.exit_code) == ([(SHARDS[0], "missing")], 1)


@pytest.mark.parametrize("text", [b"", b"\xff\0", b"x\ny\nz\n", f"{COMMIT}\n{'0' * 32}\n1\n".encode()])
def test_a_record_that_names_no_hash_is_none(tmp_path, text):
    root = download(tmp_path, "local_dir")
    (root / f".cache/huggingface/download/{SHARDS[1]}.metadata").write_bytes(text)
    (root / f".cache/huggingface/trees/{COMMIT}.json").write_bytes(text)
    report = ckptool.verify(root)
    assert (statuses(report), report.exit_code) == (ALL_OK | {"a1": "unchecked", "b1": "unchecked"}, 0)


def test_a_selection_hashes_only_its_files_and_a_manifest_vouches_for_no_damage(tmp_path):
    root = download(tmp_path, "local_dir")
    assert statuses(ckptool.verify(root, save=tmp_path / "good")) == ALL_OK
    damage(root / SHARDS[1])
    damage(root / "README.md")
    assert [(row.name, row.status) for row in ckptool.verify(root, "a0")] == [("a0", "ok")]
    assert [(row.name, row.status) for row in ckptool.verify(root, "a1")] == [("a1", "corrupt")]
    assert statuses(ckptool.verify(root, against=tmp_path / "good")) == SECOND_CORRUPT
    assert ckptool.verify(root, save=tmp_path / "bad").exit_code == 1
    assert not (tmp_path / "bad").exists()


def test_a_job_resumes_by_file_and_its_progress_ends_at_its_total(tmp_path):
    root = download(tmp_path, "cache")
    damage(root / SHARDS[1])
    damage(root / "README.md")
    calls = []
    unbroken = ckptool.verify(root, run=ckptool.Run(progress=lambda *call: calls.append(call)))
    assert all(done <= total for done, total in calls)
    assert calls[-1][0] == calls[-1][1]
    report, runs = in_steps(lambda run: ckptool.verify(root, run=run), tmp_path / "state", threads=1)
    assert (list(report), report.notes[-1], runs) == (list(unbroken), unbroken.notes[-1], 8)


def test_two_snapshots_that_share_a_damaged_blob_have_one_fault(tmp_path):
    root = download(tmp_path, "cache")
    shutil.copytree(root, root.with_name("d" * 40), symlinks=True)
    damage(root / "README.md")
    assert file_faults(ckptool.verify(root.parent.parent)) == [("README.md", "corrupt")]
