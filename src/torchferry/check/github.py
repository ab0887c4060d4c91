"""Findings as GitHub Actions workflow commands, escaped as its runner unescapes them."""

from __future__ import annotations

import os
from collections.abc import Sequence

from torchferry.check import text
from torchferry.findings.records import Finding, short_path
from torchferry.findings.reports import visible


def as_annotations(findings: Sequence[Finding]) -> str:
    workspace = os.environ.get("GITHUB_WORKSPACE", "").rstrip(os.sep)
    lines = []
    for finding in findings:
        file = short_path(finding.file.removeprefix(workspace + os.sep) if workspace else finding.file)
        title = f"torchferry {finding.kind}: {finding.operator}"
        place = f"file={_option(file)},line={1 if finding.cell else finding.line}"
        lines.append(f"::error {place},title={_option(title)}::{_data(text.as_message(finding))}")
    return "\n".join(lines)


def _data(words: str) -> str:
    return visible(words.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))


def _option(words: str) -> str:
    return _data(words).replace(":", "%3A").replace(",", "%2C")
