"""Findings as text for a terminal: the worst first, the call underlined, and each cure said once."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from torchferry.check.cuda_lines import Line
from torchferry.findings.records import Finding, merged_by_line, short_path
from torchferry.findings.reports import plain, visible, width_of
from torchferry.findings.rules import CATALOGUE

_BOLD, _RED, _YELLOW, _BLUE = "1", "1;31", "1;33", "1;34"
_MOST_NAMED = 3
_WIDEST_LINE = 200
_MOST_LINES = 5


def severity(finding: Finding) -> int:
    """Rank a finding: 0 hides the rest of the run, 1 is silently wrong, 2 raises an error, 3 only loses speed."""
    if finding.kind == "crash":
        return 0
    if finding.kind in ("hazard", "overflow") and "Error: " not in finding.problem:
        return 1
    return 3 if finding.rule == "idle-gpu" or finding.problem.startswith("UserWarning") else 2


def as_message(finding: Finding) -> str:
    """Return a finding's text for formats that show it beside its line."""
    cell = f"Cell {finding.cell}, line {finding.line}" * bool(finding.cell)
    context = (f"{label.capitalize()}: {value}" for label, value in _context(finding).items() if value)
    return "\n".join(filter(None, [cell, finding.problem, *context, finding.advice]))


def as_text(findings: Sequence[Finding], colour: bool = False, encoding: str = "utf-8", machine: str = "Mac") -> str:
    def paint(style: str, words: str) -> str:
        return f"\x1b[{style}m{words}\x1b[0m" if colour else words

    blocks, cured, alike = [], set(), collections.defaultdict(list)
    for finding in findings:
        alike[merged_by_line([finding])[0].identity].append(finding)
    for finding in sorted(merged_by_line(findings), key=severity):
        calls = alike[finding.identity]
        style, column = _YELLOW if severity(finding) == 3 else _RED, calls[0].column
        place = plain(finding.place) + f":{column}" * bool(column)
        head = f"{paint(_BOLD, place)}: {paint(style, finding.rule)}: {plain(finding.operator)} ({finding.count}x)"
        rows, last = [head], min(max(call.end_line or call.line for call in calls), finding.line + _MOST_LINES - 1)
        margin = " " * len(str(last))
        for number, line in enumerate(finding.lines[finding.line - 1 : last] if finding.line else [], finding.line):
            shown, marks = _underlined(line.rstrip(), number, calls, encoding)
            rows.append(paint(_BLUE, f"  {number:>{len(margin)}} |") + f" {shown}")
            rows += [paint(_BLUE, f"  {margin} |") + f" {paint(style, marks)}"] * bool(marks)
        is_said = (finding.rule, finding.advice) in cured
        is_the_devices = finding.kind != "crash" or finding.advice != getattr(CATALOGUE.get(finding.rule), "cure", "")
        notes = {
            f"on a {machine}" if is_the_devices else "error": finding.problem,
            **_context(finding),
            "cure": "" if is_said else finding.advice,
        }
        rows += [paint(_BLUE, f"  {margin} = {label}:") + f" {plain(note)}" for label, note in notes.items() if note]
        cured.add((finding.rule, finding.advice))
        blocks.append("\n".join(rows))
    return "\n\n".join(blocks)


def as_list(lines: Sequence[Line], most: int | None = None) -> str:
    """Return a row for each line that was only read in the source."""
    rows = [f"  {plain(each.place)}: {plain(each.source)[:_WIDEST_LINE]}" for each in lines[:most]]
    more = [f"  and {len(lines) - len(rows)} more, which `torchferry check FOLDER` lists"] * (len(lines) > len(rows))
    return "\n".join([*rows, *more])


def _context(finding: Finding) -> dict[str, str]:
    def some(names: list[str]) -> str:
        return ", ".join(names[:_MOST_NAMED]) + " and others" * (len(names) > _MOST_NAMED)

    callers = some(list(map(short_path, finding.callers)))
    return {"in library": finding.library, "called from": callers, "in tests": some(finding.tests)}


def _underlined(line: str, number: int, calls: list[Finding], encoding: str) -> tuple[str, str]:
    indent = len(line) - len(line.lstrip())
    spans = [
        range(call.column - 1 if number == call.line else indent, call.end_column - 1 if number == last else len(line))
        for call in calls
        if call.column and call.end_column and number <= (last := call.end_line or 0)
    ]
    start = max(0, min((span.start for span in spans), default=0) - _WIDEST_LINE // 2)
    shown = marks = "..." * bool(start)
    for position, char in enumerate(line[start : start + _WIDEST_LINE], start):
        piece = "    " if char == "\t" else visible(char).encode(encoding, "backslashreplace").decode(encoding)
        shown += piece
        marks += ("^" if any(position in span for span in spans) else " ") * width_of(piece)
    return visible(shown) + "..." * (len(line) > start + _WIDEST_LINE), marks.replace(".", " ").rstrip()
