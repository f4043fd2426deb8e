"""Feed the parsers changed inputs, under caps on memory and time: `python -m tests.torture.fuzz [PARSER...]`.

An input follows from the parser's name and its number alone, so `--first N --inputs 1` repeats a finding.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

from ckptool import CkptoolError
from tests.torture.damage_trials import Tally, attempt, print_findings, print_head, print_row, run_trials
from tests.torture.fuzz_parsers import PARSERS
from tests.torture.shares import iter_shares, make_parser

MAX_MEMORY_BYTES = 3 * 1024**3
INPUTS_PER_SEED = 10**8


class Trials:
    def __init__(self, name, scratch):
        self.name, self.scratch = name, scratch

    def prepare(self):
        self.parser = PARSERS[self.name](self.scratch)

    def run(self, number):
        rng = random.Random(f"{self.name} {number}")
        files = {self.scratch / name: data for name, data in self.parser.make(rng).items()}
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        try:
            outcome = attempt(self.parser.use, str(next(iter(files), "")), rng)
        finally:
            for path in files:
                path.unlink()
        return "refused" if isinstance(outcome, CkptoolError) else outcome


def fuzz(name, numbers, deadline):
    with tempfile.TemporaryDirectory() as scratch:
        tally = run_trials(Trials(name, Path(scratch)), numbers, MAX_MEMORY_BYTES, deadline)
    tally.findings = [(f"{name} input {number}", finding) for number, finding in tally.findings]
    return tally


def main():
    parser = make_parser(__doc__)
    parser.add_argument("parsers", nargs="*", help=f"of {', '.join(PARSERS)}")
    parser.add_argument("--inputs", type=int, default=INPUTS_PER_SEED, help="the most for each parser")
    parser.add_argument("--first", type=int, default=0, help="the number of the first input")
    options, total, started = parser.parse_args(), Tally(), time.monotonic()
    outcomes = ("refused", "reported", "read", "finding")
    print_head("Parser", "Inputs", "Refused", "Opened, with an error in a part", "Read", "Findings")
    first = options.seed * INPUTS_PER_SEED + options.first
    for name, deadline in iter_shares(options.parsers or PARSERS, options.seconds):
        total += (tally := fuzz(name, range(first, first + options.inputs), deadline))
        print_row(name, tally.outcomes.total(), *(tally.outcomes[each] for each in outcomes))
    print_row("all", total.outcomes.total(), *(total.outcomes[each] for each in outcomes))
    print(f"\n{time.monotonic() - started:.0f} seconds")
    return print_findings(total.findings)


if __name__ == "__main__":
    sys.exit(main())
