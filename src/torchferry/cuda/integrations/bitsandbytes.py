"""bitsandbytes has kernels for the CPU and MPS. These changes keep their results those of its CUDA ones."""

from __future__ import annotations

from typing import Any

import torch

from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.cuda.integrations import hooks
from torchferry.cuda.target import Target


def install(patches: Patches, target: Target) -> None:
    hooks.wrap(patches, "bitsandbytes.backends.default.ops:_int8_linear_matmul_impl", _make_exact)
    # With this instruction set, an evaluation repacks 4-bit weights for good, in a layout that training cannot read.
    hooks.set_global(patches, "bitsandbytes.nn.modules", "has_avx512bf16", lambda: False)


def _make_exact(original: Function) -> Function:
    """It multiplies integers as float32. Autocast would make that float16, where their sums overflow."""

    def multiply(left: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        with torch.autocast(left.device.type, enabled=False):
            return original(left, *args, **kwargs)

    return multiply
