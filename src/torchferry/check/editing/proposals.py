"""Which mends there are for a finding, best first, and the drafts that a set of them gives."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from torchferry.check.editing import choosing, cuda_calls, mps_limits, old_names, placing, preamble
from torchferry.check.editing.mend import Mend, Stage
from torchferry.check.editing.project import Project
from torchferry.check.editing.source import Change, Source, changed
from torchferry.findings.records import Edit, Finding

_MISSING = ("missing-operators", "operator-limits", "adaptive-avg-pool", "adaptive-max-pool", "integer-cumsum")
_OPTIONS = ("non-blocking", "pinned-memory", "cuda-pinning", "optimizer-flags", "cuda-optimizer-option")
_OF_CALLS: dict[str, Callable[[Project, Source, ast.Call, Finding], Iterator[list[Mend]]]] = {
    "cuda-device": placing.cuda_device,
    "cuda-checkpoint": placing.checkpoint,
    "nccl": cuda_calls.nccl,
    "data-parallel": cuda_calls.gpu_lists,
    "float64": mps_limits.float64,
    "float64-copy": mps_limits.float64_copy,
    "to-numpy": mps_limits.to_numpy,
    "linux-functions": old_names.linux_function,
    **dict.fromkeys(("cuda-call", "cuda-figure"), cuda_calls.cuda_call),
    **dict.fromkeys(("cuda-autocast", "cuda-scaler"), cuda_calls.mixed_precision),
    **dict.fromkeys(_OPTIONS, cuda_calls.gpu_option),
    **dict.fromkeys(_MISSING, mps_limits.through_the_cpu),
}
_OF_LINES = {"idle-gpu": choosing.idle_gpu, "crash": choosing.demand_for_cuda, "removed": old_names.removed}


class Proposal(NamedTuple):
    finding: Finding
    mends: list[Mend]

    @property
    def identity(self) -> tuple[tuple[str, ...], ...]:
        return tuple(mend.identity for mend in self.mends)

    @property
    def stage(self) -> Stage:
        return min(mend.stage for mend in self.mends)


def _alternatives(project: Project, finding: Finding) -> Iterator[list[Mend]]:
    source = project.source_of(finding.file)
    if source is None or not 0 < finding.line <= len(source.lines):
        return
    if finding.rule in _OF_LINES:
        yield from _OF_LINES[finding.rule](project, source, finding)
    elif mender := _OF_CALLS.get(finding.rule):
        is_missing = finding.rule == "linux-functions"
        for call in source.calls_of_blamed_names(finding) if is_missing else source.blamed(finding, ast.Call):
            yield from mender(project, source, call, finding)


def for_findings(
    project: Project, findings: Sequence[Finding], unsafe: bool, rejected: Collection[object] = ()
) -> list[Proposal]:
    """Return the best proposal that has not been rejected, for each finding that has one."""
    rules = {finding.rule for finding in findings}

    def is_usable(proposal: Proposal) -> bool:
        is_allowed = all((unsafe or not m.is_unsafe) and m.must_reduce in ("", *rules) for m in proposal.mends)
        return is_allowed and proposal.identity not in rejected and drafts_of([proposal]) is not None

    candidates = ((Proposal(finding, mends) for mends in _alternatives(project, finding)) for finding in findings)
    return list(filter(None, (next(filter(is_usable, each), None) for each in candidates)))


def that_fit_together(proposals: Sequence[Proposal]) -> list[Proposal]:
    """Return proposals that do not overlap. Of two that touch the same text, the second waits for the next round."""
    taken: dict[tuple[str, tuple[Change, ...]], Mend] = {}
    fitting = []
    for proposal in proposals:
        new = {(mend.source.path, tuple(mend.changes)): mend for mend in proposal.mends}
        pairs = itertools.product((new[key] for key in new if key not in taken), taken.values())
        if not any(itertools.starmap(_touch, pairs)):
            taken |= new
            fitting.append(proposal)
    return fitting


def _touch(first: Mend, second: Mend) -> bool:
    def touch(one: Change, other: Change) -> bool:
        return one[:2] == other[:2] or (one.start < other.end and other.start < one.end)

    pairs = itertools.product(first.changes, second.changes)
    return first.source is second.source and any(itertools.starmap(touch, pairs))


def changes_of(proposals: Sequence[Proposal]) -> dict[Source, list[Change]]:
    mends = [mend for proposal in proposals for mend in proposal.mends]
    sources = dict.fromkeys(mend.source for mend in mends)
    return {source: preamble.changes_for(source, [m for m in mends if m.source is source]) for source in sources}


def drafts_of(proposals: Sequence[Proposal]) -> list[Source] | None:
    """Return the edited files, or None if one would not be Python or could not be written in its encoding."""
    try:
        return [
            Source(source.path, changed(source.text, changes).encode(source.encoding))
            for source, changes in changes_of(proposals).items()
        ]
    except (SyntaxError, ValueError):
        return None


def as_edit(proposal: Proposal) -> Edit | None:
    """Return a proposal as an `Edit`, if it is one stretch of the finding's own file and needs nothing at the top."""
    mend, *others = proposal.mends
    if others or mend.imports or mend.definitions or mend.source is not mend.project.source_of(proposal.finding.file):
        return None
    source = mend.source
    start, end = min(change.start for change in mend.changes), max(change.end for change in mend.changes)
    text = changed(source.text[:end], mend.changes)[start:]
    line, end_line = source.line_at(start), source.line_at(end)
    return Edit(line, start - source.line_start(line) + 1, end_line, end - source.line_start(end_line) + 1, text)
