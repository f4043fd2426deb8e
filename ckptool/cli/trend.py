"""Define the command `ckptool trend`."""

from typing import Annotated

import typer

import ckptool
from ckptool.cli import options, signals
from ckptool.cli.running import open_run


def trend(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="The run: its folder, a pattern, or its checkpoints one by one."),
    ],
    select: options.Select = None,
    exclude: options.Exclude = None,
    role: options.Role = None,
    check: Annotated[
        bool,
        typer.Option(
            "--check",
            help="Exit with 1 on an alert, or 2 on an unexamined value. --follow ends there.",
        ),
    ] = False,
    follow: Annotated[
        bool, typer.Option("--follow", help="Go on with each checkpoint that appears, until stopped.")
    ] = False,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE.png", help="Also plot the run in this PNG file.")
    ] = None,
    force: options.Force = False,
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
    """Tell when a training run went wrong, and in which tensor.

    It follows the norm of each weight and buffer from step to step, and gives an alert where one begins to grow or is
    not finite.

    \b
    Example:
      ckptool trend run/ -o run.png
      ckptool trend run/ --follow --check --state trend.state
    """
    from ckptool.render.trend import TrendPrinter

    options.require_one_format(json=json, csv=csv)
    with open_run(
        "trend",
        state=state,
        restart=restart,
        save_every=save_every,
        max_bytes=max_bytes,
        threads=threads,
        scheduler=scheduler,
        show_progress=not follow,
    ) as (run, progress_bar):
        printer = TrendPrinter(as_json=json, as_csv=csv, is_live=follow, check=check)
        try:
            rows = ckptool.trend(
                runs,
                select or (),
                exclude=exclude or (),
                role=role or (),
                output=output,
                force=force,
                follow=follow,
                check=check,
                on_step=printer.add_step,
                join=options.parse_join_rules(join),
                dequantize=dequantize,
                adapter=adapter,
                run=run,
            )
        except signals.StopRequested:
            if follow:
                printer.finish()
            raise
        progress_bar.close()
        printer.finish()
    raise typer.Exit(rows.exit_code)
