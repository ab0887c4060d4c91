"""Which of the source's CUDA lines to name: those that a run did not reach, or all of a folder's."""

from __future__ import annotations

import ast
import contextlib
import itertools
import os
from collections.abc import Iterable

from torchferry.check import cuda_lines
from torchferry.check.cuda_lines import Line
from torchferry.check.verdict import Verdict
from torchferry.findings import cells

# A project may hold a data set, or be someone's home folder. `check FOLDER` has no such limits.
_MOST_ENTRIES, _MOST_FILES = 20_000, 500


def nearby_files(root: str) -> Iterable[str]:
    return itertools.islice(cuda_lines.files_in(root, _MOST_ENTRIES), _MOST_FILES)


def not_run(judged: Verdict, root: str, script: str) -> list[Line]:
    """Return the CUDA lines that the run did not reach, those in the files that it loaded first."""
    loaded = dict.fromkeys([*judged.files, *[script] * cells.is_a_notebook(script)])
    spans = [(f.file, f.cell, f.line, f.end_line) for f in judged.journal.findings + judged.findings]
    ends = {(os.path.realpath(file), cell, line) for file, cell, *both in spans for line in both}
    ran = {os.path.realpath(file) for file in loaded}
    found: list[Line] = []
    for file in dict.fromkeys(map(os.path.realpath, [*loaded, *nearby_files(root)])):
        with contextlib.suppress(ValueError):
            for line in cuda_lines.lines_in(file):
                # Had such a line run, it would have given a finding. Of the others, that cannot be told.
                would_show = line.use.fails_here or file not in ran
                has_run = any((file, line.cell, each) in ends for each in (line.line, line.use.node.end_lineno))
                found += [line] * (would_show and not has_run and not line.use.guard)
    return each_once(found)


def in_folder(folder: str) -> tuple[list[Line], list[str]]:
    """Return a folder's CUDA lines, and the files that could not be read. A choice that knows MPS is no such line."""
    found: list[Line] = []
    unread = []
    for file in cuda_lines.files_in(os.path.abspath(folder)):
        try:
            found += cuda_lines.lines_in(file)
        except ValueError:
            unread.append(file)
    return [line for line in found if line.package or not line.use.guard or _leaves_mps_idle(line)], unread


def each_once(lines: Iterable[Line]) -> list[Line]:
    return list({line.place: line for line in lines}.values())


def _leaves_mps_idle(line: Line) -> bool:
    guard = line.use.guard
    if not isinstance(guard, ast.If | ast.IfExp) or line.use.operator not in ("Tensor.cuda", "Tensor.to", "cuda"):
        return False
    return "is_available" in ast.unparse(guard.test) and "mps" not in ast.unparse(guard)
