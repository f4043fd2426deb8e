"""Fuzzes the saved state: damaged files, and a record reader's own state, which has no CRC.

Run it with `python -m tests.torture.states`. `tests/pipeline/test_faults.py` runs a sample.
"""

import copy
import json
import logging
import math
import random
import resource
import signal
import sqlite3
import sys
from collections import Counter, defaultdict
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice

import ckptool
from tests.support.cases import Case
from tests.support.power_cuts import restore
from tests.support.scenarios import JOBS, Scenario, scratch
from tests.torture.counts import Findings, print_table
from tests.torture.shares import iter_shares, iter_until, make_parser

_MAX_SECONDS = 10
_MAX_MEMORY_BYTES = 4 * 1024**3
_PAGE_BYTES = 4096
_ODD_VALUES = (
    *(None, True, False, 0, 1, -1, 2, 7, 400, 10**6, 2**31, 2**32, 2**63 - 1, 2**63, -(2**63), 2**64, 10**400),
    *(0.0, -0.5, 1e308, -1e308, 5e-324, math.inf, -math.inf, math.nan),
    *("", "x", "0", "é", "\0", "\ud800", "a" * 5000, "00" * 32, "raw", "hdf5", [], [0], [[]], [None], {}, {"x": 1}),
)
STATEMENTS = (
    "DELETE FROM entries WHERE rowid = (SELECT rowid FROM entries LIMIT 1 OFFSET {n} % (SELECT count(*) FROM entries))",
    "UPDATE entries SET key = key || 'x' WHERE rowid % 5 = {n} % 5",
    "UPDATE entries SET key = NULL WHERE rowid % 5 = {n} % 5",
    "UPDATE entries SET value = CAST(value AS TEXT) WHERE rowid % 5 = {n} % 5",
    "UPDATE entries SET crc = {n}.5 WHERE rowid % 5 = {n} % 5",
    "DELETE FROM entries",
    "DROP TABLE entries",
    "PRAGMA journal_mode = WAL",
    "PRAGMA user_version = {n}",
    "CREATE TRIGGER t AFTER INSERT ON entries BEGIN DELETE FROM entries; END",
    "DROP TABLE entries; CREATE VIEW entries (key, value, crc) AS "
    "WITH RECURSIVE forever (n) AS (SELECT 1 UNION ALL SELECT n FROM forever) SELECT n, n, n FROM forever",
)


def _snapshot(folder):
    return {
        str(path.relative_to(folder)): (path.read_bytes(), path.stat().st_mtime_ns) if path.is_file() else None
        for path in folder.rglob("*")
    }


def _close_pipe():
    raise BrokenPipeError


def iter_stops(scenario):
    """The folder as each run leaves it, of a job that is stopped after every batch, and just before its end."""
    scenario.reset()
    while True:
        try:
            scenario.run(max_bytes=0, then=_close_pipe)
        except ckptool.StoppedError:
            yield _snapshot(scenario.work)
        except BrokenPipeError:
            yield _snapshot(scenario.work)
            return


def _damage_bytes(data, other, rng):
    """`other` is the same state at an earlier time."""
    data = bytearray(data)
    used = [at for at in rng.choices(range(len(data)), k=30) if data[at]] or [0]
    at = rng.choice([rng.randrange(120), rng.choice(used), rng.choice(used), rng.randrange(len(data))])
    page = slice(start := at - at % _PAGE_BYTES, start + _PAGE_BYTES)
    match rng.randrange(8):
        case 0 | 1:
            data[at] ^= 1 << rng.randrange(8)
        case 2:
            for at in used[: rng.randint(1, 8)]:
                data[at] = rng.randrange(256)
        case 3:
            data[start + rng.randrange(24)] = rng.randrange(256)  # the page's own header
        case 4:
            del data[rng.choice([at, start]) :]
        case 5:
            size = rng.choice([4, 16, 512])
            data[at : at + size] = rng.choice([bytes(size), b"\xff" * size, rng.randbytes(size)])
        case 6:
            data[page] = rng.choice([other[page], other[page], bytes(_PAGE_BYTES), data[-_PAGE_BYTES:]])
        case 7:
            data[at:at] = rng.randbytes(rng.choice([1, _PAGE_BYTES]))
    return data


def _count_places(value):
    if isinstance(value, list | dict):
        return 1 + sum(map(_count_places, value.values() if isinstance(value, dict) else value))
    return 10 if isinstance(value, str) and value.startswith("{") else 1


def mutate(value, rng):
    """Change one place in a JSON value. A string that is JSON itself is entered too."""
    if isinstance(value, str) and value.startswith("{") and rng.random() < 0.95:
        return json.dumps(mutate(json.loads(value), rng))
    if isinstance(value, list | dict) and value and rng.random() < 0.93:
        keys = list(value) if isinstance(value, dict) else range(len(value))
        [key], choice = rng.choices(keys, [_count_places(value[key]) for key in keys]), rng.random()
        if choice < 0.06:
            del value[key]
        elif choice < 0.12 and isinstance(value, list):
            value.append(value[key])
        else:
            value[key] = mutate(value[key], rng)
        return value
    if type(value) in (int, float) and rng.random() < 0.4:
        return rng.choice([value + 1, value - 1, -value, value * 2, value * 1000, value // 2])
    if isinstance(value, str) and value and rng.random() < 0.4:
        at = rng.randrange(len(value))
        return value[:at] + rng.choice(["", "0", "x", "\0", "é", "\ud800"]) + value[at + 1 :]
    alike = [odd for odd in _ODD_VALUES if value is None or type(odd) is type(value)]
    return copy.deepcopy(rng.choice(rng.choice([alike or _ODD_VALUES, _ODD_VALUES])))


def _resume(scenario, check_report):
    before = scenario.state.read_bytes()
    try:
        report = scenario.run(save_every=math.inf)
    except ckptool.CkptoolError as error:
        assert scenario.state.read_bytes() == before, f"the state is not left as it was: {error}"
        is_clear = isinstance(error, ckptool.StateError) or "the state is damaged" in str(error)
        assert is_clear and error.path == str(scenario.state), f"unclear: {error!r}"
        return "Refused"
    check_report(report)
    return "Ran"


def damage_file(scenario, stops, rng):
    other, stop = (stops[at] for at in sorted(rng.choices(range(len(stops)), k=2)))
    restore(scenario.work, stop.items())
    if rng.random() < 0.05:
        with closing(sqlite3.connect(scenario.state)) as database:
            database.executescript(rng.choice(STATEMENTS).format(n=rng.randrange(100)))
    else:
        name = str(scenario.state.relative_to(scenario.work))
        # An empty file is a new state, and the job's output may be there already.
        scenario.state.write_bytes(_damage_bytes(stop[name][0], other[name][0], rng) or b"S")
    return _resume(scenario, scenario.check_finished)


class _Readers:
    """Record readers of a tensor that has a checksum, and the state after each record."""

    def __init__(self, order):
        self._order, case = order, Case("tf2-run")
        self._checkpoint = ckptool.open(case.path)
        self.keys, self.states = [], []
        with self.new() as reader:
            self.fill(reader)
            for record in reader:
                self.keys.append(record.key)
                self.states.append(reader.serialize_state())

    def new(self):
        self._queue = ckptool.RecordReader.work_queue()
        block_bytes = self._checkpoint["embed"].nbytes // 3
        return ckptool.RecordReader(self._queue, order=self._order, block_bytes=block_bytes, verify=True)

    def fill(self, reader):
        units = [(self._checkpoint, "embed", index) for index in (..., slice(None, None, -1))]
        self._queue.put_many(units[reader.work_units_completed :])
        self._queue.close()


def restore_reader(readers, rng):
    state = rng.choice(readers.states)
    if rng.random() < 0.2:
        at = rng.randrange(len(state))
        state = state[:at] + rng.choice([b"", rng.randbytes(1) + state[at + 1 :], b"[" * 5000])
    else:
        state = json.dumps(mutate(json.loads(state), rng)).encode()
    with readers.new() as reader:
        new = reader.serialize_state()
        try:
            reader.restore_state(state)
        except ckptool.StateError:
            assert reader.serialize_state() == new, "a failed restore does not leave the reader reset"
            return "Refused"
        readers.fill(reader)
        with suppress(ckptool.CkptoolError):
            assert len(list(islice(reader, len(readers.keys) + 1))) <= len(readers.keys), "too many records"
            return "Ran"
    return "Refused"


def iter_trials(files, readers, seconds=math.inf, first_seed=0):
    """A row of the table, a description and a check. The counts are the most for each job and order of reading."""
    setups = [partial(Scenario.made_up, job) for job in JOBS]
    setups += [partial(Scenario.of_fixture, job, name="tf2-run") for job in ("verify", "diff", "export")]
    for number, (setup, deadline) in enumerate(iter_shares(setups, 0.9 * seconds)):
        with scratch() as root:
            scenario = setup(root)
            stops = list(iter_stops(scenario))
            for seed in iter_until(deadline, range(first_seed + number * files, first_seed + (number + 1) * files)):
                check = partial(damage_file, scenario, stops, random.Random(seed))
                yield "Damaged files", f"{scenario.job}, seed {seed}", check
    for order, deadline in iter_shares(("c", "storage"), 0.1 * seconds):
        made = _Readers(order)
        for seed in iter_until(deadline, range(first_seed, first_seed + readers)):
            yield "`restore_state`", f"{order}, seed {seed}", partial(restore_reader, made, random.Random(seed))


@contextmanager
def _time_limit():
    """A hang inside C, which no exception can end, is left to SIGXCPU."""

    def expire(number, frame):
        raise AssertionError(f"it takes over {_MAX_SECONDS} seconds")

    used = math.ceil(sum(resource.getrusage(resource.RUSAGE_SELF)[:2]))
    resource.setrlimit(resource.RLIMIT_CPU, (used + 3 * _MAX_SECONDS, resource.getrlimit(resource.RLIMIT_CPU)[1]))
    signal.signal(signal.SIGALRM, expire)
    signal.alarm(_MAX_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


def main():
    options = make_parser(__doc__).parse_args()
    logging.disable()
    resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    counts, findings = defaultdict(Counter), Findings()
    for row, description, check in iter_trials(10**6, 10**6, options.seconds, options.seed * 10**8):
        with _time_limit():
            counts[row].update(["Inputs", findings.outcome(f"{row}: {description}", check)])
    print_table("State", ["Inputs", "Refused", "Ran", "Findings"], counts)
    sys.exit(bool(findings.count))


if __name__ == "__main__":
    main()
