"""Turns the signals to stop, and a closed pipe, into exceptions, which let a job save its state on the way out."""

import signal
import sys
import threading
import time
from typing import Any

from ckptool.storage.system import STOP_SIGNALS, signal_own_process

_GRACE_SECONDS = 3.0
"""Further signals are ignored for this long after one. `timeout` and `make` pass a signal on twice, and the second
must not interrupt the saving of the state."""
_RESEND_DELAY_SECONDS = 0.01

first_stop_signal: int | None = None
"""The number of the first signal that asked the process to stop, if any has."""
_grace_end_time: float | None = None


class StopRequested(BaseException):
    """A signal asked the process to stop. This is not a `KeyboardInterrupt`, because typer would catch that."""


class ClosedPipe(BaseException):
    """The output's reader has gone. This is not a `BrokenPipeError`, because typer would turn that into exit code 1."""


def install_handlers() -> None:
    """Make Ctrl-C, SIGTERM and SIGHUP raise `StopRequested`."""
    for number in STOP_SIGNALS:
        signal.signal(number, _handle_stop_signal)
    sys.unraisablehook = _resend_lost_signal


def ignore_stop_signals() -> None:
    """Ignore the signals to stop from now on. Once the outcome is known, a signal could only misreport it."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _handle_stop_signal(number: int, frame: object) -> None:
    global first_stop_signal, _grace_end_time
    if _grace_end_time is not None and time.monotonic() <= _grace_end_time:
        return
    _grace_end_time = time.monotonic() + _GRACE_SECONDS
    if first_stop_signal is None:
        first_stop_signal = number
    raise StopRequested


def _resend_lost_signal(unraisable: Any) -> None:
    """Send the signal again if its `StopRequested` was raised inside a finaliser, where Python drops exceptions."""
    global _grace_end_time
    if not isinstance(unraisable.exc_value, StopRequested):
        sys.__unraisablehook__(unraisable)
        return
    _grace_end_time = None
    threading.Timer(_RESEND_DELAY_SECONDS, signal_own_process, (first_stop_signal,)).start()
