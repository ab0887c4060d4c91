"""What a run says on stderr, and the report that it writes at the end."""

from __future__ import annotations

import contextlib
import sys

from torchferry._patch import children
from torchferry.findings import reports
from torchferry.findings.records import Finding
from torchferry.launch.job import Job


def conclude(
    job: Job, found: list[Finding], device: str | None, is_complete: bool, has_reached_all: bool = True
) -> None:
    """Print the job's summary and write its report."""
    if found and not job.quiet:
        where = f" on {device}" if device else ""
        say(f"what was changed to run{where}:\n{reports.as_summary(found)}", on_a_new_line=True)
    if not is_complete and (job.report or not job.quiet):
        say("what child processes changed may be missing: the temporary folder could not be written. Set TMPDIR.")
    if job.report:
        simulated = children.simulated_type() is not None
        complete = is_complete and has_reached_all
        try:
            with open(job.report, "w", encoding="utf-8") as file:
                print(reports.as_json(found, device=device, simulated=simulated, complete=complete), file=file)
        except OSError as error:
            say(f"cannot write the report to {job.report}: {error.strerror}")


def announce(finding: Finding) -> None:
    """Print a change of results as it first happens, since a run may go on for days or be killed."""
    said = f"{finding.place}: {finding.operator}: {finding.action}"
    effect = "changes" if finding.changes_results else "may change"
    say(reports.plain(f"{said}; this {effect} results (see `torchferry rule {finding.rule}`)"), on_a_new_line=True)


def say(text: str, on_a_new_line: bool = False) -> None:
    """Print a message on stderr. `on_a_new_line` is for when a progress bar may have left the cursor mid-line."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # the script may have closed or replaced a stream
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        print("\n" * on_a_new_line + f"torchferry: {text}", file=sys.stderr, flush=True)
