"""Kernels in which a zero that is not in the data, or a draw at the edge of its range, decides the result."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchferry import _torch
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes import on_cpu
from torchferry.fixes.definition import fix
from torchferry.fixes.kernel_guards import guard_alike, guard_kernels, until

# Each impossible choice is drawn about once in 30 million calls, so fewer than this are not worth a look.
_MANY_CHOICES = 10_000

IMPOSSIBLE_SAMPLES = Rule(
    "impossible-samples",
    "hazard",
    "`multinomial` draws its one sample again if it picked a choice whose probability is 0, as after top-k filtering.",
    "Sample from the kept choices only, or upgrade to torch 2.14.",
    "checked that the sample is possible",
    "Now and then a choice of probability 0 is silently drawn: once in 600 draws with 50,000 of them.",
)


@fix(
    IMPOSSIBLE_SAMPLES,
    when=When("mps", torch=Releases("2.12", before="2.14")),
    issue=192577,
    verified="upstream",
    reproducer="""
    certain = F.one_hot(torch.ones(16, dtype=torch.int64), 2**18).float().to('mps')
    assert all(torch.multinomial(certain, 1).eq(1).all() for _ in range(48))
    """,
)
def install_samples(patches: Patches, log: Log) -> None:
    # The kernel divides each probability by an exponential draw, and takes the NaN of 0 / 0 for the largest.
    def multinomial(native: Function, weights: Tensor, samples: int, *args: Any, **options: Any) -> Any:
        drawn = native(weights, samples, *args, **options)
        if samples != 1 or weights.numel() < _MANY_CHOICES:
            return drawn
        if weights.numel() - int(weights.count_nonzero()) < _MANY_CHOICES:
            return drawn
        log.record(IMPOSSIBLE_SAMPLES, "aten::multinomial")
        while (again := weights.gather(-1, drawn) == 0).any():
            if not (weights > 0).any(-1).all():  # which would never end
                raise RuntimeError("invalid multinomial distribution (sum of probabilities <= 0)")
            drawn = torch.where(again, native(weights, samples, *args, **options), drawn)
        return drawn

    guard_kernels(patches, {"multinomial": multinomial})


UPPER_BOUNDS = Rule(
    "upper-bounds",
    "hazard",
    "16-bit `rand` and `uniform_`, which round up to their upper bound, give the lower one in its place.",
    "Draw in float32, or clamp the result.",
    "replaced the upper bound",
    "One bfloat16 draw in 500 is the upper bound itself, so `log(1 - u)` is silently infinite.",
)


@fix(
    UPPER_BOUNDS,
    when=until("2.15"),
    issue=197079,
    verified="upstream",
    reproducer="assert torch.empty(2**17, dtype=torch.bfloat16, device='mps').uniform_().max() < 1",
)
def install_bounds(patches: Patches, log: Log) -> None:
    def uniform(native: Function, tensor: Tensor, low: float = 0.0, high: float = 1.0, **options: Any) -> Any:
        native(tensor, low, high, **options)
        if tensor.dtype not in (torch.float16, torch.bfloat16):
            return tensor
        is_at_the_bound = tensor >= high
        if tensor.numel() > 2**16 and is_at_the_bound.any():  # for a small draw, this wait would cost too much
            log.record(UPPER_BOUNDS, "aten::uniform_", problem=None if (low, high) == (0, 1) else "")
        return tensor.masked_fill_(is_at_the_bound, low)

    guard_kernels(patches, {"uniform_": uniform})


INTEGER_EXTREMES = Rule(
    "integer-extremes",
    "hazard",
    "`amin` of positive and `amax` of negative int64 values, which can give 0, run on the CPU.",
    "Use `min` and `max`, or upgrade to torch 2.14.",
    "ran on the CPU",
    "The result is silently 0, although no element is.",
)


@fix(
    INTEGER_EXTREMES,
    when=When("mps", torch=Releases("2.13", before="2.14")),
    issue=191104,
    verified="upstream",
    reproducer="assert torch.arange(-100, 0, device='mps').amax() == -1",
)
def install_extremes(patches: Patches, log: Log) -> None:
    # The kernel counts the idle threads of a group of 33 to 992 as zeros.
    def reduce(name: str, native: Function, input: Tensor, *args: Any, **options: Any) -> Any:
        result = native(input, *args, **options)
        if input.dtype is not torch.int64 or input.numel() <= 32:
            return result
        least, greatest = result if name == "aminmax" else (result, result)
        terms = input.numel() // least.numel()
        may_be_hit = (name != "amax" and (least >= 0).any()) or (name != "amin" and (greatest <= 0).any())
        if terms <= 32 or not may_be_hit:
            return result
        right = on_cpu.run_on_cpu(_torch.find_operator(f"aten::{name}"), (input, *args), options)
        least, greatest = right if name == "aminmax" else (right, right)
        if (name != "amax" and (least > 0).any()) or (name != "amin" and (greatest < 0).any()):
            # Other shapes may take kernels that are sound.
            log.record(INTEGER_EXTREMES, f"aten::{name}", problem=None if input.numel() == terms <= 992 else "")
        return right

    guard_alike(patches, ("amin", "amax", "aminmax"), reduce)
