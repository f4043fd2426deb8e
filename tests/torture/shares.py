"""Shares a part's time among its targets. Each tries its cases in a seeded order, until they or its share run out."""

import argparse
import random
import time


def make_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=float, default=300, help="for all targets together")
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples")
    return parser


def iter_shares(targets, seconds):
    """Yield each target with its deadline. The time that one leaves goes to those after it."""
    end = time.monotonic() + seconds
    for number, target in enumerate(targets):
        now = time.monotonic()
        yield target, now + (end - now) / (len(targets) - number)


def iter_until(deadline, cases):
    """Yield cases until the deadline, and at least one."""
    for case in cases:
        yield case
        if time.monotonic() > deadline:
            return


def shuffle(cases, seed):
    cases = list(cases)
    random.Random(seed).shuffle(cases)
    return cases
