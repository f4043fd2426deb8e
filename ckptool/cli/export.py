"""Define the command `ckptool export`."""

from typing import Annotated

import typer

import ckptool
from ckptool.cli import options
from ckptool.cli.running import open_run


def export(
    ckpt: options.Ckpt,
    out: Annotated[
        str,
        typer.Argument(
            metavar="OUT",
            help="The .safetensors or .npz file to write or, if it is one or ends in /, the Hugging Face folder.",
        ),
    ],
    model: Annotated[
        bool,
        typer.Option(
            "--model",
            help="Take the model out of a training checkpoint: its weights and buffers, without a wrapper's prefix. "
            "--select and --rename then see the model's own names.",
        ),
    ] = False,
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
            help="Swap the last two axes of these tensors, by their names after --rename. May repeat.",
        ),
    ] = None,
    dtype: options.Dtype = None,
    max_shard_size: Annotated[
        int | None,
        typer.Option(
            "--max-shard-size",
            metavar="SIZE",
            parser=options.parse_size,
            help="Write a Hugging Face folder with shards of up to this size. By default they have 5GB.",
        ),
    ] = None,
    metadata: Annotated[
        list[str] | None,
        typer.Option("--metadata", metavar="KEY=VALUE", help="Set a key of the safetensors metadata. May repeat."),
    ] = None,
    no_metadata: Annotated[bool, typer.Option("--no-metadata", help="Keep none of the source's metadata.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the names and sizes, and write nothing.")] = False,
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Replace OUT. In a folder, also remove old weights and settings; other files stay."
        ),
    ] = False,
    join: options.Join = None,
    dequantize: options.Dequantize = None,
    adapter: options.Adapter = None,
    json: options.Json = False,
    state: options.State = None,
    restart: options.Restart = False,
    save_every: options.SaveEvery = options.DEFAULT_SAVE_EVERY_SECONDS,
    max_bytes: options.MaxBytes = None,
    threads: options.Threads = None,
    debug: options.Debug = False,
) -> None:
    """Write tensors as a safetensors file, a Hugging Face folder or an npz file.

    A folder also gets the config and the tokenizer that lie beside the checkpoint.

    \b
    Example:
      ckptool export run/ out/ --model --dtype bfloat16
      ckptool export base/ merged/ --adapter lora/
      ckptool export last.ckpt weights.npz --model
    """
    from ckptool.render.export import print_report
    from ckptool.render.messages import print_verdict

    with open_run(
        "export",
        state=state,
        restart=restart,
        save_every=save_every,
        max_bytes=max_bytes,
        threads=threads,
    ) as (run, progress_bar):
        rows = ckptool.export(
            ckpt,
            out,
            select or (),
            exclude=exclude or (),
            role=role or (),
            index=index,
            rename=rename or (),
            dtype=dtype,
            max_shard_size=max_shard_size,
            force=force,
            dry_run=dry_run,
            model=model,
            transpose=transpose or (),
            metadata=_parse_metadata(metadata or []),
            no_metadata=no_metadata,
            join=options.parse_join_rules(join),
            dequantize=dequantize,
            adapter=adapter,
            run=run,
        )
        progress_bar.close()
        if json or dry_run:
            print_report(rows, as_json=json)
    print_verdict(rows.outcome, after_table=False)


def _parse_metadata(settings: list[str]) -> dict[str, str]:
    """Return the value for each key in settings such as `author=me`. The first `=` ends the key."""
    metadata = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not key or not equals:
            raise typer.BadParameter(f"{setting!r} is not of the form KEY=VALUE", param_hint="--metadata")
        metadata[key] = value
    return metadata
