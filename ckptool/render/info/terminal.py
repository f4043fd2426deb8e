"""Write the description of a checkpoint for a terminal: the summary first, and then the details."""

from collections.abc import Iterator

from ckptool.figures import format_count
from ckptool.jobs.info import Info, Totals
from ckptool.render.columns import Column, Row
from ckptool.render.info.metadata import abridge_metadata_value, count_unshown_keys, select_metadata
from ckptool.render.info.summary import describe_globals, describe_optimizer_state, format_totals, list_facts
from ckptool.render.tables import iter_table_lines
from ckptool.render.terminal import Style, apply_style
from ckptool.render.wrapping import get_screen_width, wrap_name, wrap_text
from ckptool.tables.pickle_globals import PickleReport
from ckptool.text import escape

_LABEL_WIDTH = 12
_MAX_FILE_LINES = 8
_MAX_METADATA_LINES = 60
_MIN_VALUE_WIDTH = 20
_TOTAL_COLUMNS = [Column(title, align_right=True) for title in ("tensors", "elements", "size")]


def iter_terminal_lines(info: Info) -> Iterator[str]:
    """Yield the lines, fitted to the terminal's width."""
    for fact in list_facts(info):
        yield from _iter_labelled_lines(fact.label, fact.text, "error" if fact.is_alarming else None)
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
        yield from wrap_text(describe_optimizer_state(info.optimizer, info))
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
