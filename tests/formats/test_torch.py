"""What is particular to torch.save files."""

import io
import os
import pickle
import struct
import sys
import tarfile
import tracemalloc
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import ckptool
from ckptool.formats import torch
from ckptool.storage.registry import open_file
from ckptool.text import to_json
from tests.support.cases import Case, assert_same, cut, flip_bit
from tests.support.jobs import command
from tests.support.pickles import Call, Stored, save, tensor, write_archive

TRAINING = Case("torch-training")


def offset_of(path, values):
    return Path(path).read_bytes().index(np.asarray(values).tobytes())


def legacy(path, pickled, keys=b"\x80\x02].", data=b""):
    header = b"".join(pickle.dumps(each, 2) for each in (0x1950A86A20F9469CFC6C, 1001, {}))
    Path(path).write_bytes(header + pickled + keys + data)
    return path


@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
def test_nothing_that_a_pickle_names_is_called(tmp_path, protocol):
    marker = str(tmp_path / "marker")
    calls = [Call("builtins.open", marker, "w"), Call("os.mkdir", marker), Call("pathlib.Path.touch", marker)]
    path = save(tmp_path / "model.pt", {"w": tensor([1, 2]), "calls": calls}, protocol)
    assert ckptool.open(path)["w"][...].tolist() == [1, 2]
    assert {"builtins.open", "os.mkdir"} <= set(ckptool.info(path).metadata["pickle_classes"])
    assert not os.path.exists(marker)


@pytest.mark.parametrize(
    "call",
    [b"cos\nmkdir\n(V%s\ntR.", b"(V%s\nios\nmkdir\n.", b"(cos\nmkdir\nV%s\no.", b"Vos\nVmkdir\n\x93V%s\n\x85\x81."],
)
def test_no_way_of_spelling_a_call_runs_it(tmp_path, call):
    path = legacy(tmp_path / "model.pt", call % bytes(tmp_path / "marker"))
    assert ckptool.info(path).metadata["pickle_classes"] == ["os.mkdir"]
    assert not (tmp_path / "marker").exists()


def test_a_module_that_a_pickle_names_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "authors_code.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    path = save(tmp_path / "model.pt", {"pickle_classes": [], "x": Call("authors_code.Net", 1, tensor([3]))})
    assert list(ckptool.open(path)) == ["x.1"]
    assert "authors_code.Net" in ckptool.info(path).metadata["pickle_classes"]
    assert "authors_code" not in sys.modules
    assert not (tmp_path / "marker").exists()


def test_info_shows_the_step_and_hyperparameters():
    expected = {"step": 1200, "best_loss": 0.25, "args.lr": 3e-4, "args.data": "data/train"}
    expected |= {"args.dtype": "torch.bfloat16", "optimizer.param_groups.0.betas": [0.9, 0.999]}
    metadata = ckptool.info(TRAINING.path).metadata
    assert {key: metadata[key] for key in expected} == expected
    assert "argparse.Namespace" in metadata["pickle_classes"]


def test_tied_weights_are_shown_as_sharing():
    sharing = {row.name: row.shares_with for row in ckptool.ls(TRAINING.path) if row.shares_with}
    assert sharing == {"state_dict.module.head.weight": "state_dict.module.embed.weight"}


def test_names_that_collide_get_a_note():
    [note] = ckptool.open(Case("torch-views").path).notes
    assert '"a.b#2"' in note


def test_info_names_what_a_state_dict_leaves_out():
    assert ckptool.info(Case("torch-module").path).metadata["not_in_state_dict"] == ["cache", "plain_attribute"]


def test_a_bare_tensor_takes_the_stem(tmp_path):
    assert list(ckptool.open(save(tmp_path / "latents.pt", tensor([1])))) == ["latents"]


def test_python_2_strings_ordered_dicts_and_storage_windows(tmp_path):
    storage = b"(U\x07storagectorch.cuda\nFloatStorage\nU\x0242U\x06cuda:0K\x04(U\x0243K\x01K\x03ttQ"
    view = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\x01K\x02\x85K\x01\x85tR"
    pickled = b"\x80\x02ccollections\nOrderedDict\n]](U\x02w\xe9" + view + b"ea\x85R."
    path = legacy(tmp_path / "old.pth", pickled, b"\x80\x02]U\x0242a.", struct.pack("<q4f", 4, 0, 1, 2, 3))
    assert ckptool.open(path)["wé"][...].tolist() == [2, 3]


def test_a_repacked_archive_reads(tmp_path):
    path = save(tmp_path / "model.pt", {"w": tensor(np.eye(50))}, compression=zipfile.ZIP_DEFLATED)
    assert_same(ckptool.open(path)["w"][::-1, 3:9], np.eye(50, dtype=np.float32)[::-1, 3:9])


def test_listing_reads_no_local_header_of_a_storage(tmp_path, reads):
    ckptool.ls(save(tmp_path / "model.pt", [tensor([n]) for n in range(300)]))
    assert len(reads) < 30


def test_a_crc_is_checked_by_a_whole_read_and_not_by_a_small_view(tmp_path, as_if_large):
    stored = Stored(np.arange(100) + 0.5)
    path = save(tmp_path / "model.pt", {"all": tensor(stored), "head": tensor(stored, (3,))})
    flip_bit(path, offset_of(path, stored.values[-2:]))
    checkpoint = ckptool.open(path)
    assert checkpoint["head"][...].tolist() == [0.5, 1.5, 2.5]
    for read in (checkpoint["all"].read, lambda: checkpoint["head"].read(verify=True)):
        with pytest.raises(ckptool.CorruptError, match="checksum"):
            read()


def test_a_view_past_its_storage_costs_only_itself(tmp_path):
    checkpoint = ckptool.open(save(tmp_path / "model.pt", {"bad": tensor([1, 2], (2,), 1), "good": tensor([3])}))
    assert checkpoint["good"][0] == 3
    with pytest.raises(ckptool.CorruptError, match="reaches to byte 12"):
        checkpoint["bad"][...]


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_large_array_stays_in_the_file_and_under_its_crc(tmp_path, reads, protocol):
    values = np.random.default_rng(0).random((600, 200))
    path = save(tmp_path / "model.pt", {"a": values}, protocol)
    array = ckptool.open(path)["a"]
    assert sum(reads) < values.nbytes / 8
    for index in (np.s_[500:, 7], np.s_[3], np.s_[...]):
        assert_same(array[index], values[index])
    flip_bit(path, os.path.getsize(path) // 2)
    with pytest.raises(ckptool.CorruptError):
        ckptool.open(path)["a"][...]


@pytest.mark.parametrize("name", ["torch-training", "torch-legacy"])
def test_a_file_cut_off_by_a_full_disk_keeps_its_complete_tensors(tmp_path, name):
    case = Case(name).copy_to(tmp_path)
    data = Path(case.path).read_bytes()
    stored = {name: data.find(values.tobytes()) for name, values in case.arrays.items() if values.nbytes > 20}
    stored = {name: start for name, start in stored.items() if start > 0}
    last = max(stored, key=stored.get)
    cut(case.path, size := stored[last] + 10)
    listing = command("ls", case.path, code=2)
    assert f"cut short: it has {size} bytes".encode() in listing.stderr
    assert len(listing.stdout.splitlines()) == len(case.listing)
    checkpoint = ckptool.open(case.path)
    for name in (name for name, start in stored.items() if start + case.arrays[name].nbytes < size):
        assert_same(checkpoint[name][...], case.arrays[name])
    with pytest.raises(ckptool.CorruptError, match="cut short"):
        checkpoint[last][...]


def test_a_cut_file_still_has_its_crcs(tmp_path):
    case, name = TRAINING.copy_to(tmp_path), "state_dict.module.embed.weight"
    flip_bit(case.path, offset_of(case.path, case.arrays[name]))
    cut(case.path, -100)
    with pytest.raises(ckptool.CorruptError, match="checksum"):
        ckptool.open(case.path)[name][...]


def test_the_tar_container_is_refused_by_name(tmp_path):
    with tarfile.open(tmp_path / "old.pth", "w") as archive:
        for name in ("sys_info", "pickle", "tensors", "storages"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(ckptool.UnsupportedError, match="tar container of early torch"):
        ckptool.open(tmp_path / "old.pth")


def test_zero_3_placeholders_are_called_so(tmp_path):
    module = {"a": tensor([]), "b": tensor([]), "buffer": tensor([1])}
    checkpoint = ckptool.open(save(tmp_path / "model_states.pt", {"module": module, "ds_version": "0.14"}))
    assert "ZeRO-3" in checkpoint.notes[0]
    with pytest.raises(ckptool.UnsupportedError, match=r"ZeRO-3 placeholder.*Name its folder"):
        checkpoint["module.a"][...]
    assert "ZeRO-3" in ckptool.open(save(tmp_path / "pytorch_model.bin", module)).notes[0]


@pytest.mark.parametrize(
    "pickled",
    [
        pytest.param(b"\x8e" + struct.pack("<Q", 2**40) + b".", id="long bytes"),
        pytest.param(b"Nr\xff\xff\xff\x7f.", id="far memo"),
        pytest.param(b"})" + b"\x85" * 20_000 + b"Ns.", id="deep key"),
        pytest.param(b"})" + b"2\x86" * 200 + b"Ns.", id="doubling key"),
        pytest.param(b"ctorch._utils\n_rebuild_tensor\n)R" + b"2\x86" * 100 + b".", id="doubling names"),
        pytest.param(b"]" * 20_000 + b"a" * 19_999 + b".", id="deep lists"),
        pytest.param(b"ctorch._utils\n_rebuild_parameter\n)R22\x85b.", id="its own parameter"),
    ],
)
def test_a_small_pickle_cannot_take_much_memory(tmp_path, pickled):
    path = write_archive(tmp_path / "model.pt", pickled)
    tracemalloc.start()
    try:
        with suppress(ckptool.CorruptError, ckptool.UnsupportedError):
            to_json(ckptool.info(path))
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_a_pickle_that_inflates_out_of_proportion_is_refused(tmp_path):
    path = write_archive(tmp_path / "model.pt", b"C\xfe" * 2**21 + b".", compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(ckptool.UnsupportedError, match="its pickle takes over"):
        ckptool.open(path)


@pytest.mark.parametrize("name", ["torch-big-endian", "torch-legacy", "torch-quantized"])
def test_damage_anywhere_gives_our_error_or_a_read(tmp_path, name):
    case = Case(name).copy_to(tmp_path)
    data = Path(case.path).read_bytes()
    for offset in range(0, len(data), 41):
        for damage in (cut, flip_bit):
            Path(case.path).write_bytes(data)
            damage(case.path, offset)
            with suppress(ckptool.CkptoolError):
                for key, found in ckptool.ReaderCache().open(case.path).items():
                    values = found[(slice(99),) * found.ndim]
                    if damage is cut or name == "torch-quantized":
                        assert_same(values, case.arrays[key])


def test_no_shard_hides_the_classes_of_another(tmp_path):
    for number in (1, 2):
        save(tmp_path / f"m-0000{number}-of-00002.bin", {"x": Call(f"lab.Class{number}")})
    assert {"lab.Class1", "lab.Class2"} <= set(ckptool.open(tmp_path).metadata["pickle_classes"])


@pytest.mark.parametrize(
    ("saved", "step"),
    [
        ({"epoch": 3, "global_step": 400, "step": 7}, 400),
        ({"global_steps": 0, "skipped_steps": 2}, 0),
        ({"iteration": 5000, "args": {"step": 1}}, 5000),
        ({"optimizer_history": [{"num_updates": 90 - n} for n in range(12)]}, 79),
        ({"meta": {"epoch": 2, "iter": 31}}, 31),
        ({"epoch": 3, "step": True, "iteration": "release", "config": {"steps": 9}}, None),
    ],
)
def test_the_step_is_the_one_that_the_trainer_recorded(tmp_path, saved, step):
    table = torch.FORMAT.open(open_file(save(tmp_path / "last.ckpt", saved | {"w": tensor([1])})))
    assert torch.FORMAT.read_step(table) == step


@pytest.mark.parametrize("protocol", [2, 4])
def test_every_value_of_a_log_is_named(tmp_path, protocol):
    first = {"step": 70_000, "loss": -0.25, "note": "größer", 3: None, 0.5: True}
    saved = {"log": [first, {"step": -1}, first], "mixed": [first, {"w": tensor([1]), "tag": b"x"}]}
    checkpoint = ckptool.open(save(tmp_path / "a.pt", saved, protocol))
    prefixes = ("log.0", "log.2", "mixed.0")
    expected = {f"{prefix}.{key}": value for prefix in prefixes for key, value in first.items()}
    expected |= {"log.1.step": -1, "mixed.1.tag": b"x"}
    assert {key: value for key, value in checkpoint.metadata.items() if "." in key} == expected
    assert list(checkpoint) == ["mixed.1.w"]


def test_a_tensor_under_several_names_is_one_storage(tmp_path):
    shared = tensor([1, 2])
    saved = {"a": shared, "b": [shared], "c": Call("torch._utils._rebuild_parameter", shared, True, {})}
    path = save(tmp_path / "a.pt", saved)
    assert {row.name: row.shares_with for row in ckptool.ls(path)} == {"a": None, "b.0": "a", "c": "a"}
    assert ckptool.open(path)["c"].read().tolist() == [1, 2]


@pytest.mark.parametrize("record", [{"loss": np.float32(0.5)}, (1, 0.5), [1, None], np.float64(2), {}])
def test_a_tensor_among_the_records_of_a_log_is_listed(tmp_path, record):
    saved = {"log": [record] * 3, "a": [record, {"w": tensor([1])}], "b": [record, (0, tensor([2]))]}
    assert list(ckptool.open(save(tmp_path / "a.pt", saved))) == ["a.1.w", "b.1.1"]
