"""Draws docs/browse.svg from a fixture: `python -m tests.browse.picture`.

Textual's own screenshots fetch a font, and their blocks leave gaps in any other. Here blocks are rectangles.
"""

import asyncio
import os
from collections import defaultdict
from html import escape
from itertools import groupby

from rich.terminal_theme import MONOKAI

from tests.support.browsing import browsing
from tests.support.cases import FIXTURES

COLUMNS, LINES = 96, 24
CELL_WIDTH, CELL_HEIGHT = 8, 16
BACKGROUND, FOREGROUND = "#1b1d23", "#e3e3e3"
EIGHTHS_OF_BAR = {bar: eighths for eighths, bar in enumerate("▁▂▃▄▅▆▇█", 1)}


def to_hex(colour, default):
    return default if colour is None or colour.is_default else colour.get_truecolor(MONOKAI).hex


def draw_svg(strips):
    """Return the screen as an image, which needs only some monospaced font."""
    rectangles_of_colour = defaultdict(str)
    texts = []

    def fill(colour, x, y, width, height):
        rectangles_of_colour[colour] += f"M{x} {y}h{width}v{height}h-{width}z"

    for line, strip in enumerate(strips):
        x, y = 0, line * CELL_HEIGHT
        for text, style, _ in strip.simplify():
            foreground, background = to_hex(style.color, FOREGROUND), to_hex(style.bgcolor, BACKGROUND)
            if style.reverse:
                foreground, background = background, foreground
            for kind, run in groupby(text, lambda each: each if each in " ▀" or each in EIGHTHS_OF_BAR else "word"):
                word = "".join(run)
                width = len(word) * CELL_WIDTH
                if kind == "▀":
                    fill(foreground, x, y, width, CELL_HEIGHT // 2)
                    fill(background, x, y + CELL_HEIGHT // 2, width, CELL_HEIGHT // 2)
                elif kind in EIGHTHS_OF_BAR:
                    height = CELL_HEIGHT * EIGHTHS_OF_BAR[kind] // 8
                    fill(background, x, y, width, CELL_HEIGHT - height)
                    fill(foreground, x, y + CELL_HEIGHT - height, width, height)
                elif background != BACKGROUND:
                    fill(background, x, y, width, CELL_HEIGHT)
                if kind == "word":
                    looks = "" if foreground == FOREGROUND else f' fill="{foreground}"'
                    looks += ' font-weight="bold"' if style.bold else ' opacity=".6"' if style.dim else ""
                    texts.append(f'<text x="{x}" y="{y + 12}" textLength="{width}"{looks}>{escape(word)}</text>')
                x += width

    width, height = strips[0].cell_length * CELL_WIDTH + 16, len(strips) * CELL_HEIGHT + 16
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="-8 -8 {width} {height}">',
        f'<rect x="-8" y="-8" width="{width}" height="{height}" rx="6" fill="{BACKGROUND}"/>',
        *[f'<path fill="{colour}" d="{outline}"/>' for colour, outline in rectangles_of_colour.items()],
        f'<g font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="13" fill="{FOREGROUND}">',
        *texts,
        "</g></svg>\n",
    ]
    return "\n".join(parts)


async def main():
    os.environ.pop("NO_COLOR", None)
    os.chdir(FIXTURES / "adapters/bases")
    async with browsing("llama", size=(COLUMNS, LINES)) as user:
        await user.select("1.mlp.up_proj")
        await user.press("escape", "s")
        await user.see(r"Histogram[\s\S]*no NaN")
        (FIXTURES.parent / "docs/browse.svg").write_text(draw_svg(user.strips), encoding="utf-8")


if __name__ == "__main__":
    asyncio.run(main())
