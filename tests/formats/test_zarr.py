"""What is particular to zarr: its missing chunks, its hierarchy and its shards."""

import json
import logging
import math
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorstore

import ckptool
from tests.support.archives import pack, read_files
from tests.support.cases import Case, assert_same, cut, flip_bit
from tests.support.files import save
from tests.support.jobs import in_steps, read_bytes
from tests.support.servers import FileServer

CHUNKED = [("zarr-version3", "layers/0/blosc", "c/1/0"), ("zarr-version2", "layers/0/default", "1.0")]
VALUES = np.arange(1, 25, dtype=np.float32).reshape(4, 6)


def write_array(folder, driver, values=VALUES, **metadata):
    """An array in chunks of two rows, of which tensorstore leaves out those that hold only the fill value."""
    metadata |= {"dtype": "<f4"} if driver == "zarr" else {"data_type": "float32"}
    spec = {"driver": driver, "kvstore": {"driver": "file", "path": str(folder)}, "metadata": metadata}
    layout = tensorstore.ChunkLayout(chunk_shape=[2, 6])
    array = tensorstore.open(spec, create=True, dtype="float32", shape=values.shape, chunk_layout=layout).result()
    array.write(values).result()
    return folder / (".zarray" if driver == "zarr" else "zarr.json")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("driver", ["zarr", "zarr3"])
@pytest.mark.parametrize("fill", [0.0, 1.5, "NaN"])
def test_an_absent_chunk_is_the_fill_value(tmp_path, driver, fill):
    values = VALUES.copy()
    values[2:] = float(fill)
    write_array(tmp_path / "w", driver, values, fill_value=fill)
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 2
    with FileServer(tmp_path) as server:
        for name in (tmp_path / "w", f"{server.url}/w"):
            checkpoint = ckptool.open(name)
            assert checkpoint.problems == []
            assert_same(checkpoint["w"][...], values)


def test_a_number_that_tensorstore_cannot_take_is_damage(tmp_path):
    edit(write_array(tmp_path / "w", "zarr"), fill_value=10**30)
    with pytest.raises(ckptool.CorruptError, match="too big"):
        ckptool.open(tmp_path / "w")["w"][...]
    for chunk in (tmp_path / "w").glob("?.0"):
        chunk.unlink()
    assert ckptool.verify(tmp_path / "w").exit_code


def test_an_absent_shard_is_the_fill_value(tmp_path):
    case = Case("zarr-sharded").copy_to(tmp_path)
    Path(case.path, "c/1/0").unlink()
    expected = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{case.path}"}).result().read().result()
    assert_same(ckptool.open(case.path)["w"][...], expected)


@pytest.mark.parametrize("loss", ["no fill value", "dead link", "unfinished", "nested"])
def test_a_chunk_that_is_known_to_be_lost_is_refused_and_the_others_read(tmp_path, loss):
    write_array(tmp_path / "w", "zarr", fill_value=None if loss == "no fill value" else 0)
    chunk = tmp_path / "w/1.0"
    (tmp_path / "w/1").mkdir()
    chunk.rename(tmp_path / {"unfinished": "w/1.0.partial", "nested": "w/1/0"}.get(loss, "elsewhere"))
    if loss == "dead link":
        chunk.symlink_to(tmp_path / "w/blob")
    checkpoint = ckptool.open(tmp_path / "w")
    assert [problem.tensor for problem in checkpoint.problems] == ["w"]
    assert_same(checkpoint["w"][:2], VALUES[:2])
    with pytest.raises(ckptool.MissingError):
        checkpoint["w"][2]


def test_a_chunk_that_a_cut_archive_has_lost_is_not_filled(tmp_path):
    write_array(tmp_path / "w", "zarr", fill_value=0)
    archive = pack(tmp_path / "w.tar", read_files(tmp_path / "w"))
    cut(archive, 2048)
    assert_same(ckptool.open(archive)["w.tar"][:2], VALUES[:2])
    with pytest.raises(ckptool.CorruptError, match="cut short"):
        ckptool.open(archive)["w.tar"][2]


@pytest.mark.parametrize(
    "compressor",
    [
        {"id": "zlib", "level": -1},
        {"id": "gzip", "level": -1},
        {"id": "zstd", "level": 30, "checksum": False},
        {"id": "blosc", "cname": "zstd", "clevel": 3, "shuffle": 2, "typesize": 4},
    ],
    ids=lambda compressor: compressor["id"],
)
def test_the_settings_of_a_compressor_do_not_matter(tmp_path, compressor):
    edit(write_array(tmp_path / "w", "zarr", compressor={"id": compressor["id"]}), compressor=compressor)
    assert_same(ckptool.open(tmp_path / "w")["w"][...], VALUES)


@pytest.mark.parametrize("name", ["zstd", "numcodecs.zstd"])
def test_zarr_3_may_repeat_the_name_of_an_axis_and_have_any_level(tmp_path, name):
    plain = {"name": "bytes", "configuration": {"endian": "little"}}
    codecs = [plain, {"name": name, "configuration": {"level": -200_000}}]
    edit(write_array(tmp_path / "w", "zarr3", codecs=[plain, "zstd"]), codecs=codecs, dimension_names=["x", "x"])
    assert_same(ckptool.open(tmp_path / "w")["w"][...], VALUES)


def test_an_array_that_is_a_link_to_another_is_listed(tmp_path):
    write_array(tmp_path / "embed", "zarr")
    (tmp_path / ".zgroup").write_text("{}")
    (tmp_path / "head").symlink_to("embed")
    (tmp_path / "loop").symlink_to(".")
    checkpoint = ckptool.open(tmp_path)
    assert set(checkpoint) == {"embed", "head"}
    assert_same(checkpoint["head"][...], VALUES)


@pytest.mark.parametrize(("fixture", "name", "chunk"), CHUNKED)
@pytest.mark.parametrize("lost", ["folder", "metadata"])
def test_a_lost_array_is_reported(tmp_path, fixture, name, chunk, lost):
    case = Case(fixture).copy_to(tmp_path)
    if lost == "folder":
        shutil.rmtree(Path(case.path, name))
    else:
        next(Path(case.path, name).glob("*zarr*")).unlink()
        case.path += "/layers"  # This group has no consolidated metadata.
        name = name.removeprefix("layers/")
    with pytest.raises(ckptool.MissingError, match="it is missing" if lost == "folder" else "have no metadata"):
        ckptool.open(case.path)[name][...]


def test_damaged_metadata_of_a_group_costs_no_array(tmp_path):
    case = Case("zarr-version3").copy_to(tmp_path)
    Path(case.path, "layers/zarr.json").write_text("{")
    checkpoint = ckptool.open(case.path)
    assert (set(checkpoint), len(checkpoint.problems)) == (set(case.listing), 1)


def test_attributes_are_metadata():
    metadata = dict(ckptool.open(Case("zarr-version3").path).metadata)
    assert math.isnan(metadata.pop("layers/0/blosc/loss"))
    assert metadata == {"step": 12, "layers/0/activation": "gelu"}
    assert ckptool.open(Case("zarr-version2").path).metadata == {"step": 12, "layers/0/default/unit": "none"}


def test_an_array_that_is_added_later_is_seen(tmp_path):
    case = Case("zarr-version3").copy_to(tmp_path)
    assert "layers/0/new" not in ckptool.open(case.path)
    shutil.copytree(Path(case.path, "scalar"), Path(case.path, "layers/0/new"))
    assert_same(ckptool.open(case.path)["layers/0/new"][...], case.arrays["scalar"])


def test_an_uncompressed_chunk_may_not_be_a_link_to_any_file(tmp_path):
    case = Case("zarr-array").copy_to(tmp_path)
    chunk = Path(case.path, "c/0/0")
    chunk.symlink_to(chunk.rename(tmp_path / "outside"))
    with pytest.raises(ckptool.UnsupportedError, match="outside its folder"):
        ckptool.open(case.path)["embed"][0]


def test_a_group_does_not_change_what_a_folder_opens(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    shutil.copytree(Case("zarr-version3").path, tmp_path / "weights.zarr")
    save(tmp_path / "final/model.safetensors", {"w": np.ones(2)})
    assert list(ckptool.open(tmp_path)) == ["w"]
    assert "and not weights.zarr/" in caplog.text


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize("fixture", ["zarr-version2", "zarr-version3", "orbax-plain"])
def test_an_archive_may_have_the_metadata_at_its_top(tmp_path, fixture, kind):
    """zarr's own `ZipStore` writes a group so."""
    case = Case(fixture)
    archive = shutil.make_archive(tmp_path / "weights", kind, case.path)
    assert read_bytes(archive, list(case.numbers)) == b"".join(values.tobytes() for values in case.numbers.values())
    assert all(isinstance(error, ckptool.UnsupportedError) for error in ckptool.verify(archive).errors)
    assert in_steps(lambda run: ckptool.scan(archive, run=run), tmp_path / "state", 200)[0] == ckptool.scan(archive)


def test_a_zip_in_which_zarr_has_written_the_root_twice_is_sound(tmp_path):
    case = Case("zarr-sharded")
    with zipfile.ZipFile(path := tmp_path / "w.zarr.zip", "w") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("zarr.json", "{}")
        for file in filter(Path.is_file, Path(case.path).rglob("*")):
            archive.write(file, file.relative_to(case.path))
    assert ckptool.open(path).problems == []
    assert_same(ckptool.open(path)["w"][...], case.arrays["w"])


def test_a_group_without_consolidated_metadata_needs_a_listing():
    case = Case("zarr-version3")
    with FileServer(case.folder) as server, pytest.raises(ckptool.UnsupportedError, match="consolidated metadata"):
        ckptool.open(f"{server.url}/weights.zarr/layers")


@pytest.mark.parametrize("index_location", ["start", "end"])
def test_a_slice_of_a_remote_shard_fetches_only_its_chunks(tmp_path, index_location):
    values = np.random.default_rng(0).random((2048, 512), np.float32)
    values[1088:1152, 128:256] = 0
    sharding = {"chunk_shape": [64, 128], "index_location": index_location}
    metadata = {
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [1024, 512]}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(tmp_path / "w")}, "metadata": metadata}
    tensorstore.open(spec, create=True, dtype="float32", shape=values.shape).result().write(values).result()
    with FileServer(tmp_path) as server:
        tensor = ckptool.open(f"{server.url}/w")["w"]
        server.take_counts()
        assert_same(tensor[1100:1104], values[1100:1104])
        assert server.take_counts()[1] < values.nbytes / 16
        assert_same(tensor[...], values)
        flip_bit(tmp_path / "w/c/0/0", 20 if index_location == "start" else -20)
        with pytest.raises(ckptool.CorruptError, match="fails its checksum"):
            ckptool.open(f"{server.url}/w")["w"][0]


@pytest.mark.parametrize("index", [np.s_[...], np.s_[3::7, 1:], np.s_[::-1, 5]])
def test_tiny_chunks_are_read_many_in_a_call(tmp_path, monkeypatch, index):
    values = np.arange(3000 * 8, dtype=np.float32).reshape(3000, 8)
    layout = tensorstore.ChunkLayout(read_chunk_shape=[1, 4], write_chunk_shape=[1000, 8])
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(tmp_path / "w")}}
    array = tensorstore.open(spec, create=True, dtype="float32", shape=values.shape, chunk_layout=layout).result()
    array.write(values).result()
    sizes = []
    read = tensorstore.TensorStore.read
    monkeypatch.setattr(tensorstore.TensorStore, "read", lambda part: sizes.append(part.size) or read(part))
    assert_same(ckptool.open(tmp_path / "w")["w"][index], values[index])
    assert 1 <= len(sizes) <= 3
    assert max(sizes) < values.size / 2
