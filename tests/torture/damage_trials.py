"""Runs trials in a child process, under caps on memory and time, so that a crash or a hang is only a finding."""

import faulthandler
import gc
import logging
import math
import multiprocessing
import resource
import signal
import time
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field

from ckptool.errors import CkptoolError, InternalError
from tests.torture.shares import iter_until

MAX_CPU_SECONDS = 10
MAX_WALL_SECONDS = 60  # for a deadlock, which takes no processor time
_SHOWN_FINDINGS = 40


@dataclass
class Tally:
    outcomes: Counter = field(default_factory=Counter)
    findings: list = field(default_factory=list)
    """For each: the number of the trial, and what went wrong."""

    def __iadd__(self, other):
        self.outcomes += other.outcomes
        self.findings += other.findings
        return self


def attempt(function, *args, **options):
    """What the call gives, or the error by which ckptool refuses it."""
    try:
        return function(*args, **options)
    except InternalError:
        raise
    except CkptoolError as error:
        str(error)
        return error


def run_trials(trials, numbers, max_memory_bytes, deadline=math.inf):
    """`trials.prepare()` runs once in each child, and `trials.run(number)` gives a word for the outcome, or raises."""
    context, tally = multiprocessing.get_context("spawn"), Tally()
    while numbers:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(trials, numbers, max_memory_bytes, deadline, sender))
        child.start()
        sender.close()
        done, is_finished = 0, False
        with receiver:
            for result in _iter_received(receiver):
                if not (is_finished := result is None):
                    outcome, finding = result
                    tally.outcomes[outcome] += 1
                    tally.findings += [(numbers[done], finding)] if finding else []
                    done += 1
        child.join()
        if child.exitcode > 0:
            tally.outcomes["finding"] += 1
            tally.findings.append((numbers[0], "the trials could not be prepared"))
            break
        if child.exitcode:
            cause = signal.Signals(-child.exitcode)
            tally.outcomes["finding"] += 1
            is_hang = cause in (signal.SIGPROF, signal.SIGALRM)
            finding = "hang" if is_hang else f"crash, {cause.name}"
            if is_finished:
                finding += " at exit, which any earlier trial may have caused"
            tally.findings.append((numbers[min(done, len(numbers) - 1)], finding))
        if is_finished or time.monotonic() > deadline:
            break
        numbers = numbers[done + 1 :]
    return tally


def _iter_received(receiver):
    try:
        while True:
            yield receiver.recv()
    except EOFError:
        return


def _work(trials, numbers, max_memory_bytes, deadline, sender):
    faulthandler.enable()
    for number in (signal.SIGPROF, signal.SIGALRM):
        faulthandler.register(number, chain=True)
    logging.disable()
    warnings.simplefilter("error")
    trials.prepare()
    gc.freeze()  # so that garbage is collected often: closing an HDF5 file costs as much as all that are open
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_AS, (max_memory_bytes, max_memory_bytes))
    for number in iter_until(deadline, numbers):
        # These signals print the stacks and end the process, even inside a library.
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        signal.alarm(MAX_WALL_SECONDS)
        try:
            result = trials.run(number), None
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((each for each in reversed(frames) if "/ckptool/" in each.filename), frames[-1])
            place = f"{frame.filename.rpartition('/ckptool/')[2]}:{frame.lineno}"
            result = "finding", f"{type(error).__name__} at {place}: {str(error)[:200]!a}"
        sender.send(result)
    sender.send(None)


def print_row(*cells):
    print("|", " | ".join(f"{cell:,}" if isinstance(cell, int) else cell for cell in cells), "|", flush=True)


def print_head(*titles):
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_findings(findings):
    """One example of each kind. Gives the exit code."""
    kinds = {}
    for example, finding in findings:
        kinds.setdefault((example.split()[0], finding.partition(": ")[0]), []).append(f"{example}: {finding}")
    for examples in list(kinds.values())[:_SHOWN_FINDINGS]:
        print(f"- {len(examples)} like {examples[0]}")
    return 1 if findings else 0
