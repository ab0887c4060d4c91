"""What torch can tell about the Mac, for faults that only some chips or releases of macOS have."""

from __future__ import annotations

import re

import torch


def chip() -> int | None:
    """2 for an M2 Max. None if the device's name does not say, and then no chip's faults are assumed."""
    mps = torch.backends.mps
    name = mps.get_name() if mps.is_available() and hasattr(mps, "get_name") else ""
    return int(match[1]) if (match := re.search(r"\bM(\d+)\b", name)) else None


def has_macos_15() -> bool:
    """From then on, Apple's kernels are given a tensor's strides. Before, torch gives them a contiguous copy."""
    return torch.backends.mps.is_available() and torch.backends.mps.is_macos_or_newer(15, 0)
