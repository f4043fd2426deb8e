"""Write the description of a checkpoint for a notebook: the summary first, and the long details folded away."""

from ckptool.figures import format_count
from ckptool.jobs.info import Info, Totals
from ckptool.render.html import Cell, format_collapsed, format_paragraph, format_table, join_blocks
from ckptool.render.info.metadata import abridge_metadata_value, count_unshown_keys, select_metadata
from ckptool.render.info.summary import Fact, describe_globals, format_totals, list_facts

_MAX_METADATA_KEYS = 200
_MAX_VALUE_CHARACTERS = 120


def render_info(info: Info) -> str:
    """Return the description as HTML."""
    facts = [*list_facts(info), Fact("format", info.format), Fact("path", info.path)]
    blocks = [format_table([[Cell(fact.label), Cell(fact.text)] for fact in facts])]
    if info.roles:
        blocks += [_format_totals("role", info.roles), _format_totals("dtype", info.dtypes)]
    if info.pickle:
        names = format_table([[Cell(name)] for name in info.pickle.globals])
        blocks.append(format_collapsed(f"pickle: {describe_globals(info.pickle)}", names))
    if shown := select_metadata(info, _MAX_METADATA_KEYS):
        rows = []
        for key, value in shown.items():
            rows.append([Cell(str(key)), Cell(abridge_metadata_value(value, _MAX_VALUE_CHARACTERS))])
        content = format_table(rows)
        if unshown_count := count_unshown_keys(info, shown):
            content += format_paragraph(f".metadata has {format_count(unshown_count, 'more key')}.")
        blocks.append(format_collapsed("metadata", content))
    return join_blocks(blocks)


def _format_totals(title: str, groups: dict[str, Totals]) -> str:
    rows = [_align(format_totals(label, totals)) for label, totals in groups.items()]
    return format_table(rows, header=_align([title, "tensors", "elements", "size"]))


def _align(texts: list[str]) -> list[Cell]:
    """Return a label and the figures after it as cells."""
    return [Cell(text, align_right=position > 0) for position, text in enumerate(texts)]
