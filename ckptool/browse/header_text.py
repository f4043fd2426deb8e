"""Write the lines above the tree, which name the checkpoints and say what `info` leads with."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckptool.browse.lines import fit, keep_end, pack
from ckptool.browse.open_checkpoints import OpenCheckpoints, Side
from ckptool.figures import format_short_count
from ckptool.render.messages import format_message
from ckptool.render.terminal import force_style
from ckptool.render.wrapping import measure_text
from ckptool.text import escape

if TYPE_CHECKING:
    from ckptool.jobs.info import Info

_SEPARATOR = " · "


def list_header_lines(checkpoints: OpenCheckpoints, infos: list[Info], width: int) -> list[str]:
    """Return the lines, of which the screen shows three. `infos` is empty until each side's has been read."""
    facts_of_sides = [_list_facts(info) for info in infos] or [[] for _ in checkpoints.sides]
    warnings = [format_message(message.text) for message in checkpoints.messages if message.is_warning]
    alarm = [force_style(fit(f"warning (press i): {warnings[0]}", width), "error")] if warnings else []
    if checkpoints.is_comparison:
        lines = []
        for side, facts in zip(checkpoints.sides, facts_of_sides, strict=True):
            title = f"{side.label} {keep_end(_name_side(side), width // 2)}  "
            lines.append(force_style(title, "bold") + fit(_SEPARATOR.join(facts), width - measure_text(title)))
        return lines + alarm
    title = force_style(keep_end(_name_side(checkpoints.sides[0]), width), "bold")
    return [title, *pack(facts_of_sides[0], width, _SEPARATOR)[: 2 - len(alarm)], *alarm]


def _name_side(side: Side) -> str:
    name = side.source.name
    if side.checkpoint.open_catalog.quantization:
        name += ", dequantized"
    if side.source.adapter:
        name += ", with an adapter"
    return format_message(name)


def _list_facts(info: Info) -> list[str]:
    from ckptool.render.info.summary import list_facts

    facts = []
    adapter = []  # This is long, and so comes after the others.
    for fact in list_facts(info):
        if fact.label == "parameters" and info.parameters is not None:
            facts.append(f"{format_short_count(info.parameters)} parameters")
        elif fact.label == "adapter":
            adapter.append(f"adapter {escape(fact.text)}")
        elif fact.label in ("model", "size", "training"):
            facts.append(escape(fact.text))
    return [*facts, info.format, *adapter]
