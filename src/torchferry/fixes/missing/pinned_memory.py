"""Ordinary memory in place of pinned memory. Before torch 2.14, pinning on a Mac fails or puts the tensor on MPS."""

from __future__ import annotations

import torch

from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Stage
from torchferry._patch.ledger import Patches
from torchferry._substitutes import pinning
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix

_CANNOT_PIN = (
    'RuntimeError: Attempted to set the storage of a tensor on device "cpu" to a storage on different device "mps:0".'
)

PINNED_MEMORY = Rule(
    "pinned-memory",
    "unsupported",
    "Ordinary memory stands in for pinned memory.",
    "Pin only `if torch.cuda.is_available()`.",
    pinning.ACTION,
    "With pin_memory=True the tensor lands on mps:0, or the call fails.",
)


@fix(
    PINNED_MEMORY,
    when=When("mps", torch=Releases("1.12", before="2.14")),
    issue=181374,
    verified="simulator",
    reproducer="assert torch.ones(2).pin_memory().device.type == 'cpu'",
)
def install(patches: Patches, log: Log) -> None:
    def record(operator: str) -> None:
        log.record(PINNED_MEMORY, operator, problem=_CANNOT_PIN if operator == "Tensor.pin_memory" else None)

    if torch.backends.mps.is_available():
        pinning.install(patches, Stage.REPAIR, record)
