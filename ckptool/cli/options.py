"""The arguments and options that several commands share. A command uses one as the type of a parameter.

Options that go together are a `Group`, which a command takes as one parameter. The groups are at the end of this file,
and `main._adapt_to_typer` spreads each into its flags.
"""

import inspect
import logging
import os
import re
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias

import typer

import ckptool
from ckptool.errors import CkptoolError, UsageError
from ckptool.patterns import compile_lazily
from ckptool.render import terminal

Keywords: TypeAlias = dict[str, Any]
"""Keyword arguments for the library."""

_MAX_NAMES = 1000
_SHELL_SAFE_NAME = compile_lazily(r"\w[\w./:@%+=,-]*")
"""Only such names are offered. They come from a stranger's file, and some shells evaluate what a completer prints."""
_CHECKPOINT_PARAMETERS = ("ckpt", "ckpts", "a", "b")
"""The names that the commands give to their checkpoint arguments."""

is_debugging = False
"""Whether `--debug` has been seen, before or after the command's name."""


class Group(NamedTuple):
    """Options that are declared as the parameters of a function. A command gets what that function makes of them."""

    combine: Callable[..., object]
    without: tuple[str, ...] = ()
    """The parameters that this command does not offer."""

    def list_parameters(self) -> list[inspect.Parameter]:
        parameters = inspect.signature(self.combine).parameters.values()
        return [parameter for parameter in parameters if parameter.name not in self.without]


def _record_debug_flag(is_given: bool) -> None:
    global is_debugging
    if is_given:
        is_debugging = True


def parse_size(text: str) -> int:
    """Return the number of bytes in a size such as `4096`, `64MB` (powers of 1000) or `2GiB` (powers of 1024)."""
    pattern = r"\s*(?P<number>\d+(?:\.\d+)?)\s*(?:(?P<prefix>[kmgtp])(?P<binary>i?))?b?\s*"
    match = re.fullmatch(pattern, text.replace("_", ""), re.IGNORECASE)
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size such as 4096, 64MB or 2GiB")
    base = 1024 if match["binary"] else 1000
    power = "kmgtp".index(match["prefix"].lower()) + 1 if match["prefix"] else 0
    return int(float(match["number"]) * base**power)


def _parse_join_rules(rules: list[str] | None) -> dict[str, int]:
    """Return the axis for each glob in rules such as `wq.*=0`. Of two rules with one glob, the first counts."""
    axis_of_glob: dict[str, int] = {}
    for rule in rules or ():
        match = re.fullmatch(r"(?P<glob>.+?)\s*=\s*(?P<axis>-?[0-9]{1,3})", rule.strip(), re.DOTALL)
        if not match:
            raise typer.BadParameter(f"{rule!r} is not a rule such as 'wq.*=0'", param_hint="--join")
        axis_of_glob.setdefault(match["glob"], int(match["axis"]))
    return axis_of_glob


def complete_names(ctx: typer.Context, incomplete: str) -> list[str]:
    """Return the names that start with `incomplete`, of the tensors in the first checkpoint on the command line."""
    logging.disable()  # A note would be printed into the line that the user is typing.
    try:
        checkpoint = ckptool.open(os.path.expanduser(_find_first_checkpoint(ctx)))
    except CkptoolError:
        return []
    names = [name for name in checkpoint if name.startswith(incomplete) and _SHELL_SAFE_NAME.fullmatch(name)]
    return names[:_MAX_NAMES]


def _find_first_checkpoint(ctx: typer.Context) -> str:
    """Return the first checkpoint that the user has typed, or an empty string if there is none."""
    for parameter in _CHECKPOINT_PARAMETERS:
        paths: str | list[str] | None = ctx.params.get(parameter)
        if paths:
            return paths if isinstance(paths, str) else paths[0]
    # While an option still lacks its value, the arguments are left unparsed.
    return ctx.args[0] if ctx.args else ""


Ckpt = Annotated[
    str,
    typer.Argument(
        metavar="CKPT", help="The checkpoint: a file, TensorFlow prefix, index JSON, folder, file pattern or URL."
    ),
]
Ckpts = Annotated[
    list[str],
    typer.Argument(
        metavar="CKPT...",
        help="The checkpoints: files, TensorFlow prefixes, folders, URLs or patterns. All matches are used.",
    ),
]
Index = Annotated[
    str | None,
    typer.Option("--slice", metavar="INDEX", help="Apply a NumPy index, such as '100:104', to every selected tensor."),
]
Dtype = Annotated[
    str | None,
    typer.Option("--dtype", metavar="DTYPE", help="Convert floating-point tensors to a dtype such as bfloat16."),
]
Rename = Annotated[
    list[str] | None,
    typer.Option(
        "--rename",
        metavar="REGEX=REPLACEMENT",
        help=r"Rewrite tensor names by a rule such as '^module\.='. May repeat.",
    ),
]
Verify = Annotated[
    bool, typer.Option("--verify", help="Check a checksum even when only part of the data that it covers is selected.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")]
Depth = Annotated[
    int | None,
    typer.Option("--depth", metavar="N", help="Show totals for the tensors whose names share their first N parts."),
]
Fold = Annotated[bool, typer.Option("--fold", help="Show repeated layers on one line.")]
SortKey = Annotated[
    str | None,
    typer.Option("--sort", metavar="KEY", help="Sort by a numeric key of --json, with the largest first."),
]
Top = Annotated[
    int | None,
    typer.Option("--top", metavar="N", help="Print only the first N rows. The summary and exit code still cover all."),
]
Threads = Annotated[
    int | None, typer.Option("--threads", metavar="N", help="Use this many threads. The default is one for each core.")
]
Debug = Annotated[bool, typer.Option("--debug", callback=_record_debug_flag, help="Show the traceback of an error.")]
"""Every command has this, and none uses it: the callback records the flag for `main`, which prints errors."""


def _choose_tensors(
    select: Annotated[
        list[str] | None,
        typer.Option(
            "--select",
            metavar="SELECTOR",
            autocompletion=complete_names,
            help="Use only the tensors with this name or glob, which may end in a NumPy [index]. May repeat.",
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            "--exclude",
            metavar="GLOB",
            autocompletion=complete_names,
            help="Leave out the tensors that match this glob. May repeat.",
        ),
    ] = None,
    role: Annotated[
        list[str] | None,
        typer.Option(
            "--role",
            metavar="ROLE",
            help="Use only the tensors of this role: weight, buffer, optimizer or trainer. May repeat.",
        ),
    ] = None,
    index: Index = None,
) -> Keywords:
    """Return only what was given, since not every job has all four."""
    keywords = {"select": select, "exclude": exclude, "role": role, "index": index}
    return {keyword: value for keyword, value in keywords.items() if value is not None}


def _choose_model(
    join: Annotated[
        list[str] | None,
        typer.Option(
            "--join",
            metavar="GLOB=AXIS",
            help="Join the ranks' shares of these tensors along this axis, as in 'wq.*=0'. May repeat.",
        ),
    ] = None,
    dequantize: Annotated[
        bool | None,
        typer.Option(
            "--dequantize/--no-dequantize",
            show_default=False,
            help="Take quantized weights as their values, or as the stored codes and scales. The default is values, "
            "but for verify and for an export that copies a model to a folder.",
        ),
    ] = None,
    adapter: Annotated[
        str | None, typer.Option("--adapter", metavar="PATH", help="Add this LoRA, DoRA, LoHa or LoKr to the weights.")
    ] = None,
    adapter_scale: Annotated[
        float,
        typer.Option("--adapter-scale", metavar="X", help="Multiply the adapter's update by this."),
    ] = 1.0,
) -> Keywords:
    return {
        "join": _parse_join_rules(join),
        "dequantize": dequantize,
        "adapter": adapter,
        "adapter_scale": adapter_scale,
    }


def _choose_form(
    json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with the keys of --json as its columns.")] = False,
) -> terminal.Form:
    if json and csv:
        raise UsageError("--csv contradicts --json; give one of them")
    if json or csv:
        return "json" if json else "csv"
    return "table" if terminal.is_terminal() else "pipe"


def _choose_run(
    state: Annotated[
        str | None,
        typer.Option(
            "--state",
            metavar="FILE",
            help="Save progress in this file, so that the same command continues where it stopped.",
        ),
    ] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Discard the saved state and begin again.")] = False,
    save_every: Annotated[
        float,
        typer.Option(
            "--save-every", metavar="SECONDS", help="Save the state this often. With 0, save as often as possible."
        ),
    ] = 1.0,
    max_bytes: Annotated[
        int | None,
        typer.Option(
            "--max-bytes",
            metavar="SIZE",
            parser=parse_size,
            help="Stop after reading about this much, save the state, and exit with 75. Needs --state.",
        ),
    ] = None,
    threads: Threads = None,
    scheduler: Annotated[
        str | None,
        typer.Option(
            "--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at an address such as tcp://head:8786."
        ),
    ] = None,
) -> Keywords:
    if scheduler is not None and not is_debugging:
        # Dask would log each failure with a traceback, beside our one message.
        os.environ.setdefault("DASK_LOGGING__DISTRIBUTED", "critical")
    return {
        "state": state,
        "restart": restart,
        "save_every": save_every,
        "max_bytes": max_bytes,
        "threads": threads,
        "scheduler": scheduler,
    }


Selection = Annotated[Keywords, Group(_choose_tensors)]
WholeTensors = Annotated[Keywords, Group(_choose_tensors, without=("index",))]
Narrowing = Annotated[Keywords, Group(_choose_tensors, without=("select",))]
"""The selection of a command that takes its selectors as arguments."""
ModelKeywords = Annotated[Keywords, Group(_choose_model)]
"""`--join`, `--dequantize` and `--adapter`: how the stored tensors make up the model."""
Output = Annotated[terminal.Form, Group(_choose_form)]
OutputWithoutCsv = Annotated[terminal.Form, Group(_choose_form, without=("csv",))]
RunKeywords = Annotated[Keywords, Group(_choose_run)]
"""The arguments of a `Run`, such as `--state` and `--threads`."""
LocalRunKeywords = Annotated[Keywords, Group(_choose_run, without=("scheduler",))]
