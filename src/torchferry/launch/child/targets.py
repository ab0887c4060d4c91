"""Choosing the device that a job runs on, and the patches that go with it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

import torch

from torchferry import _machine, cuda, devices
from torchferry._patch import children
from torchferry._patch.session import SESSION, Part
from torchferry.fixes import registry
from torchferry.launch import hardware
from torchferry.launch.job import Job
from torchferry.stand_ins import installing


def choose(job: Job) -> torch.device:
    request = _machine.requested_device(job.device)
    # Allocating would initialise CUDA before the script has set CUDA_VISIBLE_DEVICES or forked.
    if request in ("auto", "cuda") and (torch.cuda.device_count() or _has_hidden_its_gpus(job)):
        return torch.device("cuda", 0)
    if request == "mps" and SESSION.is_installed("redirect") and torch.backends.mps.is_available():
        return torch.device("mps", 0)  # a probe would be redirected to the outer activation's device
    chosen = devices.device(job.device)
    return torch.device("".join(str(chosen)))  # a plain device, where an outer activation answered with a side


def _has_hidden_its_gpus(job: Job) -> bool:
    """Return whether the job is on CUDA and the script keeps this process off it, so it runs as in plain Python."""
    had_one = job.visible_gpus is None or re.match(r"\s*(\d|GPU-|MIG-)", job.visible_gpus)
    was_changed = os.environ.get("CUDA_VISIBLE_DEVICES") != job.visible_gpus and job.gpus != 0
    return bool(had_one and was_changed and torch.backends.cuda.is_built() and hardware.leads_to_cuda(job.device))


def parts(device: torch.device, options: Callable[[], Job], pretend: bool, say: Callable[[str], object]) -> list[Part]:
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
