"""`check --fix` and `--diff`."""

from __future__ import annotations

import argparse
import difflib
import io
import linecache
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torchferry._files import atomic
from torchferry.check.editing import project as projects
from torchferry.check.editing import proposals
from torchferry.check.editing.project import Project
from torchferry.check.editing.rounds import Rounds
from torchferry.check.editing.source import Source
from torchferry.check.running import Check
from torchferry.check.verdict import Verdict
from torchferry.cli import output
from torchferry.errors import TorchferryError
from torchferry.findings.records import merged_by_line, short_path
from torchferry.findings.reports import plain


def with_edits(check: Check, judged: Verdict) -> Verdict:
    """Return the verdict with --fix's edit attached to each finding that has one, and their count."""
    found = proposals.for_findings(_project(check, judged)[0], judged.findings, unsafe=False)
    edits = {id(proposal.finding): proposals.as_edit(proposal) for proposal in found}
    findings = [replace(finding, edit=edits.get(id(finding))) for finding in judged.findings]
    fixable = len(merged_by_line(proposal.finding for proposal in found))
    return judged._replace(findings=findings, about={**judged.about, "fixable": fixable})


def main(
    options: argparse.Namespace, check: Check, judged: Verdict, counted: Callable[[Verdict], Verdict], started: float
) -> Verdict:
    """Try edits, then write or print those that work. Return the verdict on the files as they are afterwards."""
    project, refused = _project(check, judged)
    for file in sorted(refused.keys() & {os.path.realpath(finding.file) for finding in counted(judged).findings}):
        _say(f"left {short_path(file)} alone: {refused[file]}")
    for source in project:
        if os.stat(source.path).st_mtime > started and any(f.file == source.path for f in judged.findings):
            raise _changed_meanwhile(source)
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    rounds = Rounds(project, judged, lambda drafts: check.run(drafts, **quiet), counted, options.unsafe_fixes, _say)
    rounds.improve()
    edited = [(old, new) for old in project if (new := rounds.project.sources[old.path]).content != old.content]
    remaining = len(merged_by_line(counted(rounds.verdict).findings))
    linecache.clearcache()
    cured = max(len(merged_by_line(counted(judged).findings)) - remaining, 0)
    if options.diff:
        output.show_bytes(b"".join(_diff(old, new) for old, new in edited), sys.stdout)
        return judged._replace(about={**judged.about, "fixable": cured})
    for old, _ in edited:
        if Path(old.path).read_bytes() != old.content:
            raise _changed_meanwhile(old)
    for _, new in edited:
        with atomic.replacing(new.path) as stream:
            stream.write(new.content)
        _say(f"edited {short_path(new.path)}")
    linecache.clearcache()
    if edited and rounds.verdict.about["stopped_after"]:
        _say("what follows the last step has not run, and may need edits too. Check once without --steps.")
    if not options.unsafe_fixes and _has_unsafe_edits(rounds):
        _say("--unsafe-fixes has further edits, which could change results on CUDA or the CPU")
    return rounds.verdict._replace(about={**rounds.verdict.about, "fixed": cured})


def _has_unsafe_edits(rounds: Rounds) -> bool:
    found = proposals.for_findings(rounds.project, rounds.verdict.findings, unsafe=True)
    return any(mend.is_unsafe for proposal in found for mend in proposal.mends)


def _project(check: Check, judged: Verdict) -> tuple[Project, dict[str, str]]:
    script = check.program.name
    folders = [check.root, *[os.path.dirname(script)] * os.path.isabs(script) * script.endswith(".py")]
    files = [*judged.files, *(finding.file for finding in judged.findings if os.path.isfile(finding.file))]
    sources, refused = projects.read(files, list(map(os.path.realpath, folders)))
    return Project(sources, judged.about["torch"] or "", check.program.command), refused


def _changed_meanwhile(source: Source) -> TorchferryError:
    return TorchferryError(f"{short_path(source.path)} changed while it was checked, so nothing was edited. Try again.")


def _say(words: str) -> None:
    output.show(f"torchferry check: {plain(words)}", sys.stderr)


def _diff(old: Source, new: Source) -> bytes:
    """Return a unified diff in the files' own bytes, so that `git apply` and `patch -p1` take it."""
    path = os.fsencode(Path(os.path.relpath(old.path)).as_posix())
    before, after = (list(io.BytesIO(source.content)) for source in (old, new))
    lines = difflib.diff_bytes(difflib.unified_diff, before, after, b"a/" + path, b"b/" + path)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
