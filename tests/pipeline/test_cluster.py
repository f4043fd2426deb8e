"""A real Dask cluster on loopback, with worker processes."""

import os
import pickle
import signal
import socket

import numpy as np
import pytest
from distributed import Client, LocalCluster

import ckptool
from ckptool.pipeline import cluster
from tests.support.cases import CASES, Case, flip_bit
from tests.support.conversions import Conversion, make_model, to_own_names
from tests.support.downloads import SHARDS, damage, download
from tests.support.files import many_small, save
from tests.support.jobs import command, spell_out
from tests.support.keras_files import WEIGHTS, flip_silently, save_keras
from tests.support.quantized import QUANTIZED_CASES
from tests.support.ranks import RULES, save_split
from tests.support.servers import FileServer

RUN = Case("tf2-run")
BLOCK = 1024

pytestmark = pytest.mark.filterwarnings("default")


def start_cluster(workers):
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    return LocalCluster(n_workers=workers, threads_per_worker=1, **options)


@pytest.fixture(scope="module")
def client():
    with start_cluster(2) as local, Client(local) as client:
        yield client


@pytest.fixture
def address(client):
    client.wait_for_workers(2, timeout=60)
    return client.scheduler.address


def both_ways(job, address):
    return [spell_out(job(ckptool.Run(block_bytes=BLOCK, scheduler=each))) for each in (address, None)]


def test_every_format_gives_the_local_reports(address, tmp_path):
    large = [case.path for case in CASES if case.facts["large"]]
    strings = Case("tf2-sharded").path
    model = make_model(layers=1)
    original = save(tmp_path / "original", model)
    converted = save(tmp_path / "converted", Conversion(model, to_own_names).tensors)
    for job in (
        lambda run: ckptool.scan([*large, strings], run=run),
        lambda run: ckptool.scan(RUN.path, histogram=True, run=run),
        lambda run: ckptool.scan(RUN.path, rows=True, run=run),
        lambda run: ckptool.trend(RUN.folder, run=run),
        lambda run: ckptool.verify(large, run=run),
        lambda run: ckptool.verify(strings, save=tmp_path / "manifest", force=True, run=run),
        lambda run: ckptool.diff(RUN.folder / "model.ckpt-100", RUN.path, run=run),
        lambda run: ckptool.diff(original, converted, match=True, run=run),
    ):
        remote, local = both_ways(job, address)
        assert remote == local


@pytest.mark.parametrize("name", ["archive-tar-gz", "archive-zipped-folder", "archive-gzipped", "torch-unzipped"])
def test_workers_look_into_archives(address, name):
    for job in (ckptool.scan, ckptool.verify):
        remote, local = both_ways(lambda run, job=job: job(Case(name).path, run=run), address)
        assert remote == local


def test_bundles_of_small_tensors_travel(address, tmp_path):
    path = save(tmp_path / "m", many_small())
    assert ckptool.scan(path, run=ckptool.Run(scheduler=address)) == ckptool.scan(path)
    halves = save(tmp_path / "h", {name: values.astype("float16") for name, values in many_small().items()})
    assert ckptool.diff(path, halves, run=ckptool.Run(scheduler=address)) == ckptool.diff(path, halves)
    saved = ckptool.verify(path, save=tmp_path / "manifest", force=True, run=ckptool.Run(scheduler=address))
    assert [row.digest for row in saved] == [row.digest for row in ckptool.verify(path, against=tmp_path / "manifest")]


def test_the_command_prints_the_same_bytes_and_finds_the_same_damage(address, tmp_path):
    case = RUN.copy_to(tmp_path)
    flip_bit(f"{case.path}.data-00000-of-00001", 200_000)
    remote, local = (command("verify", case.path, *flags, code=1) for flags in (["--scheduler", address], []))
    assert (remote.stdout, remote.stderr) == (local.stdout, local.stderr)
    assert "corrupt" in both_ways(lambda run: ckptool.verify(case.path, run=run), address)[0]


def test_no_tensor_data_reaches_the_client_and_few_tasks_are_in_flight(address, tmp_path, reads, monkeypatch):
    path = save(tmp_path / "m", {"w": np.random.default_rng(0).random(2**20)})
    in_flight, start = [], cluster.Cluster.start
    monkeypatch.setattr(
        cluster.Cluster, "start", lambda self, *a: (in_flight.append(len(self._futures)), start(self, *a))[1]
    )
    monkeypatch.setattr(cluster, "MAX_TASK_BLOCKS", 32)
    ckptool.scan(path, histogram=True, run=ckptool.Run(block_bytes=2**14, scheduler=address))
    assert sum(reads) < 100_000
    assert (len(in_flight), max(in_flight)) == (2 * 16, 5)


@pytest.mark.parametrize(("blocks", "tasks"), [(16, 1), (64, 4), (600, 6), (2048, 8)])
def test_tasks_are_large_but_enough_for_every_worker(address, tmp_path, monkeypatch, blocks, tasks):
    paths = [save(tmp_path / name, {"w": np.zeros(blocks * BLOCK, np.uint8)}) for name in "ab"]
    started, start = [], cluster.Cluster.start
    monkeypatch.setattr(cluster.Cluster, "start", lambda self, *a: (started.append(self), start(self, *a))[1])
    ckptool.verify(paths, run=ckptool.Run(block_bytes=BLOCK, scheduler=address))
    assert len(started) == 2 * tasks


def test_a_killed_worker_costs_only_its_tasks(client, address):
    victims = [next(iter(client.run(os.getpid).values()))]

    def kill_one(done_bytes, total_bytes):
        if done_bytes and victims:
            os.kill(victims.pop(), signal.SIGKILL)

    rows = ckptool.scan(RUN.path, run=ckptool.Run(block_bytes=256, scheduler=address, progress=kill_one))
    assert not victims
    assert rows == ckptool.scan(RUN.path, run=ckptool.Run(block_bytes=256))


def test_a_state_carries_a_job_from_the_cluster_to_a_laptop_and_back(address, tmp_path):
    def scan(**options):
        return ckptool.scan(RUN.path, run=ckptool.Run(block_bytes=BLOCK, **options))

    for scheduler in (address, None):
        with pytest.raises(ckptool.StoppedError):
            scan(state=tmp_path / "state", max_bytes=100_000, scheduler=scheduler)
    assert scan(state=tmp_path / "state", scheduler=address) == scan()


def test_workers_read_a_signed_url(address):
    with FileServer(RUN.folder) as server:
        server.fault = lambda request: None if request.query == "sig=hunter2" else 403
        url = f"{server.url}/model.ckpt-200.index?sig=hunter2"
        remote, local = both_ways(lambda run: ckptool.scan(url, "embed[:8]", run=run), address)
    assert remote == local
    assert "error=None" in remote


def test_workers_get_only_the_secrets_of_the_job_and_keep_none(client, address, tmp_path, monkeypatch):
    def find_secrets():
        import gc

        gc.collect()
        held = [item for holder in gc.get_objects() for item in gc.get_referents(holder)]
        held += [item for holder in held if type(holder) in (dict, tuple) for item in gc.get_referents(holder)]
        return [text for text in held if type(text) is str and "-pass" + "word" in text and "://" in text]

    sent = []
    submit = Client.submit
    monkeypatch.setattr(Client, "submit", lambda *args, **options: sent.append(args[-1]) or submit(*args, **options))
    for name in ("own", "other"):
        save(tmp_path / f"{name}.safetensors", {"w": np.ones(3)})
    with FileServer(tmp_path) as server:
        ckptool.open(f"{server.url}/other.safetensors?sig=other-password")
        ckptool.scan(f"{server.url}/own.safetensors", run=ckptool.Run(scheduler=address))
        assert sent and b"-password" not in pickle.dumps(sent)
        server.fault = lambda request: None if request.query == "sig=own-password" else 403
        [row] = ckptool.scan(f"{server.url}/own.safetensors?sig=own-password", run=ckptool.Run(scheduler=address))
    assert (row.error, row.count) == (None, 3)
    assert b"other-password" not in pickle.dumps(sent)
    assert "password" not in repr(sent)
    assert list(client.run(find_secrets).values()) == [[], []]


def test_an_unreachable_scheduler_is_one_clear_error(monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ckptool.ClusterError, match="cannot reach the scheduler"):
            ckptool.scan(RUN.path, run=ckptool.Run(scheduler=f"tcp://127.0.0.1:{unused.getsockname()[1]}"))


def test_a_scheduler_without_workers_ends_the_job(monkeypatch):
    monkeypatch.setattr(cluster, "WORKERLESS_SECONDS", 0)
    with start_cluster(0) as local, pytest.raises(ckptool.ClusterError, match="has no workers"):
        ckptool.scan(RUN.path, run=ckptool.Run(scheduler=local.scheduler_address))


def test_a_lost_scheduler_ends_the_job_with_its_state_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 2)
    with start_cluster(1) as local:

        def close_once_begun(done_bytes, total_bytes):
            if done_bytes:
                local.close()

        options = {"state": tmp_path / "state", "block_bytes": BLOCK}
        run = ckptool.Run(**options, scheduler=local.scheduler_address, progress=close_once_begun)
        with pytest.raises(ckptool.ClusterError, match="lost the scheduler"):
            ckptool.scan(RUN.path, run=run)
    done = []
    rows = ckptool.scan(RUN.path, run=ckptool.Run(**options, progress=lambda nbytes, total: done.append(nbytes)))
    assert done[0] > 0
    assert rows == ckptool.scan(RUN.path, run=ckptool.Run(block_bytes=BLOCK))


def test_a_worker_that_cannot_see_the_files_ends_the_job(client, address, tmp_path):
    path = save(tmp_path / "only-here", {"w": np.ones(3)})

    def hide():
        real = os.stat
        os.stat = lambda name, **options: real(
            str(name).replace("only-here", "absent") if isinstance(name, str) else name, **options
        )

    client.run(hide)
    with pytest.raises(ckptool.ClusterError, match=r"worker tcp.* cannot see .*only-here"):
        ckptool.scan(path, run=ckptool.Run(scheduler=address))


def test_a_worker_with_another_version_is_refused(address, monkeypatch):
    monkeypatch.setattr(cluster, "VERSION", "99.0")
    with pytest.raises(ckptool.ClusterError, match=f"has ckptool version {ckptool.__version__}, and this is 99.0"):
        ckptool.scan(RUN.path, run=ckptool.Run(scheduler=address))


def test_a_worker_with_another_python_is_refused_before_it_is_sent_any_code(address, monkeypatch):
    monkeypatch.setattr(cluster, "PYTHON_VERSION", "3.99")
    monkeypatch.delattr(Client, "run")
    with pytest.raises(ckptool.ClusterError, match=r"worker tcp.* has Python 3\.\d+, and this is Python 3\.99"):
        ckptool.scan(RUN.path, run=ckptool.Run(scheduler=address))


def test_workers_keep_no_verdict_from_an_earlier_job(address, tmp_path):
    path = save_keras(tmp_path / "m.keras")
    assert not ckptool.verify(path, run=ckptool.Run(scheduler=address)).errors
    flip_silently(path, WEIGHTS["c"].tobytes())
    for job in (ckptool.verify, ckptool.scan):
        assert [type(error) for error in job(path, run=ckptool.Run(scheduler=address)).errors] == [ckptool.CorruptError]


def test_workers_dequantize_as_the_client_does(address):
    paths = [case.path for case in QUANTIZED_CASES]
    on_cluster, local = both_ways(lambda run: ckptool.scan(paths, dequantize=True, run=run), address)
    assert on_cluster == local
    assert "gptq_int3" in local


def test_workers_join_ranks_as_the_client_does(address, tmp_path):
    paths = [Case(name).path for name in ("ranks-zero2", "ranks-zero3", "ranks-hsdp", "ranks-sharded-tensor")]
    save_split(tmp_path / "rank{}.pt", changes={1: {"norm.weight": np.zeros(3, np.float32)}})
    for job in (
        lambda run: ckptool.scan(paths, run=run),
        lambda run: ckptool.diff(paths[0], paths[1], run=run),
        lambda run: ckptool.verify(paths, run=run),
        lambda run: ckptool.verify(tmp_path, join=RULES, run=run),
    ):
        on_cluster, local = both_ways(job, address)
        assert on_cluster == local
    assert "copies differ" in local


def test_a_download_is_held_against_its_hashes(address, tmp_path):
    root = download(tmp_path, "cache")
    damage(root / SHARDS[1])
    damage(root / "README.md")
    rows = ckptool.verify(root, run=ckptool.Run(scheduler=address))
    assert [row.status for row in rows] == ["ok", "corrupt", "ok", "corrupt", "corrupt"]
