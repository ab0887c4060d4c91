"""Reading the project's source in the light of a run."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from torchferry.check import repository, unconfirmed
from torchferry.check.editing import project as projects
from torchferry.check.editing.menders import flags
from torchferry.check.editing.project import Facts, Project
from torchferry.check.editing.source import Source
from torchferry.check.running import Check
from torchferry.check.verdict import Verdict
from torchferry.findings import cells
from torchferry.findings.records import merged
from torchferry.launch.checking import facts
from torchferry.launch.checking.idle_gpu import IDLE_GPU


def project_of(check: Check, judged: Verdict, known: Project | None = None) -> tuple[Project, dict[str, str]]:
    """Return the files that a run reached and that may be edited, but for `known` ones, and why the rest may not."""
    script = check.program.name
    folders = [check.root, *[os.path.dirname(script)] * (os.path.isabs(script) and os.path.isfile(script))]
    files = [file for file in _files_of(check, judged) if not (known and known.source_of(file))]
    sources, refused = projects.read(files, folders := list(map(os.path.realpath, folders)))
    others = (file for file in _sharing_a_flag(sources, check.root) if not (known and known.source_of(file)))
    sources += projects.read(others, folders)[0]
    modules = {os.path.realpath(file): name for file, name in judged.files.items()}
    shown = Facts(judged.about["torch"] or "", check.program.command, modules, judged.journal.facts.get("ranks", ""))
    return Project(sources, shown), refused


def with_idle_guards(check: Check, judged: Verdict, project: Project | None = None) -> Verdict:
    """Return the verdict with a finding for each test of CUDA that ran, and whose answer guards moves to the GPU."""
    asked = [repository.with_its_paths(call, check.root) for call in facts.calls_of(facts.ASKED, judged.journal.facts)]
    if not asked or "ranks" in judged.journal.facts:
        return judged
    project = project or Project(projects.readable(_files_of(check, judged)), Facts(""))
    questions = [question for guard in project.once(flags.guards_in) if guard.moves for question in guard.questions]
    known = {finding.place for finding in judged.findings if finding.rule == IDLE_GPU.name}
    idle = [
        replace(
            call,
            rule=IDLE_GPU.name,
            kind=IDLE_GPU.kind,
            operator="torch.cuda.is_available",
            action="left it on the CPU",
            problem="The moves to the GPU that depend on this are skipped, so the Mac's GPU stays idle.",
            advice="Choose a device once, with MPS among the choices, and write `.to(device)` for each `.cuda()`.",
        )
        for call in asked
        if call.place not in known and any(flags.is_at(question, project, call) for question in questions)
    ]
    return judged._replace(findings=merged([*judged.findings, *idle]))


def _sharing_a_flag(sources: list[Source], root: str) -> Iterator[str]:
    """Yield the files that did not run and import a flag of one that did. An edit to it is an edit to them."""
    patterns = [
        rf"(?ms)^\s*(from|import) [^\n]*\b{re.escape(module)}\b.*\b({'|'.join(map(re.escape, names))})\b"
        for source in sources
        if (names := flags.exported_by(source))
        and (module := os.path.basename(source.path.removesuffix(".py").removesuffix(f"{os.sep}__init__")))
    ]
    ran = {source.path for source in sources}
    for file in unconfirmed.nearby_files(root) if patterns else ():
        with contextlib.suppress(OSError):
            text = Path(file).read_text("latin-1")
            if os.path.realpath(file) not in ran and any(re.search(pattern, text) for pattern in patterns):
                yield file


def _files_of(check: Check, judged: Verdict) -> list[str]:
    notebook = [check.program.name] * cells.is_a_notebook(check.program.name)
    return [*judged.files, *filter(os.path.isfile, {*notebook, *(finding.file for finding in judged.findings)})]
