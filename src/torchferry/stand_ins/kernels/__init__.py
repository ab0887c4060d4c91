"""Kernels that come with torch or Triton, and that only CUDA can run as they are."""

from __future__ import annotations

import torch

from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.stand_ins.kernels import flex_attention, scaled_mm, triton_imports, triton_launches


def install(patches: Patches, log: Log, device: torch.device, pretend: bool) -> None:
    """`pretend` is false under `check`, where what a Mac would reject is repaired and reported."""
    for kernels in (flex_attention, scaled_mm, triton_launches):
        kernels.install(patches, log)
    if not pretend:
        triton_imports.install(patches, log)
