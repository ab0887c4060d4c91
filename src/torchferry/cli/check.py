from __future__ import annotations

import argparse
import os
import re
import signal
import sys
from dataclasses import replace
from typing import Any

from torchferry._patch import children
from torchferry.cli.simulate import simulator_variables
from torchferry.errors import TorchferryError
from torchferry.findings import records as findings
from torchferry.findings.records import Finding
from torchferry.launch.job import new_job
from torchferry.launch.program import Program

_ACCEPTING_COMMENT = re.compile(r"#\s*torchferry:\s*accept\b")


def main(options: argparse.Namespace) -> int:
    program = Program(options.program)
    program.validate()
    job = new_job("mps", quiet=True, own=options.own, checking=True, steps=options.steps)
    # Only the program's own setting counts: its users will not have this shell's.
    variables = {**simulator_variables(options), children.JOB_VARIABLE: job.to_text()}
    os.environ.pop("PYTORCH_ENABLE_MPS_FALLBACK", None)
    status = program.run_as_child(variables, stdout_to_stderr=options.format != "text")
    found, facts = job.collect()
    found = [finding for finding in found if finding.problem]
    if status != 0 and "used_device" not in facts and all(finding.kind == "setup" for finding in found):
        cause = findings.plain(found[0].problem) if found else f"it {_ending(status)} before it had used the device"
        raise TorchferryError(f"could not check the program: {cause}")
    found = findings.merged(replace(f, kind="crash") if f.kind == "setup" else f for f in found)
    if status != 0 and not any(finding.kind in ("crash", "refused") for finding in found):
        found.append(_unexplained_end(program, status))
    counted = [finding for finding in found if not _is_accepted(finding, options.accept)]
    about = {
        "simulated": sys.platform != "darwin",
        "torch": facts.get("torch"),
        "used_device": "used_device" in facts,
        "cut_short": status != 0,
        "stopped_after": facts.get("stopped_after"),
        "accepted": len(found) - len(counted),
    }
    _print(options.format, counted, about)
    return 1 if counted else 0


def _ending(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def _unexplained_end(program: Program, status: int) -> Finding:
    file = program.arguments[1] if program.arguments[0] == "-m" else os.path.abspath(program.arguments[0])
    advice = "See the program's own output: nothing after that point has run."
    return Finding("crash", "exit", "the run ended here", f"The program {_ending(status)}.", advice, file, 0, "")


def _is_accepted(finding: Finding, accepted: list[str]) -> bool:
    if finding.kind == "crash":
        return False  # it hides whatever comes after it
    names = {finding.kind, finding.operator, finding.operator.partition("::")[2]}
    places = {finding.file, f"{finding.file}:{finding.line}"}
    return bool(_ACCEPTING_COMMENT.search(finding.source)) or any(
        item in names or os.path.abspath(item) in places for item in accepted
    )


def _print(style: str, found: list[Finding], about: dict[str, Any]) -> None:
    verdict = _verdict(found, about)
    if style == "json":
        print(findings.as_json(found, **about, summary=verdict))
        return
    if found:
        print(findings.as_github(found) if style == "github" else findings.as_text(found) + "\n")
    print(f"torchferry check: {verdict}")


def _verdict(found: list[Finding], about: dict[str, Any]) -> str:
    mac = f"{'the simulated' if about['simulated'] else 'this'} Mac" + (
        f" (torch {about['torch']})" if about["torch"] else ""
    )
    if found:
        parts = [f"{len(found)} {'finding' if len(found) == 1 else 'findings'} on {mac}."]
    elif not about["used_device"]:
        parts = ["the program never used the mps device, so nothing was checked. Make it choose 'mps'."]
    else:
        parts = [f"{'nothing new' if about['accepted'] or about['cut_short'] else 'clean'} on {mac}."]
    if about["accepted"]:
        parts.append(f"{about['accepted']} accepted.")
    if about["cut_short"]:
        parts.append("The run was cut short, so there may be more.")
    if about["stopped_after"]:
        parts.append(f"Stopped after {about['stopped_after']} optimizer steps.")
    return " ".join(parts)
