"""Lays images out in a grid, with a label above each column and beside each row."""

import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

_GAP = 6
_MOST_LINES = 6


def labelled_grid(cells: Sequence[Image.Image], columns: Sequence[str], rows: Sequence[str]) -> Image.Image:
    """`cells` go row by row. Each lies in the corner of a space that the largest fits."""
    width, height = max(cell.width for cell in cells), max(cell.height for cell in cells)
    size = max(12, min(width, height) // 24)
    font = ImageFont.load_default(size)
    left = max(128, 10 * size) + _GAP if any(rows) else 0
    headings = [_wrapped(text, width, size) for text in columns]
    top = round(1.35 * size * max(text.count("\n") + 1 for text in headings)) + 2 * _GAP

    sheet = Image.new("RGB", (left + len(columns) * (width + _GAP), top + len(rows) * (height + _GAP)), "white")
    draw = ImageDraw.Draw(sheet)
    for column, text in enumerate(headings):
        draw.multiline_text((left + column * (width + _GAP) + 2, _GAP), text, "black", font)
    for row, text in enumerate(rows):
        if text:
            draw.multiline_text((_GAP, top + row * (height + _GAP)), _wrapped(text, left - _GAP, size), "black", font)
    for index, cell in enumerate(cells):
        row, column = divmod(index, len(columns))
        sheet.paste(cell, (left + column * (width + _GAP), top + row * (height + _GAP)))
    return sheet


def _wrapped(text: str, width: int, font_size: int) -> str:
    characters = max(6, int(width / (0.55 * font_size)))
    lines = [
        part
        for line in text.splitlines()
        for part in textwrap.wrap(line, characters, max_lines=_MOST_LINES, placeholder="...")
    ]
    return "\n".join(lines[:_MOST_LINES])
