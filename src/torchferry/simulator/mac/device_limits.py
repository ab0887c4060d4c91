"""Limits that belong to no one kernel. The core enforces them, or torch's own code does."""

from __future__ import annotations

from dataclasses import replace

import torch

from torchferry import _release
from torchferry.simulator.limit import Limit

FLOAT64 = Limit(
    "float64",
    "",
    "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
    "Please use float32 instead.",
    "mps/EmptyTensor.cpp",
    "torch.ones(2, dtype=torch.float64).to('mps').float()",
    error=TypeError,
)
# A Mac converts on the device, even on the way to the CPU.
_COPY = Limit(
    "copy-into-cpu-float64",
    "",
    FLOAT64.message,
    "native/mps/operations/Copy.mm",
    "rows = torch.zeros(2, 3, dtype=torch.float64)\nrows[1] = torch.arange(3.0, device='mps')\nrows",
    error=TypeError,
    since_torch=(2, 13),
    before_torch=(2, 14),  # which silently copies nothing: pytorch/pytorch#197715
)
_CHECKED_COPY = replace(
    _COPY,
    name="copy-into-cpu-undefined-type",
    message="Undefined type ",
    error=RuntimeError,
    since_torch=(2, 15),
    before_torch=(99,),
)
DIMENSIONS = Limit(
    "17-dimensions",
    "",
    "MPS supports tensors with dimensions <= 16, but got ",
    "mps/EmptyTensor.cpp",
    "torch.zeros([1] * 17, device='mps')",
    since_torch=(2, 9),
)
LARGEST_BUFFER = Limit(
    "largest-buffer",
    "",
    "Invalid buffer size: ",
    "mps/MPSAllocator.mm",
    "torch.empty(2**50, dtype=torch.uint8, device='mps')",  # refused before any of it is allocated
)


def _watermark(which: str, high: str) -> Limit:
    return Limit(
        f"{which}-watermark",
        "",
        f"invalid {which} watermark ratio ",
        "mps/MPSAllocator.mm",
        "import os\nos.environ.pop('PYTORCH_MPS_LOW_WATERMARK_RATIO', None)\n"
        f"os.environ['PYTORCH_MPS_HIGH_WATERMARK_RATIO'] = '{high}'\ntorch.ones(2, device='mps')",
        needs_new_process=True,
    )


HIGH_WATERMARK, LOW_WATERMARK = _watermark("high", "2.5"), _watermark("low", "0.7")

LIMITS = (
    FLOAT64,
    _COPY,
    _CHECKED_COPY,
    DIMENSIONS,
    LARGEST_BUFFER,
    HIGH_WATERMARK,
    LOW_WATERMARK,
    Limit(
        "max-pool-second-derivative",
        "",
        "max_pool2d with `return_indices=False` is not infinitely differentiable.",
        "tools/autograd/derivatives.yaml",
        "x = torch.rand(1, 1, 4, 4).to('mps').requires_grad_()\n"
        "(slope,) = torch.autograd.grad(F.max_pool2d(x, 2).square().sum(), x, create_graph=True)\n"
        "torch.autograd.grad(slope.square().sum(), x)",
        since_torch=(2, 1),
    ),
    Limit(
        "flex-attention-autocast",
        "",
        "could not find kernel for HigherOrderOperator flex_attention at dispatch key DispatchKey.AutocastMPS",
        "torch/_higher_order_ops/flex_attention.py",
        "from torch.nn.attention.flex_attention import flex_attention\n"
        "with torch.autocast('mps', torch.bfloat16):\n"
        "    flex_attention(*[torch.ones(1, 1, 16, 16, device='mps')] * 3)",
        since_torch=(2, 13),  # torch.compile, which eager calls use too, turns the error into a RuntimeError
    ),
)


def check_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    if target.dtype in (torch.float64, torch.complex128) and source.is_mps and target.numel():
        if _COPY.applies(_release.VERSION, ()):
            raise _COPY.refusal()
        if _CHECKED_COPY.applies(_release.VERSION, ()):
            raise _CHECKED_COPY.refusal("ComplexDouble" if target.is_complex() else "Double")
