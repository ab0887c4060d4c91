"""This thread's stack of torch function modes. torch 1.12 has a single mode in its place."""

from __future__ import annotations

from typing import Any

from torchferry import _release, _torch

_C = _torch.C
HAS_A_STACK = hasattr(_C, "_push_on_torch_function_stack")
_depth: Any = getattr(_C, "_len_torch_function_stack", None)


def stack() -> list[Any]:
    """Return the modes, lowest first."""
    if HAS_A_STACK:
        return [_C._get_function_stack_at(position) for position in range(_depth())]
    return [mode] if (mode := _C._get_torch_function_mode()) is not None else []


def are_transparent() -> bool:
    """Return whether the only mode is one of ours that does not need to see the moves of plain tensors."""
    return HAS_A_STACK and _depth() == 1 and hasattr(_C._get_function_stack_at(0), "is_transparent")


def remove(mode: Any) -> bool:
    """Take a mode off the stack, wherever it is. Returns whether it was there."""
    before = stack()
    if before == [mode] and HAS_A_STACK:
        _C._pop_torch_function_stack()
    elif mode in before:
        _replace([other for other in before if other is not mode])
    return mode in before


def add_lowest(mode: Any) -> bool:
    """Put a mode under the script's own, which leave from the top. Returns False if it was there already."""
    if HAS_A_STACK and not _depth():
        _C._push_on_torch_function_stack(mode)
        return True
    before = stack()
    if mode in before or (before and not HAS_A_STACK):
        return False
    # Only a default device insists on being lower.
    goes_second = before and type(before[0]).__name__ == "DeviceContext" and _release.KEEPS_DEFAULT_DEVICE_LOWEST
    before.insert(1 if goes_second else 0, mode)
    _replace(before)
    return True


def _replace(modes: list[Any]) -> None:
    if not HAS_A_STACK:
        return _C._set_torch_function_mode(modes[0] if modes else None)
    for _ in range(_depth()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)
    return None
