"""Running one operator on the CPU for tensors that live on MPS."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchferry._torch import is_on_mps, operators_with

MPS = torch.device("mps", 0)
ADVICE = "Run it on the CPU (`.cpu()` before, `.to(device)` after)"
_SIXTEEN_BIT = (torch.float16, torch.bfloat16)


def names_mps(device: Any) -> bool:
    if isinstance(device, torch.device):
        return device.type == "mps"
    if isinstance(device, str):
        return device.startswith("mps")
    return type(device) is int and torch.backends.mps.is_available()  # an index means the accelerator


def names_cpu(device: Any) -> bool:
    return str(device).startswith("cpu")


def needs_gradient(*inputs: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)


def roi_backward_operators() -> list[str]:
    names = (f"torchvision::_{kind}roi_{how}_backward" for kind in ("", "ps_") for how in ("align", "pool"))
    return sorted(operators_with("MPS").intersection(names))


def map_items(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        converted = [map_items(item, convert) for item in value]
        return converted if isinstance(value, list) else tuple(converted)
    return convert(value)


class Staging:
    """CPU copies of a call's tensors, and the way back. Where autograd is on, gradients flow through both."""

    def __init__(self, widen: bool = False) -> None:
        self._widen = widen
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._narrow_to: torch.dtype | None = None

    def to_host(self, value: Any) -> Any:
        return map_items(value, self._item_to_host)

    def to_device(self, result: Any) -> Any:
        return map_items(result, self._item_to_device)

    def write_back(self, argument: Any) -> None:
        map_items(argument, self._write_item_back)

    def _item_to_host(self, item: Any) -> Any:
        if isinstance(item, torch.device) and item.type == "mps":
            return torch.device("cpu")
        if not is_on_mps(item):
            return item
        if id(item) not in self._copies:
            copy = item.cpu()
            if self._widen and item.dtype in _SIXTEEN_BIT:
                self._narrow_to, copy = item.dtype, copy.float()
            self._copies[id(item)] = item, copy
        return self._copies[id(item)][1]

    def _item_to_device(self, item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        for original, copy in self._copies.values():
            if item is copy:
                return original
        if self._narrow_to and item.dtype is torch.float32:
            item = item.to(self._narrow_to)
        return item.to(MPS)

    def _write_item_back(self, item: Any) -> None:
        if id(item) in self._copies:
            copy = self._copies[id(item)][1]
            if item.shape != copy.shape:
                item.resize_(copy.shape)
            item.copy_(copy)


def run_on_cpu(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run one of the dispatcher's operators on the CPU, with its writes to arguments and its randomness intact."""
    return try_on_cpu(operator, args, kwargs)()


def try_on_cpu(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
    """Run an operator on CPU copies, and return a function that fetches the result. Until then no tensor changes."""
    schema = operator._schema.arguments
    given = {**dict(zip((argument.name for argument in schema), args, strict=False)), **kwargs}
    if any(argument.name == "generator" for argument in schema):
        # Seeded from the device's generator, so that the device's seed still decides the result.
        seed = torch.randint(2**31 - 1, (), generator=given.get("generator"), device=MPS)
        given["generator"] = torch.Generator().manual_seed(int(seed))
    staging = Staging()
    try:
        result = _call(operator, staging, given, len(args))
    except RuntimeError as error:
        if not any(f"not implemented for '{name}'" in str(error) for name in ("Half", "BFloat16")):
            raise
        staging = Staging(widen=True)
        result = _call(operator, staging, given, len(args))

    def fetch() -> Any:
        for argument in schema:
            if argument.alias_info and argument.alias_info.is_write:
                staging.write_back(given.get(argument.name))
        return staging.to_device(result)

    return fetch


def _call(operator: Any, staging: Staging, given: dict[str, Any], positional: int) -> Any:
    items = [(name, staging.to_host(value)) for name, value in given.items()]
    with torch.autocast("cpu", enabled=False):
        return operator(*(value for _, value in items[:positional]), **dict(items[positional:]))


def call_on_cpu(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function on CPU copies, and return its result on MPS. It must change none of its arguments."""
    staging = Staging()
    return staging.to_device(function(*staging.to_host(args), **{k: staging.to_host(v) for k, v in kwargs.items()}))
