"""Tests the contract of the formats over HTTP and S3, and what is particular to S3."""

import copy
import io
import re
from pathlib import Path

import boto3
import fsspec
import numpy as np
import pytest

import ckptool
from tests.formats import test_contract as contract
from tests.support.cases import CASES, FIXTURES, Case, assert_same
from tests.support.servers import FileServer, s3_server, s3_settings

# Plain HTTP cannot find these cases, since they take a listing.
NEED_LISTING = {"dcp-hugging-face", "ranks-sharded-tensor"}
FIRST_NAMES = {"orbax-manager": "run/200", "ranks-placements": "rank_*.pt", "ranks-uneven-fsdp-tp": "rank_*.pt"}
ON_S3 = {case.format: case for case in contract.LARGE} | {
    name: Case(name) for name in ("dcp-hugging-face", "orbax-manager", "orbax-plain", "tf2-run")
}


def moved(case, root, names):
    case = copy.copy(case)
    case.paths = [f"{root}/{case.name}/{name}" for name in names]
    case.path = case.paths[0]
    return case


@pytest.fixture(scope="module")
def server():
    with FileServer(FIXTURES / "checkpoints") as running:
        yield running


@pytest.fixture
def over_http(case, server):
    first = FIRST_NAMES.get(case.name, case.facts["paths"][0])
    others = [name for name in case.facts["paths"][1:] if name not in (".", "run") and "*" not in name]
    return moved(case, server.url, [first, *others])


@pytest.fixture(scope="module")
def bucket():
    with s3_server() as endpoint, pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_PROFILE", raising=False)
        for name, value in s3_settings(endpoint).items():
            patch.setenv(name, value)
        client = boto3.client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket="fixtures")
        for case in ON_S3.values():
            for file in filter(Path.is_file, case.folder.rglob("*")):
                client.put_object(
                    Bucket="fixtures", Key=file.relative_to(case.folder.parent).as_posix(), Body=file.read_bytes()
                )
        yield client
        client.close()


@pytest.mark.parametrize("case", [case for case in CASES if case.name not in NEED_LISTING], ids=repr)
def test_every_case_lists_and_reads_over_http(over_http):
    contract.test_every_name_for_it_lists_the_same_tensors(over_http)
    contract.test_values_that_cannot_be_decoded_are_refused_by_name(over_http)
    expected = b"".join(values.tobytes() for values in over_http.numbers.values())
    assert contract.read_bytes(over_http.path, list(over_http.numbers), dequantize=False) == expected
    assert ckptool.info(over_http.path, dequantize=False).tensors == len(over_http.listing)


@pytest.mark.parametrize("case", [*contract.LARGE, Case("hdf5-links"), Case("orbax-plain-zarr3")], ids=repr)
def test_slices_and_scans_over_http(over_http):
    contract.test_values_and_slices_are_those_of_the_source(over_http)
    if over_http.facts["large"]:
        contract.test_scan_agrees_with_numpy(over_http)


@contract.large_cases
def test_resuming_over_http(over_http, tmp_path):
    contract.test_read_and_scan_resume_inside_a_tensor(over_http, tmp_path)


@contract.large_cases
def test_a_small_slice_takes_few_requests_and_bytes(over_http, server, as_if_large):
    name = over_http.facts["large"]
    tensor = ckptool.open(over_http.path)[name]
    server.take_counts()
    assert_same(tensor[100:104], over_http.arrays[name][100:104])
    requests, nbytes = server.take_counts()
    assert requests <= 12
    assert nbytes < tensor.nbytes / 8


@contract.large_cases
@pytest.mark.parametrize("damage", ["cut", "flip"])
def test_damage_is_found_over_http(case, damage, tmp_path):
    case = case.copy_to(tmp_path)
    file = contract.largest_file(case)
    (contract.cut if damage == "cut" else contract.flip_bit)(file, file.stat().st_size // 2)
    if damage == "cut" or case.facts["checksummed"]:
        name = FIRST_NAMES.get(case.name, case.facts["paths"][0])
        with FileServer(tmp_path) as server, pytest.raises((ckptool.CorruptError, ckptool.MissingError)):
            ckptool.open(f"{server.url}/{case.name}/{name}")[case.facts["large"]][...]


def test_ranks_that_only_a_listing_shows_are_refused_over_http(server):
    with pytest.raises(ckptool.UnsupportedError, match="lists no folders"):
        ckptool.open(f"{server.url}/dcp-hugging-face/shard-00001-model-00001-of-00001.safetensors")


@pytest.mark.parametrize("case", ON_S3.values(), ids=repr)
def test_each_format_lists_and_reads_on_s3(case, bucket):
    names = case.facts["paths"]
    case = moved(case, "s3://fixtures", dict.fromkeys([names[0], *filter(re.compile(r"\.$|.*\*").match, names)]))
    contract.test_every_name_for_it_lists_the_same_tensors(case)
    expected = b"".join(values.tobytes() for values in case.numbers.values())
    assert contract.read_bytes(case.path, list(case.numbers)) == expected


def test_a_pattern_on_s3_takes_each_step(bucket):
    rows = ckptool.scan("s3://fixtures/tf2-r*/model.ckpt-?00.index")
    assert {row.checkpoint for row in rows} == {f"s3://fixtures/tf2-run/model.ckpt-{n}" for n in (100, 200)}


def test_an_object_that_is_replaced_on_s3_is_refused(bucket, tmp_path):
    data = Path(Case("npz-lone-array").path).read_bytes()
    url, state = "s3://fixtures/replaced/embed.npy", tmp_path / "state"
    bucket.put_object(Bucket="fixtures", Key="replaced/embed.npy", Body=data)
    tensor = ckptool.open(url)["embed"]
    with pytest.raises(ckptool.StoppedError):
        ckptool.scan(url, run=ckptool.Run(state, max_bytes=1, block_bytes=50_000))
    bucket.put_object(Bucket="fixtures", Key="replaced/embed.npy", Body=data[:-4] + bytes(4))
    with pytest.raises(ckptool.ChangedError):
        tensor[0]
    with pytest.raises(ckptool.StateError, match="has changed"):
        ckptool.scan(url, run=ckptool.Run(state, block_bytes=50_000))


@pytest.mark.parametrize("url", ["s3://fixtures/absent.pt", "s3://absent/model.pt", "s3://absent"])
def test_what_is_not_on_s3_is_not_found(bucket, url):
    with pytest.raises(ckptool.NotFoundError, match="not found"):
        ckptool.open(url)


def test_a_private_object_is_not_authorised_until_its_url_is_signed(bucket):
    case = Case("npz-lone-array")
    key = {"Bucket": "fixtures", "Key": f"{case.name}/embed.v2.npy"}
    signed = bucket.generate_presigned_url("get_object", Params=key)
    with pytest.raises(ckptool.StorageError, match="not authorised"):
        ckptool.open(signed.partition("?")[0])
    assert_same(ckptool.open(signed)["embed.v2"][5], case.arrays["embed.v2"][5])


def save_array(bucket, name, key, values, **options):
    """Put `values` into a bucket as a .npy file, and return its version."""
    body = io.BytesIO()
    np.save(body, values)
    return bucket.put_object(Bucket=name, Key=key, Body=body.getvalue(), **options).get("VersionId")


def test_a_version_id_chooses_the_version_on_s3(bucket, tmp_path):
    bucket.create_bucket(Bucket="versions")
    bucket.put_bucket_versioning(Bucket="versions", VersioningConfiguration={"Status": "Enabled"})
    values = np.arange(50_000.0)
    url = "s3://versions/run/embed.npy"
    old = f"{url}?versionId={save_array(bucket, 'versions', 'run/embed.npy', values)}"
    save_array(bucket, "versions", "run/embed.npy", -values)
    assert_same(ckptool.open(url)["embed"][...], -values)
    assert_same(ckptool.open(ckptool.open(old).path)["embed"][...], values)
    assert [row.status for row in ckptool.diff(old, url)] == ["changed"]
    with pytest.raises(ckptool.StoppedError):
        ckptool.scan(old, run=ckptool.Run(tmp_path / "state", max_bytes=1, block_bytes=50_000))
    marker = bucket.delete_object(Bucket="versions", Key="run/embed.npy")["VersionId"]
    assert ckptool.scan(old, run=ckptool.Run(tmp_path / "state", block_bytes=50_000))[0].max == values.max()
    for version in ("3/a+b.c", marker):
        with pytest.raises(ckptool.NotFoundError, match="this version of the object is not found"):
            ckptool.open(f"{url}?versionId={version}")


def test_an_archived_object_on_s3_says_how_to_restore_it(bucket):
    save_array(bucket, "fixtures", "cold/embed.npy", np.arange(9), StorageClass="GLACIER")
    signed = bucket.generate_presigned_url("get_object", Params={"Bucket": "fixtures", "Key": "cold/embed.npy"})
    for url in ("s3://fixtures/cold/embed.npy", "s3://fixtures/cold", signed):
        with pytest.raises(ckptool.StorageError, match=r"archived.*restore-object"):
            ckptool.open(url)


def test_a_requester_pays_bucket_on_s3_says_the_way_out(bucket, server, monkeypatch):
    refusal = (403, b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>")
    with FileServer(server.folder) as s3:
        s3.fault = lambda request: refusal
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": s3.url})
        with pytest.raises(ckptool.StorageError, match="FSSPEC_S3_REQUESTER_PAYS=true"):
            ckptool.open("s3://paid")
