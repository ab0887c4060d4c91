"""Running sums of bool and integer tensors, which old releases get wrong on MPS."""

from __future__ import annotations

from typing import Any

import torch

from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.on_cpu import call_on_cpu, is_on_mps

INTEGER_CUMSUM = Rule(
    "integer-cumsum",
    "fallback",
    "`cumsum` of bool and integer tensors, which is silently wrong, runs on the CPU.",
    "Sum on the CPU, or upgrade to torch 2.4.",
    "ran on the CPU",
    "Wrong sums, silently, for bool and integer tensors.",
)


@fix(
    INTEGER_CUMSUM,
    when=When("mps", torch=Releases("1.13", before="2.4")),
    issue=96614,
    verified="upstream",
    reproducer="assert torch.ones(200, dtype=torch.bool, device='mps').cumsum(0)[-1] == 200",
)
def install_integer_cumsum(patches: Patches, log: Log) -> None:
    def make(original: Function) -> Function:
        def cumsum(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            dtype = kwargs.get("dtype") or input.dtype
            if dtype.is_floating_point or dtype.is_complex or not is_on_mps(input):
                return original(input, *args, **kwargs)
            log.record(INTEGER_CUMSUM, "cumsum")
            out = kwargs.pop("out", None)
            result = call_on_cpu(original, input, *args, **kwargs)
            return result if out is None else out.resize_(result.shape).copy_(result)

        return cumsum

    wrap_function(patches, torch, "cumsum", make)
    wrap_method(patches, torch.Tensor, "cumsum", make)
