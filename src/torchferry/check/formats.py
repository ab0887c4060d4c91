"""The findings of `check` as text for a terminal, and as annotations for GitHub."""

from __future__ import annotations

import os
from collections.abc import Sequence

from torchferry.findings.records import Finding, short_path
from torchferry.findings.reports import plain


def as_text(findings: Sequence[Finding]) -> str:
    blocks = []
    for finding in findings:
        rows = {
            "code": finding.source,
            "in library": finding.library,
            "on a Mac": finding.problem,
            "cure": finding.advice,
            "rule": finding.rule,
        }
        head = plain(f"{finding.place}: {finding.kind}: {finding.operator} ({finding.count}x)")
        blocks.append("\n".join([head, *(f"    {label}: {plain(text)}" for label, text in rows.items() if text)]))
    return "\n\n".join(blocks)


def as_github(findings: Sequence[Finding]) -> str:
    """GitHub Actions workflow commands, escaped as its runner unescapes them."""

    def data(text: str) -> str:
        return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")

    def option(text: str) -> str:
        return data(text).replace(":", "%3A").replace(",", "%2C")

    workspace = os.environ.get("GITHUB_WORKSPACE", "").rstrip(os.sep)
    lines = []
    for finding in findings:
        file = short_path(finding.file.removeprefix(workspace + os.sep) if workspace else finding.file)
        title = f"torchferry {finding.kind}: {finding.operator}"
        parts = [finding.problem, finding.library and f"In library: {finding.library}", finding.advice]
        body = data("\n".join(filter(None, parts)))
        lines.append(f"::error file={option(file)},line={finding.line},title={option(title)}::{body}")
    return "\n".join(lines)
