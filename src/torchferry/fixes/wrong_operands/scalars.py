"""Tensors with no axes, which Metal's kernels are handed as bare bytes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchferry import _torch
from torchferry._patch import call_hooks
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.kernel_guards import guard_alike, until

_REPORTED = ("add", "sub", "mul", "div", "truediv")

CPU_SCALARS = Rule(
    "cpu-scalars",
    "hazard",
    "Under `run`, an element of a CPU tensor, such as `sigmas[step]`, is copied before it meets an MPS tensor.",
    "Call `.item()` on it, keep the table on the device, or upgrade to torch 2.14.",
    "copied the element first",
    "Wrong values, silently: the table's first element is used in place of this one.",
)


@fix(
    CPU_SCALARS,
    when=When("mps", torch=Releases("2.7", before="2.14")),
    issue=187117,
    verified="upstream",
    needs_run=True,
    reproducer="assert (torch.ones(3, device='mps') * torch.tensor([9.0, 2.0])[1]).sum() == 6",
)
def install_cpu_scalars(patches: Patches, log: Log) -> None:
    def with_own_memory(name: str, args: call_hooks.Arguments) -> call_hooks.Arguments:
        # A first operand that is written to must stay what it is.
        is_written = name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))
        misread = [n for n, arg in enumerate(args) if _is_an_element(arg) and not (is_written and n == 0)]
        if not (misread and any(map(_torch.is_on_mps, args))):
            return args
        if name.strip("_").lstrip("ir") in _REPORTED:
            log.record(CPU_SCALARS, name)
        return [arg.clone() if n in misread else arg for n, arg in enumerate(args)]

    patches.set(call_hooks, "operands", with_own_memory)


def _is_an_element(value: Any) -> bool:
    if type(value) is not Tensor or value.dim() or _torch.is_on_mps(value):
        return False
    return value.layout is torch.strided and value.storage_offset() > 0 and value.dtype not in _torch.WIDE_TYPES


LERP_WEIGHTS = Rule(
    "lerp-weights",
    "hazard",
    "16-bit `lerp` gets a number in place of a float32 tensor with no axes as its weight.",
    "Pass `weight.item()`.",
    "passed the weight as a number",
    "Wrong values, silently: the weight's bytes are read as a 16-bit number.",
)


@fix(
    LERP_WEIGHTS,
    when=until("2.15"),
    issue=196067,
    verified="upstream",
    reproducer="""
    average = torch.zeros(2, dtype=torch.float16, device='mps')
    assert average.lerp_(average + 1, torch.tensor(0.1, device='mps')).sub(0.1).abs().max() < 0.001
    """,
)
def install_lerp(patches: Patches, log: Log) -> None:
    def lerp(name: str, native: Function, start: Tensor, end: Tensor, weight: Tensor, **options: Any) -> Any:
        if weight.dim() or weight.dtype is not torch.float32 or start.dtype not in (torch.float16, torch.bfloat16):
            return native(start, end, weight, **options)
        log.record(LERP_WEIGHTS, "aten::lerp")
        return _torch.find_operator(f"aten::{name.replace('Tensor', 'Scalar')}")(start, end, weight.item(), **options)

    guard_alike(patches, ("lerp.Tensor", "lerp_.Tensor", "lerp.Tensor_out"), lerp)
