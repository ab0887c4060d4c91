"""The backend of NVIDIA's GPUs, and of AMD's under ROCm."""

from __future__ import annotations

import torch

from torchferry import _torch
from torchferry.devices.base import Backend, Capabilities, distributed_backend


class CUDA(Backend):
    type = "cuda"

    def capabilities(self, device: torch.device) -> Capabilities:
        generation = torch.cuda.get_device_capability(device)
        is_rocm = torch.version.hip is not None
        return Capabilities(
            float64=True,
            float8=bool(_torch.FLOAT8_TYPES),
            native_float16=is_rocm or generation >= (7, 0),
            native_bfloat16=is_rocm or generation >= (8, 0),
            pinned_memory=True,
            distributed_backend=distributed_backend("nccl", "gloo"),
        )

    def autocast_types(self, device: torch.device) -> tuple[torch.dtype, ...]:
        return (torch.bfloat16, torch.float16) if torch.cuda.is_bf16_supported() else (torch.float16,)
