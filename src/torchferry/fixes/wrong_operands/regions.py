"""torchvision's RoI operators, whose groups of threads each add up the gradient of all later groups too."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torchferry import _torch
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes import on_cpu
from torchferry.fixes.definition import fix
from torchferry.fixes.kernel_guards import guard_alike

_THREADS_IN_A_GROUP = 512
_FAULTY = When("mps", torch=Releases("2.9"), torchvision=Releases(before="0.29"))

ROI_GRADIENTS = Rule(
    "roi-gradients",
    "hazard",
    "The backward passes of `roi_align` and torchvision's other RoI operators run on the CPU.",
    "Upgrade to torchvision 0.29.",
    "ran on the CPU",
    "The gradient is silently too large, by about 100 times with 512 regions, so a detector's loss becomes NaN.",
)


@fix(
    ROI_GRADIENTS,
    when=When("mps", torch=Releases("2.9"), torchvision=Releases()),
    issue=190632,
    verified="upstream",
    reproducer="""
    import torchvision
    maps, boxes = torch.ones(1, 8, 9, 9, device='mps', requires_grad=True), torch.tensor([[0.0, 1, 1, 7, 7]] * 64)
    pooled = torchvision.ops.roi_align(maps, boxes.to('mps'), 4)
    assert abs(torch.autograd.grad(pooled.sum(), maps)[0].sum() / pooled.numel() - 1) < 0.01
    """,
)
def install(patches: Patches, log: Log) -> None:
    def backward(name: str, native: Function, gradient: Tensor, *args: Any) -> Any:
        if gradient.numel() <= _THREADS_IN_A_GROUP or not _FAULTY.may_hold():
            return native(gradient, *args)
        log.record(ROI_GRADIENTS, name)
        return on_cpu.run_on_cpu(_torch.find_operator(name), (gradient, *args), {})

    guard_alike(patches, on_cpu.roi_backward_operators(), backward)
