"""Define the command `ckptool diff`."""

from typing import Annotated

import typer

import ckptool
from ckptool.cli import options
from ckptool.cli.running import open_run


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="The first checkpoint. --rename applies to its names.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The second checkpoint, which may be of another format.")],
    select: options.Select = None,
    exclude: options.Exclude = None,
    role: options.Role = None,
    index: options.Index = None,
    rename: options.Rename = None,
    transpose: Annotated[
        list[str] | None,
        typer.Option(
            "--transpose",
            metavar="GLOB",
            help="Swap the last two axes of these tensors of A, by their names after --rename. May repeat.",
        ),
    ] = None,
    match: Annotated[
        bool,
        typer.Option(
            "--match",
            help="Check a conversion: pair the tensors that names do not, by known naming schemes and by value, "
            "and compare them whatever the order of their axes.",
        ),
    ] = False,
    atol: Annotated[
        float,
        typer.Option(
            "--atol", help="Set the absolute tolerance. A value counts as unchanged if |a - b| <= atol + rtol * |b|."
        ),
    ] = 0.0,
    rtol: Annotated[float, typer.Option("--rtol", help="Set the relative tolerance. See --atol.")] = 0.0,
    join: options.Join = None,
    dequantize: options.Dequantize = None,
    adapter: options.Adapter = None,
    json: options.Json = False,
    csv: options.Csv = False,
    sort: options.SortKey = None,
    top: options.Top = None,
    state: options.State = None,
    restart: options.Restart = False,
    save_every: options.SaveEvery = options.DEFAULT_SAVE_EVERY_SECONDS,
    max_bytes: options.MaxBytes = None,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
    debug: options.Debug = False,
) -> None:
    """Compare two checkpoints by value, across formats and dtypes. The exit code is 1 if they differ.

    \b
    Example:
      ckptool diff step-100/ step-200/ --sort rel_l2 --top 10
      ckptool diff hf-model/ model.gguf --match
      ckptool diff last.ckpt model.safetensors --rename '^state_dict\\.=' --rtol 0.004
    """
    from ckptool.jobs.diff import DiffRow
    from ckptool.jobs.row_order import RowOrder
    from ckptool.render.diff import print_report

    options.require_one_format(json=json, csv=csv)
    order = RowOrder(DiffRow, sort=sort, top=top)
    with open_run(
        "diff",
        state=state,
        restart=restart,
        save_every=save_every,
        max_bytes=max_bytes,
        threads=threads,
        scheduler=scheduler,
    ) as (run, progress_bar):
        rows = ckptool.diff(
            a,
            b,
            select or (),
            exclude=exclude or (),
            role=role or (),
            index=index,
            rename=rename or (),
            transpose=transpose or (),
            match=match,
            atol=atol,
            rtol=rtol,
            join=options.parse_join_rules(join),
            dequantize=dequantize,
            adapter=adapter,
            run=run,
        )
        progress_bar.close()
        print_report(rows, order, as_json=json, as_csv=csv, is_matched=match)
    raise typer.Exit(rows.exit_code)
