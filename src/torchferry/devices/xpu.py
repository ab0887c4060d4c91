"""The backend of Intel's GPUs."""

from __future__ import annotations

import torch

from torchferry import _torch
from torchferry.devices.base import Backend, Capabilities, distributed_backend


class XPU(Backend):
    type = "xpu"

    def capabilities(self, device: torch.device) -> Capabilities:
        properties = self.module.get_device_properties(device)
        return Capabilities(
            float64=bool(getattr(properties, "has_fp64", False)),
            float8=bool(_torch.FLOAT8_TYPES),
            native_float16=bool(getattr(properties, "has_fp16", True)),
            native_bfloat16=bool(getattr(properties, "has_bfloat16_conversions", False)),
            pinned_memory=True,
            distributed_backend=distributed_backend("xccl"),
        )

    def autocast_types(self, device: torch.device) -> tuple[torch.dtype, ...]:
        return torch.bfloat16, torch.float16
