import json
import os
import shutil

import numpy as np
import pytest
from blake3 import blake3
from hypothesis import given, settings

import ckptool
from ckptool.kernels import digests
from tests.support import pickles
from tests.support.cases import CASES, Case, cut, flip_bit
from tests.support.files import save
from tests.support.jobs import command, in_steps, json_lines
from tests.support.strategies import sharded_tensors, stored
from tests.support.tensorflow_files import save_v2
from tests.support.terminal import on_terminal

ARRAYS = {"a": np.arange(12, dtype=np.float32).reshape(3, 4), "b": np.arange(5, dtype=np.int64)}


def digest_of(values, leaf_bytes=4 * 2**20):
    raw = (
        b"".join(len(v).to_bytes(8, "little") + v for v in values.flat) if values.dtype == object else values.tobytes()
    )
    leaves = [blake3(raw[at : at + leaf_bytes]).digest() for at in range(0, len(raw), leaf_bytes)]
    return blake3(b"".join(leaves)).hexdigest()


def statuses(*arguments, **options):
    return {row.name: row.status for row in ckptool.verify(*arguments, **options)}


@pytest.fixture
def saved(tmp_path):
    ckptool.verify(save_v2(tmp_path / "original", ARRAYS), save=tmp_path / "manifest")
    return tmp_path / "manifest"


@pytest.mark.parametrize(
    ("name", "status"),
    [("dcp-grid", "ok"), ("tf2-dtypes", "ok"), ("safetensors-dtypes", "unchecked")],
)
def test_an_empty_tensor_has_the_status_of_its_neighbours(name, status):
    case = Case(name)
    assert any(0 in shape for _, shape in case.listing.values())
    assert set(statuses(case.path).values()) == {status}


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_every_fixture_is_whole_and_has_the_digests_of_its_source(case, tmp_path):
    unexamined = [name for name, status in statuses(case.path).items() if status == "error"]
    assert not case.arrays.keys() & unexamined
    listing = {name: facts for name, facts in case.listing.items() if name not in unexamined}
    found = statuses(case.path, exclude=unexamined, save=tmp_path / "manifest")
    assert found.keys() == listing.keys()
    assert set(found.values()) <= {"ok", "unchecked"}
    if case.facts["large"]:
        assert found[case.facts["large"]] == ("ok" if case.facts["checksummed"] else "unchecked")
    head, *lines = json_lines((tmp_path / "manifest").read_bytes())
    assert head == {"ckptool_manifest": 1}
    assert {line["name"]: (line["dtype"], tuple(line["shape"])) for line in lines} == listing
    assert {line["name"]: line["digest"] for line in lines if line["digest"]} == {
        name: digest_of(values) for name, values in case.arrays.items()
    }
    again = statuses(case.path, against=tmp_path / "manifest")
    assert {again[name] for name in case.arrays} <= {"ok"}


@settings(max_examples=60)
@given(sharded_tensors())
def test_a_digest_is_the_same_for_any_sharding_and_any_stop(example):
    values, boxes, _, storage = example
    leaf_bytes = 8 * max(2, values.size // 7)
    with stored(values, boxes, storage) as (path, folder), pytest.MonkeyPatch.context() as patch:
        patch.setattr(digests, "LEAF_BYTES", leaf_bytes)

        def job(run):
            return ckptool.verify(path, save=folder / "manifest", run=run)

        [row], _ = in_steps(job, folder / "state", block_bytes=20 * max(9, values.size))
    assert (row.status, row.digest) == ("ok", digest_of(values, leaf_bytes))


def test_leaves_are_four_mebibytes_whatever_the_rows(tmp_path):
    values = np.random.default_rng(0).random((3, 701, 1013), np.float32)
    [row] = ckptool.verify(save(tmp_path / "m", {"w": values}), save=tmp_path / "manifest")
    assert row.digest == digest_of(values)


@pytest.mark.parametrize("case", [case for case in CASES if case.facts["checksummed"]], ids=repr)
@pytest.mark.parametrize("with_digests", [False, True])
def test_a_flipped_bit_is_pinned_to_its_tensor(case, with_digests, tmp_path):
    case = case.copy_to(tmp_path)
    file = max(ckptool.open(case.path).files, key=os.path.getsize)
    flip_bit(file, os.path.getsize(file) // 2)
    found = statuses(case.path, save=tmp_path / "manifest" if with_digests else None)
    without_values = {name for name, (_, shape) in case.listing.items() if 0 in shape or name not in case.arrays}
    assert {name: status for name, status in found.items() if status != "ok" and name not in without_values} == {
        case.facts["large"]: "corrupt"
    }
    assert not (tmp_path / "manifest").exists()


def test_a_keras_archive_is_covered_by_its_zip_crc(tmp_path):
    case = Case("hdf5-keras3-archive").copy_to(tmp_path)
    assert set(statuses(case.path).values()) == {"ok"}
    values = max(case.arrays.values(), key=np.size)
    flip_bit(case.path, (case.folder / "model.keras").read_bytes().index(values.tobytes()))
    assert statuses(case.path) == dict.fromkeys(case.arrays, "unchecked") | {None: "corrupt"}


def test_a_manifest_holds_in_another_format_and_names_what_differs(saved, tmp_path):
    assert statuses(save(tmp_path / "same", ARRAYS), against=saved) == {"a": "ok", "b": "ok"}
    for number, (arrays, expected) in enumerate(
        [
            ({"a": ARRAYS["a"] + 1, "c": ARRAYS["b"]}, {"a": "corrupt", "b": "missing", "c": "extra"}),
            ({"a": ARRAYS["a"].reshape(4, 3), "b": ARRAYS["b"].view(np.uint64)}, {"a": "corrupt", "b": "corrupt"}),
        ]
    ):
        assert statuses(save(tmp_path / str(number), arrays), against=saved) == expected
    assert statuses(save(tmp_path / "part", {"a": ARRAYS["a"]}), exclude="b", against=saved) == {"a": "ok"}


def test_a_manifest_that_went_through_windows_still_works(saved, tmp_path):
    lines = [json.dumps(json.loads(line), separators=(" , ", " : ")) for line in saved.read_text().splitlines()]
    saved.write_text("\n" + "\n\n".join(lines), "utf-8-sig", newline="\r\n")
    assert statuses(tmp_path / "original", against=saved) == {"a": "ok", "b": "ok"}


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text[:-30], "damaged at line 3"),
        (lambda text: text.replace('"digest":"', '"digest":"z'), "damaged at line 2"),
        (lambda text: text.replace('"b"', '"a"'), "twice"),
        (lambda text: text.replace(": 1}", ": 2}"), "version 2"),
        (lambda text: "abc123  model.safetensors\n", "not a ckptool manifest"),
        (lambda text: "", "not a ckptool manifest"),
    ],
)
def test_a_damaged_or_foreign_manifest_is_refused_before_any_work(saved, spoil, words):
    saved.write_text(spoil(saved.read_text()))
    with pytest.raises(ckptool.CkptoolError, match=words):
        ckptool.verify("never looked for", against=saved)


def test_saving_replaces_no_input_and_nothing_unasked(saved, tmp_path):
    original, other = tmp_path / "original", save(tmp_path / "other", ARRAYS)
    ckptool.verify(original, save=saved, force=True)
    for checkpoints, options, words in [
        (original, {"save": tmp_path / "original.index"}, "one of the inputs"),
        (original, {"save": saved, "against": saved}, "one of the inputs"),
        (original, {"save": other}, "exists already"),
        ([original, other], {"save": saved}, "one checkpoint"),
    ]:
        with pytest.raises(ckptool.UsageError, match=words):
            ckptool.verify(checkpoints, **options)


def test_an_index_is_held_against_its_files_in_both_directions(tmp_path):
    case = Case("safetensors-sharded").copy_to(tmp_path)
    index = case.folder / "model.safetensors.index.json"
    text = index.read_text()
    index.write_text(text.replace('"layers.0.weight"', '"ghost"'))
    assert {n: s for n, s in statuses(case.path).items() if s != "unchecked"} == {
        "ghost": "missing",
        "layers.0.weight": "extra",
    }
    document = json.loads(text)
    del document["weight_map"]["embed"]
    index.write_text(json.dumps(document))
    assert "does not name this shard" in ckptool.verify(case.path)[-1].error


def test_a_keras_index_is_held_against_its_files(tmp_path):
    case = Case("hdf5-keras3-sharded").copy_to(tmp_path)
    index = case.folder / "model.weights.json"
    index.write_text(index.read_text().replace("dense_1", "ghost"))
    found = statuses(case.path)
    assert (found[None], found["layers/dense_1/vars/0"], found["layers/dense/vars/0"]) == (
        "missing",
        "extra",
        "unchecked",
    )


def test_damage_exits_1_and_what_cannot_be_examined_exits_2(tmp_path):
    case = Case("tf2-run").copy_to(tmp_path)
    command("verify", case.folder / "model.ckpt-*")
    cut(case.folder / "model.ckpt-90.data-00000-of-00001", -1)
    os.unlink(case.folder / "model.ckpt-100.data-00000-of-00001")
    rows = json_lines(command("verify", case.folder / "model.ckpt-*", "--json", code=1).stdout)
    assert [row["status"] for row in rows] == ["ok"] * 7 + ["corrupt", "ok", "ok"] + ["missing"] * 10 + ["ok"] * 10
    assert all(("error" in row) == (row["status"] != "ok") for row in rows)
    shutil.copy(__file__, tmp_path / "script")
    command("verify", case.folder / "model.ckpt-90", tmp_path / "script", code=2)


def test_a_check_that_was_not_made_never_looks_like_a_pass():
    path = Case("safetensors-sharded").path
    for text in (on_terminal("verify", path), command("verify", path).stderr.decode()):
        assert "no checksum covers the values. 5 tensors: 5 unchecked" in text
    assert "--against" in on_terminal("verify", path)


def test_a_tensor_subclass_is_examined_through_its_inner_tensors(tmp_path):
    def save_subclass(name, codes):
        kind = pickles.Named("torchao.Tensor")
        rebuild = pickles.Named("torch._utils._rebuild_wrapper_subclass")
        arguments = (kind, pickles.Named("torch.float32"), (3, 4), (4, 1), 0)
        inner = {"qdata": pickles.tensor(codes)}
        weight = pickles.Call("torch._tensor._rebuild_from_type_v2", rebuild, kind, arguments, inner)
        return pickles.save(tmp_path / name, {"fc.weight": weight})

    path, manifest = save_subclass("a.pt", ARRAYS["a"]), tmp_path / "manifest.jsonl"
    for options in ({}, {"save": manifest}, {"against": manifest}):
        assert ckptool.verify(path, **options).exit_code == 0
    assert ckptool.verify(save_subclass("b.pt", ARRAYS["a"] + 1), against=manifest).exit_code == 1
    assert ckptool.verify(path, exclude="*.qdata").exit_code == 2
    assert ckptool.scan(path, check=True).exit_code == 2
