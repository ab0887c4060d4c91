"""Findings as the summary of a run, and as the JSON report."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torchferry.findings.records import Finding, merged, merged_by_line, short_path

REPORT_VERSION = 1


def plain(text: str) -> str:
    """One line with no control characters, so that a user's text cannot act on a terminal or a CI log."""
    text = " ".join(text.split()).replace("##[", "## [")
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def as_summary(findings: Sequence[Finding], most: int = 15) -> str:
    """A line a finding. Where there are too many, plain redirections are the first to go."""
    findings = merged_by_line(replace(finding, library="") for finding in findings)
    shown = merged(sorted(findings, key=lambda finding: finding.kind == "redirect")[:most])
    width = max(len(finding.place) for finding in shown)
    lines = [f"  {plain(f.place):<{width}}  {plain(f.operator)}: {plain(f.action)} ({f.count}x)" for f in shown]
    if len(findings) > most:
        lines.append(f"  and {len(findings) - most} more; --report FILE.json lists them all")
    return "\n".join(lines)


def as_json(findings: Sequence[Finding], **about: Any) -> str:
    rows = [{**finding.fields(), "file": short_path(finding.file), "source": finding.source} for finding in findings]
    return json.dumps({"version": REPORT_VERSION, **about, "findings": rows}, indent=2)
