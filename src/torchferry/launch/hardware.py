"""A guess at which devices are here, for when torch is not imported yet."""

from __future__ import annotations

import sys

from torchferry import _machine
from torchferry._patch import children


def may_have(request: str) -> bool:
    """Return whether the device is likely to be here. It is still proved when the script imports torch."""
    kind = _machine.requested_type(request)
    is_macs = kind == "mps" and sys.platform == "darwin"
    return is_macs or kind in ("auto", "cpu", children.simulated_type()) or leads_to_cuda(request)


def leads_to_cuda(request: str) -> bool:
    """Return whether the request will be met by a CUDA GPU, real or simulated."""
    is_wanted = _machine.requested_type(request) in ("auto", "cuda")
    return is_wanted and (children.simulated_type() == "cuda" or _machine.has_gpu_driver())
