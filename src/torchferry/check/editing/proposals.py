"""Which mends there are for a finding, best first, and the drafts that a set of them gives."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from torchferry.check.editing import preamble
from torchferry.check.editing.mend import Mend, Need, Stage
from torchferry.check.editing.menders import choosing, cuda_calls, flags, mps_limits, old_names, placing, ranks, strays
from torchferry.check.editing.project import Project
from torchferry.check.editing.source import Change, Source, changed
from torchferry.findings.records import Edit, Finding
from torchferry.launch.checking import facts

_MISSING = ("missing-operators", "operator-limits", "adaptive-avg-pool", "adaptive-max-pool", "integer-cumsum")
_OPTIONS = ("non-blocking", "pinned-memory", "cuda-pinning", "optimizer-flags", "cuda-optimizer-option")
_OF_CALLS: dict[str, Callable[[Project, Source, ast.Call, Finding], Iterator[list[Mend]]]] = {
    "cuda-device": placing.cuda_device,
    "cuda-checkpoint": placing.checkpoint,
    "nccl": ranks.nccl,
    "data-parallel": ranks.gpu_arguments,
    "gloo": ranks.gloo,
    "device-index": ranks.numbered_device,
    "no-gpus": ranks.gpu_count,
    facts.WRITTEN: strays.kept_copy,
    "float64": mps_limits.float64,
    "float64-copy": mps_limits.float64_copy,
    "to-numpy": mps_limits.to_numpy,
    "linux-functions": old_names.linux_function,
    **dict.fromkeys(("cuda-call", "cuda-figure"), cuda_calls.cuda_call),
    **dict.fromkeys(("cuda-autocast", "cuda-scaler"), cuda_calls.mixed_precision),
    **dict.fromkeys(_OPTIONS, cuda_calls.gpu_option),
    **dict.fromkeys(_MISSING, mps_limits.through_the_cpu),
}
_OF_LINES: dict[str, list[Callable[[Project, Source, Finding], Iterator[list[Mend]]]]] = {
    "idle-gpu": [flags.idle_flag, choosing.idle_gpu],
    "crash": [choosing.demand_for_cuda],
    "removed": [old_names.removed],
    "spawned-workers": [old_names.forked_workers],
    "mixed-devices": [strays.forgotten_move],
}


class Proposal(NamedTuple):
    finding: Finding
    mends: list[Mend]

    @property
    def identity(self) -> tuple[tuple[str, ...], ...]:
        return tuple(mend.identity for mend in self.mends)

    @property
    def stage(self) -> Stage:
        if self.finding.rule == "mixed-devices":  # most go with the edits of the moves that cause them
            return Stage.STRAY
        return Stage.COPY if self.finding.rule == facts.WRITTEN else min(mend.stage for mend in self.mends)

    @property
    def needs(self) -> set[Need]:
        return {need for mend in self.mends for need in mend.needs}


def _alternatives(project: Project, finding: Finding) -> Iterator[list[Mend]]:
    source = project.source_of(finding.file)
    if source is None or not 0 < (finding := source.located(finding)).line <= len(source.lines):
        return
    if finding.rule in _OF_LINES:
        yield from (mends for of_line in _OF_LINES[finding.rule] for mends in of_line(project, source, finding))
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
        return is_allowed and not any(each in rejected for each in (proposal.identity, *proposal.needs))

    candidates = ((Proposal(finding, mends) for mends in _alternatives(project, finding)) for finding in findings)
    return list(filter(None, (next(filter(is_usable, each), None) for each in candidates)))


def that_fit_together(proposals: Sequence[Proposal]) -> list[Proposal]:
    """Return proposals that do not overlap. Of two that touch the same text, the second waits for the next round."""
    taken: set[tuple[str, tuple[Change, ...]]] = set()
    used: set[tuple[str, float]] = set()
    fitting = []
    for proposal in proposals:
        new = {(mend.source.path, tuple(mend.changes)) for mend in proposal.mends} - taken
        spots = {(path, spot) for path, changes in new for change in changes for spot in _spots_of(change)}
        if not spots & used:
            taken |= new
            used |= spots
            fitting.append(proposal)
    return fitting


def _spots_of(change: Change) -> list[float]:
    """Return the characters that a change replaces and the gaps between them, or the gap that it inserts into."""
    return [half / 2 for half in range(2 * change.start + 1, 2 * change.end)] or [change.start]


def changes_of(proposals: Sequence[Proposal]) -> dict[Source, list[Change]]:
    return preamble.changes_by_file([mend for proposal in proposals for mend in proposal.mends])


def drafts_of(proposals: Sequence[Proposal]) -> list[Source] | None:
    """Return the edited files, or None if one would not be Python or could not be written in its encoding."""
    try:
        return preamble.drafts_with([mend for proposal in proposals for mend in proposal.mends])
    except (SyntaxError, ValueError):
        return None


def as_edit(proposal: Proposal) -> Edit | None:
    """Return a proposal as an `Edit`, if it is one stretch of the finding's own file and needs nothing at the top."""
    mend, *others = proposal.mends
    if (
        others
        or proposal.finding.cell
        or mend.imports
        or mend.definitions
        or mend.source is not mend.project.source_of(proposal.finding.file)
    ):
        return None
    source = mend.source
    start, end = min(change.start for change in mend.changes), max(change.end for change in mend.changes)
    text = changed(source.text[start:end], [Change(a - start, b - start, new) for a, b, new in mend.changes])
    line, end_line = source.line_at(start), source.line_at(end)
    return Edit(line, start - source.line_start(line) + 1, end_line, end - source.line_start(end_line) + 1, text)
