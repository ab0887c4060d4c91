"""What a fix is: its rules, where it is needed, its upstream report and a program that shows the fault."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torchferry._patch.conditions import When
from torchferry._patch.ledger import Patches
from torchferry._patch.session import Part
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule

Install = Callable[[Patches, Log], None]
# Where the reproducer fails without the fix and passes with it. "upstream" means on a model of the reported fault.
Verified = Literal["simulator", "cpu", "old torch", "upstream"]

_PRELUDE = "import io, torch\nimport torch.nn.functional as F\n"


@dataclass(frozen=True)
class Fix:
    rules: tuple[Rule, ...]  # the first gives the fix its name and summary
    when: When
    install: Install
    issue: int | None  # in pytorch/pytorch; None if the fault is not torch's
    verified: Verified
    reproducer: str
    since_macos: int = 0  # the reproducer passes on older systems, without the fix too
    needs_run: bool = False  # it acts through `_patch/call_hooks.py`, so `fixes.apply` alone does not have it

    @property
    def name(self) -> str:
        return self.rules[0].name

    @property
    def summary(self) -> str:
        return self.rules[0].explanation

    @property
    def upstream(self) -> str:
        return f"https://github.com/pytorch/pytorch/issues/{self.issue}" if self.issue else ""

    @property
    def part(self) -> Part:
        return Part(self.name, self.install, when=self.when)


DECLARED: list[Fix] = []


def fix(
    *rules: Rule, when: When, issue: int | None, verified: Verified, reproducer: str, **more: Any
) -> Callable[[Install], Install]:
    """Return a decorator that declares a function as the installer of a fix. It may record any of `rules`."""

    def declare(install: Install) -> Install:
        program = _PRELUDE + textwrap.dedent(reproducer).strip() + "\n"
        DECLARED.append(Fix(rules, when, install, issue, verified, program, **more))
        return install

    return declare
