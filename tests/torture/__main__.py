"""Runs every part of the fault tests, one on each core at a time: `python -m tests.torture [--minutes N]`."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

SHARES = {"damage": 16, "fuzz": 12, "faults": 12, "kills": 5, "states": 3}
"""Each part's share of the time. In this order, they keep two cores busy to the end."""


def run_part(part, seconds, seed):
    command = [sys.executable, "-m", f"tests.torture.{part}", "--seconds", str(seconds), "--seed", str(seed)]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=12, help="how long it takes on two cores")
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples")
    options = parser.parse_args()
    unit_seconds = 2 * 60 * options.minutes / sum(SHARES.values())
    failed = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        parts = {pool.submit(run_part, part, unit_seconds * SHARES[part], options.seed): part for part in SHARES}
        for future in as_completed(parts):
            print(f"## {parts[future]}\n\n{future.result().stdout}", flush=True)
            if future.result().returncode:
                failed.append(parts[future])
    return f"These parts failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
