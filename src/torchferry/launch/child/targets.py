"""Choosing the device that a job runs on, and the patches that go with it."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable

import torch

from torchferry import _machine, cuda, devices
from torchferry._patch import children
from torchferry._patch.session import Part
from torchferry.devices import mps
from torchferry.fixes import registry
from torchferry.launch import hardware
from torchferry.launch.job import Job
from torchferry.launch.reporting import summary
from torchferry.stand_ins import installing


def choose(job: Job) -> torch.device:
    request = _machine.requested_device(job.device)
    # Allocating would initialise CUDA before the script has set CUDA_VISIBLE_DEVICES or forked.
    if request in ("auto", "cuda") and (torch.cuda.device_count() or _has_hidden_its_gpus(job)):
        return torch.device("cuda", 0)
    # Allocating would start MPS's allocator before the script has set its ratios, and in each worker too.
    if request in ("auto", "mps", "mps:0") and torch.backends.mps.is_available():
        if job.announced or not (failure := _virtual_macs_failure()):
            return torch.device("mps", 0)
        if request == "auto":
            summary.say(f"this virtual Mac's MPS does not work, so the CPU is used: {failure}")
            return torch.device("cpu")
    elif request == "auto" and (sys.platform == "darwin" or children.simulated_type() == "mps"):
        summary.say(f"this Mac has no MPS, so the CPU is used: {_why_mps_is_absent()}")
    chosen = devices.device(job.device)
    return torch.device("".join(str(chosen)))  # a plain device, where an outer activation answered with a side


def _virtual_macs_failure() -> str:
    """Return why a hosted Mac's MPS cannot allocate, as some report one that cannot. Another process tries it."""
    if not mps.is_virtual():
        return ""
    import subprocess

    left_out = (children.JOB_VARIABLE, "PYTORCH_MPS_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(left_out)}
    command = [sys.executable, "-c", "import torch; torch.ones(1, device='mps')"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    return (done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}") if done.returncode else ""


def _why_mps_is_absent() -> str:
    if not torch.backends.mps.is_built():
        return "this torch is built without it. Install an arm64 Python, and torch's own wheel."
    try:
        torch.ones(1, device="mps")
    except RuntimeError as error:
        return str(error)
    return "torch reports it unavailable."


def _has_hidden_its_gpus(job: Job) -> bool:
    """Return whether the job is on CUDA and the script keeps this process off it, so it runs as in plain Python."""
    had_one = job.visible_gpus is None or re.match(r"\s*(\d|GPU-|MIG-)", job.visible_gpus)
    was_changed = os.environ.get("CUDA_VISIBLE_DEVICES") != job.visible_gpus and job.gpus != 0
    return bool(had_one and was_changed and torch.backends.cuda.is_built() and hardware.leads_to_cuda(job.device))


def parts(
    device: torch.device, options: Callable[[], Job], pretend: bool, say: Callable[[str, str], object]
) -> list[Part]:
    fixes = [fix.part for fix in registry.needed(device.type)]
    lacks_cuda = device.type != "cuda" and options().gpus != 0
    stand_ins = [installing.part(device, options().stand_ins, pretend)] if lacks_cuda else []
    return [*fixes, cuda.redirect(device, options, pretend, say), *stand_ins]


def opening_line(job: Job, device: torch.device) -> str:
    is_simulated = device.type == children.simulated_type()
    if device.type == "cuda":
        return f"running on cuda{' (a simulated GPU, computing on this CPU)' * is_simulated}; nothing is redirected"
    name = f"{device} (a simulated Mac, computing on this CPU)" if is_simulated else devices.describe(device)
    return f"running on {name}" + ("; CUDA stays absent" if job.gpus == 0 else " in place of CUDA")
