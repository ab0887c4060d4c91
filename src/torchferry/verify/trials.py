"""Running each reproducer in a process of its own, since a fault may abort or hang one, and judging what happened."""

from __future__ import annotations

import importlib.util
import json
import math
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
LOSS_TOLERANCE = 0.002
# Either would hide the faults.
_NOT_PASSED_ON = (children.JOB_VARIABLE, "PYTORCH_ENABLE_MPS_FALLBACK")
_IMPORTS = "import torch\nimport torch.nn.functional as F\n"
_ERROR = re.compile(r"(?ms)^Traceback \(most recent call last\):\n(?: [^\n]*\n)*(?!.*^Traceback )(.*)")


class Result(NamedTuple):
    name: str
    kind: str  # "fix", "limit" or "training"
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
    if fix.needs_run:
        apply = "import torchferry\ntorchferry.activate('mps', quiet=True)\n"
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


def try_training() -> Result:
    """Train under `run` on MPS and on the CPU, and compare the losses."""
    program = Path(__file__).with_name("training.py").read_text(encoding="utf-8")
    runs = [_outcome(program, "-m", "torchferry", "run", "--quiet", "--device", device) for device in ("mps", "cpu")]
    if error := runs[0][1] or runs[1][1]:
        return Result(
            "training", "training", False, True, None, f"it fails on {'mps' if runs[0][1] else 'the CPU'}", error
        )
    on_mps, on_cpu = (json.loads(printed.splitlines()[-1]) for printed, _ in runs)
    differs = not all(math.isclose(*pair, rel_tol=LOSS_TOLERANCE) for pair in zip(on_mps, on_cpu, strict=True))
    losses = f"the last is {on_mps[-1]:.5f} on mps, and {on_cpu[-1]:.5f} on the CPU" * differs
    return Result("training", "training", False, differs, None, "its losses differ from the CPU's" * differs, losses)


def _error_of(program: str) -> str:
    # A spawned worker imports the file again, and must not repeat the program.
    return _outcome(f"if __name__ == '__main__':\n    exec({program!r})\n")[1]


def _outcome(source: str, *launcher: str) -> tuple[str, str]:
    """Run a program, and return its output and its error, or "". The user's folders are cut out, for publishing."""
    environment = {name: value for name, value in os.environ.items() if name not in _NOT_PASSED_ON}
    with tempfile.TemporaryDirectory(prefix="torchferry-") as folder:
        Path(folder, "main.py").write_text(source, encoding="utf-8")
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")  # a stuck worker would hold a pipe
        with stdout.open("w") as out, stderr.open("w") as err:
            command = [sys.executable, "-W", "ignore", *launcher, "main.py"]
            try:
                status = subprocess.call(command, cwd=folder, env=environment, stdout=out, stderr=err, timeout=SECONDS)
            except subprocess.TimeoutExpired:
                return "", f"no end after {SECONDS} s"
        printed, said = (file.read_text(errors="replace").strip() for file in (stdout, stderr))
        said = said.replace(folder, ".").replace(os.path.expanduser("~") + os.sep, "~/")
    last_line = said.rpartition("\n")[2]
    if status < 0:
        return printed, f"killed by {signal.Signals(-status).name}. {last_line}".strip()
    traceback = _ERROR.search(said)
    return printed, "" if status == 0 else traceback[1] if traceback else last_line or f"exit status {status}"
