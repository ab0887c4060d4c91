"""For kernels that are written in Python: the CPU's view of a GPU's tensors."""

from __future__ import annotations

from typing import Any

import torch

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def on_host(value: Any) -> Any:
    """A GPU's tensor as a CPU tensor on the same memory, and likewise in a list. Anything else stays as it is."""
    if isinstance(value, list | tuple):
        return [on_host(item) for item in value]
    if isinstance(value, torch.Tensor) and value.is_cuda:
        return torch.ops.torchferry_simulator.on_host.default.redispatch(_CPU, value)
    return value
