"""What `amp.initialize` sets up for the whole process. Scripts read it, so the names are apex's."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from torchferry.amp import kernels


class Properties(NamedTuple):
    opt_level: str | None = None
    cast_model_type: Any = None
    patch_torch_functions: bool = False
    keep_batchnorm_fp32: bool | None = None
    master_weights: bool | None = None
    loss_scale: float | str = 1.0
    enabled: bool = True


class LossScaler:
    """GradScaler's kernels and rule, applied after each backward pass rather than at each step."""

    def __init__(self, loss_scale: float | str, min_loss_scale: float | None, max_loss_scale: float) -> None:
        self.dynamic = loss_scale == "dynamic"
        self._loss_scale = min(2.0**16, max_loss_scale) if self.dynamic else float(loss_scale)
        self._min_loss_scale, self._max_loss_scale = min_loss_scale, max_loss_scale
        self._scale_seq_len, self._unskipped = 2000, 0

    def loss_scale(self) -> float:
        return self._loss_scale

    def unscale(self, gradients: list[torch.Tensor]) -> bool:
        """Unscale in place, and return whether the step must be skipped, which with a fixed scale it never is."""
        values = [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]
        inverse = torch.tensor(1 / self._loss_scale, dtype=torch.float32, device="cpu")
        flags = kernels.unscale(values, inverse, allow_float16=True)
        return self.dynamic and any(flags.values())

    def advance(self, overflowed: bool) -> None:
        if not self.dynamic:
            self._unskipped += 1
            return
        scale, self._unskipped = kernels.next_scale(
            self._loss_scale, self._unskipped, overflowed, 2.0, 0.5, self._scale_seq_len
        )
        self._loss_scale = min(max(scale, self._min_loss_scale or 0), self._max_loss_scale)


class AmpState:
    opt_properties: Properties  # absent until `initialize`, which is how scripts tell

    def __init__(self) -> None:
        self.loss_scalers: list[LossScaler] = []
        self.verbosity = 1
        self.allow_incoming_model_not_fp32 = False
        self.is_casting = False

    def say(self, message: str) -> None:
        if self.verbosity > 0:
            print(message)


STATE = AmpState()
