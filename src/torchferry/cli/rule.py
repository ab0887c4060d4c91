"""`torchferry rule`: list the rules, or explain one."""

from __future__ import annotations

import argparse
import difflib
import json
import shutil
import textwrap
from typing import Any

from torchferry.errors import TorchferryError
from torchferry.findings import examples
from torchferry.findings.rules import UNCERTAIN_KINDS
from torchferry.launch.parent.program import require_torch

_FIELDS = ("name", "kind", "changes_results", "explanation", "problem", "cure")
_ONLY_REPORTED = ("crash", "refused")


def main(options: argparse.Namespace) -> int:
    require_torch()
    rules = _describe_all()
    if options.name is None:
        print(json.dumps(list(rules.values()), indent=2) if options.json else _as_list(rules))
        return 0
    if options.name not in rules:
        close = difflib.get_close_matches(options.name, rules, n=1)
        hint = f"Did you mean {close[0]!r}? " if close else ""
        raise TorchferryError(f"there is no rule named {options.name!r}. {hint}`torchferry rule` lists them.")
    print(json.dumps(rules[options.name], indent=2) if options.json else _as_page(rules[options.name]))
    return 0


def _describe_all() -> dict[str, dict[str, Any]]:
    from torchferry.launch import catalogue

    described, all_examples = {}, examples.load()
    for name, rule in catalogue.all_rules().items():
        fix, example = catalogue.fix_of(rule), all_examples.get(name)
        described[name] = {
            **{field: getattr(rule, field) for field in _FIELDS},
            "strict": rule.is_refused_when_strict,
            "applies": fix and str(fix.when),
            "upstream": fix and (fix.upstream or None),
            "subject": example and example.subject,
            "example": example and example.example,
            "instead": example and example.instead,
        }
    return described


def _as_list(rules: dict[str, dict[str, Any]]) -> str:
    width = max(map(len, rules)) + 2
    lines = [f"{name:<{width}}{r['kind']:<13}{'changes results' * r['changes_results']}" for name, r in rules.items()]
    return "\n".join([*map(str.rstrip, lines), "", "`torchferry rule NAME` explains one."])


def _as_page(rule: dict[str, Any]) -> str:
    is_a_gpus = rule["subject"] == "gpu"
    paragraphs = [
        f"{rule['name']} ({rule['kind']})",
        rule["explanation"],
        not (is_a_gpus or rule["kind"] in _ONLY_REPORTED) and _effect(rule),
        rule["problem"] and f"{'On a GPU' if is_a_gpus else 'Without torchferry'}: {rule['problem']}",
        f"Cure: {rule['cure']}",
        rule["applies"] and f"Applies on {rule['applies']}." + f" See {rule['upstream']}" * bool(rule["upstream"]),
    ]
    width = min(shutil.get_terminal_size().columns, 100)
    wrap = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    texts = {"Example": rule["example"], "Write instead": rule["instead"]}
    code = [f"{label}:\n{textwrap.indent(text, '    ')}" for label, text in texts.items() if text]
    return "\n\n".join([*(wrap.fill(paragraph) for paragraph in paragraphs if paragraph), *code])


def _effect(rule: dict[str, Any]) -> str:
    effect = "changes" if rule["changes_results"] else "does not change"
    effect = "may change" if rule["kind"] in UNCERTAIN_KINDS else effect
    return f"What torchferry does about it {effect} results." + " `--strict` refuses it." * rule["strict"]
