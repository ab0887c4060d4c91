"""The scaler behind Thinc's interface. Thinc itself is not needed to import it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from torchferry import devices
from torchferry.amp import kernels
from torchferry.amp.scaler import GradScaler, OnCpu


class ThincGradScaler:
    """A `GradScaler` with Thinc's interface. Pass one as `PyTorchWrapper_v2(model, grad_scaler=...)`.

    Args:
        enabled: With False, nothing is scaled. Unlike Thinc's own scaler, this one is enabled by default.
        init_scale: The first scale.
        backoff_factor: Multiplies the scale after an overflow.
        growth_factor: Multiplies the scale after `growth_interval` steps in a row without an overflow.
        growth_interval: How many steps in a row must be free of overflow before the scale grows.
        on_cpu: As for `GradScaler`.

    Raises:
        ValueError: An option is out of range.

    Examples:
        >>> import torch
        >>> from torchferry.amp import ThincGradScaler
        >>> scaler = ThincGradScaler(init_scale=8.0)
        >>> gradients = scaler.scale([torch.ones(1)])
        >>> scaler.unscale(gradients), gradients
        (False, [tensor([1.])])
        >>> scaler.update()
    """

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
        """Whether `unscale` has met an infinity or a NaN since the last `update`.

        Examples:
            >>> import torch
            >>> from torchferry.amp import ThincGradScaler
            >>> scaler = ThincGradScaler(init_scale=8.0)
            >>> _ = scaler.unscale(scaler.scale([torch.tensor(float("inf"))]))
            >>> scaler.found_inf
            True
        """
        return self._found_inf

    def get_scale(self) -> float:
        """Read the current scale, which synchronises with its device.

        Returns:
            The scale, or 1.0 if the scaler is disabled.

        Examples:
            >>> from torchferry.amp import ThincGradScaler
            >>> ThincGradScaler(init_scale=8.0).get_scale()
            8.0
        """
        return self._scaler.get_scale()

    def to_(self, device: devices.DeviceLike) -> None:
        """Move the scale to a device. Before the first `scale` this does nothing: that call decides the device.

        Args:
            device: As for `torchferry.device`.

        Raises:
            DeviceError: There is a scale to move, and the device is absent or does not work.

        Examples:
            >>> import torch
            >>> from torchferry.amp import ThincGradScaler
            >>> scaler = ThincGradScaler(init_scale=8.0)
            >>> _ = scaler.scale(torch.ones(1))
            >>> scaler.to_("cpu")
            >>> scaler.get_scale()
            8.0
        """
        if self._scaler._scale is not None:
            self._scaler._bind(devices.resolve(device))

    def scale(self, tensors: torch.Tensor | Iterable[torch.Tensor], inplace: bool = False) -> Any:
        """Multiply tensors by the scale.

        Args:
            tensors: A tensor, or an iterable of tensors.
            inplace: Ignored. On the CPU, scaling in place would change the caller's numpy arrays.

        Returns:
            The scaled tensor, or a list of them.

        Raises:
            ValueError: `tensors` holds something other than tensors.
            DeviceError: The first tensor is on the CPU, and `on_cpu` is "error".

        Examples:
            >>> import torch
            >>> from torchferry.amp import ThincGradScaler
            >>> scaler = ThincGradScaler(init_scale=8.0)
            >>> scaler.scale([torch.ones(1)])
            [tensor([8.])]
        """
        if isinstance(tensors, torch.Tensor) or not isinstance(tensors, Iterable):
            return self._scaler.scale(tensors)
        return self._scaler.scale(list(tensors))

    def unscale(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Divide gradients by the scale in place, and check that they are finite.

        Args:
            tensors: The gradients.

        Returns:
            `found_inf`.

        Raises:
            RuntimeError: `scale` has never been called.

        Examples:
            >>> import torch
            >>> from torchferry.amp import ThincGradScaler
            >>> scaler = ThincGradScaler(init_scale=8.0)
            >>> gradient = scaler.scale(torch.ones(1))
            >>> scaler.unscale([gradient]), gradient
            (False, tensor([1.]))
        """
        gradients = list(tensors)
        if gradients and self._scaler.is_enabled():
            scale, _ = self._scaler._check_scale_growth_tracker("unscale")
            flags = kernels.unscale(gradients, scale.reciprocal(), allow_float16=True)
            self._found_inf |= any(map(bool, flags.values()))
        return self._found_inf

    def update(self) -> None:
        """End the iteration: adjust the scale as `GradScaler.update` does, and reset `found_inf`.

        Examples:
            >>> import torch
            >>> from torchferry.amp import ThincGradScaler
            >>> scaler = ThincGradScaler(init_scale=8.0)
            >>> scaler.unscale(scaler.scale([torch.tensor(float("inf"))]))
            True
            >>> scaler.update()
            >>> scaler.get_scale(), scaler.found_inf
            (4.0, False)
        """
        if self._scaler._scale is not None:
            self._scaler._skips.record(self._found_inf, self._scaler._scale, [])
            self._scaler._advance_on_host(self._found_inf)
            self._scaler._mid_iteration = False
        self._found_inf = False
