"""What torch can tell about the Mac, for faults that only some chips or releases of macOS have."""

from __future__ import annotations

import re

import torch

from torchferry.findings.log import Log


def chip() -> int | None:
    """Return the chip's generation, as 2 for an M2 Max, or None if its name does not say: then no fault is assumed."""
    mps = torch.backends.mps
    name = mps.get_name() if mps.is_available() and hasattr(mps, "get_name") else ""
    return int(match[1]) if (match := re.search(r"\bM(\d+)\b", name)) else None


def may_be_m1_or_m2(log: Log) -> bool:
    """Return whether to guard against their faults. A check speaks for every Mac, and many have one of these."""
    return log.is_checking or chip() in (1, 2)


def has_macos_15() -> bool:
    """Return whether this is macOS 15 or newer, where Apple's kernels get strides in place of a contiguous copy."""
    return torch.backends.mps.is_available() and torch.backends.mps.is_macos_or_newer(15, 0)
