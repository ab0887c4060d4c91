"""What a product kernel adds to its result: a tensor that it should ignore, or a bias that it loses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.devices import mps
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.kernel_guards import guard_kernels, until

IGNORED_ADDEND = Rule(
    "ignored-addend",
    "hazard",
    "`baddbmm` with `beta=0` gets zeros for the tensor that it should ignore, which often comes from `torch.empty`.",
    "Pass zeros, use `bmm`, or upgrade to torch 2.14.",
    "passed zeros in its place",
    "The result is silently NaN wherever the ignored tensor is.",
)


@fix(
    IGNORED_ADDEND,
    when=until("2.14"),
    issue=187521,
    verified="upstream",
    reproducer="""
    ones = torch.ones(2, 2, 2, device='mps')
    assert torch.baddbmm(ones * torch.nan, ones, ones, beta=0).eq(2).all()
    """,
)
def install_ignored(patches: Patches, log: Log) -> None:
    def baddbmm(native: Function, added: Tensor, *factors: Tensor, **options: Any) -> Any:
        if options.get("beta", 1) != 0:
            return native(added, *factors, **options)
        is_harmless = log.is_checking and bool(added.isfinite().all())
        log.record(IGNORED_ADDEND, "aten::baddbmm", problem="" if is_harmless else None)
        return native(added.new_zeros(()).expand(added.shape), *factors, **options)

    guard_kernels(patches, {"baddbmm": baddbmm, "baddbmm.out": baddbmm})


VIRTUAL_MACS = Rule(
    "virtual-macs",
    "hazard",
    "On a virtual Mac with macOS 26, such as a hosted CI runner, `linear` adds its bias in a step of its own.",
    "Write `F.linear(x, weight) + bias`, or use another release of macOS.",
    "added the bias apart",
    "Wrong values, silently, from `linear` with a bias.",
)


@fix(
    VIRTUAL_MACS,
    when=until(None),
    issue=192934,
    verified="upstream",
    reproducer="""
    x, layer = torch.randn(2, 64, 128), torch.nn.Linear(128, 384)
    assert torch.allclose(layer(x), layer.to('mps')(x.to('mps')).cpu(), atol=1e-3)
    """,
)
def install_bias(patches: Patches, log: Log) -> None:
    def linear(native: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        if bias is None:
            return native(input, weight)
        log.record(VIRTUAL_MACS, "aten::linear")
        return native(input, weight).add_(bias)

    is_new_enough = getattr(torch.backends.mps, "is_macos_or_newer", None)
    if mps.is_virtual() and is_new_enough and is_new_enough(26, 0) and not is_new_enough(27, 0):
        guard_kernels(patches, {"linear": linear})
