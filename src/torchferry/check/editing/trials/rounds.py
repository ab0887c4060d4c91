"""Trying mends in runs of the program, and keeping those that cure their findings and make nothing worse."""

from __future__ import annotations

import collections
from collections.abc import Callable

from torchferry.check import text
from torchferry.check.editing import proposals
from torchferry.check.editing.mend import Need, Stage
from torchferry.check.editing.project import Project
from torchferry.check.editing.proposals import Proposal
from torchferry.check.verdict import Verdict
from torchferry.errors import TorchferryError
from torchferry.findings.records import Finding, short_path
from torchferry.launch.checking import facts

MOST_RUNS = 24
_NEED_CUDA = ("cuda-device", "cuda-call", "cuda-checkpoint", "nccl")
_NUMBERED = ("device-index", "data-parallel")
Run = Callable[[Project], Verdict]
Learn = Callable[[Project, Verdict], Project]  # adds what a run has shown, such as files that no earlier one reached
Say = Callable[[str], None]
_Place = tuple[str, int]


class Rounds:
    """Tries mends in batches. `project` and `verdict` are always those of the last run that was an improvement."""

    def __init__(
        self,
        project: Project,
        verdict: Verdict,
        run: Run,
        learn: Learn,
        counted: Callable[[Verdict], Verdict],
        unsafe: bool,
        say: Say,
    ) -> None:
        self.project, self.verdict = project, verdict
        self._run, self._counted, self._unsafe, self._say = run, counted, unsafe, say
        self._learn = learn
        self._rejected: set[object] = set()  # proposals, and the needs that could not be met
        self._suspects: list[set[object]] = []  # halves of a set that made things worse, to be tried apart
        self._needs: set[Need] = set()  # of the edits that are kept
        self._is_repeatable = False
        # Such a script worked on a Mac's CPU, and must not be moved to a GPU on which it fails.
        self._ran_on_a_mac = not any(f.rule in _NEED_CUDA or f.kind == "crash" for f in verdict.findings)
        self._errors_on_the_cpu = {f.rule for f in verdict.findings if _is_an_error(f) and self._ran_on_a_mac}

    def improve(self) -> None:
        """Try edits until none is left. If some need what has not come about, start again without them."""
        start = self.project, self.verdict
        while True:
            for _ in range(MOST_RUNS):
                if not (batch := self._next_batch(start[0])):
                    break
                self._say(f"trying edits for {len(batch)} {'finding' if len(batch) == 1 else 'findings'}")
                self._try(batch)
            else:
                self._say(f"stopped after {MOST_RUNS} runs. Give --fix again to go on.")
            if not (unmet := [need for need in Need if need in self._needs and not self._is_met(need)]):
                return
            self._say(f"starting again: {unmet[0].value}")
            self._rejected, self._needs, self._suspects = {unmet[0], *(self._rejected & {*Need})}, set(), []
            self.project, self.verdict = start
            show(self.project, self.verdict)

    def adopt(self, project: Project) -> bool:
        """Keep a rewritten project, if a run of it has no finding more than the present one has."""
        if not project.differs_from(self.project):
            return True
        after = self._verdict_of(project)
        counts = [collections.Counter(f.rule for f in each.findings) for each in (after or self.verdict, self.verdict)]
        if is_as_good := bool(after and not (_is_worse(after, self.verdict) or counts[0] - counts[1])):
            self.project, self.verdict = project, after or self.verdict
        show(self.project, self.verdict)
        return is_as_good

    @property
    def errors(self) -> list[Finding]:
        """The findings at which the program would stop on a Mac."""
        return list(filter(_is_an_error, self.verdict.findings))

    @property
    def fails_only_on_mps(self) -> bool:
        """Whether an error is left that a CPU would not have."""
        return any(finding.rule not in _NEED_CUDA for finding in self.errors)

    def _is_met(self, need: Need) -> bool:
        rules = {finding.rule for finding in self.verdict.findings}
        if need is Need.WHOLE:
            return {finding.rule for finding in self.errors} <= self._errors_on_the_cpu
        if need is Need.SCALER:
            return "cuda-scaler" not in rules
        return "idle-gpu" not in rules and bool(self.verdict.about["used_device"] or self.project.facts.ranks)

    def _next_batch(self, original: Project) -> list[Proposal]:
        found = self._counted(self.verdict._replace(findings=[*self.verdict.findings, *_asides(self.verdict)])).findings
        ready = proposals.for_findings(self.project, found, self._unsafe, self._rejected)
        if self._ran_on_a_mac and any(text.severity(finding) < 3 for finding in self.verdict.findings):
            ready = [proposal for proposal in ready if proposal.stage != Stage.IDLE]
        if self._ran_on_a_mac and Need.WHOLE in self._rejected:
            ready = [proposal for proposal in ready if proposal.stage != Stage.FLAG]
        if self.project is original:  # a script that needs no edit has always run on a CPU
            ready = [proposal for proposal in ready if proposal.stage != Stage.COPY]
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
            self._find_fault(batch, project, after)
        elif idle := self._without_effect(batch, project, after):
            self._rejected |= {proposal.identity for proposal in idle}
        else:
            self.project, self.verdict, self._is_repeatable = self._learn(project, after), after, True
            self._needs |= {need for proposal in batch for need in proposal.needs}
            self._needs |= {Need.WHOLE} if self._ran_on_a_mac and batch[0].stage is Stage.FLAG else set()
        show(self.project, self.verdict)

    def _find_fault(self, batch: list[Proposal], edited: Project, after: Verdict | None) -> None:
        if not self._is_repeatable:
            again = self._verdict_of(self.project)
            if again is None or _is_worse(again, self.verdict):
                raise TorchferryError(
                    "the program fails when it is run a second time, even unedited, so no edit could be tried. "
                    "Make it repeatable: what a shell's own commands write is not put back between trials."
                )
            self._is_repeatable = True
        new = [f for f in after.findings if _harm(f) and _harm(f) not in _harms(self.verdict)] if after else []
        places, place_after = {_place_of(edited, finding) for finding in new}, self._places_after(batch)
        at_fault = [proposal for proposal in batch if place_after(proposal.finding) in places]
        names = list(dict.fromkeys(proposal.identity for proposal in at_fault or batch))
        if len(names) == 1:
            self._rejected.add(names[0])
            finding = (at_fault or batch)[0].finding
            show(self.project, self.verdict)
            said = f"undid an edit that made things worse, to `{finding.source}` in {short_path(finding.file)}"
            self._say(said + "".join(f": {each.problem.splitlines()[-1][:200]}" for each in new[:1] if each.problem))
        else:
            self._suspects += [set(names[len(names) // 2 :]), set(names[: len(names) // 2])]

    def _without_effect(self, batch: list[Proposal], project: Project, after: Verdict) -> list[Proposal]:
        """Return the proposals whose finding occurs as often as before."""
        old, new, place_after = _counts(self.project, self.verdict), _counts(project, after), self._places_after(batch)

        def has_worked(proposal: Proposal) -> bool:
            finding, rules = proposal.finding, {mend.must_reduce for mend in proposal.mends} - {""}
            is_cured = new[finding.rule, place_after(finding)] < old[finding.rule, _place_of(self.project, finding)]
            return is_cured and all(new[rule, None] < old[rule, None] for rule in rules)

        return [proposal for proposal in batch if not has_worked(proposal)]

    def _places_after(self, batch: list[Proposal]) -> Callable[[Finding], _Place]:
        """Return a function that says where a finding's line is, once a batch of edits is made."""
        added = {
            source.path: [
                (b, lines)
                for a, b, new in changes
                if (lines := new.count(source.newline) - source.text[a:b].count(source.newline))
            ]
            for source, changes in proposals.changes_of(batch).items()
        }

        def place_after(finding: Finding) -> _Place:
            path, line = _place_of(self.project, finding)
            source = self.project.sources[path]
            start = source.line_start(line + 1) - len(source.lines[line - 1].lstrip())
            return path, line + sum(lines for end, lines in added.get(path, ()) if end <= start)

        return place_after

    def _verdict_of(self, project: Project) -> Verdict | None:
        """Run the program with a project's drafts. Return None if it could not be checked."""
        show(project, self.verdict)
        try:
            return self._run(project)
        except TorchferryError:
            return None


def show(project: Project, verdict: Verdict) -> None:
    """Make findings read their lines from a project's text."""
    for file in {*verdict.files, *project.sources, *(finding.file for finding in verdict.findings)}:
        if source := project.source_of(file):
            source.show_as(file)


def _asides(verdict: Verdict) -> list[Finding]:
    """Return the calls that break nothing on a Mac, and so are no findings, but that a CPU or a reviewer would mind."""
    known = verdict.journal.facts
    stayed = {each.identity[:2] for each in facts.calls_of(facts.STAYED, known)}
    written = [each for each in facts.calls_of(facts.WRITTEN, known) if each.identity[:2] not in stayed]
    numbered = [each for each in verdict.journal.findings if each.rule in _NUMBERED and not each.problem]
    return [*numbered, *written]


def _counts(project: Project, verdict: Verdict) -> collections.Counter[tuple[str, _Place | None]]:
    """Count the uses of each rule: at each place, and under None in all."""
    counts: collections.Counter[tuple[str, _Place | None]] = collections.Counter()
    for finding in (*verdict.findings, *_asides(verdict)):
        counts.update(dict.fromkeys([(finding.rule, None), (finding.rule, _place_of(project, finding))], finding.count))
    return counts


def _place_of(project: Project, finding: Finding) -> _Place:
    source = project.source_of(finding.file)
    return (source.path, source.located(finding).line) if source else (finding.file, finding.line)


def _is_an_error(finding: Finding) -> bool:
    return finding.kind in ("crash", "refused") or text.severity(finding) == 2


def _harm(finding: Finding) -> tuple[str, ...] | None:
    """Return a key for a finding that an edit must not add. Any other new one was there, behind the cured one."""
    is_harm = finding.kind in ("crash", "refused", "overflow") or finding.rule == "mixed-devices"
    return (finding.rule, finding.operator, finding.file, *finding.tests) if is_harm else None


def _harms(verdict: Verdict) -> collections.Counter[tuple[str, ...]]:
    return collections.Counter(filter(None, map(_harm, verdict.findings)))


def _is_worse(after: Verdict, before: Verdict) -> bool:
    has_stopped_training = before.about["stopped_after"] and not after.about["stopped_after"]
    is_lost = after.lost_sight and not before.lost_sight
    return bool(_harms(after) - _harms(before) or is_lost or has_stopped_training)
