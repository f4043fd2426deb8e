"""Running the jobs and the command."""

import io
import json
import subprocess
import sys

import msgspec

import ckptool

COMMAND = [sys.executable, "-m", "ckptool"]


def command(*arguments, code=0, program=COMMAND, **options):
    """Run `ckptool` in a process of its own, which must end with `code` and without a traceback."""
    done = subprocess.run([*program, *map(str, arguments)], capture_output=True, timeout=120, **options)
    assert done.returncode == code, done.stderr.decode()
    assert b"Traceback" not in done.stderr
    assert b"unexpected" not in done.stderr
    return done


def json_lines(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return [json.loads(line, parse_constant=refuse) for line in data.splitlines()]


def read_bytes(*arguments, format="raw", **options):
    output = io.BytesIO()
    ckptool.read(*arguments, output, format=format, **options)
    return output.getvalue()


def in_steps(job, state, max_bytes=1, **options):
    """Call `job(run)` until it finishes, each time as a new process would. Gives its result and the runs it took."""
    for runs in range(1, 10_000):
        ckptool.ReaderCache.shared().clear()
        try:
            return job(ckptool.Run(state, max_bytes=max_bytes, **options)), runs
        except ckptool.StoppedError:
            assert state.exists()
    raise AssertionError("the job does not advance")


def spell_out(result):
    """Return a result as text, whole. Its `repr` would leave out most rows, and `==` fails on a NaN."""
    if isinstance(result, msgspec.Struct):
        return ", ".join(f"{key}={spell_out(value)}" for key, value in msgspec.structs.asdict(result).items())
    if isinstance(result, list | tuple):
        return f"[{'; '.join(map(spell_out, result))}]{getattr(result, 'verdict', '')}"
    return repr(result)
