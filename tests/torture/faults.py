"""Fails an I/O call of a resumable job, or cuts the power at one of its syncs.

Run it with `python -m tests.torture.faults`. `tests/pipeline/test_faults.py` runs a sample.
"""

import errno
import logging
import sys
from collections import Counter, defaultdict
from functools import partial

import ckptool
from tests.support.faults import REACHES_SQLITE, Disk, FailingDisk
from tests.support.power_cuts import CutDisk, restore
from tests.support.scenarios import JOBS, Scenario, contents, scratch
from tests.torture.counts import Findings, print_table
from tests.torture.shares import iter_shares, iter_until, make_parser, shuffle

FAULTS = {
    "EIO once": (errno.EIO, False),
    "EIO from then on": (errno.EIO, True),
    "ENOSPC from then on": (errno.ENOSPC, True),
    "Short read or write": (None, False),
}
FIXTURES = (
    "dcp-per-rank",
    "flax-chunked",
    "gguf-split",
    "graphdef-keras",
    "hdf5-checksummed",
    "hdf5-keras3-archive",
    "hdf5-links",
    "npz-deflated",
    "orbax-ocdbt",
    "ranks-megatron",
    "ranks-zero3",
    "stages-tp",
    "tf1-sharded",
    "tf2-sharded",
    "tflite-sparse",
    "torch-training",
)


def _in_two_runs(scenario):
    """So that the calls of a run that continues fail too."""
    return scenario.stop() or scenario.run()


def _list_calls(scenario, job):
    scenario.reset()
    with Disk(scenario.root) as disk:
        job()
    return disk.calls


def _check_error(scenario, error):
    assert isinstance(error, ckptool.StorageError), f"a failed call is taken for something else: {error!r}"
    assert (error.path or "").startswith((str(scenario.root), "the output")), f"it names no file: {error}"


def fail_call(scenario, number, code, lasting):
    scenario.reset()
    try:
        with FailingDisk(scenario.root, number, code, lasting) as disk:
            report = _in_two_runs(scenario)
    except ckptool.CkptoolError as error:
        _check_error(scenario, error)
        kind, path = disk.calls[number]
        assert code or (kind == "write" and "job.state" in path), "a short call is not continued"
        scenario.check_names()
        scenario.finish()
        if scenario.job == "read to a stream" and not lasting and kind in ("read", "write") and "job.state" not in path:
            assert scenario.repeated_bytes == 0, "the outputs do not join exactly"
    else:
        scenario.check_finished(report)


def fail_call_without_state(scenario, number):
    """A report may then tell of the failure, but as no damage. A job that fails leaves things as they were."""
    scenario.reset()
    try:
        with FailingDisk(scenario.root, number):
            report = scenario.run(state=False)
    except ckptool.CkptoolError as error:
        _check_error(scenario, error)
        scenario.check_names()
        is_kept = "have not arrived" in str(error)
        left = {name for name in contents(scenario.out) if not name.endswith(".lock")}  # the next job removes a lock
        assert is_kept or left in (scenario.old.keys(), scenario.new.keys()), "litter"
        return
    failed = [row for row in report or () if getattr(row, "error", None)]
    for row in failed:
        assert getattr(row, "status", "error") == "error" and "Input/output error" in row.error, f"as damage: {row}"
    if not failed:
        scenario.check_finished(report)


def resume_after_cut(scenario, image):
    restore(scenario.work, image)
    scenario.check_names()
    scenario.finish()


def check_durable(scenario, image):
    restore(scenario.work, image)
    scenario.check_left()


def iter_failures(scenario, faults=FAULTS, under=""):
    """A column of the table, a description and a check, for each call under one folder."""
    prefix = str(scenario.root / under)
    for number, (kind, path) in enumerate(_list_calls(scenario, partial(_in_two_runs, scenario))):
        for fault in faults if path.startswith(prefix) else ():
            if FailingDisk.can_fail(kind, FAULTS[fault][0]):
                yield fault, f"call {number}, {kind} {path}", partial(fail_call, scenario, number, *FAULTS[fault])


def iter_failures_without_state(scenario):
    for number, (kind, path) in enumerate(_list_calls(scenario, partial(scenario.run, state=False))):
        yield "EIO, no state", f"call {number}, {kind} {path}", partial(fail_call_without_state, scenario, number)


def iter_power_cuts(scenario):
    scenario.reset()
    with CutDisk(scenario.work) as disk:
        _in_two_runs(scenario)
    for number, image in enumerate(disk.images):
        yield "Power cuts", f"image {number}", partial(resume_after_cut, scenario, image)
    for image in disk.last_images:
        yield "Power cuts", "after the end", partial(check_durable, scenario, image)


def _iter_every_fault(scenario):
    for iter_trials in (iter_failures, iter_failures_without_state, iter_power_cuts):
        yield from iter_trials(scenario)


def _iter_failed_reads(scenario):
    return iter_failures(scenario, ["EIO once"], under="in")


def _list_targets():
    """A row of the table, what makes its scenario in a folder, and what yields the trials of that."""
    targets = []
    for job in ("verify", "export"):
        # The calls on states and outputs are the same for any format.
        row = f"{job}, {len(FIXTURES)} fixtures"
        targets += [(row, partial(Scenario.of_fixture, job, name=name), _iter_failed_reads) for name in FIXTURES]
        targets.append((f"{job} --adapter", partial(Scenario.of_adapter, job), _iter_failed_reads))
    for name in ("bitsandbytes-layers", "comfyui-layers", "torchao-flattened"):
        targets.append(("export --dequantize", partial(Scenario.of_quantized, "export", name=name), _iter_every_fault))
    return targets + [(job, partial(Scenario.made_up, job), _iter_every_fault) for job in JOBS]


def main():
    options = make_parser(__doc__).parse_args()
    if not REACHES_SQLITE:
        sys.exit("This Python hides SQLite's functions, so that its calls cannot be made to fail.")
    logging.disable()
    counts, findings = defaultdict(Counter), Findings()

    def run_share(job, make_scenario, iter_trials, deadline):
        with scratch() as root:
            trials = shuffle(iter_trials(make_scenario(root)), options.seed)
            counts[job]["Possible"] += len(trials)
            for column, description, check in iter_until(deadline, trials):
                counts[job].update(["Tried", column, findings.outcome(f"{job}: {column}: {description}", check)])

    for (job, *target), deadline in iter_shares(_list_targets(), options.seconds):
        counts[job].update([findings.outcome(f"{job}: with no fault", partial(run_share, job, *target, deadline))])
    print_table("Job", ["Possible", "Tried", *FAULTS, "EIO, no state", "Power cuts", "Findings"], counts)
    sys.exit(bool(findings.count))


if __name__ == "__main__":
    main()
