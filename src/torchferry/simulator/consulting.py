"""The questions that the core asks about an unusual call. Each device answers by raising its error, or by returning."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry import _torch

# aten/src/ATen/TensorIterator.cpp
TWO_DEVICES = "Expected all tensors to be on the same device, but found at least two devices, {} and {}!"


class Consultant:
    """Passes each of the core's questions, such as "memory", to the method of that name, such as `_on_memory`."""

    def consult(self, question: str, subject: str, arguments: list[Any]) -> None:
        getattr(self, f"_on_{question}")(subject, arguments)


@functools.cache
def schema_of(operator: str) -> list[Any]:
    return _torch.find_operator(operator)._schema.arguments


def by_name(operator: str, arguments: list[Any]) -> dict[str, Any]:
    return {argument.name: value for argument, value in zip(schema_of(operator), arguments, strict=True)}


def tensors_among(named: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    return [
        (name, item)
        for name, value in named.items()
        for item in (value if isinstance(value, list) else [value])
        if isinstance(item, torch.Tensor)
    ]


def check_generator(named: dict[str, Any], device_type: str) -> None:
    """Raise if a call's generator is on the wrong device, as aten/src/ATen/core/Generator.h does."""
    if (generator := named.get("generator")) is None:
        return
    tensors = tensors_among(named)
    wanted = device_type if any(tensor.device.type == device_type for _, tensor in tensors) or not tensors else "cpu"
    if generator.device.type != wanted:
        raise RuntimeError(f"Expected a '{wanted}' device type for generator but found '{generator.device.type}'")
