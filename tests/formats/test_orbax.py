"""What is particular to Orbax's folders."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
import tensorstore as ts

import ckptool
from ckptool.formats.zarr import arrays as zarr_arrays
from tests.support.cases import Case, assert_same, cut, flip_bit
from tests.support.jobs import command, read_bytes


def copy(name, tmp_path):
    case = Case(name).copy_to(tmp_path)
    return case, case.folder / case.facts["paths"][0]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save(folder, values, chunk, driver="zarr", ocdbt=None, metadata=None, name="w"):
    """One array, as tensorstore writes it by default: without the chunks that are all zeros, in zarr 3."""
    kvstore = {"driver": "file", "path": f"{folder}/"}
    kvstore = kvstore if ocdbt is None else {"driver": "ocdbt", "base": kvstore, "config": ocdbt}
    spec = {"driver": driver, "kvstore": kvstore, "path": name, "metadata": metadata or {}}
    layout = ts.ChunkLayout(chunk_shape=chunk)
    opened = ts.open(spec, create=True, dtype=values.dtype, shape=values.shape, chunk_layout=layout).result()
    opened.write(values).result()
    (folder / "_METADATA").write_text('{"tree_metadata": {}}')
    return str(folder)


def data_files(tree):
    return sorted((tree / "ocdbt.process_0/d").iterdir(), key=lambda path: path.stat().st_size)


def test_strings_and_other_items_are_metadata():
    assert ckptool.info(Case("orbax-ocdbt").path).metadata["name"] == "run"
    assert ckptool.info(Case("orbax-manager").path).metadata["config"] == {"rate": 0.5}
    assert ckptool.info(Case("orbax-aggregated").path).metadata == {"pair.1": 1, "step": 7}


def test_an_item_named_directly_has_no_prefix():
    assert list(ckptool.open(Case("orbax-manager").folder / "run/90/params")) == ["w"]


def test_a_lost_item_is_named_and_the_others_keep_their_names(tmp_path):
    _, run = copy("orbax-manager", tmp_path)
    shutil.rmtree(run / "200/opt")
    checkpoint = ckptool.open(run)
    assert list(checkpoint) == ["params.w"]
    assert '"opt"' in str(checkpoint.problems[0])


@pytest.mark.parametrize(("name", "chunk"), [("orbax-plain", "rows/1.0"), ("orbax-plain-zarr3", "rows/c/1/0")])
def test_a_missing_chunk_is_an_error_and_costs_only_its_values(name, chunk, tmp_path):
    case, tree = copy(name, tmp_path)
    (tree / chunk).unlink()
    checkpoint = ckptool.open(tree)
    assert chunk in str(checkpoint.problems[0])
    for index in (..., 3, slice(None, None, -2)):
        with pytest.raises(ckptool.MissingError, match=chunk):
            checkpoint["rows"][index]
    assert_same(checkpoint["rows"][::6], case.arrays["rows"][::6])
    assert [row.name for row in ckptool.scan(tree) if row.error] == ["rows"]


def test_leaves_that_share_one_array_are_listed_and_refused(tmp_path):
    _, tree = copy("orbax-plain", tmp_path)
    leaves = json.loads((tree / "_METADATA").read_text())["tree_metadata"]
    edit(tree / "_METADATA", tree_metadata=leaves | {"other": leaves["('rows',)"]})
    for name in ("rows", "rows#2"):
        with pytest.raises(ckptool.CorruptError, match="several leaves"):
            ckptool.open(tree)[name][...]


def test_a_missing_array_is_named(tmp_path):
    _, tree = copy("orbax-plain", tmp_path)
    shutil.rmtree(tree / "grid")
    assert b'"grid": its array is missing' in command("ls", tree, code=2).stderr


def test_chunks_of_zeros_that_a_writer_left_out_are_told_from_lost_ones_only_in_ocdbt(tmp_path):
    values = np.array([0, 0, 1, 2], np.float32)
    checkpoint = ckptool.open(save(tmp_path / "a", values, [2], "zarr3", ocdbt={}))
    assert_same(checkpoint["w"][...], values)
    with pytest.raises(ckptool.MissingError, match="would look the same"):
        ckptool.open(save(tmp_path / "b", values, [2], "zarr3"))["w"][...]
    with pytest.raises(ckptool.MissingError, match="would look the same"):
        ckptool.open(tmp_path / "b/w")["w"][...]
    edit(tmp_path / "a/_METADATA", store_array_data_equal_to_fill_value=True)
    with pytest.raises(ckptool.MissingError):
        ckptool.open(tmp_path / "a")["w"][...]


def test_a_partial_copy_of_ocdbt_names_the_lost_file_without_reading_values(tmp_path):
    case, tree = copy("orbax-ocdbt", tmp_path)
    lost = data_files(tree)[-1]
    lost.unlink()
    checkpoint = ckptool.open(tree)
    assert [(error.path, error.tensor) for error in checkpoint.problems] == [(str(lost), "embed")]
    assert_same(checkpoint["int8"][...], case.arrays["int8"])


def test_an_ocdbt_tree_of_many_levels_is_listed_whole(tmp_path):
    values = np.arange(40, dtype=np.float32)
    for name in ("layer.a", "layer.b"):
        save(tmp_path, values, [2], ocdbt={"max_decoded_node_bytes": 200, "max_inline_value_bytes": 10}, name=name)
    assert read_bytes(tmp_path, "*") == 2 * values.tobytes()


@pytest.mark.parametrize("how", ["name", "commit time"])
def test_an_unfinished_step_is_refused_and_passed_over(how, tmp_path):
    _, run = copy("orbax-manager", tmp_path)
    step = run / "200"
    if how == "name":
        step = step.rename(run / "200.orbax-checkpoint-tmp-7")
    else:
        edit(step / "_CHECKPOINT_METADATA", commit_timestamp_nsecs=None)
    for path in (step, step / "params"):
        with pytest.raises(ckptool.CorruptError, match="unfinished"):
            ckptool.open(path)
    assert ckptool.open(run).path == str(run / "90")
    assert {row.checkpoint for row in ckptool.scan(f"{run}/*")} == {str(run / "90")}
    shutil.rmtree(run / "90")
    with pytest.raises(ckptool.CorruptError, match="unfinished"):
        ckptool.open(run)


def test_one_hosts_share_is_no_checkpoint(tmp_path):
    _, tree = copy("orbax-zarr3", tmp_path)
    (tree / "manifest.ocdbt").unlink()
    with pytest.raises(ckptool.MissingError, match=r"manifest\.ocdbt"):
        ckptool.open(tree)
    with pytest.raises(ckptool.CorruptError, match="unfinished"):
        ckptool.open(tree / "ocdbt.process_0")


@pytest.mark.parametrize("name", ["orbax-plain", "orbax-zarr3"])
def test_a_deleted_or_rewritten_checkpoint_is_noticed(name, tmp_path):
    _, tree = copy(name, tmp_path)
    checkpoint = ckptool.open(tree)
    checkpoint["rows"][0]
    tree.rename(tmp_path / "old")
    with pytest.raises(ckptool.ChangedError):
        checkpoint["rows"][0]
    shutil.copytree(tmp_path / "old", tree)
    with pytest.raises(ckptool.ChangedError):
        checkpoint["rows"][0]
    assert ckptool.open(tree) is not checkpoint


def test_a_read_looks_at_no_other_chunks_than_its_own(tmp_path, monkeypatch):
    tensor = ckptool.open(save(tmp_path, np.arange(100), [1]))["w"]
    looked, real = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: looked.append(path) or real(path, **options))
    assert tensor[7] == 7
    assert {os.path.basename(path) for path in looked} == {"7", ".zarray"}


@pytest.mark.parametrize("job", ["scan", "read"])
def test_each_chunk_is_decoded_once_though_blocks_are_smaller(job, tmp_path, monkeypatch):
    def count_reads():
        [metric] = ts.experimental_collect_matching_metrics("/tensorstore/kvstore/file/read")[:1]
        return metric["values"][0]["value"]

    monkeypatch.setattr(zarr_arrays, "_MAX_IDLE_BYTES", 0)
    values = np.arange(256 * 64, dtype=np.float32).reshape(256, 64)
    checkpoint = ckptool.open(save(tmp_path, values, [128, 32]))
    checkpoint["w"][:, :32]
    before, run = count_reads(), ckptool.Run(threads=1, block_bytes=1024)
    if job == "scan":
        assert ckptool.scan(checkpoint, run=run)[0].max == values.max()
    else:
        assert read_bytes(checkpoint, "w", run=run) == values.tobytes()
    assert count_reads() - before == 4


def test_only_values_that_tensorstore_checks_have_a_checksum(tmp_path):
    checkpoint = ckptool.open(Case("orbax-ocdbt").path)
    assert [checkpoint[name].entry.pieces[0].has_checksum for name in ("int8", "embed")] == [True, False]
    assert not ckptool.open(Case("orbax-plain-zarr3").path)["rows"].entry.pieces[0].has_checksum
    codecs = {"codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]}
    save(tmp_path, np.arange(8), [8], "zarr3", metadata=codecs)
    flip_bit(tmp_path / "w/c/0", 9)
    tensor = ckptool.open(tmp_path)["w"]
    assert tensor.entry.pieces[0].has_checksum
    with pytest.raises(ckptool.CorruptError, match="w/c/0"):
        tensor[...]


@pytest.mark.parametrize("changes", [{"shape": [2**27, 2**27]}, {"shape": [2**20] * 2, "chunks": [2**20] * 2}])
def test_nothing_is_allocated_on_the_metadatas_word(changes, tmp_path):
    _, tree = copy("orbax-plain", tmp_path)
    edit(tree / "rows/.zarray", **changes)
    for index in (..., slice(1, None)):
        with pytest.raises((ckptool.CorruptError, ckptool.MissingError)):
            ckptool.open(tree)["rows"][index]


def test_a_chunk_that_is_cut_short_is_named(tmp_path):
    _, tree = copy("orbax-plain", tmp_path)
    cut(tree / "rows/1.0", 20)
    with pytest.raises(ckptool.CorruptError, match=r"rows/1\.0"):
        ckptool.open(tree)["rows"][...]


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(ckptool.UnsupportedError, match=r"pip install tensorstore.*\[orbax\]"):
        ckptool.open(Case("orbax-ocdbt").copy_to(tmp_path).path)  # a copy, which no cache has open


def test_a_forked_child_gets_an_error_and_is_not_aborted():
    tensor = ckptool.open(Case("orbax-plain").path)["rows"]
    tensor[0]
    if not (child := os.fork()):
        try:
            tensor[...]
        finally:
            os._exit(0 if isinstance(sys.exception(), ckptool.UnsupportedError) else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        (".zarray", {"compressor": {"id": "lz77"}}, "lz77"),
        (".zarray", {"filters": [{"id": "delta", "dtype": "<f4"}]}, "delta"),
        ("zarr.json", {"codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, "lz77"]}, "lz77"),
        ("zarr.json", {"storage_transformers": [{"name": "scatter"}]}, "scatter"),
        ("zarr.json", {"chunk_grid": {"name": "rectilinear"}}, "rectilinear"),
        ("zarr.json", {"chunk_key_encoding": {"name": "fanout"}}, "fanout"),
    ],
)
def test_an_unknown_zarr_extension_is_unsupported_and_costs_only_its_array(tmp_path, file, changes, cause):
    values = np.arange(1, 7, dtype=np.float32)
    for name in ("good", "odd"):
        save(tmp_path, values, (3,), driver="zarr" if file == ".zarray" else "zarr3", name=name)
    edit(tmp_path / "odd" / file, **changes)
    checkpoint = ckptool.open(tmp_path)
    assert_same(checkpoint["good"][...], values)
    with pytest.raises(ckptool.UnsupportedError, match=cause):
        checkpoint["odd"][...]
    assert [row.status for row in ckptool.verify(tmp_path)] == ["unchecked", "error"]
    assert [row.error for row in ckptool.scan(tmp_path)] == [None] * 2
