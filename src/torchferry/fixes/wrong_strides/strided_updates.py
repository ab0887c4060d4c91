"""In-place updates that are lost on a tensor that is not contiguous."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.on_cpu import is_on_mps

STRIDED_UPDATES = Rule(
    "strided-updates",
    "hazard",
    "`addcmul_` and `addcdiv_` update tensors that are not contiguous, so Adam does not stall.",
    "Make the parameter contiguous, or upgrade to torch 2.4.",
    "updated a contiguous copy, and copied it back",
    "The update is silently lost on a tensor that is not contiguous, so Adam stops learning.",
)


@fix(
    STRIDED_UPDATES,
    when=When("mps", torch=Releases("1.12", before="2.4")),
    issue=118115,
    verified="upstream",
    reproducer="""
    x, ones = torch.zeros(2, 3, device='mps').t(), torch.ones(3, 2, device='mps')
    assert x.addcdiv_(ones, ones).sum() == 6
    """,
)
def install_strided_updates(patches: Patches, log: Log) -> None:
    def make(name: str, original: Function) -> Function:
        def update(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if tensor.is_contiguous() or not is_on_mps(tensor):
                return original(tensor, *args, **kwargs)
            log.record(STRIDED_UPDATES, f"Tensor.{name}")
            others = (arg.contiguous() if isinstance(arg, torch.Tensor) else arg for arg in args)
            return tensor.copy_(original(tensor.contiguous(), *others, **kwargs))

        return update

    for name in ("addcmul_", "addcdiv_"):
        wrap_method(patches, torch.Tensor, name, functools.partial(make, name))
