"""Empties MPS's caches as they grow. The allocator keeps a buffer for each size, and kernels a graph for each shape."""

from __future__ import annotations

from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix

# Steady training grows in its first steps, and perhaps for an evaluation, so it never gets this far.
_STEPS_THAT_GREW, _SHARE_OF_MEMORY = 6, 1 / 8

GROWING_CACHES = Rule(
    "growing-caches",
    "hazard",
    "MPS's caches are emptied when batches of ever new shapes have made them grow by an eighth of its memory.",
    "Pad batches to a few shapes, or call `torch.mps.empty_cache()` now and then.",
    "emptied the caches",
    "Memory grows with each new shape, until the Mac swaps.",
)


@fix(
    GROWING_CACHES,
    when=When("mps", torch=Releases("2.5")),
    issue=188045,
    verified="upstream",
    reproducer="""
    weight, memory = torch.ones(1, device='mps', requires_grad=True), torch.mps.recommended_max_memory()
    torch.mps.empty_cache()
    before = torch.mps.driver_allocated_memory()
    for step in range(40):
        torch.empty(memory // 256 + step * 2**21, dtype=torch.uint8, device='mps')
        weight.sum().backward()
    assert torch.mps.driver_allocated_memory() - before < memory // 5
    """,
)
def install(patches: Patches, log: Log) -> None:
    peaks: list[int] = []  # the driver's memory at each step that had more of it than any since the last emptying

    def make(original: Function) -> Function:
        def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if outputs and _torch.is_on_mps(outputs[0]):
                note(torch.mps.driver_allocated_memory())
            return original(outputs, *args, **kwargs)

        return run_backward

    def note(memory: int) -> None:
        if peaks and memory <= peaks[-1]:
            return
        peaks.append(memory)
        # The first figure is from before a backward pass and a step had taken their memory.
        if len(peaks) > _STEPS_THAT_GREW and memory - peaks[1] > _SHARE_OF_MEMORY * torch.mps.recommended_max_memory():
            log.record(GROWING_CACHES, "torch.mps")
            torch.mps.empty_cache()
            peaks.clear()

    patches.wrap(torch.autograd, "_engine_run_backward", make)
