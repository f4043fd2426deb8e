"""Prints the output of `ckptool info`.

A terminal, a notebook and `browse` lead with the same summary (`list_facts`). A person is shown a choice of the
metadata, while JSON and a pipe have all of it. A pipe gets a line for each fact, with its key first.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from ckptool.errors import CorruptError, MissingError
from ckptool.jobs.info import Adapter, Info, InfoRow, Model, OptimizerState, Totals, Training
from ckptool.jobs.report import Report
from ckptool.patterns import compile_lazily
from ckptool.render.columns import Column, Row, format_names, format_numbers, reword_errors, write_rows
from ckptool.render.messages import drop_printed, print_errors, print_verdict
from ckptool.render.tables import iter_table_lines
from ckptool.render.terminal import Form, Style, apply_style, write_bytes, write_lines
from ckptool.render.wrapping import get_screen_width, wrap_name, wrap_text
from ckptool.tables.pickle_globals import PickleReport
from ckptool.text import (
    escape,
    format_count,
    format_number,
    format_percent,
    format_pipe_line,
    format_short_count,
    format_size,
    to_json,
    to_json_types,
)

_HYPERPARAMETER_KEY = compile_lazily(
    r"(hyper_parameters|datamodule_hyper_parameters|hparams|args|model_args|config|cfg)\."
)
"""What the user chose for a run lies under these keys."""
_LIGHTNING_BOOKKEEPING = ("loops.", "callbacks.")
_OPTIMIZER_GROUP = compile_lazily(r"(^|\.)param_groups\.\d+\.")
_SCHEDULER_INTERNAL = compile_lazily(r"schedulers?(\.\d+)?\._")

_MAX_SETTINGS_CHARACTERS = 120
_MAX_TARGETS = 8
_ADAPTER_KINDS = {"lora": "LoRA", "dora": "DoRA", "loha": "LoHa", "lokr": "LoKr", "diff": "whole differences"}

_LABEL_WIDTH = 12
_MAX_FILE_LINES = 8
_MAX_METADATA_LINES = 60
_MIN_VALUE_WIDTH = 20
_TOTAL_COLUMNS = [Column(title, align_right=True) for title in ("tensors", "elements", "size")]
_OVERVIEW_COLUMNS = [
    Column("checkpoint", "path", pipe=format_names),
    Column("step", pipe=format_numbers, align_right=True),
    Column("size", "total_nbytes", pipe=format_numbers, align_right=True),
    Column("optimizer", "optimizer_share", pipe=format_numbers, align_right=True),
]


class Fact(NamedTuple):
    """A line of the summary, in text that is not escaped yet."""

    label: str
    text: str
    is_alarming: bool = False


def print_report(info: Info | Report[InfoRow], form: Form) -> None:
    """Print the description of a checkpoint as one JSON object, for a terminal or for a pipe, and then its damage."""
    if isinstance(info, Report):
        _print_overview(info, form)
        return
    if form == "json":
        write_bytes(to_json(info) + b"\n")
    elif form == "table":
        write_lines(iter_terminal_lines(replace(info, notes=drop_printed(info.notes))))
    else:
        write_lines(_iter_pipe_lines(info))
    print_errors(info.errors)


def _print_overview(rows: Report[InfoRow], form: Form) -> None:
    """Print a line or a JSON object for each of several checkpoints, and then their damage and the verdict."""
    if form == "json":
        reword_errors(rows)
        for row in rows:
            write_bytes(to_json(row) + b"\n")
    elif form == "table":
        write_lines(iter_table_lines(_OVERVIEW_COLUMNS, [_make_overview_row(row) for row in rows]))
    else:
        write_rows(rows, InfoRow, _OVERVIEW_COLUMNS, form)
    print_errors(error for row in rows for error in row.errors)
    print_verdict(rows.outcome, after_table=form == "table")


def _make_overview_row(row: InfoRow) -> Row:
    step = "-" if row.step is None else f"{row.step:,}"
    size = "-" if row.total_nbytes is None else format_size(row.total_nbytes)
    share = format_percent(row.optimizer_nbytes, row.total_nbytes) if row.optimizer_nbytes and row.total_nbytes else "-"
    remark = "misfit" if row.misfits else ""
    if row.errors:
        remark = "damaged" if isinstance(row.errors[0], CorruptError | MissingError) else "not read"
    return Row([escape(row.path), step, size, share], style="error" if remark else None, remark=remark)


def list_facts(info: Info) -> list[Fact]:
    """Return the lines of the summary. What is not known gets no line."""
    facts = []
    if info.model:
        facts.append(Fact("model", _describe_model(info.model)))
        facts.append(Fact("family", info.model.family or ""))
        if adapter := info.model.adapter:
            facts.append(Fact("adapter", _describe_adapter(adapter)))
            facts.append(Fact("trigger", _describe_trigger(adapter)))
    if info.parameters is not None:
        rounded = f" ({format_short_count(info.parameters)})" if info.parameters >= 1_000_000 else ""
        facts.append(Fact("parameters", f"{info.parameters:,}{rounded}"))
    facts.append(Fact("size", _describe_size(info)))
    if info.training:
        facts.append(Fact("training", _describe_training(info.training)))
    facts.append(Fact("settings", _describe_hyperparameters(info)))
    if info.pickle:
        facts.append(Fact("pickle", _describe_pickle(info.pickle), is_alarming=bool(info.pickle.dangerous)))
    facts += [Fact("misfit", str(misfit), is_alarming=True) for misfit in info.misfits]
    facts += [Fact("note", note) for note in info.notes]
    return [fact for fact in facts if fact.text]


def _describe_optimizer_state(optimizer: OptimizerState, info: Info) -> str:
    """Return a sentence on the size of the optimizer state. It leads up to any command that drops it."""
    size = format_size(optimizer.nbytes)
    share = format_percent(optimizer.nbytes, info.nbytes)
    sentence = f"Optimizer state is {size} ({share}) in {format_count(optimizer.tensors, 'tensor')}."
    if optimizer.command:
        return f"{sentence} To export the model alone:"
    return sentence if "weight" in (info.roles or {}) else f"{sentence} This checkpoint holds no model weights."


def describe_globals(pickle: PickleReport) -> str:
    """Return how many globals a pickle names, and whether torch would load it by default."""
    verdict = "accept" if pickle.weights_only else "refuse"
    return f"It names {format_count(len(pickle.globals), 'global')}. torch.load(weights_only=True) would {verdict} it."


def format_totals(label: str, totals: Totals | Info) -> list[str]:
    """Return the cells of one row of a table of totals."""
    return [label, f"{totals.tensors:,}", f"{totals.elements:,}", format_size(totals.nbytes)]


def _describe_model(model: Model) -> str:
    parts = [model.architecture] if model.architecture else []
    if model.layers is not None:
        parts.append(format_count(model.layers, "layer"))
    if model.quantization:
        parts.append(f"{model.quantization} quantization")
    return ", ".join(parts)


def _describe_adapter(adapter: Adapter) -> str:
    kind = _ADAPTER_KINDS.get(adapter.kind or "", adapter.kind or "")
    title = f"{kind} for {adapter.base}".lstrip() if adapter.base else kind
    parts = [title] if title else []
    if adapter.rank_range:
        parts.append("rank {} to {}".format(*adapter.rank_range))
    elif adapter.rank is not None:
        parts.append(f"rank {adapter.rank}")
    if adapter.alpha_range:
        parts.append("alpha {} to {}".format(*map(format_number, adapter.alpha_range)))
    elif adapter.alpha is not None:
        parts.append(f"alpha {format_number(adapter.alpha)}")
    if adapter.targets:
        parts.append(f"on {_describe_targets(adapter.targets)}")
    return ", ".join(parts)


def _describe_trigger(adapter: Adapter) -> str:
    if adapter.common_tags and not adapter.trigger_words:
        return f"not recorded; common tags in training: {', '.join(adapter.common_tags)}"
    return ", ".join(adapter.trigger_words or ())


def _describe_targets(targets: list[str]) -> str:
    """Return the targets, or their kinds where they are many. PEFT lists each layer's own after `all-linear`."""
    if len(targets) <= _MAX_TARGETS:
        return ", ".join(sorted(targets))
    kinds = sorted({target.rpartition(".")[2] for target in targets})
    if len(kinds) > _MAX_TARGETS:
        kinds = [*kinds[:_MAX_TARGETS], "…"]
    return f"{len(targets):,} targets: {', '.join(kinds)}"


def _describe_hyperparameters(info: Info) -> str:
    """Return as many of the run's hyperparameters as fit in two lines or so."""
    settings = _select_hyperparameters(info)
    parts: list[str] = []
    for key, value in settings.items():
        part = f"{key}={format_number(value) if isinstance(value, float) else value}"
        if len(", ".join([*parts, part])) <= _MAX_SETTINGS_CHARACTERS:
            parts.append(part)
    if parts and len(parts) < len(settings):
        parts.append(f"and {len(settings) - len(parts):,} more")
    return ", ".join(parts)


def _describe_size(info: Info) -> str:
    text = f"{format_size(info.nbytes)} in {format_count(info.tensors, 'tensor')}"
    if info.dtypes:
        main_dtype, totals = next(iter(info.dtypes.items()))
        if len(info.dtypes) == 1:
            text += f", all {main_dtype}"
        elif totals.nbytes > info.nbytes / 2:
            text += f", most of it {main_dtype}"
    return text


def _describe_training(training: Training) -> str:
    parts = [] if training.step is None else [f"step {training.step:,}"]
    for label, value in (("epoch", training.epoch), ("loss", training.loss), ("learning rate", training.learning_rate)):
        if value is not None:
            parts.append(f"{label} {format_number(value)}")
    return ", ".join(parts)


def _describe_pickle(pickle: PickleReport) -> str:
    if pickle.dangerous:
        return f"DANGEROUS to load: it names {', '.join(pickle.dangerous)}"
    doubt = "" if pickle.weights_only else ", but torch.load would refuse it by default"
    return f"names nothing that is known to be dangerous{doubt}"


def iter_terminal_lines(info: Info) -> Iterator[str]:
    """Yield the lines, fitted to the terminal's width."""
    for fact in list_facts(info):
        yield from _iter_labelled_lines(fact.label, fact.text, "error" if fact.is_alarming else None)
    for command in dict.fromkeys(misfit.command for misfit in info.misfits if misfit.command):
        yield from ("", "To write a copy that fits:", apply_style(f"  {command}", "accent"))
    yield ""
    yield from _iter_labelled_lines("format", info.format)
    yield from _iter_labelled_lines("path", info.path)
    if info.files != [info.path]:
        yield from _iter_file_lines(info.files)
    yield ""
    yield from _iter_total_lines("dtype", info.dtypes, info)
    if info.roles and list(info.roles) != ["weight"]:
        yield ""
        yield from _iter_total_lines("role", info.roles)
    if info.optimizer:
        yield ""
        yield from wrap_text(_describe_optimizer_state(info.optimizer, info))
        if info.optimizer.command:
            yield apply_style(f"  {info.optimizer.command}", "accent")
    if info.pickle:
        yield ""
        yield from _iter_pickle_lines(info.pickle)
    yield from _iter_metadata_lines(info)


def _iter_labelled_lines(label: str, text: str, style: Style | None = None) -> Iterator[str]:
    return _iter_beside_label(label, wrap_text(escape(text), _measure_value_width(), hanging_indent=""), style)


def _measure_value_width() -> int:
    return max(get_screen_width() - _LABEL_WIDTH, _MIN_VALUE_WIDTH)


def _iter_beside_label(label: str, lines: list[str], style: Style | None = None) -> Iterator[str]:
    for position, line in enumerate(lines):
        margin = apply_style(label.ljust(_LABEL_WIDTH), "bold") if position == 0 else " " * _LABEL_WIDTH
        yield margin + apply_style(line, style)


def _iter_file_lines(files: list[str]) -> Iterator[str]:
    """Yield a line for each of the first few files, and then one that counts the rest."""
    if len(files) > _MAX_FILE_LINES:
        named_files = files[: _MAX_FILE_LINES - 1]
        files = [*named_files, f"and {len(files) - len(named_files)} more"]
    lines = []
    for file in files:
        # The rest of a long name is set further in, so that it does not look like another file.
        lines += wrap_text(escape(file), _measure_value_width(), hanging_indent="  ")
    return _iter_beside_label("files", lines)


def _iter_total_lines(title: str, groups: dict[str, Totals], whole: Info | None = None) -> Iterator[str]:
    rows = [Row(format_totals(escape(label), totals)) for label, totals in groups.items()]
    if whole:
        rows.append(Row(format_totals("total", whole), style="bold"))
    return iter_table_lines([Column(title), *_TOTAL_COLUMNS], rows)


def _iter_pickle_lines(pickle: PickleReport) -> Iterator[str]:
    """Yield whether torch would load the pickle by default, and then every global, with the dangerous ones first."""
    yield from _iter_labelled_lines("pickle", describe_globals(pickle))
    for name in pickle.dangerous:
        yield apply_style(f"  {escape(name)}  (dangerous)", "bold")
    for name in sorted(set(pickle.globals) - set(pickle.dangerous)):
        yield f"  {escape(name)}"


def _iter_metadata_lines(info: Info) -> Iterator[str]:
    """Yield a line for each of the first keys, cut to the terminal's width, and say so if anything is left out."""
    shown = select_metadata(info, _MAX_METADATA_LINES)
    if not shown and not count_unshown_keys(info, shown):
        return
    yield ""
    yield apply_style("metadata", "bold")
    # Two spaces come before the key, and two after it.
    room = get_screen_width() - 4
    keys = [escape(str(key)) for key in shown]
    key_width = max((len(key) for key in keys if len(key) <= room - _MIN_VALUE_WIDTH), default=0)
    is_cut = False
    for key, value in zip(keys, shown.values(), strict=True):
        text = abridge_metadata_value(value, max(_MIN_VALUE_WIDTH, room - key_width))
        is_cut = is_cut or text.endswith("…")
        if len(key) > key_width:  # A key is never cut, so a long one takes a line of its own.
            yield from wrap_name(key, get_screen_width(), indent="  ")
            key = ""
        yield f"  {key:{key_width}}  {text}".rstrip()
    if unshown_count := count_unshown_keys(info, shown):
        more = format_count(unshown_count, "more key")
        yield apply_style(f"  Abridged: --json or a pipe gives all of it, with {more}.", "dim")
    elif is_cut:
        yield apply_style("  Abridged: --json or a pipe gives all of it.", "dim")


def _iter_pipe_lines(info: Info) -> Iterator[str]:
    """Yield the lines. Programs rely on their order, so a new kind of line goes at the end."""
    yield format_pipe_line(["format", info.format])
    yield format_pipe_line(["path", info.path])
    for file in info.files:
        yield format_pipe_line(["file", file])
    yield format_pipe_line(["tensors", info.tensors])
    yield format_pipe_line(["elements", info.elements])
    yield format_pipe_line(["nbytes", info.nbytes])
    for dtype, totals in info.dtypes.items():
        yield format_pipe_line(["dtype", dtype, totals.tensors, totals.elements, totals.nbytes])
    if optimizer := info.optimizer:
        yield format_pipe_line(
            ["optimizer", optimizer.tensors, optimizer.elements, optimizer.nbytes, optimizer.command]
        )
    for key, value in info.metadata.items():
        yield f"metadata\t{escape(str(key))}\t{format_metadata_value(value)}"
    for role, totals in (info.roles or {}).items():
        yield format_pipe_line(["role", role, totals.tensors, totals.elements, totals.nbytes])
    for key, value in _collect_facts(info).items():
        if value is not None:
            yield format_pipe_line([key, value])
    if info.model and info.model.adapter:
        adapter = info.model.adapter
        targets = ",".join(adapter.targets) if adapter.targets else None
        yield format_pipe_line(["adapter", adapter.base, adapter.rank, adapter.alpha, targets])
    if info.pickle:
        for name in info.pickle.dangerous:
            yield format_pipe_line(["dangerous", name])
    for misfit in info.misfits:
        yield format_pipe_line(["misfit", misfit.kind, misfit.name, misfit.cause, misfit.hint, misfit.command])
    if info.model and info.model.family:
        yield format_pipe_line(["family", info.model.family])
    if info.model and info.model.adapter:
        if info.model.adapter.kind:
            yield format_pipe_line(["adapter_kind", info.model.adapter.kind])
        for word in info.model.adapter.trigger_words or ():
            yield format_pipe_line(["trigger", word])


def _collect_facts(info: Info) -> dict[str, object]:
    facts: dict[str, object] = {"parameters": info.parameters}
    if model := info.model:
        facts |= {"architecture": model.architecture, "layers": model.layers, "quantization": model.quantization}
    if info.training:
        facts |= asdict(info.training)
    return facts


def _select_hyperparameters(info: Info) -> dict[str, Any]:
    """Return the hyperparameters that are set to single values, without the key that they all lie under."""
    settings = {}
    for key, value in info.metadata.items():
        if (section := _HYPERPARAMETER_KEY.match(str(key))) and isinstance(value, int | float | str):
            settings[key[section.end() :]] = value
    return settings


def select_metadata(info: Info, max_keys: int) -> dict[str, Any]:
    """Return the first keys, with a run's settings before the rest, and without the trainer's bookkeeping."""
    metadata = info.metadata
    settings = [key for key in metadata if _HYPERPARAMETER_KEY.match(str(key))]
    # The other keys are judged only until there are enough, since a log may have millions.
    others = (key for key in metadata if not _HYPERPARAMETER_KEY.match(str(key)))
    keys = (key for key in chain(settings, others) if not _is_bookkeeping(info, key))
    return {key: metadata[key] for key in islice(keys, max_keys)}


def _is_bookkeeping(info: Info, key: str) -> bool:
    """Return whether a key of the metadata would tell a person nothing."""
    if "pytorch-lightning_version" in info.metadata and key.startswith(_LIGHTNING_BOOKKEEPING):
        return True
    if info.pickle and key == "pickle_classes":  # The report on the pickle has the same names.
        return True
    return _is_optimizer_detail(str(key), info.metadata[key])


def _is_optimizer_detail(key: str, value: Any) -> bool:
    """Return whether a key is an optimizer's switch that is off, its list of indices, or a scheduler's own variable."""
    if _OPTIMIZER_GROUP.search(key):
        return value is None or value is False or key.endswith(".params")
    return _SCHEDULER_INTERNAL.search(key) is not None


def count_unshown_keys(info: Info, shown: dict[str, Any]) -> int:
    """Return how many keys `select_metadata` has left out, other than those that are shown in another way."""
    has_pickle_classes = info.pickle is not None and "pickle_classes" in info.metadata
    return len(info.metadata) - len(shown) - int(has_pickle_classes)


def format_metadata_value(value: Any) -> str:
    """Return a string escaped and without quotes, and any other value as JSON."""
    if type(value) is int or (type(value) is float and math.isfinite(value)):  # A log has millions of these.
        return msgspec.json.encode(value).decode()
    converted = to_json_types(value)
    return escape(converted) if isinstance(converted, str) else to_json(value).decode()


def abridge_metadata_value(value: Any, width: int) -> str:
    """Return a value in at most `width` characters. One that is cut short ends in an ellipsis."""
    if isinstance(value, list) and len(value) > width:
        # A tokenizer's vocabulary is long, so no more items are formatted than could fit.
        text = f"{len(value):,} items: {format_metadata_value(value[:width])}"
    else:
        text = format_metadata_value(value)
    return text if len(text) <= width else text[: width - 1] + "…"
