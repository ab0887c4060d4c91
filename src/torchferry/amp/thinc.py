"""The scaler behind Thinc's interface. Thinc itself is not needed to import it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from torchferry import devices
from torchferry.amp import kernels
from torchferry.amp.scaler import GradScaler, OnCpu


class ThincGradScaler:
    """Pass one as `PyTorchWrapper_v2(model, grad_scaler=...)`. Unlike Thinc's own, it is enabled by default."""

    def __init__(
        self,
        enabled: bool = True,
        init_scale: float = 2.0**16,
        backoff_factor: float = 0.5,
        growth_factor: float = 2.0,
        growth_interval: int = 2000,
        *,
        on_cpu: OnCpu = "scale",
    ) -> None:
        self._scaler = GradScaler(
            None, init_scale, growth_factor, backoff_factor, growth_interval, enabled, on_cpu=on_cpu
        )
        self._found_inf = False

    @property
    def found_inf(self) -> bool:
        """Whether a gradient has overflowed since the last `update`."""
        return self._found_inf

    def get_scale(self) -> float:
        return self._scaler.get_scale()

    def to_(self, device: devices.DeviceLike) -> None:
        """Move a scale that exists already. A new one is made where the first tensor is."""
        if self._scaler._scale is not None:
            self._scaler._bind(devices.resolve(device))

    def scale(self, tensors: torch.Tensor | Iterable[torch.Tensor], inplace: bool = False) -> Any:
        """Scale a tensor or a list. `inplace` is ignored: on the CPU the tensors share the caller's numpy memory."""
        if isinstance(tensors, torch.Tensor) or not isinstance(tensors, Iterable):
            return self._scaler.scale(tensors)
        return self._scaler.scale(list(tensors))

    def unscale(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Unscale in place, and return `found_inf`."""
        gradients = [tensor._values() if tensor.is_sparse else tensor for tensor in tensors]
        if gradients and self._scaler.is_enabled():
            scale, _ = self._scaler._check_scale_growth_tracker("unscale")
            flags = kernels.unscale(gradients, scale.reciprocal(), allow_float16=True)
            self._found_inf |= any(map(bool, flags.values()))
        return self._found_inf

    def update(self) -> None:
        if self._scaler._scale is not None:
            self._scaler._skips.record(self._found_inf, self._scaler._scale, [])
            self._scaler._advance_on_host(self._found_inf)
            self._scaler._mid_iteration = False
        self._found_inf = False
