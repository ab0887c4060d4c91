"""What torch's quantized layers leave out of their `state_dict`, such as a PReLU's weight or an ELU's scale."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from torchferry.checkpoint.runs.module_loading import unwrapped

_HOMES = ("torch.ao.nn.", "torch.nn.quantized.")


def left_out(model: torch.nn.Module, state: Any) -> dict[str, Any]:
    """Return the tensors, scales and zero points of the model's quantized layers that `state` lacks, by key."""
    saved = set(map(unwrapped, state)) if isinstance(state, dict) else set()
    return {key: vars(layer)[name] for key, layer, name in _attributes(model) if key not in saved}


def put_back(model: torch.nn.Module, values: dict[str, Any]) -> None:
    for key, layer, name in _attributes(model):
        if key in values:
            setattr(layer, name, values[key])


def _attributes(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, str]]:
    for prefix, layer in model.named_modules():
        if any(base.__module__.startswith(_HOMES) for base in type(layer).__mro__):
            for name, value in list(vars(layer).items()):
                if isinstance(value, torch.Tensor) or name.endswith(("scale", "zero_point")):
                    yield unwrapped(f"{prefix}.{name}".lstrip(".")), layer, name
