"""Text that fits a terminal's width."""

from __future__ import annotations

import itertools
import textwrap

from torchferry.findings.reports import width_of

_GAP, _CUT = "  ", "..."
_NARROWEST_FIRST_COLUMN = 24


def wrapped(text: str, width: int, indent: str = "") -> list[str]:
    if width_of(indent + text) <= width:
        return [indent + text]
    letters = width if width_of(text) == len(text) else width // 2
    return textwrap.wrap(
        text, max(letters, 8), initial_indent=indent, subsequent_indent=indent + _GAP, break_on_hyphens=False
    )


def fitted(table: list[list[str]], width: int) -> list[str]:
    """Lay out a table within a width. A first cell may lose its middle, and a last cell may go below its row."""
    first, *others = (max(map(width_of, column)) for column in list(zip(*table, strict=True))[:-1])
    room = width - sum(others) - len(_GAP) * (len(others) + 1)
    first = min(first, max(room, _NARROWEST_FIRST_COLUMN))
    lines = []
    for name, *cells, note in table:
        padded = zip([_shortened(name, first), *cells], [first, *others], strict=True)
        row = "".join(_GAP + cell + " " * (cell_width - width_of(cell)) for cell, cell_width in padded)
        if first > room:  # not even that fits, so give up the columns
            lines += wrapped(_GAP.join([name, *cells, note]).rstrip(), width, _GAP)
        elif not note or width_of(row + _GAP + note) <= width:
            lines.append((row + _GAP + note).rstrip())
        else:
            lines += [row.rstrip(), *wrapped(note, width, _GAP * 2)]
    return lines


def _shortened(text: str, width: int) -> str:
    """Cut out the middle of a text to fit a width. Keys differ most towards their end, so more of that stays."""
    if width_of(text) <= width:
        return text
    head = _start_of(text, (width - len(_CUT)) // 3)
    return head + _CUT + _start_of(text[::-1], width - len(_CUT) - width_of(head))[::-1]


def _start_of(text: str, width: int) -> str:
    return text[: sum(end <= width for end in itertools.accumulate(map(width_of, text)))]
