"""Has typer run one of `commands.py`, and turns its end into an exit code."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, get_args

import typer
from typer.core import TyperCommand, TyperGroup

import ckptool
from ckptool import exit_codes
from ckptool.cli import options, signals
from ckptool.cli.commands import COMMANDS
from ckptool.errors import StoppedError, redact
from ckptool.render.messages import describe_error, is_expected, print_message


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
    """A program whose usage errors hide passwords, since typer repeats any URL that it cannot use."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _redacting_usage_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _redacting_usage_errors():
            return super().invoke(ctx)


class _CommandWithSelectorHints(TyperCommand):
    """A command that explains a misplaced selector: some take them as arguments, and others after `--select`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse as usual, but explain an extra argument or an unknown `--select`."""
        if ctx.resilient_parsing:  # The shell is completing a word.
            return super().parse_args(ctx, args)
        has_select_option = any("--select" in parameter.opts for parameter in self.params)
        has_selector_argument = any(str(parameter.name).startswith("selector") for parameter in self.params)
        if has_selector_argument and "--select" in args and "--" not in args:
            ctx.fail(f"{self.name} has no --select. Put the name or glob right after the checkpoint.")
        if not has_select_option:
            return super().parse_args(ctx, args)
        ctx.allow_extra_args = True
        extra = super().parse_args(ctx, args)
        if extra and "://" in extra[0]:
            ctx.fail(f"The argument {extra[0]} is one too many.")
        if extra and ctx.params.get("average"):
            ctx.fail("--average takes one folder or one pattern. Put a pattern in quotes, or the shell expands it.")
        if extra:
            from ckptool.text import quote_for_shell

            word = quote_for_shell(extra[0])
            ctx.fail(f"The argument {word} is one too many. To choose tensors, use --select {word}.")
        return extra


def _adapt_to_typer(command: Callable[..., int]) -> Callable[..., None]:
    """Return a command as typer needs it: with a parameter for each option of its groups, and raising its exit code."""
    parameters = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        _, declaration = get_args(parameter.annotation)
        if isinstance(declaration, options.Group):
            groups[name] = declaration
            parameters += declaration.list_parameters()
        else:
            parameters.append(parameter)
    parameters.append(inspect.signature(_declare_global_options).parameters["debug"])

    @functools.wraps(command)
    def run_command(debug: bool, **arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group.combine(**{each.name: arguments.pop(each.name) for each in group.list_parameters()})
        try:
            exit_code = command(**arguments)
        except BrokenPipeError:
            raise signals.ClosedPipe from None
        raise typer.Exit(exit_code)

    signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters])
    run_command.__signature__ = signature  # type: ignore[attr-defined]
    return run_command


def make_app(commands: Iterable[Callable[..., int]] = COMMANDS, *, offers_completion: bool = True) -> typer.Typer:
    """Return the program with these commands."""
    app = typer.Typer(
        cls=_ProgramWithoutSecrets,
        callback=_declare_global_options,
        add_completion=offers_completion,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in commands:
        # Unless it is given, the summary in the list of commands is cut to fit one line.
        summary = (command.__doc__ or "").partition("\n\n")[0]
        app.command(cls=_CommandWithSelectorHints, short_help=summary)(_adapt_to_typer(command))
    return app


def run_named_command() -> int:
    """Run the command that `sys.argv` names, and return its exit code."""
    # Typer prepares the options of every command that it is given, which would add a tenth to a short run.
    named_commands = [command for command in COMMANDS if command.__name__ in sys.argv[1:2]]
    program = make_app(named_commands, offers_completion=False) if named_commands else make_app()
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
    else:
        print_message("error", describe_error(exception) + ("" if is_expected(exception) else ". --debug shows where."))
    return exit_codes.ERROR
