"""Gives 3-D sampling a contiguous grid. Its kernel ignores the strides, and a grid is often a permuted flow field."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.kernel_guards import guard_kernels, until

STRIDED_GRIDS = Rule(
    "strided-grids",
    "hazard",
    "3-D `grid_sample` gets a contiguous grid.",
    "Call `.contiguous()` on the grid, or upgrade to torch 2.11.",
    "made the grid contiguous first",
    "Wrong values, silently: a point's three coordinates are read as if they lay side by side.",
)


@fix(
    STRIDED_GRIDS,
    when=until("2.11"),
    issue=171602,
    verified="upstream",
    reproducer="""
    volume, flow = torch.randn(1, 4, 4, 8, 8), torch.randn(1, 3, 4, 8, 8)
    def sample(device):
        return F.grid_sample(volume.to(device), flow.to(device).movedim(1, -1), align_corners=False).cpu()
    assert torch.allclose(sample('mps'), sample('cpu'), atol=1e-3)
    """,
)
def install(patches: Patches, log: Log) -> None:
    def sample(native: Function, input: Tensor, grid: Tensor, *args: Any) -> Any:
        if grid.stride(-1) != 1:
            log.record(STRIDED_GRIDS, "aten::grid_sampler_3d")
        return native(input, grid.contiguous(), *args)

    guard_kernels(patches, {"grid_sampler_3d": sample})
