"""What a run says on stderr, and the report that it writes at the end."""

from __future__ import annotations

import contextlib
import os
import sys

from torchferry._patch import children
from torchferry.findings import reports
from torchferry.findings.records import Finding
from torchferry.launch.job import Job


def conclude(job: Job, found: list[Finding], device: str | None, is_complete: bool) -> None:
    """Print the job's summary and write its report."""
    if found and not job.quiet:
        say(f"what was changed to run on {device}:\n{reports.as_summary(found)}")
    if not is_complete and (job.report or not job.quiet):
        say("what child processes changed may be missing: the temporary folder could not be written. Set TMPDIR.")
    if job.report:
        simulated = children.SIMULATOR_VARIABLE in os.environ and sys.platform != "darwin"
        try:
            with open(job.report, "w", encoding="utf-8") as file:
                print(reports.as_json(found, device=device, simulated=simulated, complete=is_complete), file=file)
        except OSError as error:
            say(f"cannot write the report to {job.report}: {error.strerror}")


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # the script may have closed or replaced a stream
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        print(f"torchferry: {text}", file=sys.stderr, flush=True)
