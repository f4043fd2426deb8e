"""Cut small checkpoints at any offset, or flip a bit in any byte: `python -m tests.torture.damage [FIXTURE...]`.

Each damaged copy is opened, listed, described, read and verified. All of that must give values or a `CkptoolError`.
"""

import math
import random
import sys
import tempfile
import time
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import ckptool
from ckptool.text import to_json
from tests.support.adapters import DamagedAdapter
from tests.support.cases import Case, assert_same
from tests.support.quantized import DamagedQuantizedCase
from tests.support.quantized_onnx import DamagedOnnxCase
from tests.torture.damage_trials import Tally, attempt, print_findings, print_head, print_row, run_trials
from tests.torture.shares import iter_shares, make_parser, shuffle

MAX_MEMORY_BYTES = 6 * 1024**3  # of address space, most of which goes to tensorstore's threads


class StoredCase(Case):
    """A fixture whose expected values are its codes and scales."""

    def __init__(self, name, folder=None):
        super().__init__(name, folder)
        self.model_options = {"dequantize": False}

    def copy_to(self, parent):
        return StoredCase(self.name, super().copy_to(parent).folder)


class Target(NamedTuple):
    fixture: str
    files: str = "*"
    """A pattern for the files to damage."""
    sealed: str = ""
    """A pattern for the files in which a checksum covers every byte that decides a value."""
    case_type: type = Case
    """This finds the fixture by its name."""
    has_shared_checksum: bool = False
    """Whether a checksum covers each file as a whole. One tensor may then read wrong, but `verify` must notice."""
    marks_its_end: bool = True
    """If not, a cut just between two tensors leaves a sound file with fewer."""


TARGETS = [
    Target("safetensors-dtypes"),
    Target("safetensors-sharded", "*.json"),
    Target("diffusers-pipeline", "model_index.json"),
    Target("tf1-dtypes", sealed="*"),
    Target("tf2-dtypes", sealed="*"),
    Target("tf2-run", "checkpoint"),
    Target("torch-views", sealed="*"),
    Target("torch-big-endian"),  # saved without CRCs
    Target("torch-legacy"),
    Target("torch-sparse", sealed="*"),
    Target("pickle-protocol2"),
    Target("pickle-torch"),
    Target("pickle-npy"),
    Target("pickle-joblib"),
    Target("pickle-joblib-compressed", "zlib.joblib", sealed="*"),
    Target("ranks-zero3", "global_step2/*rank_1_*", sealed="*"),
    Target("stages-fp16-tied", "global_step2/mp_rank_01_*", sealed="*"),
    Target("stages-tp", "global_step2/layer_01-*", sealed="*"),
    Target("ranks-fsdp-tp", "model_*_rank_1.pt", sealed="*"),
    Target("ranks-megatron", "run/*/mp_rank_00_000/*.pt", sealed="*"),
    Target("hdf5-tiny"),
    Target("hdf5-tiny-checksummed", sealed="*"),
    Target("hdf5-tiny-links", "weights.h5"),
    Target("dcp-tiny", sealed="*.distcp"),
    Target("dcp-zstd", "__0_0.distcp", sealed="*"),
    Target("npz-tiny", sealed="*"),
    Target("npz-layouts", sealed="*"),
    Target("gguf-big-endian"),
    Target("orbax-manager", "run/200/params/*", sealed="*[!A]"),
    Target("orbax-aggregated"),
    Target("orbax-plain-zarr3", "*/a/b.1/*"),
    Target("zarr-sharded"),
    Target("zarr-version2", "*/.z*"),
    Target("flax-dtypes"),
    Target("onnx-typed"),
    Target("onnx-graphs"),
    Target("onnx-external", "*.onnx"),
    Target("tflite-dtypes", case_type=StoredCase),
    Target("tflite-int8", case_type=StoredCase),
    Target("tflite-sparse"),
    Target("graphdef-lists", marks_its_end=False),
    Target("archive-tar-tiny"),
    Target("archive-tar-gz", sealed="*"),
    Target("archive-gzipped", sealed="*"),
    Target("archive-zipped-folder", has_shared_checksum=True),
    Target("torch-unzipped"),
    Target("tokens", case_type=DamagedAdapter),
    Target("pickled", "*.bin", sealed="*", case_type=DamagedAdapter),
    Target("lokr-tucker--layers", case_type=DamagedAdapter),
    Target("mlx-dora--llama", "a*", case_type=DamagedAdapter),
    Target("bitsandbytes-layers", case_type=DamagedQuantizedCase),
    Target("text-dynamic-channels", case_type=DamagedOnnxCase),
    Target("vision-operators-channels", case_type=DamagedOnnxCase),
    Target("wide-nbits", case_type=DamagedOnnxCase),
    Target("compressed-ragged", case_type=DamagedQuantizedCase),
    Target("comfyui-layers", case_type=DamagedQuantizedCase),
    Target("torchao-flattened", case_type=DamagedQuantizedCase),
    Target("torchao-pickled", case_type=DamagedQuantizedCase),
]


class Harm(NamedTuple):
    file: str
    offset: int
    bit: int | None
    """None for a cut."""

    def __str__(self):
        what = "cut" if self.bit is None else f"bit {self.bit} flipped"
        return f"{self.file} {what} at {self.offset}"

    def apply(self, data):
        if self.bit is None:
            return data[: self.offset]
        return data[: self.offset] + bytes([data[self.offset] ^ 1 << self.bit]) + data[self.offset + 1 :]


def _measure_files(target):
    folder = target.case_type(target.fixture).folder
    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    return {name: sizes[name] for name in sorted(sizes) if fnmatch(name, target.files)}


def plan_harms(target, seed):
    rng = random.Random(seed)
    places = [(name, at) for name, size in _measure_files(target).items() for at in range(size)]
    return [Harm(name, at, bit) for name, at in places for bit in (None, rng.randrange(8))]


def examine(path, readable, **model_options):
    """Do all that a user would. Gives the tensors that read, and whether anything was found wrong.

    A refusal counts only for the `readable` tensors, since some fixtures have others that are refused when intact.
    """
    ckptool.ReaderCache.shared().clear()
    checkpoint = attempt(ckptool.open, path, **model_options)
    if isinstance(checkpoint, ckptool.CkptoolError):
        return {}, True
    results = [attempt(lambda: to_json([ckptool.ls(checkpoint, pieces=True), ckptool.info(checkpoint)]))]
    values = {name: attempt(tensor.read, verify=True) for name, tensor in checkpoint.items()}
    rows = attempt(ckptool.verify, checkpoint, run=ckptool.Run(threads=1))
    results += [
        rows,
        *(each for name, each in values.items() if name in readable or not isinstance(each, ckptool.UnsupportedError)),
    ]
    is_reported = any(isinstance(each, ckptool.CkptoolError) for each in results) or any(
        not isinstance(error, ckptool.UnsupportedError) for error in rows.errors
    )
    # A damaged length may put one file past a limit, which is told as a problem of the whole checkpoint.
    is_reported |= bool(checkpoint.problems) and any(name not in values for name in readable)
    return {name: each for name, each in values.items() if not isinstance(each, ckptool.CkptoolError)}, is_reported


class Trials:
    def __init__(self, target, harms, scratch):
        self.target, self.harms, self.scratch = target, harms, scratch

    def prepare(self):
        self.case = self.target.case_type(self.target.fixture).copy_to(tempfile.mkdtemp(dir=self.scratch))
        values, is_reported = examine(self.case.path, self.case.arrays, **self.case.model_options)
        assert values.keys() == self.case.arrays.keys() and not is_reported

    def run(self, number):
        harm = self.harms[number]
        file = self.case.folder / harm.file
        intact = file.read_bytes()
        file.write_bytes(harm.apply(intact))
        try:
            values, is_reported = examine(self.case.path, self.case.arrays, **self.case.model_options)
        finally:
            file.write_bytes(intact)
        expected = self.case.arrays
        known = getattr(self.case, "stored_parts", {}) | expected
        wrong = [name for name in values if name not in known or not _is_same(values[name], known[name])]
        is_shorter_file = harm.bit is None and not self.target.marks_its_end
        lost = [] if is_reported or is_shorter_file else sorted(expected.keys() - values.keys())
        is_unnoticed = self.target.has_shared_checksum and not is_reported
        if (wrong or lost) and (harm.bit is None or fnmatch(harm.file, self.target.sealed) or is_unnoticed):
            raise AssertionError(f"wrong values in {wrong}, and no word of losing {lost}")
        return "reported" if is_reported else "changed" if wrong or lost else "same"


def _is_same(got, expected):
    try:
        assert_same(got, expected)
    except AssertionError:
        return False
    return True


def run_harms(target, harms, deadline=math.inf):
    with tempfile.TemporaryDirectory() as scratch:
        tally = run_trials(Trials(target, harms, Path(scratch)), range(len(harms)), MAX_MEMORY_BYTES, deadline)
    tally.findings = [(f"{target.fixture} {harms[number]}", finding) for number, finding in tally.findings]
    return tally


def main():
    parser = make_parser(__doc__)
    parser.add_argument("fixtures", nargs="*", help="only those whose names start so")
    options, total, started = parser.parse_args(), Tally(), time.monotonic()
    outcomes = ("reported", "same", "changed", "finding")
    print_head("Fixture", "Possible", "Tried", "Reported", "Read the same", "Changed, under no checksum", "Findings")
    targets = [target for target in TARGETS if target.fixture.startswith(tuple(options.fixtures or [""]))]
    targets.sort(key=lambda target: sum(_measure_files(target).values()))  # The small ones leave time to the large.
    for target, deadline in iter_shares(targets, options.seconds):
        harms = shuffle(plan_harms(target, options.seed), options.seed)
        total += (tally := run_harms(target, harms, deadline))
        print_row(target.fixture, len(harms), tally.outcomes.total(), *(tally.outcomes[each] for each in outcomes))
    print_row("all", "", total.outcomes.total(), *(total.outcomes[each] for each in outcomes))
    print(f"\n{time.monotonic() - started:.0f} seconds")
    return print_findings(total.findings)


if __name__ == "__main__":
    sys.exit(main())
