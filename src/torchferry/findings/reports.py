"""Findings as the summary of a run, and as the JSON report."""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torchferry.findings.records import Finding, merged_by_line, short_path

REPORT_VERSION = 1

_ROUTINE_MOVES = ("cuda-device", "device-index")
_MOST_OTHERS, _MOST_PLACES = 10, 3


def plain(text: str) -> str:
    """Return text on one line with control characters escaped, so that it cannot act on a terminal or a CI log."""
    return visible(" ".join(text.split()))


def width_of(text: str) -> int:
    """Return the cells that text takes in a terminal: two for a Chinese character, and none for a combining accent."""
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text if not unicodedata.combining(char))


def visible(text: str) -> str:
    """Escape control characters as `plain` does, but leave spaces as they are."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text.replace("##[", "## ["))


def as_summary(findings: Sequence[Finding]) -> str:
    """Return a line a finding: first those that changed results or speed, then the rest, then one for routine moves."""
    findings = merged_by_line(replace(finding, library="") for finding in findings)
    moves = [finding for finding in findings if finding.rule in _ROUTINE_MOVES]
    moves = moves if len(moves) > 1 else []
    results = [finding for finding in findings if finding.concerns_results]
    speed = [finding for finding in findings if finding.kind in ("fallback", "refused") and not finding.changes_results]
    listed = {id(finding) for finding in (*moves, *results, *speed)}
    others = sorted((f for f in findings if id(f) not in listed), key=lambda finding: finding.kind == "redirect")
    shown = [*results, *speed, *others[:_MOST_OTHERS]]
    width = max((len(finding.place) for finding in shown), default=0)
    lines = [f"{plain(f.place):<{width}}  {plain(f.operator)}: {plain(f.action)} ({f.count}x)" for f in shown]
    if len(others) > _MOST_OTHERS:
        lines.append(f"and {len(others) - _MOST_OTHERS} more; --report FILE.json lists them all")
    if moves:
        lines.append(_as_one_line(moves))
    return "\n".join(f"  {line}" for line in lines)


def _as_one_line(moves: list[Finding]) -> str:
    places = list(dict.fromkeys(finding.place for finding in moves))
    more = f" and {len(places) - _MOST_PLACES} more lines" * (len(places) > _MOST_PLACES)
    device = moves[0].action.rpartition(" ")[2]
    return plain(f"put on {device} at {', '.join(places[:_MOST_PLACES])}{more} ({sum(f.count for f in moves)}x)")


def as_json(findings: Sequence[Finding], **about: Any) -> str:
    rows = [
        {**f.fields(), "file": short_path(f.file), "callers": list(map(short_path, f.callers)), "source": f.source}
        for f in findings
    ]
    return json.dumps({"version": REPORT_VERSION, **about, "findings": rows}, indent=2)
