"""Makes torchvision's operators compute in float32 under autocast on MPS, as they do on CUDA."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.conditions import Releases, When
from torchferry._patch.kernels import register_kernels
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.on_cpu import map_items

VISION_AUTOCAST = Rule(
    "vision-autocast",
    "unsupported",
    "Under autocast, torchvision's operators compute in float32, as on CUDA.",
    "Call it with `.float()` tensors, under `torch.autocast(device.type, enabled=False)`.",
    "computed in float32",
    "RuntimeError: the operator's tensors must all have the same type.",
)
_OPERATORS = ("nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")


@fix(
    VISION_AUTOCAST,
    when=When("mps", torch=Releases("2.5"), torchvision=Releases()),
    issue=None,
    verified="simulator",
    reproducer="""
    import torchvision
    with torch.autocast('mps'):
        torchvision.ops.roi_align(torch.ones(1, 1, 4, 4, device='mps').half(), torch.zeros(1, 5, device='mps'), 2)
    """,
)
def install(patches: Patches, log: Log) -> None:
    def in_float32(name: str, *args: Any) -> Any:
        types = [each.dtype for each in args if _is_float(each)]
        if name != "nms" and len(set(types)) > 1:  # nms takes any mix, but a large box's area overflows float16
            log.record(VISION_AUTOCAST, f"torchvision::{name}")
        with torch.autocast("mps", enabled=False):
            result = getattr(torch.ops.torchvision, name)(*_cast(args, torch.float32))
        return _cast(result, types[0])

    lacking = {
        f"torchvision::{name}": functools.partial(in_float32, name)
        for name in _OPERATORS
        if hasattr(torch.ops.torchvision, name) and not _torch.has_kernel(f"torchvision::{name}", "AutocastMPS")
    }
    register_kernels(patches, "AutocastMPS", lacking)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return map_items(values, lambda value: value.to(dtype) if _is_float(value) else value)
