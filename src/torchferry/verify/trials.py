"""Running each reproducer in a process of its own, since a fault may abort or hang one, and judging what happened."""

from __future__ import annotations

import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from torchferry import _release
from torchferry._patch import children
from torchferry._versions import Version
from torchferry.fixes.definition import Fix
from torchferry.simulator.limit import Limit

SECONDS = 120
# Either would hide the faults.
_NOT_PASSED_ON = (children.JOB_VARIABLE, "PYTORCH_ENABLE_MPS_FALLBACK")
_IMPORTS = "import torch\nimport torch.nn.functional as F\n"
_ERROR = re.compile(r"(?ms)^Traceback \(most recent call last\):\n(?: [^\n]*\n)*(?!.*^Traceback )(.*)")


class Result(NamedTuple):
    name: str
    kind: str  # "fix" or "limit"
    expected: bool  # whether torchferry holds that this Mac has the fault
    present: bool | None  # None if it was not tried
    cured: bool | None  # None where there was nothing to cure
    disagreement: str  # empty if there is none
    error: str


def try_fix(fix: Fix, macos: Version) -> Result:
    applies = fix.when.may_hold()
    expected = applies and macos >= (fix.since_macos,)
    if absent := [package for package in fix.when.packages if not importlib.util.find_spec(package)]:
        return Result(fix.name, "fix", expected, None, None, "", f"{absent[0]} is not installed")
    without = _error_of(fix.reproducer)
    # Outside its releases, another fix may be the one that the reproducer needs.
    apply = f"import torch\nfrom torchferry import fixes\nfixes.apply({repr(fix.name) * applies})\n"
    with_fix = _error_of(apply + fix.reproducer) if applies or without else ""
    if with_fix:
        disagreement = "not cured" if without else "the fix breaks a program that works without it"
    elif expected and not without and fix.verified == "simulator":
        disagreement = "the simulator has this fault, and this Mac does not"
    else:
        disagreement = ""
    cured = not with_fix if without else None
    return Result(fix.name, "fix", expected, bool(without), cured, disagreement, with_fix or without)


def try_limit(limit: Limit, macos: Version) -> Result:
    expected = limit.applies(_release.VERSION, macos)
    if limit.needs and not importlib.util.find_spec(limit.needs):
        return Result(limit.name, "limit", expected, None, None, "", f"{limit.needs} is not installed")
    error = _error_of(_IMPORTS + limit.reproducer + "\ntorch.mps.synchronize()\n")
    present = limit.message in error
    if present:
        disagreement = "" if expected else "this Mac refuses it, and the simulator does not"
    elif expected:
        disagreement = "this Mac fails in another way" if error else "the simulator refuses it, and this Mac does not"
    else:
        disagreement = ""  # outside its releases, the reproducer may meet another limit
    return Result(limit.name, "limit", expected, present, None, disagreement, error)


def _error_of(program: str) -> str:
    """Run a program and return its error, or "" if it succeeds. The user's folders are cut out, for publishing."""
    environment = {name: value for name, value in os.environ.items() if name not in _NOT_PASSED_ON}
    with tempfile.TemporaryDirectory(prefix="torchferry-") as folder:
        # A spawned worker imports the file again, and must not repeat the program.
        Path(folder, "main.py").write_text(f"if __name__ == '__main__':\n    exec({program!r})\n", encoding="utf-8")
        with open(os.path.join(folder, "stderr"), "w+", errors="replace") as stderr:  # a stuck worker would hold a pipe
            command = [sys.executable, "-W", "ignore", "main.py"]
            try:
                status = subprocess.call(
                    command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=stderr, timeout=SECONDS
                )
            except subprocess.TimeoutExpired:
                return f"no end after {SECONDS} s"
            stderr.seek(0)
            said = stderr.read().strip().replace(folder, ".").replace(os.path.expanduser("~") + os.sep, "~/")
    last_line = said.rpartition("\n")[2]
    if status < 0:
        return f"killed by {signal.Signals(-status).name}. {last_line}".strip()
    traceback = _ERROR.search(said)
    return "" if status == 0 else traceback[1] if traceback else last_line or f"exit status {status}"
