"""bitsandbytes has kernels for the CPU and MPS. These changes keep their results those of its CUDA ones."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.cuda.integrations import hooks
from torchferry.cuda.target import Target


def install(patches: Patches, target: Target) -> None:
    hooks.wrap(patches, "bitsandbytes.backends.default.ops:_int8_linear_matmul_impl", _make_exact)
    hooks.wrap(patches, "bitsandbytes.functional:int8_double_quant", _make_double_quantization)
    hooks.edit_arguments(patches, "bitsandbytes.functional:optimizer_update_32bit", _correct_lambs_limit)
    # With this instruction set, an evaluation repacks 4-bit weights for good, in a layout that training cannot read.
    hooks.set_global(patches, "bitsandbytes.nn.modules", "has_avx512bf16", lambda: False)


def _make_exact(original: Function) -> Function:
    """Run the int8 product without autocast. It is computed in float32, and would overflow in float16."""

    def multiply(left: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        with torch.autocast(left.device.type, enabled=False):
            return original(left, *args, **kwargs)

    return multiply


def _make_double_quantization(original: Function) -> Function:
    """Quantize by rows and by columns, as training 8-bit weights needs. Only CUDA has a kernel for it."""

    def quantize(A: torch.Tensor, *args: Any, threshold: float = 0.0, **kwargs: Any) -> Any:
        if args or kwargs or _torch.has_kernel("bitsandbytes::int8_double_quant", A.device.type.upper()):
            return original(A, *args, threshold=threshold, **kwargs)
        by_row, row_scales, outliers = _torch.TORCH.ops.bitsandbytes.int8_vectorwise_quant(A.clone(), threshold)
        values = torch.where(A.abs() < (threshold or math.inf), A, 0).float()
        column_scales = values.abs().flatten(0, -2).amax(0)
        by_column = (values * 127 / column_scales).nan_to_num().round().to(torch.int8)
        return by_row, by_column, row_scales, column_scales, outliers

    return quantize


def _correct_lambs_limit(call: hooks.Arguments) -> None:
    """Rescale `max_unorm` for the CPU, so that it limits the update's norm after bias correction, as on CUDA."""
    is_lamb = call["optimizer_name"] in ("adam", "lamb") and call.get("max_unorm")
    if is_lamb and call["p"].device.type == "cpu" and _cpu_limits_the_uncorrected_update():
        call["max_unorm"] *= (1 - call["beta1"] ** call["step"]) / math.sqrt(1 - call["beta2"] ** call["step"])


@functools.cache
def _cpu_limits_the_uncorrected_update() -> bool:
    """Test for the fault with one step, which should be the limit, 0.5. A later release may mend it."""
    gradient, weight, first, second, norm = (torch.full((1,), n, device="cpu") for n in (1.0, 0.0, 0.0, 0.0, 0.0))
    limit = {"unorm_vec": norm, "max_unorm": 1.0, "param_norm": 0.5}
    rates = {"beta1": 0.9, "beta2": 0.999, "beta3": 0.0, "alpha": 0.0, "eps": 1e-8, "weight_decay": 0.0, "lr": 1.0}
    update = _torch.TORCH.ops.bitsandbytes.optimizer_update_32bit
    update("lamb", gradient, weight, first, second, **limit, **rates, step=1, gnorm_scale=1.0)
    return weight.item() > -0.4
