"""Define the command `ckptool show`."""

from typing import Annotated

import typer

import ckptool
from ckptool.cli import options
from ckptool.cli.completion import complete_names
from ckptool.cli.running import open_run


def show(
    ckpt: options.Ckpt,
    selector: Annotated[
        str,
        typer.Argument(
            metavar="SELECTOR",
            autocompletion=complete_names,
            help="The name of one tensor, which may end in a NumPy [index].",
        ),
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE.png", help="Draw to this PNG file instead of the terminal."),
    ] = None,
    force: options.Force = False,
    index: options.Index = None,
    join: options.Join = None,
    dequantize: options.Dequantize = None,
    adapter: options.Adapter = None,
    threads: options.Threads = None,
    debug: options.Debug = False,
) -> None:
    """Draw a heat map and a histogram, in the terminal or as a PNG.

    \b
    Example:
      ckptool show model.safetensors layers.0.attn.q
      ckptool show run/ 'embed[:1000]' -o embed.png
    """
    from ckptool.render.show import measure_terminal, print_picture

    join_rules = options.parse_join_rules(join)
    with open_run("show", threads=threads) as (run, progress_bar):
        if output is not None:
            ckptool.show(
                ckpt,
                selector,
                output,
                force=force,
                index=index,
                join=join_rules,
                dequantize=dequantize,
                adapter=adapter,
                run=run,
            )
            return
        canvas = measure_terminal()
        # The histogram is drawn under the heat map, with a bin for each of its columns.
        picture = ckptool.show(
            ckpt,
            selector,
            index=index,
            max_cells=canvas.max_cells,
            bins=canvas.max_cells[1],
            join=join_rules,
            dequantize=dequantize,
            adapter=adapter,
            run=run,
        )
        progress_bar.close()
        print_picture(picture, canvas)
