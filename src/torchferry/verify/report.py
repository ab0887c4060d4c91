"""The results as Markdown that also reads well in a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchferry.findings.reports import plain
from torchferry.verify.trials import Result

_LONGEST_ERROR = 240


def as_text(machine: dict[str, Any], results: Sequence[Result]) -> str:
    lines = ["### torchferry doctor --verify", ""]
    if machine["simulated"]:
        lines += ["**This Mac is simulated, so these results say nothing about a real one.**", ""]
    lines += [f"- {name}: {plain(value)}" for name, value in machine.items() if name != "simulated"]
    if fixes := [result for result in results if result.kind == "fix"]:
        lines += ["", f"| {'Fix':<34} | Fault here | Cured |", f"| {'-' * 34} | ---------- | ----- |"]
        lines += [f"| {fix.name:<34} | {_word(fix.present):<10} | {_word(fix.cured):<5} |" for fix in fixes]
    limits = [result for result in results if result.kind == "limit"]
    for title, present in (("Limits that it has", True), ("Limits that it lacks", False), ("Not tried", None)):
        if names := [limit.name for limit in limits if limit.present is present]:
            lines += ["", f"{title} ({len(names)}): {', '.join(names)}"]
    for result in (result for result in results if result.kind == "training"):
        lines += ["", f"A short training run under `run`: {result.disagreement or 'its losses are those of the CPU'}."]
    disagreeing = [result for result in results if result.disagreement]
    lines += ["", f"Disagreements: {len(disagreeing)} of {sum(result.present is not None for result in results)}."]
    for result in disagreeing:
        error = plain(result.error)[:_LONGEST_ERROR].replace("`", "'")
        lines.append(f"- {result.kind} {result.name}: {result.disagreement}" + f": `{error}`" * bool(error))
    return "\n".join(lines)


def _word(answer: bool | None) -> str:
    return "" if answer is None else "yes" if answer else "no"
