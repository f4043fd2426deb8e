"""A checkpoint cannot make ckptool read outside its folder."""

import json
import os
import shutil
import sys
from contextlib import suppress

import h5py
import numpy as np
import pytest
import tensorstore

import ckptool
from ckptool.tables.checksums import CRC32C
from tests.support.cases import Case, assert_same
from tests.support.files import save

VALUES = np.arange(12, dtype=np.float32).reshape(4, 3)


def index(folder, outside, spell):
    save(outside / "w.bin", {"w": VALUES})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": spell("w.bin")}}))
    return folder / "model.safetensors.index.json", VALUES


def dcp(folder, outside, spell):
    case, name = Case("dcp-tiny"), spell("w.bin").encode()
    shutil.copy(case.folder / "__0_0.distcp", outside / "w.bin")
    metadata = (case.folder / ".metadata").read_bytes()
    (folder / ".metadata").write_bytes(metadata.replace(b"\x0c__0_0.distcp", bytes([len(name)]) + name))
    return folder / ".metadata", case.arrays["w"]


def _hdf5(folder, outside, add):
    with h5py.File(outside / "w.h5", "w") as file:
        file["w"] = VALUES
    with h5py.File(folder / "main.h5", "w") as file:
        add(file)
    return folder / "main.h5", VALUES


def _add_virtual(file, name, source):
    layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
    layout[:] = h5py.VirtualSource(name, source, VALUES.shape)
    file.create_virtual_dataset("w", layout)


def hdf5_external_link(folder, outside, spell):
    return _hdf5(folder, outside, lambda file: file.update(w=h5py.ExternalLink(spell("w.h5"), "w")))


def hdf5_external_storage(folder, outside, spell):
    (outside / "w.raw").write_bytes(VALUES.tobytes())
    parts = [(spell("w.raw"), 0, VALUES.nbytes)]
    return _hdf5(folder, outside, lambda file: file.create_dataset("w", VALUES.shape, "f4", external=parts))


def hdf5_virtual_source(folder, outside, spell):
    return _hdf5(folder, outside, lambda file: _add_virtual(file, spell("w.h5"), "w"))


def hdf5_virtual_source_behind_a_link(folder, outside, spell):
    with h5py.File(folder / "inner.h5", "w") as file:
        file["link"] = h5py.ExternalLink(spell("w.h5"), "w")
    return _hdf5(folder, outside, lambda file: _add_virtual(file, "inner.h5", "link"))


SPELLINGS = {
    "parent": lambda root, name: f"../outside/{name}",
    "absolute": lambda root, name: f"{root}/outside/{name}",
    "linked-folder": lambda root, name: f"link/{name}",
    "parent-of-linked-folder": lambda root, name: f"link/../outside/{name}",
    "sibling-with-our-prefix": lambda root, name: f"../model-2/{name}",
}
WRITERS = [index, dcp, hdf5_external_link, hdf5_external_storage, hdf5_virtual_source]


def link(path, target):
    """Make a symbolic link, or skip the test. Windows allows one only in developer mode, and wine 8 makes none."""
    with suppress(OSError):
        path.symlink_to(target, target_is_directory=(path.parent / target).is_dir())
    if not path.is_symlink():
        assert sys.platform == "win32"
        pytest.skip("this system makes no symbolic links")


@pytest.fixture
def folder(tmp_path):
    for name in ("model", "outside"):
        (tmp_path / name).mkdir()
    return tmp_path / "model"


def assert_read_only_if_allowed(path, name, values, monkeypatch):
    with pytest.raises(ckptool.UnsupportedError, match=r"outside its folder.*CKPTOOL_ALLOW_OUTSIDE=1"):
        ckptool.open(path)[name][...]
    monkeypatch.setenv("CKPTOOL_ALLOW_OUTSIDE", "1")
    assert_same(ckptool.ReaderCache().open(path)[name][...], values)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("write", [*WRITERS, hdf5_virtual_source_behind_a_link])
def test_a_name_that_leads_outside_is_followed_only_if_allowed(folder, write, spelling, monkeypatch):
    if spelling not in ("parent", "absolute"):
        link(folder / "link", "../outside")
        link(folder.parent / "model-2", "outside")
    path, values = write(folder, folder.parent / "outside", lambda name: SPELLINGS[spelling](folder.parent, name))
    assert_read_only_if_allowed(path, "w", values, monkeypatch)


@pytest.mark.parametrize("write", WRITERS)
def test_a_name_in_a_subfolder_is_followed(folder, write):
    (folder / "parts").mkdir()
    path, values = write(folder, folder / "parts", lambda name: f"parts/../parts/{name}")
    assert_same(ckptool.open(path)["w"][...], values)


def test_a_virtual_source_is_not_taken_from_the_working_directory(folder, monkeypatch):
    path, values = hdf5_virtual_source(folder, folder, str)
    monkeypatch.chdir(folder.parent / "outside")
    with h5py.File("w.h5", "w") as file:
        file["w"] = -values
    assert_same(ckptool.open(path)["w"][...], values)


def test_external_storage_does_not_follow_a_link_to_just_any_file(folder, monkeypatch):
    link(folder / "w.raw", "../outside/w.raw")
    path, values = hdf5_external_storage(folder, folder.parent / "outside", str)
    assert_read_only_if_allowed(path, "w", values, monkeypatch)


@pytest.mark.parametrize(
    ("fixture", "part", "name"),
    [("orbax-ocdbt", "d", None), ("orbax-ocdbt", "ocdbt.process_0", None), ("orbax-plain", "rows", "rows")],
)
def test_orbax_follows_a_linked_folder_only_if_allowed(tmp_path, fixture, part, name, monkeypatch):
    case = Case(fixture).copy_to(tmp_path)
    (case.folder / "checkpoint" / part).rename(tmp_path / "outside")
    link(case.folder / "checkpoint" / part, tmp_path / "outside")
    name = name or case.facts["large"]
    assert_read_only_if_allowed(case.path, name, case.arrays[name], monkeypatch)


def test_an_ocdbt_tree_cannot_name_a_file_outside(folder):
    base = {"driver": "file", "path": f"{folder}/"}
    store = {"driver": "ocdbt", "base": base, "config": {"compression": None}, "path": "w/"}
    tensorstore.open({"driver": "zarr", "kvstore": store}, create=True, shape=[3], dtype="int8").result()
    manifest = (folder / "manifest.ocdbt").read_bytes()[:-4]
    at = manifest.index(b"d/", 40)
    manifest = manifest[:at] + b"../" + manifest[at + 3 :]
    (folder / "manifest.ocdbt").write_bytes(manifest + CRC32C.compute(manifest).to_bytes(4, "little"))
    with pytest.raises(ckptool.UnsupportedError, match="outside its folder"):
        ckptool.open(folder)


@pytest.mark.parametrize("fixture", ["safetensors-sharded", "hdf5-links", "dcp-zstd", "orbax-ocdbt", "orbax-plain"])
def test_a_snapshot_in_the_hub_cache_reads(tmp_path, fixture):
    case = Case(fixture).copy_to(tmp_path / "snapshots")
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate([path for path in case.folder.rglob("*") if path.is_file()]):
        link(file, os.path.relpath(file.rename(tmp_path / f"blobs/{number}"), file.parent))
    checkpoint = ckptool.open(case.path)
    for name, values in case.arrays.items():
        assert_same(checkpoint[name][...], values)


@pytest.mark.parametrize("name", ["a/\0", "a\0/b", "x" * 5000 + "/b"])
def test_a_name_that_no_file_can_have_is_missing(folder, name):
    (folder / "model.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(ckptool.MissingError):
        ckptool.open(folder / "model.index.json")
