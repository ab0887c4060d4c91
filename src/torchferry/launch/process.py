"""One process's part in a job: its patches, its findings, and the job's opening and closing lines."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from torchferry._patch import children
from torchferry._patch.ledger import Patches
from torchferry.findings import callsite
from torchferry.findings import records as findings
from torchferry.findings.records import Change, Finding, Log, Site
from torchferry.launch.job import Job

if TYPE_CHECKING:
    import torch

# Only the last is in force; undoing it brings back the one before.
_active: list[Member] = []


class Member:
    def __init__(self, job: Job, owner: str | None) -> None:
        self.job = job
        self.log = Log(job.strict, on_first=self._on_first)
        self.device: torch.device | None = None
        self._owner = owner
        self._patches = Patches()
        self._on_finish: list[Any] = []
        self._is_finished = False
        self._journal = os.urandom(8).hex()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    @property
    def is_owner(self) -> bool:
        return self._owner == str(os.getpid())

    def begin(self) -> None:
        """Choose the device and patch torch, which is imported by now."""
        from torchferry.launch import targets

        self.device = targets.choose(self.job)
        if _active:
            _active[-1]._patches.undo()
        _active.append(self)
        try:
            self._patch()
        except BaseException:
            self.end()
            raise
        if not (self.job.quiet or self.job.announced) and (self.is_owner or self.job.claim("announced")):
            _say(f"torchferry: {targets.opening_line(self.job, self.device)}")

    def end(self) -> None:
        if self in _active:
            was_in_force = _active[-1] is self
            _active.remove(self)
            self._patches.undo()
            if was_in_force and _active:
                _active[-1]._patch()

    def note_fact(self, **facts: Any) -> None:
        self._write([facts])

    def on_finish(self, step: Any) -> None:
        self._on_finish.append(step)

    def note_crash(self, error: BaseException) -> None:
        """Record the exception that ends this process, and name the CUDA-only feature behind it, if any."""
        from torchferry.errors import UnsupportedError

        if isinstance(error, UnsupportedError | KeyboardInterrupt):
            return
        from torchferry.launch import crashes

        site = crashes.site_of(error)
        if self.job.checking:
            # A broken file or environment is no fact about the Mac.
            kind = "setup" if isinstance(error, SyntaxError | ImportError) and not crashes.cuda_only(error) else "crash"
            said = "".join(traceback.format_exception_only(error)).strip()
            self.log.note_at(
                Change(kind, type(error).__name__, "the run ended here", said, crashes.advice(error)), site
            )
        elif self.job.gpus != 0 and (self.device is None or self.device.type != "cuda"):
            self._explain(error, site)

    def finish(self) -> None:
        if self._is_finished:
            return
        self._is_finished = True
        for step in self._on_finish:
            step()
        if self.is_owner:
            found, facts = self.job.collect()
            device = self.device or facts.get("device")
            conclude(self.job, findings.merged([*found, *self.log.findings]), device and str(device))
        elif self.log.findings:
            self._write([asdict(finding) for finding in self.log.findings])

    def _explain(self, error: BaseException, site: Site) -> None:
        from torchferry.launch import crashes

        if explanation := crashes.cuda_only(error):
            feature, way_round = explanation
            advice = f"{way_round} If the script has a branch for machines without CUDA, `--gpus 0` lets it take that."
            self.log.note_at(Change("refused", feature, "refused", f"{feature} needs CUDA", advice), site)
            _say(f"torchferry: {feature} needs CUDA. {advice}")

    def _patch(self) -> None:
        from torchferry.launch import targets

        assert self.device is not None
        with self._patches.rollback_on_failure():
            callsite.adopt(self.job.own)
            self._patches.on_undo(lambda: callsite.adopt(()))
            targets.install(self._patches, self.job, self.device, self.log)
            if self.job.checking:
                from torchferry.launch import watching

                watching.install(self._patches, self)
            # Children need not probe for a device again, nor announce it.
            settled = self.job._replace(device=self.device.type, announced=True)
            variables = {children.JOB_VARIABLE: settled.to_text(), children.OWNER_VARIABLE: self._owner or ""}
            children.pass_on(self._patches, {**variables, "TORCHFERRY_DEVICE": self.device.type})

    def _on_first(self, finding: Finding) -> None:
        if finding.kind == "overflow" and not (self.job.checking or self.job.strict):
            from torchferry.errors import TorchferryWarning

            callsite.warn(f"{finding.operator}: {finding.action}", TorchferryWarning)
        if not self.is_owner:  # written at once, since a worker may be killed
            self._write([asdict(finding), {"device": str(self.device)}])

    def _write(self, entries: list[dict[str, Any]]) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop the training
            self.job.write(self._journal, entries)

    def _start_afresh(self) -> None:
        self.log.clear()
        self._journal = os.urandom(8).hex()


def conclude(job: Job, found: list[Finding], device: str | None) -> None:
    """Print the job's summary and write its report."""
    if found and not job.quiet:
        _say(f"torchferry: what was changed to run on {device}:\n{findings.as_summary(found)}")
    if job.report:
        simulated = children.SIMULATOR_VARIABLE in os.environ and sys.platform != "darwin"
        try:
            with open(job.report, "w", encoding="utf-8") as file:
                print(findings.as_json(found, device=device, simulated=simulated), file=file)
        except OSError as error:
            _say(f"torchferry: cannot write the report to {job.report}: {error.strerror}")


def _say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # the script may have closed or replaced a stream
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        print(text, file=sys.stderr, flush=True)
