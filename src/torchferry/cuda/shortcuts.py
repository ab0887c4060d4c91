"""A training loop sends a batch to the GPU from the same line on every step. Such repeats skip the handlers."""

from __future__ import annotations

import torch
from torch.overrides import has_torch_function_unary

from torchferry import _torch
from torchferry._patch import moves
from torchferry.cuda.sides import GPU, HOST
from torchferry.cuda.target import Target

_base = _torch.C._TensorBase
_to, _clone, _real_device = _base.to, _base.clone, _base.device.__get__
_is_tracing = _torch.C._is_tracing


def for_redirected(target: Target, move: moves.Move) -> moves.Shortcut | None:
    """For a move that has just been recorded as a redirect, and asks for nothing else."""
    is_plain = move.dtype in (None, move.tensor.dtype) and move.options.keys() <= {"non_blocking"}
    if not (is_plain and _torch.VERSION >= (2, 3) and _real_device(move.tensor) == target.device):
        return None
    findings = target.repeated_redirect(move.device, move.operator)
    if findings is None:
        return None
    log, tallies, device = target.log, target.log.tallies, target.device
    follower = target.guesses and target.guesses.follower

    def stay_on_the_device(tensor: torch.Tensor) -> torch.Tensor | None:
        if log.tallies is not tallies or _real_device(tensor) != device:
            return None
        for finding in findings:
            finding.count += 1
        return _to(tensor, device) if has_torch_function_unary(tensor) or _is_tracing() else tensor

    def send_to_the_gpus_side(tensor: torch.Tensor) -> torch.Tensor | None:
        if log.tallies is not tallies or (follower and follower.is_on) or not moves.is_on_cpu(tensor):
            return None
        try:
            side = tensor.untyped_storage()._torchferry_side  # type: ignore[attr-defined]
        except (AttributeError, RuntimeError):  # its side is unknown, or it has no storage
            return None
        if side is HOST:
            tensor = _clone(tensor)
            tensor.untyped_storage()._torchferry_side = GPU
        elif side is not GPU:
            return None
        for finding in findings:
            finding.count += 1
        return tensor

    return send_to_the_gpus_side if device is GPU else stay_on_the_device
