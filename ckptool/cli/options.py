"""Declare the arguments and options that several commands share. A command uses one as the type of a parameter."""

import re
from typing import Annotated

import typer

from ckptool.cli.completion import complete_names
from ckptool.errors import UsageError

DEFAULT_SAVE_EVERY_SECONDS = 1.0

is_debugging = False
"""This is true once `--debug` has been seen, whether before or after the command's name."""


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


def parse_join_rules(rules: list[str] | None) -> dict[str, int]:
    """Return the axis for each glob in rules such as `wq.*=0`. Of two rules with one glob, the first counts."""
    axis_of_glob: dict[str, int] = {}
    for rule in rules or ():
        match = re.fullmatch(r"(?P<glob>.+?)\s*=\s*(?P<axis>-?[0-9]{1,3})", rule.strip(), re.DOTALL)
        if not match:
            raise typer.BadParameter(f"{rule!r} is not a rule such as 'wq.*=0'", param_hint="--join")
        axis_of_glob.setdefault(match["glob"], int(match["axis"]))
    return axis_of_glob


def require_one_format(*, json: bool, csv: bool) -> None:
    """Refuse `--json` together with `--csv`."""
    if json and csv:
        raise UsageError("--csv contradicts --json; give one of them")


# These say which checkpoints and tensors to work on.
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
Select = Annotated[
    list[str] | None,
    typer.Option(
        "--select",
        metavar="SELECTOR",
        autocompletion=complete_names,
        help="Use only the tensors with this name or glob, which may end in a NumPy [index]. May repeat.",
    ),
]
Exclude = Annotated[
    list[str] | None,
    typer.Option(
        "--exclude",
        metavar="GLOB",
        autocompletion=complete_names,
        help="Leave out the tensors that match this glob. May repeat.",
    ),
]
Role = Annotated[
    list[str] | None,
    typer.Option(
        "--role",
        metavar="ROLE",
        help="Use only the tensors of this role: weight, buffer, optimizer or trainer. May repeat.",
    ),
]
Index = Annotated[
    str | None,
    typer.Option("--slice", metavar="INDEX", help="Apply a NumPy index, such as '100:104', to every selected tensor."),
]

# These say how the stored tensors make up the model.
Join = Annotated[
    list[str] | None,
    typer.Option(
        "--join",
        metavar="GLOB=AXIS",
        help="Join the ranks' shares of these tensors along this axis, as in 'wq.*=0'. May repeat.",
    ),
]
Dequantize = Annotated[
    bool | None,
    typer.Option(
        "--dequantize/--no-dequantize",
        show_default=False,
        help="Take quantized weights as their values, or as the stored codes and scales. The default is values, "
        "but for verify and for an export that copies a model to a folder.",
    ),
]
Adapter = Annotated[
    str | None, typer.Option("--adapter", metavar="PATH", help="Add this PEFT LoRA or DoRA adapter to the weights.")
]

# These say how to treat the tensors.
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

# These say what to print.
Force = Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]
Csv = Annotated[bool, typer.Option("--csv", help="Print CSV, with the keys of --json as its columns.")]
SortKey = Annotated[
    str | None,
    typer.Option("--sort", metavar="KEY", help="Sort by a numeric key of --json, with the largest first."),
]
Top = Annotated[
    int | None,
    typer.Option("--top", metavar="N", help="Print only the first N rows. The summary and exit code still cover all."),
]
Debug = Annotated[bool, typer.Option("--debug", callback=_record_debug_flag, help="Show the traceback of an error.")]
"""A command declares this and does not use it: the callback records the flag for `main`, which prints errors."""

# These say how to run a job. A command passes them to `running.open_run`.
State = Annotated[
    str | None,
    typer.Option(
        "--state",
        metavar="FILE",
        help="Save progress in this file, so that the same command continues where it stopped.",
    ),
]
Restart = Annotated[bool, typer.Option("--restart", help="Discard the saved state and begin again.")]
SaveEvery = Annotated[
    float,
    typer.Option(
        "--save-every", metavar="SECONDS", help="Save the state this often. With 0, save as often as possible."
    ),
]
MaxBytes = Annotated[
    int | None,
    typer.Option(
        "--max-bytes",
        metavar="SIZE",
        parser=parse_size,
        help="Stop after reading about this much, save the state, and exit with 75. Needs --state.",
    ),
]
Threads = Annotated[
    int | None, typer.Option("--threads", metavar="N", help="Use this many threads. The default is one for each core.")
]
Scheduler = Annotated[
    str | None,
    typer.Option(
        "--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at an address such as tcp://head:8786."
    ),
]
