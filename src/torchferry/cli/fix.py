"""`check --fix` and `--diff`."""

from __future__ import annotations

import argparse
import difflib
import functools
import io
import linecache
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torchferry._files import atomic
from torchferry.check.editing import proposals
from torchferry.check.editing.reading import project_of
from torchferry.check.editing.source import Source
from torchferry.check.editing.trials.rounds import Rounds, show
from torchferry.check.editing.trials.search import Search
from torchferry.check.running import Check
from torchferry.check.verdict import Verdict
from torchferry.cli import output
from torchferry.cli.simulate import simulator_variables
from torchferry.errors import TorchferryError
from torchferry.findings import cells
from torchferry.findings.records import merged_by_line, short_path
from torchferry.findings.reports import plain


def with_edits(check: Check, judged: Verdict) -> Verdict:
    """Return the verdict with --fix's edit attached to each finding that has one, and their count."""
    found = proposals.for_findings(project_of(check, judged)[0], judged.findings, unsafe=False)
    edits = {id(proposal.finding): proposals.as_edit(proposal) for proposal in found}
    findings = [replace(finding, edit=edits.get(id(finding))) for finding in judged.findings]
    fixable = len(merged_by_line(proposal.finding for proposal in found))
    return judged._replace(findings=findings, about={**judged.about, "fixable": fixable})


def main(
    options: argparse.Namespace, check: Check, judged: Verdict, counted: Callable[[Verdict], Verdict], started: float
) -> Verdict:
    """Try edits, then write or print those that work. Return the verdict on the files as they are afterwards."""
    project, refused = project_of(check, judged)
    for file in sorted(refused.keys() & {os.path.realpath(finding.file) for finding in counted(judged).findings}):
        _say(f"left {short_path(file)} alone: {refused[file]}")
    for source in project:
        if os.stat(source.path).st_mtime > started and any(f.file == source.path for f in judged.findings):
            raise _changed_meanwhile(source)
    simulate = functools.partial(simulator_variables, options)
    search = Search(check, project, simulate, options.unsafe_fixes, _say)
    rounds, holds = search.run(judged, counted)
    edited = [(project.sources.get(new.path), new) for new in rounds.project.differs_from(project)]
    for words in holds:
        _say(f"with the edits, {words}")
    remaining = len(merged_by_line(counted(rounds.verdict).findings))
    linecache.clearcache()
    cells.drafts.clear()
    cured = max(len(merged_by_line(counted(judged).findings)) - remaining, 0)
    if options.diff:
        output.show_bytes(b"".join(_diff(old, new) for old, new in edited), sys.stdout)
        return judged._replace(about={**judged.about, "fixable": cured})
    for old, new in edited:
        if (Path(new.path).read_bytes() if os.path.lexists(new.path) else None) != (old and old.content):
            raise _changed_meanwhile(new)
    on_ctrl_c = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the files depend on each other
    for old, new in sorted(edited, key=lambda pair: pair[0] is not None):
        with atomic.replacing(new.path) as stream:
            stream.write(new.content)
        _say(f"{'edited' if old else 'added'} {short_path(new.path)}")
    signal.signal(signal.SIGINT, on_ctrl_c)
    show(rounds.project, rounds.verdict)
    if edited and rounds.verdict.about["stopped_after"]:
        _say("what follows the last step has not run, and may need edits too. Check once without --steps.")
    if not options.unsafe_fixes and _has_unsafe_edits(rounds):
        _say("--unsafe-fixes has further edits, which could change results on CUDA or the CPU")
    return rounds.verdict._replace(about={**rounds.verdict.about, "fixed": cured})


def _has_unsafe_edits(rounds: Rounds) -> bool:
    found = proposals.for_findings(rounds.project, rounds.verdict.findings, unsafe=True)
    return any(mend.is_unsafe for proposal in found for mend in proposal.mends)


def _changed_meanwhile(source: Source) -> TorchferryError:
    return TorchferryError(f"{short_path(source.path)} changed while it was checked, so nothing was edited. Try again.")


def _say(words: str) -> None:
    output.show(f"torchferry check: {plain(words)}", sys.stderr)


def _diff(old: Source | None, new: Source) -> bytes:
    """Return a unified diff in the files' own bytes, so that `git apply` and `patch -p1` take it."""
    path = os.fsencode(Path(os.path.relpath(new.path)).as_posix())
    before, after = list(io.BytesIO(old.content if old else b"")), list(io.BytesIO(new.content))
    lines = difflib.diff_bytes(difflib.unified_diff, before, after, b"a/" + path if old else b"/dev/null", b"b/" + path)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
