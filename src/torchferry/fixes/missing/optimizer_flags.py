"""Options of optimizers and of gradient clipping that work on CUDA and fail on MPS."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.ledger import Patches
from torchferry._substitutes.optimizer_flags import drop_optimizer_flags
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.on_cpu import MPS

OPTIMIZER_FLAGS = Rule(
    "optimizer-flags",
    "unsupported",
    "`capturable`, and `fused` or a clip's `foreach` where MPS lacks it, are turned off.",
    "Pass the option only `if torch.cuda.is_available()`.",
    "the plain implementation ran",
)


@fix(
    OPTIMIZER_FLAGS,
    when=When("mps", torch=Releases("1.12")),
    issue=129451,
    verified="simulator",
    reproducer="""
    weight = torch.ones(2, device='mps', requires_grad=True)
    weight.sum().backward()
    torch.optim.Adam([weight], capturable=True).step()
    """,
)
def install(patches: Patches, log: Log) -> None:
    def report(optimizer: str, flag: str) -> None:
        problem = f"{optimizer} raises an error: `{flag}=True` needs its parameters on a supported device."
        cure = f"Pass `{flag}=torch.cuda.is_available()`."
        log.record(OPTIMIZER_FLAGS, f"{optimizer}({flag}=True)", problem=problem, cure=cure)

    def make_clip(name: str, original: Function) -> Function:
        def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("foreach"):
                parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
                try:
                    return original(parameters, *args, **kwargs)
                except RuntimeError as error:
                    if "foreach API on mps" not in str(error):
                        raise
                report(name, "foreach")
                kwargs["foreach"] = False
            return original(parameters, *args, **kwargs)

        return clip

    drop_optimizer_flags(patches, MPS, report)
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        wrap_function(patches, torch.nn.utils, name, functools.partial(make_clip, name))
