"""A device's name and memory as `devices` would give them, for a command that has no time to import torch."""

from __future__ import annotations

import contextlib
import os
import re
import sys

from torchferry._patch.children import SIMULATOR_VARIABLE, simulated_type
from torchferry.simulator.gpu.settings import NAME, Gpus
from torchferry.simulator.mac.settings import Mac


def name_and_memory(request: str) -> tuple[str, int]:
    kind = (os.environ.get("TORCHFERRY_DEVICE", "auto") if request == "auto" else request).lower().partition(":")[0]
    memory, machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), os.uname().machine
    if sys.platform == "darwin":
        is_on_mps = kind == "mps" or (kind == "auto" and machine == "arm64")
        return _chip(), Mac(memory=memory).recommended_memory if is_on_mps else memory
    if kind in ("auto", "cuda") and simulated_type() == "cuda":
        return NAME, Gpus.from_text(os.environ[SIMULATOR_VARIABLE]).memory
    if kind in ("auto", "mps") and simulated_type() == "mps":
        return "Apple GPU (simulated by torchferry)", Mac.from_text(os.environ[SIMULATOR_VARIABLE]).recommended_memory
    return _processor() or machine, memory


def _chip() -> str:
    import subprocess

    return subprocess.getoutput("/usr/sbin/sysctl -n machdep.cpu.brand_string").strip()


def _processor() -> str | None:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        if found := re.search(r"^model name\s*:(.*)", file.read(4096), re.MULTILINE):
            return found[1].strip()
    return None
