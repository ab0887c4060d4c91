"""Running what `--fix` has edited with no repair in place, and with seeds, so that its losses can be compared."""

from __future__ import annotations

import functools
import os
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchferry import _torch
from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.ledger import Patches
from torchferry._patch.session import Part
from torchferry.findings.log import Log
from torchferry.launch.checking import facts, steps

_MOST_LOSSES = 200


def part(device_type: str, limit: int | None, note_fact: Callable[..., None]) -> Part:
    def install(patches: Patches, log: Log) -> None:
        losses: list[str] = []

        def make_backward(original: Function) -> Function:
            def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
                if type(tensors) is torch.Tensor and tensors.numel() == 1 and len(losses) < _MOST_LOSSES:
                    losses.append(repr(tensors.item()))
                    rank = torch.distributed.get_rank() if _torch.is_distributed() else os.environ.get("RANK", 0)
                    note_fact(**{f"{facts.LOSSES}{rank}": losses, f"{facts.TRAINED_ON}{tensors.device.type}": True})
                return original(tensors, *args, **kwargs)

            return backward

        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        if device_type == "cpu":  # a real Mac has no other way to do without its GPU
            patches.set(torch.backends.mps, "is_available", functools.cache(lambda: False))
        wrap_function(patches, torch.autograd, "backward", make_backward)
        if limit:
            steps.stop_after(patches, note_fact, limit)

    return Part("rehearsal", install)
