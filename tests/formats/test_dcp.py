"""What is particular to torch.distributed.checkpoint folders."""

import os

import pytest

import ckptool
from ckptool import limits
from ckptool.storage.local import LocalReader
from tests.support.cases import Case, assert_same, cut, flip_bit
from tests.support.jobs import command

GRID = Case("dcp-grid")


@pytest.fixture
def opened_files(monkeypatch):
    names = set()
    real = LocalReader._open
    monkeypatch.setattr(LocalReader, "_open", lambda reader: names.add(os.path.basename(reader._path)) or real(reader))
    return names


def test_a_slice_opens_only_the_chunks_that_it_touches(opened_files):
    ckptool.ls(GRID.path)
    assert opened_files == {".metadata"}
    assert_same(ckptool.open(GRID.path)["model.grid"][4, :2], GRID.arrays["model.grid"][4, :2])
    assert opened_files == {".metadata", "__2_0.distcp"}


@pytest.mark.parametrize(
    ("name", "step"), [("dcp-grid", 100), ("dcp-zstd", 5), ("dcp-per-rank", 5), ("dcp-safetensors", 5)]
)
def test_info_shows_the_items_that_are_no_tensors(name, step):
    metadata = ckptool.info(Case(name).path).metadata
    assert metadata["step"] == step
    assert "torch.distributed.checkpoint.metadata.Metadata" in metadata["pickle_classes"]


def test_a_folder_without_its_metadata_says_so(tmp_path):
    case = GRID.copy_to(tmp_path)
    os.remove(f"{case.path}/.metadata")
    for path in (case.path, f"{case.path}/__1_0.distcp"):
        with pytest.raises(ckptool.MissingError, match=r"\.metadata: the file is missing.*hidden"):
            ckptool.open(path)


def test_a_missing_rank_file_costs_only_its_chunks(tmp_path):
    case = GRID.copy_to(tmp_path)
    os.remove(f"{case.path}/__3_0.distcp")
    listing = command("ls", case.path, code=2)
    assert b"__3_0.distcp: the file is missing" in listing.stderr
    assert len(listing.stdout.splitlines()) == len(case.listing)
    grid = ckptool.open(case.path)["model.grid"]
    assert_same(grid[:3], case.arrays["model.grid"][:3])
    with pytest.raises(ckptool.MissingError, match=r"__3_0\.distcp"):
        grid[4, 6]


@pytest.mark.parametrize(
    ("name", "file", "named"),
    [
        ("dcp-per-rank", "__1.metadata", "__1.metadata"),
        ("dcp-per-rank", "__2.metadata", "__2.metadata"),
        ("dcp-hugging-face", "shard-00002-model-00001-of-00001.safetensors", "shard-00002"),
    ],
)
def test_a_missing_rank_is_named(tmp_path, name, file, named):
    case = Case(name).copy_to(tmp_path)
    os.remove(case.folder / file)
    checkpoint = ckptool.open(case.path)
    assert named in str(checkpoint.problems[0])
    with pytest.raises(ckptool.MissingError, match=named):
        checkpoint["rows"][...]


def test_no_shape_is_guessed_while_a_rank_file_is_unreadable(tmp_path):
    case = Case("dcp-hugging-face").copy_to(tmp_path)
    cut(max(case.folder.iterdir()), 20)
    with pytest.raises(ckptool.CorruptError, match=r"shard-00003.*cut short"):
        ckptool.open(case.path)["rows"][...]


def test_one_hugging_face_rank_file_names_the_whole():
    case = Case("dcp-hugging-face")
    assert ckptool.open(min(case.folder.iterdir()))["rows"].shape == case.arrays["rows"].shape


def test_data_files_that_changed_places_are_refused(tmp_path):
    case = Case("dcp-safetensors").copy_to(tmp_path)
    (case.folder / "__1_0.distcp").write_bytes((case.folder / "__0_0.distcp").read_bytes())
    with pytest.raises(ckptool.CorruptError):
        ckptool.open(case.path)["rows"][...]


def test_a_data_file_outside_the_folder_is_refused(tmp_path):
    metadata = GRID.copy_to(tmp_path).folder / "step-100" / ".metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"__1_0.distcp", b"../10.distcp"))
    with pytest.raises(ckptool.UnsupportedError, match="outside its folder"):
        ckptool.open(metadata)


def test_an_unknown_transform_lists_but_does_not_read(tmp_path):
    metadata = Case("dcp-zstd").copy_to(tmp_path).folder / ".metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"stream.zstd", b"stream.lzma"))
    with pytest.raises(ckptool.UnsupportedError, match=r"stream\.lzma"):
        ckptool.open(metadata)["rows"][...]


def test_a_sound_save_with_tensor_subclasses_passes(monkeypatch):
    case = Case("dcp-subclasses")
    monkeypatch.setattr(limits, "MAX_UNSTORED_BYTES", 0)  # as if the quantized weights were huge
    assert {row.name: row.status for row in ckptool.verify(case.path)} == dict.fromkeys(case.listing, "ok")
    with pytest.raises(ckptool.UnsupportedError, match="it is a torchao"):
        ckptool.open(case.path)["large.weight"][0]


def test_a_flipped_bit_in_a_tensor_subclass_is_noticed(tmp_path):
    data_file = Case("dcp-subclasses").copy_to(tmp_path).folder / "__0_0.distcp"
    flip_bit(data_file, data_file.read_bytes().index(b"\0\0\x80\x3f" * 3))
    assert {row.name: row.status for row in ckptool.verify(data_file) if row.error} == {"a_pair": "corrupt"}


def test_a_chunk_that_does_not_open_costs_only_its_row_of_the_report(tmp_path):
    case = Case("dcp-subclasses").copy_to(tmp_path)
    data_file = case.folder / "__0_0.distcp"
    data_file.write_bytes(data_file.read_bytes().replace(b"/data.pkl", b"/data.pkx"))
    assert {row.name: row.status for row in ckptool.verify(case.path)} == dict.fromkeys(case.listing, "corrupt")


def test_a_hugging_face_shard_that_no_rank_has_is_missed(tmp_path):
    case = Case("dcp-hugging-face").copy_to(tmp_path)
    for file in list(case.folder.iterdir()):
        file.rename(file.with_name(file.name.replace("of-00001", "of-00002")))
    with pytest.raises(ckptool.MissingError, match="1 of its 2 shards"):
        ckptool.export(case.path, tmp_path / "out.safetensors")
