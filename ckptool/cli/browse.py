"""Define the command `ckptool browse`."""

import os
from contextlib import suppress
from typing import Annotated

import typer

from ckptool import exit_codes
from ckptool.cli import options
from ckptool.errors import UsageError
from ckptool.render import terminal

_STDIN = 0


def browse(
    ckpt: options.Ckpt,
    other: Annotated[
        str | None, typer.Argument(metavar="[B]", help="A second checkpoint, to see what changed from the first.")
    ] = None,
    join: options.Join = None,
    dequantize: options.Dequantize = None,
    adapter: options.Adapter = None,
    threads: options.Threads = None,
    debug: options.Debug = False,
) -> None:
    """Explore a checkpoint, or the changes between two, on the full screen.

    \b
    Example:
      ckptool browse model/
      ckptool browse run/checkpoint-500 run/checkpoint-1000
    """
    has_terminal = all(terminal.is_terminal(stream) for stream in (_STDIN, terminal.STDOUT, terminal.STDERR))
    if not has_terminal or os.environ.get("TERM") == "dumb":
        raise UsageError("browse needs a terminal", hint="In a pipe or a script, use `ckptool ls`.")

    from ckptool.browse.app import BrowseApp
    from ckptool.browse.open_checkpoints import open_checkpoints

    paths = [ckpt] if other is None else [ckpt, other]
    join_rules = options.parse_join_rules(join)
    checkpoints = open_checkpoints(paths, join=join_rules, dequantize=dequantize, adapter=adapter, threads=threads)
    app = BrowseApp(checkpoints)
    app.run()
    with suppress(OSError):  # After SIGHUP the terminal is gone.
        terminal.write_lines(app.copied_commands)
    if app.stop_signal is not None:
        raise typer.Exit(exit_codes.from_signal(app.stop_signal))
    if app.return_code:
        raise typer.Exit(exit_codes.ERROR)
