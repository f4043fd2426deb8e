"""These are the exit codes of the commands, apart from 0. Scripts rely on them."""

FINDING = 1
"""The job was done, and found what it looks for: a difference, damage, or a NaN or an infinity."""
ERROR = 2
"""Some of the job could not be done. This outranks a finding."""
STOPPED_EARLY = 75
"""The job reached `--max-bytes`, and saved its state. The number is `EX_TEMPFAIL` of sysexits.h."""
CLOSED_PIPE = 141
"""The output's reader has gone. A shell gives this code to a process that SIGPIPE has ended."""


def from_signal(number: int) -> int:
    """Return the exit code that a shell gives to a process that was ended by this signal."""
    return 128 + number
