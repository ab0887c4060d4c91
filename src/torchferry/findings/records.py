"""What was changed or refused, where and how often, and its rendering as text, JSON or annotations."""

from __future__ import annotations

import itertools
import json
import linecache
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from types import FrameType
from typing import Any, NamedTuple

from torchferry.errors import StrictError, UnsupportedError
from torchferry.findings import callsite

# The kinds that alter results or speed, and so are errors in strict mode.
STRICT_KINDS = frozenset({"downcast", "overflow", "fallback", "precision"})
REPORT_VERSION = 1


class Change(NamedTuple):
    """Something that torchferry does in place of what the program asked for."""

    kind: str
    operator: str
    action: str  # what was done instead
    problem: str = ""  # what a Mac would do without torchferry; empty where nothing would break
    advice: str = ""  # the edit that cures it


class Site(NamedTuple):
    file: str
    line: int
    library: str = ""  # file:line, where the call went through a library


@dataclass
class Finding:
    kind: str
    operator: str
    action: str
    problem: str
    advice: str
    file: str
    line: int
    library: str
    count: int = 1

    @property
    def identity(self) -> tuple[Any, ...]:
        return self.file, self.line, self.kind, self.operator, self.action, self.library

    @property
    def place(self) -> str:
        return f"{short_path(self.file)}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


UNKNOWN_SITE = Site("<unknown>", 0)


def site_in(lines: Iterable[tuple[str, int]]) -> Site:
    """The script's own line in a stack, given innermost first, and the library line that it led to."""
    innermost: dict[str, tuple[str, int]] = {}
    for file, line in lines:
        author = callsite.author_of(file)
        place = file if file.startswith("<") else os.path.abspath(file), line
        if author is not callsite.OWN:
            innermost.setdefault(author, place)
            continue
        innermost[author] = place
        if file != "<string>":  # generated code, such as a dataclass's __init__, has no line to show
            break
    library = innermost.get(callsite.LIBRARY) or innermost.get(callsite.TORCH)
    if callsite.OWN in innermost:
        return Site(*innermost[callsite.OWN], "{}:{}".format(*library) if library else "")
    return Site(*library) if library else UNKNOWN_SITE


def site_of(frame: FrameType | None) -> Site:
    lines = callsite.lines_from(frame)
    if threading.current_thread() is not threading.main_thread():
        # Autograd's worker has no frames of the script's. The main thread waits for it at the line that counts.
        lines = itertools.chain(
            lines, callsite.lines_from(sys._current_frames().get(threading.main_thread().ident or 0))
        )
    return site_in(lines)


class Log:
    """The findings of one process."""

    def __init__(self, strict: bool = False, on_first: Callable[[Finding], object] | None = None) -> None:
        self.strict = strict
        self.on_first = on_first
        # Names the forward line of the backward operator that is running, where that is recorded.
        self.forward_site: Callable[[], Site | None] = lambda: None
        self._by_site: dict[tuple[Change, Site], Finding] = {}
        self._by_instruction: dict[tuple[int, int, int], tuple[Finding, Change, object]] = {}

    @property
    def findings(self) -> list[Finding]:
        return list(self._by_site.values())

    def note(self, change: Change, frame: FrameType | None = None) -> None:
        """Count a change at the script's line. In strict mode, one that alters results raises.

        A hot path passes the calling frame, and the same `change` object each time, and is then counted quickly.
        """
        is_hot = frame is not None
        frame = frame or callsite.outside_caller()
        known = frame and self._by_instruction.get((id(change), id(frame.f_code), frame.f_lasti))
        if known:
            known[0].count += 1
        else:
            forward = self.forward_site()
            finding = self.note_at(change, forward or site_of(frame))
            if is_hot and frame and not forward and callsite.author_of(frame.f_code.co_filename) is callsite.OWN:
                # Finding a line number is slow. Holding the objects keeps their ids unique.
                self._by_instruction[id(change), id(frame.f_code), frame.f_lasti] = finding, change, frame.f_code
        if self.strict and change.kind in STRICT_KINDS:
            raise StrictError(f"{change.operator}: strict mode refuses this change: {change.action}. {change.advice}")

    def note_at(self, change: Change, site: Site) -> Finding:
        finding = self._by_site.get((change, site))
        if finding is None:
            finding = self._by_site[change, site] = Finding(*change, *site)
            if self.on_first:
                self.on_first(finding)
        else:
            finding.count += 1
        return finding

    def refusal(self, operator: str, reason: str, advice: str) -> UnsupportedError:
        """Record that something cannot be honoured, and return the error to raise."""
        self.note(Change("refused", operator, "refused", reason, advice))
        return UnsupportedError(f"{reason} ({operator}). {advice}")

    def clear(self) -> None:
        self._by_site.clear()
        self._by_instruction.clear()


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Add up the findings of several processes, in order of place, with a crash last."""
    total: dict[tuple[Any, ...], Finding] = {}
    for finding in findings:
        total.setdefault(finding.identity, replace(finding, count=0)).count += finding.count
    return sorted(total.values(), key=lambda finding: (finding.kind == "crash", finding.identity))


def short_path(path: str) -> str:
    try:
        return path.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
    except OSError:
        return path


def plain(text: str) -> str:
    """One line with no control characters, so that a user's text cannot act on a terminal or a CI log."""
    text = " ".join(text.split()).replace("##[", "## [")
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def as_summary(findings: Sequence[Finding], most: int = 15) -> str:
    """A line a finding. Where there are too many, plain redirections are the first to go."""
    findings = merged(replace(finding, library="") for finding in findings)
    shown = merged(sorted(findings, key=lambda finding: finding.kind == "redirect")[:most])
    width = max(len(finding.place) for finding in shown)
    lines = [f"  {plain(f.place):<{width}}  {plain(f.operator)}: {plain(f.action)} ({f.count}x)" for f in shown]
    if len(findings) > most:
        lines.append(f"  and {len(findings) - most} more; --report FILE.json lists them all")
    return "\n".join(lines)


def as_text(findings: Sequence[Finding]) -> str:
    blocks = []
    for finding in findings:
        rows = {
            "code": finding.source,
            "in library": finding.library,
            "on a Mac": finding.problem,
            "cure": finding.advice,
        }
        head = plain(f"{finding.place}: {finding.kind}: {finding.operator} ({finding.count}x)")
        blocks.append("\n".join([head, *(f"    {label}: {plain(text)}" for label, text in rows.items() if text)]))
    return "\n\n".join(blocks)


def as_json(findings: Sequence[Finding], **about: Any) -> str:
    rows = [{**asdict(finding), "file": short_path(finding.file), "source": finding.source} for finding in findings]
    return json.dumps({"version": REPORT_VERSION, **about, "findings": rows}, indent=2)


def as_github(findings: Sequence[Finding]) -> str:
    """GitHub Actions workflow commands, escaped as its runner unescapes them."""

    def data(text: str) -> str:
        return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")

    def option(text: str) -> str:
        return data(text).replace(":", "%3A").replace(",", "%2C")

    workspace = os.environ.get("GITHUB_WORKSPACE", "").rstrip(os.sep)
    lines = []
    for finding in findings:
        file = short_path(finding.file.removeprefix(workspace + os.sep) if workspace else finding.file)
        title = f"torchferry {finding.kind}: {finding.operator}"
        parts = [finding.problem, finding.library and f"In library: {finding.library}", finding.advice]
        body = data("\n".join(filter(None, parts)))
        lines.append(f"::error file={option(file)},line={finding.line},title={option(title)}::{body}")
    return "\n".join(lines)
