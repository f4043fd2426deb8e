"""Kills the command with SIGKILL, runs it again, and holds what it gives against an unbroken run.

Run it with `python -m tests.torture.kills`. Each process is a fork of this one, which has imported everything
and so spares it the start-up. Half of the kills come from here, at a random time after the work has begun. The
others a process sends to itself at a random I/O call, since renames and the like are too brief to hit from outside.
"""

import math
import mmap
import os
import random
import re
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from functools import partial, wraps
from pathlib import Path

import numpy as np

import ckptool
from ckptool.cli import main as cli
from ckptool.pipeline.engine import Engine
from ckptool.pipeline.journal import Journal
from ckptool.pipeline.state_file import StateFile
from ckptool.storage.outputs.staged import FileOutput, FolderOutput
from tests.support.faults import Disk
from tests.support.scenarios import JOBS, Scenario, contents, save_inputs
from tests.torture.counts import Findings, print_table
from tests.torture.shares import iter_shares, make_parser

PHASES = ("Starting", "Working", "Saving", "Renaming", "Ending")
_MARKED = (
    (Engine, "fold", "Working", "Working"),
    (Journal, "save", "Saving", None),
    (FileOutput, "publish", "Renaming", None),
    (FolderOutput, "publish", "Renaming", None),
    (StateFile, "remove", "Ending", "Ending"),
)
"""Methods, the phase that they are, and the one that follows if not that from which they were called."""
_SHARES = (1, 0.5, 0.3)
"""About how much of a job is left for each run."""
_MAX_SECONDS = 60


class _Watched(Disk):
    """In the child. Shared memory holds its phase, and then its count of calls in each."""

    really_syncs = True

    def __init__(self, root, shared, aim, starting):
        super().__init__(root)
        self._shared, self._aim, self._starting = shared, aim, starting
        for owner, name, phase, following in _MARKED:
            setattr(owner, name, self._marking(getattr(owner, name), phase, following))

    def _marking(self, method, phase, following):
        @wraps(method)
        def marked(*arguments):
            self._starting.close()
            outer, self._shared[0] = self._shared[0], PHASES.index(phase)
            try:
                return method(*arguments)
            finally:
                self._shared[0] = PHASES.index(following) if following else outer

        return marked

    def before(self, kind, path):
        phase = self._shared[0]
        if (PHASES[phase], self._shared[1 + phase]) == self._aim:
            os.kill(os.getpid(), signal.SIGKILL)
        self._shared[1 + phase] += 1


class Command(Scenario):
    """The same jobs, through the command in a process of its own. Its report is its exit code and its stdout."""

    def run(self, state=True, aim=None, seconds=None, **options):
        """None if it was killed, after `seconds` or at `aim`: a phase and the number of a call in it."""
        arguments = [*self._arguments(), *(["--state", self.state, "--save-every", 0] if state else [])]
        shared = memoryview(mmap.mmap(-1, 8 * (1 + len(PHASES)))).cast("q")
        for name in ("stdout", "stderr"):
            (self.root / name).write_bytes(b"")
        reading, writing = os.pipe()
        with open(reading, "rb") as started, open(writing, "wb") as starting:
            if (child := os.fork()) == 0:
                self._become(arguments, _Watched(self.root, shared, aim, starting))
            starting.close()
            started.read()
        began = time.monotonic()
        if seconds is not None:
            time.sleep(seconds)
            os.kill(child, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        self.seconds, self.phase = time.monotonic() - began, PHASES[shared[0]]
        self.calls = dict(zip(PHASES, shared[1:], strict=True))
        output, self.errors = (self.root / "stdout").read_bytes(), (self.root / "stderr").read_text()
        if self.job == "read to a stream":
            self._join(output)
        if code == 2 and "exists already" in self.errors:
            raise ckptool.UsageError(self.errors)
        assert code in (0, 1, -signal.SIGKILL), f"exit code {code}: {self.errors}"
        return None if code < 0 else (code, b"" if self.job == "read to a stream" else output)

    def _become(self, arguments, disk):
        try:
            for descriptor, name in ((1, "stdout"), (2, "stderr")):
                os.dup2(os.open(self.root / name, os.O_WRONLY), descriptor)
            sys.stdout, sys.stderr, sys.argv = sys.__stdout__, sys.__stderr__, ["ckptool", *map(str, arguments)]
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_MAX_SECONDS)
            with disk:
                cli.main()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(70)

    def _join(self, output):
        if output or self.errors:
            offset = int(found[1]) if (found := re.search(r"resuming at output byte (\d+)", self.errors)) else 0
            with open(self.out / "stream", "r+b") as file:
                assert offset <= file.seek(0, os.SEEK_END), "it resumes after a gap"
                file.truncate(file.seek(offset))
                file.write(output)

    def _arguments(self):
        command, force = self.job.split()[0], ["--force"] if self.job.endswith("--force") else []
        match self.job:
            case "read -o":
                return [command, self.a, "*", "-o", self.out / "values.raw"]
            case "read to a stream":
                return [command, self.a, "*", "--format", "raw"]
            case "scan --histogram" | "scan --rows":
                return [*self.job.split(), self.a, "--json"]
            case "trend --base":
                return [command, self.b, "--base", self.a, "--json"]
            case "scan of several":
                return [command, self.root / "in/*", "--json"]
            case "verify --save":
                return [command, self.a, "--save", self.out / "manifest", "--json"]
            case "verify --against":
                return [command, self.a, "--against", self.manifest, "--json"]
            case "diff" | "diff --match":
                return [*self.job.split(), self.a, self.b, "--json"]
            case "export" | "export --force":
                return [command, self.a, self.out / "model.safetensors", "--json", *force]
            case "export shards" | "export shards --force":
                return [command, self.a, self.out / "model", "--max-shard-size", "1MB", "--json", *force]
            case "export --average":
                return [command, self.root / "in", self.out / "mean.safetensors", "--average", "2", "--json"]
            case "export npz":
                return [command, self.a, self.out / "model.npz", "--json"]
            case "export folder" | "export folder --force":
                return [command, self.a, f"{self.out}/model/", "--dtype", "f16", "--transpose", "*", "--json", *force]
        return [command, self.a, "--json"]


def _arrays(version):
    """One tensor of two blocks, and some that each fill a batch."""
    rng = np.random.default_rng(version)
    return {"embed": rng.random((1200, 1000), np.float32)} | {f"w{n}": rng.random(2**16, np.float32) for n in range(5)}


def _kill(command, seconds, calls, shares, rng, landed):
    """Then let it finish. With several kills, some hit a run that is recovering from the one before."""
    command.reset()
    for share in shares:
        was_done = not command.state.exists() and contents(command.out) == command.new
        if was_done and landed:
            break
        if rng.random() < 0.5:
            report = command.run(seconds=rng.uniform(0, seconds * share))
        else:
            phase = rng.choice([phase for phase in (*PHASES, "Saving", "Renaming") if calls[phase]])
            report = command.run(
                aim=(phase, int(rng.randrange(calls[phase]) * (share if phase in ("Working", "Saving") else 1)))
            )
        if report:
            return command.check_finished(report)
        landed.append(command.phase)
        command.check_names()
    return command.finish()


def run(kills, jobs=JOBS, seed=0, max_seconds=math.inf):
    counts, findings, rng = defaultdict(Counter), Findings(), random.Random(seed)
    for name in ckptool.__all__:
        getattr(ckptool, name)
    for number, (job, deadline) in enumerate(iter_shares(jobs, max_seconds)):
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder).resolve()
            command = Command(job, root, *save_inputs(job, root, _arrays))
            command.finish()
            seconds, calls, row = command.seconds, command.calls, counts[job]
            while (left := len(range(number, kills, len(jobs))) - row["Kills"]) and row["Findings"] < kills:
                landed, shares = [], _SHARES[: min(left, rng.randint(1, 3))]
                outcome = findings.outcome(job, partial(_kill, command, seconds, calls, shares, rng, landed))
                row.update([outcome, *landed, *["Kills"] * len(landed)])
                if time.monotonic() > deadline:
                    break
    return counts


def main():
    options = make_parser(__doc__).parse_args()
    counts = run(10**6, seed=options.seed, max_seconds=options.seconds)
    print_table("Job", ["Kills", *PHASES, "Findings"], counts)
    sys.exit(any(row["Findings"] for row in counts.values()))


if __name__ == "__main__":
    main()
