"""Define the command `ckptool read`."""

from enum import StrEnum
from typing import Annotated, Any

import typer

import ckptool
from ckptool.cli import options
from ckptool.cli.completion import complete_names
from ckptool.cli.running import open_run
from ckptool.errors import UsageError
from ckptool.render import terminal


class Format(StrEnum):
    """These are the choices of `--format`."""

    TEXT = "text"
    JSON = "json"
    CSV = "csv"
    NPY = "npy"
    RAW = "raw"


def read(
    ckpt: options.Ckpt,
    selectors: Annotated[
        list[str],
        typer.Argument(
            metavar="SELECTOR...",
            autocompletion=complete_names,
            help="The names or globs of the tensors to read. Each may end in a NumPy [index].",
        ),
    ],
    format: Annotated[
        Format | None,
        typer.Option("--format", help="Write this format. By default the suffix of -o decides, and stdout gets text."),
    ] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this file instead of stdout.")
    ] = None,
    force: options.Force = False,
    dtype: options.Dtype = None,
    index: options.Index = None,
    exclude: options.Exclude = None,
    role: options.Role = None,
    full: Annotated[bool, typer.Option("--full", help="Show every value, even on a terminal.")] = False,
    verify: options.Verify = False,
    join: options.Join = None,
    dequantize: options.Dequantize = None,
    adapter: options.Adapter = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON Lines, as --format json does.")] = False,
    state: options.State = None,
    restart: options.Restart = False,
    save_every: options.SaveEvery = options.DEFAULT_SAVE_EVERY_SECONDS,
    max_bytes: options.MaxBytes = None,
    threads: options.Threads = None,
    debug: options.Debug = False,
) -> None:
    """Print the values of tensors or slices, reading only their bytes.

    \b
    Example:
      ckptool read model.safetensors 'embed[100:104, :8]'
      ckptool read run/model.ckpt-1000 embed -o embed.npy --state read.state
    """
    if json:
        if format not in (None, Format.JSON):
            raise UsageError(f"--json contradicts --format {format}")
        format = Format.JSON
    path = None if output == "-" else output
    writes_to_terminal = path is None and terminal.is_terminal()
    if writes_to_terminal and format in (Format.NPY, Format.RAW):
        raise UsageError(f"{format} is binary, and stdout is a terminal", hint="Pipe it, or give -o FILE.")
    shows_preview = writes_to_terminal and format in (None, Format.TEXT) and not full and state is None
    keywords: dict[str, Any] = {
        "exclude": exclude or (),
        "role": role or (),
        "index": index,
        "dtype": dtype,
        "verify": verify,
        "join": options.parse_join_rules(join),
        "dequantize": dequantize,
        "adapter": adapter,
    }

    with open_run(
        "read",
        state=state,
        restart=restart,
        save_every=save_every,
        max_bytes=max_bytes,
        threads=threads,
        show_progress=not writes_to_terminal,  # The bar would be drawn among the values.
    ) as (run, _):
        if shows_preview:
            from ckptool.jobs.preview import iter_previews
            from ckptool.render.read import print_previews

            print_previews(iter_previews(ckpt, selectors, **keywords))
            return
        with open(terminal.STDOUT, "wb", buffering=0, closefd=False) as stdout:
            destination = stdout if path is None else path
            format_name = format.value if format else None
            ckptool.read(ckpt, selectors, destination, format=format_name, force=force, run=run, **keywords)
