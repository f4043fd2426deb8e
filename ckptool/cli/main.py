"""The `ckptool` program starts here. It runs one command, and turns the way that it ended into an exit code."""

import gc
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

import ckptool
from ckptool import exit_codes
from ckptool.cli import browse, diff, export, info, ls, options, read, scan, show, signals, trend, verify
from ckptool.cli.selector_hints import CommandWithSelectorHints
from ckptool.errors import CkptoolError, StoppedError, redact
from ckptool.render.messages import install_log_handler, print_message
from ckptool.storage import standard_streams

_COMMANDS = (
    ls.ls,
    info.info,
    read.read,
    scan.scan,
    trend.trend,
    verify.verify,
    diff.diff,
    show.show,
    browse.browse,
    export.export,
)


def _print_version_and_exit(is_requested: bool) -> None:
    if is_requested:
        print(f"ckptool {ckptool.__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version_and_exit, is_eager=True, help="Print the version.")
    ] = False,
    debug: options.Debug = False,
) -> None:
    """Look inside any ML checkpoint without its framework.

    \b
    Example:
      ckptool ls model.safetensors
      ckptool read run/model.ckpt-1000 'embed[100:104]'
      ckptool scan run/ --check --state scan.state
    """


def _redact_arguments(text: str) -> str:
    """Return text without the secrets of URLs. The command's own arguments are known even where they have spaces."""
    for argument in sys.argv[1:]:
        if url := re.search(r"(?s)\w+://.*", argument):
            for spelling in (url[0], repr(url[0])[1:-1]):
                text = text.replace(spelling, redact(re.sub(r"\s", "%20", url[0])))
    return redact(text)


@contextmanager
def _redacting_usage_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if hasattr(error, "message"):  # Typer does not export the class of its errors.
            error.message = _redact_arguments(str(error.message))
        raise


class _ProgramWithoutSecrets(TyperGroup):
    """Typer repeats the argument that it cannot use, which may be a URL with a password."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _redacting_usage_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _redacting_usage_errors():
            return super().invoke(ctx)


def _make_app(commands: Iterable[Callable[..., None]]) -> typer.Typer:
    """Return the program with these commands."""
    new_app = typer.Typer(
        cls=_ProgramWithoutSecrets,
        callback=_declare_global_options,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in commands:
        # Unless it is given, the summary in the list of commands is cut to fit one line.
        summary = (command.__doc__ or "").partition("\n\n")[0]
        new_app.command(cls=CommandWithSelectorHints, short_help=summary)(signals.translate_broken_pipe(command))
    return new_app


app = _make_app(_COMMANDS)


def main() -> NoReturn:
    """Run the command that `sys.argv` names, and end the process with its exit code."""
    # Our own threads share out the work, so those of BLAS would only cost time to start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Listings make many objects and few cycles. With the default thresholds, the collector would sweep them all
    # again and again.
    gc.set_threshold(1_000_000, 20, 100)
    signals.install_handlers()
    standard_streams.use_utf8()
    standard_streams.outlive_terminal()
    install_log_handler()
    exit_code = _run_command()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    # All files are closed by now. A normal exit would tear down every object, and wait for any thread that still reads.
    os._exit(exit_code)


def _run_command() -> int:
    """Run the command, and return its exit code."""
    # Typer prepares the options of every command that it is given, which would add a tenth to a short run.
    named_commands = [command for command in _COMMANDS if command.__name__ in sys.argv[1:2]]
    program = _make_app(named_commands) if named_commands else app
    try:
        try:
            # On Windows, typer would expand wildcards and variables in every argument, selectors among them.
            program(prog_name="ckptool", windows_expand_args=False)
        finally:
            signals.ignore_stop_signals()
    except BaseException as exception:
        return _report_exception(exception)
    return 0


def _report_exception(exception: BaseException) -> int:
    """Print whatever the user should know of the exception that ended a command, and return the exit code for it."""
    # The exception that a signal raised may have been replaced by another on its way here.
    if signals.first_stop_signal is not None:
        return exit_codes.from_signal(signals.first_stop_signal)
    if isinstance(exception, SystemExit):
        return int(exception.code or 0)
    if isinstance(exception, signals.ClosedPipe):
        return exit_codes.CLOSED_PIPE
    if isinstance(exception, StoppedError):
        print_message("note", str(exception))
        return exit_codes.STOPPED_EARLY
    if options.is_debugging:
        import traceback

        print(_redact_arguments("".join(traceback.format_exception(exception))), end="", file=sys.stderr)
    elif isinstance(exception, CkptoolError | OSError):
        print_message("error", str(exception))
    else:
        print_message("error", f"unexpected {type(exception).__name__}: {exception}. --debug shows where.")
    return exit_codes.ERROR
