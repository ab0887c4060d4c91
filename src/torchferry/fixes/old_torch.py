"""Features that old releases have for other devices and not for MPS: saving, autocast and the gradient scaler."""

from __future__ import annotations

from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry._substitutes import scaler
from torchferry.findings.records import Change, Log


def install_saving(patches: Patches, log: Log) -> None:
    """torch pickles an MPS tensor through numpy, and forgets to detach it."""
    problem = "RuntimeError: Can't call numpy() on Tensor that requires grad."
    change = Change("unsupported", "torch.save", "saved a detached copy", problem, "Save `tensor.detach().cpu()`.")

    def make(original: Function) -> Function:
        def reduce(tensor: torch.Tensor, protocol: int) -> Any:
            if tensor.device.type != "mps" or not tensor.requires_grad:
                return original(tensor, protocol)
            log.note(change)
            arguments = tensor.detach().cpu().numpy(), tensor.dtype, str(tensor.device), True
            return _torch.TORCH._utils._rebuild_device_tensor_from_numpy, arguments

        return reduce

    wrap_method(patches, torch.Tensor, "_reduce_ex_internal", make)


def install_autocast(patches: Patches, log: Log) -> None:
    problem = "RuntimeError: User specified an unsupported autocast device_type 'mps'"
    action = "ran in float32: this torch has no autocast for MPS"
    change = Change("precision", "torch.autocast", action, problem, "Upgrade to torch 2.5.")

    def make(original: Function) -> Function:
        def init(
            region: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
        ) -> None:
            if device_type != "mps":
                return original(region, device_type, dtype, enabled, cache_enabled)
            if enabled:
                log.note(change)
            # A region that changes nothing: the CPU's present settings, entered again.
            return original(region, "cpu", None, torch.is_autocast_cpu_enabled(), cache_enabled)

        return init

    wrap_method(patches, torch.autocast, "__init__", make)


def install_scaler(patches: Patches, log: Log) -> None:
    problem = "TypeError: Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."
    advice = "Use torchferry.GradScaler, or upgrade to torch 2.8."
    change = Change("unsupported", "GradScaler", "torchferry's scaler ran", problem, advice)
    scaler.replace_torch_scaler(patches, ["mps"], "mps", lambda: log.note(change))
