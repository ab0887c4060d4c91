"""Functions that only Linux has, and that training scripts call to count or pin their cores. This needs no torch."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from torchferry._patch.conditions import Releases, When
from torchferry._patch.ledger import Patches
from torchferry._patch.session import Part
from torchferry.findings import enclosure
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix

LINUX_FUNCTIONS = Rule(
    "linux-functions",
    "unsupported",
    "`os.sched_getaffinity` and its kin, which only Linux has, are supplied. Every core counts, and none is pinned.",
    "Call it only `if hasattr(os, name)`. `os.cpu_count()` counts the cores on every system.",
    "supplied Linux's function",
)

_ADVICE = ("NORMAL", "RANDOM", "SEQUENTIAL", "WILLNEED", "DONTNEED", "NOREUSE")
SUPPLIED: dict[str, Any] = {
    "sched_getaffinity": lambda pid: set(range(os.cpu_count() or 1)),
    "sched_setaffinity": lambda pid, cores: None,
    "fdatasync": os.fsync,
    "posix_fadvise": lambda descriptor, offset, length, advice: None,
    **{f"POSIX_FADV_{name}": number for number, name in enumerate(_ADVICE)},
}


@fix(
    LINUX_FUNCTIONS,
    when=When("cpu", "mps", "xpu", torch=Releases("1.12")),
    issue=None,
    verified="simulator",
    reproducer="import os\nassert len(os.sched_getaffinity(0)) >= 1",
)
def install(patches: Patches, log: Log) -> None:
    def make(next_in_line: Callable[[str], Any] | None) -> Any:
        def __getattr__(name: str) -> Any:
            try:
                if next_in_line:
                    return next_in_line(name)
                raise AttributeError(f"module 'os' has no attribute {name!r}")
            except AttributeError as error:
                if name not in SUPPLIED or not enclosure.is_needed_by(sys._getframe()):
                    raise
                problem = f"AttributeError: {error}"
            log.record(LINUX_FUNCTIONS, f"os.{name}", problem=problem)
            return SUPPLIED[name]

        return __getattr__

    if "sched_getaffinity" not in vars(os):
        patches.set(os, "__getattr__", make(vars(os).get("__getattr__")))


# For a script that counts its cores before it imports torch.
BEFORE_TORCH = Part(LINUX_FUNCTIONS.name, install)
