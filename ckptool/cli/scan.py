"""Define the command `ckptool scan`."""

from typing import Annotated

import typer

import ckptool
from ckptool.cli import options
from ckptool.cli.running import open_run


def scan(
    ckpts: options.Ckpts,
    select: options.Select = None,
    exclude: options.Exclude = None,
    role: options.Role = None,
    index: options.Index = None,
    check: Annotated[
        bool,
        typer.Option(
            "--check",
            help="Exit with 1 if any value is NaN or infinite, and with 2 if any could not be examined.",
        ),
    ] = False,
    histogram: Annotated[bool, typer.Option("--histogram", help="Add a histogram of each tensor.")] = False,
    rows: Annotated[
        bool,
        typer.Option("--rows", help="Name the rows that are all zero, smallest and largest, such as untrained tokens."),
    ] = False,
    sort: options.SortKey = None,
    top: options.Top = None,
    verify: options.Verify = False,
    join: options.Join = None,
    dequantize: options.Dequantize = None,
    adapter: options.Adapter = None,
    json: options.Json = False,
    csv: options.Csv = False,
    state: options.State = None,
    restart: options.Restart = False,
    save_every: options.SaveEvery = options.DEFAULT_SAVE_EVERY_SECONDS,
    max_bytes: options.MaxBytes = None,
    threads: options.Threads = None,
    scheduler: options.Scheduler = None,
    debug: options.Debug = False,
) -> None:
    """Compute statistics for each tensor, and find NaNs and infinities.

    \b
    Example:
      ckptool scan model.safetensors --histogram
      ckptool scan model.safetensors --rows
      ckptool scan 'run/model.ckpt-*' --check --state scan.state
    """
    from ckptool.jobs.row_order import RowOrder
    from ckptool.jobs.scan import ScanRow
    from ckptool.render.scan import print_report

    options.require_one_format(json=json, csv=csv)
    order = RowOrder(ScanRow, sort=sort, top=top)
    with open_run(
        "scan",
        state=state,
        restart=restart,
        save_every=save_every,
        max_bytes=max_bytes,
        threads=threads,
        scheduler=scheduler,
    ) as (run, progress_bar):
        report = ckptool.scan(
            ckpts,
            select or (),
            exclude=exclude or (),
            role=role or (),
            index=index,
            check=check,
            histogram=histogram,
            rows=rows,
            verify=verify,
            join=options.parse_join_rules(join),
            dequantize=dequantize,
            adapter=adapter,
            run=run,
        )
        progress_bar.close()
        print_report(report, order, as_json=json, as_csv=csv, with_histogram=histogram, with_rows=rows)
    raise typer.Exit(report.exit_code)
