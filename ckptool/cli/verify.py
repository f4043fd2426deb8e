"""Define the command `ckptool verify`."""

from typing import Annotated

import typer

import ckptool
from ckptool.cli import options
from ckptool.cli.running import open_run


def verify(
    ckpts: options.Ckpts,
    save: Annotated[
        str | None, typer.Option("--save", metavar="FILE", help="Write a manifest with a digest of each tensor.")
    ] = None,
    against: Annotated[
        str | None, typer.Option("--against", metavar="FILE", help="Compare the tensors with a saved manifest.")
    ] = None,
    force: options.Force = False,
    select: options.Select = None,
    exclude: options.Exclude = None,
    role: options.Role = None,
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
    """Check the structure and every stored checksum. The exit code is 1 if there is damage.

    \b
    Example:
      ckptool verify 'run/model.ckpt-*'
      ckptool verify model/ --save model.manifest
      ckptool verify copy/ --against model.manifest
    """
    from ckptool.render.verify import print_report

    options.require_one_format(json=json, csv=csv)
    with open_run(
        "verify",
        state=state,
        restart=restart,
        save_every=save_every,
        max_bytes=max_bytes,
        threads=threads,
        scheduler=scheduler,
    ) as (run, progress_bar):
        rows = ckptool.verify(
            ckpts,
            select or (),
            exclude=exclude or (),
            role=role or (),
            save=save,
            against=against,
            force=force,
            join=options.parse_join_rules(join),
            dequantize=dequantize,
            adapter=adapter,
            run=run,
        )
        progress_bar.close()
        print_report(rows, as_json=json, as_csv=csv, has_manifest=bool(save or against))
    raise typer.Exit(rows.exit_code)
