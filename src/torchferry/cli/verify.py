"""`torchferry doctor --verify`."""

from __future__ import annotations

import difflib
import functools
import json
import os
import platform
import re
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from torchferry import __version__, devices, simulator
from torchferry._patch import children
from torchferry.errors import TorchferryError
from torchferry.fixes import registry
from torchferry.simulator.mac.limits import LIMITS
from torchferry.simulator.mac.settings import Mac
from torchferry.verify import report, trials

_MOST_AT_ONCE = 4  # some reproducers take a gigabyte


def main(names: list[str], as_json: bool) -> int:
    fixes = registry.all_fixes()
    known = [*fixes, *(limit.name for limit in LIMITS), "training"]
    if unknown := [name for name in names if name not in known]:
        like = difflib.get_close_matches(unknown[0], set(known), n=3, cutoff=0.3)
        raise TorchferryError(f"no fix or limit is named {unknown[0]!r}. The nearest are: {', '.join(like)}")
    mps = next((device for device in devices.available() if device.type == "mps"), None)
    if mps is None:
        raise TorchferryError(
            "--verify needs a Mac with working MPS. To see it on the simulated one: "
            "torchferry simulate -m torchferry doctor --verify"
        )
    macos = _macos()
    work: list[Callable[[], trials.Result]]
    work = [functools.partial(trials.try_fix, fix, macos) for fix in fixes.values() if not names or fix.name in names]
    work += [functools.partial(trials.try_limit, limit, macos) for limit in LIMITS if not names or limit.name in names]
    work += [trials.try_training] * (not names or "training" in names)
    print(f"torchferry: running {len(work)} trials. Nothing is sent anywhere.", file=sys.stderr)
    results: list[trials.Result] = []
    with ThreadPoolExecutor(min(_MOST_AT_ONCE, os.cpu_count() or 1)) as pool:
        for result in pool.map(lambda trial: trial(), work):
            results.append(result)
            verdict = result.disagreement or ("not tried" if result.present is None else "agrees")
            print(f"[{len(results)}/{len(work)}] {result.kind} {result.name}: {verdict}", file=sys.stderr, flush=True)
    machine = {
        "simulated": simulator.is_enabled(),
        "device": devices.backend_of(mps).name(mps),
        "macos": "{}.{}".format(*macos),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "torchferry": __version__,
    }
    rows = [result._asdict() for result in results]
    print(json.dumps({**machine, "results": rows}, indent=2) if as_json else report.as_text(machine, results))
    return int(any(result.disagreement for result in results))


def _macos() -> tuple[int, ...]:
    if simulator.is_enabled():
        return Mac.from_text(os.environ[children.SIMULATOR_VARIABLE]).macos
    return (*map(int, re.findall(r"\d+", platform.mac_ver()[0])), 0, 0)[:2]
