"""Define the command `ckptool info`."""

import typer

import ckptool
from ckptool import exit_codes, notes
from ckptool.cli import options
from ckptool.render.messages import print_errors


def info(
    ckpt: options.Ckpt,
    join: options.Join = None,
    dequantize: options.Dequantize = None,
    adapter: options.Adapter = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Say what the model is, how large and at what step, with its files, totals and metadata.

    \b
    Example:
      ckptool info run/
      ckptool info model/ --json | jq .parameters
    """
    from ckptool.jobs.damage import list_damage
    from ckptool.render.info import print_report

    with notes.collect():  # Those of the opening belong to the description too.
        checkpoint = ckptool.open(ckpt, join=options.parse_join_rules(join), dequantize=dequantize, adapter=adapter)
        description = ckptool.info(checkpoint)
    print_report(description, as_json=json)
    if damage := list_damage(checkpoint):
        print_errors(damage)
        raise typer.Exit(exit_codes.ERROR)
