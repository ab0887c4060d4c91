"""Makes activation checkpointing repeat MPS's random draws, as it does only for a device module like `torch.cuda`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix

CHECKPOINT_DROPOUT = Rule(
    "checkpoint-dropout",
    "hazard",
    "Activation checkpointing repeats the dropout mask, without which gradients are silently wrong.",
    "Keep random operators out of checkpointed blocks on MPS.",
    "restored the MPS generator for the recomputation",
    "Wrong gradients, silently: the recomputation draws a new dropout mask.",
)


@fix(
    CHECKPOINT_DROPOUT,
    when=When("mps", torch=Releases("2.3")),
    issue=127676,
    verified="simulator",
    reproducer="""
    from torch.utils.checkpoint import checkpoint
    for reentrant in (True, False):
        x = torch.ones(64, device='mps', requires_grad=True)
        (y := checkpoint(F.dropout, x, use_reentrant=reentrant)).sum().backward()
        assert torch.equal(y, x.grad)
    """,
)
def install(patches: Patches, log: Log) -> None:
    restored: list[torch.Tensor] = []

    def set_rng_state(state: torch.Tensor) -> None:
        torch.mps.set_rng_state(state)
        restored.append(state)

    like_cuda = SimpleNamespace(
        _initialized=True,
        device=lambda index: contextlib.nullcontext(),
        get_rng_state=lambda *device: torch.mps.get_rng_state(*device),  # a graph's capture watches it
        set_rng_state=set_rng_state,
    )

    def make_lookup(original: Function) -> Function:
        return lambda device="cuda": like_cuda if device == "mps" else original(device)

    def make_fork(original: Function) -> Function:
        @contextlib.contextmanager
        def fork_rng(*args: Any, **kwargs: Any) -> Iterator[None]:
            with original(*args, **kwargs):
                try:
                    yield
                finally:
                    # Only a block that really drew random numbers would have gone wrong.
                    if restored and not torch.equal(restored.pop(), torch.mps.get_rng_state()):
                        log.record(CHECKPOINT_DROPOUT, "torch.utils.checkpoint")

        return fork_rng

    wrap_method(patches, torch.random, "fork_rng", make_fork)
    patches.when_imported(
        "torch.utils.checkpoint", lambda module: wrap_method(patches, module, "_get_device_module", make_lookup)
    )
