"""Findings as SARIF 2.1.0, for code scanning."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

from torchferry import __version__
from torchferry.check import text
from torchferry.check.verdict import Verdict
from torchferry.findings.records import Finding
from torchferry.launch import catalogue

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def as_sarif(verdict: Verdict, summary: str, root: str) -> str:
    samples = {finding.rule: finding for finding in reversed(verdict.findings)}
    rules = [_rule(samples[name]) for name in sorted(samples)]
    invocation = {
        "executionSuccessful": not verdict.lost_sight,
        "toolExecutionNotifications": [{"level": "note", "message": {"text": _literal(summary)}}],
    }
    run = {
        "tool": {"driver": {"name": "torchferry", "version": __version__, "rules": rules}},
        "invocations": [invocation],
        "originalUriBaseIds": {"SRCROOT": {"uri": Path(root).as_uri().rstrip("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "results": [_result(finding, root) for finding in verdict.findings],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)


def _rule(sample: Finding) -> dict[str, Any]:
    rule = catalogue.all_rules()[sample.rule]
    texts = {
        "shortDescription": rule.explanation.partition(". ")[0].rstrip(".") + ".",
        "fullDescription": rule.explanation,
    }
    return {
        "id": rule.name,
        **{name: {"text": _literal(words)} for name, words in {**texts, "help": sample.advice}.items()},
    }


def _result(finding: Finding, root: str) -> dict[str, Any]:
    path = Path(os.path.abspath(finding.file))
    artifact = {"uri": path.as_uri()}
    if path.is_relative_to(root):
        artifact = {"uri": quote(os.fsencode(path.relative_to(root).as_posix())), "uriBaseId": "SRCROOT"}
    ends = {"startColumn": finding.column, "endLine": finding.end_line, "endColumn": finding.end_column}
    region = {"startLine": finding.line, **{name: value for name, value in ends.items() if value}}
    if finding.cell or not finding.line:  # a cell's lines are not the file's
        region = {"startLine": 1}
    return {
        "ruleId": finding.rule,
        "level": "warning" if text.severity(finding) == 3 else "error",
        "message": {"text": _literal(f"{finding.operator}: {text.as_message(finding)}")},
        "locations": [{"physicalLocation": {"artifactLocation": artifact, "region": region}}],
        "occurrenceCount": finding.count,
    }


def _literal(words: str) -> str:
    """Escape text for a SARIF message, in which braces are placeholders and square brackets are links."""
    return words.translate({ord("{"): "{{", ord("}"): "}}", ord("["): "\\[", ord("]"): "\\]"})
