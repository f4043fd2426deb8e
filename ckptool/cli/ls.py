"""Define the command `ckptool ls`."""

import gc
from enum import StrEnum
from typing import Annotated

import typer

import ckptool
from ckptool.cli import options
from ckptool.cli.completion import complete_names


class Sort(StrEnum):
    """These are the choices of `--sort`."""

    NAME = "name"
    SIZE = "size"


def ls(
    ckpt: options.Ckpt,
    selectors: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SELECTOR]...",
            autocompletion=complete_names,
            help="The names or globs of the tensors to list. The default is every tensor.",
        ),
    ] = None,
    depth: Annotated[
        int | None,
        typer.Option("--depth", metavar="N", help="Show totals for the tensors whose names share their first N parts."),
    ] = None,
    fold: Annotated[bool, typer.Option("--fold", help="Show repeated layers on one line.")] = False,
    sort: Annotated[Sort, typer.Option("--sort", help="Sort by name, or by size with the largest first.")] = Sort.NAME,
    top: options.Top = None,
    pieces: Annotated[bool, typer.Option("--pieces", help="Show which file holds which part of each tensor.")] = False,
    exclude: options.Exclude = None,
    role: options.Role = None,
    index: options.Index = None,
    join: options.Join = None,
    dequantize: options.Dequantize = None,
    adapter: options.Adapter = None,
    json: options.Json = False,
    csv: options.Csv = False,
    debug: options.Debug = False,
) -> None:
    """List the tensors, without reading their values.

    \b
    Example:
      ckptool ls model.safetensors
      ckptool ls run/ '*.attn.*' --fold
    """
    from ckptool.jobs.ls import LsRow
    from ckptool.jobs.row_order import RowOrder
    from ckptool.render.ls import print_report

    options.require_one_format(json=json, csv=csv)
    order = RowOrder(LsRow, top=top)
    # All that a listing makes is needed until the process ends, so collecting garbage would only take time.
    gc.disable()
    rows = ckptool.ls(
        ckpt,
        selectors or (),
        exclude=exclude or (),
        role=role or (),
        index=index,
        depth=depth,
        fold=fold,
        sort=sort.value,
        pieces=pieces,
        join=options.parse_join_rules(join),
        dequantize=dequantize,
        adapter=adapter,
    )
    print_report(rows, order, as_json=json, as_csv=csv, is_grouped=bool(depth or fold))
    raise typer.Exit(rows.exit_code)
