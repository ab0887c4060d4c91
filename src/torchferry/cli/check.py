from __future__ import annotations

import argparse
import os

from torchferry.check import formats, verdict
from torchferry.cli.simulate import simulator_variables
from torchferry.findings import records, reports
from torchferry.launch import job as jobs
from torchferry.launch import supervisor
from torchferry.launch.program import Program


def main(options: argparse.Namespace) -> int:
    program = Program.parse(options.program)
    variables = simulator_variables(options)
    job = jobs.Job.create(
        device="mps", quiet=True, own=options.own, stand_ins=options.stand_ins, checking=True, steps=options.steps
    )
    if not job.journal.folder:
        raise verdict.cannot_check(verdict.NO_JOURNAL)
    # Only the program's own setting counts: its users will not have this shell's.
    os.environ.pop("PYTORCH_ENABLE_MPS_FALLBACK", None)
    try:
        variables.update(jobs.as_variables([job]))
        outcome = supervisor.run(program, variables, stdout_to_stderr=options.format != "text")
    finally:
        journal = job.journal.collect()
    judged = verdict.judge(program, outcome, journal, options.accept)
    _print(options.format, judged)
    return judged.status


def _print(style: str, judged: verdict.Verdict) -> None:
    found = judged.findings if style == "json" else records.merged_by_line(judged.findings)
    words = verdict.in_words(judged, len(found))
    if style == "json":
        print(reports.as_json(found, **judged.about, summary=words))
        return
    if found:
        print(formats.as_github(found) if style == "github" else formats.as_text(found) + "\n")
    print(f"torchferry check: {words}")
