"""A guess at which devices are here, for when torch is not imported yet."""

from __future__ import annotations

import os
import sys

from torchferry._patch import children


def may_have(request: str) -> bool:
    """A device that passes is still proved when the script imports torch."""
    kind = _kind(request)
    if kind == children.simulated_type():
        return True
    if kind == "mps":
        return sys.platform == "darwin"
    if kind in ("cuda", "xpu"):
        return os.name == "nt" or any(os.path.exists(f"/dev/{node}") for node in ("nvidiactl", "kfd", "dxg", "dri"))
    return kind in ("auto", "cpu")


def leads_to_cuda(request: str) -> bool:
    drivers = ("/dev/nvidiactl", "/dev/kfd", "/usr/lib/wsl/lib/libcuda.so.1", r"C:\Windows\System32\nvcuda.dll")
    has_one = children.simulated_type() == "cuda" or any(map(os.path.exists, drivers))
    return _kind(request) in ("auto", "cuda") and has_one


def _kind(request: str) -> str:
    if request == "auto":
        request = os.environ.get("TORCHFERRY_DEVICE", "").strip().lower() or "auto"
    return request.partition(":")[0]
