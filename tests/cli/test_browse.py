"""`ckptool browse` as a process."""

import signal

import numpy as np
import pytest

from tests.support.files import save
from tests.support.full_screen import FullScreenProcess
from tests.support.jobs import COMMAND, command

LEAVE_FULL_SCREEN = "\x1b[?1049l"


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "a.safetensors", {"embed": np.ones((2, 2))})


def test_without_a_terminal_it_points_to_ls(model):
    done = command("browse", model, code=2)
    assert b"ckptool ls" in done.stderr
    assert not done.stdout


@pytest.mark.parametrize("code", [0, 143])
def test_terminal_is_left_as_it_was_with_the_copied_command(model, code):
    with FullScreenProcess([*COMMAND, "browse", model]) as terminal:
        terminal.wait_for("quit")
        terminal.type("y")
        terminal.wait_for("Copied")
        if code:
            terminal.process.send_signal(signal.SIGTERM)
        else:
            terminal.type("q")
        terminal.wait_for(LEAVE_FULL_SCREEN)
        terminal.wait_for(f"ckptool read {model} embed")
        assert terminal.process.wait() == code
        assert terminal.read_settings() == terminal.settings_before


def test_it_ends_when_its_terminal_has_gone(model):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    terminal = FullScreenProcess([*COMMAND, "browse", model])
    signal.signal(signal.SIGHUP, inherited)
    with terminal:
        terminal.wait_for("quit")
        terminal.hang_up()
        assert terminal.process.wait(60) == 128 + signal.SIGHUP
