"""Recording findings: one log takes them, and counts them in the tally of everyone who is listening."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, Protocol

from torchferry.errors import StrictError, UnsupportedError
from torchferry.findings import callsite, sites
from torchferry.findings.callsite import PACKAGE_FOLDER
from torchferry.findings.records import Finding
from torchferry.findings.rules import Rule
from torchferry.findings.sites import Site


def running_test() -> str:
    """Return pytest's id for the running test, or "". A test's child processes see it too."""
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]


class Tally:
    """The findings that one listener has seen: of the given rules, or of all."""

    def __init__(
        self,
        strict: bool = False,
        rules: Collection[Rule] | None = None,
        on_first: Callable[[Finding], object] = lambda finding: None,
        in_detail: bool = False,  # every use is looked at afresh, and its caller and test are noted
    ) -> None:
        self.strict, self.on_first, self.in_detail = strict, on_first, in_detail
        self._rules = rules
        self._findings: dict[tuple[Any, ...], Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        return list(self._findings.values())

    def takes(self, rule: Rule) -> bool:
        return self._rules is None or rule in self._rules

    def count(self, rule: Rule, texts: tuple[str, str, str, str], site: Site) -> Finding:
        key = rule, texts, site[:-1]
        finding = self._findings.get(key)
        if finding is None:
            about = rule.name, rule.kind, rule.changes_results
            place = {name: value for name, value in site._asdict().items() if name != "caller"}
            finding = self._findings[key] = Finding(*about, *texts, **place, count=0)
        finding.count += 1
        if self.in_detail:
            finding.note([site.caller], [running_test()])
        if finding.count == 1:
            self.on_first(finding)
        return finding

    def clear(self) -> None:
        self._findings.clear()


class Watcher(Protocol):
    """What `check` adds to each finding as it is recorded."""

    def is_left_to_the_program(self, rule: Rule, problem: str) -> bool:
        """Raise the Mac's error if the program would catch it, or return True if the caller is about to."""

    def forward_site(self) -> Site | None:
        """Return the forward line of the backward operator that is running, if one is."""


class Log:
    def __init__(self) -> None:
        self.watcher: Watcher | None = None
        self.tallies: tuple[Tally, ...] = ()
        # Looking up a line is slow, so a call that the script repeats is known by its instruction.
        self._repeats: dict[tuple[Any, ...], tuple[list[Finding], object]] = {}

    @property
    def is_checking(self) -> bool:
        return any(tally.in_detail for tally in self.tallies)

    def report_to(self, tallies: Collection[Tally]) -> None:
        self.tallies = tuple(tallies)
        self._repeats.clear()

    def record(
        self,
        rule: Rule,
        operator: str,
        action: str | None = None,
        problem: str | None = None,
        cure: str | None = None,
        site: Site | None = None,
    ) -> None:
        """Count a use of a rule at the script's call. A text that is left out is the rule's own.

        Raises StrictError if a strict listener refuses the rule, so record a change before making it.
        """
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            frame = frame.f_back
        key = (rule, operator, action, problem, cure, site, id(frame.f_code), frame.f_lasti) if frame else ()
        if repeat := self._repeats.get(key):
            for finding in repeat[0]:
                finding.count += 1
            return
        action, cure = action or rule.action, cure or rule.cure
        texts = operator, action, rule.problem if problem is None else problem, cure
        if self.watcher:
            if self.watcher.is_left_to_the_program(rule, texts[2]):
                return
            site = site or self.watcher.forward_site()
        tallies = [tally for tally in self.tallies if tally.takes(rule)]
        blamed = site or sites.of_frame(frame)
        counted = [tally.count(rule, texts, blamed) for tally in tallies]
        if rule.is_refused_when_strict and any(tally.strict for tally in tallies):
            message = f"{operator}: strict mode refuses this change: {action}. {cure}"
            raise StrictError(message, rule=rule.name, operator=operator, cure=cure)
        is_own = frame and callsite.is_own(frame) and frame.f_code.co_filename != "<string>"
        if frame and is_own and not site and not any(tally.in_detail for tally in tallies):
            self._repeats[key] = counted, frame.f_code  # holding the code keeps its id unique

    def refusal(self, rule: Rule, operator: str, problem: str, cure: str | None = None) -> UnsupportedError:
        """Record that something cannot be honoured, and return the error to raise."""
        cure = cure or rule.cure
        self.record(rule, operator, "refused", problem, cure)
        return UnsupportedError(f"{problem} ({operator}). {cure}", rule=rule.name, operator=operator, cure=cure)
