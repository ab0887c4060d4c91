"""One run of the program under `check`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchferry._patch import children
from torchferry.check import repository, verdict
from torchferry.findings import records
from torchferry.launch import job as jobs
from torchferry.launch.checking.own_files import RAN
from torchferry.launch.parent import supervisor
from torchferry.launch.parent.program import Program

_PLUGIN = "torchferry.launch.checking.pytest_hooks"


class Check(NamedTuple):
    program: Program
    root: str
    variables: dict[str, str]
    own: Sequence[str]
    stand_ins: Sequence[str]
    steps: int | None
    device: str

    def run(self, drafts: Sequence[Sequence[str]] = (), **streams: Any) -> verdict.Verdict:
        """Run the program and judge all findings, before any is accepted. `streams` are as `subprocess` takes them."""
        own = [*self.own, *repository.packages_in(self.root)]
        choices = {"own": own, "stand_ins": self.stand_ins, "steps": self.steps, "drafts": drafts}
        job = jobs.Job.create(device=self.device, legacy="on", quiet=True, checking=True, **choices)
        if not job.journal.folder:
            raise verdict.cannot_check(verdict.NO_JOURNAL)
        # Only the program's own settings count: its users will not have this shell's.
        for name in ("PYTORCH_ENABLE_MPS_FALLBACK", "PYTEST_CURRENT_TEST"):
            os.environ.pop(name, None)
        plugins = self.program.assignments.get("PYTEST_PLUGINS", os.environ.get("PYTEST_PLUGINS", ""))
        variables = {**self.variables, "PYTEST_PLUGINS": f"{plugins},{_PLUGIN}".lstrip(","), **jobs.as_variables([job])}
        try:
            outcome = supervisor.run(self.program, variables, **streams)
        finally:
            journal = job.journal.collect()
        found = records.merged(repository.with_its_paths(finding, self.root) for finding in journal.findings)
        ran = (fact.removeprefix(RAN) for fact in journal.facts if fact.startswith(RAN))
        files = tuple(sorted({repository.path_of(file, self.root) for file in ran}))
        is_real = sys.platform == "darwin" or self.variables[children.SIMULATOR_VARIABLE] == children.REAL_GPU
        judged = verdict.judge(self.program, outcome, journal._replace(findings=found), self.device, not is_real)
        return judged._replace(files=files)
