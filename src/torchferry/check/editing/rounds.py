"""Trying mends in runs of the program, and keeping those that cure their findings and make nothing worse."""

from __future__ import annotations

import collections
import difflib
import linecache
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from torchferry.check import text
from torchferry.check.editing import proposals
from torchferry.check.editing.mend import Stage
from torchferry.check.editing.project import Project
from torchferry.check.editing.proposals import Proposal
from torchferry.check.editing.source import Source
from torchferry.check.verdict import Verdict
from torchferry.errors import TorchferryError
from torchferry.findings.records import Finding, short_path

MOST_RUNS = 24
_NEED_CUDA = ("cuda-device", "cuda-call", "cuda-checkpoint", "nccl")
Run = Callable[[Sequence[Sequence[str]]], Verdict]


class Rounds:
    """Tries mends in batches. `project` and `verdict` are always those of the last run that was an improvement."""

    def __init__(
        self,
        project: Project,
        verdict: Verdict,
        run: Run,
        counted: Callable[[Verdict], Verdict],
        unsafe: bool,
        say: Callable[[str], None],
    ) -> None:
        self.project, self.verdict = project, verdict
        self._original, self._run, self._counted, self._unsafe, self._say = project, run, counted, unsafe, say
        self._rejected: set[object] = set()
        self._suspects: list[set[object]] = []  # halves of a set that made things worse, to be tried apart
        self._is_repeatable = False
        # Such a script worked on a Mac's CPU, and must not be moved to a GPU on which it fails.
        self._ran_on_a_mac = not any(finding.rule in _NEED_CUDA for finding in verdict.findings)

    def improve(self) -> None:
        first = self.verdict
        for _ in range(MOST_RUNS):
            if not (batch := self._next_batch()):
                break
            self._say(f"trying edits for {len(batch)} {'finding' if len(batch) == 1 else 'findings'}")
            self._try(batch)
        else:
            self._say(f"stopped after {MOST_RUNS} runs. Give --fix again to go on.")
        if unreached := self._no_longer_reached(first):
            self.verdict = self.verdict._replace(findings=[*self.verdict.findings, *unreached])
            self._say(
                f"{unreached[0].place} ran only the first time, so no edit could be tried there. "
                "If the program resumes, remove what it saved and give --fix again."
            )

    def _no_longer_reached(self, first: Verdict) -> list[Finding]:
        """Return the findings that went although no edit cured them, at their present lines."""
        present = {(finding.rule, _place_of(finding)) for finding in self.verdict.findings}
        drafts = self.project.sources
        shifts = {old.path: _shifts(old, drafts[old.path]) for old in self._original if drafts[old.path] is not old}
        moved = [(finding, _moved(finding, shifts)) for finding in first.findings]
        gone = [(old, new) for old, new in moved if new and (new.rule, _place_of(new)) not in present]
        again = self._verdict_of(self._original) if gone else None
        self._show_sources(self.project)
        repeated = {(finding.rule, _place_of(finding)) for finding in again.findings} if again else set()
        return [new for old, new in gone if (old.rule, _place_of(old)) not in repeated]

    def _next_batch(self) -> list[Proposal]:
        found = self._counted(self.verdict).findings
        ready = proposals.for_findings(self.project, found, self._unsafe, self._rejected)
        if self._ran_on_a_mac and any(text.severity(finding) < 3 for finding in self.verdict.findings):
            ready = [proposal for proposal in ready if proposal.stage != Stage.IDLE]
        while self._suspects:
            suspects = self._suspects.pop()
            if batch := [proposal for proposal in ready if proposal.identity in suspects]:
                return proposals.that_fit_together(batch)
        stage = min((proposal.stage for proposal in ready), default=None)
        return proposals.that_fit_together([proposal for proposal in ready if proposal.stage == stage])

    def _try(self, batch: list[Proposal]) -> None:
        drafts = proposals.drafts_of(batch)
        project = self.project.with_drafts(drafts or [])
        after = self._verdict_of(project) if drafts else None
        goes_further = batch[0].stage is Stage.DEMAND  # into code that had not run
        if after is None or (not goes_further and _is_worse(after, self.verdict)):
            self._find_fault(batch, after)
        elif idle := [proposal for proposal in batch if not self._has_worked(proposal, batch, after)]:
            self._rejected |= {proposal.identity for proposal in idle}
        else:
            self.project, self.verdict, self._is_repeatable = project, after, True
            self._ran_on_a_mac &= not goes_further
        self._show_sources(self.project)

    def _find_fault(self, batch: list[Proposal], after: Verdict | None) -> None:
        if not self._is_repeatable:
            again = self._verdict_of(self.project)
            if again is None or _is_worse(again, self.verdict):
                raise TorchferryError(
                    "the program fails when it is run a second time, even unedited, so no edit could be tried. "
                    "Make it repeatable, for example with a command that first removes what it wrote."
                )
            self._is_repeatable = True
        new = [f for f in after.findings if _harm(f) and _harm(f) not in _harms(self.verdict)] if after else []
        places = {(os.path.realpath(finding.file), finding.line) for finding in new}
        at_fault = [proposal for proposal in batch if self._place_after(proposal.finding, batch) in places]
        names = list(dict.fromkeys(proposal.identity for proposal in at_fault or batch))
        if len(names) == 1:
            self._rejected.add(names[0])
            finding = (at_fault or batch)[0].finding
            self._show_sources(self.project)
            self._say(f"undid an edit that made things worse, to `{finding.source}` in {short_path(finding.file)}")
        else:
            self._suspects += [set(names[len(names) // 2 :]), set(names[: len(names) // 2])]

    def _has_worked(self, proposal: Proposal, batch: list[Proposal], after: Verdict) -> bool:
        def count(verdict: Verdict, rule: str, place: tuple[str, int] | None = None) -> int:
            found = (finding for finding in verdict.findings if finding.rule == rule)
            return sum(finding.count for finding in found if place in (None, _place_of(finding)))

        finding, rules = proposal.finding, {mend.must_reduce for mend in proposal.mends} - {""}
        before = count(self.verdict, finding.rule, _place_of(finding))
        is_cured = count(after, finding.rule, self._place_after(finding, batch)) < before
        return is_cured and all(count(after, rule) < count(self.verdict, rule) for rule in rules)

    def _place_after(self, finding: Finding, batch: list[Proposal]) -> tuple[str, int]:
        path, line = _place_of(finding)
        source = self.project.sources[path]
        start = source.line_start(line + 1) - len(source.lines[line - 1].lstrip())
        earlier = [change for change in proposals.changes_of(batch).get(source, []) if change.end <= start]
        added = sum(new.count(source.newline) - source.text[a:b].count(source.newline) for a, b, new in earlier)
        return path, line + added

    def _verdict_of(self, project: Project) -> Verdict | None:
        """Run the program with a project's drafts. Return None if it could not be checked."""
        self._show_sources(project)
        edited = [source for source in project if source.content != self._original.sources[source.path].content]
        with tempfile.TemporaryDirectory(prefix="torchferry-drafts-") as folder:
            for number, source in enumerate(edited):
                Path(folder, str(number)).write_bytes(source.content)
            try:
                return self._run([(source.path, os.path.join(folder, str(n))) for n, source in enumerate(edited)])
            except TorchferryError:
                return None

    def _show_sources(self, project: Project) -> None:
        """Put a project's text in linecache, through which findings read their lines and accepting comments."""
        for file in {*self.verdict.files, *project.sources}:
            if source := project.source_of(file):
                lines = [line.rstrip("\r\n") + "\n" for line in source.lines]
                linecache.cache[file] = (len(source.text), None, lines, file)


def _place_of(finding: Finding) -> tuple[str, int]:
    return os.path.realpath(finding.file), finding.line


def _shifts(old: Source, new: Source) -> dict[int, int]:
    """Map each line that was not edited to how far it has moved."""
    blocks = difflib.SequenceMatcher(None, old.lines, new.lines, False).get_matching_blocks()
    return {before + n + 1: after - before for before, after, size in blocks for n in range(size)}


def _moved(finding: Finding, shifts: dict[str, dict[int, int]]) -> Finding | None:
    """Return a finding at its line in the drafts, or None if that line was edited."""
    path, line = _place_of(finding)
    if (shift := shifts[path].get(line) if path in shifts else 0) is None:
        return None
    return replace(finding, line=line + shift, end_line=finding.end_line and finding.end_line + shift)


def _harm(finding: Finding) -> tuple[str, ...] | None:
    """Return a key for a finding that an edit must not add. Any other new one was there, behind the cured one."""
    is_harm = finding.kind in ("crash", "refused", "overflow") or finding.rule == "mixed-devices"
    return (finding.rule, finding.operator, finding.file, *finding.tests) if is_harm else None


def _harms(verdict: Verdict) -> collections.Counter[tuple[str, ...]]:
    return collections.Counter(filter(None, map(_harm, verdict.findings)))


def _is_worse(after: Verdict, before: Verdict) -> bool:
    has_stopped_training = before.about["stopped_after"] and not after.about["stopped_after"]
    return bool(_harms(after) - _harms(before) or (after.lost_sight and not before.lost_sight) or has_stopped_training)
