"""The commands. Each calls its job, hands the result to `ckptool.render`, and returns the result's exit code.

A job such as `ckptool.export` is the function of that name in `jobs/` or, for `read`, `show` and `trend`, in `api.py`.
`_NAMES_OF_MODULE` in `ckptool/__init__.py` says where. A command imports its job and its renderer only when it runs, so
that no command pays for another's imports.

A parameter such as `selection: options.Selection` stands for several flags, and holds the job's keywords for them.
A command's docstring is its `--help`.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

import ckptool
from ckptool.cli import options, signals
from ckptool.errors import UsageError
from ckptool.render import terminal

if TYPE_CHECKING:
    from ckptool.pipeline.engine import Run
    from ckptool.render.progress import ProgressBar


class Sort(StrEnum):
    """The choices of `--sort`."""

    NAME = "name"
    SIZE = "size"


class Format(StrEnum):
    """The choices of `--format`."""

    TEXT = "text"
    JSON = "json"
    CSV = "csv"
    NPY = "npy"
    RAW = "raw"


def ls(
    *,
    ckpt: options.Ckpt,
    selectors: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SELECTOR]...",
            autocompletion=options.complete_names,
            help="The names or globs of the tensors to list. The default is every tensor.",
        ),
    ] = None,
    depth: options.Depth = None,
    fold: options.Fold = False,
    sort: Annotated[Sort, typer.Option("--sort", help="Sort by name, or by size with the largest first.")] = Sort.NAME,
    top: options.Top = None,
    pieces: Annotated[bool, typer.Option("--pieces", help="Show which file holds which part of each tensor.")] = False,
    selection: options.Narrowing,
    model_options: options.ModelKeywords,
    form: options.Output,
) -> int:
    """List the tensors, without reading their values.

    \b
    Example:
      ckptool ls model.safetensors
      ckptool ls run/ '*.attn.*' --fold
    """
    from ckptool.jobs.ls import LsRow
    from ckptool.jobs.report import RowOrder
    from ckptool.render.ls import print_report

    order = RowOrder(LsRow, top=top)
    # All that a listing makes is needed until the process ends, so collecting garbage would only take time.
    gc.disable()
    rows = ckptool.ls(
        ckpt, selectors or (), depth=depth, fold=fold, sort=sort.value, pieces=pieces, **selection, **model_options
    )
    print_report(rows, order, form, is_grouped=bool(depth or fold), with_pieces=pieces)
    return rows.exit_code


def info(
    *,
    ckpts: options.Ckpts,
    model_options: options.ModelKeywords,
    form: options.OutputWithoutCsv,
) -> int:
    """Say what the model is, how large and at what step, with its files, totals and metadata.

    Several names or a pattern give a line for each checkpoint.

    \b
    Example:
      ckptool info run/
      ckptool info model/ --json | jq .parameters
      ckptool info 'runs/*'
    """
    from ckptool.render.info import print_report

    description = ckptool.info(ckpts if len(ckpts) > 1 else ckpts[0], **model_options)
    print_report(description, form)
    return description.exit_code


def read(
    *,
    ckpt: options.Ckpt,
    selectors: Annotated[
        list[str],
        typer.Argument(
            metavar="SELECTOR...",
            autocompletion=options.complete_names,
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
    selection: options.Narrowing,
    full: Annotated[bool, typer.Option("--full", help="Show every value, even on a terminal.")] = False,
    verify: options.Verify = False,
    model_options: options.ModelKeywords,
    json: Annotated[bool, typer.Option("--json", help="Print JSON Lines, as --format json does.")] = False,
    run_options: options.LocalRunKeywords,
) -> int:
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
    shows_preview = writes_to_terminal and format in (None, Format.TEXT) and not full and run_options["state"] is None
    keywords = {"dtype": dtype, "verify": verify, **selection, **model_options}

    # A progress bar would be drawn among the values.
    with _open_run("read", run_options, show_progress=not writes_to_terminal) as (run, _):
        if shows_preview:
            from ckptool.jobs.read import iter_previews
            from ckptool.render.read import print_previews

            print_previews(iter_previews(ckpt, selectors, **keywords))
        else:
            with open(terminal.STDOUT, "wb", buffering=0, closefd=False) as stdout:
                destination = stdout if path is None else path
                format_name = format.value if format else None
                ckptool.read(ckpt, selectors, destination, format=format_name, force=force, run=run, **keywords)
    return 0


def scan(
    *,
    ckpts: options.Ckpts,
    selection: options.Selection,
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
        typer.Option("--rows", help="Name the untrained tokens, and the zero, smallest and largest rows."),
    ] = False,
    sort: options.SortKey = None,
    top: options.Top = None,
    verify: options.Verify = False,
    model_options: options.ModelKeywords,
    form: options.Output,
    run_options: options.RunKeywords,
) -> int:
    """Compute statistics for each tensor, and find NaNs and infinities.

    \b
    Example:
      ckptool scan model.safetensors --histogram
      ckptool scan model.safetensors --rows
      ckptool scan 'run/model.ckpt-*' --check --state scan.state
    """
    from ckptool.jobs.report import RowOrder
    from ckptool.jobs.scan import ScanRow
    from ckptool.render.scan import print_report

    order = RowOrder(ScanRow, sort=sort, top=top)
    with _open_run("scan", run_options) as (run, progress_bar):
        report = ckptool.scan(
            ckpts, check=check, histogram=histogram, rows=rows, verify=verify, run=run, **selection, **model_options
        )
        progress_bar.close()
        print_report(report, order, form, with_histogram=histogram, with_rows=rows)
    return report.exit_code


def trend(
    *,
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="The run: its folder, a pattern, or its checkpoints one by one."),
    ],
    selection: options.WholeTensors,
    base: Annotated[
        str | None, typer.Option("--base", metavar="CKPT", help="The model that the run started from, as step 0.")
    ] = None,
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
    model_options: options.ModelKeywords,
    form: options.Output,
    run_options: options.RunKeywords,
) -> int:
    """Tell when a training run went wrong, and in which tensor.

    It follows the logged loss and the norm of each weight and buffer from step to step. It gives an alert where the
    loss rises and stays up, or a tensor begins to grow or is not finite.

    \b
    Example:
      ckptool trend run/ -o run.png
      ckptool trend run/ --follow --check --state trend.state
    """
    from ckptool.jobs.trend.verdict import judge_trend
    from ckptool.render.trend import TrendPrinter

    printer = TrendPrinter(form, is_live=follow)
    with _open_run("trend", run_options, show_progress=not follow) as (run, progress_bar):
        try:
            rows = ckptool.trend(
                runs,
                base=base,
                output=output,
                force=force,
                follow=follow,
                check=check,
                on_step=printer.add_step,
                run=run,
                **selection,
                **model_options,
            )
        except signals.StopRequested:
            if follow:  # This is how following usually ends, and then there is no report.
                printer.finish(judge_trend(printer.steps, check=check))
            raise
        progress_bar.close()
        printer.finish(rows.outcome)
    return rows.exit_code


def verify(
    *,
    ckpts: options.Ckpts,
    save: Annotated[
        str | None, typer.Option("--save", metavar="FILE", help="Write a manifest with a digest of each tensor.")
    ] = None,
    against: Annotated[
        str | None, typer.Option("--against", metavar="FILE", help="Compare the tensors with a saved manifest.")
    ] = None,
    force: options.Force = False,
    selection: options.WholeTensors,
    model_options: options.ModelKeywords,
    form: options.Output,
    run_options: options.RunKeywords,
) -> int:
    """Check the structure and every stored checksum. The exit code is 1 if there is damage.

    A folder means all that is in it, but for --save and --against only its model.

    \b
    Example:
      ckptool verify run/
      ckptool verify model/ --save model.manifest
      ckptool verify copy/ --against model.manifest
    """
    from ckptool.render.verify import print_report

    with _open_run("verify", run_options) as (run, progress_bar):
        rows = ckptool.verify(ckpts, save=save, against=against, force=force, run=run, **selection, **model_options)
        progress_bar.close()
        print_report(rows, form, has_manifest=bool(save or against))
    return rows.exit_code


def diff(
    *,
    a: Annotated[str, typer.Argument(metavar="A", help="The first checkpoint. --rename applies to its names.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The second checkpoint, which may be of another format.")],
    selection: options.Selection,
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
            "and compare them whatever the order of their axes. Rounding alone exits with 0.",
        ),
    ] = False,
    keys: Annotated[
        bool,
        typer.Option(
            "--keys",
            help="Compare only names and shapes, as load_state_dict does, and say what would make A fit B.",
        ),
    ] = False,
    atol: Annotated[
        float,
        typer.Option(
            "--atol", help="Set the absolute tolerance. A value counts as unchanged if |a - b| <= atol + rtol * |b|."
        ),
    ] = 0.0,
    rtol: Annotated[float, typer.Option("--rtol", help="Set the relative tolerance. See --atol.")] = 0.0,
    depth: options.Depth = None,
    fold: options.Fold = False,
    shows_all: Annotated[
        bool, typer.Option("--all", help="Show on a terminal what stayed the same too, as a pipe always does.")
    ] = False,
    model_options: options.ModelKeywords,
    form: options.Output,
    sort: options.SortKey = None,
    top: options.Top = None,
    run_options: options.RunKeywords,
) -> int:
    """Compare two checkpoints by value, across formats and dtypes. The exit code is 1 if they differ.

    \b
    Example:
      ckptool diff step-100/ step-200/ --sort rel_l2 --top 10
      ckptool diff tuned/ base/ --fold --all
      ckptool diff hf-model/ model.gguf --match
      ckptool diff last.ckpt model/ --keys
      ckptool diff last.ckpt model.safetensors --rename '^state_dict\\.=' --rtol 0.004
    """
    from ckptool.jobs.diff import DiffRow
    from ckptool.jobs.grouping import Grouping
    from ckptool.jobs.report import RowOrder
    from ckptool.render.diff import print_keys_report, print_report

    grouping = Grouping(depth, fold)
    order = RowOrder(DiffRow, sort=sort, top=top)
    keywords = {"rename": rename or (), "transpose": transpose or (), **selection, **model_options}
    if keys:  # It has nothing to resume or to share out, and a `Run` would import NumPy.
        gc.disable()
        rows = ckptool.diff(a, b, keys=True, match=match, atol=atol, rtol=rtol, **keywords)
        print_keys_report(rows, order, form, grouping=grouping, shows_all=shows_all)
        return rows.exit_code
    with _open_run("diff", run_options) as (run, progress_bar):
        rows = ckptool.diff(a, b, match=match, atol=atol, rtol=rtol, run=run, **keywords)
        progress_bar.close()
        print_report(rows, order, form, is_matched=match, grouping=grouping, shows_all=shows_all)
    return rows.exit_code


def show(
    *,
    ckpt: options.Ckpt,
    selector: Annotated[
        str,
        typer.Argument(
            metavar="SELECTOR",
            autocompletion=options.complete_names,
            help="The name of one tensor, which may end in a NumPy [index].",
        ),
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE.png", help="Draw to this PNG file instead of the terminal."),
    ] = None,
    force: options.Force = False,
    index: options.Index = None,
    model_options: options.ModelKeywords,
    threads: options.Threads = None,
) -> int:
    """Draw a heat map and a histogram, in the terminal or as a PNG.

    \b
    Example:
      ckptool show model.safetensors layers.0.attn.q
      ckptool show run/ 'embed[:1000]' -o embed.png
    """
    from ckptool.render.show import measure_terminal, print_picture

    with _open_run("show", {"threads": threads}) as (run, progress_bar):
        if output is not None:
            ckptool.show(ckpt, selector, output, force=force, index=index, run=run, **model_options)
        else:
            canvas = measure_terminal()
            # The histogram is drawn under the heat map, with a bin for each of its columns.
            cells = canvas.max_cells
            picture = ckptool.show(
                ckpt, selector, index=index, max_cells=cells, bins=cells[1], run=run, **model_options
            )
            progress_bar.close()
            print_picture(picture, canvas)
    return 0


def browse(
    *,
    ckpt: options.Ckpt,
    other: Annotated[
        str | None, typer.Argument(metavar="[B]", help="A second checkpoint, to see what changed from the first.")
    ] = None,
    model_options: options.ModelKeywords,
    threads: options.Threads = None,
) -> int:
    """Explore a checkpoint, or the changes between two, on the full screen.

    \b
    Example:
      ckptool browse model/
      ckptool browse run/checkpoint-500 run/checkpoint-1000
    """
    has_terminal = all(terminal.is_terminal(stream) for stream in (terminal.STDIN, terminal.STDOUT, terminal.STDERR))
    if not has_terminal or os.environ.get("TERM") == "dumb":
        raise UsageError("browse needs a terminal", hint="In a pipe or a script, use `ckptool ls`.")

    from ckptool.browse.app import BrowseApp
    from ckptool.browse.open_checkpoints import open_checkpoints

    paths = [ckpt] if other is None else [ckpt, other]
    app = BrowseApp(open_checkpoints(paths, threads=threads, **model_options))
    app.run()
    with suppress(OSError):  # After SIGHUP the terminal is gone.
        terminal.write_lines(app.copied_commands)
    return app.exit_code


def export(
    *,
    ckpt: options.Ckpt,
    out: Annotated[
        str,
        typer.Argument(
            metavar="OUT",
            help="The .safetensors or .npz file to write or, if it is one or ends in /, the Hugging Face folder.",
        ),
    ],
    model_only: Annotated[
        bool,
        typer.Option(
            "--model",
            help="Take the model out of a training checkpoint: its weights and buffers, without a wrapper's prefix. "
            "--select and --rename then see the model's own names. Without those two, a folder implies it.",
        ),
    ] = False,
    selection: options.Selection,
    rename: options.Rename = None,
    transpose: Annotated[
        list[str] | None,
        typer.Option(
            "--transpose",
            metavar="GLOB",
            help="Swap the last two axes of these tensors, by their names after --rename. May repeat.",
        ),
    ] = None,
    average: Annotated[
        str | None,
        typer.Option(
            "--average",
            metavar="N|all",
            help="Write the mean of the last N checkpoints of a run or pattern, or of all.",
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
    model_options: options.ModelKeywords,
    form: options.OutputWithoutCsv,
    run_options: options.LocalRunKeywords,
) -> int:
    """Write tensors as a safetensors file, a Hugging Face folder or an npz file.

    A folder also gets the config and the tokenizer that lie beside the checkpoint, and is written only if its tensors
    fit that config. A single file takes any subset.

    \b
    Example:
      ckptool export run/ out/ --dtype bfloat16
      ckptool export base/ merged/ --adapter lora/
      ckptool export run/ mean/ --average 5
      ckptool export last.ckpt weights.npz --model
    """
    from ckptool.render.export import print_rows
    from ckptool.render.messages import print_verdict

    with _open_run("export", run_options) as (run, progress_bar):
        rows = ckptool.export(
            ckpt,
            out,
            rename=rename or (),
            dtype=dtype,
            max_shard_size=max_shard_size,
            force=force,
            dry_run=dry_run,
            model=model_only,
            transpose=transpose or (),
            metadata=_parse_metadata(metadata or []),
            no_metadata=no_metadata,
            average=average,
            run=run,
            **selection,
            **model_options,
        )
        progress_bar.close()
        if form == "json" or dry_run:
            print_rows(rows, form)
    print_verdict(rows.outcome, after_table=False)
    return rows.exit_code


def _parse_metadata(settings: list[str]) -> dict[str, str]:
    """Return the value for each key in settings such as `author=me`. The first `=` ends the key."""
    metadata = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not key or not equals:
            raise typer.BadParameter(f"{setting!r} is not of the form KEY=VALUE", param_hint="--metadata")
        metadata[key] = value
    return metadata


@contextmanager
def _open_run(
    title: str, run_options: options.Keywords, *, show_progress: bool = True
) -> Iterator[tuple["Run", "ProgressBar"]]:
    """Give a `Run` and its progress bar, which is labelled `title`, to a `with` block.

    The saved state is removed when the block ends without an error. So close the bar and print the report inside the
    block: if printing fails, the next run still has the results.
    """
    from ckptool.pipeline.engine import Run
    from ckptool.render.progress import ProgressBar

    progress_bar = ProgressBar(title)
    is_bar_visible = show_progress and terminal.is_terminal(terminal.STDERR)
    run = Run(progress=progress_bar.update if is_bar_visible else None, **run_options)
    try:
        with run:
            yield run, progress_bar
            signals.ignore_stop_signals()
    finally:
        progress_bar.close()


COMMANDS = (ls, info, read, scan, trend, verify, diff, show, browse, export)
