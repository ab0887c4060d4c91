"""This thread's stack of torch function modes."""

from __future__ import annotations

from typing import Any

from torchferry import _torch


def stack() -> list[Any]:
    return _torch.TORCH.overrides._get_current_function_mode_stack()


def remove(mode: Any) -> bool:
    """Take a mode off the stack, wherever it is. Returns whether it was there."""
    before = stack()
    if mode in before:
        _replace([other for other in before if other is not mode])
    return mode in before


def add_lowest(mode: Any) -> None:
    """Under the script's own modes, which leave from the top. Only a default device insists on being lower."""
    before = stack()
    lower = [other for other in before[:1] if type(other).__name__ == "DeviceContext"]
    _replace([*lower, mode, *before[len(lower) :]])


def _replace(modes: list[Any]) -> None:
    for _ in stack():
        _torch.C._pop_torch_function_stack()
    for mode in modes:
        _torch.C._push_on_torch_function_stack(mode)
