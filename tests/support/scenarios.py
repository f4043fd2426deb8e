"""Each resumable job, set up in a folder where it can be broken off, continued and held against an unbroken run."""

import io
import json
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import ckptool
import ckptool.notes
from ckptool.reader import cache
from tests.support.adapters import AdapterCase
from tests.support.cases import Case
from tests.support.files import save
from tests.support.jobs import spell_out
from tests.support.quantized import QuantizedCase

INDEX = "model.safetensors.index.json"
SIDE_FILES = {"config.json": '{"dtype": "float32"}', "merges.txt": "", "tokenizer.json": '{"model": {}}'}
JOBS = (
    "read -o",
    "read to a stream",
    "scan",
    "scan --histogram",
    "scan --rows",
    "scan of several",
    "trend --base",
    "verify",
    "verify --save",
    "verify --against",
    "diff",
    "diff --match",
    "export",
    "export --force",
    "export shards",
    "export shards --force",
    "export npz",
    "export --average",
    "export folder",
    "export folder --force",
)


@contextmanager
def scratch():
    """A folder in memory where the system has one, for runs whose syncs need not be real."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder).resolve()


def arrays(version, rows=6):
    rng = np.random.default_rng(version)
    return {"big": rng.standard_normal((rows, 40)).astype(np.float32), "small": rng.standard_normal(9)}


def save_shards(folder, tensors):
    """A Hugging Face folder with a shard for each tensor."""
    homes = {name: f"model-{at:05}-of-{len(tensors):05}.safetensors" for at, name in enumerate(tensors, 1)}
    for name, home in homes.items():
        save(folder / home, {name: tensors[name]})
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}))
    return folder


def _embeddings(version):
    """A token table that is large enough to be searched, whose last rows were never trained."""
    table = np.random.default_rng(version).standard_normal((24, 10)).astype(np.float32)
    table[-4:] = table[-1]
    return {"embed": table, "small": arrays(version)["small"]}


def save_inputs(job, root, make_arrays):
    """Two steps of a run, or for `diff --match` a model and its conversion."""
    first, second = make_arrays(1), make_arrays(2)
    if job == "diff --match":
        second = {f"t{number}": values.T.astype(np.float16, order="C") for number, values in enumerate(first.values())}
    return save_shards(root / "in/step-1", first), save_shards(root / "in/step-2", second)


def contents(folder):
    """Files by their path, and None for a folder."""
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in Path(folder).rglob("*")}


class Scenario:
    """One job on the checkpoint `a`. Its state and its output have a folder each, so that no sync serves both."""

    def __init__(self, job, root, a, b, select="*", block_bytes=400, shard_bytes=100, model_options=None):
        self.job, self.root, self.a, self.b, self.select = job, root, a, b, select
        self.block_bytes, self.shard_bytes = block_bytes, shard_bytes
        self.model_options = model_options or {}
        self.work = root / "work"
        self.state, self.out = self.work / "state/job.state", self.work / "out"
        self.manifest = root / "in/manifest"
        if job == "verify --against":
            ckptool.verify(a, select, save=self.manifest, **self.model_options)
        if job.startswith("export folder"):
            for name, text in SIDE_FILES.items():
                Path(a, name).write_text(text)
        self.reset()
        self.old = contents(self.out)
        self.report = spell_out(self.run(state=False, progress=lambda done, total: setattr(self, "total_bytes", total)))
        self.new = contents(self.out)
        self.reset()

    @classmethod
    def made_up(cls, job, root):
        return cls(job, root, *save_inputs(job, root, _embeddings if job == "scan --rows" else arrays))

    @classmethod
    def of_fixture(cls, job, root, name, count=2):
        """On the largest tensors of a checkpoint that a real framework wrote, in a few blocks."""
        case = Case(name).copy_to(root / "in")
        exportable = [name for name, values in case.numbers.items() if values.dtype != np.complex128]
        select = sorted(exportable, key=lambda name: case.numbers[name].nbytes)[-count:]
        nbytes = sum(case.numbers[name].nbytes for name in select)
        return cls(job, root, case.path, Case(name).path, select, max(16, nbytes // 3), nbytes // 2)

    @classmethod
    def of_adapter(cls, job, root):
        """On two weights with DoRA, one of which needs a pass of its own for the norms of its columns."""
        case = AdapterCase("dora", root / "in")
        select = ["lm_head.weight", "model.embed_tokens.weight"]
        return cls(job, root, case.base, case.base, select, block_bytes=200, model_options={"adapter": case.adapter})

    @classmethod
    def of_quantized(cls, job, root, name):
        """On the weights of a quantized fixture, in a few blocks each."""
        case = QuantizedCase(name)
        return cls(
            job, root, case.copy_to(root / "in").path, case.path, block_bytes=600, model_options=case.model_options
        )

    def reset(self):
        shutil.rmtree(self.work, ignore_errors=True)
        self.state.parent.mkdir(parents=True)
        self.out.mkdir()
        if self.job == "read to a stream":
            (self.out / "stream").touch()
        elif self.job == "export --force":
            save(self.out / "model.safetensors", arrays(3, rows=99))
        elif self.job in ("export shards --force", "export folder --force"):
            (save_shards(self.out / "model", arrays(3, rows=99)) / "config.json").write_text("{}")
            save(self.out / "model/model.safetensors", arrays(3))

    def run(self, state=True, then=lambda: None, **options):
        """As a new process would. Gives the job's report. `then` is called where a command would print that."""
        cache._shared_cache = cache.ReaderCache()
        options = {"threads": 1, "save_every": 0, "block_bytes": self.block_bytes} | options
        with ckptool.Run(self.state if state else None, **options) as run:
            report = self._call(run)
            then()
        return report

    def _call(self, run):
        a, select, force = self.a, self.select, self.job.endswith("--force")
        match self.job:
            case "read -o":
                return ckptool.read(a, select, self.out / "values.raw", run=run, **self.model_options)
            case "read to a stream":
                return self._read_to_stream(run)
            case "scan" | "scan --histogram":
                return ckptool.scan(a, select, histogram=self.job != "scan", run=run, **self.model_options)
            case "scan --rows":
                return ckptool.scan(a, select, rows=True, run=run, **self.model_options)
            case "trend --base":
                return ckptool.trend(self.b, select, base=a, run=run, **self.model_options)
            case "scan of several":
                return ckptool.scan(self.root / "in/*", select, run=run, **self.model_options)
            case "verify":
                return ckptool.verify(a, select, run=run, **self.model_options)
            case "verify --save":
                return ckptool.verify(a, select, save=self.out / "manifest", run=run, **self.model_options)
            case "verify --against":
                return ckptool.verify(a, select, against=self.manifest, run=run, **self.model_options)
            case "diff" | "diff --match":
                return ckptool.diff(a, self.b, select, match=self.job != "diff", run=run, **self.model_options)
            case "export" | "export --force":
                return ckptool.export(
                    a, self.out / "model.safetensors", select, force=force, run=run, **self.model_options
                )
            case "export --average":
                return ckptool.export(self.root / "in", self.out / "mean.safetensors", select, average=2, run=run)
            case "export npz":
                return ckptool.export(a, self.out / "model.npz", select, run=run, **self.model_options)
            case "export folder" | "export folder --force":
                options = {"dtype": "float16", "transpose": "*", "force": force} | self.model_options
                return ckptool.export(a, f"{self.out}/model/", select, run=run, **options)
        return ckptool.export(
            a, self.out / "model", select, max_shard_size=self.shard_bytes, force=force, run=run, **self.model_options
        )

    def stop(self, share=0.4):
        """A run that ends at its `max_bytes`. Gives a report only if it never got that far."""
        try:
            return self.run(max_bytes=int(self.total_bytes * share))
        except ckptool.StoppedError:
            return None

    def _read_to_stream(self, run):
        """As a user would join the outputs: each run's goes at the byte where it says that it starts."""
        path, joined = self.out / "stream", []

        def join(offset=0):
            if not joined:
                with open(path, "r+b") as file:
                    self.repeated_bytes = file.seek(0, os.SEEK_END) - offset
                    file.truncate(offset)
                joined.append(offset)

        try:
            stream = io.FileIO(path, "a")
        except OSError as error:  # the caller's own call
            raise ckptool.StorageError(error.strerror, path=str(path)) from error
        write = stream.write
        stream.write = lambda data: join() or write(data)

        def note(message):
            if message.startswith("resuming at output byte"):
                join(int(message.split()[-1]))

        with stream, mock.patch.object(ckptool.notes, "note", note):
            ckptool.read(self.a, self.select, stream, format="raw", run=run, **self.model_options)

    def check_names(self):
        """Whatever has its final name is whole, and all of it is of one version."""
        named = {name: data for name, data in contents(self.out).items() if ".partial" not in name and name != "stream"}
        assert named.items() <= self.old.items() or named.items() <= self.new.items(), "a half-written output"
        for entry in (f"model/{INDEX}", "model/model.safetensors"):
            if named.get(entry, 0) == self.new.get(entry) != self.old.get(entry):
                assert named == self.new, "what a loader looks for came before the rest"
        if self.job == "export --force":
            assert named, "the old output went before the new one came"

    def check_finished(self, report):
        assert spell_out(report) == self.report, "another report"
        self.check_left()

    def check_left(self):
        found = contents(self.out)
        assert found.keys() == self.new.keys(), f"the output folder holds {sorted(found)}"
        assert found == self.new, "another output"
        assert not os.listdir(self.state.parent), f"left behind: {os.listdir(self.state.parent)}"

    def finish(self):
        """Run it to its end, which must be that of the unbroken run."""
        was_done = not self.state.exists() and contents(self.out) == self.new
        try:
            self.check_finished(self.run())
        except ckptool.UsageError as error:
            if not (was_done and "exists already" in str(error)):
                raise
            self.check_left()
