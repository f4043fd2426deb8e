"""Running a full-screen program on a terminal of its own."""

import os
import pty
import select
import signal
import subprocess
import termios

_PATIENCE_SECONDS = 120


class FullScreenProcess:
    def __init__(self, command, columns=80, lines=24):
        self._ours, self._theirs = pty.openpty()
        termios.tcsetwinsize(self._theirs, (lines, columns))
        self.settings_before = self.read_settings()
        environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": str(columns), "LINES": str(lines)}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self._theirs)
        self.process = subprocess.Popen(command, env=environment, start_new_session=True, **streams)
        self._unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)
        os.close(self._theirs)

    def hang_up(self):
        """Close the terminal, and pass the signal on as a shell does."""
        with open(os.devnull) as null:
            os.dup2(null.fileno(), self._ours)
        self.process.send_signal(signal.SIGHUP)

    def read_settings(self):
        return termios.tcgetattr(self._theirs)

    def type(self, text):
        os.write(self._ours, text.encode())

    def wait_for(self, text):
        """Read the output up to the end of `text`."""
        while text.encode() not in self._unread:
            is_ready, _, _ = select.select([self._ours], [], [], _PATIENCE_SECONDS)
            assert is_ready, self._unread[-2000:]
            self._unread += os.read(self._ours, 65536)
        self._unread = self._unread.partition(text.encode())[2]
