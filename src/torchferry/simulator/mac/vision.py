"""torchvision's MPS kernels, which only its macOS wheel has. torchaudio's wheel has none."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.kernels import register_kernels
from torchferry._patch.ledger import Patches
from torchferry.simulator import common
from torchferry.simulator.limit import Limit

_REGIONS = ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
# deform_conv2d has no backward kernel.
_OPERATORS = ("nms", "deform_conv2d", *_REGIONS, *(f"_{name}_backward" for name in _REGIONS))

LIMITS = tuple(
    Limit(
        f"{name.replace('_', '-')}-backward-float16",
        f"torchvision::_{name}_backward",
        f"MPS does not support {name} backward with float16 inputs.",
        f"torchvision/csrc/ops/mps/{name}_kernel.mm",
        "import torchvision\n"
        "maps = torch.rand(1, 4, 6, 6).half().to('mps').requires_grad_()\n"
        "regions = torch.tensor([[0, 0, 0, 4, 4]]).half().to('mps')\n"
        f"torch.autograd.grad(torchvision.ops.{name}(maps, regions, 2).sum(), maps)",
        ("Half",),
        "grad",
        since_torch=(2, 1),
        needs="torchvision",
    )
    for name in _REGIONS
)


def install(patches: Patches, register: Callable[[str], None]) -> None:
    def add(operator: str) -> None:
        register(operator)
        if operator == "torchvision::nms":
            kernel = functools.partial(_nms, _torch.kernel_of(operator, "MPS"))
            register_kernels(patches, "MPS", {operator: kernel}, with_keyset=True)

    common.when_defined(patches, [f"torchvision::{name}" for name in _OPERATORS], add)


def _nms(on_host: Any, keys: Any, boxes: torch.Tensor, scores: torch.Tensor, threshold: float) -> Any:
    """Run `nms` with boxes and scores in one type. A Mac only sorts by the scores, so there the types may differ."""
    shared = torch.promote_types(boxes.dtype, scores.dtype)
    return on_host(keys, boxes.to(shared), scores.to(shared), threshold)
